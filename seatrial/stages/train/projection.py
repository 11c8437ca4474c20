"""The goodput of a large job under modelled faults, its checkpoint interval, and its spares."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import NormalDist, median

import numpy as np

from seatrial.core.updates import Notice, Sink, ignore
from seatrial.health.failure_model import (
    MONTH_DAYS,
    FailureModel,
    Floats,
    Future,
    draw_future,
    rate_spread,
)
from seatrial.stages.train.failures import failures_of
from seatrial.stages.train.history import RunHistory
from seatrial.stages.train.spec import ProjectionSpec
from seatrial.stages.train.stability import (
    Costs,
    best_interval_seconds,
    measured_costs,
    steady_share,
)

DAY_SECONDS = 86_400
_YEAR_DAYS = 365
_RUNS, _LONG_RUNS = 300, 24
# These bound the work at any size: a future with more faults is cut short.
_FAULTS_A_RUN, _FAULTS_A_LONG_RUN = 400, 3000
_MOST_SPARES = 2**20
_SPARES_TRIED_AT_ONCE, _ROWS = 12, 24


@dataclass(frozen=True)
class Outlook:
    """With one number of spares."""

    spare_nodes: int
    goodput: float
    """In the long run, at the model's own rate."""
    goodput_low: float
    goodput_high: float
    waiting_share: float
    """Of the time, with too few nodes to run."""
    goodput_per_node_bought: float
    """The mean over the rates that may be, times the job's share of all nodes."""


@dataclass(frozen=True)
class Projection:
    checkpoint_every: int
    faults_a_day: float
    chosen: Outlook
    run_goodputs: Floats
    """Of equally likely runs."""
    by_spares: list[Outlook]


class _Lives:
    """The spans from each fault to the next, in several futures at once, in seconds."""

    def __init__(self, futures: Sequence[Future], days: Sequence[float]) -> None:
        pairs = list(zip(futures, days, strict=True))
        sizes = np.array([len(one.starts) + 1 for one in futures])
        end_counts = np.array([len(one.ends) + 2 for one in futures])
        self._seconds = np.array(days) * DAY_SECONDS
        self._firsts, self._lasts = np.cumsum(sizes) - sizes, np.cumsum(sizes) - 1
        self._from = np.concatenate([[0.0, *one.starts.tolist()] for one in futures]) * DAY_SECONDS
        self._to = np.roll(self._from, -1)
        self._to[self._lasts] = self._seconds
        # Day 0 stands for a repair that is not needed, and the last day for one that comes later.
        ends = [part for one, last in pairs for part in ([0.0], one.ends, [last])]
        self._ends = np.concatenate(ends) * DAY_SECONDS
        self._lowest = np.repeat(np.cumsum(end_counts) - end_counts, sizes)
        self._highest = np.repeat(np.cumsum(end_counts) - 1, sizes)
        taken = [one.down_at_first + np.arange(len(one.starts) + 1) for one in futures]
        self._taken = self._lowest + np.concatenate(taken)
        self.most_down = max(
            int((count - np.searchsorted(one.ends, np.append(0.0, one.starts))).max())
            for one, count in zip(futures, taken, strict=True)
        )

    def mean_seconds_beyond(self, seconds: float) -> float:
        """The MTBF that a checkpoint meets: faults in a restart's shadow cost no work."""
        beyond = self._to - self._from - seconds
        ended = np.count_nonzero(np.delete(beyond, self._lasts) > 0)
        return max(float(beyond.clip(0).sum()), 1.0) / max(1, int(ended))

    def shares(self, costs: Costs, interval: float, spares: int) -> tuple[Floats, Floats]:
        """Of each future's time: in kept steps, and waiting for a repair."""
        # After n faults, the job has its nodes once n - spares repairs are done.
        enough = self._ends[np.clip(self._taken - spares, self._lowest, self._highest)]
        ready = np.clip(enough, self._from, self._to)
        running = self._to - ready - costs.down_seconds
        running[self._firsts] += costs.down_seconds * (ready[self._firsts] == 0)
        cycle = interval + costs.stall_seconds
        cycles = np.floor((running - costs.write_seconds) / cycle)
        cycles[self._lasts] = running[self._lasts] / cycle  # no fault ends the last life
        kept = np.add.reduceat(cycles.clip(0), self._firsts) * interval
        waiting = np.add.reduceat(ready - self._from, self._firsts)
        return kept / self._seconds, waiting / self._seconds


