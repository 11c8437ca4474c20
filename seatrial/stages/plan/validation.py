"""The planner's errors on runs left out of its fit, and the intervals' widths that follow."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from seatrial.stages.plan.intervals import (
    NORMAL_90,
    Covered,
    Doubts,
    FittedRuns,
    Uncertainty,
    Widths,
    features_of,
)
from seatrial.stages.plan.machine import family_of
from seatrial.stages.plan.pooling import Pool, PooledFit, pair_of
from seatrial.stages.plan.runs import TabledRun

LEVEL = 0.9
# With fewer runs, a device borrows its family's constants.
_LEAST_RUNS = 3
# The widths that are tried. None is zero, so a plan outside the runs is always less certain.
_WIDTHS = np.geomspace(0.04, 0.6, 14).round(3)
# Few sources speak to each width, so each is drawn toward a usual one.
_USUAL_WIDTH, _PULL = 0.1, 0.03


@dataclass(frozen=True)
class LeftOut:
    run: TabledRun
    error: float
    """The logarithm of the predicted speed over the measured one."""
    doubts: Doubts


class Validation:
    def __init__(self, runs: Sequence[TabledRun]) -> None:
        self.runs, self._pool = runs, Pool(runs)
        self.sources = sorted({run.source for run in runs})
        self._without_sources = cache(lambda names: self._without(lambda run: run.source in names))

    def by_model(self) -> list[LeftOut]:
        models = sorted({run.model for run in self.runs})
        return [one for model in models for one in self._without_model(model)]

    def by_source(self, unseen: str | None = None) -> list[LeftOut]:
        """With `unseen`, as if that source had never published."""
        return [
            one
            for source in self.sources
            if source != unseen
            for one in self._without_sources(frozenset({source, unseen} - {None}))
            if one.run.source == source
        ]

    def spreads_by_source(self) -> list[tuple[LeftOut, float]]:
        """Each run's half-width. Its own source had no part in the constants or in the widths."""
        widths = {source: fit_widths(self.by_source(unseen=source)) for source in self.sources}
        return [(one, one.doubts.spread(widths[one.run.source])) for one in self.by_source()]

    def shipped(self) -> tuple[PooledFit, Uncertainty]:
        fit = self._pool.fit()
        held = [run.memory_gib / run.estimate().memory_gib for run in self.runs if run.memory_gib]
        low, high = np.quantile(held or [1.0], [(1 - LEVEL) / 2, (1 + LEVEL) / 2])
        return fit, Uncertainty(
            **dict(fitted_runs(self.runs, fit)),
            widths=fit_widths(self.by_source()),
            memory=(round(min(low, 1), 2), round(max(high, 1), 2)),
        )

    def _without_model(self, model: str) -> list[LeftOut]:
        return self._without(lambda run: run.model == model)

    def _without(self, is_out: Callable[[TabledRun], bool]) -> list[LeftOut]:
        kept = [place for place, run in enumerate(self.runs) if not is_out(run)]
        fit = self._pool.fit(kept)
        seen = fitted_runs([self.runs[place] for place in kept], fit)
        return [
            LeftOut(run, fit.error(run), seen.doubts(run.load, run.profile))
            for run in filter(is_out, self.runs)
        ]


def fitted_runs(runs: Sequence[TabledRun], fit: PooledFit) -> FittedRuns:
    groups: dict[str, dict[str, list[TabledRun]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        groups[family_of(run.profile)][pair_of(run)[1]].append(run)
    counts = Counter(pair_of(run)[0] for run in runs)
    return FittedRuns(
        devices=sorted(device for device, count in counts.items() if count >= _LEAST_RUNS),
        covered={
            family: {software: _covered(some, fit) for software, some in by_software.items()}
            for family, by_software in groups.items()
        },
        expert_scatter=_scatter(fit.error(run) for run in runs if run.load.shape.experts),
    )


def _covered(runs: list[TabledRun], fit: PooledFit) -> Covered:
    loads = [run.load for run in runs]
    lengths, params = [load.seq_len for load in loads], [load.shape.params for load in loads]
    return Covered(
        runs=len(runs),
        scatter=_scatter(fit.error(run) for run in runs if not run.load.shape.experts),
        devices=max(load.layout.ranks for load in loads),
        zero=max(load.zero for load in loads),
        seq_len=(min(lengths), max(lengths)),
        params=(min(params), max(params)),
        features=sorted({name for load in loads for name in features_of(load)}),
    )


def _scatter(errors: Iterable[float]) -> float:
    squares = [error**2 for error in errors]
    return round(math.sqrt(sum(squares) / max(1, len(squares))), 3)


def fit_widths(left_out: Sequence[LeftOut]) -> Widths:
    """By quantile regression. A source's runs err together, so n of them count as √n."""
    sizes = Counter(one.run.source for one in left_out)
    weights = np.array([sizes[one.run.source] ** -0.5 for one in left_out])
    errors = np.array([abs(one.error) for one in left_out])
    own = np.array([(NORMAL_90 * one.doubts.scatter) ** 2 for one in left_out])
    doubts = [one.doubts for one in left_out]
    counts = np.array([(1, len(d.borrowed), d.is_new_design, len(d.beyond)) for d in doubts])
    tried = np.stack(np.meshgrid(*[_WIDTHS] * 4), axis=-1).reshape(-1, 4)
    beyond = errors - np.sqrt(tried**2 @ counts.T + own)
    losses = np.maximum(LEVEL * beyond, (LEVEL - 1) * beyond) @ weights
    best = tried[np.argmin(losses + _PULL * (np.log(tried / _USUAL_WIDTH) ** 2).sum(1))]
    return Widths(base=best[0], borrowed=best[1], design=best[2], beyond=best[3])
