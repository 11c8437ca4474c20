"""The drill: the full run with faults injected, and whether each was detected for what it was."""

import random
import time
from collections.abc import Iterable, Sequence
from itertools import accumulate
from pathlib import Path
from statistics import fmean
from typing import Annotated, get_args

from pydantic import BeforeValidator, Field

from seatrial.core.errors import BadInput
from seatrial.core.events import Event, Interrupted, Ready, Warned, read_events
from seatrial.core.messages import ngettext, tr
from seatrial.core.results import Findings
from seatrial.core.spec import Count, OneOrMany, Positive, Seed, Spec
from seatrial.core.updates import Notice, Sink, ignore
from seatrial.core.writing import write_csv
from seatrial.distributed.layout import Layout
from seatrial.health.faults import DETECTED_AS, Fault, FaultKind, FaultSpec, Receipt
from seatrial.stages.train.history import RunHistory
from seatrial.stages.train.stability import expected_goodput, measured_costs, steady_share
from seatrial.training.job import TrainJob

MAX_FAULTS = 1000
RECEIPTS_FOLDER = "injected"
# Hydra reads the word `nan` as a number.
_TypedKind = Annotated[FaultKind, BeforeValidator(str)]

# These are named only after many steps, and a restart would cut that short.
_SLOW_TO_SHOW = ("slow", "miscompute")
_STEPS_FOR_SLOW = 36

_CLOCK_SLACK_SECONDS = 0.05


class DrillSpec(Spec):
    faults: Annotated[
        Annotated[tuple[_TypedKind, ...], Field(max_length=MAX_FAULTS)] | None, OneOrMany
    ] = None
    """Such as `[kill,hang]`; each strikes once. Unset: every kind that the layout can notice."""
    count: Annotated[Count, Field(le=MAX_FAULTS)] | None = None
    """How many strike, drawn from `drill.faults`."""
    mtbf_seconds: Positive | None = None
    """With this, faults come at random times, this far apart on average, instead of at steps."""
    seed: Seed = 0
    """Seeds the faults' order, steps and ranks."""


def kinds_for(
    spec: DrillSpec, layout: Layout, faults: FaultSpec, is_masked: bool = False
) -> list[FaultKind]:
    """The kinds of fault to inject. It refuses one that this layout could never detect."""
    unseen: dict[FaultKind, str] = {}
    if layout.ranks == 1:
        unseen["slow"] = tr("a lone rank has no peer to be slower than. Set parallel.dp=2")
    if is_masked:
        unseen["slow"] = tr("each rank has other work. Set train.mask_documents=false")
    if faults.check_every != 1:
        unseen["bitflip"] = tr(
            "the weights are not checked at every step. Set faults.check_every=1"
        )
    if not faults.check_every:
        unseen["miscompute"] = tr("nothing is checked. Set faults.check_every=1")
    if spec.faults is None:
        return [kind for kind in get_args(FaultKind) if kind not in unseen]
    for kind in spec.faults:
        if kind in unseen:
            raise BadInput("drill.faults cannot hold {} here: {}.", kind, unseen[kind])
    return list(spec.faults)


def schedule(spec: DrillSpec, job: TrainJob, receipts: Path) -> tuple[Fault, ...]:
    kinds = kinds_for(spec, job.layout, job.faults or FaultSpec(), job.document_end is not None)
    draw = random.Random(spec.seed)
    if kinds and (count := spec.count or (MAX_FAULTS if spec.mtbf_seconds else None)):
        kinds = draw.choices(kinds, k=count)
    else:
        draw.shuffle(kinds)
    if spec.mtbf_seconds:
        gaps = (draw.expovariate(1 / spec.mtbf_seconds) for _ in kinds)
        moments = [(0, at) for at in accumulate(gaps, initial=time.time())][1:]
    else:
        moments = [(step, 0.0) for step in _steps(kinds, job, draw)]
    return tuple(
        Fault(
            kind=kind,
            rank=draw.randrange(job.ranks),
            step=step,
            time=at,
            variant=draw.randrange(2**31),
            receipt=receipts / f"{number:04d}.json",
        )
        for number, (kind, (step, at)) in enumerate(zip(kinds, moments, strict=True))
    )


