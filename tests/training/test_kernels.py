"""How a run chooses its kernels, on real ranks."""

import json

import pytest

from rig.jobs import DENSE, run, tiny_job
from rig.layouts import TIED_GELU, job_named, worst_errors
from rig.oracle import train_plainly
from rig.trials import SMALL, trained
from seatrial.backends.kernels.spec import KINDS, KernelSpec
from seatrial.checkpoint.manifest import Checkpointing
from seatrial.core.errors import BadInput
from seatrial.core.events import Warned, read_events
from seatrial.distributed.layout import Layout
from seatrial.launch.spec import BackendSpec, Cluster
from seatrial.stages.verdict.numerics import layer_errors
from seatrial.training.records import Fingerprint

pytestmark = pytest.mark.slow

PLANTED = Cluster(BackendSpec(name="planted"))


@pytest.fixture(scope="module")
def plain(tokens, tmp_path_factory):
    return train_plainly(tiny_job(tokens, shape=DENSE, steps=4), tmp_path_factory.mktemp("plain"))


def names_of(history):
    return dict(pair.split("=") for pair in history.ready.kernels.split())


@pytest.mark.parametrize(
    ("fault", "words", "alarm"),
    [
        ("wrong_kernel", "on rank 0: its error is", None),
        ("wrong_kernel_on_one_device", "on rank 1: its error is", "device_alarm"),
        ("missing_kernel", "on rank 0: division by zero", None),
    ],
)
def test_a_kernel_that_fails_its_check_is_named_and_no_rank_uses_it(
    plant, tokens, plain, tmp_path, fault, words, alarm
):
    plant(fault)
    job = tiny_job(tokens, shape=DENSE, steps=4, layout=Layout(dp=2))
    history = run([job], tmp_path, PLANTED)[job.name]
    (warning,) = (event for event in read_events(tmp_path) if isinstance(event, Warned))
    assert f"The swiglu kernel vendors failed its check {words}" in warning.message
    assert (warning.alarm, names_of(history)["swiglu"]) == (alarm, "plain")
    assert max(worst_errors(history, plain)) < 1e-5


def test_a_kernel_that_the_user_names_is_never_replaced(plant, tokens, tmp_path):
    plant("wrong_kernel")
    for name, words in (("vendors", "failed its check"), ("other", "Set it to vendors or plain")):
        with pytest.raises(BadInput, match=words):
            run([tiny_job(tokens, kernels=KernelSpec(swiglu=name))], tmp_path, PLANTED)


def test_the_plain_forms_and_onednn_train_what_plain_torch_does(plant, tokens, tmp_path):
    plant("prefers_onednn")
    all_plain = KernelSpec(**{kind: "plain" for kind in KINDS if kind != "fp8"})
    jobs = [
        job_named("moe tp=2", tokens, tmp_path, steps=4, kernels=all_plain),
        job_named("pangu dp=2 zero=3", tokens, tmp_path, steps=4),
    ]
    histories = run(jobs, tmp_path, PLANTED)
    assert set(names_of(histories["moe tp=2"]).values()) == {"plain"}
    assert names_of(histories["pangu dp=2 zero=3"])["linear"] == "onednn"
    for job in jobs:
        reference = train_plainly(job, tmp_path / f"plain {job.name}")
        assert max(worst_errors(histories[job.name], reference)) < 1e-4


def test_a_resumed_run_keeps_its_kernels_though_another_is_now_faster(plant, tokens, tmp_path):
    def trained_to(steps, name):
        # At a constant rate, so that a shorter run is the start of a longer one.
        optimizer = tiny_job(tokens).optimizer.model_copy(update={"warmup": 0, "decay": 0})
        saving = {
            "checkpointing": Checkpointing(folder=tmp_path / name),
            "kernels_file": tmp_path / f"{name}.json",
        }
        job = tiny_job(tokens, steps=steps, optimizer=optimizer, **saving)
        return run([job], tmp_path, PLANTED)[job.name]

    plant("prefers_onednn")
    whole, _ = trained_to(6, "whole"), trained_to(3, "cut")
    plant("prefers_plain")
    resumed, new = trained_to(6, "cut"), trained_to(1, "new")
    assert [names_of(one)["linear"] for one in (resumed, new)] == ["onednn", "plain"]
    assert [step.loss for step in resumed.steps] == [step.loss for step in whole.steps[3:]]


@pytest.mark.usefixtures("plant")
def test_a_backend_from_before_kernels_still_trains_and_its_result_names_them(tmp_path):
    (older,) = trained(tmp_path, "run", *SMALL, "backend=older", "train.kernels.rope=PLAIN")
    assert older.result.environment["kernels"] == (
        "linear=plain norm=plain rope=plain swiglu=plain attention=plain loss=by_hand "
        "optimizer=fused"
    )


@pytest.mark.soak
def test_many_passes_in_bf16_add_up_to_the_gradient_of_one(tokens, tmp_path):
    """Summed in bf16, these are off by 0.8% and more."""
    shape = TIED_GELU.model_copy(update={"layers": 2})
    sizes = {"shape": shape, "steps": 0, "seq_len": 4, "global_batch": 128, "precision": "bf16"}
    layouts = [Layout(dp=2), Layout(dp=2), Layout(dp=2, zero=2), Layout(dp=2, zero=3), Layout(pp=2)]
    jobs = [
        tiny_job(
            tokens,
            str(number),
            layout=layout,
            micro_batch=layout.pp if number else 64,
            fingerprint=tmp_path / f"{number}.json",
            **sizes,
        )
        for number, layout in enumerate(layouts)
    ]
    run(jobs, tmp_path)
    whole, *summed = (Fingerprint.model_validate_json(job.fingerprint.read_text()) for job in jobs)
    errors = [max(one.gradient for one in layer_errors(whole, other)) for other in summed]
    assert max(errors) < 0.006, errors


@pytest.mark.soak
def test_nothing_compiles_once_the_steps_have_begun(plant, tokens, tmp_path):
    plant("watched")
    cases = ["dense dp=2 zero=3 recompute=full", "moe dp=2 ep=2"]
    jobs = [job_named(f"{case} compile=true", tokens, tmp_path, steps=5) for case in cases]
    histories = run(jobs, tmp_path, PLANTED)
    for job in jobs:
        reference = train_plainly(job, tmp_path / f"plain {job.name}")
        assert max(worst_errors(histories[job.name], reference)) < 1e-4
        notes = json.loads((tmp_path / f"{job.name} 1.json").read_text())
        assert notes["graphs"] > 2
        assert notes["late_graphs"] == 0
