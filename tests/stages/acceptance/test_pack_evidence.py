"""What a pack takes of a run: the same figures, and none of the buyer's text."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from rig.data import prose
from rig.packs import files_in
from rig.simulated_fleet import SimulatedFleet
from rig.trainer_logs import header, imported, lines
from rig.trials import SMALL, trained
from seatrial.compose import compose
from seatrial.core.errors import BadInput
from seatrial.core.events import (
    Failed,
    Launched,
    Warned,
    event_file,
    heard_file,
    read_events,
)
from seatrial.core.messages import chinese, tr
from seatrial.core.readings import Readings
from seatrial.core.results import Result
from seatrial.stages.acceptance.evidence import copy_evidence
from seatrial.stages.evaluate import evaluate, load_exam
from seatrial.stages.screen.findings import findings_of
from seatrial.stages.screen.record import Screen
from seatrial.stages.screen.spec import ScreenSpec
from seatrial.stages.train.history import RunHistory
from seatrial.stages.verdict import reliability
from seatrial.stages.verdict.evidence import busy
from seatrial.stages.verdict.runs import runs_in
from seatrial.stages.verdict.spec import CompareSpec
from seatrial.stages.verdict.stage import judge
from seatrial.trial.spec import TrialSpec

REFERENCE = Path(__file__).parents[3] / "results/reference"
MARKER = "zqxmarker"


def copied(run, tmp_path):
    """Copying the copy must change nothing."""
    copy_evidence(run, once := tmp_path / "once")
    copy_evidence(once, twice := tmp_path / "twice")
    assert files_in(once) == files_in(twice)
    copy_evidence(twice, twice)
    assert files_in(once) == files_in(twice)
    return once


def holding(folder, marker=MARKER):
    return {name for name, text in files_in(folder).items() if marker.encode() in text}


def changed(run, **fields):
    Result.read(run).model_copy(update=fields).write(run)


@pytest.fixture
def run(tmp_path):
    """One that read a corpus of the buyer's."""
    return shutil.copytree(REFERENCE / "corpus", tmp_path / "run")


@pytest.mark.slow
def test_a_real_run_keeps_its_figures_and_loses_its_text(tmp_path):
    corpus, exam = tmp_path / f"{MARKER}-corpus", tmp_path / f"{MARKER}-exam/val"
    for folder in (corpus, exam):
        folder.mkdir(parents=True)
    for number in range(30):
        text = f"{prose(number, 300)} {MARKER} {prose(100 + number, 300)}"
        (corpus / f"{number}.txt").write_text(text, "utf-8")
    (corpus / f"{MARKER}.xyz").write_text("passed over")
    rows = [f"{n},{MARKER}{n}?,a{MARKER},b,c,d,{'ABCD'[n % 4]}" for n in range(8)]
    (exam / "law_val.csv").write_text("\n".join(["id,question,A,B,C,D,answer", *rows]))
    keys = [*SMALL, f"data.path={corpus}", f"eval.path={exam.parent}", "eval.shots=0"]
    keys += ["train.steps=12", "drill.faults=[nan]", f"launcher.setup=[': {MARKER}']"]
    (run,) = trained(tmp_path, "run", *keys)
    spec, model = compose([*keys, f"home={tmp_path}"]), run.folder / "train/model"
    sat = evaluate(
        spec.eval, load_exam(spec.eval, spec.store), model, spec.cluster, run.folder / "eval"
    )
    changed(
        run.folder,
        command=" ".join(["seatrial drill", *keys[:-1]]),
        files=run.result.files | {"eval/predictions": "eval/predictions.jsonl"},
        metrics=run.result.metrics | sat.metrics,
    )
    assert {"result.json", "config.yaml", "eval/predictions.jsonl"} <= holding(run.folder)

    (run,), (copy,) = runs_in(run.folder), runs_in(copied(run.folder, tmp_path))
    assert not holding(copy.folder)
    assert sorted(files_in(copy.folder)) == [
        *("config.yaml", "eval/predictions.jsonl", "result.json"),
        *("train/attempts/1/launcher.jsonl", "train/attempts/1/rank0.jsonl"),
        *("train/fingerprint.json", "train/injected/0000.json", "train/recipe.json"),
        *("train/steps.csv", "train/timeline.json", "train/validation.csv"),
    ]
    assert copy.answers == run.answers
    assert copy.metrics == {k: v for k, v in run.metrics.items() if "/chosen/" not in k}
    events = [[*read_events(one.folder / "train")] for one in (run, copy)]
    assert [*map(repr, events[0])] == [*map(repr, events[1])]  # a NaN is not equal to itself
    (alarm,) = RunHistory(events[1]).alarms
    assert alarm.message in copy.result.notices
    assert all(is_translated for _, is_translated in chinese(alarm.message))
    TrialSpec.model_validate(yaml.safe_load((copy.folder / "config.yaml").read_text("utf-8")))


