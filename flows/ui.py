"""Serves MLflow's pages for the runs in `home`, until it is interrupted."""

import os
import sys
import webbrowser
from contextlib import suppress

from seatrial.core.errors import BadInput, RunFailed
from seatrial.core.lifeline import start_tethered, stop_tethered, tethered
from seatrial.core.secrets import scrub
from seatrial.flows.servers import check_port, wait_until_healthy
from seatrial.stages.trial.spec import TrialSpec
from seatrial.tracking.store import tracking_uri, users_uri


def serve_ui(spec: TrialSpec) -> None:
    uri, host, port = tracking_uri(spec.home), spec.ui.host, spec.ui.port
    if uri.startswith(("http://", "https://")):
        print("The runs are on the server that MLFLOW_TRACKING_URI names. Open it in a browser.")
        _browse(uri)
        return
    if not users_uri() and not (spec.home / "mlflow.db").exists():
        raise BadInput(f"home={spec.home} has no runs yet. Run `seatrial run`, or set home.")
    check_port(host, port, "Set ui.port.")

    log, url = spec.home / "ui.log", f"http://{host}:{port}"
    log.parent.mkdir(parents=True, exist_ok=True)
    arguments = ["server", "--host", host, "--port", str(port), "--workers", "1"]
    environment = {
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # it would start several more processes
        **os.environ,
        "MLFLOW_BACKEND_STORE_URI": uri,  # not an argument, where a password would show in `ps`
    }
    server = start_tethered(tethered("mlflow", *arguments), environment, log)
    try:
        with suppress(KeyboardInterrupt):
            wait_until_healthy(server, f"{url}/health", "MLflow", log)
            print(f"MLflow is at {url}. Press Ctrl-C to stop it.", flush=True)
            _browse(url)
            server.wait()
            raise RunFailed(f"MLflow's server stopped. Its log is {log}.")
    finally:
        stop_tethered([server], grace_seconds=10)
        scrub(log)


def _browse(url: str) -> None:
    # With no screen, Python would start a text browser in this terminal.
    if sys.platform == "darwin" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"):
        webbrowser.open(url)
