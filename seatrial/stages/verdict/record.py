"""`verdict.json`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError
from typing_extensions import Self

from seatrial.core.errors import BadInput
from seatrial.core.messages import tr
from seatrial.core.results import Basis
from seatrial.core.spec import Record, Translatable, WithMessages

VERDICT_FILE = "verdict.json"
VERDICT_FOLDER = "verdict"
"""In the folder of a run that was judged against a baseline."""
Answer = Literal["pass", "fail", "inconclusive"]
Outcome = Answer | Literal["not judged"]
Group = Literal["numerics", "speed", "collectives", "stability", "scores"]

EXIT_STATUS = {"pass": 0, "fail": 1, "inconclusive": 3}


class Row(Record):
    """A line of the verdict's table, as it is shown."""

    label: Translatable = ""
    baseline: Translatable = ""
    candidate: Translatable = ""
    limit: str = ""


class Check(Record):
    group: Group
    name: str
    outcome: Outcome
    detail: Translatable
    basis: Basis | None = None
    value: float | None = None
    low: float | None = None
    high: float | None = None
    limit: float | None = None
    cause: str | None = None
    layer: str | None = None
    row: Row = Row()
    beside: list[Row] = []
    """Figures that are shown under it."""

    @property
    def label(self) -> str:
        return self.row.label or self.name.replace("_", " ")

    def ending(self, outcome: Outcome, detail: str, **fields: Any) -> Self:
        return self.model_copy(update={"outcome": outcome, "detail": detail, **fields})

    def unless(self, doubt: str | None, may_fail: bool = False) -> Self:
        """Inconclusive, if there is a doubt. With `may_fail`, the doubt cannot excuse a failure."""
        if not doubt or (may_fail and self.outcome == "fail"):
            return self
        return self.ending("inconclusive", doubt, cause="evidence")


def unjudged(group: Group, name: str, why: str = "", **fields: Any) -> Check:
    return Check(group=group, name=name, outcome="not judged", detail=why, **fields)


class LayerError(Record):
    """A layer's errors, relative to the baseline."""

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
    date: str | None = None
    hosts: list[str] = []
    devices: int | None = None
    step_seconds: list[float] = []
    """Of the same run, the mean of each `steps_a_loss` steps. NaN where none of them was timed."""
    log: str | None = None
    """The name of its first file, if it is imported."""
    loss_steps: list[int] = []
    timed_steps: list[int] = []
    """Where a side is imported, these are the steps of `losses` and of `step_seconds`."""


class Verdict(WithMessages):
    format: Literal[1] = 1
    verdict: Answer
    date: str | None = None
    baseline: Side
    candidate: Side
    checks: list[Check]
    differences: list[Row] = []
    """In the sides' software, and in settings that bear on speed."""
    caveats: list[Translatable] = []
    """What these runs could not have shown."""
    scope: list[Translatable] = []
    """What limits the answer so much that the headline says it."""
    layers: list[LayerError] = []
    steps_a_loss: int = 1

    @classmethod
    def read(cls, folder: Path) -> "Verdict":
        try:
            return cls.model_validate_json((folder / VERDICT_FILE).read_bytes())
        except ValidationError:
            raise BadInput(
                "{} is damaged, or from a newer seatrial.", folder / VERDICT_FILE
            ) from None

    @classmethod
    def of_run(cls, run: Path) -> "Verdict | None":
        """A run's own verdict, if it was judged against a baseline."""
        folder = run / VERDICT_FOLDER
        return cls.read(folder) if (folder / VERDICT_FILE).exists() else None

    @property
    def exit_status(self) -> int:
        return EXIT_STATUS[self.verdict]

    @property
    def headline(self) -> str:
        return tr(" ").join(self.headlines)

    @property
    def headlines(self) -> list[str]:
        """The answer with its first reason, then all that it does not cover."""
        judged = {check.group: None for check in self.checks if check.outcome != "not judged"}
        groups = [*{check.group: None for check in self.checks if check.group not in judged}]
        unjudged = [c for c in self.checks if c.outcome == "not judged" and c.group in judged]
        lines = [self._answer(judged) + _listed(tr(" Not judged"), groups), *self.scope]
        ours, theirs = self.baseline.devices, self.candidate.devices
        if ours and theirs and ours != theirs:
            lines.append(
                tr(
                    "Unequal numbers of devices: the baseline has {} and the candidate {}, so "
                    "speed is for each device.",
                    ours,
                    theirs,
                )
            )
        for outcome, lead in (("fail", tr("Failed")), ("inconclusive", tr("Inconclusive"))):
            lines.append(_listed(lead, [c.name for c in self.checks if c.outcome == outcome]))
        lead = tr("Also not judged") if groups else tr("Not judged")
        return [*filter(None, [*lines, _listed(lead, [check.name for check in unjudged])])]

    def _answer(self, judged: Iterable[str]) -> str:
        if self.verdict == "pass":
            bases = {check.basis for check in self.checks if check.outcome == "pass"}
            label = tr(" (emulated)") * ("emulated" in bases)
            label += tr(" (imported)") * ("imported" in bases)
            return tr("PASS on {}{}.", tr(", ").join(map(tr, judged)), label)
        reasons = [check for check in self.checks if check.outcome == self.verdict]
        reasons.sort(key=lambda check: check.name != "completion")  # it explains the others
        unknown = (
            tr(" {}", one.detail) for one in self.checks if one.cause in ("unknown", "recipe")
        )
        why = (
            tr(reasons[0].detail) if reasons else tr("Nothing could be judged.") + next(unknown, "")
        )
        return tr("{}: {}", tr(self.verdict.upper()), why)


def _listed(lead: str, names: Iterable[str]) -> str:
    text = tr(", ").join(tr(name.replace("_", " ")) for name in names)
    return tr("{}: {}.", lead, text) if text else ""


def worst(outcomes: Iterable[Outcome]) -> Answer:
    found = set(outcomes)
    order: tuple[Answer, ...] = ("fail", "inconclusive", "pass")
    return next((answer for answer in order if answer in found), "inconclusive")


def worst_check(checks: Iterable[Check]) -> Check:
    order = ("pass", "not judged", "inconclusive", "fail")
    return max(checks, key=lambda check: (order.index(check.outcome), abs(check.value or 0.0)))


def at_least(low: float, high: float, limit: float) -> Answer:
    """An interval passes only if all of it does. NaN shows nothing."""
    return "pass" if low >= limit else "fail" if high < limit else "inconclusive"
