"""Reads SFT conversations, and preferences as pairs, ranks or labels."""

import hashlib
import json
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TypeVar

from seatrial.core.errors import BadInput
from seatrial.core.messages import tr
from seatrial.evaluation.prompts import Message
from seatrial.files.audit import Audit
from seatrial.files.names import columns_of
from seatrial.files.tables import NoHeader, Row, note_unused, read_table, table_suffix
from seatrial.stages.posttrain.layouts import RowReader
from seatrial.stages.posttrain.ratings import judged, winners_in
from seatrial.stages.posttrain.trees import is_tree, rows_of_trees
from seatrial.stages.posttrain.turns import is_trained, shown

_Read = TypeVar("_Read")

# A table's header has one of these.
_OPENING_COLUMNS = (
    *("prompt", "question", "messages", "chosen", "input", "query", "context", "user"),
    *("text", "history", "conversation_a"),
)
# A long list has quadratically many pairs, which would drown the other prompts.
_PAIRS_A_PROMPT = 10


@dataclass(frozen=True)
class Conversation:
    where: str
    prompt: tuple[Message, ...]
    """It ends with the user's turn, or with a tool's."""
    reply: str
    """With any reasoning before it, in `<think>`."""
    calls: str = ""
    """The reply's tool calls, as JSON."""
    tools: str = ""
    """Those on offer, as JSON."""

    @property
    def turns(self) -> list[Message]:
        calls = {"tool_calls": self.calls} if self.calls else {}
        return [*self.prompt, {"role": "assistant", "content": self.reply} | calls]

    @property
    def asked(self) -> tuple[tuple[Message, ...], str]:
        return self.prompt, self.tools

    def lot(self, seed: int) -> float:
        """Its draw for the held-out split, from the opening question, so that variants agree."""
        opening = next(turn["content"] for turn in self.prompt if turn["role"] == "user")
        digest = hashlib.sha256(f"{seed}/{''.join(opening.lower().split())}".encode()).digest()
        return int.from_bytes(digest[:6], "big") / 2**48


@dataclass(frozen=True)
class Rated:
    conversation: Conversation
    quality: float
    is_label: bool = False
    """Its quality can be held against that of a reply to another prompt."""


@dataclass(frozen=True)
class Pair:
    chosen: Conversation
    rejected: Conversation

    @property
    def shares_prompt(self) -> bool:
        return self.chosen.asked == self.rejected.asked


def read_instructions(
    path: Path, limit: int | None = None, audit: Audit | None = None
) -> list[Conversation]:
    """Without an `audit` a bad row refuses the file."""
    audit = audit or Audit(strict=True)

    def parse(reader: RowReader) -> Conversation:
        return _conversation(reader.where, *reader.instruction())

    found = _parsed(path, rows := _rows(path, False, audit), parse, audit)
    if not any(one.reply or one.calls for one in found):
        names = [rows[0].typed.get(name, name) for name in (*rows[0].cells, *rows[0].nested)]
        raise BadInput(
            "{} has no replies. Of its columns ({}), name the one that holds them `output`.",
            path,
            ", ".join(names),
        )
    return taken_evenly(found, limit)


def read_preferences(
    path: Path, limit: int | None = None, audit: Audit | None = None
) -> list[list[Rated]]:
    """Groups of replies to one prompt. Without an `audit` a bad row refuses the file."""
    audit = audit or Audit(strict=True)
    winners = winners_in(rows := _rows(path, True, audit))

    def parse(reader: RowReader) -> tuple[list[Rated], bool]:
        found = judged(reader, winners)
        read = (reader.conversation(one, may_be_whole=True) for one in found.replies)
        rated = [
            Rated(_conversation(reader.where, *one), quality, found.rivals == "file")
            for one, quality in zip(read, found.qualities, strict=True)
        ]
        return rated, found.rivals != "row"

    groups: dict[object, list[Rated]] = defaultdict(list)
    for number, (rated, joins) in enumerate(_parsed(path, rows, parse, audit)):
        for one in rated:
            groups[json.dumps(one.conversation.asked) if joins else number].append(one)
    if not pairs_of(found := taken_evenly([*groups.values()], limit)):
        raise BadInput("{} prefers no reply to another. Add replies of different quality.", path)
    return found


