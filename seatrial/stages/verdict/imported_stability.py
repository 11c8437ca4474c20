"""How steadily the candidate ran, where a side is a log.

Stalls and slowdown hold each log to its own pace, so they need neither its batch nor its devices.
"""

import math
from collections.abc import Callable, Iterator
from statistics import fmean

import numpy as np

from seatrial.core.messages import tr
from seatrial.health.spikes import find_spikes
from seatrial.stages.importing.metrics import bad_steps_in
from seatrial.stages.train.history import WORSE_THAN_AT_FIRST
from seatrial.stages.verdict.evidence import Sides, flaw_of, steps_gap, timing_conflict
from seatrial.stages.verdict.imported_terms import common_steps
from seatrial.stages.verdict.record import Check, Row, unjudged
from seatrial.stages.verdict.reliability import (
    LEAST_LOSS_SECONDS,
    UNTIMED,
    against_baseline,
    check_completion,
    check_goodput,
    check_hardware,
    check_restarts,
)
from seatrial.stages.verdict.runs import Floats, ImportedRun, Run
from seatrial.stages.verdict.spec import CompareSpec
from seatrial.stages.verdict.speed import LEAST_TIMED_STEPS

_TIMES_THE_USUAL = 1.25
_LEAST_AT_AN_END = 5
_MOST_MISSING = 0.05
_FINDING_A_SCALE = 32  # fp16's loss scale may begin at 2^32, and halves at each skipped step
_STEADY = "stability/steady_goodput"


def check_stability(sides: Sides, spec: CompareSpec, is_same_recipe: bool) -> Iterator[Check]:
    yield from check_completion(sides)
    if all(run.has_trained for run in sides.runs):
        yield from (*_cut_short(sides), *_holes(sides), *_unlearnt(sides))
        yield _goodput(sides, spec)
        if all(run.result.is_imported for run in sides.candidates):
            yield from (_stalls(sides, spec), _slowdown(sides, spec))
        yield _restarts(sides, spec)
        yield from _upsets(sides, is_same_recipe)
    if any(run.result.is_imported for run in sides.candidates):
        yield unjudged("stability", "hardware faults", tr("A log shows nothing of the hardware."))
    else:
        yield from check_hardware(sides, spec)


def _last_step(run: Run) -> int:
    return round(run.metrics.get("train/steps_done", 0))


def _cut_short(sides: Sides) -> Iterator[Check]:
    """A job that died leaves a log whose every step is sound."""
    reached = max(map(_last_step, sides.baselines))
    for run in (one for one in sides.candidates if isinstance(one, ImportedRun)):
        record, last = run.record, _last_step(run)
        if record.is_cut_short and last < reached:
            ends = tr(
                "The candidate's log ends at step {:,} of {:,}.",
                last,
                record.workload.planned_steps,
            )
        elif record.is_open_ended and last < reached / 2 and sides.baselines[0].result.is_imported:
            ends = tr(
                "The candidate's log ends at step {:,}, and the baseline's at {:,}.", last, reached
            )
        else:
            continue
        detail = tr("{} If it was stopped on purpose, import it with log.stops_planned=true.", ends)
        row = Row(baseline=f"{reached:,}", candidate=f"{last:,}")
        yield unjudged("stability", "completion", basis="imported", row=row).unless(detail)


def missing_steps(run: ImportedRun) -> int:
    """0, if they are too few to matter."""
    missing = sum(one.before - one.after - 1 for one in run.record.holes)
    return missing if run.steps and missing > _MOST_MISSING * np.ptp(run.steps.number) else 0


def _holes(sides: Sides) -> Iterator[Check]:
    """Anything may have happened in steps that were left out."""
    for run in (one for one in sides.candidates if isinstance(one, ImportedRun)):
        if missing := missing_steps(run):
            holes = run.record.holes
            doubt = tr(
                "The candidate's log lacks {:,} steps, such as those between {:,} and {:,}. Give "
                "all its files.",
                *(missing, holes[0].after, holes[0].before),
            )
            row = Row(candidate=f"{missing:,}")
            yield unjudged("stability", "missing steps", basis="imported", row=row).unless(doubt)


