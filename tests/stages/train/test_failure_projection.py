"""The projection against Daly's formula, the theory of queues, and a replay."""

import math
import runpy

import numpy as np
import pytest

from rig.data import REPOSITORY, real
from seatrial.core.errors import BadInput
from seatrial.core.events import Committed, Launched, Ready, Saved, Step
from seatrial.health.failure_model import assumed_model, draw_future, fit_model
from seatrial.health.replay import Job, replay
from seatrial.stages.train.failures import check_failures, failures_of
from seatrial.stages.train.history import RunHistory
from seatrial.stages.train.projection import project, projection_metrics
from seatrial.stages.train.spec import ProjectionSpec
from seatrial.stages.train.stability import Costs

DAY, NODES, STEP = 86_400, 400, 10
COSTS = Costs(stall_seconds=120, write_seconds=300, down_seconds=3600)


def model_of(starts, repairs, days):
    return fit_model(starts, repairs, np.zeros(len(starts)), NODES, days)


@pytest.fixture(scope="module")
def at_random():
    """Two faults a day, each of a day."""
    return model_of(np.random.default_rng(0).random(20_000) * 10_000, np.ones(20_000), 10_000)


@pytest.mark.parametrize("nodes", [50, 400, 1000, 80_000])
def test_random_faults_give_dalys_goodput_at_any_size(at_random, nodes):
    mtbf, costs = DAY / 2 * NODES / nodes, Costs(3000 / nodes, 0, 1e6 / nodes)
    found = project(at_random, nodes, costs, 0.01, 1, spares=10_000)
    interval = found.checkpoint_every * 0.01
    taken = mtbf * math.exp(costs.down_seconds / mtbf)
    taken *= math.expm1((interval + costs.stall_seconds) / mtbf)
    assert found.chosen.goodput == pytest.approx(interval / taken, abs=0.004)
    assert interval == pytest.approx(math.sqrt(2 * costs.stall_seconds * mtbf), rel=0.05)


def test_random_faults_leave_a_poisson_number_in_repair_and_the_rule_buys_the_best(at_random):
    found = project(at_random, NODES, COSTS, STEP, 30, with_table=True)
    for row in found.by_spares:
        enough = sum(math.exp(-2) * 2**n / math.factorial(n) for n in range(row.spare_nodes + 1))
        assert row.waiting_share == pytest.approx(1 - enough, abs=0.012)
    assert found.chosen == max(found.by_spares, key=lambda row: row.goodput_per_node_bought)
    assert 6 <= found.chosen.spare_nodes <= 8
    assert found.chosen == project(at_random, NODES, COSTS, STEP, 30).chosen


def test_a_short_future_begins_with_the_nodes_in_repair_that_littles_law_gives():
    model, rng = assumed_model(1), np.random.default_rng(0)
    down = [draw_future(model, 500, 0.5, rng).down_at_first for _ in range(50)]
    assert np.mean(down) == pytest.approx(500 * model.repairs.mean(), rel=0.02)


@pytest.mark.parametrize(("nodes", "spares"), [(400, 400), (400, 8), (200, 4)])
def test_bursts_and_long_repairs_give_a_replays_goodput(nodes, spares):
    rng, days = np.random.default_rng(1), 2000
    starts = np.repeat(rng.random(1500) * days, 4) + rng.exponential(0.002, 6000)
    repairs = np.repeat(rng.lognormal(-0.5, 1, 1500), 4)
    found = project(model_of(starts, repairs, days), nodes, COSTS, STEP, 30, spares)
    faults = np.stack([starts, starts + repairs], 1) * DAY
    job = Job(found.checkpoint_every * STEP, 120, 300, 3600, spares)
    halls = rng.integers(NODES // nodes, size=6000)
    replayed = [replay(faults[halls == one].tolist(), days * DAY, job) for one in set(halls)]
    assert found.chosen.goodput == pytest.approx(
        np.mean([one.goodput for one in replayed]), abs=0.01
    )


def test_open_repairs_are_taken_to_last_as_the_longer_ones_did():
    repairs = np.array([1.0] * 30 + [9.0] * 10 + [math.nan] * 2)
    model = fit_model(np.arange(42.0), repairs, np.array([0] * 40 + [2, 20]), NODES, 60)
    assert model.repairs[-2:].tolist() == [9, 20]


def test_less_evidence_gives_a_wider_interval():
    def width(model):
        chosen = project(model, NODES, COSTS, STEP, 365, spares=400).chosen
        return chosen.goodput_high - chosen.goodput_low

    rng = np.random.default_rng(0)
    long, short = (model_of(rng.random(2 * n) * n, np.ones(2 * n), n) for n in (1000, 20))
    assert 1.5 * width(long) < width(short) < width(assumed_model(2 / NODES))


@pytest.fixture
def record(tmp_path):
    rows = [f"n{day % 5},{day}" for day in range(40)]
    rows += [f"m{day % 5},{day}" for day in range(40)]
    (tmp_path / "faults.csv").write_text("node,day\n" + "\n".join(rows))
    return tmp_path / "faults.csv"


def test_a_record_of_dates_alone_has_no_false_bursts_and_borrows_its_repairs(record):
    found = failures_of(ProjectionSpec(failures=record, record_nodes=100, record_days=40), 8)
    assert found.model.faults_a_node_day == pytest.approx(80 / 100 / 40)
    assert np.median(np.diff(found.model.starts)) > 0.2
    assert found.model.repairs.max() > 1
    assert "too few repairs" in found.notes[-1]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"record_days": 40}, r"only the nodes that failed \(10\), over 39.0 days. Set"),
        ({"record_nodes": 9, "record_days": 40}, "names 10 nodes"),
        ({"record_nodes": 10, "record_days": 30}, "span 39.0 days"),
        ({"record_nodes": 10, "failures": None}, "Name it in projection.failures"),
        ({"failures": "absent.csv"}, "cannot be read"),
    ],
)
def test_what_a_record_covers_is_asked_for_and_checked(record, keys, message):
    with pytest.raises(BadInput, match=message):
        check_failures(ProjectionSpec(**{"failures": record} | keys))


def test_a_run_is_projected_from_the_record_at_its_own_costs(record):
    events = [Launched(time=0), Ready(time=600, step=0)]
    events += [
        Step(time=600 + 10 * n, step=n, loss=2, grad_norm=1, lr=1, seconds=10) for n in range(1, 21)
    ]
    events += [Saved(time=802, what="checkpoint", step=20, seconds=2)]
    events += [Committed(time=803, step=20, seconds=1)]
    spec = ProjectionSpec(failures=record, record_nodes=128, record_days=40, spare_nodes=100)
    told = []
    metrics = projection_metrics(RunHistory(events), spec, told.append)
    assert metrics["projection/mtbf_hours"] == pytest.approx(12)
    lost = 600 / 43_200 + math.sqrt(2 * 2 / 43_200)  # restarts, and Young's first order
    assert metrics["projection/goodput"] == pytest.approx(1 - lost, abs=0.002)
    assert told[0].text.startswith("Failures follow faults.csv: 80 in 40 days on 128 nodes")


def test_the_shipped_constants_are_those_that_the_script_fits():
    script = runpy.run_path(str(REPOSITORY / "scripts" / "fit_failures.py"))
    fitted = script["as_yaml"](script["fit"](real("field/failure_traces")))
    assert fitted == (REPOSITORY / "conf" / "failures.yaml").read_text("utf-8")
