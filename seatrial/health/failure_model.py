"""A model of a cluster's faults, and the futures that are drawn from it. Times are in days.

A future is made of stretches of a record (a moving-block bootstrap). That keeps the bursts at every
scale, and each fault's own repair, with no law assumed for either. A smaller cluster has a share of
the record's faults, and a larger one is several independent copies. Without a record, one is made
from the constants in `conf/failures.yaml`.
"""

import math
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files

import numpy as np
import yaml
from numpy.typing import NDArray

from seatrial.core.spec import Record

Floats = NDArray[np.float64]

MONTH_DAYS = 30
Z_90 = 1.645
# Less than this shows a rate, but not how faults cluster or how long repairs can take.
FEWEST_FAULTS, FEWEST_DAYS, FEWEST_REPAIRS = 30, 7, 10
_STRETCHES_A_RECORD = 4
_MOST_COPIES = 128
_MADE_RECORD_DAYS = 20 * 360


class Constants(Record):
    """What `scripts/fit_failures.py` fits."""

    bursts_a_day: float
    burst_sizes: list[float]
    """The shares of bursts with 1, 2, 3... faults."""
    burst_gap_minutes: list[float]
    repair_hours: list[float]
    """Like the gaps, the means of equally likely bins, which keep the long tail's weight."""
    shared_repair: float
    """The chance that a fault takes as long to repair as the first of its burst."""
    drift: float
    cluster_spread: float
    """The standard deviation of the logarithm of the rate, between clusters."""


@dataclass(frozen=True)
class FailureModel:
    faults_a_node_day: float
    rate_spread: float
    """The standard error of that rate's logarithm."""
    drift: float
    """A month's rate has this relative standard deviation, beyond the luck of its bursts."""
    days: float
    starts: Floats
    """Of the record that futures are drawn from, in order, and below `days`."""
    repairs: Floats


@dataclass(frozen=True)
class Future:
    starts: Floats
    """In order, from day 0."""
    ends: Floats
    """Of the repairs that end within it, in order."""
    down_at_first: int


@cache
def constants() -> Constants:
    text = files("seatrial.conf").joinpath("failures.yaml").read_text("utf-8")
    return Constants.model_validate(yaml.safe_load(text))


def assumed_model(faults_a_node_day: float) -> FailureModel:
    known, rng = constants(), np.random.default_rng(0)
    months = _MADE_RECORD_DAYS // MONTH_DAYS
    seasons = rng.gamma(known.drift**-2, known.drift**2, months)
    month = np.repeat(np.arange(months), rng.poisson(known.bursts_a_day * MONTH_DAYS * seasons))
    shares = np.array(known.burst_sizes)
    sizes = 1 + rng.choice(len(shares), len(month), p=shares / shares.sum())
    first = np.repeat(np.cumsum(sizes) - sizes, sizes)
    lags = np.cumsum(rng.choice(known.burst_gap_minutes, len(first))) / 1440
    starts = np.repeat((month + rng.random(len(month))) * MONTH_DAYS, sizes) + lags - lags[first]
    repairs = rng.permutation(np.resize(known.repair_hours, len(first))) / 24
    repairs = np.where(rng.random(len(first)) < known.shared_repair, repairs[first], repairs)
    order = np.argsort(starts := starts % _MADE_RECORD_DAYS, kind="stable")
    record = (_MADE_RECORD_DAYS, starts[order], repairs[order])
    return FailureModel(faults_a_node_day, known.cluster_spread, known.drift, *record)


def fit_model(
    starts: Floats, repairs: Floats, open_days: Floats, nodes: int, days: float
) -> FailureModel:
    """A repair is NaN where it is unknown, and has then lasted at least its `open_days`."""
    order = np.argsort(starts := (starts - starts.min()) % days, kind="stable")
    has_repairs = np.count_nonzero(~np.isnan(repairs)) >= FEWEST_REPAIRS
    starts, repairs = starts[order], _completed(repairs[order], open_days[order])
    luck, own_drift = count_variation(starts, days)
    # Student's t over the normal, to first order, since the drift comes from only a few months.
    own_drift *= 1 + (Z_90**2 + 1) / (4 * max(1, int(days / MONTH_DAYS) - 1))
    # They may also happen to be alike, so none is taken to be steadier than the public trace.
    drift = max(own_drift, constants().drift)
    spread = math.sqrt(luck + drift**2 * min(1.0, MONTH_DAYS / days))
    rate = len(starts) / nodes / days
    if len(starts) >= FEWEST_FAULTS and days >= FEWEST_DAYS:
        return FailureModel(rate, spread, drift, days, starts, repairs)
    usual = assumed_model(rate)
    drawn = np.random.default_rng(0).permutation(np.resize(repairs, len(usual.starts)))
    return replace(usual, rate_spread=spread, repairs=drawn if has_repairs else usual.repairs)


