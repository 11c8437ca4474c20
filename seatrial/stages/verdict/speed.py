"""The candidate's speed as a share of the baseline's, with a 95% interval."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, variance

import numpy as np

from seatrial.core.distributions import t_quantile
from seatrial.core.messages import tr
from seatrial.stages.train.metrics import DRIFT, PER_DEVICE, SLOWEST, SUSTAINED
from seatrial.stages.verdict.evidence import (
    Sides,
    busy,
    flaw_of,
    lacking,
    steps_gap,
    timing_conflict,
)
from seatrial.stages.verdict.record import Check, Row, at_least, unjudged
from seatrial.stages.verdict.reliability import unsound_devices, waiting_decides
from seatrial.stages.verdict.runs import Floats, Run
from seatrial.stages.verdict.spec import CompareSpec, SpeedFigure

# A machine stays slow for many steps together, so the samples are a few long blocks of steps.
_BLOCKS = 5
LEAST_TIMED_STEPS = 2 * _BLOCKS
MOST_EXCUSED = 0.2
_SMOOTHED_SHARE = 0.1
_MEDIAN = "train/tokens_per_s"


@dataclass(frozen=True)
class _Figure:
    words: str
    label: str
    metric: str
    """The stored one whose basis it has."""
    value: Callable[[Run], float | None]
    more_is_better: bool = True
    is_timed: bool = True


def check_speed(sides: Sides, spec: CompareSpec) -> Iterator[Check]:
    target = spec.target_loss or _shared_target([*filter(_has_every_step, sides.runs)])
    memory, energy = "train/memory_gib", "energy/joules_per_token"
    figures: dict[SpeedFigure, _Figure] = {
        "throughput": _Figure(
            tr("Sustained tokens a second a device"),
            "throughput, tokens/s a device",
            _MEDIAN,
            _rate,
        ),
        "mfu": _Figure(tr("Sustained MFU"), "MFU", "train/mfu", _sustained_mfu),
        "memory": _Figure(
            tr("GiB of memory"),
            tr("memory, GiB"),
            memory,
            lambda run: run.metrics.get(memory),
            False,
            False,
        ),
        "energy": _Figure(
            tr("Joules a token"),
            "energy, J/token",
            energy,
            lambda run: run.metrics.get(energy),
            False,
        ),
        "time_to_loss": _Figure(
            tr("Device-seconds to a loss of {:.3g}", target),
            "time to loss, device-seconds",
            _MEDIAN,
            lambda run: _device_seconds_to(run, target),
            more_is_better=False,
        ),
    }
    for name, figure in figures.items():
        check = _listed(name, figure, sides)
        if sides.baselines[0].has_trained and not any(run.is_emulated for run in sides.runs):
            check = _measured(check, figure, sides)
            check = _judged(check, figure, sides, spec.threshold) if name in spec.judge else check
        yield check


def head_starts(sides: Sides) -> Iterator[str]:
    ours, theirs = (
        any(run.settings.get("train.precision") == "fp8" for run in side) for side in sides
    )
    if theirs and not ours:
        yield tr(
            "Only the candidate trained in fp8, which is faster on the same devices. To judge the "
            "cluster's speed, give both one train.precision."
        )


def _listed(name: str, figure: _Figure, sides: Sides) -> Check:
    cells = [_mean_of(figure.value, side) for side in sides]
    detail = tr("{}: {}, then {}.", figure.words, *(cell or tr("none") for cell in cells))
    bases = [{run.basis.get(figure.metric, "measured") for run in side} for side in sides]
    for place, side in enumerate(("baseline", "candidate")):
        if cells[place] and (other := min(bases[place] - {"measured"}, default=None)):
            cells[place] += tr(" ({})", tr(other))
            detail += tr(" The {}'s is {}.", tr(side), tr(other))
    basis = min((bases[0] | bases[1]) - {"measured"}, default="measured") if any(cells) else None
    row = Row(label=figure.label, baseline=cells[0], candidate=cells[1])
    beside = _evenness(sides) if name == "throughput" else []
    return unjudged("speed", name, detail, basis=basis, row=row, beside=beside)


def _evenness(sides: Sides) -> list[Row]:
    def row(label: str, value: Callable[[Run], float], form: str = "") -> Row:
        ours, theirs = (
            _mean_of(lambda run: value(run) if DRIFT in run.metrics else None, side, form)
            for side in sides
        )
        return Row(label=label, baseline=ours, candidate=theirs)

    def each(metric: str) -> Callable[[Run], float]:
        return lambda run: run.metrics.get(metric, math.nan) / (run.devices or math.nan)

    rows = [
        row("the median step", each(_MEDIAN)),
        row("the slowest 1% of steps", each(SLOWEST)),
        row("drift, first tenth to last", lambda run: run.metrics[DRIFT], "+.1%"),
    ]
    if len({run.devices for run in sides.runs}) > 1:
        rows.append(row("all devices together", lambda run: run.metrics[SUSTAINED]))
    return [one for one in rows if one.baseline or one.candidate]


def _measured(check: Check, figure: _Figure, sides: Sides) -> Check:
    """Adds the ratio and its interval, if every run has the figure."""
    values = [[figure.value(run) or math.nan for run in side] for side in sides]
    is_whole = all(0 < one < math.inf for side in values for one in side)
    if not is_whole or check.basis not in ("measured", "imported") or sides.first(steps_gap):
        return check
    logs = [[*map(math.log, side)] for side in values]
    ratio = math.exp((fmean(logs[1]) - fmean(logs[0])) * (1 if figure.more_is_better else -1))
    width = _half_width(sides, logs, figure.is_timed)
    # Stalls widen the interval, and must not excuse the run that has them.
    above = min(width, max(MOST_EXCUSED, _baselines_spread(sides))) if width < math.inf else width
    low, high = ratio * math.exp(-width), ratio * float(np.exp(above))
    source = tr("between repeats") if len(sides.runs) > 2 else tr("within single runs")
    detail = tr("{} The candidate is {:.3f} times as good", check.detail, ratio)
    detail += tr(" ({:.3f} to {:.3f}, {}).", low, high, source) if width else tr(".")
    row = check.row.model_copy(update={"candidate": check.row.candidate + f" ({ratio:.3f}x)"})
    return check.ending("not judged", detail, value=ratio, low=low, high=high, row=row)


def _judged(check: Check, figure: _Figure, sides: Sides, limit: float) -> Check:
    row = check.row.model_copy(update={"limit": f">= {limit:g}x"})
    check = check.ending("not judged", check.detail, limit=limit, row=row)
    gap = sides.first(steps_gap, _uncounted, lacking(figure.metric))
    doubt = sides.first(busy) if figure.is_timed else None
    if check.low is None or check.high is None:
        if not gap and check.name == "time_to_loss" and all(map(figure.value, sides.baselines)):
            detail = tr("{} The candidate never got there.", check.detail)
            return check.ending("fail", detail, cause="speed")
        return check.unless(gap or tr("{} It was not measured on both sides.", check.detail))
    outcome = at_least(check.low, check.high, limit)
    advice = {
        "pass": "",
        "fail": tr(" That is slower than {:g} allows.", limit) * (check.name == "throughput"),
        "inconclusive": tr(" The noise covers {:g}: add steps or repeats.", limit),
    }
    interval = Row(label="95% interval", candidate=tr("{:.3f}x to {:.3f}x", check.low, check.high))
    fed = _without_waiting(sides) if figure.is_timed else 1.0
    is_the_disks = outcome != "inconclusive" and outcome != at_least(
        check.low * fed, check.high * fed, limit
    )
    check = check.ending(
        outcome,
        check.detail + advice[outcome],
        cause="speed" if outcome == "fail" else None,
        beside=[*[interval] * (check.low < check.high), *check.beside],
    )
    if is_the_disks:
        check = check.unless(waiting_decides(*map(_waiting_share, sides)))
    peaks = {run.result.environment.get("peak_source") == "datasheet" for run in sides.runs}
    if check.name == "mfu" and len(peaks) > 1:
        check = check.unless(tr("One side's peak is a datasheet's, and the other's was measured."))
    check = check.unless(flaw_of("baseline", sides.baselines, unsound_devices), may_fail=True)
    return sides.despite(check, timing_conflict).unless(gap or doubt)


def _uncounted(run: Run) -> str | None:
    return None if run.devices else tr("result does not say how many devices it had.")


def _waiting_share(runs: Sequence[Run]) -> float:
    tables = [run.steps for run in runs if run.steps]
    waited = sum(one.data_seconds[one.is_timed].sum() for one in tables)
    return min(0.999, float(waited / sum(one.seconds[one.is_timed].sum() for one in tables)))


def _without_waiting(sides: Sides) -> float:
    """What the ratio would be multiplied by, had neither side waited for data."""
    return (1 - _waiting_share(sides.baselines)) / (1 - _waiting_share(sides.candidates))


def _half_width(sides: Sides, logs: Sequence[Sequence[float]], is_timed: bool) -> float:
    """Half the interval of the ratio's logarithm. Welch's, where both sides have repeats."""
    if min(map(len, logs)) > 1:
        parts = [(variance(side) / len(side), len(side) - 1) for side in logs]
        if not (total := sum(part for part, _ in parts)):
            return _within_runs(sides) if is_timed else 0.0
        freedom = 1 / sum((part / total) ** 2 / degrees for part, degrees in parts)
        return t_quantile(freedom, 0.975) * math.sqrt(total)
    within = _within_runs(sides) if is_timed else 0.0
    if len(repeats := max(logs, key=len)) == 1:
        return within
    # A lone run is taken to vary at least as the other side's repeats do.
    spread = math.sqrt(variance(repeats) * (1 + 1 / len(repeats)))
    return max(within, t_quantile(len(repeats) - 1, 0.975) * spread)


def _within_runs(sides: Sides) -> float:
    """Both sides did the same work at each step, so their blocks are paired.

    Logs may have other steps. Each is then cut into as many parts as the shortest has entries.
    """
    tables = [[run.steps for run in side if run.steps] for side in sides]
    every = [one for side in tables for one in side]
    if all(np.array_equal(one.number, every[0].number) for one in every):
        timed = np.all([one.is_timed for one in every], axis=0)
        times = [[one.seconds[timed] for one in side] for side in tables]
    else:
        times = [[one.seconds[one.is_timed] for one in side] for side in tables]
    if (parts := min(len(one) for side in times for one in side)) < LEAST_TIMED_STEPS:
        return math.inf
    ours, theirs = (np.mean([means_of(one, parts) for one in side], axis=0) for side in times)
    return relative_half_width(theirs / theirs.mean() - ours / ours.mean())


def relative_half_width(apart: Floats) -> float:
    """Of the 95% interval of a mean. `apart` has each step's time, as a share of the usual."""
    error = math.sqrt(_variance_of_blocks(apart, _BLOCKS) / _BLOCKS + _wander(apart))
    return round(t_quantile(_BLOCKS - 1, 0.975) * error, 12)


