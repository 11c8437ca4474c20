"""Real DeepSpeed ranks against a plain torch loop. benchmarks/parity.py runs every combination."""

import pytest
import torch

from rig.layouts import SHAPES, job_named, model_of, run_by_size, worst_errors
from rig.oracle import load_plainly, train_plainly
from seatrial.model.serving import read_model

pytestmark = pytest.mark.slow

EXACT = [
    "dense zero=0 micro_batch=8",
    *(f"dense zero={zero} micro_batch=2" for zero in range(4)),
    *(f"dense dp=2 zero={zero}" for zero in range(4)),
    *(f"dense dp=2 zero={zero} offload=true" for zero in (1, 3)),
    *(f"dense dp=2 zero={zero} overlap=true bucket_mib=0.01" for zero in (2, 3)),
    *(f"dense {axis}=2 zero={zero}" for axis in ("tp", "sp") for zero in (0, 3)),
    "dense pp=2 zero=1",
    *(f"{model} pp=2 zero=0" for model in SHAPES),
    *(f"moe dp=2 ep=2 zero={zero}" for zero in (0, 1, 2)),
    *(f"{model} {layout}" for model in ("moe", "pangu") for layout in ("tp=2", "sp=2")),
    "tied_gelu tp=2",
    "tied_gelu dp=2 zero=3",
    "dense tp=2 tp_overlap=true",
    "moe tp=2 tp_overlap=true recompute=full",
    "dense recompute=selective",
    "dense pp=2 recompute=[0,2]",
    "pangu dp=2 zero=3 recompute=full",
    *(
        f"{family} tp=2"
        for family in ("llama", "qwen3_moe", "qwen2_moe", "deepseek_v3", "telechat")
    ),
    *(f"{family} dp=2 zero=3" for family in ("qwen3", "telechat")),
    *(f"{family} pp=2" for family in ("qwen2", "deepseek_v3")),
    *(f"{family} dp=2 ep=2 zero=2" for family in ("mixtral", "deepseek_v2", "deepseek_v3")),
    "deepseek_v3 sp=2 recompute=selective",
    *(f"{model} cp=2" for model in ("moe", "pangu", "mistral", "deepseek_v3")),
    *(f"dense mask_documents=true {axis}=2" for axis in ("dp", "pp", "sp", "cp")),
    "dense mask_documents=true tp=2 tp_overlap=true recompute=full",
    "mistral mask_documents=true cp=2 zero=3 recompute=selective",
    "moe cp=2 sp=2",
    "dense mask_documents=true cp=4",
    "deepseek_v3 dp=2 ep=2 pp=2",
    "dense tp=2 pp=2 zero=0",
    "dense dp=2 tp=2",
    "pangu tp=2 pp=2",
    "moe dp=4 ep=2 zero=2",
]
HALF = [
    "dense precision=bf16",
    "dense precision=fp16",
    "dense pp=2 precision=fp16",
    "dense dp=2 zero=3 precision=bf16",
    "moe dp=2 ep=2 precision=fp16",
    "tied_gelu pp=2 precision=bf16",
    "dense dp=2 overlap=true bucket_mib=0.01 precision=bf16",
    "dense dp=2 zero=2 offload=true precision=bf16",
    "moe tp=2 precision=bf16",
    "dense dp=2 zero=3 precision=fp8",
    "deepseek_v3 cp=2 precision=bf16",
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("layouts")


def job_of(case, tokens, folder):
    """Half precision has longer to learn, and fp16 to find its scale. Two passes do for four."""
    changes = {"steps": 20 if "fp16" in case else 8 if case in HALF else 4}
    if any(axis in case for axis in ("tp=", "sp=", "cp=")) and "dp=" not in case:
        changes["micro_batch"] = 4
    return job_named(case, tokens, folder, **changes)


@pytest.fixture(scope="module")
def reference(tokens, folder):
    trained = {}

    def of(case):
        job = job_of(case, tokens, folder)
        if (name := f"plain {model_of(case)} {job.steps}") not in trained:
            trained[name] = train_plainly(job, folder / name)
        return trained[name]

    return of


@pytest.fixture(scope="module")
def histories(tokens, folder):
    return run_by_size([job_of(case, tokens, folder) for case in EXACT + HALF], folder)


@pytest.mark.parametrize("case", EXACT)
def test_losses_and_gradient_norms_are_plain_torchs(histories, reference, case):
    assert max(worst_errors(histories[case], reference(case))) < 1e-4
    assert histories[case].val_loss == pytest.approx(reference(case).val_loss, rel=1e-4)


@pytest.mark.usefixtures("histories")
@pytest.mark.parametrize("case", EXACT)
def test_the_export_is_the_model_that_plain_torch_trained(folder, reference, case):
    tokens = torch.arange(16)[None]
    theirs = load_plainly(folder / case, reference(case).model.shape)(tokens)
    torch.testing.assert_close(
        read_model(folder / case)[0].logits(tokens), theirs, atol=1e-4, rtol=0
    )
    torch.testing.assert_close(theirs, reference(case).model(tokens), atol=1e-3, rtol=0)


@pytest.mark.parametrize("case", [case for case in EXACT if case.startswith("moe")])
def test_the_experts_balance_and_drops_are_logged_as_they_were(histories, reference, case):
    routings = [step.routing for step in histories[case].steps]
    assert [r.aux_loss for r in routings] == pytest.approx(reference(case).balances, rel=1e-4)
    assert [r.dropped_share for r in routings] == pytest.approx(reference(case).drops)
    assert min(reference(case).drops) > 0
    assert all(sum(r.load) == pytest.approx(1) and r.imbalance >= 4 * max(r.load) for r in routings)


@pytest.mark.parametrize("case", HALF)
def test_half_precision_starts_as_fp32_does_but_not_exactly_and_learns(histories, reference, case):
    first = histories[case].steps[0]
    assert 0 < abs(first.loss / reference(case).losses[0] - 1) < 0.01
    assert histories[case].val_loss < 1.2 * reference(case).val_loss
    assert (first.loss_scale is not None) == ("fp16" in case)


@pytest.mark.parametrize("case", HALF)
def test_half_precisions_first_gradient_is_plain_torchs(histories, tokens, folder, case):
    """fp16 may skip steps to find its loss scale. The weights are then still the initial ones."""
    first = next(step for step in histories[case].steps if not step.skipped)
    frozen = job_of(case, tokens, folder).model_copy(update={"lr": 0.0, "steps": first.step})
    plain = train_plainly(frozen, folder / f"frozen {case}")
    assert first.grad_norm == pytest.approx(plain.norms[-1], rel=0.05 if "fp8" in case else 0.02)
