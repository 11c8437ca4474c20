"""Exams on real ranks: shared out, resumed, on a run's checkpoints, and during training."""

import csv
import json

import pytest

from rig.data import prose, write_exam
from rig.exams import FAMILIES, save_model
from rig.families import save_tiny
from rig.trials import SMALL, trained
from seatrial.compose import compose
from seatrial.core.errors import BadInput
from seatrial.core.results import Result
from seatrial.evaluation.spec import EvalSpec
from seatrial.launch.spec import Cluster
from seatrial.stages.data.stage import prepare_data
from seatrial.stages.evaluate import evaluate, find_model, load_exam
from seatrial.stages.pilot.stage import run_pilots
from seatrial.trial.inputs import training_setup

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def exam(tmp_path_factory):
    def rows(seed):
        return [[n, prose(seed + n, 4), *prose(n, 5)[:4], "ABCD"[n % 4]] for n in range(6)]

    return write_exam(tmp_path_factory.mktemp("exam"), {"a": rows(0), "b": rows(9), "c": rows(20)})


@pytest.fixture(scope="module")
def run(tmp_path_factory, exam):
    home = tmp_path_factory.mktemp("home")
    saving = ["train.steps=12", "checkpoint.every=4", "checkpoint.keep=3", "parallel.pp=2"]
    trained(home, "run", *SMALL, *saving, f"eval.path={exam}", "eval.shots=0", "eval.every=8")
    return home / "run"


@pytest.fixture
def sit(run, exam, store, tmp_path):
    def sit(out, **changes):
        spec = EvalSpec(**{"path": exam, "shots": 0, "model": str(run)} | changes)
        model = find_model(spec.model, spec.step)
        return evaluate(spec, load_exam(spec, store), model, Cluster(), tmp_path / out)

    return sit


def answers(findings):
    return [json.loads(x) for x in findings.files["eval/predictions"].read_bytes().splitlines()]


@pytest.mark.parametrize("how", ["whole", "sharded", "checkpoint", "qwen3", "qwen2_moe", "gpt2"])
def test_neither_the_number_of_ranks_nor_sharding_changes_an_answer(sit, tmp_path, how):
    """Two ranks have three parts, so one lends its share while the other still works."""
    what = {"checkpoint": {"step": 8}}.get(how, {})
    if how in FAMILIES:  # on one rank, transformers runs it
        what = {"model": str(save_model(tmp_path / "model", how))}
    if how == "qwen2_moe":  # its experts are gathered a few at a time
        folder = save_model(tmp_path / "model", "qwen3")
        what = {"model": str(save_tiny(folder, how, vocab_size=300, num_experts=13))}
    shared = sit("two", ranks=2, shard=how != "whole", **what)
    for one, two in zip(answers(sit("one", **what)), answers(shared), strict=True):
        for name in ("logprobs", "cloze_logprobs", "answer_logprob"):
            assert one.pop(name) == pytest.approx(two.pop(name), abs=1e-4)
        assert one == two


def test_an_interrupted_exam_keeps_its_answers_unless_something_changed(sit, tmp_path):
    whole = answers(sit("out"))
    first, *kept = sorted((tmp_path / "out/answers").glob("*/*"))
    first.unlink()
    written = [file.stat().st_mtime_ns for file in kept]
    resumed = sit("out")
    assert (resumed.metrics["eval/resumed_questions"], answers(resumed)) == (12, whole)
    assert [file.stat().st_mtime_ns for file in kept] == written
    assert sit("out", step=4).metrics["eval/resumed_questions"] == 0


def test_a_checkpoint_scores_as_the_model_did_during_training(run, sit):
    with (run / Result.read(run).files["train/exams"]).open() as file:
        during = {row["step"]: float(row["eval/bits_per_byte"]) for row in csv.DictReader(file)}
    after = {"8": sit("8", step=8), "12": sit("exported")}
    assert during == pytest.approx({k: v.metrics["eval/bits_per_byte"] for k, v in after.items()})
    assert during["8"] != pytest.approx(during["12"])
    with pytest.raises(BadInput, match="not among the run's checkpoints: 12, 8, 4"):
        sit("none", step=5)


def test_pilots_can_be_ranked_by_the_exam(store, tmp_path):
    # The corpus has no Russian, so the better a pilot learns it, the worse it does here.
    exam = write_exam(tmp_path / "exam", {"a": [[0, "问", "жук", "щи", "юг", "яд", "A"]]})
    pilots = ["pilot.width=32", "pilot.tokens=4000", "pilot.lr_factors=[1e-2,1,5]"]
    pilots += ["pilot.seeds=2", "pilot.mix.enabled=false"]
    ranking = [f"eval.path={exam}", "eval.shots=0", "pilot.rank_by=bits_per_byte"]
    spec = compose(["data.vocab=300", "train.seq_len=32", f"home={tmp_path}", *pilots, *ranking])
    setup = training_setup(spec, prepare_data(spec.data, store, tmp_path / "data"))
    found = run_pilots(spec.pilot, spec.scaling, setup, setup.shape(32), store, tmp_path / "out")
    rows = list(csv.DictReader(found.findings.files["pilot/runs"].read_text().split()))
    by_exam, by_loss = (min(rows, key=lambda row: float(row[k])) for k in ("bits_per_byte", "loss"))
    assert found.lr == float(by_exam["full_lr"]) != float(by_loss["full_lr"])
