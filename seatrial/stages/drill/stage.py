"""The drill: the full run with faults injected, and whether each was noticed for what it was."""

from pathlib import Path
from statistics import fmean

from seatrial.core.event_files import history
from seatrial.core.events import Interrupted, Warned
from seatrial.core.faults import FaultKind, FaultSpec, Receipt
from seatrial.core.files import write_csv
from seatrial.core.jobs import TrainJob
from seatrial.core.results import Findings
from seatrial.core.updates import Notice, Sink, ignore
from seatrial.stages.drill.schedule import schedule
from seatrial.stages.drill.spec import DrillSpec
from seatrial.stages.train.ledger import Ledger
from seatrial.stages.train.projection import expected_goodput, measured_costs, steady_share

_SHOULD_BE_NAMED: dict[FaultKind, str] = {
    "kill": "dead_rank",
    "hang": "hung_rank",
    "slow": "straggler",
    "nan": "nan",
    "bitflip": "silent_corruption",
    "corrupt_checkpoint": "damaged_checkpoint",
    "kill_during_save": "dead_rank",
    "disk_full": "failed_checkpoint",
    "preempt": "preemption",
}
_CLOCK_SLACK_SECONDS = 0.05


def under_drill(job: TrainJob, spec: DrillSpec, out: Path) -> TrainJob:
    """The drill's own faults do not use up the budget for real ones."""
    drill, faults = schedule(spec, job, out.absolute() / "injected"), job.faults or FaultSpec()
    budget = faults.max_restarts and faults.max_restarts + len(drill)
    faults = faults.model_copy(update={"max_restarts": budget})
    return job.model_copy(update={"drill": drill, "faults": faults})


def drill_findings(job: TrainJob, spec: DrillSpec, out: Path, sink: Sink = ignore) -> Findings:
    files = [fault.receipt for fault in job.drill if fault.receipt.exists()]
    receipts = sorted(
        (Receipt.model_validate_json(f.read_bytes()) for f in files), key=lambda r: r.time
    )
    events = list(history(out))
    unclaimed = [event for event in events if isinstance(event, Interrupted | Warned)]
    delays: list[float | None] = []
    for receipt in receipts:
        found = next((event for event in unclaimed if _names(event, receipt)), None)
        delays.append(found and found.time - receipt.time)  # type: ignore[arg-type]
        if found:
            unclaimed.remove(found)
        else:
            where = f"at step {receipt.step} on rank {receipt.rank}"
            sink(Notice(f"The drill's {receipt.kind} {where} was not noticed as such."))
    if len(receipts) < len(job.drill) and not spec.mtbf_seconds:
        missed = len(job.drill) - len(receipts)
        sink(Notice(f"The run ended before {missed} of the drill's faults could strike."))
    rows = [(r.kind, r.step, r.rank, delay) for r, delay in zip(receipts, delays, strict=True)]
    noticed = [delay for delay in delays if delay is not None]
    measured = {"drill/injected": len(receipts), "drill/noticed": len(noticed)}
    return Findings(
        measured=measured | ({"drill/seconds_to_notice": fmean(noticed)} if noticed else {}),
        modelled=_projected(job, Ledger(events)),
        files={
            "drill/faults": write_csv(
                out / "faults.csv", ["fault", "step", "rank", "seconds_to_notice"], rows
            )
        },
    )


def _names(event: Interrupted | Warned, receipt: Receipt) -> bool:
    name = event.cause if isinstance(event, Interrupted) else event.alarm
    is_later = event.time > receipt.time - _CLOCK_SLACK_SECONDS
    return (
        name == _SHOULD_BE_NAMED[receipt.kind] and event.rank in (None, receipt.rank) and is_later
    )


def _projected(job: TrainJob, ledger: Ledger) -> dict[str, float]:
    """The projection at this drill's own rate of failures, to set beside its measured goodput."""
    costs, every = measured_costs(ledger), job.checkpointing.every if job.checkpointing else 0
    if not (costs and every and ledger.time.outages and ledger.warm_steps):
        return {}
    once = sum(ledger.lost_seconds.get(item, 0) for item in ("start_up", "peak_probe", "export"))
    running = ledger.wall_seconds - once
    interval = every * fmean(ledger.warm_step_seconds)
    goodput = expected_goodput(costs, interval, running / len(ledger.time.outages))
    return {
        "projection/drill_goodput": goodput * steady_share(ledger) * running / ledger.wall_seconds
    }
