"""The likely cause of a failed clause, from the screen, the doctor, a profile and the events."""

from collections import Counter
from collections.abc import Iterator, Sequence

from seatrial.core.messages import tr
from seatrial.health.goodput import KEPT
from seatrial.stages.acceptance.figures import Evidence
from seatrial.stages.acceptance.metrics import Metric
from seatrial.stages.plan.calibration import WAITS
from seatrial.stages.screen.record import Screen

_MOST_NAMED = 5
# Of the measured step. A plan is no more exact than this.
_OVER_THE_PLAN = 0.05


def likely_cause(
    metric: Metric, own: Evidence, others: Sequence[Evidence], profile: Evidence | None, known: str
) -> str:
    """`others` were made on the same cluster, and `profile` is of the same work."""
    if metric.kind == "exam" or metric.name in ("train/val_loss", "train/memory_gib"):
        return known
    if metric.kind == "screen" and own.screen:
        return named_by(own.screen, with_suspects=True)
    screens = [one.screen for one in (own, *others) if one.screen]
    causes = [known, named := next(filter(None, map(named_by, screens)), "")]
    if not known and metric.name.startswith(("stability/", "drill/")):
        causes += _of_lost_time(metric, own)
    elif not (known or named):
        alarms = own.history.alarms if own.history else []
        slow = [sentence for one in (own, *others) for sentence in one.diagnosis[1]]
        slow += [one.message for one in alarms if one.alarm == "straggler"]
        causes += [*dict.fromkeys(slow)][:2]
        causes += _over_the_plan(profile) if profile else []
    if any(causes):
        return tr(" ").join(filter(None, causes))
    if any(len(screen.nodes) > 1 for screen in screens):
        return tr("No node or link stands out, so look at what all share, such as their settings.")
    return tr("Nothing in the evidence points to a cause.")


def named_by(screen: Screen, with_suspects: bool = False) -> str:
    """Its failed nodes and faults of the fabric, each with its gravest finding."""
    told = []
    for node in screen.having("fail") or screen.having("suspect") * with_suspects:
        first = node.findings[0]
        where = tr("{} ({})", node.host, first.part) if first.part else node.host
        told.append(tr("{}: {}", where, first.message))
    told += [one.message for one in screen.fabric if one.outcome == "fail"]
    if not told:
        return ""
    more = tr(" And {:,} more.", len(told) - _MOST_NAMED) * (len(told) > _MOST_NAMED)
    return tr("From the screen: {}", tr(" ").join(told[:_MOST_NAMED])) + more


def _of_lost_time(metric: Metric, evidence: Evidence) -> Iterator[str]:
    if not (history := evidence.history):
        return
    lost = {item: x for item, x in history.time.steady_seconds.items() if item != KEPT}
    if metric.unit == "%" and metric.kind == "train" and lost:
        item, whole = max(lost, key=lost.__getitem__), sum(history.time.steady_seconds.values())
        words = tr(item.replace("_", " "))
        yield tr("The largest loss of time was to {}: {:.1%}.", words, lost[item] / whole)
    if metric.kind == "drill":
        noticing, restarting = (history.lost_seconds.get(x, 0) for x in ("detection", "restart"))
        yield tr("In all, noticing took {:.3g} s, and restarting {:.3g} s.", noticing, restarting)
        return
    failures = [outage.failure for outage in history.time.outages]
    for (cause, rank), count in Counter((x.cause, x.rank) for x in failures).most_common(1):
        last = [one for one in failures if (one.cause, one.rank) == (cause, rank)][-1]
        yield tr("{} of {} failures were like this one: {}", count, len(failures), last.message)
    yield from [one.message for one in history.alarms][: not failures]


def _over_the_plan(profile: Evidence) -> Iterator[str]:
    """The profiler slows a step, so its shares are laid on the time of the other steps."""
    metrics, plan = profile.run.metrics, "plan/seconds/"
    traced = {
        tr("computation"): sum(
            metrics.get(f"profile/{x}_seconds", 0) for x in ("compute", "optimizer")
        ),
        tr("communication"): metrics.get("profile/communication_seconds", 0),
        tr("waiting for data"): metrics.get("profile/data_seconds", 0),
    }
    step, whole = metrics.get("train/step_seconds"), sum(traced.values())
    if not (step and whole and "plan/step_seconds" in metrics):
        return
    waits = sum(x for name, x in metrics.items() if name.startswith(plan) and name.endswith(WAITS))
    planned = dict(zip(traced, (metrics["plan/step_seconds"] - waits, waits, 0.0), strict=True))
    taken = {part: seconds / whole * step for part, seconds in traced.items()}
    part = max(taken, key=lambda part: taken[part] - planned[part])
    if taken[part] - planned[part] < _OVER_THE_PLAN * step:
        yield tr(
            "No part of the step is over its plan (modelled), so the limit may ask more than these "
            "devices give with this trainer."
        )
    else:
        yield tr(
            "Of a step of {:.3g} s, {} takes {:.3g} s, against {:.3g} s in the plan (modelled).",
            *(step, part, taken[part], planned[part]),
        )
