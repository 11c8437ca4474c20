"""Each tabled run's prediction, and its error if it was measured."""

from pathlib import Path
from statistics import fmean, median

from seatrial.core.files import write_csv
from seatrial.core.results import Findings
from seatrial.stages.plan.runs import MEASURED, TabledRun


def predict_runs(runs: list[TabledRun], out: Path) -> Findings:
    rows, errors = [], []
    for number, run in enumerate(runs, 1):
        found, predicted = run.estimate(), run.predicted()
        error = predicted / run.measured - 1 if run.measured else None
        rows.append(
            [number, predicted, found.seconds, found.mfu, found.memory_gib, run.measured, error]
        )
        errors += [] if error is None else [abs(error)]
    header = ["row", f"predicted_{MEASURED}", "predicted_step_seconds", "predicted_mfu"]
    header += ["predicted_memory_gib", MEASURED, "error"]
    modelled: dict[str, float] = {"plan/runs": len(runs), "plan/measured_runs": len(errors)}
    if errors:
        summaries = {"mean": fmean(errors), "median": median(errors), "max": max(errors)}
        modelled |= {f"plan/{name}_error": value for name, value in summaries.items()}
    file = write_csv(out / "predictions.csv", header, rows)
    return Findings(modelled=modelled, files={"plan/predictions": file})