def _steps(kinds: list[FaultKind], job: TrainJob, draw: random.Random) -> list[int]:
    """Each fault has a stretch of the run to itself, after the first checkpoint if it can."""
    every = job.checkpointing.every if job.checkpointing else 0
    first = every + 2 if job.steps - every - 2 >= 2 * len(kinds) else 2
    room, slow = job.steps - first, sum(kind in _SLOW_TO_SHOW for kind in kinds)
    if room < len(kinds):
        raise BadInput(
            ngettext(
                "train.steps={} is too few for {} fault. Set train.steps={}.",
                "train.steps={} is too few for {} faults. Set train.steps={}.",
                len(kinds),
                job.steps,
                len(kinds),
                10 * len(kinds) + _STEPS_FOR_SLOW * slow,
            )
        )
    extra = min(_STEPS_FOR_SLOW, (room - len(kinds)) // max(1, slow))
    each = (room - extra * slow) / max(1, len(kinds))
    starts = accumulate((each + extra * (kind in _SLOW_TO_SHOW) for kind in kinds), initial=first)
    return [int(start) + draw.randrange(int(each)) for start, _ in zip(starts, kinds, strict=False)]


def under_drill(job: TrainJob, spec: DrillSpec, out: Path) -> TrainJob:
    """The job with its faults. They do not use up the restarts allowed for real ones."""
    drill, faults = schedule(spec, job, out.absolute() / RECEIPTS_FOLDER), job.faults or FaultSpec()
    budget = faults.max_restarts and faults.max_restarts + len(drill)
    faults = faults.model_copy(update={"max_restarts": budget})
    return job.model_copy(update={"drill": drill, "faults": faults})


def drill_findings(job: TrainJob, spec: DrillSpec, out: Path, sink: Sink = ignore) -> Findings:
    files = [fault.receipt for fault in job.drill if fault.receipt.exists()]
    receipts = sorted(
        (Receipt.model_validate_json(f.read_bytes()) for f in files), key=lambda r: r.time
    )
    events = list(read_events(out))
    delays = seconds_to_notice(receipts, events)
    for receipt, delay in zip(receipts, delays, strict=True):
        if delay is None:
            where = tr("at step {} on rank {}", receipt.step, receipt.rank)
            sink(Notice(tr("The drill's {} {} was not noticed as such.", receipt.kind, where)))
    if len(receipts) < len(job.drill) and not spec.mtbf_seconds:
        missed = len(job.drill) - len(receipts)
        sink(Notice(tr("The run ended before {} of the drill's faults could strike.", missed)))
    every = max((e.checks_state_every or 0 for e in events if isinstance(e, Ready)), default=0)
    if every > 1 and any(receipt.kind == "bitflip" for receipt in receipts):
        text = tr(
            "The drill flipped bits only in weights. The optimizer's state is checked every {} "
            "steps, so a flip there would mostly be missed. Raise faults.check_share.",
            every,
        )
        sink(Notice(text))
    rows = [(r.kind, r.step, r.rank, delay) for r, delay in zip(receipts, delays, strict=True)]
    return Findings(
        measured=drill_metrics(delays),
        modelled=_projected(job, RunHistory(events)),
        files={
            "drill/faults": write_csv(
                out / "faults.csv", ["fault", "step", "rank", "seconds_to_notice"], rows
            )
        },
    )


def seconds_to_notice(receipts: Sequence[Receipt], events: Iterable[Event]) -> list[float | None]:
    """For each fault, in order of time. None, if it was not noticed for what it was."""
    unclaimed = [event for event in events if isinstance(event, Interrupted | Warned)]
    delays: list[float | None] = []
    for receipt in receipts:
        found = next((event for event in unclaimed if _names(event, receipt)), None)
        delays.append(found.time - receipt.time if found else None)
        if found:
            unclaimed.remove(found)
    return delays


def drill_metrics(delays: Sequence[float | None]) -> dict[str, float]:
    noticed = [delay for delay in delays if delay is not None]
    metrics: dict[str, float] = {"drill/injected": len(delays), "drill/noticed": len(noticed)}
    metrics |= {"drill/noticed_share": len(noticed) / len(delays)} if delays else {}
    return metrics | ({"drill/seconds_to_notice": fmean(noticed)} if noticed else {})


def _names(event: Interrupted | Warned, receipt: Receipt) -> bool:
    name = event.cause if isinstance(event, Interrupted) else event.alarm
    is_later = event.time > receipt.time - _CLOCK_SLACK_SECONDS
    return name == DETECTED_AS[receipt.kind] and event.rank in (None, receipt.rank) and is_later


def _projected(job: TrainJob, history: RunHistory) -> dict[str, float]:
    """The projection at this drill's own rate of failures, to set beside its measured goodput."""
    costs, every = measured_costs(history), job.checkpointing.every if job.checkpointing else 0
    if not (costs and every and history.time.outages and history.warm_steps):
        return {}
    once = sum(history.lost_seconds.get(item, 0) for item in ("start_up", "peak_probe", "export"))
    running = history.wall_seconds - once
    interval = every * fmean(history.warm_step_seconds)
    goodput = expected_goodput(costs, interval, running / len(history.time.outages))
    return {
        "projection/drill_goodput": goodput * steady_share(history) * running / history.wall_seconds
    }