def means_of(values: Floats, parts: int) -> Floats:
    """Of so many consecutive parts."""
    starts = np.arange(parts) * len(values) // parts
    return np.add.reduceat(values, starts) / np.diff(starts, append=len(values))


def _wander(apart: Floats) -> float:
    """The variance of slow changes of speed, which a longer run does not average away.

    It is what tenths of the run vary by, beyond twice what short blocks predict. A whole run is
    taken to wander twice as much, since its own tenths show only a part of that.
    """
    if (short := min(100, len(apart) // 10)) < 20:
        return 0.0
    predicted = _variance_of_blocks(apart, short) * 10 / short
    return 2 * max(0.0, _variance_of_blocks(apart, 10) - 2 * predicted)


def _variance_of_blocks(values: Floats, blocks: int) -> float:
    return float(np.var([one.mean() for one in np.array_split(values, blocks)], ddof=1))


def _baselines_spread(sides: Sides) -> float:
    """The logarithm of its slowest block of steps over its fastest."""
    timed = (run.steps.seconds[run.steps.is_timed] for run in sides.baselines if run.steps)
    blocks = [
        one.mean() for seconds in timed for one in np.array_split(seconds, _BLOCKS) if len(one)
    ]
    return math.log(max(blocks) / min(blocks)) if blocks and min(blocks) > 0 else 0.0


def _rate(run: Run) -> float | None:
    if run.is_emulated:
        return run.metrics.get(_MEDIAN, 0) / (run.devices or math.inf)
    return run.metrics.get(PER_DEVICE)


def _sustained_mfu(run: Run) -> float | None:
    """The stored MFU is the median step's."""
    mfu, median = run.metrics.get("train/mfu"), run.metrics.get(_MEDIAN)
    return mfu and median and mfu * run.metrics.get(SUSTAINED, median) / median


def _has_every_step(run: Run) -> bool:
    """A log may begin late, and have one line for many steps."""
    steps = run.steps
    return not run.result.is_imported or bool(
        steps and steps.number[-1] <= len(steps.number) and not np.isnan(steps.loss).any()
    )


def _smoothed(run: Run) -> Floats:
    """Each step's mean loss over the steps just before."""
    losses = np.nan_to_num(run.steps.loss, nan=1e9, posinf=1e9) if run.steps else np.zeros(0)
    window = max(1, round(_SMOOTHED_SHARE * len(losses)))
    sums = np.cumsum(np.concatenate([[0], losses]))
    return np.concatenate(
        [np.full(window - 1, math.inf), (sums[window:] - sums[:-window]) / window]
    )


def _shared_target(runs: Sequence[Run]) -> float:
    """A little above the worst run's best, where the curves still fall."""
    return 1.02 * max((float(_smoothed(run).min()) for run in runs if run.steps), default=0.0)


def _device_seconds_to(run: Run, target: float) -> float | None:
    """A step of the warm-up counts as an average one."""
    if not _has_every_step(run):
        return None
    reached, steps = np.flatnonzero(_smoothed(run) <= target), run.steps
    if not (len(reached) and steps and SUSTAINED in run.metrics and run.devices):
        return None
    seconds = np.where(steps.is_timed, steps.seconds, steps.seconds[steps.is_timed].mean())
    return float(seconds[: reached[0] + 1].sum()) * run.devices


def _mean_of(value: Callable[[Run], float | None], runs: Sequence[Run], form: str = "") -> str:
    found = [one for one in map(value, runs) if one is not None and math.isfinite(one)]
    if not found or not (form or any(found)):
        return ""
    mean = fmean(found)
    return format(mean, form or (",.0f" if mean >= 1000 else ".3g"))
