"""An imported log's stability, as its dated steps and its record of restarts give it."""

from contextlib import suppress
from statistics import fmean

import numpy as np

from seatrial.core.errors import BadInput
from seatrial.files.columns import read_columns
from seatrial.stages.acceptance.metrics import BAD_STEPS, STEADY
from seatrial.stages.verdict.runs import ImportedRun

STEADY_SECONDS = "stability/steady_seconds"


def logged_stability(run: ImportedRun) -> dict[str, float]:
    """Only what the import states too, since it knows what its log could show."""
    restarts = run.record.restarts
    found: dict[str, float] = {
        BAD_STEPS: run.bad_steps,
        "stability/loss_spikes": len(run.record.spikes),
        "stability/restarts": len(restarts),
        "stability/interruptions": sum(one.kind == "unplanned" for one in restarts),
    }
    if downs := [one.down_seconds for one in restarts if one.down_seconds is not None]:
        found["stability/recovery_seconds"] = fmean(downs)
        found["stability/longest_recovery_seconds"] = max(downs)
    if times := _steady_time(run):
        (kept, whole), stated = times, run.result.metrics
        # The import saw the steps that were repeated and skipped, so its figure may be the lower.
        found[STEADY] = min(1.0, kept / whole, stated.get(STEADY, 1.0))
        found[STEADY_SECONDS] = min(whole, stated.get(STEADY_SECONDS, whole))
        found["stability/availability"] = max(0.0, 1 - sum(downs) / whole)
    return {name: value for name, value in found.items() if name in run.result.metrics}


def _steady_time(run: ImportedRun) -> tuple[float, float] | None:
    """The seconds in kept steps, and in all, from the first timed step, without planned stops."""
    clock, steps = None, run.steps
    with suppress(BadInput, OSError, ValueError, KeyError):
        file = run.folder / run.result.files["train/steps"]
        clock = read_columns(file, ("timestamp",)).get("timestamp")
    if not (steps and steps.is_timed.any()) or clock is None or len(clock) != len(steps.number):
        return None
    usual = np.median(steps.seconds[steps.is_timed])
    passed = np.diff(clock)
    work = np.where(np.isfinite(steps.seconds), steps.seconds, usual)[1:] * np.diff(steps.number)
    is_steady = np.arange(1, len(clock)) >= steps.is_timed.argmax()
    for stop in (one for one in run.record.restarts if one.kind == "planned"):
        first = int(np.searchsorted(steps.number, stop.resumed_from, "right"))
        cold = int(steps.is_timed[first:].argmax()) if steps.is_timed[first:].any() else len(clock)
        is_steady[max(0, first - 1) : max(first, first + cold - 1)] = False
    whole = float(np.nansum(passed[is_steady]))
    return (float(work[is_steady & np.isfinite(passed)].sum()), whole) if whole > 0 else None
