"""Prefect and MLflow go away, hang or refuse, and the run does not mind."""

import json
import subprocess
import sys
import threading

import psutil
import pytest

from rig.cli import TINY_TRAINING, environment, result_in, start, wait_for
from rig.copies import copy_in, differences, sync
from rig.records import trial_id
from rig.servers import gateway_to, mlflow_server
from seatrial.tracking.tracker import Tracker

pytestmark = pytest.mark.slow

STEPS = 200


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with mlflow_server(tmp_path_factory.mktemp("outage") / "mlflow") as server:
        yield server


@pytest.fixture
def gateway(server, monkeypatch):
    with gateway_to(server) as gateway:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", gateway.url)
        yield gateway


def held_by(server, trial):
    return copy_in(server.folder / "mlflow.db", trial, artifacts=server.folder / "artifacts")


def prefect_server_of(pid, port=""):
    (server,) = (
        child
        for child in psutil.Process(pid).children()
        if child.status() != psutil.STATUS_ZOMBIE
        and "prefect.server" in (words := " ".join(child.cmdline()))
        and words.endswith(port)
    )
    return server


@pytest.mark.soak
def test_a_drill_ends_well_though_prefect_is_killed_and_mlflow_is_away_then_refuses(
    home, server, gateway, tmp_path
):
    out = tmp_path / "run"
    command = ["drill", "drill.faults=[kill]", f"train.steps={STEPS}", *TINY_TRAINING]
    drill = start(*command, f"home={home}", f"out={out}", MLFLOW_TRACKING_URI=gateway.url)
    try:
        wait_for((out / "train/attempts/1/rank0.jsonl").exists)
        gateway.rule = lambda body: (0, b"")
        prefect_server_of(drill.pid).kill()
        wait_for((out / "train/model").exists)
        gateway.rule = lambda body: (403, b"no") if b'"train/mfu_causal"' in body else None
    finally:
        shown, errors = drill.communicate(timeout=300)
    assert (drill.returncode, "Traceback" in errors) == (0, False), errors
    assert "Rank 0 was ended by SIGKILL" in errors
    assert errors.count("goes on without Prefect") == errors.count("train    done") == 1
    assert "seatrial sync" in shown
    metrics, trial = result_in(out)["metrics"], held_by(server, trial_id(out))["trial"]
    assert (metrics["drill/noticed"], metrics["stability/restarts"]) == (1, 1)
    assert [step for name, step, _ in trial["curves"] if name == "train/loss"] == [
        *range(1, STEPS + 1)
    ]
    assert {name for name in metrics if trial["figures"].get(name) != metrics[name]} == {
        "train/mfu_causal"
    }
    assert (trial["status"], "result.json" in trial["files"]) == ("FINISHED", False)

    assert sync(out, home=home) == 1
    gateway.rule = lambda body: None
    assert sync(out, home=home) == sync(out, home=home, experiment="afresh") == 0
    afresh = copy_in(
        server.folder / "mlflow.db", trial_id(out), "afresh", server.folder / "artifacts"
    )
    assert differences(held_by(server, trial_id(out)), afresh) == []
    assert afresh["trial"]["files"]["result.json"] == (out / "result.json").read_bytes()
    assert "MLflow" not in str(result_in(out)["notices"])


@pytest.mark.parametrize(
    ("status", "reply"),
    [
        (400, b'{"error_code": "BAD_REQUEST"}'),
        (401, b"<html>"),
        (403, b'{"detail": "no"}'),
        (413, b"<html>"),
        (500, b'{"error_code": "INTERNAL_ERROR"}'),
    ],
)
def test_a_refused_item_loses_only_itself(server, gateway, tmp_path, status, reply):
    gateway.rule = lambda body: (status, reply) if b'"bad"' in body else None
    tracker = Tracker(tmp_path, "seatrial", str(status))
    tracker.open("trial")
    tracker.log_step((), 1, {"before": 1, "bad": 2, "after": 3})
    tracker.end((), "ok")
    tracker.seal("whole")
    assert not tracker.close()
    trial = held_by(server, str(status))["trial"]
    assert (trial["status"], trial["figures"]) == ("FINISHED", {"before": 1, "after": 3})
    assert trial["tags"]["seatrial.whole"] == ""


def test_a_batch_that_is_too_large_arrives_in_parts_and_a_busy_server_loses_nothing(
    server, gateway, tmp_path
):
    tracker, busy = Tracker(tmp_path, "seatrial", "large"), [(503, b"")]
    tracker.open("trial")
    gateway.rule = lambda body: busy.pop() if busy else (413, b"") if len(body) > 3000 else None
    for step in range(100):
        tracker.log_step((), step, {"loss": step})
    assert tracker.close()
    assert held_by(server, "large")["trial"]["curves"] == [("loss", n, n) for n in range(100)]


def test_a_hanging_mlflow_is_left_behind(gateway, tmp_path):
    tracker, released = Tracker(tmp_path, "seatrial", "hung"), threading.Event()
    tracker.open("trial")
    assert tracker.flush()
    gateway.rule = lambda body: released.wait() and (0, b"")
    tracker.end((), "ok")
    try:
        assert not tracker.close(patience_seconds=0.2)
        assert isinstance(tracker.problem, TimeoutError)  # ours: MLflow's client is still waiting
    finally:
        released.set()


FREEZES_ITS_SERVER = """
import json, os, signal, sys
from seatrial.flows import orchestration

ran = []

@orchestration.task("stage")
def stage(name):
    ran.append(name)
    if name == "first":
        orchestration._PATIENCE_SECONDS = orchestration._LAST_CHANCE_SECONDS = 0.3
        os.kill(int(sys.argv[1]), signal.SIGSTOP)
    return name.upper()

@orchestration.flow("frozen", "frozen")
def trial():
    return [stage("first"), stage("second")]

with orchestration.orchestrated("frozen"):
    print(json.dumps([trial(), trial(), ran]))
"""


def test_a_hanging_prefect_repeats_no_stage_loses_no_result_and_lets_the_process_end(
    prefect_url, tmp_path
):
    frozen = prefect_server_of(None, prefect_url.removesuffix("/api").rpartition(":")[2])
    try:
        done = subprocess.run(
            [sys.executable, "-c", FREEZES_ITS_SERVER, str(frozen.pid)],
            env=environment(
                PREFECT_API_URL=prefect_url,
                PREFECT_HOME=str(tmp_path),
                PREFECT_API_REQUEST_TIMEOUT="3600",  # so that any wait for it would be endless
            ),
            capture_output=True,
            text=True,
            timeout=180,
        )
    finally:
        frozen.resume()
    assert (done.returncode, done.stderr.count("goes on without Prefect")) == (0, 1), done.stderr
    results = ["FIRST", "SECOND"]
    assert json.loads(done.stdout) == [results, results, ["first", "second"] * 2]
