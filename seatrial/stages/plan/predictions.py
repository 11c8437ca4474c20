"""`plan.runs`: predicts each row of a table, and says whether it fits."""

from pathlib import Path
from statistics import fmean, median
from typing import Literal

from seatrial.core.messages import ngettext, tr
from seatrial.core.results import Findings
from seatrial.core.spec import Record, Translatable, WithMessages
from seatrial.core.updates import Notice, Sink
from seatrial.core.writing import write_atomically, write_csv
from seatrial.files.audit import Audit
from seatrial.stages.plan.columns import MEASURED
from seatrial.stages.plan.intervals import Range, interval_of
from seatrial.stages.plan.runs import TabledRun, read_runs
from seatrial.stages.plan.stage import split_of

PREDICTED = "plan/predicted_runs"
_MOST_ROWS_NAMED = 10


class PredictedRun(Record):
    row: int
    model: str
    cluster: str
    split: str
    fits: Literal["yes", "maybe", "no"]
    memory_gib: float
    memory_range: Range
    speed: float | None
    """Tokens a second on each device. A run that does not fit has none."""
    speed_range: Range | None
    step_seconds: float | None
    mfu: float | None
    measured: float | None
    outside: list[Translatable]

    @property
    def error(self) -> float | None:
        return self.speed / self.measured - 1 if self.speed and self.measured else None

    @property
    def fit_in_words(self) -> str:
        return {"yes": "", "maybe": tr("may not fit"), "no": tr("does not fit")}[self.fits]


class Predictions(WithMessages):
    format: Literal[1] = 1
    runs: list[PredictedRun]


def predict_table(
    path: Path, usable_memory: float, out: Path, sink: Sink, strict: bool = False
) -> Findings:
    audit = Audit(strict)
    runs = [_predicted(run, usable_memory) for run in read_runs(path, audit)]
    audited = audit.report("plan/table", out, sink)
    if too_large := [run for run in runs if run.fits == "no"]:
        text = ngettext(
            "Row {} does not fit its device, and is given no speed.",
            "Rows {} do not fit their devices, and are given no speed.",
            len(too_large),
            _rows_named(too_large),
        )
        sink(Notice(text))
    if at_odds := [run for run in runs if run.fits == "maybe" and run.measured]:
        text = tr(
            "Rows that were measured, but would not fit as they are described: {}. Check their "
            "zero, recompute and sequence_parallel.",
            _rows_named(at_odds),
        )
        sink(Notice(text))
    errors = [abs(run.error) for run in runs if run.error is not None]
    modelled: dict[str, float] = {"plan/runs": len(runs), "plan/measured_runs": len(errors)}
    modelled["plan/runs_too_large"] = len(too_large)
    if errors:
        summaries = {"mean": fmean(errors), "median": median(errors), "max": max(errors)}
        modelled |= {f"plan/{name}_error": value for name, value in summaries.items()}
        modelled["plan/covered"] = fmean(
            run.speed_range[0] <= run.measured <= run.speed_range[1]
            for run in runs
            if run.speed_range and run.measured
        )
    write_atomically(out / "predictions.json", Predictions(runs=runs).model_dump_json(indent=1))
    cells = [*map(_cells, runs)]
    table = write_csv(out / "predictions.csv", [*cells[0]], [[*one.values()] for one in cells])
    files = {"plan/predictions": table, PREDICTED: out / "predictions.json"}
    return Findings(modelled=modelled, files=files) | audited


def _rows_named(runs: list[PredictedRun]) -> str:
    named = ", ".join(str(run.row) for run in runs[:_MOST_ROWS_NAMED])
    return named + ", …" * (len(runs) > _MOST_ROWS_NAMED)


def _predicted(run: TabledRun, usable_memory: float) -> PredictedRun:
    found, speed = run.estimate(), run.predicted()
    interval, device_gib = interval_of(found), found.machine.memory_bytes / 2**30
    memory_range = interval.ranges(found)["memory_gib"]
    # A run that was measured did fit, but its row may describe another layout.
    is_possible = memory_range[0] <= device_gib
    is_sure = (run.measured and is_possible) or found.memory_gib <= usable_memory * device_gib
    may_fit = (run.measured or is_possible) and not run.ran_out_of_memory
    return PredictedRun(
        row=run.row,
        model=run.model,
        cluster=f"{run.load.layout.ranks:,} × {run.profile.name}",
        split=split_of(run.load),
        fits="no" if not may_fit else "yes" if is_sure else "maybe",
        memory_gib=found.memory_gib,
        memory_range=memory_range,
        speed=speed if may_fit else None,
        speed_range=(speed * interval.speed[0], speed * interval.speed[1]) if may_fit else None,
        step_seconds=found.seconds if may_fit else None,
        mfu=found.mfu if may_fit else None,
        measured=run.measured,
        outside=interval.outside,
    )


def _cells(run: PredictedRun) -> dict[str, object]:
    low, high = run.speed_range or (None, None)
    return {
        "row": run.row,
        f"predicted_{MEASURED}": run.speed,
        "predicted_step_seconds": run.step_seconds,
        "predicted_mfu": run.mfu,
        "predicted_memory_gib": run.memory_gib,
        MEASURED: run.measured,
        "error": run.error,
        f"predicted_{MEASURED}_low": low,
        f"predicted_{MEASURED}_high": high,
        "predicted_memory_gib_low": run.memory_range[0],
        "predicted_memory_gib_high": run.memory_range[1],
        "fits": run.fits,
        "outside": "; ".join(run.outside),
    }
