"""`seatrial serve`, with its own real Prefect server, a real MLflow server and a webhook."""

import json
import os
import signal
import subprocess
import sys
import urllib.request
from importlib import import_module

import psutil
import pytest
import yaml
from mlflow import MlflowClient

from rig.cli import alive, environment, result_in, seatrial, start, wait_for
from rig.data import REPOSITORY
from rig.recording import recording_server
from rig.servers import mlflow_server
from rig.trials import SMALL, trained
from seatrial.compose import compose, requests_for
from seatrial.flows.servers import free_port

pytestmark = pytest.mark.slow

SECRETS = ("hunter2-pass", "hook-token-123", "hf_secret_456")


def ask(port, path, body):
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/api/{path}", json.dumps(body).encode(), headers
    )
    with urllib.request.urlopen(request) as answer:
        return json.load(answer)


def test_a_scheduled_nightly_fails_on_a_regression_and_tells_everyone(plant, tmp_path):
    (baseline,) = trained(tmp_path, "baseline", *SMALL)
    plant("backward")
    port = free_port()
    overrides = ["backend=planted", f"compare.baseline={baseline.folder}", "doctor.enabled=false"]
    overrides += ["schedule.nightly.cron=* * * * *", "schedule.timezone=Asia/Shanghai"]
    with mlflow_server(tmp_path / "mlflow") as tracking, recording_server() as (hook, calls):
        uri = tracking.url.replace("://", f"://me:{SECRETS[0]}@")
        serve = start(
            *("serve", *overrides, f"schedule.port={port}", f"home={tmp_path / 'home'}"),
            MLFLOW_TRACKING_URI=uri,
            SEATRIAL_WEBHOOK_URL=f"http://127.0.0.1:{hook}/{SECRETS[1]}",
            HF_TOKEN=SECRETS[2],
            PREFECT_RUNNER_POLL_FREQUENCY="1",
            PREFECT_SERVER_SERVICES_SCHEDULER_RECENT_DEPLOYMENTS_LOOP_SECONDS="1",
        )
        try:
            assert "nightly: * * * * * (Asia/Shanghai)" in serve.stdout.readline()
            wait_for(lambda: calls or serve.poll() is not None)
            failed = {"flow_runs": {"state": {"type": {"any_": ["FAILED"]}}}}
            wait_for(lambda: ask(port, "flow_runs/filter", failed))
            (flow_run, *_) = ask(port, "flow_runs/filter", failed)
            (artifact, *_) = ask(
                port, "artifacts/filter", {"artifacts": {"type": {"any_": ["markdown"]}}}
            )
            deployments = {one["name"]: one for one in ask(port, "deployments/filter", {})}
            children = psutil.Process(serve.pid).children(recursive=True)
            listening = {c.laddr.ip for child in alive(children) for c in child.net_connections()}
        finally:
            os.killpg(serve.pid, signal.SIGINT)
            said = "".join(serve.communicate(timeout=120))
        wait_for(lambda: not alive(children), seconds=20)

        assert flow_run["auto_scheduled"]
        assert "backward pass first parts at layer 2" in flow_run["state"]["message"]
        assert "backward pass first parts at layer 2" in artifact["data"]
        assert calls[0]["verdicts"][0]["verdict"] == "fail"
        assert deployments["weekly"]["schedules"][0]["schedule"]["timezone"] == "Asia/Shanghai"
        assert listening == {"127.0.0.1"}

        client = MlflowClient(tracking.url)
        experiment = client.get_experiment_by_name("seatrial").experiment_id
        query = "tags.`seatrial.path` = 'trial' and attributes.status = 'FINISHED'"
        run = client.search_runs([experiment], query)[-1]
        out = tmp_path / "home" / "runs" / os.path.basename(calls[0]["runs"][0])  # noqa: PTH119
        assert run.data.metrics["train/val_loss"] == result_in(out)["metrics"]["train/val_loss"]
        by_id = seatrial(
            "compare", baseline.folder, run.info.run_id, f"home={tmp_path}", MLFLOW_TRACKING_URI=uri
        )
    assert (by_id.returncode, "first parts at layer 2" in by_id.stdout) == (1, True), by_id.stderr
    texts = [said.encode(), *(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())]
    assert not [secret for secret in SECRETS for text in texts if secret.encode() in text]


@pytest.mark.soak
def test_a_scheduled_screen_tells_of_a_failed_node_and_is_kept_for_the_next(home, prefect_url):
    overrides = [f"home={home}", "screen.minutes=0.01", "screen.memory_share=0.001", "device=h100"]
    overrides += ["launcher.ranks_per_node=1"]
    code = f"from seatrial.flows.scheduled import screen; screen({overrides})"
    with recording_server() as (hook, calls):
        url = f"http://127.0.0.1:{hook}/"
        variables = environment(PREFECT_API_URL=prefect_url, SEATRIAL_WEBHOOK_URL=url)
        done = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True)
    assert done.returncode == 1
    assert calls[0]["text"].startswith("seatrial screen: Of 1 nodes, 1 failed"), done.stderr
    assert (home / "last-screen").read_text().split() == calls[0]["runs"]


def test_the_work_pools_deployments_are_the_served_ones():
    schedule = compose([]).schedule
    deployments = yaml.safe_load((REPOSITORY / "prefect.yaml").read_text())["deployments"]
    assert [one["name"] for one in deployments] == ["nightly", "weekly"]
    for one in deployments:
        module, _, name = one["entrypoint"].rpartition(".")
        assert getattr(import_module(module), name).name == f"seatrial-{one['name']}"
        assert one["schedules"][0]["cron"] == getattr(schedule, one["name"]).cron
        assert requests_for("run", one["parameters"]["overrides"], multirun=True)
