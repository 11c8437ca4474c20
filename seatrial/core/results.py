"""What a stage returns, and `result.json`, which joins the stages of a run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from seatrial.core.errors import BadInput, refuse_newer_format
from seatrial.core.secrets import redacted
from seatrial.core.spec import Record, Translatable, WithMessages
from seatrial.core.text import NotText, read_text
from seatrial.core.writing import write_atomically

Basis = Literal["measured", "emulated", "modelled", "imported", "published"]
Language = Literal["en", "zh"]
Status = Literal["ok", "failed", "diverged", "interrupted"]
Origin = Literal["user", "preset", "recipe", "sweep", "pilot", "plan", "budget", "default"]

RESULT_FILE = "result.json"
REPORT_FILE = "report.html"
CONFIG_FILE = "config.yaml"
RECIPE_FILE = "train/recipe.json"


def now() -> str:
    """The time as results and verdicts record it: ISO 8601, with the machine's offset."""
    return datetime.now().astimezone().isoformat(timespec="seconds")


@dataclass(frozen=True)
class Findings:
    """A stage's share of the result."""

    measured: Mapping[str, float] = field(default_factory=dict)
    modelled: Mapping[str, float] = field(default_factory=dict)
    files: Mapping[str, Path] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)
    emulated: Mapping[str, float] = field(default_factory=dict)
    published: Mapping[str, float] = field(default_factory=dict)

    def __or__(self, other: "Findings") -> "Findings":
        return Findings(**{name: {**own, **vars(other)[name]} for name, own in vars(self).items()})

    def within(self, old: str, new: str) -> "Findings":
        """The figures and files whose names begin with `old`, under `new` instead."""

        def moved(named: Mapping[str, Any]) -> dict[str, Any]:
            own = {name: value for name, value in named.items() if name.startswith(old)}
            return {new + name.removeprefix(old): value for name, value in own.items()}

        return Findings(**{part: moved(named) for part, named in vars(self).items()})

    @property
    def metrics(self) -> dict[str, float]:
        return {**self.measured, **self.emulated, **self.modelled, **self.published}

    @property
    def basis(self) -> dict[str, Basis]:
        kinds: dict[Basis, Mapping[str, float]]
        kinds = {"measured": self.measured, "emulated": self.emulated, "modelled": self.modelled}
        kinds["published"] = self.published
        return {name: basis for basis, metrics in kinds.items() for name in metrics}


class Choice(Record):
    """A value of the full run that the trial could have derived, and where it came from."""

    value: int | float | str
    origin: Origin


class Result(WithMessages):
    format: Literal[1] = 1
    status: Status
    error: Translatable | None = None
    stopped_in: str | None = None
    """The stage that was running when it failed, diverged, or was interrupted or killed."""
    command: str = ""
    environment: dict[str, str] = {}
    choices: dict[str, Choice] = {}
    metrics: dict[str, int | float] = {}
    basis: dict[str, Basis] = {}
    files: dict[str, str] = {}
    notices: list[Translatable] = []

    @classmethod
    def read(cls, folder: Path) -> "Result":
        path = folder / RESULT_FILE
        try:
            return cls.model_validate_json(read_text(path))
        except OSError as error:
            raise BadInput(
                "{} is not a run's folder: {} cannot be read ({}). Give the folder that a run "
                "printed as `out`.",
                folder,
                RESULT_FILE,
                error.strerror,
            ) from None
        except (ValidationError, NotText) as error:
            refuse_newer_format(error, path)
            raise BadInput("{} is damaged, or is not a result of seatrial.", path) from None

    def write(self, folder: Path) -> None:
        write_atomically(
            folder / RESULT_FILE, self.without_secrets().model_dump_json(indent=2) + "\n"
        )

    def without_secrets(self) -> "Result":
        texts = {key: vars(self)[key] for key in ("error", "command", "environment", "notices")}
        return self.model_copy(update=redacted(texts))

    @property
    def is_imported(self) -> bool:
        """Whether it was read from another tool's output."""
        return "imported_from" in self.environment

    @property
    def is_demo_exam(self) -> bool:
        return self.environment.get("exam") == "demo"