def project(
    model: FailureModel,
    nodes: float,
    costs: Costs,
    step_seconds: float,
    run_days: float,
    spares: int | None = None,
    with_table: bool = False,
) -> Projection:
    """`run_days` is the run's length if nothing failed. The same inputs give the same figures."""
    rng, rate = np.random.default_rng(0), model.faults_a_node_day * nodes
    long = _long_run(model, rate, rng)
    mtbf = long.mean_seconds_beyond(costs.down_seconds + costs.write_seconds)
    steps = max(1, round(best_interval_seconds(costs, mtbf) / step_seconds))
    steps = max(steps, math.ceil(costs.write_seconds / step_seconds))  # one write at a time
    interval = steps * step_seconds

    def goodputs(lives: _Lives, count: int) -> Floats:
        return lives.shares(costs, interval, count)[0]

    def worth(count: int) -> float:
        return float(goodputs(runs, count).mean()) * nodes / (nodes + count)

    def outlook(count: int) -> Outlook:
        kept, waiting = (float(one.mean()) for one in long.shares(costs, interval, count))
        of_runs = goodputs(runs, count)
        low, high = np.quantile(of_runs, [0.05, 0.95]).tolist()
        bought = float(of_runs.mean()) * nodes / (nodes + count)
        return Outlook(count, kept, min(low, kept), max(high, kept), waiting, bought)

    usual = goodputs(long, _MOST_SPARES if spares is None else spares).mean()
    own_days = min(max(run_days / max(float(usual), 1e-12), MONTH_DAYS), _YEAR_DAYS)
    for days in sorted({own_days, _YEAR_DAYS}):
        spread = rate_spread(model, nodes, days)
        rates = rate * np.exp(spread * normal_quantiles(_RUNS))
        runs = _runs(model, rates.tolist(), days, rng)
        most = min(runs.most_down, _MOST_SPARES)
        chosen = outlook(_best_count(worth, most) if spares is None else spares)
        if chosen.goodput_low > 0.25:  # else an unlucky run lasts far longer than these futures
            break
    count = chosen.spare_nodes
    counts = {*_spread_over(0, min(most, 2 * count + 4), _ROWS), *range(count - 1, count + 2), most}
    table = [outlook(one) for one in sorted(counts - {-1})] if with_table else []
    return Projection(steps, rate, chosen, goodputs(runs, count), table)


def normal_quantiles(count: int) -> Floats:
    """Evenly spaced, so that a few hundred draws have no luck of their own."""
    return np.array([NormalDist().inv_cdf((rank + 0.5) / count) for rank in range(count)])


def _long_run(model: FailureModel, rate: float, rng: np.random.Generator) -> _Lives:
    days = min(20 * _YEAR_DAYS, _FAULTS_A_LONG_RUN / rate)
    futures = [draw_future(model, rate, days, rng, n / _LONG_RUNS) for n in range(_LONG_RUNS)]
    return _Lives(futures, [days] * _LONG_RUNS)


def _runs(model: FailureModel, rates: list[float], days: float, rng: np.random.Generator) -> _Lives:
    lengths = [min(days, _FAULTS_A_RUN / rate) for rate in rates]
    pairs = zip(rates, lengths, strict=True)
    return _Lives([draw_future(model, rate, length, rng) for rate, length in pairs], lengths)


def _best_count(worth: Callable[[int], float], most: int) -> int:
    """The fewest with the greatest worth, on ever finer grids."""
    low, high = 0, most
    while True:
        counts = _spread_over(low, high, _SPARES_TRIED_AT_ONCE)
        best = int(np.argmax([worth(count) for count in counts]))
        if len(counts) > high - low:
            return counts[best]
        low, high = counts[max(best - 1, 0)], counts[min(best + 1, len(counts) - 1)]


def _spread_over(low: int, high: int, most: int) -> list[int]:
    return sorted({round(one) for one in np.linspace(low, high, most).tolist()})


def projection_metrics(
    history: RunHistory, spec: ProjectionSpec, sink: Sink = ignore
) -> dict[str, float]:
    """For a month on `projection.devices`, at this run's costs."""
    if not (costs := measured_costs(history)) or not history.warm_steps:
        return {}
    nodes = math.ceil(spec.devices / spec.devices_per_node)
    failures, step = failures_of(spec, spec.devices / nodes), median(history.warm_step_seconds)
    if spec.failures:
        for note in failures.notes:
            sink(Notice(note))
    found = project(failures.model, nodes, costs, step, MONTH_DAYS, spec.spare_nodes)
    share = steady_share(history)
    return {
        "projection/devices": spec.devices,
        "projection/mtbf_hours": 24 / found.faults_a_day,
        "projection/checkpoint_interval_seconds": found.checkpoint_every * step,
        "projection/checkpoint_every": found.checkpoint_every,
        "projection/goodput": found.chosen.goodput * share,
        "projection/goodput_low": found.chosen.goodput_low * share,
        "projection/goodput_high": found.chosen.goodput_high * share,
        "projection/spare_nodes": found.chosen.spare_nodes,
    }
