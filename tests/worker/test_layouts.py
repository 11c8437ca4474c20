"""Real DeepSpeed ranks against a plain torch loop."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from rig.jobs import run, tiny_job
from rig.oracle import train_plainly
from seatrial.core.jobs import Export
from seatrial.core.layout import Layout

pytestmark = pytest.mark.slow

CASES = {
    f"dp{dp}-zero{zero}-micro{micro}": {"layout": Layout(dp=dp, zero=zero), "micro_batch": micro}
    for dp, micro in ((1, 8), (1, 2), (2, 2))
    for zero in range(4)
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("layouts")


@pytest.fixture(scope="module")
def reference(tokens, folder):
    return train_plainly(tiny_job(tokens), folder / "reference")


@pytest.fixture(scope="module")
def ledgers(tokens, folder):
    jobs = [
        tiny_job(tokens, name, export=Export(folder=folder / name, tokenizer=None), **changes)
        for name, changes in CASES.items()
    ]
    jobs.append(tiny_job(tokens, "bf16", precision="bf16"))
    ledgers = {}
    for ranks in {job.layout.ranks for job in jobs}:
        ledgers |= run([job for job in jobs if job.layout.ranks == ranks], folder)
    return ledgers


@pytest.mark.parametrize("case", CASES)
def test_losses_and_gradient_norms_are_plain_torchs(ledgers, reference, case):
    steps = ledgers[case].steps
    assert [step.loss for step in steps] == pytest.approx(reference.losses, rel=1e-4)
    assert [step.grad_norm for step in steps] == pytest.approx(reference.norms, rel=1e-4)
    assert ledgers[case].val_loss == pytest.approx(reference.val_loss, rel=1e-4)


@pytest.mark.usefixtures("ledgers")
@pytest.mark.parametrize("case", CASES)
def test_the_export_is_the_model_that_plain_torch_trained(folder, reference, case):
    tokens = torch.arange(16)[None]
    logits = AutoModelForCausalLM.from_pretrained(folder / case)(tokens).logits
    torch.testing.assert_close(logits, reference.model(tokens).logits, atol=1e-4, rtol=0)


def test_bf16_follows_fp32_closely_but_not_exactly(ledgers, reference):
    losses = [step.loss for step in ledgers["bf16"].steps]
    assert losses == pytest.approx(reference.losses, rel=0.03)
    assert losses != pytest.approx(reference.losses, rel=1e-5)
