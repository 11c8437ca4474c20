"""`verdict.json`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from seatrial.core.errors import BadInput
from seatrial.core.results import Basis
from seatrial.core.spec import Record

VERDICT_FILE = "verdict.json"
VERDICT_FOLDER = "verdict"
"""In the folder of a run that was judged against a baseline."""
Answer = Literal["pass", "fail", "inconclusive"]
Outcome = Answer | Literal["not judged"]
Group = Literal["numerics", "speed", "stability", "scores"]

_EXIT_STATUS = {"pass": 0, "fail": 1, "inconclusive": 3}


class Check(Record):
    group: Group
    name: str
    outcome: Outcome
    detail: str
    basis: Basis | None = None
    value: float | None = None
    low: float | None = None
    high: float | None = None
    limit: float | None = None
    cause: str | None = None
    layer: str | None = None


class LayerError(Record):
    """Relative to the baseline."""

    name: str
    weights: float
    output: float
    gradient: float
    gradient_scale: float


class Side(Record):
    runs: list[str]
    environment: dict[str, str]
    losses: list[float]
    """Of its first run, thinned."""


class Verdict(Record):
    format: Literal[1] = 1
    verdict: Answer
    baseline: Side
    candidate: Side
    checks: list[Check]
    layers: list[LayerError] = []
    steps_a_loss: int = 1

    @classmethod
    def read(cls, folder: Path) -> "Verdict":
        try:
            return cls.model_validate_json((folder / VERDICT_FILE).read_bytes())
        except ValidationError:
            raise BadInput(
                f"{folder / VERDICT_FILE} is damaged, or from a newer seatrial."
            ) from None

    @classmethod
    def of_run(cls, run: Path) -> "Verdict | None":
        """If the run was judged against a baseline."""
        folder = run / VERDICT_FOLDER
        return cls.read(folder) if (folder / VERDICT_FILE).exists() else None

    @property
    def exit_status(self) -> int:
        return _EXIT_STATUS[self.verdict]

    @property
    def headline(self) -> str:
        """The answer, with its first reason."""
        reasons = [check.detail for check in self.checks if check.outcome == self.verdict]
        if self.verdict != "pass":
            return (
                f"{self.verdict.upper()}: {reasons[0] if reasons else 'Nothing could be judged.'}"
            )
        judged = {check.group: None for check in self.checks if check.outcome == "pass"}
        others = {check.group: None for check in self.checks if check.group not in judged}
        emulated = any(c.basis == "emulated" and c.outcome == "pass" for c in self.checks)
        return (
            f"PASS on {', '.join(judged)}{' (emulated)' * emulated}."
            + f" Not judged: {', '.join(others)}." * bool(others)
        )


def worst(outcomes: Iterable[Outcome]) -> Answer:
    found = set(outcomes)
    order: tuple[Answer, ...] = ("fail", "inconclusive", "pass")
    return next((answer for answer in order if answer in found), "inconclusive")
