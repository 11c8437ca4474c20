"""Post-training's examples, as tokens, and what a model is asked about them."""

from pathlib import Path
from typing import Literal

from seatrial.core.spec import Record, Spec

PICKED_FILE = "picked.json"


class Text(Record):
    tokens: list[int]
    replies: list[tuple[int, int]] = []
    """Where each reply starts and stops. Only these tokens have a loss."""

    @property
    def scored(self) -> int:
        return sum(stop - start for start, stop in self.replies)

    def last_reply_alone(self) -> "Text":
        return Text(tokens=self.tokens, replies=self.replies[-1:])


class Lesson(Record):
    format: Literal[1] = 1
    texts: list[Text]
    """One to imitate, or a chosen and a rejected one."""
    reference: list[float] = []
    """For DPO: each reply's log-probability under the model that it starts from."""


class Tuning(Spec):
    objective: Literal["sft", "reward", "dpo"]
    beta: float = 0.1
    nll_weight: float = 0.0


class Picked(Record):
    """Which step's weights an exported model has."""

    format: Literal[1] = 1
    step: int
    val_loss: float


class Answer(Record):
    """About one text."""

    score: float = 0.0
    """Its replies' log-probability, or from a reward model, its reward."""
    embedding: list[float] = []
    """Of what comes before its last reply."""
    samples: list[list[int]] = []
    """Continuations. One that was finished has its end mark."""


def read_lessons(folder: Path, split: str) -> list[Lesson]:
    return [*map(Lesson.model_validate_json, (folder / f"{split}.jsonl").read_bytes().splitlines())]
