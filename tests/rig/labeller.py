"""An endpoint on loopback whose replies a test writes, and a labeller that asks it."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from seatrial.files.audit import Audit
from seatrial.stages.posttrain.labeller import Labeller
from seatrial.stages.posttrain.runner import JobRunner
from seatrial.stages.posttrain.spec import PosttrainSpec


@contextmanager
def answering(reply_to):
    """Gives its URL and the prompts so far. Where `reply_to` gives None, the reply is cut off."""
    prompts = []

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_):
            """Quiet."""

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            prompts.append(prompt := body["messages"][-1]["content"])
            text = reply_to(prompt)
            choice = {"message": {"content": "It begins" if text is None else text}}
            choice["finish_reason"] = "length" if text is None else "stop"
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [choice]}).encode())

    class Server(ThreadingHTTPServer):
        request_queue_size = 32

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1", prompts
        server.shutdown()


def labeller_at(url, out, own=(), **sections):
    spec = PosttrainSpec(labeller={"endpoint": url, "model": "big", **dict(own)}, **sections)
    runner = JobRunner(spec, SimpleNamespace(seed=0), out, 64, out, lambda _: None)
    return Labeller(out, runner, Audit())


def lines(file):
    return [json.loads(line) for line in file.read_bytes().splitlines()]
