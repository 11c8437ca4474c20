"""What a release stored opens whole. These tests use only what the manual offers."""

import csv
import json
import sqlite3
from contextlib import closing
from importlib import metadata
from pathlib import Path

import pytest

import seatrial
from rig.cli import result_in
from rig.cli import seatrial as command
from rig.records import mlflow_client, mlflow_runs
from rig.release import RELEASES, offered_by, unpacked
from seatrial.compose import compose
from seatrial.stages.data.stage import prepare_data

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


@pytest.fixture
def root(release, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return unpacked(release, tmp_path)


def losses(run):
    with (run / "train/steps.csv").open() as file:
        return [float(row["loss"]) for row in csv.DictReader(file)]


@pytest.mark.parametrize(("name", "status"), [("finished", "ok"), ("stopped", "interrupted")])
def test_a_result_opens_whole(root, name, status):
    written, opened = result_in(root / name), seatrial.load(name).result.model_dump()
    assert written["status"] == status
    assert {key: opened[key] for key in written} == written


def test_prepared_data_is_taken_as_it_is_and_not_when_damaged(release, root, monkeypatch):
    offered = offered_by(release)
    # A store's entries belong to the libraries that made them.
    monkeypatch.setattr(metadata, "version", lambda name: offered["libraries"].get(name, "new"))
    overrides = [one for one in offered["stored_by"]["finished"][1:] if "out=" not in one]
    spec = compose([*overrides, "data.enabled=false"])
    (entry,) = root.glob("home/store/data/[!.]*")

    probes = tuple(map(tuple, offered["exam_probes"]))

    def prepared():
        return prepare_data(spec.data, spec.store, Path("again"), exam=probes)

    stored = result_in(root / "finished")
    assert prepared().folder == entry
    (Path(spec.data.path) / "fetch.py").write_text("print('which that release did not read')")
    assert prepared().findings.metrics["data/tokens"] == stored["metrics"]["data/tokens"]
    with next(entry.glob("tokens/train-*")).open("r+b") as tokens:
        tokens.write(bytes(64))
    with pytest.raises(seatrial.BadInput, match="damaged"):
        prepared()


@pytest.mark.slow
def test_a_stopped_run_carries_on_to_the_finished_ones_losses(release, root):
    before = result_in(root / "stopped")["metrics"]["train/steps_done"]
    done = command(*offered_by(release)["stored_by"]["stopped"])
    assert done.returncode == 0, done.stderr
    metrics = result_in(root / "stopped")["metrics"]
    assert metrics["stability/resumed_from_step"] == before > 0
    assert losses(root / "stopped") == pytest.approx(losses(root / "finished"), rel=1e-3)

    runs = mlflow_runs(root / "home", root / "stopped")
    assert {run.info.status for run in runs.values()} == {"FINISHED"}
    logged = mlflow_client(root / "home").get_metric_history(
        runs["trial"].info.run_id, "train/loss"
    )
    assert sorted(one.step for one in logged) == list(range(1, metrics["train/steps_done"] + 1))

    verdict = seatrial.compare("finished", "stopped", "compare.judge=[]", "home=home")
    assert verdict.verdict == "pass", verdict.headline


@pytest.mark.slow
def test_a_finished_runs_own_command_only_shows_its_result(release, root):
    done = command(*offered_by(release)["stored_by"]["finished"])
    assert (done.returncode, "has already ended" in done.stderr) == (0, True), done.stderr


@pytest.mark.slow
def test_an_mlflow_run_is_a_baseline_and_a_new_run_has_all_its_metrics_and_files(release, root):
    stored = result_in(root / "finished")
    with closing(sqlite3.connect(root / "home/mlflow.db")) as database:
        query = "select run_uuid from runs where status = 'FINISHED' and name like '%finished'"
        ((run_id,),) = database.execute(query).fetchall()
    words = [one for one in offered_by(release)["stored_by"]["finished"] if "out=" not in one]
    done = command(*words, f"compare.baseline={run_id}", "compare.judge=[]", "out=new")
    assert done.returncode == 0, done.stdout + done.stderr
    new = result_in(root / "new")
    for part in ("metrics", "files", "environment", "choices"):
        assert stored[part].keys() - new[part].keys() == set(), part
    assert (
        stored["metrics"].keys()
        <= mlflow_runs(root / "home", root / "new")["trial"].data.metrics.keys()
    )
    assert json.loads((root / "new/verdict/verdict.json").read_bytes())["verdict"] == "pass"
    assert "Validation loss" in seatrial.redraw("finished").read_text("utf-8")