def test_copies_give_the_verdict_of_their_runs(tmp_path):
    runs = [REFERENCE / "demo", REFERENCE / "ascend_sim"]
    copies = [copied(run, tmp_path / run.name) for run in runs]
    before, after = (judge(*map(runs_in, pair), CompareSpec()) for pair in (runs, copies))
    assert after.checks == before.checks
    assert Readings.model_validate_json((copies[0] / "doctor/readings.json").read_bytes())


def test_a_screen_is_copied_whole(run, tmp_path):
    fleet = SimulatedFleet(8)
    fleet.slow = {(1, "matmul", 0): 0.8}
    unjudged = [tr("{} cannot be read: {}.", "n0002", "its counters")]
    screen = fleet.screen().model_copy(update={"unjudged": unjudged})
    found = findings_of(screen, ScreenSpec(), run / "screen")
    files = {name: str(file.relative_to(run)) for name, file in found.files.items()}
    changed(run, files=files, notices=unjudged)
    copy = copied(run, tmp_path)
    assert files_in(copy / "screen") == files_in(run / "screen")
    assert [node.host for node in Screen.of_run(copy).having("fail")] == ["n0001"]
    assert [*map(chinese, Result.read(copy).notices)] == [*map(chinese, unjudged)]


def test_marks_are_the_same_whatever_the_key(run, tmp_path):
    changed(run, files={"eval/predictions": "eval/predictions.jsonl"})
    copies = []
    for right, wrong in ("AB", "DC"):
        rows = [
            {"prediction": right, "cloze_prediction": wrong, "answer": right},
            {"prediction": wrong, "answer": None},
            {"prediction": MARKER, "answers": [MARKER, right], "is_right": True},
        ]
        text = "\n".join(json.dumps({"subject": "s", "id": str(n)} | x) for n, x in enumerate(rows))
        (run / "eval/predictions.jsonl").write_text(text)
        copies.append(files_in(copy := copied(run, tmp_path)))
        assert runs_in(copy)[0].answers == runs_in(run)[0].answers
    assert copies[0] == copies[1]
    assert not holding(copy)
    assert not holding(copy, "eval/chosen/")


def test_an_imported_log_keeps_its_figures_and_quotes_no_line(tmp_path):
    cut = f" iteration 201/ 300 | {MARKER} is a straggler | consumed samples: 3216 |\n"
    run = imported(tmp_path / "log", header() + lines() + cut)
    assert holding(run.folder) == {"result.json"}
    (copy,) = runs_in(copied(run.folder, tmp_path))
    assert not holding(copy.folder)
    assert (copy.metrics, copy.record) == (run.metrics, run.record)
    assert len(copy.result.notices) == len(run.result.notices)


