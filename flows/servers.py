"""For web servers that run as child processes."""

import socket
import subprocess
import time
import urllib.request
from http.client import HTTPException
from pathlib import Path

from seatrial.core.errors import BadInput, RunFailed

_START_SECONDS = 600
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def check_port(host: str, port: int, fix: str) -> None:
    try:
        socket.create_server((host, port)).close()
    except OSError as error:
        raise BadInput(f"Cannot listen on {host}:{port}: {error.strerror}. {fix}") from None


def wait_until_healthy(server: subprocess.Popen[bytes], url: str, name: str, log: Path) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        try:
            _DIRECT.open(url, timeout=5).close()
        except (OSError, HTTPException):
            time.sleep(0.1)
        else:
            return
    raise RunFailed(f"{name}'s server did not start. Its log is {log}.")
