"""A real acceptance of this machine. Tests share its cores, so no timed clause need pass."""

import csv
import json
import os
import signal

import pytest

from rig.cli import result_in, seatrial, start, wait_for
from rig.contracts import SPEED, STEADY
from seatrial.stages.acceptance.record import Acceptance

pytestmark = pytest.mark.slow
SOAK_SECONDS = 4.5
CONTRACT = f"""\
devices: 1
workloads:
  small: [model.hidden=32, data.vocab=64, data.random_tokens=20000, train.seq_len=16,
          train.steps=24, train.val_sequences=4, checkpoint.every=10, "drill.faults=[kill]",
          speedup.steps=14]
clauses:
  - {{workload: small, metric: {SPEED}, at_least: 1e9}}
  - {{metric: {STEADY}, at_least: 0.01, hours: {SOAK_SECONDS} s}}
  - {{metric: drill/noticed_share, at_least: 100%}}
  - {{workload: small, metric: speedup/weak_efficiency, at_least: 0.01}}
  - {{workload: small, metric: train/val_loss, at_most: 0.001}}
  - {{workload: small, metric: energy/watts, at_most: 1 MW}}
"""


def test_an_acceptance_that_is_stopped_carries_on_and_its_pack_verifies(
    home, prefect_url, tmp_path
):
    from prefect import get_client

    (contract := tmp_path / "contract.yaml").write_text(CONTRACT)
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['mlflow'] = None")
    pack, server = tmp_path / "pack", {"PREFECT_API_URL": prefect_url, "PYTHONPATH": str(tmp_path)}
    command = ["accept", contract, f"home={home}", f"out={pack}"]
    process = start(*command, **server)
    try:
        saves = lambda: [*home.glob("accept/*/soak-small/train/checkpoints/step-*")]  # noqa: E731
        wait_for(lambda: process.poll() is not None or saves())
    finally:
        os.killpg(process.pid, signal.SIGINT)
        listed, errors = process.communicate(timeout=120)
    assert process.returncode == 130, errors
    assert "soak-small" in listed
    assert "To carry on: seatrial accept" in errors
    assert seatrial("verify", pack).returncode == 2

    done = seatrial(*command, **server)
    assert done.returncode == 1, done.stderr
    assert "train-small" not in done.stderr
    speed, goodput, noticed, scaling, loss, power = Acceptance.read(pack).clauses
    assert (noticed.outcome, loss.outcome, power.outcome) == ("pass", "fail", "inconclusive")
    assert speed.outcome != "pass"
    with (pack / "runs/train-small/train/steps.csv").open() as file:
        seconds = [float(row["seconds"]) for row in csv.DictReader(file)][3:]
    assert speed.value == pytest.approx(4 * 16 * len(seconds) / sum(seconds))

    soak = result_in(pack / "runs/soak-small")["metrics"]
    assert soak["stability/planned_stops"] == 1
    assert SOAK_SECONDS <= soak["stability/steady_seconds"] < 2 * SOAK_SECONDS
    assert goodput.value == pytest.approx(soak[STEADY])
    stated = result_in(pack / "runs/weak-small")["metrics"]["speedup/weak_efficiency"]
    assert scaling.value == pytest.approx(stated)
    assert all(one.outcome == "pass" or "busy" in one.detail for one in (goodput, scaling))
    with get_client(sync_client=True) as client:
        runs = [run for run in client.read_flow_runs() if run.name == "pack"]
    assert sorted(run.state.type.value for run in runs) == ["COMPLETED", "CRASHED"]

    again = seatrial(*command, "--json")
    assert (again.returncode, json.loads(again.stdout)["verdict"]) == (1, "fail")
    assert seatrial("verify", pack, "--contract", contract).returncode == 0