def test_notices_that_the_verdict_counts_survive_without_their_ids_too(run, tmp_path):
    told = [
        "Silent corruption at step 3.",
        "Rank 1's device is left out from now on.",
        "Rank 1 is a straggler.",
        "Rank 1's device reported heat.",
        "Device gpu-1 (rank 1) reports heat.",
        "Device gpu-1 is slow: 3%.",
        "The link 0-1 is slow: 3%.",
        "The checkpoint of step 3 could not be written.",
        "The durable copy of step-3 is damaged.",
        "Device 0 is in use by others, so its figures may be too low.",
    ]
    changed(run, notices=[*told, f"Read {MARKER}.", tr(MARKER), tr("机密{}", 1)])
    (copy,) = runs_in(copied(run, tmp_path))
    assert copy.result.notices == told
    assert busy(copy)
    events = (*reliability._OF_THE_DEVICES, *reliability._OF_THE_STORAGE)
    assert all(event.count(copy) for event in events)


def test_a_failure_keeps_our_words_and_loses_what_they_quote(run, tmp_path):
    events = [Launched(), Failed(message=f"KeyError: {MARKER}", bad_input=False)]
    file = event_file(run / "train", 1, None)
    file.parent.mkdir(parents=True)
    file.write_text("".join(x.model_dump_json() + "\n" for x in events) + f'{{"torn {MARKER}\n')
    changed(run, status="failed", error=tr("Rank {} failed: {}", 3, events[1].message))
    copy = copied(run, tmp_path)
    assert not holding(copy)
    error = Result.read(copy).error
    assert error == "Rank 3 failed: …"
    assert all(is_translated for _, is_translated in chinese(error))


def test_a_run_on_seeded_data_keeps_a_librarys_error_but_no_secret(tmp_path):
    run = shutil.copytree(REFERENCE / "demo", tmp_path / "run")
    result = json.loads((run / "result.json").read_text("utf-8"))
    result |= {"status": "failed", "error": f"CUDA error: ECC, with HF_TOKEN={MARKER}"}
    (run / "result.json").write_text(json.dumps(result))
    assert Result.read(copied(run, tmp_path)).error == "CUDA error: ECC, with HF_TOKEN=***"


def test_the_launchers_copy_of_the_events_is_taken_if_it_is_longer(run, tmp_path):
    said = [Warned(message=f"Number {n}.").model_dump_json() + "\n" for n in range(3)]
    event_file(run / "train", 1, 0).parent.mkdir(parents=True)
    event_file(run / "train", 1, 0).write_text(said[0])
    heard_file(run / "train", 1, 0).write_text("".join(said))
    assert len([*read_events(copied(run, tmp_path) / "train")]) == 3


@pytest.mark.parametrize(
    "path", ["../outside.csv", "ABSOLUTE", "train/link.csv", "data/account.json", "train/x.log"]
)
def test_a_result_cannot_lead_the_copy_to_another_file(run, tmp_path, path):
    for file in (
        outside := tmp_path / "outside.csv",
        run / "data/account.json",
        run / "train/x.log",
    ):
        file.write_text(MARKER)
    (run / "train/link.csv").symlink_to(outside)
    path = path.replace("ABSOLUTE", str(outside))
    changed(run, files={"train/steps": path, "doctor/readings": path})
    (copy,) = runs_in(copied(run, tmp_path))
    assert not holding(copy.folder)
    assert copy.steps is None
    assert "doctor/readings" not in copy.result.files


def test_a_linked_folder_is_not_followed(run, tmp_path):
    (run / "doctor").rename(tmp_path / "elsewhere")
    (run / "doctor").symlink_to(tmp_path / "elsewhere")
    assert not (copied(run, tmp_path) / "doctor").exists()


def test_repeats_stay_repeats(tmp_path):
    for seed in "01":
        shutil.copytree(REFERENCE / "corpus", tmp_path / "runs" / seed)
    assert len(runs_in(copied(tmp_path / "runs", tmp_path))) == 2


def test_what_is_no_run_leaves_the_earlier_copy(run, tmp_path):
    before = files_in(copy := copied(run, tmp_path))
    with pytest.raises(BadInput, match="is not a run's folder"):
        copy_evidence(tmp_path / "absent", copy)
    assert files_in(copy) == before
