"""What a verdict reads of a run's folder, which may be a partial copy from another cluster.

A file that is missing or cannot be read gives None. `evidence.py` says what follows from that.
"""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import yaml
from numpy.typing import NDArray

from seatrial.backends.registry import load_backend
from seatrial.core.errors import BadInput
from seatrial.core.events import read_events
from seatrial.core.results import CONFIG_FILE, RECIPE_FILE, RESULT_FILE, Basis, Result
from seatrial.core.spec import flattened
from seatrial.core.text import read_text
from seatrial.files.columns import read_columns
from seatrial.files.tables import read_table
from seatrial.health.goodput import WARM_UP_STEPS
from seatrial.health.guard import SpikeCounter
from seatrial.stages.importing.metrics import bad_steps_in, speed_metrics
from seatrial.stages.importing.record import RECORD, Imported
from seatrial.stages.importing.workload import KEYS
from seatrial.stages.train.history import RunHistory
from seatrial.stages.train.metrics import sustained_metrics
from seatrial.stages.train.spec import ModelSpec, TrainSpec
from seatrial.training.records import Fingerprint

_Read = TypeVar("_Read")
Floats = NDArray[np.float64]

NEEDED_FILES = (
    *("train/steps", "train/validation", "train/fingerprint", "train/recipe"),
    *("eval/predictions", RECORD),
)
"""With the result and the config, these are all that a verdict needs."""

# A new key's default is what the versions before it did.
_DEFAULTS = dict(
    flattened(
        {"model": ModelSpec().model_dump(mode="json"), "train": TrainSpec().model_dump(mode="json")}
    )
)
_PROFILED_STEPS = 3
_JUDGED_COLUMNS = (
    "step",
    "loss",
    "lr",
    "seconds",
    "covers",
    "tokens",
    "batch",
    "skipped",
    "nans",
    "timed",
)
_UNREADABLE = (
    *(BadInput, OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError),
    yaml.YAMLError,
)


@dataclass(frozen=True)
class Steps:
    """The columns of `train/steps`, in order of step."""

    number: NDArray[np.int64]
    loss: Floats
    seconds: Floats
    data_seconds: Floats
    is_timed: NDArray[np.bool_]


@dataclass(frozen=True)
class Answers:
    questions: int
    are_right: dict[str, dict[tuple[str, str], bool]]
    """By way of answering, then by subject and id."""


