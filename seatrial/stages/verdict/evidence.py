"""Why a run's files cannot support a check.

A gap is something missing or cut short, from which nothing follows. A conflict is two records of
one figure that disagree. Each is worded to follow "The baseline's" or "The candidate's".
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from seatrial.core.messages import ngettext, tr
from seatrial.core.results import RECIPE_FILE
from seatrial.evaluation.caveats import lost_from_exam
from seatrial.stages.train.metrics import PER_DEVICE, SUSTAINED
from seatrial.stages.verdict.record import Check
from seatrial.stages.verdict.runs import ImportedRun, Run
from seatrial.training.records import SUMS

Flaw = Callable[[Run], str | None]

# The first release's tables do not say which steps were skipped, which moves a median a little.
_AGREEMENT = 0.01
_BUSY = re.compile(r"is in use by .*may be too low")
WAS_BUSY = tr("machine was busy with other work. Run it again when the machine is idle.")
_COSTS_OF_FAILURE = ("lost_seconds/detection", "lost_seconds/restart", "recovery_seconds")
_SCORES = {
    "prediction": ("eval/accuracy_micro", "eval/exact_match"),
    "cloze_prediction": ("eval/cloze_accuracy_micro",),
}


@dataclass(frozen=True)
class Sides:
    baselines: Sequence[Run]
    candidates: Sequence[Run]

    def __iter__(self) -> Iterator[Sequence[Run]]:
        return iter((self.baselines, self.candidates))

    @property
    def runs(self) -> list[Run]:
        return [*self.baselines, *self.candidates]

    def first(self, *flaws: Flaw) -> str | None:
        return flaw_of("candidate", self.candidates, *flaws) or flaw_of(
            "baseline", self.baselines, *flaws
        )

    def despite(self, check: Check, conflict: Flaw) -> Check:
        """Inconclusive on a conflict, unless the candidate fails by one of its own records."""
        check = check.unless(flaw_of("baseline", self.baselines, conflict))
        return check.unless(flaw_of("candidate", self.candidates, conflict), may_fail=True)


def flaw_of(side: str, runs: Sequence[Run], *flaws: Flaw) -> str | None:
    found = (flaw(run) for flaw in flaws for run in runs)
    return next((tr("The {}'s {}", tr(side), words) for words in found if words), None)


def lacking(*metrics: str) -> Flaw:
    def gap(run: Run) -> str | None:
        absent = (name for name in metrics if not 0 <= run.metrics.get(name, -1) < math.inf)
        return next((tr("result has no {}.", name) for name in absent), None)

    return gap


def busy(run: Run) -> str | None:
    counts = (run.metrics.get(f"{part}/busy_devices") for part in ("doctor", "stability"))
    if any(counts) or any(map(_BUSY.search, run.result.notices)):
        return WAS_BUSY
    return None


def steps_gap(run: Run) -> str | None:
    if run.result.status != "ok" or run.result.error:
        return tr("run did not finish.")
    if not run.steps:
        return unreadable("train/steps.csv")
    if isinstance(run, ImportedRun):
        rows, written = len(run.steps.number), run.record.entries
        return None if rows == written else _cut_short("train/steps.csv", rows, written)
    asked = run.last_step or len(run.steps.number)
    for count in (asked, round(run.metrics.get("train/steps_done", asked))):
        if len(run.steps.number) != count:
            return _cut_short("train/steps.csv", len(run.steps.number), count)
    if not np.array_equal(run.steps.number, np.arange(1, asked + 1)):
        return unreadable("train/steps.csv")
    return None


def timing_conflict(run: Run) -> str | None:
    stated, steps = run.result.metrics, run.steps
    if (
        run.result.environment.get("devices", str(run.devices)) != str(run.devices)
        and not run.is_emulated
    ):
        return _at_odds("result.json", "environment.devices")
    if not (steps and steps.is_timed.any()):
        return None
    if run.result.is_imported:
        return _disagreement(run, run.metrics, "train/steps.csv")
    median, total = float(np.median(steps.seconds[steps.is_timed])), float(steps.seconds.sum())
    from_steps = {
        "train/step_seconds": median,
        "train/tokens_per_s": run.tokens_per_step / median,
        "train/tokens": run.tokens_per_step * len(steps.number),
        **{name: run.metrics[name] for name in (SUSTAINED, PER_DEVICE) if name in run.metrics},
        # Skipped steps and waits for data are in the table, and are not kept time.
        "stability/kept_seconds": min(total, stated.get("stability/kept_seconds", total)),
        "stability/wall_seconds": max(total, stated.get("stability/wall_seconds", total)),
    }
    return _disagreement(run, from_steps, "train/steps.csv")


def goodput_conflict(run: Run) -> str | None:
    stated = run.result.metrics
    kept, wall = stated["stability/kept_seconds"], stated["stability/wall_seconds"]
    lost = sum(v for name, v in stated.items() if name.startswith("stability/lost_seconds/"))
    from_items = {
        "stability/wall_seconds": kept + lost,
        "stability/goodput": kept / wall if wall else math.nan,
    }
    if (steady := stated.get("stability/steady_goodput")) and (
        seconds := stated.get("stability/steady_seconds")
    ):
        from_items["stability/steady_goodput"] = min(steady, 1, kept / seconds)
    conflict = _disagreement(run, from_items, "stability/kept_seconds")
    return conflict or failures_conflict(run) or timing_conflict(run)


def failures_conflict(run: Run) -> str | None:
    """Only a failure takes time to detect and to recover from. A log may not say if it was one."""
    stated = {} if run.result.is_imported else run.result.metrics
    is_costly = any(stated.get(f"stability/{name}") for name in _COSTS_OF_FAILURE)
    if is_costly and not stated.get("stability/interruptions"):
        return _at_odds("result.json", "stability/interruptions")
    return None


def bad_steps_conflict(run: Run) -> str | None:
    """Only a bad step is rolled back or skipped, but for fp16's loss scale and a guarded spike."""
    if run.result.is_imported:
        return None
    stated, settings = run.result.metrics, run.settings
    skipped = stated.get("stability/skipped_steps") and settings["train.precision"] != "fp16"
    is_explained = stated.get("stability/bad_steps") or settings.get("faults.on_spike") != "report"
    if (skipped or stated.get("stability/rollbacks")) and not is_explained:
        return _at_odds("result.json", "stability/bad_steps")
    return None


