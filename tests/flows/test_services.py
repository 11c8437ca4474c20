"""Multiruns, and the user's own Prefect and MLflow."""

import socket
from itertools import pairwise

import pytest

from rig.cli import TINY_TRAINING, result_in, seatrial
from rig.copies import copy_in, differences_when_synced, sync
from rig.data import write_corpus
from rig.pages import text_of, untranslated
from rig.records import mlflow_runs, prefect_states, trial_id
from seatrial.core.events import read_events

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
    assert "in the stage train. Training diverged" in text_of(wild / "report.html")
    assert untranslated(wild / "report.html") == []
    assert [result_in(out)["metrics"]["data/reused"] for out in (wild, sane)] == [0, 1]

    trials = [mlflow_runs(home, out)["trial"] for out in (wild, sane)]
    assert [(t.info.status, t.data.params["train.lr"]) for t in trials] == [
        ("FAILED", "1e+30"),
        ("FINISHED", "0.003"),
    ]
    assert all("train/loss" in trial.data.metrics for trial in trials)
    assert [prefect_states(home, out)[0] for out in (wild, sane)] == [["FAILED"], ["COMPLETED"]]
    assert differences_when_synced(home, wild) == []


def test_a_dead_mlflow_server_does_not_stop_the_work_and_sync_makes_up_for_it(
    home, prefect_url, dead_url, tmp_path, monkeypatch
):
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

    out, before = tmp_path / "o", result_in(tmp_path / "o")
    with monkeypatch.context() as still_dead:
        still_dead.setenv("MLFLOW_TRACKING_URI", dead_url)
        assert (sync(out, home=home), result_in(out)) == (1, before)
    assert sync(out, home=home) == 0
    assert result_in(out)["notices"] == before["notices"][:-1]
    files = copy_in(home / "mlflow.db", trial_id(out))["trial"]["files"]
    assert files["result.json"] == (out / "result.json").read_bytes()
    assert b"MLflow could not" not in files["result.json"] + files["report.html"]


def test_one_stage_is_tracked_and_starts_no_server_of_its_own(home, tmp_path):
    corpus = f"data.path={write_corpus(tmp_path / 'c')}"
    tracked = {"MLFLOW_TRACKING_URI": f"sqlite:///{home}/mlflow.db"}
    done = seatrial("data", corpus, f"home={tmp_path}/h", f"out={tmp_path}/o", **tracked)
    assert (done.returncode, "Prefect" in done.stderr) == (0, False), done.stderr
    assert not (tmp_path / "h/prefect").exists()
    assert "result.json" in copy_in(home / "mlflow.db", trial_id(tmp_path / "o"))["trial"]["files"]


def test_a_dead_prefect_server_is_bad_input(dead_url, tmp_path):
    done = seatrial("data", f"home={tmp_path}", PREFECT_API_URL=f"{dead_url}/api")
    assert done.returncode == 2
    assert "PREFECT_API_URL does not answer" in done.stderr


@pytest.mark.soak
def test_three_parallel_jobs_on_a_new_store_finish_and_train_in_turn(prefect_url, tmp_path):
    home, out = tmp_path / "home", tmp_path / "m"
    done = seatrial(
        *("train", "-m", "seed=0,1,2", "multirun.parallel=3", *TINY_TRAINING, "train.steps=20"),
        *(f"home={home}", f"out={out}", "launcher.setup=['export HF_TOKEN=hf_typed_789']"),
        PREFECT_API_URL=prefect_url,
    )
    assert done.returncode == 0, done.stderr
    outs = sorted(out.iterdir())
    assert [mlflow_runs(home, one)["trial"].info.status for one in outs] == ["FINISHED"] * 3
    spans = sorted([event.time for event in read_events(one / "train")] for one in outs)
    assert all(earlier[-1] < later[0] for earlier, later in pairwise(spans))
    assert sorted(result_in(one)["metrics"]["data/reused"] for one in outs) == [0, 1, 1]
    files = [*tmp_path.rglob("*"), *tmp_path.parent.glob("home*/*/prefect/*")]
    assert not [file for file in files if file.is_file() and b"hf_typed" in file.read_bytes()]


def test_a_backend_multirun_takes_the_first_jobs_recipe_and_ends_in_a_verdict(
    home, prefect_url, tmp_path
):
    done = seatrial(
        *("run", "-m", "backend=cpu,ascend_sim", *TINY_TRAINING, "train.steps=20"),
        *(
            "scaling.enabled=false",
            "doctor.enabled=false",
            "pilot.tokens=1000",
            "pilot.width=32",
            "eval.subjects=zoology",
        ),
        *(f"home={home}", f"out={tmp_path}"),
        PREFECT_API_URL=prefect_url,
    )
    assert done.returncode == 0, done.stderr
    assert "PASS on numerics, stability" in done.stdout
    assert "Right by cloze" in text_of(tmp_path / "1/verdict/report.html")
    assert "Did it train correctly? Yes" in text_of(tmp_path / "1/report.html")
    first, second = (result_in(tmp_path / name) for name in "01")
    assert second["choices"]["train.lr"] == first["choices"]["train.lr"] | {"origin": "recipe"}
    assert second["basis"]["eval/accuracy"] == "emulated"
    shown = mlflow_runs(home, tmp_path / "1")["trial"].data
    assert shown.tags["seatrial.verdict"] == "pass"
    assert shown.tags["basis.train/val_loss"] == "emulated"
    assert shown.tags["basis.train/tokens_per_s"] == "modelled"
    assert differences_when_synced(home, tmp_path / "1") == []


@pytest.mark.soak
def test_parallel_auto_trains_in_the_plans_layout_and_checks_the_plan(home, prefect_url, tmp_path):
    done = seatrial(
        *("train", "parallel=auto", "plan.devices=2", *TINY_TRAINING, "train.steps=6"),
        *("doctor.seconds=0.01", f"home={home}", f"out={tmp_path}"),
        PREFECT_API_URL=prefect_url,
    )
    assert done.returncode == 0, done.stderr
    result = result_in(tmp_path)
    metrics, chosen = result["metrics"], result["choices"]
    assert (result["environment"]["ranks"], chosen["parallel.dp"]["origin"]) == ("2", "plan")
    assert result["environment"]["layout"].endswith(f" {chosen['train.micro_batch']['value']}")
    ratio = metrics["plan/step_seconds"] / metrics["train/step_seconds"]
    assert metrics["plan/step_error"] == pytest.approx(ratio - 1)
    ratio = metrics["plan/run_goodput"] / metrics["stability/goodput"]
    assert metrics["plan/goodput_error"] == pytest.approx(ratio - 1)
    assert "Planned seconds a step" in done.stdout
    assert differences_when_synced(home, tmp_path) == []


def test_the_gate_stops_a_trial_before_the_full_run(home, prefect_url, tmp_path):
    done = seatrial(
        *("run", *TINY_TRAINING, "train.lr=1e30", "scaling.enabled=false", "doctor.enabled=false"),
        *("pilot.tokens=500", "pilot.width=32", "pilot.ablations=[]", "pilot.mix.enabled=false"),
        *(f"home={home}", f"out={tmp_path}"),
        PREFECT_API_URL=prefect_url,
    )
    assert (done.returncode, result_in(tmp_path)["status"]) == (1, "diverged")
    assert "pilot.gate=false" in done.stderr
    assert "it diverged" in text_of(tmp_path / "report.html")
    assert untranslated(tmp_path / "report.html") == []
    assert not (tmp_path / "train").exists()