@dataclass(frozen=True)
class Run:
    folder: Path
    result: Result

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The run's final settings, derived ones too."""
        config = self._read(CONFIG_FILE, lambda f: dict(flattened(yaml.safe_load(read_text(f)))))
        if config is None:
            raise BadInput(
                "{} is missing or damaged. Copy the whole of the run's folder.",
                self.folder / CONFIG_FILE,
            )
        chosen = {key: choice.value for key, choice in self.result.choices.items()}
        shape = {f"model.{key}": value for key, value in (self.shape or {}).items()}
        settings = _DEFAULTS | config | chosen | shape
        return settings | {"train.shuffle": settings["train.shuffle"] or "table"}

    @cached_property
    def shape(self) -> dict[str, Any] | None:
        return self._read(RECIPE_FILE, lambda file: dict(json.loads(read_text(file))["shape"]))

    @cached_property
    def metrics(self) -> dict[str, float]:
        """The result's, with sustained throughput as the step times give it."""
        if self.is_emulated or not (self.steps and self.steps.is_timed.any()):
            return self.result.metrics
        seconds = self.steps.seconds[self.steps.is_timed]
        return self.result.metrics | sustained_metrics(self.tokens_per_step, seconds, self.devices)

    @property
    def basis(self) -> dict[str, Basis]:
        """The basis of each of `metrics`."""
        of_steps = self.result.basis.get("train/tokens_per_s", "measured")
        return (
            dict.fromkeys(self.metrics.keys() - self.result.metrics, of_steps) | self.result.basis
        )

    @property
    def tokens_per_step(self) -> int:
        return self.settings["train.global_batch"] * self.settings["train.seq_len"]

    @property
    def last_step(self) -> int | None:
        """The one that it was to reach. With `train.hours`, the clock decided."""
        if self.settings.get("train.hours"):
            return round(self.result.metrics.get("train/steps_done", 0))
        return self.settings["train.steps"]

    @cached_property
    def devices(self) -> int | None:
        """How many devices it trained on. Ranks that share a CPU are one."""
        facts, metrics = self.result.environment, self.result.metrics
        with suppress(BadInput, KeyError, ValueError):
            ranks, nodes = max(1, int(facts["ranks"])), max(1, int(facts["nodes"]))
            if metrics.get("doctor/ranks") == ranks > 1:
                return max(1, round(metrics["doctor/devices"]))
            if ranks == nodes or not load_backend(facts["backend"]).capabilities.ranks_share_device:
                return ranks
            return ranks if self.is_emulated else nodes
        # Its backend is not installed here. The first release did not record the number.
        recorded = facts.get("devices", "")
        return int(recorded) or None if recorded.isdecimal() else None

    @cached_property
    def steps(self) -> Steps | None:
        def parse(file: Path) -> Steps | None:
            rows = [row.cells for row in read_table(file, ["step", "loss", "seconds"])]
            rows.sort(key=lambda row: float(row["step"]))
            number, loss, seconds, waited, timed = (
                np.array([float(row[name]) for row in rows]) if name in rows[0] else None
                for name in ("step", "loss", "seconds", "data_seconds", "timed")
            )
            if number is None or loss is None or seconds is None:
                return None
            waited = np.zeros(len(rows)) if waited is None else waited
            if not np.all(np.isfinite(number + seconds) & (seconds > 0) & (seconds >= waited)):
                return None
            is_timed = self._after_warm_up(number) if timed is None else timed > 0
            return Steps(number.astype(np.int64), loss, seconds, waited, is_timed)

        return self._read(self.result.files.get("train/steps"), parse)

    @cached_property
    def spikes(self) -> SpikeCounter:
        """The loss spikes, counted again from the steps."""
        counter = SpikeCounter()
        for loss in self.steps.loss.tolist() if self.steps else ():
            counter.add(loss)
        return counter

    @property
    def bad_steps(self) -> int:
        """Those of the table with a NaN or a zero loss."""
        losses = self.steps.loss if self.steps else np.ones(0)
        return int(np.sum(~((losses > 0) & np.isfinite(losses))))

    @cached_property
    def validations(self) -> dict[int, float] | None:
        def parse(file: Path) -> dict[int, float]:
            rows = (row.cells for row in read_table(file, ["step", "loss"]))
            return {round(float(row["step"])): float(row["loss"]) for row in rows}

        return self._read(self.result.files.get("train/validation"), parse)

    @cached_property
    def fingerprint(self) -> Fingerprint | None:
        file = self.result.files.get("train/fingerprint")
        return self._read(file, lambda f: Fingerprint.model_validate_json(read_text(f)))

    @cached_property
    def answers(self) -> Answers | None:
        def parse(file: Path) -> Answers:
            rows = [json.loads(line) for line in read_text(file).split("\n") if line.strip()]
            marks: dict[str, dict[tuple[str, str], bool]] = {
                "prediction": {},
                "cloze_prediction": {},
            }
            for row, way in product(rows, marks):
                if row.get(way) and row.get("answer"):
                    marks[way][row["subject"], row["id"]] = row[way] == row["answer"]
                elif way == "prediction" and row.get("is_right") is not None:  # a template's task
                    marks[way][row["subject"], row["id"]] = bool(row["is_right"])
            return Answers(len(rows), marks)

        return self._read(self.result.files.get("eval/predictions"), parse)

    @property
    def has_trained(self) -> bool:
        return "train.steps" in self.result.choices or "train/steps" in self.result.files

    @property
    def has_sat_exam(self) -> bool:
        result = self.result
        return "exam" in result.environment or any(
            name.startswith("eval/") for name in [*result.metrics, *result.files]
        )

    @property
    def is_emulated(self) -> bool:
        return "emulates" in self.result.environment

    def _after_warm_up(self, number: Floats) -> NDArray[np.bool_]:
        """The timed steps of a first-release table, which does not mark them."""
        metrics = self.result.metrics
        if metrics.get("stability/restarts") or metrics.get("stability/rollbacks"):
            history = RunHistory(read_events(self.folder / "train"))
            if len(history.steps) == len(number):
                return np.isin(number, [step.step for step in history.warm_steps])
        since_start = number - metrics.get("stability/resumed_from_step", 0)
        is_cold = (number <= WARM_UP_STEPS) | ((since_start > 0) & (since_start <= WARM_UP_STEPS))
        if self.settings["train.profile"]:
            is_cold |= number > number[-1] - _PROFILED_STEPS
        return ~is_cold

    def _read(self, name: str | None, parse: Callable[[Path], _Read]) -> _Read | None:
        with suppress(*_UNREADABLE):
            if name and (file := self.folder / name).is_file():
                return parse(file)
        return None


