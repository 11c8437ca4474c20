import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from rig.fake_group import files_opened
from rig.jobs import run
from rig.layouts import job_named
from seatrial.checkpoint.manifest import Checkpointing
from seatrial.core.errors import BadInput
from seatrial.core.events import Warned, read_events

pytestmark = pytest.mark.slow

CASES = [
    *(f"dense dp=2 zero={zero}" for zero in range(4)),
    "dense dp=2 zero=2 offload=true",
    "dense tp=2",
    "dense dp=2 precision=fp16",
    "pangu pp=2",
    "moe dp=2 ep=2",
    "deepseek tp=2 zero=1",
]
# A checkpoint of the first layout, resumed in the second.
MOVES = {"dense dp=2 zero=3": "dense", "pangu pp=2": "pangu zero=3", "moe dp=2 ep=2": "moe"}
RESHARDED = {
    "dense dp=2 zero=1": "dense tp=2 zero=3",
    "dense tp=2": "dense dp=2 zero=0",
    "dense dp=2 zero=3": "dense pp=2",
    "deepseek tp=2 zero=1": "deepseek dp=2 ep=2",
}


def job_in(folder, tokens, case, source=None):
    """With a source, it starts from that run's checkpoint of step 3."""
    if source:
        shutil.copytree(source / "step-00000003", folder / f"{case} saved" / "step-00000003")
    shape = job_named(case, tokens, folder).shape.model_copy(update={"hidden": 33})  # ZeRO pads
    saving = Checkpointing(folder=folder / f"{case} saved", every=3)
    return job_named(case, tokens, folder, shape=shape, steps=6, checkpointing=saving)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    return tmp_path_factory.mktemp("unbroken")


@pytest.fixture(scope="module")
def second(tmp_path_factory):
    return tmp_path_factory.mktemp("resumed")


@pytest.fixture(scope="module")
def unbroken(first, tokens):
    return run([job_in(first, tokens, case) for case in CASES], first)


@pytest.fixture(scope="module")
def resumed(first, second, tokens, unbroken):
    damaged = shutil.copytree(first / "dense dp=2 zero=1 saved", second / "dense dp=2 saved")
    file = damaged / "step-00000006" / "part-00001.safetensors"
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    jobs = [job_in(second, tokens, case, first / f"{case} saved") for case in CASES]
    return run([*jobs, job_in(second, tokens, "dense dp=2")], second)


@pytest.mark.parametrize("case", CASES)
def test_a_resumed_run_ends_bit_for_bit_as_an_unbroken_one(first, second, unbroken, resumed, case):
    def numbers(history):
        return [(s.step, s.loss, s.grad_norm, s.lr, s.loss_scale) for s in history.steps]

    assert numbers(resumed[case]) == numbers(unbroken[case])[3:]
    weights = [load_file(folder / case / "model.safetensors") for folder in (first, second)]
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_a_damaged_checkpoint_is_passed_over_loudly(second, unbroken, resumed):
    assert resumed["dense dp=2"].resumed_from_step == 3
    assert resumed["dense dp=2"].val_loss == unbroken["dense dp=2 zero=1"].val_loss
    (warning,) = [event for event in read_events(second) if isinstance(event, Warned)]
    assert "step-00000006 is damaged" in warning.message


@pytest.mark.usefixtures("unbroken")
def test_a_checkpoint_is_versioned_and_holds_no_pickle(first):
    checkpoint = first / "dense dp=2 zero=3 saved" / "step-00000003"
    assert {file.suffix for file in checkpoint.iterdir()} == {".json", ".safetensors"}
    assert json.loads((checkpoint / "checkpoint.json").read_text())["format"] == 2


def test_another_layout_resumes_it_and_a_newer_format_is_refused(first, tokens, unbroken, tmp_path):
    jobs = [job_in(tmp_path, tokens, new, first / f"{old} saved") for old, new in MOVES.items()]
    newer = job_in(tmp_path, tokens, "dense zero=1", first / "dense tp=2 saved")
    manifest = newer.checkpointing.folder / "step-00000003" / "checkpoint.json"
    manifest.write_text(
        json.dumps(json.loads(manifest.read_text()) | {"format": 3, "checksum": "x"})
    )

    with pytest.raises(BadInput, match="newer checkpoint format"):
        run([*jobs, newer], tmp_path)
    for old, new in MOVES.items():
        losses = [e.loss for e in read_events(tmp_path) if e.event == "step" and e.job == new]
        assert losses == pytest.approx([step.loss for step in unbroken[old].steps[3:]], rel=1e-5)


def test_ranks_pass_each_other_the_pieces_of_another_layout(first, tokens, unbroken, tmp_path):
    jobs = [job_in(tmp_path, tokens, new, first / f"{old} saved") for old, new in RESHARDED.items()]
    histories = run(jobs, tmp_path)
    for old, new in RESHARDED.items():
        ours, theirs = histories[new].steps, unbroken[old].steps[3:]
        assert [(s.step, s.loss) for s in ours] == [(s.step, pytest.approx(s.loss)) for s in theirs]


def test_another_models_checkpoint_is_refused(first, tokens, unbroken, tmp_path):
    job = job_in(tmp_path, tokens, "dense", first / "dense tp=2 saved")
    wider = job.model_copy(update={"shape": job.shape.model_copy(update={"ffn": 50})})
    with pytest.raises(BadInput, match="another model's"):
        run([wider], tmp_path)


def test_a_rank_of_1024_opens_as_few_files_as_one_of_8():
    found = files_opened(8, 1024)
    assert found["8"] == found["1024"]
    assert found["1024"]["load"] == ["checkpoint.json", "part-00000.safetensors"]
