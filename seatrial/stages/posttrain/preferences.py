"""Reads pairs, ranked lists and quality labels, and makes pairs of them all."""

import json
import math
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from seatrial.core.errors import BadInput
from seatrial.core.numbers import parse_number
from seatrial.core.tables import Row, column_name
from seatrial.stages.posttrain.conversations import (
    Conversation,
    answered,
    field,
    read_rows,
    taken_evenly,
)

# A long list has quadratically many pairs, which would drown the other prompts.
_PAIRS_A_PROMPT = 10
_SCORES = {"score", "rating", "label"}
_QUALITIES = {
    **dict.fromkeys(("true", "yes", "good", "high", "好", "高", "优"), 1.0),
    **dict.fromkeys(("medium", "fair", "ok", "中", "一般"), 0.5),
    **dict.fromkeys(("false", "no", "bad", "low", "差", "低"), 0.0),
}


@dataclass(frozen=True)
class Rated:
    conversation: Conversation
    quality: float
    is_label: bool = False
    """Its quality can be held against another row's."""


@dataclass(frozen=True)
class Pair:
    chosen: Conversation
    rejected: Conversation

    @property
    def shares_prompt(self) -> bool:
        return self.chosen.prompt == self.rejected.prompt


def read_preferences(path: Path, limit: int | None = None) -> list[list[Rated]]:
    """Groups of replies to one prompt."""
    groups: dict[object, list[Rated]] = defaultdict(list)
    for number, rated in enumerate(read_rows(path, _rated)):
        first = rated[0]
        groups[json.dumps(first.conversation.prompt) if first.is_label else number] += rated
    if not pairs_of(found := taken_evenly([*groups.values()], limit)):
        raise BadInput(f"{path} prefers no reply to another. Add replies of different quality.")
    return found


def pairs_of(groups: Sequence[Sequence[Rated]]) -> list[Pair]:
    """A labelled reply that has no rival for its own prompt meets one to another prompt."""
    pairs, alone = [], []
    for group in groups:
        pairs += (own := list(islice(_within(group), _PAIRS_A_PROMPT)))
        alone += [one for one in group if one.is_label and one.conversation.reply and not own]
    random.Random(0).shuffle(alone)
    alone.sort(key=lambda one: -one.quality)
    for better, worse in zip(alone[: len(alone) // 2], reversed(alone), strict=False):
        pairs += [Pair(better.conversation, worse.conversation)] * (better.quality > worse.quality)
    return pairs


def _within(group: Sequence[Rated]) -> Iterator[Pair]:
    """The widest gaps first."""
    ranked = sorted((one for one in group if one.conversation.reply), key=lambda one: -one.quality)
    ranked = ranked[:_PAIRS_A_PROMPT] + ranked[_PAIRS_A_PROMPT:][-_PAIRS_A_PROMPT:]
    for gap in range(len(ranked) - 1, 0, -1):
        for a, b in zip(ranked, ranked[gap:], strict=False):
            if a.quality > b.quality and a.conversation.reply != b.conversation.reply:
                yield Pair(a.conversation, b.conversation)


def _rated(row: Row) -> list[Rated]:
    chosen, rejected, output = (field(row, name) for name in ("chosen", "rejected", "output"))
    if chosen is not None and rejected is not None:
        return [Rated(answered(row, chosen), 1), Rated(answered(row, rejected), 0)]
    if "label" in row.cells:
        return [Rated(answered(row, output), _quality(row.cells["label"]), is_label=True)]
    if not (isinstance(output, list) and output):
        raise ValueError(
            "states no preference. Give `chosen` and `rejected`, a list in `output` with the best "
            "first, or a reply with its `label`"
        )
    own = [one[key] for one in output if isinstance(one, dict) for key in _SCORES & one.keys()]
    scores = (
        own or row.nested.get("scores") or row.nested.get("label") or range(0, -len(output), -1)
    )
    if len(scores) != len(output):
        raise ValueError(f"has {len(output)} replies and {len(scores)} scores")
    return [
        Rated(answered(row, one), _quality(str(x))) for one, x in zip(output, scores, strict=True)
    ]


def _quality(typed: str) -> float:
    label = column_name(typed)
    with suppress(ValueError, BadInput):
        number = parse_number(label, "label", None) if "," in label else label
        if math.isfinite(value := float(_QUALITIES.get(label, number))):
            return value
    raise ValueError(f"has the label {typed!r}. Give a number, or good, medium or bad")
