"""Multiruns, and the user's own Prefect and MLflow."""

import socket

import pytest

from rig.cli import TINY_TRAINING, result_in, seatrial
from rig.data import write_corpus
from rig.records import mlflow_runs, prefect_states

pytestmark = pytest.mark.slow


@pytest.fixture
def dead_url():
    """A port that is ours, and on which nothing listens."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{holder.getsockname()[1]}"


def test_a_multirun_goes_on_past_a_diverged_job_and_its_runs_compare(home, prefect_url, tmp_path):
    done = seatrial(
        *("run", "-m", "train.lr=1e30,3e-3", "train.steps=8", *TINY_TRAINING),
        *(f"{stage}.enabled=false" for stage in ("scaling", "pilot", "eval")),
        *(f"data.path={write_corpus(tmp_path / '语料')}", f"home={home}", f"out={tmp_path / 'm'}"),
        PREFECT_API_URL=prefect_url,
    )
    assert done.returncode == 1
    assert "Lower train.lr" in done.stderr
    wild, sane = tmp_path / "m" / "0", tmp_path / "m" / "1"
    assert [result_in(out)["status"] for out in (wild, sane)] == ["diverged", "ok"]
    assert "train/val_loss" not in result_in(wild)["metrics"]
    assert "Training diverged" in (wild / "report.html").read_text("utf-8")
    assert [result_in(out)["metrics"]["data/reused"] for out in (wild, sane)] == [0, 1]

    trials = [mlflow_runs(home, out)["trial"] for out in (wild, sane)]
    assert [(t.info.status, t.data.params["train.lr"]) for t in trials] == [
        ("FAILED", "1e+30"),
        ("FINISHED", "0.003"),
    ]
    assert all("train/loss" in trial.data.metrics for trial in trials)
    assert [prefect_states(home, out)[0] for out in (wild, sane)] == [["FAILED"], ["COMPLETED"]]


def test_a_dead_mlflow_server_does_not_stop_the_work(prefect_url, dead_url, tmp_path):
    done = seatrial(
        *(
            "data",
            f"data.path={write_corpus(tmp_path / 'c')}",
            f"home={tmp_path}/h",
            f"out={tmp_path}/o",
        ),
        PREFECT_API_URL=prefect_url,
        MLFLOW_TRACKING_URI=dead_url.replace("://", "://user:hunter2@"),
    )
    assert done.returncode == 0, done.stderr
    assert result_in(tmp_path / "o")["metrics"]["data/docs_kept"] == 12
    assert "MLflow could not be reached" in done.stdout
    assert not (tmp_path / "h" / "mlflow.db").exists()
    assert "did not take" in (tmp_path / "o" / "seatrial.log").read_text()
    assert not [f for f in tmp_path.rglob("*") if f.is_file() and b"hunter2" in f.read_bytes()]


def test_a_dead_prefect_server_is_bad_input(dead_url, tmp_path):
    done = seatrial("data", f"home={tmp_path}", PREFECT_API_URL=f"{dead_url}/api")
    assert done.returncode == 2
    assert "PREFECT_API_URL does not answer" in done.stderr
