"""The twins against their shipped fp32 runs."""

import json

import numpy as np
import pytest

from rig.cli import seatrial, without_services
from rig.edits import edited
from rig.trials import trained
from seatrial.compose import compose, requests_for
from seatrial.compose.spec import GROUPS
from seatrial.core.errors import BadInput
from seatrial.flows.comparison import compare
from seatrial.flows.session import check_requests
from seatrial.stages.data.stage import prepare_data
from seatrial.stages.verdict.record import Verdict
from seatrial.stages.verdict.reference import MARK, reference_for
from seatrial.stages.verdict.runs import runs_in
from seatrial.stages.verdict.spec import CompareSpec
from seatrial.stages.verdict.stage import judge
from seatrial.training.dataset import TokenStream
from seatrial.trial.baseline import check_initial_weights, check_tokens

TWIN = "dense_8b_tiny"


def checked(home, *overrides):
    given = [*overrides, "compare.baseline=standard", f"home={home}"]
    return check_requests(requests_for("train", given))[0][0]


def copy_of_reference(folder, **changes):
    facts = {MARK: None} | changes.pop("environment", {})
    return edited(reference_for(TWIN)[0].folder, folder, environment=facts, **changes)


def with_other(folder, part, layer, **changes):
    copy_of_reference(folder, **changes)
    fingerprint = json.loads((file := folder / "train/fingerprint.json").read_text())
    fingerprint["layers"][layer][part]["projection"].reverse()
    file.write_text(json.dumps(fingerprint))
    return runs_in(folder)


def judged(candidates, twin=TWIN):
    return judge(reference_for(twin), candidates, CompareSpec())


@pytest.mark.slow
def test_an_honest_twin_learns_and_passes_on_numerics_alone(tmp_path):
    given = [f"workload={TWIN}", "compare.baseline=standard", "report.enabled=false"]
    given += ["parallel.dp=2"]  # a rank for each core
    places = [f"home={tmp_path}", f"out={tmp_path}/run"]
    done = seatrial("train", *given, *places, PYTHONPATH=without_services(tmp_path))
    assert done.returncode == 0, done.stdout + done.stderr
    headline = Verdict.of_run(tmp_path / "run").headline
    assert headline.startswith("PASS on numerics. Not judged: speed, stability.")
    (run,) = runs_in(tmp_path / "run")
    assert [run.result.environment[key] for key in ("workload", "workload_version")] == [TWIN, "1"]
    stream = TokenStream(run.folder / run.result.files["data/tokens"], "train")
    shares = np.unique(stream.read(0, len(stream)), return_counts=True)[1] / len(stream)
    assert run.metrics["train/val_loss"] < 0.6 * -np.sum(shares * np.log(shares))
    assert compare(["standard", str(run.folder)], compose(places[:1]), as_json=True) == 0


@pytest.mark.slow
@pytest.mark.soak
def test_an_honest_emulated_ascend_passes_in_another_precision_and_layout(tmp_path):
    given = ["workload=moe_30b_tiny", "backend=ascend_sim", "parallel.ep=2"]
    verdict = judged(trained(tmp_path, "run", *given), "moe_30b_tiny")
    assert verdict.headline.startswith("PASS on numerics (emulated).")


@pytest.mark.slow
def test_a_planted_fault_in_the_backward_pass_fails(tmp_path, plant):
    plant("backward")
    verdict = judged(trained(tmp_path, "run", f"workload={TWIN}", "backend=planted"))
    assert (verdict.verdict, verdict.checks[0].cause) == ("fail", "backward")


@pytest.mark.parametrize("twin", [one for one in GROUPS["workload"] if one.endswith("_tiny")])
def test_each_reference_is_of_todays_twin_and_its_data(tmp_path, twin):
    request = checked(tmp_path, f"workload={twin}")
    data = prepare_data(request.spec.data, request.spec.store, tmp_path / "data")
    check_tokens(request, data.findings.environment)
    (reference,) = reference_for(twin)
    assert reference.result.environment["workload_version"] == str(request.spec.workload.version)
    assert reference.fingerprint.precision == "fp32"
    assert reference.metrics["train/val_loss"] < 0.6 * reference.steps.loss[0]


def test_speed_and_goodput_are_never_judged_but_a_nan_bars_a_pass(tmp_path):
    steps = reference_for(TWIN)[0].steps
    slow = copy_of_reference(tmp_path / "slow", seconds=steps.seconds * 9, lost={"checkpoint": 900})
    assert judged(slow).verdict == "pass"
    broken = copy_of_reference(
        tmp_path / "nan", loss=np.where(steps.number == 9, np.nan, steps.loss)
    )
    assert judged(broken).verdict != "pass"


def test_other_initial_weights_are_inconclusive_whatever_the_losses(tmp_path):
    losses = reference_for(TWIN)[0].steps.loss
    for factor in (1, 2):
        other = with_other(tmp_path / str(factor), "weights", 2, loss=losses * factor)
        assert judged(other).verdict == "inconclusive"
    request = checked(tmp_path, f"workload={TWIN}")
    check_initial_weights(request, other[0].folder / "train/fingerprint.json")  # it trains on


def test_other_inputs_fail_unless_another_numpy_may_have_ordered_them(tmp_path):
    numpy = {"environment": {"numpy": "9.0"}}
    assert judged(with_other(tmp_path / "a", "output", 0)).verdict == "fail"
    assert judged(with_other(tmp_path / "b", "output", 0, **numpy)).verdict == "inconclusive"
    assert judged(with_other(tmp_path / "c", "output", 1, **numpy)).verdict == "fail"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([], "is for a twin"),
        (["workload=dense_8b"], "one of: dense_70b_tiny"),
        ([f"workload={TWIN}", "train.steps=10"], "train.steps"),
        ([f"workload={TWIN}", "seed=1"], "seed"),
        ([f"workload={TWIN}", "model.layers=2"], "model.layers"),
    ],
)
def test_only_an_unchanged_twin_has_a_standard_baseline(tmp_path, overrides, message):
    with pytest.raises(BadInput, match=message):
        checked(tmp_path, *overrides)
