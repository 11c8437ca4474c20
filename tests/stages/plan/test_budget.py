import csv

import pytest

from seatrial.backends.profiles import find_profile
from seatrial.core.shape import Shape
from seatrial.distributed.layout import Layout
from seatrial.stages.plan.budget import budget_findings
from seatrial.stages.plan.estimate import estimate
from seatrial.stages.plan.machine import Efficiency, Machine
from seatrial.stages.plan.spec import PlanSpec
from seatrial.stages.plan.workload import Workload
from seatrial.stages.train.spec import EnergySpec, ProjectionSpec

SHAPE = Shape(layers=32, hidden=4096, heads=32, kv_heads=8, head_size=128, ffn=14336, vocab=32000)


@pytest.fixture
def budget(tmp_path):
    load = Workload(SHAPE, 4096, 1024, 1, "bf16", Layout(dp=512))
    best = estimate(load, Machine(find_profile("a100"), "bf16", Efficiency()))

    def of(step_range=(1.0, 1.0), **keys):
        told, spec = [], PlanSpec(tokens=4e12, price_per_device_hour=2)
        specs = (spec, EnergySpec(), ProjectionSpec(**keys))
        found = budget_findings(best, *specs, step_range, tmp_path, told.append)
        metrics = {name.removeprefix("plan/"): value for name, value in found.modelled.items()}
        return metrics, " ".join(notice.text for notice in told), found.files

    return of


def test_without_failures_the_intervals_are_the_steps(budget):
    metrics, _, _ = budget((0.9, 1.3), device_mtbf_hours=1e12)
    assert metrics["spare_nodes"] == 0
    for name in ("days", "device_hours", "cost"):
        ends = [metrics[f"{name}_{end}"] / metrics[name] for end in ("low", "high")]
        assert ends == pytest.approx([0.9, 1.3], rel=0.005)


def test_with_an_exact_step_the_days_follow_the_goodput_and_the_spares_are_priced(budget):
    metrics, told, files = budget()
    assert metrics["goodput_low"] < metrics["goodput"] < metrics["goodput_high"] < 1
    steady = metrics["days"] * metrics["goodput"]
    assert metrics["days_low"] == pytest.approx(steady / metrics["goodput_high"], rel=0.002)
    assert metrics["failures"] == pytest.approx(metrics["device_hours"] / 50_677)
    spares = metrics["spare_nodes"]
    assert metrics["spare_cost"] == pytest.approx(spares * 8 * metrics["days"] * 24 * 2)
    assert "The rate of failures is assumed" in told
    assert f"{spares} beside the job's 64" in told
    rows = list(csv.DictReader(files["plan/spares"].read_text().splitlines()))
    goodputs = {int(row["spare_nodes"]): float(row["goodput"]) for row in rows}
    assert [*goodputs.values()] == sorted(goodputs.values())
    assert goodputs[0] < 0.5
    assert goodputs[spares] == pytest.approx(metrics["goodput"], abs=1e-5)


def test_a_job_that_may_never_finish_says_so(budget):
    metrics, told, _ = budget(spare_nodes=0, device_mtbf_hours=2000)
    assert metrics["spare_nodes"] == 0
    assert metrics["goodput"] < 0.01
    assert "as projection.spare_nodes says" in told
    assert "never finish" in told
