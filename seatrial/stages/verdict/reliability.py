"""Whether the candidate finished, how steadily it ran, and what its hardware did."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from seatrial.core.distributions import binomial_at_least, poisson_at_least
from seatrial.core.messages import tr
from seatrial.health.goodput import DATA_WAIT, NOT_STEADY
from seatrial.stages.verdict.evidence import (
    Flaw,
    Sides,
    bad_steps_conflict,
    busy,
    failures_conflict,
    flaw_of,
    goodput_conflict,
    lacking,
)
from seatrial.stages.verdict.record import Check, Outcome, Row, unjudged, worst_check
from seatrial.stages.verdict.runs import Run, basis_of
from seatrial.stages.verdict.spec import CompareSpec

_SIGNIFICANT = 0.025
# With no event in a time T, the mean time between them is over T / 3, at 95% confidence.
RULE_OF_THREE = 3
# One pause of the host can cost a very short run its margin.
LEAST_LOSS_SECONDS = 1.0
UNTIMED = tr("Nothing timed is judged, since compare.judge is empty.")
_STEADY = "stability/steady_goodput"
_BY_CAUSE = "stability/interruptions_by_cause/"


@dataclass(frozen=True)
class _HardwareEvent:
    name: str
    metrics: tuple[str, ...]
    notice: str
    """How a notice words it. The first release counted some events nowhere else."""
    is_timed: bool = False
    """Other work on the machine can cause it."""
    is_always_counted: bool = True

    def count(self, run: Run) -> int:
        told = sum(bool(re.search(self.notice, notice)) for notice in run.result.notices)
        return max(told, math.ceil(sum(run.metrics.get(name, 0) for name in self.metrics)))


_CORRUPTION = _HardwareEvent(
    "silent corruptions",
    (f"{_BY_CAUSE}silent_corruption",),
    "^Silent corruption at step",
    is_always_counted=False,
)
_OF_THE_DEVICES = (
    _CORRUPTION,
    _HardwareEvent("isolated devices", ("stability/isolated_devices",), "is left out from now on"),
    _HardwareEvent("stragglers", ("stability/stragglers",), "is a straggler", is_timed=True),
    _HardwareEvent(
        "device alarms",
        ("stability/device_alarms", "doctor/device_alarms"),
        r"^Rank \d+'s device reported |^Device .* \(rank \d+\) reports ",
        is_always_counted=False,
    ),
    _HardwareEvent("slow devices", ("doctor/slow_devices",), "^Device .* is slow:", is_timed=True),
    _HardwareEvent("slow links", ("doctor/slow_links",), "^The link .* is slow:", is_timed=True),
)
_OF_THE_STORAGE = (
    _HardwareEvent(
        "failed checkpoints",
        ("stability/failed_checkpoints",),
        r"^The checkpoint of step \d+ could not be written",
    ),
    _HardwareEvent(
        "damaged checkpoints",
        ("stability/damaged_checkpoints",),
        r"^The (checkpoint|durable copy of) \S+ is damaged",
    ),
)


def check_reliability(sides: Sides, spec: CompareSpec) -> Iterator[Check]:
    yield from check_completion(sides)
    if not sides.baselines[0].has_trained:
        yield unjudged("stability", "goodput", tr("Neither run trained a model."))
    else:
        yield check_goodput(sides, spec)
        yield check_restarts(sides, spec)
        yield _bad_steps(sides)
        yield _spikes(sides)
    yield from check_hardware(sides, spec)


def check_completion(sides: Sides) -> Iterator[Check]:
    for run in sides.candidates:
        if (status := run.result.status) != "ok":
            # A library's error is quoted as it is.
            told = [tr("The candidate ended as {}.", tr(status)), run.result.error]
            yield Check(
                group="stability",
                name="completion",
                outcome="inconclusive" if status == "interrupted" else "fail",
                detail=tr(" ").join(filter(None, told)),
                basis=basis_of(run),
                cause=status,
                row=Row(baseline="ok", candidate=status, limit="ok"),
            )


def check_hardware(sides: Sides, spec: CompareSpec) -> Iterator[Check]:
    for event in (*_OF_THE_DEVICES, *_OF_THE_STORAGE):
        if event.is_timed and not spec.judge:
            yield unjudged("stability", event.name, UNTIMED)
        elif sides.baselines[0].has_trained or any(map(event.count, sides.candidates)):
            yield _hardware(event, sides)


def unsound_devices(run: Run) -> str | None:
    """A baseline on faulty devices is slow, which flatters any candidate."""
    return _first_of(_OF_THE_DEVICES, run)


def _unsound_storage(run: Run) -> str | None:
    return _first_of(_OF_THE_STORAGE, run)


def _first_of(events: Sequence[_HardwareEvent], run: Run) -> str | None:
    seen = (event.name for event in events if event.count(run))
    return next((tr("run had {}, so it sets no standard.", tr(name)) for name in seen), None)


def caveats(candidates: Sequence[Run], spec: CompareSpec) -> Iterator[str]:
    hours, device_hours = sum(map(_hours, candidates)), _device_hours(candidates)
    if not hours or any(_unplanned(run) or run.result.status != "ok" for run in candidates):
        return
    needed = RULE_OF_THREE * spec.device_mtbf_hours
    if device_hours < needed and all(x.devices or not x.result.is_imported for x in candidates):
        yield tr(
            "No failure in {} shows only that failures average over {} apart (95%). To show a day "
            "between failures takes {} without one. To show compare.device_mtbf_hours={:g} on "
            "these devices takes {}.",
            span_of(hours),
            span_of(hours / RULE_OF_THREE),
            span_of(RULE_OF_THREE * 24),
            spec.device_mtbf_hours,
            span_of(needed * hours / device_hours),
        )


def check_goodput(sides: Sides, spec: CompareSpec) -> Check:
    check = unjudged("stability", "goodput", row=Row(label="steady goodput"))
    if any(run.is_emulated for run in sides.runs):
        return check.ending("not judged", tr("An emulation has no timings of its own."))
    left_out = None if spec.judge else UNTIMED
    if gap := sides.first(lacking("stability/kept_seconds", "stability/wall_seconds")):
        return check.ending("not judged", left_out) if left_out else check.unless(gap)
    is_recorded = all(_STEADY in run.metrics for run in sides.runs)
    ours, theirs = (np.mean([_steady(run, is_recorded) for run in side], axis=0) for side in sides)
    (before, _, waited_before), (after, seconds, waited) = ours.tolist(), theirs.tolist()
    limit = before - spec.goodput_margin
    detail = tr("Steady goodput: {:.1%}, then {:.1%}.", before, after)
    check = check.ending(
        "not judged",
        detail,
        basis=basis_of(*sides.runs),
        value=after,
        row=Row(label=check.label, baseline=f"{before:.1%}", candidate=f"{after:.1%}"),
        beside=[
            Row(
                label="waiting for data", baseline=f"{waited_before:.1%}", candidate=f"{waited:.1%}"
            )
        ],
    )
    if left_out:
        return check.ending("not judged", tr("{} {}", detail, left_out))
    row = check.row.model_copy(update={"limit": f">= {limit:.1%}"})
    check = check.ending("pass", detail, limit=limit, row=row)
    if not after >= limit:
        check = check.ending(
            "fail", tr("{} At least {:.1%} is asked.", detail, limit), cause="goodput"
        )
        if (limit - after) * seconds < LEAST_LOSS_SECONDS:
            check = check.unless(tr("{} The run is too short to tell: add steps.", detail))
        if not is_recorded and any(
            _attempts(run) > 1 + _unplanned(run) for run in sides.candidates
        ):
            check = check.unless(
                tr("{} A first-release result cannot leave out a planned stop.", detail)
            )
    elif (least := min(_steady(run, is_recorded)[0] for run in sides.candidates)) < limit:
        check = check.unless(tr("{} One repeat had only {:.1%}.", detail, least))
    fed_before, fed = before / (1 - waited_before), after / (1 - waited)
    if (fed >= fed_before - spec.goodput_margin) != (after >= limit):
        check = check.unless(waiting_decides(waited_before, waited))
    check = check.unless(
        flaw_of("baseline", sides.baselines, _crashed(spec), _unsound_storage), may_fail=True
    )
    return sides.despite(check, goodput_conflict).unless(sides.first(busy))


def waiting_decides(before: float, after: float) -> str:
    return tr(
        "Waiting for data decides it: {:.1%} of the time, then {:.1%}. Put home on a faster disk, "
        "and run again.",
        before,
        after,
    )


def _steady(run: Run, is_recorded: bool) -> tuple[float, float, float]:
    """The goodput, the seconds that it is of, and the share of them spent waiting for data.

    The first release kept only totals, which include warm-up and exit. Beside one of its runs,
    every run is reckoned that way.
    """
    metrics, lost = run.metrics, "stability/lost_seconds/"
    seconds = metrics["stability/wall_seconds"] - sum(metrics.get(lost + x, 0) for x in NOT_STEADY)
    if not seconds > 0:
        return math.nan, 0.0, 0.0
    from_totals = 1.0 if is_recorded else metrics["stability/kept_seconds"] / seconds
    goodput, steps = min(from_totals, metrics.get(_STEADY, 1.0)), run.steps
    waited = steps.data_seconds[steps.is_timed].sum() if steps else metrics.get(lost + DATA_WAIT, 0)
    seconds = metrics.get("stability/steady_seconds") or seconds
    return goodput, seconds, min(0.999, float(waited) / seconds)


def check_restarts(sides: Sides, spec: CompareSpec) -> Check:
    ours, theirs = (sum(map(_unplanned, side)) for side in sides)
    expected = _device_hours(sides.candidates) / spec.device_mtbf_hours
    limit, detail = math.floor(expected), tr("Unplanned restarts: {}, then {}.", ours, theirs)
    outcome: Outcome = "pass"
    if theirs > limit:
        is_worse = theirs / len(sides.candidates) > ours / len(sides.baselines)
        outcome = "fail" if is_worse and _too_many(sides.candidates, spec) else "inconclusive"
        detail += tr(
            " At compare.device_mtbf_hours={:g}, {:.2g} are expected in that time.",
            spec.device_mtbf_hours,
            expected,
        )
    planned = [str(sum(map(_planned, side))) for side in sides]
    check = _counted(
        "restarts", sides, (ours, theirs, limit), outcome, detail, "unplanned restarts"
    )
    if planned != ["0", "0"]:
        stops = Row(label="planned stops", baseline=planned[0], candidate=planned[1])
        check = check.ending(outcome, detail, beside=[stops])
    gap = lacking("stability/restarts", "stability/interruptions")
    return check.unless(
        flaw_of("candidate", sides.candidates, gap, _unexplained, failures_conflict), may_fail=True
    )


def _unplanned(run: Run) -> int:
    by_cause = sum(count for name, count in run.metrics.items() if name.startswith(_BY_CAUSE))
    return math.ceil(max(by_cause, run.metrics.get("stability/interruptions", 0)))


def _planned(run: Run) -> int:
    if run.result.is_imported:  # a log may leave a restart unexplained
        return round(run.metrics.get("stability/planned_stops", 0))
    return _attempts(run) - 1 - _unplanned(run)


def _attempts(run: Run) -> int:
    return 1 + max(math.ceil(run.metrics.get("stability/restarts", 0)), _unplanned(run))


def _unexplained(run: Run) -> str | None:
    """The first release did not count planned stops, but each left a checkpoint to resume from."""
    others = _attempts(run) - 1 - _unplanned(run)
    has_resumed = bool(run.metrics.get("stability/resumed_from_step"))
    if others > run.metrics.get("stability/planned_stops", others * has_resumed):
        return tr("result does not say why it began {} times.", _attempts(run))
    return None


def _too_many(runs: Sequence[Run], spec: CompareSpec) -> bool:
    """Whether the restarts are improbable for random failures at the promised rate."""
    count, expected = sum(map(_unplanned, runs)), _device_hours(runs) / spec.device_mtbf_hours
    return bool(count and poisson_at_least(count, expected) < _SIGNIFICANT)


def _crashed(spec: CompareSpec) -> Flaw:
    words = tr("run had unplanned restarts, so it sets no standard.")
    return lambda run: words if _too_many([run], spec) else None


def _bad_steps(sides: Sides) -> Check:
    def count(run: Run) -> float:
        return max(run.bad_steps, run.metrics.get("stability/bad_steps", 0))

    check = against_baseline("bad steps", tr("Steps with a NaN or a zero loss"), sides, count)
    return check.unless(
        sides.first(lacking("stability/bad_steps"), bad_steps_conflict), may_fail=True
    )


def _spikes(sides: Sides) -> Check:
    """The same data has the same hard batches, but from eight on they are counted apart."""

    def spikes(run: Run) -> float:
        stated = run.metrics.get("stability/loss_spikes", 0)
        return max(stated, run.spikes.count + run.spikes.hard_batches - hard(run))

    def hard(run: Run) -> float:
        return run.metrics.get("stability/hard_batches", 0)

    counts: dict[str, Callable[[Run], float]] = {}
    if all(map(hard, sides.runs)) or not any(map(hard, sides.runs)):
        counts[tr("Loss spikes")] = spikes
    if any(map(hard, sides.runs)):
        counts[tr("Loss spikes, with hard batches")] = lambda run: spikes(run) + hard(run)
    check = worst_check(
        against_baseline("loss spikes", label, sides, count, is_noisy=True)
        for label, count in counts.items()
    )
    return check.unless(sides.first(lacking("stability/loss_spikes")), may_fail=True)


def against_baseline(
    name: str, label: str, sides: Sides, count: Callable[[Run], float], is_noisy: bool = False
) -> Check:
    """Rounding decides a borderline spike, so a noisy count is allowed its standard deviation."""
    ours, theirs = (math.ceil(sum(map(count, side))) for side in sides)
    usual = ours * len(sides.candidates) / len(sides.baselines)
    limit = math.floor(usual + is_noisy * (1 + math.sqrt(usual)))
    # If both had one rate, each event would fall to a side by its share of the runs.
    share = len(sides.candidates) / len(sides.runs)
    is_more = theirs and binomial_at_least(theirs, ours + theirs, share) < _SIGNIFICANT
    outcome: Outcome = "pass" if theirs <= limit else "fail" if is_more else "inconclusive"
    detail = tr("{}: {}, then {}.", label, ours, theirs) + tr(" Repeat the run.") * (
        outcome == "inconclusive"
    )
    return _counted(name, sides, (ours, theirs, limit), outcome, detail, label.lower() * is_noisy)


def _hardware(event: _HardwareEvent, sides: Sides) -> Check:
    """Checks a hardware event. One is too many, whatever the baseline had."""
    ours, theirs = (sum(map(event.count, side)) for side in sides)
    detail = tr("{}: {}, then {}.", tr(event.name.capitalize()), ours, theirs)
    check = _counted(event.name, sides, (ours, theirs, 0), "fail" if theirs else "pass", detail)
    if theirs:
        told = (text for run in sides.candidates for text in run.result.notices)
        first = next((text for text in told if re.search(event.notice, text)), "")
        check = check.ending(
            "fail", tr("{} {}", detail, tr(first)) if first else detail, cause="hardware"
        )
        hit = [run for run in sides.candidates if event.count(run)]
        is_excused = event.is_timed and all(map(busy, hit))
        return check.unless(flaw_of("candidate", hit, busy) if is_excused else None)
    if why := next(filter(None, (_why_unseen(event, run) for run in sides.candidates)), None):
        return unjudged("stability", event.name, why)
    counted = event.metrics if event.is_always_counted else ()
    return check.unless(flaw_of("candidate", sides.candidates, lacking(*counted)))


def why_unseen(metric: str, run: Run) -> str | None:
    """Why the run's count of some hardware event could only have been none."""
    events = (event for event in _OF_THE_DEVICES if metric in event.metrics)
    return next(filter(None, (_why_unseen(event, run) for event in events)), None)


