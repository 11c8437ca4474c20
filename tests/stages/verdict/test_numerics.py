"""Real training, honest and with planted faults. benchmarks/verdicts.py does more of each."""

import json
import shutil

import pytest
import torch

from rig.jobs import run
from rig.layouts import job_named
from rig.oracle import train_plainly
from rig.pages import untranslated
from rig.trials import SMALL, trained
from seatrial.cli.commands import main
from seatrial.core.errors import BadInput
from seatrial.core.messages import chinese
from seatrial.report.figures import caveats
from seatrial.stages.verdict.numerics import layer_errors
from seatrial.stages.verdict.spec import CompareSpec
from seatrial.stages.verdict.stage import judge
from seatrial.training.fingerprint import _sketch
from seatrial.training.records import Fingerprint

pytestmark = pytest.mark.slow

UNTIMED = CompareSpec(judge=())


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("verdicts")


@pytest.fixture(scope="module")
def baseline(home):
    return trained(home, "baseline", *SMALL)


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.soak)])
def test_honest_fp16_passes_against_fp32(home, seed):
    exact = trained(home, f"fp32-{seed}", *SMALL, f"seed={seed}")
    half = trained(home, f"fp16-{seed}", *SMALL, f"seed={seed}", "backend=ascend_sim")
    verdict = judge(exact, half, CompareSpec())
    assert (
        verdict.headlines[0] == "PASS on numerics, stability (emulated). Not judged: speed, scores."
    )
    assert min(layer.gradient for layer in verdict.layers) > 1e-4


def test_honest_fp8_passes_and_the_verdict_says_what_its_rounding_hides(home, baseline):
    fp8 = trained(home, "fp8", *SMALL, "train.precision=fp8")
    assert "fp8 was emulated" in caveats(fp8[0].result)[0]
    verdict = judge(baseline, fp8, UNTIMED)
    assert verdict.checks[0].outcome == "pass"
    assert max(layer.output for layer in verdict.layers) > 0.04  # bf16's is about 0.01
    assert "hides smaller faults" in verdict.caveats[0]
    assert "Only the candidate trained in fp8" in verdict.caveats[1]
    assert not any("fp8" in one for one in judge(baseline, baseline, UNTIMED).caveats)


@pytest.mark.soak
def test_an_honest_deep_fp16_run_passes_though_it_breaks_the_2_per_cent_rule(home):
    deep = ["model.hidden=64", "model.layers=24", "train.steps=60", "train.validations=1"]
    deep += ["train.val_sequences=4"]
    exact, half = (
        trained(home, f"deep-{one}", *deep, f"backend={one}") for one in ("cpu", "ascend_sim")
    )
    verdict = judge(exact, half, CompareSpec())
    assert verdict.verdict == "pass", verdict.headline


@pytest.mark.parametrize(
    ("fault", "layout", "cause", "layer"),
    [
        ("backward", [], "backward", "layer 2"),
        ("backward", ["train.precision=fp16", "parallel.dp=2"], "backward", "layer 2"),
        ("rope", ["train.precision=fp16"], "forward", "layer 0"),
        ("all_reduce", ["parallel.dp=2", "parallel.zero=0"], "reduction", "head"),
        ("all_reduce", ["parallel.dp=2"], "reduction", "head"),
        ("unfused", [], None, None),
    ],
)
def test_a_planted_fault_fails_with_its_cause(home, baseline, plant, fault, layout, cause, layer):
    plant(fault)
    candidate = trained(home, f"{fault}{len(layout)}", *SMALL, "backend=planted", *layout)
    verdict = judge(baseline, candidate, UNTIMED)
    layers, curve = verdict.checks[:2]
    assert (verdict.verdict, layers.cause, layers.layer) == (
        "fail" if cause else "pass",
        cause,
        layer,
    )
    clauses = [clause for check in verdict.checks for clause in chinese(check.detail)]
    assert [text for text, is_known in clauses if not is_known] == []
    if cause in ("backward", None):
        assert curve.value < (0.01 if cause else 1e-5)  # the loss alone would not tell


def test_the_fingerprint_is_plain_torchs_in_every_layout_and_changes_no_step(tokens, tmp_path):
    layouts = ["dp=2 zero=0", "dp=2 zero=2", "dp=2 zero=3", "tp=2", "pp=2", "sp=2"]
    cases = [*(f"dense {one}" for one in layouts), "moe dp=2 ep=2", "pangu pp=2"]

    def taken(names):
        files = {name: tmp_path / f"{name}.json" for name in names}
        jobs = [job_named(n, tokens, tmp_path, steps=3, fingerprint=files[n]) for n in names]
        histories = run(jobs, tmp_path)
        return {
            n: (Fingerprint.model_validate_json(files[n].read_text()), histories[n]) for n in names
        }

    alone = taken(["dense", "moe", "pangu"])
    for model, (fingerprint, history) in alone.items():
        plain = train_plainly(job_named(model, tokens, tmp_path, steps=3), tmp_path / f"p{model}")
        norm = sum(layer.gradient.norm**2 for layer in fingerprint.layers) ** 0.5
        assert norm == pytest.approx(plain.norms[0], rel=1e-4)
        assert [step.loss for step in history.steps] == pytest.approx(plain.losses, rel=1e-5)
    for case, (fingerprint, history) in taken(cases).items():
        reference, theirs = alone[case.split()[0]]
        errors = layer_errors(reference, fingerprint)
        assert max(max(one.weights, one.output, one.gradient) for one in errors) < 1e-5, case
        assert history.val_loss == pytest.approx(theirs.val_loss, rel=1e-5), case


def test_sketches_are_about_as_far_apart_as_their_tensors():
    generator = torch.Generator().manual_seed(0)
    for difference in (
        torch.randn(50_000, generator=generator),
        torch.ones(300, 300),
        torch.eye(256),
    ):
        assert _sketch(difference, "x", 0)[1:].norm().item() == pytest.approx(
            difference.norm().item(), rel=0.3
        )


def test_a_recipe_makes_a_run_comparable_and_the_users_values_still_win(home, baseline):
    copy = shutil.copytree(baseline[0].folder, home / "copied", ignore=lambda *_: ["model"])
    others = ("parallel.dp=2", "model=ladder", "preset=bench", "train.compile=false")
    (again,) = trained(home, "again", f"recipe={copy}", *others)
    assert judge(baseline, [again], UNTIMED).verdict == "pass"
    assert again.result.choices["train.lr"].origin == "recipe"
    assert "energy/joules_per_token" not in again.result.metrics
    other = trained(home, "other", f"recipe={copy}", "train.lr=0.002", "seed=3", "data.seed=1")
    with pytest.raises(
        BadInput, match=r"data \(.*optimizer \(train\.lr=.*0\.002.*seed \(0, then 3"
    ):
        judge(baseline, other, UNTIMED)


def test_the_command_answers_in_json_and_as_a_page_that_can_be_redrawn(home, baseline, capsys):
    folder, out = baseline[0].folder, home / "verdict"
    assert main(["compare", "--json", str(folder), str(folder), f"out={out}"]) == 0
    assert json.loads(capsys.readouterr().out) == json.loads((out / "verdict.json").read_bytes())
    page = (out / "report.html").read_bytes()
    assert (page.count(b"<svg"), untranslated(out / "report.html")) == (5, [])
    (out / "report.html").unlink()
    assert main(["report", str(out)]) == 0
    assert (out / "report.html").read_bytes() == page
    assert main(["compare", str(folder), str(folder), f"out={folder}"]) == 2
