"""A real API server and Job controller, with a kubelet of ours that runs pods in namespaces.

Run as a script on the first host, it is that kubelet. Pods get what Kubernetes would give them: the
command, the variables, the host name and the Service's names. They have no image of their own.
"""

import base64
import json
import os
import re
import secrets
import shutil
import signal
import ssl
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

ADDRESS, KUBELET_PORT = "192.0.2.1", 10250
_SERVER = f"https://{ADDRESS}:6443"


@contextmanager
def kubernetes(folder, hosts, image_variables):
    """Gives the prefix that runs a command with a kubectl for it."""
    import pytest

    search = os.pathsep.join(
        [f"{sys.prefix}/kubernetes/bin", f"{sys.prefix}/bin", os.environ["PATH"]]
    )
    if not all(shutil.which(name, path=search) for name in ("etcd", "kube-apiserver", "kubectl")):
        pytest.skip("Kubernetes is not installed: .ci/run shows how to get it from conda-forge")
    token, key, config = secrets.token_hex(8), folder / "key.pem", folder / "kubeconfig"
    (folder / "tokens.csv").write_text(f"{token},tester,1,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", key], check=True, capture_output=True)
    cluster = {"server": _SERVER, "insecure-skip-tls-verify": True}
    parts = {"cluster": cluster, "user": {"token": token}, "context": {"cluster": "x", "user": "x"}}
    lists = {f"{kind}s": [{"name": "x", kind: part}] for kind, part in parts.items()}
    config.write_text(json.dumps({"apiVersion": "v1", "current-context": "x", **lists}))
    inside = ["ip", "netns", "exec", hosts[ADDRESS], "env", "-i", f"PATH={search}"]
    inside += [f"KUBECONFIG={config}", f"HOME={folder}"]
    image = {"PATH": search, **image_variables}
    commands = {
        "etcd": f"--data-dir={folder}/etcd --unsafe-no-fsync --election-timeout=500".split(),
        "kube-apiserver": [
            *("--etcd-servers=http://127.0.0.1:2379", f"--cert-dir={folder}/certs"),
            *(f"--bind-address={ADDRESS}", f"--advertise-address={ADDRESS}"),
            *(f"--token-auth-file={folder}/tokens.csv", "--service-account-issuer=test"),
            *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
            *(
                "--service-cluster-ip-range=10.0.0.0/24",
                "--disable-admission-plugins=ServiceAccount",
            ),
        ],
        "kube-controller-manager": [
            *(f"--kubeconfig={config}", "--leader-elect=false", "--secure-port=0"),
            "--controllers=job-controller,garbage-collector-controller",
        ],
        sys.executable: [__file__, folder, token, json.dumps(hosts), json.dumps(image)],
    }
    servers = []
    try:
        for program, arguments in commands.items():
            with (folder / f"{Path(program).name}.log").open("w") as log:
                servers.append(
                    subprocess.Popen([*inside, program, *arguments], stdout=log, stderr=log)
                )
            deadline, ready = time.monotonic() + 120, [*inside, "kubectl", "get", "--raw=/readyz"]
            while (
                program == "kube-apiserver"
                and subprocess.run(ready, capture_output=True).returncode
            ):
                assert time.monotonic() < deadline, (folder / f"{program}.log").read_text()[-2000:]
                time.sleep(0.5)
        yield inside
    finally:
        for server in servers:
            server.kill()
            server.wait()


