"""The projected goodput beside a replay: on simulated records, and on halves of a real one."""

import argparse
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np

from seatrial.files.failures import read_faults
from seatrial.health.failure_model import FailureModel, Floats, assumed_model, fit_model
from seatrial.health.replay import Job, replay
from seatrial.stages.train.projection import DAY_SECONDS, Projection, project
from seatrial.stages.train.spec import LLAMA_3_DEVICE_MTBF_HOURS
from seatrial.stages.train.stability import Costs, best_interval_seconds, expected_goodput

STEP_SECONDS = 10
COSTS = {"quick": Costs(5, 60, 900), "slow": Costs(60, 300, 3600), "dire": Costs(600, 0, 10_800)}
SUBSETS = 40


@dataclass(frozen=True)
class Half:
    nodes: np.ndarray
    starts: Floats
    repairs: Floats
    days: float


def halves(nodes: np.ndarray, starts: Floats, repairs: Floats, days: float) -> tuple[Half, Half]:
    """The second begins with the repairs that the first left open."""
    early, late = starts < days / 2, starts + repairs >= days / 2
    first = Half(nodes[early], starts[early], repairs[early], days / 2)
    return first, Half(nodes[late], starts[late] - days / 2, repairs[late], days / 2)


def fitted(half: Half, nodes: int) -> FailureModel:
    """It does not know the ends that come after its last day."""
    is_open = half.starts + half.repairs > half.days
    lasted = np.where(is_open, half.days - half.starts, 0)
    return fit_model(half.starts, np.where(is_open, np.nan, half.repairs), lasted, nodes, half.days)


def replayed(half: Half, all_nodes: int, nodes: int, job: Job) -> Floats:
    """A job smaller than the cluster is replayed on many random sets of its nodes."""
    rng, found = np.random.default_rng(0), []
    for _ in range(1 if nodes == all_nodes else SUBSETS):
        own = np.isin(half.nodes, rng.permutation(all_nodes)[:nodes])
        times = np.stack([half.starts, half.starts + half.repairs], 1)[own] * DAY_SECONDS
        found.append(replay(times.tolist(), half.days * DAY_SECONDS, job).goodput)
    return np.array(found)


def job_of(found: Projection, costs: Costs) -> Job:
    seconds = (costs.stall_seconds, costs.write_seconds, costs.down_seconds)
    return Job(found.checkpoint_every * STEP_SECONDS, *seconds, found.chosen.spare_nodes)


def daly(costs: Costs, faults_a_day: float) -> float:
    mtbf = DAY_SECONDS / faults_a_day
    return expected_goodput(costs, best_interval_seconds(costs, mtbf), mtbf)


def on_trace(path: Path, all_nodes: int, days: float) -> None:
    log = read_faults(path)
    first, second = halves(log.nodes, log.start_days, log.repair_days, days)
    model = fitted(first, all_nodes)
    print(
        f"{len(first.starts)} faults in the first half, {(second.starts >= 0).sum()} in the second"
    )
    print(
        "nodes costs spares | projected (90%)      replayed  error | Daly's error | on first half"
    )
    sizes = (all_nodes // 8, all_nodes // 2, all_nodes)
    for nodes, (name, costs), kind in product(sizes, COSTS.items(), ("rule", "ample", "2%")):
        count = {"rule": None, "ample": all_nodes, "2%": math.ceil(0.02 * nodes)}[kind]
        found = project(model, nodes, costs, STEP_SECONDS, second.days, count)
        ours = found.chosen
        job = job_of(found, costs)
        real, own = (replayed(half, all_nodes, nodes, job).mean() for half in (second, first))
        print(
            f"{nodes:5} {name:5} {kind:5} {ours.spare_nodes:3} | {ours.goodput:6.1%} "
            f"({ours.goodput_low:.1%} to {ours.goodput_high:.1%}) {real:6.1%} "
            f"{100 * (ours.goodput - real):+6.2f} | "
            f"{100 * (daly(costs, found.faults_a_day) - real):+6.2f} | "
            f"{100 * (ours.goodput - own):+6.2f}"
        )


def at_random(rng: np.random.Generator, days: float) -> Floats:
    return rng.random(rng.poisson(2 * days)) * days


def in_bursts(rng: np.random.Generator, days: float) -> Floats:
    """Each fault sets off half a fault more, minutes to hours later: a Hawkes process."""
    found = [rng.random(rng.poisson(days)) * days]
    while len(found[-1]):
        causes = np.repeat(found[-1], rng.poisson(0.5, len(found[-1])))
        found.append(causes + rng.lognormal(math.log(0.01), 2, len(causes)))
    return np.concatenate(found) % days


def with_seasons(rng: np.random.Generator, days: float) -> Floats:
    months = int(days / 30)
    month = np.repeat(np.arange(months), rng.poisson(60 * rng.gamma(4, 1 / 4, months)))
    return (month + rng.random(len(month))) * 30


def on_simulated(records: int) -> None:
    kinds: list[Callable[[np.random.Generator, float], Floats]]
    kinds = [at_random, in_bursts, with_seasons]
    print(
        "record       costs | mean error, its spread, inside the 90% interval | Daly's mean error"
    )
    for kind, name in product(kinds, ("quick", "dire")):
        costs, rows = COSTS[name], []
        for seed in range(records):
            starts = np.sort(kind(rng := np.random.default_rng(seed), 360))
            repairs = rng.lognormal(0, 1.5, len(starts))
            first, second = halves(np.zeros(len(starts), int), starts, repairs, 360)
            found = project(fitted(first, 400), 400, costs, STEP_SECONDS, 180)
            ours = found.chosen
            job = job_of(found, costs)
            (real,) = replayed(second, 400, 400, job)
            inside = ours.goodput_low <= real <= ours.goodput_high
            rows.append((ours.goodput - real, inside, daly(costs, found.faults_a_day) - real))
        errors, covered, dalys = 100 * np.array(rows).T
        print(
            f"{kind.__name__:12} {name:5} | {errors.mean():+5.2f} {errors.std():5.2f} "
            f"{covered.mean():4.0f}% | {dalys.mean():+5.2f}"
        )


def timed() -> None:
    for nodes in (128, 2048, 131_072):
        began = time.perf_counter()
        model = assumed_model(24 * 8 / LLAMA_3_DEVICE_MTBF_HOURS)
        project(model, nodes, COSTS["quick"], STEP_SECONDS, 60, with_table=True)
        print(f"{nodes:7,} nodes: {time.perf_counter() - began:.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, nargs="?", help="without one, simulated records")
    parser.add_argument("--nodes", type=int, default=400)
    parser.add_argument("--days", type=float, default=349)
    parser.add_argument("--records", type=int, default=40, help="of each simulated kind")
    arguments = parser.parse_args()
    if arguments.trace:
        on_trace(arguments.trace, arguments.nodes, arguments.days)
    else:
        on_simulated(arguments.records)
        timed()
