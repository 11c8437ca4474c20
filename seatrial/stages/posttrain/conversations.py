"""Reads conversations in the Alpaca, ShareGPT and `messages` layouts."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar

from seatrial.core.errors import BadInput
from seatrial.core.prompts import Message
from seatrial.core.tables import Row, as_typed, column_name, read_table

_Read = TypeVar("_Read")

_OTHER_NAMES = {
    **dict.fromkeys(("instruction", "question", "query", "指令", "问题"), "prompt"),
    **dict.fromkeys(("response", "completion", "answer", "回答", "答案"), "output"),
    **dict.fromkeys(("responses", "outputs", "replies"), "output"),
    "system_prompt": "system",
    "context": "input",
    **dict.fromkeys(("conversations", "conversation"), "messages"),
    **dict.fromkeys(("score", "rating", "quality", "kto_tag"), "label"),
}
_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "model", "chatgpt"), "assistant"),
    "system": "system",
}


@dataclass(frozen=True)
class Conversation:
    where: str
    prompt: tuple[Message, ...]
    """It ends with the user's turn."""
    reply: str

    def lot(self, seed: int) -> float:
        """From its opening question alone, so that all that follows from one is split alike."""
        opening = next(turn["content"] for turn in self.prompt if turn["role"] == "user")
        digest = hashlib.sha256(f"{seed}/{''.join(opening.lower().split())}".encode()).digest()
        return int.from_bytes(digest[:6]) / 2**48


def read_rows(path: Path, parse: Callable[[Row], _Read]) -> list[_Read]:
    if not (rows := read_table(path, ["prompt"], _OTHER_NAMES)):
        raise BadInput(f"{path} has no rows. Add some.")
    read = []
    for row in rows:
        try:
            read.append(parse(_with_lists(row)))
        except ValueError as error:
            raise BadInput(f"{row.where} {error}.") from None
    return read


def taken_evenly(rows: Sequence[_Read], limit: int | None) -> list[_Read]:
    """From all over a file, which may be sorted by topic."""
    count = min(len(rows), limit or len(rows))
    return [rows[n * len(rows) // count] for n in range(count)]


def _with_lists(row: Row) -> Row:
    """A table holds them as JSON."""
    nested = dict(row.nested)
    for name in ("history", "messages", "scores"):
        if typed := row.cells.get(name, "").strip():
            try:
                nested[name] = list(json.loads(typed))
            except (ValueError, TypeError, RecursionError):
                raise ValueError(f"has a `{name}` that is no JSON list") from None
    return Row(row.where, row.cells, nested)


def read_instructions(path: Path, limit: int | None = None) -> list[Conversation]:
    return taken_evenly(read_rows(path, lambda row: answered(row, field(row, "output"))), limit)


def field(row: Row, name: str) -> Any:
    return row.nested.get(name, row.cells.get(name))


def answered(row: Row, reply: Any) -> Conversation:
    """`reply` is a text, one turn, a conversation that ends with it, or None if the row's does."""
    turns = list(_context(row))
    if reply is None and "prompt" in row.cells and "messages" not in row.nested:
        reply = ""
    if isinstance(reply, list) and not all(isinstance(one, dict) for one in reply):
        raise ValueError("has a list of replies. Give a file of those as posttrain.preferences")
    if reply is not None:
        own = list(_turns(reply, "assistant"))
        is_whole = any(turn["role"] == "user" for turn in own[:2]) and len(own) > 1
        turns = own if is_whole else turns + own
    while reply is None and turns and turns[-1]["role"] != "assistant":
        turns.pop()  # a question that was never answered
    turns = [
        {"role": role, "content": "\n".join(turn["content"] for turn in same)}
        for role, same in groupby(turns, lambda turn: turn["role"])
    ]
    if len(turns) < 2 or [turn["role"] for turn in turns[-2:]] != ["user", "assistant"]:
        raise ValueError(
            "has no question with its reply. Give `instruction` and `output`, or `messages` or "
            "`conversations` in which the user and the assistant take turns"
        )
    return Conversation(row.where, tuple(turns[:-1]), turns[-1]["content"])


def _context(row: Row) -> Iterator[Message]:
    if system := row.cells.get("system", "").strip():
        yield {"role": "system", "content": system}
    for pair in row.nested.get("history", ()):
        if not (isinstance(pair, list) and len(pair) == 2):
            raise ValueError("has a history that is no list of [question, reply] pairs")
        yield from (*_turns(pair[0], "user"), *_turns(pair[1], "assistant"))
    yield from _turns(row.nested.get("messages", []), "user")
    if "prompt" in row.nested:
        yield from _turns(row.nested["prompt"], "user")
    elif "messages" not in row.nested:
        parts = (
            row.cells.get(name, "").strip() for name in ("prompt", "question", "query", "input")
        )
        yield from _turns(text, "user") if (text := "\n".join(filter(None, parts))) else ()


def _turns(given: Any, role: str) -> Iterator[Message]:
    for turn in given if isinstance(given, list) else [given]:
        named = {"role": role, "content": turn}
        if isinstance(turn, dict):
            named = {key.lower(): value for key, value in turn.items()}
        speaker = column_name(str(named.get("role", named.get("from", role))))
        text = named.get("content", named.get("value"))
        if speaker not in _ROLES:
            raise ValueError(f"has a turn of {speaker!r}. Keep only system, user and assistant")
        if str(named.get("weight")) in ("0", "0.0"):
            raise ValueError("has a turn of weight 0, and every reply is trained on. Remove it")
        if text is None or isinstance(text, list | dict):
            raise ValueError("has a turn whose `content` or `value` is no text")
        yield {
            "role": _ROLES[speaker],
            "content": as_typed(text).replace("\r\n", "\n").lstrip("\n").rstrip(),
        }
