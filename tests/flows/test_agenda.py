"""What `accept` will run, and what it refuses before any work."""

import json
import re

import pytest

from rig.contracts import SPEED, STEADY, twins_run
from rig.manual import REPOSITORY
from rig.trainer_logs import header, lines
from seatrial.compose import compose
from seatrial.core.errors import BadInput
from seatrial.distributed.layout import check_layout
from seatrial.flows.accepting import accept_anywhere
from seatrial.flows.agenda import Program, given_runs, site_for
from seatrial.stages.acceptance.contract import read_contract
from seatrial.trial.inputs import possible_shapes

TWIN = f"workload: dense_8b_tiny, metric: {SPEED}, at_least: 1"
NODES = ["backend=nvidia", "launcher=torchrun", "launcher.ranks_per_node=8"]


@pytest.fixture
def dry_run(tmp_path, capsys):
    def dry_run(text, *overrides):
        if text:
            (tmp_path / "c.yaml").write_text(text)
        words = [f"home={tmp_path}/home", f"out={tmp_path}/pack", *overrides]
        assert accept_anywhere(text and str(tmp_path / "c.yaml"), words, True, True) == 0
        assert not (tmp_path / "pack").exists()
        return {job["name"]: job for job in json.loads(capsys.readouterr().out)["jobs"]}

    return dry_run


def contract(*clauses, top=""):
    return top + "\nclauses:\n" + "".join(f"  - {{{one}}}\n" for one in clauses)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "devices"), [("h100-512", 512), ("ascend-910b-256", 256)])
def test_a_dry_run_has_a_valid_layout_and_a_duration_for_every_workload(dry_run, name, devices):
    jobs = dry_run((REPOSITORY / f"contracts/{name}.yaml").read_text())
    for workload in ("dense_8b", "dense_70b", "moe_30b", "long_context", "images"):
        job = jobs[f"train-{workload}"]
        sizes = re.findall(r"\b(?:dp|tp|pp|sp|cp|ep|zero)=\d+", job["layout"])
        spec = compose([f"workload={workload}", *(f"parallel.{one}" for one in sizes)])
        check_layout(spec.parallel, possible_shapes(spec)[0], spec.train.seq_len, "bf16")
        assert (spec.parallel.ranks, job["seconds"] > 60) == (devices, True)
    assert jobs["soak-dense_8b"]["seconds"] == 72 * 3600
    assert [*jobs][-1] == "soak-dense_8b"


def test_it_runs_just_what_the_clauses_need_and_shares_a_run(dry_run, tmp_path):
    twins_run(tmp_path / "old", devices=16)
    text = contract(
        f"workload: dense_8b_tiny, metric: {STEADY}, at_least: 0.9, hours: 2",
        "metric: stability/interruptions, at_most: 1, hours: 8",
        TWIN,
        "metric: train/step_seconds, at_most: 9, from: old",
        "metric: doctor/all_reduce_gb_per_s, at_least: 1, devices: 8",
        top="device: h100",
    )
    jobs = dry_run(
        text, *NODES, "launcher.hosts=n[1-4]", "launcher.spares=1", "launcher.exclude=n2"
    )
    assert {name: (job["devices"], job["hours"]) for name, job in jobs.items()} == {
        "doctor-on-8": (8, None),
        "train-dense_8b_tiny": (16, None),
        "soak-dense_8b_tiny": (16, 8),
    }


def test_a_workload_of_the_contracts_own_takes_all_devices_and_its_references_batch(tmp_path):
    (tmp_path / "a100.log").write_text(header() + lines())
    top = "device: h100\nworkloads: {ours: [model=llama3_1_8b]}"
    (file := tmp_path / "c.yaml").write_text(
        contract(f"workload: ours, metric: {SPEED}, of: a100.log", top=top)
    )
    agreed = read_contract(file)
    site = site_for(agreed, [*NODES, "launcher.hosts=n[1-4]", f"home={tmp_path}"], is_dry=False)
    program = Program(site, agreed, dict(given_runs(agreed, tmp_path, site, tmp_path, tmp_path)))
    spec = compose(program.jobs["train-ours"].overrides)
    assert (spec.train.seq_len, spec.train.global_batch) == (8192, 16 * 32 // 8)
    assert (spec.plan.choose, spec.plan.devices, spec.data.source) == (True, 32, "synthetic")


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        (contract(TWIN, top="devices: 256"), [], "for 256 devices, and the cluster has 1"),
        (contract(TWIN), ["model.layers=1"], "belongs in the contract"),
        (contract(TWIN), ["train.precision=${oc.select:x,fp8}"], "belongs in the contract"),
        (contract(TWIN), ["train.hours=1"], "The clauses decide"),
        (
            contract(TWIN, top="settings: [screen.tolerance=0.03]"),
            ["screen.tolerance=0.5"],
            "among the contract's settings",
        ),
        (contract(TWIN), [*NODES, "launcher.hosts=n[1-4]"], "give the clause devices: 16"),
        (contract(f"{TWIN}, of: absent.log"), [], "absent.log does not exist"),
        (contract(f"{TWIN}, of: published", top="device: h100"), [], "nothing is published"),
        (contract(TWIN, top="workloads: {x: [launcher.setup=ls]}"), [], "no place in a contract"),
        (contract(TWIN, top="workloads: {x: [train.lrr=1]}"), [], "Did you mean train.lr"),
        (
            contract(TWIN, top="workloads: {dense_8b_tiny: [model.layers=1]}"),
            [],
            "differs from the standard one in model.layers",
        ),
        (
            contract(f"workload: dense_70b, metric: {SPEED}, at_least: 1", top="device: h100"),
            [],
            "No layout fits 8",
        ),
    ],
    ids=range(12),
)
def test_a_contract_that_cannot_be_judged_is_refused_before_any_work(
    dry_run, tmp_path, text, overrides, message
):
    with pytest.raises(BadInput, match=message):
        dry_run(text, *overrides)
    assert not (tmp_path / "home/accept").exists()


def test_with_no_contract_one_is_written_for_the_device(dry_run, tmp_path):
    jobs = dry_run(None, "device=h100", "plan.devices=64")
    (file,) = tmp_path.glob("home/contracts/*.yaml")
    written = read_contract(file)
    assert (written.device, written.devices) == ("h100", 64)
    assert [one.of for one in written.clauses if one.metric.name == SPEED] == ["published"]
    assert {job["kind"] for job in jobs.values()} == {"screen", "doctor", "train", "drill", "soak"}