def _unlearnt(sides: Sides) -> Iterator[Check]:
    """A job may diverge where its losses are not judged. Its data may also have changed."""
    check = unjudged("stability", "divergence", basis="imported")
    before = max(1, *map(rise_of, sides.baselines))
    if (after := max(map(rise_of, sides.candidates))) > WORSE_THAN_AT_FIRST * before:
        doubt = tr(
            "The candidate's loss ends {:.0%} above its lowest. It may have diverged.", after - 1
        )
        row = Row(baseline=f"{before - 1:+.0%}", candidate=f"{after - 1:+.0%}")
        yield check.model_copy(update={"row": row}).unless(doubt)
    elif stuck := next(
        filter(None, (_stuck(sides.baselines[0], x) for x in sides.candidates)), None
    ):
        yield check.unless(stuck)


def _sound_losses(run: Run, first: float = 0, last: float = math.inf) -> Floats:
    if not (steps := run.steps):
        return np.zeros(0)
    is_within = (steps.number >= first) & (steps.number <= last)
    return steps.loss[np.isfinite(steps.loss) & (steps.loss > 0) & is_within]


def rise_of(run: Run) -> float:
    """A log's last tenth, or all its last few losses, over its lowest tenth. Each is a median."""
    losses = _sound_losses(run)
    if not (run.result.is_imported and (parts := min(10, len(losses) // _LEAST_AT_AN_END))):
        return 1.0
    medians = [float(np.median(part)) for part in np.array_split(losses, parts)]
    return max(medians[-1], float(losses[-_LEAST_AT_AN_END:].min())) / min(medians)


def _stuck(baseline: Run, run: Run) -> str | None:
    """Whether its loss stays up over the steps in which the baseline's falls."""
    if not (run.result.is_imported and run.steps):
        return None
    curves = [_sound_losses(one, *run.steps.number[[0, -1]]) for one in (baseline, run)]
    if min(map(len, curves)) < 2 * _LEAST_AT_AN_END:
        return None
    (began, ended), (own_began, own_ended) = (
        (float(one[:_LEAST_AT_AN_END].mean()), float(np.median(one[-_LEAST_AT_AN_END:])))
        for one in curves
    )
    is_behind = min(began, own_ended) > WORSE_THAN_AT_FIRST * ended
    # Our runs have other data, whose loss may fall much further.
    least = math.sqrt(began / ended) if baseline.result.is_imported else WORSE_THAN_AT_FIRST
    if is_behind and own_began / own_ended < least:
        return tr(
            "The baseline's loss falls from {:.3g} to {:.3g}, and the candidate's goes from {:.3g} "
            "to {:.3g}. It may not be learning.",
            *(began, ended, own_began, own_ended),
        )
    return None


def _goodput(sides: Sides, spec: CompareSpec) -> Check:
    gap = sides.first(lambda run: None if _STEADY in run.metrics else _undated(run))
    if not (gap or all(run.result.is_imported for run in sides.runs)):
        gap = tr("Validation counts against a log's goodput, and not against ours.")
    if gap:
        own = min(run.metrics.get(_STEADY, 1) for run in sides.candidates)
        doubt = tr("The candidate's steady goodput is only {:.1%}. {}", own, gap)
        is_low = bool(spec.judge) and own < 1 - 2 * spec.goodput_margin
        return unjudged("stability", "goodput", gap).unless(doubt if is_low else None)
    check = check_goodput(sides, spec).model_copy(update={"beside": []})  # no log shows data waits
    unsure = flaw_of("baseline", sides.baselines, _unexplained)
    return check.unless(unsure if check.outcome == "pass" else None)


def _undated(run: Run) -> str:
    if run.result.is_imported:
        return tr("log does not date its steps.")
    return tr("result has no {}.", _STEADY)


def _unexplained(run: Run) -> str | None:
    if isinstance(run, ImportedRun) and any(x.kind == "unexplained" for x in run.record.restarts):
        return tr("log does not say why it restarted. If that was meant, set log.stops_planned.")
    return None


def _restarts(sides: Sides, spec: CompareSpec) -> Check:
    """A list of losses shows no restart, even if there was one."""
    blind = [run for run in sides.candidates if run.result.is_imported and not _is_dated(run)]
    if blind and not any(run.metrics.get("stability/restarts") for run in sides.candidates):
        return unjudged("stability", "restarts", flaw_of("candidate", blind, _undated) or "")
    check = check_restarts(sides, spec)
    return check.unless(flaw_of("candidate", sides.candidates, _unexplained), may_fail=True)


def _is_dated(run: Run) -> bool:
    return "stability/wall_seconds" in run.metrics


def _upsets(sides: Sides, is_same_recipe: bool) -> Iterator[Check]:
    """A long baseline's upsets count only over the steps that the candidate took."""
    tables = [run.steps for run in sides.candidates if run.steps]
    first = min((one.number[0] for one in tables), default=0)
    last = max((one.number[-1] for one in tables), default=0)

    def count(name: str) -> Callable[[Run], float]:
        def of(run: Run) -> float:
            stated = run.metrics.get(f"stability/{name}_steps", 0)
            if any(run is one for one in sides.candidates):
                return max(stated, run.bad_steps if name == "bad" else 0)
            if not (isinstance(run, ImportedRun) and run.steps):
                return stated
            rows = (run.steps.number >= first) & (run.steps.number <= last)
            if name == "bad":
                return bad_steps_in(run.columns, rows)
            return float(np.nansum(run.columns["skipped"][rows])) if "skipped" in run.columns else 0

        return of

    gap = flaw_of("candidate", sides.candidates, steps_gap)
    if all("stability/bad_steps" in run.metrics for run in sides.candidates):
        words = tr("Steps with a NaN or a zero loss")
        yield against_baseline("bad steps", words, sides, count("bad")).unless(gap, may_fail=True)
    else:
        yield unjudged(
            "stability", "bad steps", tr("The {}'s {}", tr("candidate"), tr("log has no losses."))
        )
    is_fp16 = {run.settings.get("train.precision") == "fp16" for run in sides.runs}
    logs = [run for run in sides.runs if isinstance(run, ImportedRun)]
    if is_same_recipe and all("skipped" in run.columns for run in logs) and len(is_fp16) == 1:
        yield against_baseline("skipped steps", tr("Skipped steps"), sides, count("skipped"), True)
    else:
        yield from _many_skipped(sides, count("skipped"), int(last - first) + 1)
    if not is_same_recipe or sides.first(steps_gap) or not len(steps := common_steps(sides)):
        yield unjudged("stability", "loss spikes", tr("Spikes compare only where the losses do."))
        return

    def spikes(run: Run) -> float:
        assert run.steps
        found, hard = find_spikes(steps, run.steps.loss[run.steps.number.searchsorted(steps)])
        return len(found) + hard

    yield against_baseline("loss spikes", tr("Loss spikes"), sides, spikes, is_noisy=True)


def _many_skipped(sides: Sides, count: Callable[[Run], float], steps: int) -> Iterator[Check]:
    """Another recipe may skip a few more. A skipped step is quick, and trains nothing."""
    before, after = (max(map(count, side)) for side in sides)
    if after - before > _MOST_MISSING * steps:
        detail = tr("The candidate skipped {:,.0f} of {:,} steps.", after, steps)
        yield Check(
            group="stability",
            name="skipped steps",
            outcome="fail" if after - before > steps / 3 > _FINDING_A_SCALE else "inconclusive",
            detail=detail,
            basis="imported",
            cause="stability",
            row=Row(baseline=f"{before:,.0f}", candidate=f"{after:,.0f}"),
        )


def _paces(run: Run) -> tuple[Floats, Floats] | None:
    """Each timed entry's seconds for a unit of work, and its seconds in all."""
    if not (steps := run.steps) or run.is_emulated or steps.is_timed.sum() < LEAST_TIMED_STEPS:
        return None
    columns = run.columns if isinstance(run, ImportedRun) else {}
    work = columns.get("tokens", columns.get("batch", 1))
    paces = (steps.seconds / work)[steps.is_timed]
    spent = (steps.seconds * np.fmax(columns.get("covers", 1), 1))[steps.is_timed]
    is_known = np.isfinite(paces)
    # A clock that is too coarse for its steps gives times of zero.
    is_sound = is_known.sum() >= LEAST_TIMED_STEPS and np.percentile(paces[is_known], 25) > 0
    return (paces[is_known], spent[is_known]) if is_sound else None


def stalled_share(run: Run) -> float | None:
    """Of its timed steps' time, what the slow ones took beyond the lower quartile."""
    if not (found := _paces(run)):
        return None
    paces, spent = found
    usual = np.percentile(paces, 25)
    is_slow = paces > _TIMES_THE_USUAL * usual
    return float((spent[is_slow] * (1 - usual / paces[is_slow])).sum() / spent.sum())


def _kept_pace(run: Run) -> float | None:
    """The speed of its last tenth over that of its first, by their medians."""
    if not (found := _paces(run)):
        return None
    size = max(_LEAST_AT_AN_END, math.ceil(len(found[0]) / 10))
    first, last = (float(np.median(part)) for part in (found[0][:size], found[0][-size:]))
    return first / last if first and last else None


def _means(
    name: str, figure: Callable[[Run], float | None], sides: Sides, spec: CompareSpec
) -> tuple[float, list[float]] | Check:
    """The baseline's mean and each candidate's figure, or a check that is not judged."""
    ours, theirs = ([x for run in side if (x := figure(run)) is not None] for side in sides)
    if not spec.judge or len(ours) + len(theirs) < len(sides.runs):
        few = tr("Stalls and slowdown need {} step times on each side.", LEAST_TIMED_STEPS)
        return unjudged("stability", name, few if spec.judge else UNTIMED)
    return fmean(ours), theirs


def _stalls(sides: Sides, spec: CompareSpec) -> Check:
    if isinstance(found := _means("stalls", stalled_share, sides, spec), Check):
        return found
    before, after, limit = found[0], max(found[1]), found[0] + spec.goodput_margin
    detail = tr("Time lost in stalled steps: {:.1%}, then {:.1%}.", before, after)
    check = Check(
        group="stability",
        name="stalls",
        outcome="pass" if after <= limit else "fail",
        detail=detail + tr(" At most {:.1%} is allowed.", limit) * (after > limit),
        basis="imported",
        value=after,
        limit=limit,
        cause=None if after <= limit else "stalls",
        row=Row(baseline=f"{before:.1%}", candidate=f"{after:.1%}", limit=f"<= {limit:.1%}"),
    )
    seconds = min(float(one[1].sum()) for one in map(_paces, sides.candidates) if one)
    if 0 < (after - limit) * seconds < LEAST_LOSS_SECONDS:
        check = check.unless(tr("{} The run is too short to tell: add steps.", detail))
    return sides.despite(check, timing_conflict)


def _slowdown(sides: Sides, spec: CompareSpec) -> Check:
    """As with the losses, it fails beyond twice its tolerance."""
    if isinstance(found := _means("slowdown", _kept_pace, sides, spec), Check):
        return found
    before, after = found[0], min(found[1])
    limit = min(1, before) * spec.margin
    floor = limit * spec.margin
    detail = tr(
        "Speed from the first tenth to the last: {:+.1%}, then {:+.1%}.", before - 1, after - 1
    )
    check = Check(
        group="stability",
        name="slowdown",
        outcome="pass" if after >= limit else "inconclusive" if after >= floor else "fail",
        detail=detail + tr(" Down to {:+.1%} is allowed.", limit - 1) * (after < limit),
        basis="imported",
        value=after - 1,
        limit=limit - 1,
        cause="drift" if after < floor else None,
        row=Row(
            baseline=f"{before - 1:+.1%}",
            candidate=f"{after - 1:+.1%}",
            limit=f">= {limit - 1:+.1%}",
        ),
    )
    return sides.despite(check, timing_conflict)