class ImportedRun(Run):
    """Another tool's run. It has only the settings that its log or a key gave, and no defaults."""

    @cached_property
    def record(self) -> Imported:
        file = self.result.files.get(RECORD)
        if record := self._read(file, lambda file: Imported.model_validate_json(read_text(file))):
            return record
        raise BadInput(
            "{} is missing or damaged. Copy the whole of the run's folder.",
            self.folder / f"{RECORD}.json",
        )

    @cached_property
    def settings(self) -> dict[str, Any]:
        workload = self.record.workload
        settings = {key: getattr(workload, name) for name, key in KEYS.items()}
        settings |= {f"model.{name}": size for name, size in workload.sizes.items()}
        settings["seed"] = workload.recipe.get("seed")
        return {key: value for key, value in settings.items() if value is not None}

    @cached_property
    def columns(self) -> dict[str, Floats]:
        """Those of `train/steps` that are judged."""
        file = self.result.files.get("train/steps")
        return self._read(file, lambda file: read_columns(file, _JUDGED_COLUMNS)) or {}

    @cached_property
    def steps(self) -> Steps | None:
        """NaN is a loss or a time that was not logged."""
        number = self.columns.get("step")
        if number is None or not (np.isfinite(number).all() and (np.diff(number) > 0).all()):
            return None
        blank, zeros = (np.broadcast_to(value, len(number)) for value in (math.nan, 0.0))
        loss, seconds = (self.columns.get(name, blank) for name in ("loss", "seconds"))
        is_timed = self.columns.get("timed", zeros) > 0
        if not (np.isfinite(seconds) & (seconds >= 0))[is_timed].all():
            return None
        return Steps(number.astype(np.int64), loss, seconds, zeros, is_timed)

    @cached_property
    def metrics(self) -> dict[str, float]:
        speed = speed_metrics(self.columns, self.record.workload) if self.steps else {}
        return self.result.metrics | {name: x for name, x in speed.items() if math.isfinite(x)}

    @property
    def basis(self) -> dict[str, Basis]:
        return dict.fromkeys(self.metrics, "imported")

    @cached_property
    def devices(self) -> int | None:
        return self.record.workload.devices

    @property
    def bad_steps(self) -> int:
        return bad_steps_in(self.columns)


def run_at(folder: Path, result: Result) -> Run:
    return (ImportedRun if result.is_imported else Run)(folder, result)


def runs_in(folder: Path) -> list[Run]:
    """A run, or the repeats in the folders just below."""
    below = sorted(file.parent for file in folder.glob(f"*/{RESULT_FILE}"))
    folders = below if below and not (folder / RESULT_FILE).exists() else [folder]
    return [run_at(one, _finite(Result.read(one))) for one in folders]


def _finite(result: Result) -> Result:
    """No run writes a NaN or an infinity, so such a figure counts as missing."""
    metrics = {name: value for name, value in result.metrics.items() if math.isfinite(value)}
    return result.model_copy(update={"metrics": metrics})


def basis_of(*runs: Run) -> Basis:
    """The basis of the runs' losses and scores."""
    if any(run.is_emulated for run in runs):
        return "emulated"
    return "imported" if any(run.result.is_imported for run in runs) else "measured"
