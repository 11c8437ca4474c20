import os
import signal

import psutil
import pytest

from rig.cli import TINY_TRAINING, alive, result_in, seatrial, start, wait_for
from rig.records import mlflow_client, mlflow_runs, prefect_states

pytestmark = pytest.mark.slow

STEPS = 500


def test_a_run_stopped_in_each_way_leaves_nothing_running_and_carries_on(
    home, prefect_url, tmp_path
):
    out = tmp_path / "run"
    command = ["run", *TINY_TRAINING, f"train.steps={STEPS}", "checkpoint.every=20"]
    command += [f"{one}.enabled=false" for one in ("doctor", "scaling", "pilot", "plan", "eval")]
    command += [f"home={home}", f"out={out}"]
    shared = {"PREFECT_API_URL": prefect_url}

    for attempt, sent in enumerate((signal.SIGINT, signal.SIGKILL, signal.SIGTERM), 1):
        events = out / f"train/attempts/{attempt}/rank0.jsonl"
        # Two of them start a server of their own, which must end with them.
        process = start(*command, **shared if sent == signal.SIGTERM else {})
        try:
            wait_for(lambda: events.exists() and '"checkpoint"' in events.read_text())  # noqa: B023
            children = psutil.Process(process.pid).children(recursive=True)
        finally:
            os.killpg(process.pid, sent)  # the whole group, as a terminal does
            _, errors = process.communicate(timeout=120)
        assert len(children) >= 2
        assert result_in(out)["status"] == "interrupted"
        if sent == signal.SIGKILL:
            wait_for(lambda: not alive(children), seconds=10)  # noqa: B023
            continue
        assert not alive(children)
        assert process.returncode == 128 + sent
        assert "To carry on" in errors
        assert "Traceback" not in errors
        statuses = {path: run.info.status for path, run in mlflow_runs(home, out).items()}
        assert statuses == {"trial": "KILLED", "trial/data": "FINISHED", "trial/train": "KILLED"}
        flows, tasks = prefect_states(home, out)
        assert flows == ["CRASHED"] * attempt
        assert "RUNNING" not in tasks

    reached = result_in(out)["metrics"]["train/steps_done"]
    assert seatrial(*command, **shared).returncode == 0
    metrics = result_in(out)["metrics"]
    assert 60 <= metrics["stability/resumed_from_step"] == reached < STEPS
    assert (metrics["stability/restarts"], metrics["train/steps_done"]) == (3, STEPS)
    assert (metrics["stability/planned_stops"], metrics["stability/interruptions"]) == (2, 1)
    runs = mlflow_runs(home, out)
    assert {run.info.status for run in runs.values()} == {"FINISHED"}
    history = mlflow_client(home).get_metric_history(runs["trial/train"].info.run_id, "train/loss")
    assert sorted(metric.step for metric in history) == list(range(1, STEPS + 1))
