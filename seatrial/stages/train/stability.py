"""A run's faults and their cost: metrics, a timeline, and Daly's model of random failures."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from typing import Literal

from seatrial.core.events import Event, Interrupted, Warned, read_events
from seatrial.core.spec import Record, Translatable, WithMessages
from seatrial.health.goodput import DATA_WAIT, KEPT, GoodputTracker, Span
from seatrial.stages.train.history import RunHistory

_MOST_RANKS_DRAWN = 16
_NARROWEST_SHARE = 1 / 1500


class Mark(Record):
    seconds: float
    what: str
    rank: int | None
    message: Translatable


class Timeline(WithMessages):
    format: Literal[1] = 1
    ranks: dict[int, list[tuple[str, float, float]]]
    """Each span's item, start and length."""
    marks: list[Mark]


def stability_metrics(history: RunHistory) -> dict[str, float]:
    time, alarms, lost = history.time, history.alarm_counts, history.lost_seconds
    down = lost.get("detection", 0) + lost.get("restart", 0)
    causes = Counter(outage.failure.cause for outage in time.outages)
    metrics = {
        "goodput": time.goodput,
        "availability": 1 - down / time.wall_seconds if time.wall_seconds else 0.0,
        "restarts": max(0, history.attempts - 1),
        "planned_stops": time.planned_stops,
        "resumed_from_step": history.resumed_from_step,
        "interruptions": len(time.outages),
        **{f"interruptions_by_cause/{cause}": count for cause, count in causes.items()},
        "loss_spikes": history.spikes.count,
        "hard_batches": history.spikes.hard_batches,
        "skipped_steps": sum(step.skipped for step in history.steps),
        "bad_steps": alarms["nan"] + alarms["zero_loss"],
        "rollbacks": history.rollbacks,
        "stragglers": len({one.rank for one in history.alarms if one.alarm == "straggler"}),
        "isolated_devices": history.isolations,
        "damaged_checkpoints": alarms["damaged_checkpoint"],
        "failed_checkpoints": alarms["failed_checkpoint"],
        "device_alarms": alarms["device_alarm"],
        "busy_devices": len({one.rank for one in history.alarms if one.alarm == "busy_device"}),
        "wall_seconds": time.wall_seconds,
        "kept_seconds": time.kept_seconds,
        **{f"lost_seconds/{item}": seconds for item, seconds in lost.items()},
    }
    if steady := time.steady_seconds:
        metrics["steady_seconds"] = sum(steady.values())
        metrics["steady_goodput"] = steady.get(KEPT, 0.0) / metrics["steady_seconds"]
    if resumes := [outage.resumed for outage in time.outages if outage.resumed is not None]:
        metrics["resume_success_rate"] = fmean(resumes)
    if taken := [one.recovered - one.began for one in time.outages if one.recovered is not None]:
        metrics |= {"recovery_seconds": fmean(taken), "longest_recovery_seconds": max(taken)}
    for name, samples in (("stall", history.stalls), ("write", history.writes)):
        if samples:
            metrics[f"checkpoint_{name}_seconds"] = median(samples)
    return {f"stability/{name}": value for name, value in metrics.items()}


def timeline_of(folder: Path, ranks: int) -> Timeline:
    """Each rank's timeline. If there are too many to draw, the blamed ranks come first."""
    marks = list(_marks(read_events(folder)))
    blamed = [mark.rank for mark in marks if mark.rank is not None]
    drawn = sorted(list(dict.fromkeys([0, *blamed, *range(ranks)]))[:_MOST_RANKS_DRAWN])
    return Timeline(ranks={rank: _spans(folder, rank) for rank in drawn}, marks=marks)


def _marks(events: Iterator[Event]) -> Iterator[Mark]:
    time = GoodputTracker()
    for event in events:
        known = len(time.outages)
        time.add(event)
        found = [(one.noticed, one.failure.cause, one.failure) for one in time.outages[known:]]
        marks: list[tuple[float, str, Interrupted | Warned]] = [*found]
        if isinstance(event, Warned) and event.alarm:
            marks.append((time.at(event.time), event.alarm, event))
        for seconds, what, cause in marks:
            yield Mark(seconds=max(0, seconds), what=what, rank=cause.rank, message=cause.message)


def _spans(folder: Path, rank: int) -> list[tuple[str, float, float]]:
    """What is too narrow to see is joined to the span before it."""
    time = GoodputTracker()
    for event in read_events(folder, rank):
        time.add(event)
    merged: list[Span] = []
    for span in time.spans:
        is_narrow = span.seconds < _NARROWEST_SHARE * time.wall_seconds
        is_step = span.item in ("kept", "repeated_steps")
        if merged and (span.item == merged[-1].item or (is_narrow and not is_step)):
            merged[-1].seconds += span.seconds
        else:
            merged.append(span)
    return [(span.item, round(span.start, 3), round(span.seconds, 3)) for span in merged]


@dataclass(frozen=True)
class Costs:
    stall_seconds: float
    """Training stands still for this long at each checkpoint."""
    write_seconds: float
    """A checkpoint can be loaded only this much later."""
    down_seconds: float
    """From a failure to the next step."""


def expected_goodput(costs: Costs, interval_seconds: float, mtbf_seconds: float) -> float:
    """Daly's model, in which failures come at random, during saves and restarts too.

    An interval and its save take mtbf * e^(down / mtbf) * (e^((interval + stall) / mtbf) - 1) on
    average. The work done while the checkpoint was still being written is lost as well.
    """
    tried = (interval_seconds + costs.stall_seconds) / mtbf_seconds
    after_failure = (costs.down_seconds + costs.write_seconds) / mtbf_seconds
    return interval_seconds / mtbf_seconds * math.exp(-after_failure - tried) / -math.expm1(-tried)


def best_interval_seconds(costs: Costs, mtbf_seconds: float) -> float:
    """Where goodput's slope is zero: t = 1 - e^-(t + stall), in units of the MTBF."""
    stall, low, high = costs.stall_seconds / mtbf_seconds, 0.0, 1.0
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if middle < -math.expm1(-middle - stall) else (low, middle)
    return max(high * mtbf_seconds, costs.write_seconds)  # one write at a time


def measured_costs(history: RunHistory) -> Costs | None:
    """The costs of saving and restarting. Without a failure, start-up stands for a restart."""
    if not history.stalls or not history.writes:
        return None
    outages = [one.recovered - one.began for one in history.time.outages if one.recovered]
    return Costs(
        stall_seconds=median(history.stalls),
        write_seconds=median(history.writes),
        down_seconds=fmean(outages)
        if outages
        else history.lost_seconds["start_up"] / history.attempts,
    )


def steady_share(history: RunHistory) -> float:
    """Of the time between faults and saves, the share that is in steps."""
    lost = history.lost_seconds
    in_steps = history.kept_seconds + lost.get("repeated_steps", 0)
    return in_steps / (
        in_steps + sum(lost.get(item, 0) for item in ("other", DATA_WAIT, "validation", "exam"))
    )
