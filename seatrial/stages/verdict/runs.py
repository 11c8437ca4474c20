"""What a verdict reads of a run's folder, which may be a partial copy from another cluster."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import yaml
from numpy.typing import NDArray

from seatrial.core.errors import BadInput
from seatrial.core.fingerprint import Fingerprint
from seatrial.core.results import CONFIG_FILE, RECIPE_FILE, RESULT_FILE, Basis, Result
from seatrial.core.spec import flattened
from seatrial.core.tables import read_table
from seatrial.core.text import read_text

_Read = TypeVar("_Read")

NEEDED_FILES = ("train/steps", "train/fingerprint", "train/recipe", "eval/predictions")
"""With the result and the config, these are all that a verdict reads."""

BEFORE_THEY_WERE_KEYS: dict[str, Any] = {
    "eval.graph": None,
    "model.activation": "swiglu",
    "model.tied": False,
    "posttrain.enabled": False,
    "train.mix": None,
    "train.noise.embeddings": 0.0,
    "train.noise.hidden": 0.0,
}
"""What a run did whose config lacks the key."""


@dataclass(frozen=True)
class Run:
    folder: Path
    result: Result

    @cached_property
    def settings(self) -> dict[str, Any]:
        """As they were in the end, derived ones too."""
        config = self._read(CONFIG_FILE, lambda f: dict(flattened(yaml.safe_load(read_text(f)))))
        if config is None:
            raise BadInput(
                f"{self.folder} has no {CONFIG_FILE}. Copy the whole of the run's folder."
            )
        chosen = {key: choice.value for key, choice in self.result.choices.items()}
        shape = self._read(RECIPE_FILE, lambda f: dict(json.loads(read_text(f))["shape"])) or {}
        return (
            BEFORE_THEY_WERE_KEYS
            | config
            | chosen
            | {f"model.{key}": value for key, value in shape.items()}
        )

    @cached_property
    def steps(self) -> dict[str, NDArray[np.float64]] | None:
        def parse(file: Path) -> dict[str, NDArray[np.float64]] | None:
            rows = read_table(file, names := ["loss", "seconds"])
            columns = {name: np.array([float(row.cells[name]) for row in rows]) for name in names}
            return columns if rows else None

        return self._read(self.result.files.get("train/steps"), parse)

    @cached_property
    def fingerprint(self) -> Fingerprint | None:
        file = self.result.files.get("train/fingerprint")
        return self._read(file, lambda f: Fingerprint.model_validate_json(read_text(f)))

    @cached_property
    def right_answers(self) -> dict[str, dict[tuple[str, str], bool]] | None:
        """For each way of answering, whether each question was got right."""

        def parse(file: Path) -> dict[str, dict[tuple[str, str], bool]]:
            rows = [json.loads(line) for line in read_text(file).split("\n") if line.strip()]
            marks: dict[str, dict[tuple[str, str], bool]] = {
                "prediction": {},
                "cloze_prediction": {},
            }
            for row, way in product(rows, marks):
                if row.get(way) and row.get("answer"):
                    marks[way][row["subject"], row["id"]] = row[way] == row["answer"]
                elif way == "prediction" and row.get("is_right") is not None:  # a template's task
                    marks[way][row["subject"], row["id"]] = row["is_right"]
            return marks

        return self._read(self.result.files.get("eval/predictions"), parse)

    @property
    def has_trained(self) -> bool:
        return "train.steps" in self.result.choices or "train/steps" in self.result.files

    def _read(self, name: str | None, parse: Callable[[Path], _Read]) -> _Read | None:
        if not name or not (file := self.folder / name).is_file():
            return None
        try:
            return parse(file)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError, yaml.YAMLError):
            raise BadInput(f"{file} is damaged, or from a newer seatrial. Copy it again.") from None


def runs_in(folder: Path) -> list[Run]:
    """A run, or the repeats in the folders just below."""
    below = sorted(file.parent for file in folder.glob(f"*/{RESULT_FILE}"))
    folders = below if below and not (folder / RESULT_FILE).exists() else [folder]
    return [Run(one, Result.read(one)) for one in folders]


def basis_of(*runs: Run) -> Basis:
    """Of their losses and scores."""
    return "emulated" if any("emulates" in run.result.environment for run in runs) else "measured"