def fingerprint_gap(run: Run) -> str | None:
    if not (found := run.fingerprint):
        return unreadable("train/fingerprint.json")
    if not run.shape:
        return unreadable(RECIPE_FILE)
    layers = run.settings["model.layers"] + 2 + bool(run.settings["model.image_size"])
    if len(found.layers) != layers:
        return _cut_short("train/fingerprint.json", len(found.layers), layers)
    sketches = [one for at in found.layers for one in (at.weights, at.output, at.gradient)]
    if any(len(sketch.projection) != SUMS for sketch in sketches):
        return unreadable("train/fingerprint.json")
    if found.precision != run.settings["train.precision"]:  # it would choose the tolerance
        return _at_odds("train/fingerprint.json", "train.precision")
    return None


def validation_conflict(run: Run) -> str | None:
    if not (run.folder / run.result.files.get("train/validation", "")).is_file():
        # The first release sent MLflow neither this table nor the timeline.
        is_its_download = (
            "date" not in run.result.environment
            and not (run.folder / "train/timeline.json").exists()
        )
        return None if is_its_download else unreadable("train/validation.csv")
    losses = run.validations or {}
    last = losses.get(run.last_step or 0, math.nan)
    return _disagreement(run, {"train/val_loss": last}, "train/validation.csv", 1e-4)


def answers_gap(run: Run) -> str | None:
    if not run.answers:
        return unreadable("eval/predictions.jsonl")
    asked = round(run.metrics.get("eval/questions", run.answers.questions))
    if run.answers.questions != asked:
        return _cut_short("eval/predictions.jsonl", run.answers.questions, asked)
    if name := lost_from_exam(run.metrics):
        return tr(
            "exam was not read whole: {}={:g}. Mend or remove what its notices name, and sit it "
            "again.",
            *(name, run.metrics[name]),
        )
    return None


def answers_conflict(run: Run) -> str | None:
    marks = run.answers.are_right if run.answers else {}
    shares = {
        name: fmean(marks[way].values()) if marks.get(way) else math.nan
        for way, names in _SCORES.items()
        for name in names
    }
    return _disagreement(run, shares, "eval/predictions.jsonl")


def _disagreement(
    run: Run, derived: dict[str, float], source: str, tolerance: float = _AGREEMENT
) -> str | None:
    for name, value in derived.items():
        if name in run.result.metrics and not math.isclose(
            run.result.metrics[name], value, rel_tol=tolerance
        ):
            return _at_odds(source, name)
    return None


def _at_odds(source: str, name: str) -> str:
    return tr("{} contradicts its {}. Copy the run's folder again, unchanged.", source, name)


def unreadable(file: str) -> str:
    return tr("{} is missing or damaged. Copy the run's folder again, unchanged.", file)


def _cut_short(file: str, has: int, should_have: int) -> str:
    return ngettext(
        "{} has {:,} entry, and should have {:,}. Copy the run's folder again, unchanged.",
        "{} has {:,} entries, and should have {:,}. Copy the run's folder again, unchanged.",
        has,
        file,
        has,
        should_have,
    )
