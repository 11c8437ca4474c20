"""On a CPU nothing shows that a tensor was left on the host, or that a step waits for the device.

On an accelerator the first is a crash, and the second leaves the device idle.
"""

import json
import os
import subprocess
import sys

import pytest
import torch

from rig.data import REPOSITORY
from rig.fake_devices import OnTheHost
from rig.jobs import run
from rig.layouts import job_named
from rig.plugin.host_waits import waits_by_caller
from seatrial.health.faults import FaultSpec
from seatrial.launch.spec import BackendSpec, Cluster

pytestmark = pytest.mark.slow

# Each with a layer's waits: on plain kernels, and on a GPU's.
ON_FAKE_DEVICES = {
    **{
        f"{model} {layout}": (0, 0)
        for model in ("dense", "pangu", "tied_gelu")
        for layout in ("dp=8", "tp=8", "sp=8", "dp=2 pp=4", "tp=2 sp=2 pp=2 recompute=selective")
    },
    "dense dp=2 tp=4 tp_overlap=true recompute=full": (0, 0),
    "dense dp=4 tp=2 precision=fp8": (0, 0),
    "dense cp=8": (0, 0),
    "dense cp=2 sp=2 tp=2 mask_documents=true recompute=selective": (0, 0),
    "deepseek dp=2 cp=2 tp=2": (3 / 4, 0),
    "moe dp=4 tp=2": (1, 0),
    "moe dp=2 sp=2 pp=2": (1, 1),  # it has a capacity
    "moe dp=8 ep=2": (1, 1),
    "moe dp=4 ep=4 tp=2 recompute=selective": (1, 1),
    "moe dp=4 ep=2 pp=2 recompute=full": (2, 2),
}
# The waits of a whole step of two passes or more: DeepSpeed's, and ours. The guard reads the loss
# twice, the update each group's norm, and a layer of experts its loads in each pass.
OF_A_STEP = {
    "dense dp=2 zero=0": (0, 3),
    "dense dp=2 zero=1": (3, 4),
    "dense dp=2 zero=2 precision=bf16": (4, 4),
    "dense dp=2 zero=3 precision=bf16": (1, 4),
    "dense dp=2 overlap=true precision=fp16": (4, 4),
    "dense tp=2 precision=bf16": (4, 4),
    "dense sp=2 precision=bf16": (4, 4),
    "dense pp=2 precision=bf16": (4, 4),
    "moe dp=2 ep=2 precision=bf16": (5, 5 + 3 * 2),
}


@pytest.fixture(scope="module")
def traces():
    done = subprocess.run(
        [sys.executable, "-m", "rig.fake_devices", *ON_FAKE_DEVICES],
        env=os.environ | {"PYTHONPATH": f"{REPOSITORY}/tests:{os.environ.get('PYTHONPATH', '')}"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("case", ON_FAKE_DEVICES)
def test_the_passes_leave_nothing_on_the_host_and_wait_no_more_than_they_did(traces, case):
    for kernels, waits in zip(("plain", "gpu"), ON_FAKE_DEVICES[case], strict=True):
        for rank in (0, 7):
            assert traces[f"{case}/{kernels}/{rank}"] == {"waits": waits, "on_host": []}


def test_the_tracers_see_what_they_look_for():
    with OnTheHost() as host:
        torch.arange(4).to("meta")
    assert host.operators
    x = torch.arange(4)
    with waits_by_caller() as waits:
        x.tolist(), int(x.sum()), x[x > 1], x.bincount(), x.repeat_interleave(x), bool(x[0])
        x.repeat_interleave(x, output_size=6), x.cumsum(0)
    assert waits.total() == 6


def test_a_whole_step_on_deepspeed_waits_no_more_than_it_did(plant, tokens, tmp_path):
    plant("watched")
    jobs = [job_named(case, tokens, tmp_path, steps=2, faults=FaultSpec()) for case in OF_A_STEP]
    run(jobs, tmp_path, Cluster(BackendSpec(name="planted")))
    for case, (theirs, ours) in OF_A_STEP.items():
        waits = json.loads((tmp_path / f"{case} 1.json").read_text())["waits"]
        assert (waits.pop("deepspeed", 0), sum(waits.values())) == (theirs, ours), (case, waits)