def _why_unseen(event: _HardwareEvent, run: Run) -> str | None:
    """A count of none is no evidence where nothing was looking."""
    settings = run.settings
    if event.metrics[0].startswith("doctor/"):
        if run.is_emulated or not any(name.startswith("doctor/") for name in run.metrics):
            return tr("The doctor did not measure the candidate.")
        if event.name == "slow links" and run.metrics.get("doctor/ranks") == 1:
            return tr("One rank has no links.")
    if event.name == "stragglers" and run.result.environment.get("ranks") == "1":
        return tr("One rank has no peer to be slower than.")
    if event.name == "stragglers" and settings.get("train.mask_documents"):
        return tr("With masked documents, each rank has other work.")
    # The first release only compared replicas, which ZeRO's all-gather makes alike again.
    replicas = (settings.get("parallel.dp") or 1) * (settings.get("parallel.sp") or 1)
    is_compared = settings.get("parallel.zero") == 0 and settings.get("faults.check_every")
    is_watched = run.metrics.get("stability/state_checked_every") or (replicas > 1 and is_compared)
    if event is _CORRUPTION and not is_watched:
        return tr("The candidate was not checked for corruption.")
    return None


def _counted(
    name: str,
    sides: Sides,
    counts: tuple[int, int, int],
    outcome: Outcome,
    detail: str,
    label: str = "",
) -> Check:
    ours, theirs, limit = counts
    return Check(
        group="stability",
        name=name,
        outcome=outcome,
        detail=detail,
        basis=basis_of(*sides.runs),
        value=theirs,
        limit=limit,
        cause="stability" if outcome == "fail" else None,
        row=Row(label=label, baseline=f"{ours:,}", candidate=f"{theirs:,}", limit=f"<= {limit:,}"),
    )


def _hours(run: Run) -> float:
    return max(0.0, run.metrics.get("stability/wall_seconds", 0)) / 3600


def _device_hours(runs: Sequence[Run]) -> float:
    return sum(_hours(run) * (run.devices or 1) for run in runs)


def span_of(hours: float) -> str:
    if hours < 1:
        return tr("{:.0f} s", hours * 3600) if hours < 0.05 else tr("{:.0f} min", hours * 60)
    return tr("{:,.0f} h", hours) if hours >= 10 else tr("{:.1f} h", hours)
