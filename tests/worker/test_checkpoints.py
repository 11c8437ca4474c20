import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from rig.jobs import TINY, run, tiny_job
from seatrial.core.errors import BadInput
from seatrial.core.events import Warned, history
from seatrial.core.jobs import Checkpointing, Export
from seatrial.core.layout import Layout

pytestmark = pytest.mark.slow

# Two ranks do not divide 33, so ZeRO has to pad.
ODD = TINY.model_copy(update={"hidden": 33})
STAGES = range(4)


def job_in(folder, tokens, name, **layout):
    return tiny_job(
        tokens,
        name,
        shape=ODD,
        steps=12,
        layout=Layout(**layout),
        checkpointing=Checkpointing(folder=folder / name, every=7),
        export=Export(folder=folder / f"{name}-model", tokenizer=None),
    )


def copy_up_to_step_7(folder, source, name):
    shutil.copytree(folder / source / "step-00000007", folder / name / "step-00000007")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoints")


@pytest.fixture(scope="module")
def unbroken(folder, tokens):
    return run([job_in(folder, tokens, f"zero{z}", dp=2, zero=z) for z in STAGES], folder / "a")


@pytest.fixture(scope="module")
def resumed(folder, tokens, unbroken):
    for zero in STAGES:
        copy_up_to_step_7(folder, f"zero{zero}", f"resumed{zero}")
    shutil.copytree(folder / "zero1", folder / "damaged")
    file = folder / "damaged" / "step-00000012" / "part-00001.safetensors"
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    jobs = [job_in(folder, tokens, f"resumed{zero}", dp=2, zero=zero) for zero in STAGES]
    return run([*jobs, job_in(folder, tokens, "damaged", dp=2, zero=1)], folder / "b")


@pytest.mark.parametrize("zero", STAGES)
def test_a_resumed_run_ends_bit_for_bit_as_an_unbroken_one(folder, unbroken, resumed, zero):
    def numbers(ledger):
        return [(step.step, step.loss, step.grad_norm, step.lr) for step in ledger.steps]

    assert numbers(resumed[f"resumed{zero}"]) == numbers(unbroken[f"zero{zero}"])[7:]
    ours, theirs = (
        load_file(folder / f"{name}{zero}-model" / "model.safetensors")
        for name in ("resumed", "zero")
    )
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def test_a_damaged_checkpoint_is_passed_over_loudly(folder, unbroken, resumed):
    assert resumed["damaged"].resumed_from_step == 7
    assert resumed["damaged"].val_loss == unbroken["zero1"].val_loss
    (warning,) = [event for event in history(folder / "b") if isinstance(event, Warned)]
    assert "step-00000012 is damaged" in warning.message


@pytest.mark.usefixtures("unbroken")
def test_a_checkpoint_is_versioned_and_holds_no_pickle(folder):
    checkpoint = folder / "zero3" / "step-00000007"
    assert {file.suffix for file in checkpoint.iterdir()} == {".json", ".safetensors"}
    assert json.loads((checkpoint / "checkpoint.json").read_text())["format"] == 1


def test_another_layout_resumes_it_and_a_newer_format_is_refused(folder, tokens, unbroken):
    for name in ("alone", "newer"):
        copy_up_to_step_7(folder, "zero3", name)
    manifest = folder / "newer" / "step-00000007" / "checkpoint.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))

    with pytest.raises(BadInput, match="newer checkpoint format"):
        run([job_in(folder, tokens, name) for name in ("alone", "newer")], folder / "c")
    losses = [event.loss for event in history(folder / "c") if event.event == "step"]
    assert losses == pytest.approx([step.loss for step in unbroken["zero3"].steps[7:]], rel=1e-5)