class _Kubelet:
    def __init__(self, folder, token, hosts, image):
        self.folder, self._token, self._hosts, self._image = folder, token, hosts, image
        self.running, self.logs = {}, {}
        trusting = urllib.request.HTTPSHandler(context=ssl._create_unverified_context())
        self._opener = urllib.request.build_opener(trusting)

    def call(self, method, path, body=None):
        kind = "merge-patch+json" if method == "PATCH" else "json"
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": f"application/{kind}"}
        data = body and json.dumps(body).encode()
        request = urllib.request.Request(f"{_SERVER}/api/v1/{path}", data, headers, method=method)
        with self._opener.open(request) as answer:
            return json.load(answer)

    def serve(self):
        status = {
            "addresses": [{"type": "InternalIP", "address": ADDRESS}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": KUBELET_PORT}},
        }
        self.call("POST", "nodes", {"metadata": {"name": "node"}, "status": status})
        while True:
            time.sleep(0.3)
            for pod in self.call("GET", "pods")["items"]:
                with suppress(urllib.error.HTTPError):  # as when its Secret is not there yet
                    self._attend(pod, "namespaces/{namespace}/".format(**pod["metadata"]))

    def _attend(self, pod, space):
        name, process = pod["metadata"]["name"], self.running.get(pod["metadata"]["name"])
        path, is_deleted = f"{space}pods/{name}", "deletionTimestamp" in pod["metadata"]
        if not pod["spec"].get("nodeName"):
            self.call(
                "POST", f"{path}/binding", {"metadata": {"name": name}, "target": {"name": "node"}}
            )
        elif not process and pod["spec"]["containers"][0]["image"] == "missing":
            self._report(path, "Pending", {"waiting": {"reason": "ErrImagePull"}})
        elif not (process or is_deleted):
            self.running[name] = self._start(pod, space)
            self._report(path, "Running", {"running": {}})
        elif process and process.poll() is not None and pod["status"]["phase"] == "Running":
            code = process.returncode if process.returncode >= 0 else 128 - process.returncode
            self._report(
                path, "Failed" if code else "Succeeded", {"terminated": {"exitCode": code}}
            )
        if is_deleted and (not process or process.poll() is not None):
            self.call("DELETE", f"{path}?gracePeriodSeconds=0")
        elif is_deleted and not getattr(process, "was_told", False):
            process.send_signal(signal.SIGTERM)
            process.was_told = True

    def _report(self, path, phase, state):
        container = {"name": "seatrial", "state": state, "image": "", "imageID": "", "ready": False}
        self.call(
            "PATCH",
            f"{path}/status",
            {"status": {"phase": phase, "containerStatuses": [container]}},
        )

    def _start(self, pod, space):
        spec, annotations = pod["spec"], pod["metadata"]["annotations"]
        (container,), variables = spec["containers"], {}
        for source in container.get("envFrom", ()):
            data = self.call("GET", f"{space}secrets/{source['secretRef']['name']}")["data"]
            variables |= {name: base64.b64decode(value).decode() for name, value in data.items()}
        for one in container["env"]:
            field = one.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath", "")
            given = one.get("value") or "the-node" * (field == "spec.nodeName")
            variables[one["name"]] = given or annotations[field.split("'")[1]]
        service = self.call("GET", f"{space}services/{spec['subdomain']}")["spec"]
        assert service["clusterIP"] == "None"
        assert service["selector"].items() <= pod["metadata"]["labels"].items()
        stem = spec["hostname"].rpartition("-")[0]
        names = (
            f"{ip} {stem}-{n}.{spec['subdomain']} {stem}-{n}\n" for n, ip in enumerate(self._hosts)
        )
        (hosts := self.folder / f"{spec['hostname']}.hosts").write_text("".join(names))

        def expanded(word):
            return re.sub(
                r"\$\$|\$\((\w+)\)", lambda m: variables.get(m[1], m[0]) if m[1] else "$", word
            )

        host = [*self._hosts.values()][int(variables["JOB_COMPLETION_INDEX"])]
        enter = f'hostname {spec["hostname"]} && mount --bind {hosts} /etc/hosts && exec "$@"'
        command = ["ip", "netns", "exec", host, "unshare", "--uts", "sh", "-c", enter, "sh"]
        with (self.folder / f"{pod['metadata']['name']}.out").open("w") as log:
            return subprocess.Popen(
                [*command, *map(expanded, [*container["command"], *container["args"]])],
                env=self._image | variables,
                cwd=container["workingDir"],
                stdout=log,
                stderr=log,
            )


def _serve_logs(kubelet):
    class Logs(BaseHTTPRequestHandler):
        def do_GET(self):
            pod = self.path.split("/")[3]
            self.send_response(200)
            self.end_headers()
            with (kubelet.folder / f"{pod}.out").open("rb") as log:
                while kubelet.running[pod].poll() is None:
                    self.wfile.write(log.read())
                    time.sleep(0.2)
                self.wfile.write(log.read())

    server = ThreadingHTTPServer((ADDRESS, KUBELET_PORT), Logs)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*(kubelet.folder / f"certs/apiserver.{end}" for end in ("crt", "key")))
    server.socket = context.wrap_socket(server.socket, server_side=True)
    server.serve_forever()


if __name__ == "__main__":
    kubelet = _Kubelet(Path(sys.argv[1]), sys.argv[2], *map(json.loads, sys.argv[3:]))
    threading.Thread(target=_serve_logs, args=(kubelet,), daemon=True).start()
    kubelet.serve()
