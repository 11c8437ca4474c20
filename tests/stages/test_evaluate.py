import json

import pytest

from rig.data import prose, write_exam, write_files
from rig.jobs import TINY
from rig.oracle import write_untrained
from seatrial.core.errors import BadInput
from seatrial.core.updates import Notice
from seatrial.evaluation.spec import EvalSpec
from seatrial.files.audit import Audit
from seatrial.launch.spec import Cluster
from seatrial.stages.data.tokenizer import train_tokenizer
from seatrial.stages.evaluate import evaluate, find_model, load_exam


@pytest.fixture
def sit(store, tmp_path):
    train_tokenizer([prose(0)], 257).save(tmp_path / "model")
    model = write_untrained(tmp_path / "model", TINY.model_copy(update={"vocab": 257}), context=256)

    def run(spec):
        updates = []
        exam = load_exam(spec, store, audit=(audit := Audit()))
        findings = evaluate(spec, exam, model, Cluster(), tmp_path, updates.append, audit=audit)
        return findings, " ".join(u.text for u in updates if isinstance(u, Notice))

    return run


@pytest.mark.slow
def test_an_untrained_model_is_at_chance_on_the_demo_exam(sit):
    findings, notices = sit(EvalSpec(name="demo", shots=0))
    metrics = findings.metrics
    assert metrics["eval/cloze_accuracy_low"] < 0.25 < metrics["eval/cloze_accuracy_high"]
    assert metrics["eval/letter_mass"] == pytest.approx(4 / 257, rel=0.5)
    assert "does not follow the exam's format" in notices


@pytest.mark.slow
def test_a_split_without_answers_has_predictions_and_no_accuracy(sit, tmp_path):
    header = ("id", "question", *"ABCD")
    rows = [[7, "问", *"甲乙丙丁"], [8, "", *"甲乙丙丁"]]
    write_exam(tmp_path / "exam", {"law": rows}, "test", header)
    findings, notices = sit(EvalSpec(path=tmp_path / "exam", split="test", shots=0))
    prediction = json.loads(findings.files["eval/predictions"].read_bytes())
    assert (prediction["subject"], prediction["id"], prediction["answer"]) == ("law", "7", None)
    assert not [name for name in findings.metrics if "accuracy" in name]
    assert "no answers" in notices
    assert findings.metrics["eval/left_out/bad_rows"] == 1
    assert "line 3 has no question" in notices
    submission = json.loads(findings.files["eval/submission"].read_bytes())
    assert submission == {"law": {"7": prediction["prediction"]}}


def test_pickled_weights_are_refused(tmp_path):
    write_files(tmp_path, {"config.json": "{}", "pytorch_model.bin": "pickle"})
    with pytest.raises(BadInput, match="Convert the model to safetensors"):
        find_model(str(tmp_path))