def count_variation(starts: Floats, days: float) -> tuple[float, float]:
    """The relative variance of the record's count that luck gives, and the monthly drift."""

    def of_the_total(bins: int) -> float:
        if bins < 2:
            return 0.0
        counts = np.histogram(starts, bins, (0, days))[0]
        return float(counts.var(ddof=1) * bins) / len(starts) ** 2

    luck, months = max(of_the_total(int(days)), 1 / len(starts)), int(days / MONTH_DAYS)
    return luck, math.sqrt(max(0.0, of_the_total(months) - luck) * months)


def _completed(repairs: Floats, open_days: Floats) -> Floats:
    """An unknown repair is drawn from those that lasted longer, as in Kaplan and Meier's curve."""
    known = np.sort(repairs[~np.isnan(repairs)])
    if len(known) < FEWEST_REPAIRS:
        known = np.array(constants().repair_hours) / 24
    shorter = np.searchsorted(known, open_days).clip(max=len(known) - 1)
    drawn = known[np.random.default_rng(0).integers(shorter, len(known))]
    return np.where(np.isnan(repairs), np.maximum(drawn, open_days), repairs)


def rate_spread(model: FailureModel, nodes: float, days: float) -> float:
    """Of the logarithm of a run's rate: what is not known, and what its futures do not show."""
    # Independent copies average their drift away, but a real cluster's halls drift together.
    hidden = 1 - 1 / max(1.0, _copies(model, model.faults_a_node_day * nodes))
    return math.sqrt(model.rate_spread**2 + hidden * model.drift**2 * min(1.0, MONTH_DAYS / days))


def draw_future(
    model: FailureModel,
    faults_a_day: float,
    days: float,
    rng: np.random.Generator,
    phase: float | None = None,
) -> Future:
    """A run finds some nodes under repair: a lead-in gives the recent ones, bursts and all.

    With a `phase`, from 0 to 1, each copy goes round the record unbroken, and the first begins
    there. Evenly spaced phases give a mean with little noise, but too little spread for a run's.
    """
    lead_in = min(days, MONTH_DAYS)
    span = lead_in + days
    starts, repairs = _stretches(model, _copies(model, faults_a_day), span, rng, phase)
    # Repairs from before the lead-in end at time t at the rate of faults that last longer than t.
    older = rng.random(rng.poisson(faults_a_day * span)) * span
    older = older[older < rng.choice(model.repairs, len(older))]
    sampled = model.repairs[:: 1 + len(model.repairs) // 20_000]
    outlasting = rng.poisson(min(1e15, faults_a_day * np.maximum(sampled - span, 0).mean()))
    ends = np.concatenate([starts + repairs, older]) - lead_in
    starts = starts[starts >= lead_in] - lead_in
    down_at_first = int(outlasting) + np.count_nonzero(ends >= 0) - len(starts)
    return Future(np.sort(starts), np.sort(ends[(ends >= 0) & (ends < days)]), int(down_at_first))


def _copies(model: FailureModel, faults_a_day: float) -> float:
    return round(faults_a_day * model.days / len(model.starts), 12)  # 1, not 0.999...


def _stretches(
    model: FailureModel, copies: float, days: float, rng: np.random.Generator, phase: float | None
) -> tuple[Floats, Floats]:
    """The starts and repairs of that many copies of the recorded cluster, over `days`."""
    tiles = math.ceil(days * _STRETCHES_A_RECORD / model.days) if phase is None else 1
    length, count = days / tiles, len(model.starts)
    # Many copies are made of fewer and longer stretches, folded over themselves.
    folds = max(1, math.ceil(copies / _MOST_COPIES))
    whole, share = divmod(copies / folds, 1)
    offsets = rng.random(tiles * (int(whole) + 1)) * model.days
    if phase is not None:
        offsets[0] = phase * model.days
    laps, rest = np.divmod(offsets + length * folds, model.days)
    firsts = np.searchsorted(model.starts, offsets)
    sizes = laps.astype(np.int64) * count + np.searchsorted(model.starts, rest) - firsts
    bounds = np.concatenate([[0], np.cumsum(sizes)])
    in_whole, in_last = bounds[-1 - tiles], bounds[-1] - bounds[-1 - tiles]
    some = rng.choice(in_last, rng.binomial(in_last, share), replace=False)
    taken = np.concatenate([np.arange(in_whole), in_whole + some])
    stretch = np.searchsorted(bounds, taken, side="right") - 1
    lap, fault = np.divmod(firsts[stretch] + taken - bounds[stretch], count)
    within = (model.starts[fault] + lap * model.days - offsets[stretch]) % length
    return stretch % tiles * length + within, model.repairs[fault]
