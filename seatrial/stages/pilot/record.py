"""What the pilots found, as `pilot/pilots.json` holds it."""

from typing import Literal

from seatrial.core.spec import Record

Outcome = Literal["better", "worse", "no detectable difference"]


class Effect(Record):
    """An arm against its reference. Changes are shares of the held-out bits per byte."""

    name: str
    about: str
    outcome: Outcome
    by_width: dict[int, float | None]
    """None where it diverged."""
    change: float | None = None
    low: float | None = None
    high: float | None = None
    """The 95% interval, from the noise between seeds."""
    remark: str = ""
    saved: tuple[float, float, float] | None = None
    """The share of this arm's training in which the baseline does as well, and its interval."""
    is_adopted: bool = False


class MixPath(Record):
    natural: dict[str, float]
    steps: dict[float, dict[str, float]]
    """The shares at each part of the run, over the sizes."""
    frozen: dict[str, float]
    epochs: dict[str, float]
    """How often the full run would read each domain."""


class Check(Record):
    """The final recipe at a size of the ladder."""

    width: int
    tokens: int
    loss: float | None
    low: float
    high: float
    """Predicted: from the law's loss, to that with all of the short pilots' effects."""

    @property
    def miss(self) -> float | None:
        return self.loss and self.loss / min(max(self.loss, self.low), self.high) - 1


class PilotRecord(Record):
    format: Literal[1] = 1
    widths: list[int]
    tokens: int
    seeds: int
    noise: float | None
    """The standard deviation between seeds, as a share of the loss."""
    effects: list[Effect]
    mix: MixPath | None = None
    checks: list[Check] = []