def taken_evenly(rows: Sequence[_Read], limit: int | None) -> list[_Read]:
    """A sample from all over a file, which may be sorted by topic."""
    count = min(len(rows), limit or len(rows))
    return [rows[n * len(rows) // count] for n in range(count)]


def _rows(path: Path, as_ranks: bool, audit: Audit) -> list[Row]:
    for column in _OPENING_COLUMNS:
        with suppress(NoHeader):
            rows = read_table(path, [column], columns_of("conversations"), audit=audit)
            break
    else:
        raise BadInput(
            "{} has no header with `instruction`, `messages` or `chosen`. Add one.", path
        )
    if not rows:
        raise BadInput("{} has no rows. Add some.", path)
    return rows_of_trees(rows, as_ranks, audit) if is_tree(rows) else rows


def _parsed(
    path: Path, rows: Sequence[Row], parse: Callable[[RowReader], _Read], audit: Audit
) -> list[_Read]:
    read, unused, has_padding = [], [], table_suffix(path) == ".parquet"
    for row in rows:
        with audit.row():
            try:
                read.append(parse(reader := RowReader(row, audit, has_padding)))
            except ValueError as error:
                raise BadInput("{} {}.", row.where, error) from None
            except RecursionError:
                raise BadInput("{} {}.", row.where, tr("is nested too deeply")) from None
            unused.append(reader.unused)
    audit.refuse_if_nothing_is_left(len(read))
    note_unused(unused, (), audit)
    return read


def _conversation(where: str, turns: Sequence[Message], tools: str) -> Conversation:
    if len(turns) < 2 or turns[-1]["role"] != "assistant" or turns[-2]["role"] == "assistant":
        raise ValueError(
            tr(
                "has no question with its reply. Give `instruction` and `output`, or `messages` "
                "or `conversations` in which the user and the assistant take turns"
            )
        )
    if not is_trained(last := turns[-1]):
        raise ValueError(tr("has a last reply of weight 0, which leaves nothing to train on"))
    return Conversation(
        where, tuple(turns[:-1]), last["content"], last.get("tool_calls", ""), tools
    )


def pairs_of(groups: Sequence[Sequence[Rated]], audit: Audit | None = None) -> list[Pair]:
    """A labelled reply that has no rival for its own prompt meets one to another prompt."""
    pairs, alone, audit = [], [], audit or Audit()
    for group in groups:
        pairs += (own := list(islice(_within(group), _PAIRS_A_PROMPT)))
        alone += [one for one in group if one.is_label and _is_said(one) and not own]
    random.Random(0).shuffle(alone)
    alone.sort(key=lambda one: -one.quality)
    for better, worse in zip(alone[: len(alone) // 2], reversed(alone), strict=False):
        pairs += [Pair(better.conversation, worse.conversation)] * (better.quality > worse.quality)
    paired = {id(side) for pair in pairs for side in (pair.chosen, pair.rejected)}
    for one in (x.conversation for group in groups for x in group):
        if id(one) not in paired:
            what = tr("replies in no pair: tied, empty, the same as their rival or past ten pairs")
            audit.note("left_out", "unpaired", what, tr("{}: {}", one.where, shown(one.turns[-1])))
    return pairs


def _is_said(one: Rated) -> bool:
    return bool(one.conversation.reply or one.conversation.calls)


def _within(group: Sequence[Rated]) -> Iterator[Pair]:
    """The pairs within one group of replies, widest gap first."""
    ranked = sorted(filter(_is_said, group), key=lambda one: -one.quality)
    ranked = ranked[:_PAIRS_A_PROMPT] + ranked[_PAIRS_A_PROMPT:][-_PAIRS_A_PROMPT:]
    for gap in range(len(ranked) - 1, 0, -1):
        for a, b in zip(ranked, ranked[gap:], strict=False):
            if a.quality > b.quality and a.conversation.turns != b.conversation.turns:
                yield Pair(a.conversation, b.conversation)
