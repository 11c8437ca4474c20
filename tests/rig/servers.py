"""Servers on loopback: MLflow, a gateway to it that fails as told, and an OpenAI-compatible one."""

import json
import os
import threading
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from seatrial.core.lifeline import start_tethered, stop_tethered, tethered
from seatrial.flows.servers import free_port, wait_until_healthy


class MlflowServer:
    def __init__(self, folder):
        self.folder, self.port, self._process = folder, free_port(), None
        self.url = f"http://127.0.0.1:{self.port}"

    def start(self):
        """What `mlflow server` starts, without importing MLflow twice."""
        variables = {
            "_MLFLOW_SERVER_FILE_STORE": f"sqlite:///{self.folder}/mlflow.db",
            "_MLFLOW_SERVER_ARTIFACT_ROOT": "mlflow-artifacts:/",
            "_MLFLOW_SERVER_ARTIFACT_DESTINATION": str(self.folder / "artifacts"),
            "_MLFLOW_SERVER_SERVE_ARTIFACTS": "true",
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        }
        command = tethered("uvicorn", "mlflow.server.fastapi_app:app", "--port", str(self.port))
        log = self.folder / "server.log"
        self._process = start_tethered(command, os.environ | variables, log)
        wait_until_healthy(self._process, f"{self.url}/health", "MLflow", log)

    def stop(self):
        stop_tethered([self._process], grace_seconds=0, ask=False)


@contextmanager
def mlflow_server(folder):
    folder.mkdir()
    server = MlflowServer(folder)
    try:
        server.start()
        yield server
    finally:
        server.stop()


@contextmanager
def gateway_to(server):
    """Its `rule` takes a request's body, and gives None to pass it on, or a status and a body.

    With a status of 0, it hangs up.
    """
    gateway = SimpleNamespace(rule=lambda body: None)

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_):
            """Quiet."""

        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, reply = gateway.rule(body) or self.passed_on(body)
            if status:
                self.send_response(status)
                self.send_header("Content-Length", str(len(reply)))
                self.end_headers()
                self.wfile.write(reply)

        def passed_on(self, body):
            with closing(HTTPConnection("127.0.0.1", server.port)) as connection:
                headers = {"Content-Type": self.headers.get("Content-Type", "text/plain")}
                connection.request(self.command, self.path, body, headers)
                answer = connection.getresponse()
                return answer.status, answer.read()

        do_GET = do_POST = do_PUT = relay  # noqa: N815

    with _serving(Handler) as gateway.url:
        yield gateway


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


@contextmanager
def _serving(handler):
    with _Server(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def openai_server(answer):
    """`answer(body)` gives a reply, or a status, a reply and headers. Bytes go as they are."""
    served = SimpleNamespace(asked=[], answer=answer)

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_):
            """Quiet."""

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            key = self.headers["Authorization"]
            served.asked.append(SimpleNamespace(path=self.path, key=key, body=body))
            given = served.answer(body)
            status, reply, headers = (*given, {})[:3] if type(given) is tuple else (200, given, {})
            content = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
            with suppress(ConnectionError):
                self.send_response(status)
                for name, value in ({"Content-Length": len(content)} | headers).items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(content)

    with _serving(Handler) as url:
        served.url = f"{url}/v1"
        yield served


def chat_reply(content, finish_reason="stop", **message):
    return {
        "choices": [{"message": {"content": content, **message}, "finish_reason": finish_reason}]
    }
