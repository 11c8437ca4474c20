"""Makes one conversation of a row's columns, and knows which of them it has used."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from seatrial.core.messages import tr
from seatrial.evaluation.prompts import Message
from seatrial.files.audit import Audit
from seatrial.files.rows import Row
from seatrial.stages.posttrain.turns import TurnReader, are_turns, transcript, with_reasoning

_QUESTION = ("prompt", "question", "query", "input", "context")
_SWITCHES = {"on", "off", "true", "false", "none", "low", "medium", "high", "0", "1"}


class RowReader(TurnReader):
    def __init__(self, row: Row, audit: Audit, has_padding: bool = False) -> None:
        super().__init__(row.where, audit, has_padding)
        self.row, self.used = row, set[str]()

    @property
    def asking(self) -> list[str]:
        """The columns that make up the question."""
        return [*filter(self.has, _QUESTION)] or [*filter(self.has, ["user"])]

    @property
    def is_answered(self) -> bool:
        """Whether its conversation ends with a reply."""
        return any(turn["role"] == "assistant" for turn in self._messages()[-1:])

    @property
    def unused(self) -> Row:
        row = self.row
        cells = {name: text for name, text in row.cells.items() if name not in self.used}
        nested = {name: value for name, value in row.nested.items() if name not in self.used}
        return replace(row, cells=cells, nested=nested)

    def has(self, name: str) -> bool:
        return bool(self.row.nested.get(name) or self.row.cells.get(name, "").strip())

    def value(self, name: str) -> Any:
        """A list or an object, or the cell's text. JSON in a cell is text, unless it is turns."""
        self.used.add(name)
        found = self.row.structured(name)
        own = found.get("messages", found) if isinstance(found, dict) else found
        return found if name in self.row.nested or are_turns(own) else self.row.cells.get(name)

    def listed(self, name: str) -> Any:
        """As `value`, for a column in which any list is one."""
        self.used.add(name)
        found = self.row.structured(name)
        return self.row.cells.get(name) if found is None else found

    def conversation(self, reply: Any, may_be_whole: bool = False) -> tuple[list[Message], str]:
        """The turns up to the last reply, and the tools.

        `reply` is a text, one turn, a conversation that ends with it, or None if the row's does.
        With `may_be_whole` a text may be a transcript too.
        """
        own = transcript(reply) if may_be_whole and isinstance(reply, str) else []
        own = self._said(own, reply) if own and self._repeats(own) else []
        own = own or ([] if reply is None else self.turns(reply, "assistant"))
        speakers = [turn["role"] for turn in own if turn["role"] != "system"]
        if speakers[:1] == ["user"] and len(speakers) > 1:
            turns = self._around(own)
        else:
            turns, is_transcript = self._context(has_reply=reply is not None)
            if turns and turns[-1]["role"] == "assistant" and reply is not None:
                last = turns.pop()  # as `messages` beside `chosen`, which has one of the sides
                if not self._is_in_a_side(last):
                    what = tr("last replies of `messages`, in whose place another column's stand")
                    self.note("left_out", "last_replies", what, repr(last["content"][:80]))
            if is_transcript and isinstance(reply, str):
                own = self.turns(reply.removeprefix(" "), "assistant")
            turns += own
        turns = self._with_header(turns)
        tools = self._tools(reply) or next((x["tools"] for x in turns if "tools" in x), "")
        turns = self.in_order(turns)
        self._refuse_media(turns)
        tools = "" if turns and _lists(turns[0], tools) else tools
        return (turns if reply is not None else self.up_to_last_reply(turns)), tools

    def instruction(self) -> tuple[list[Message], str]:
        """A row of an SFT file. Where `messages` is whole, other columns only repeat it."""
        names: list[str] = [
            x for x in ("output", "outputs", "chosen") if x in self.row.cells | self.row.nested
        ]
        name = next(filter(self.has, names), next(iter(names), None))
        if name is None and self.has("reasoning") and self.has("content"):
            name = "content"  # an API's reply, stored as it came
        given = self._messages()
        if name is None or (self.is_answered and (self._repeats(given) or not self.has(name))):
            turns, tools = self.conversation(None if given or not self.asking else "")
            for other in names:
                self._use_if_in(other, turns)
        else:
            reply = self.value(name)
            if isinstance(reply, list) and len(reply) > 1 and not all(map(_is_said, reply)):
                raise ValueError(
                    tr("has a list of replies. Give a file of those as posttrain.preferences")
                )
            if name == "chosen":
                self.note(
                    "guessed", "chosen", tr("pairs whose `chosen` is taken as the reply"), name
                )
            turns, tools = self.conversation(reply, may_be_whole=not self.asking)
        if turns and turns[-1]["content"] in self.row.cells.get("text", ""):
            self.used.add("text")  # Alpaca's own file has the whole row there again
        if (
            turns
            and (turns[-1]["content"] or "tool_calls" in turns[-1])
            and (self.row.cells.get("reasoning", "").strip().lower() or "none") not in _SWITCHES
        ):
            content = with_reasoning(self.row.cells["reasoning"], turns[-1]["content"])
            self.used.add("reasoning")
            turns[-1] = turns[-1] | {"content": content}
        return turns, tools

    def _refuse_media(self, turns: Sequence[Message]) -> None:
        """LLaVA's form: a tag in a turn, and the file in a column."""
        for kind in ("image", "audio", "video"):
            if (self.has(kind) or self.has(f"{kind}s")) and self._is_among(f"<{kind}>", turns):
                raise ValueError(tr("has a part of the type {!r}. Only text is trained on", kind))

    def _messages(self) -> list[Message]:
        name = "messages" if self.has("messages") or self.asking else "text"
        if not self.has(name):
            return []
        if name == "messages" and (given := self.row.structured(name)) is not None:
            found = self.turns(given, "user")
        elif not (found := transcript(text := self.row.cells.get(name, ""))):
            # Nectar's `turns` is their count.
            if name == "messages" and (not self.asking or text.lstrip().startswith("[")):
                raise ValueError(tr("has a `{}` that is no JSON list", name))
            return []
        else:
            self._said(found, text)
        self.used.add(name)
        return found

    def _history(self) -> list[Message]:
        if not self.has("history"):
            return []
        if isinstance(given := self.listed("history"), str):
            if not (found := transcript(given)):
                raise ValueError(tr("has a `{}` that is no JSON list", "history"))
            return found
        if not all(isinstance(one, list | dict) for one in given) and len(given) % 2:
            raise ValueError(tr("has a history that is no list of [question, reply] pairs"))
        return self.turns(given, "user")

    def _context(self, has_reply: bool) -> tuple[list[Message], bool]:
        """All before the reply, and whether a transcript gave it."""
        turns = self._messages()
        is_open = bool(turns) and turns[-1]["role"] == "user"
        if any(turn["role"] == "user" for turn in turns) and (
            is_open or not has_reply or self._repeats(turns)
        ):
            for name in self.asking:
                self._use_if_in(name, turns)
            return [*self._history(), *turns], False
        turns, texts, is_transcript = [*self._history(), *turns], [], False
        for name in self.asking:
            if not isinstance(value := self.value(name), str):
                turns += self.turns(value, "user")
            elif (said := transcript(value)) and (
                said[-1]["role"] == "user" or not said[-1]["content"]
            ):
                turns += self._said(said if said[-1]["content"] else said[:-1], value)
                is_transcript = True
            elif not (self._is_among(value, turns[-1:]) and turns[-1]["role"] == "user"):
                texts += [value.strip()] * (value.strip() not in texts)
        if texts:
            turns += self.turns("\n".join(texts), "user")
        return turns, is_transcript

    def _around(self, whole: list[Message]) -> list[Message]:
        """A side that is a whole conversation needs of the other columns only the history."""
        for name in (*self.asking, "messages"):
            self._use_if_in(name, whole)
        history = self._history()
        if history and not self._is_among(history[0]["content"], whole):
            header = whole[: whole[0]["role"] == "system"]
            return [*header, *history, *whole[len(header) :]]
        return whole

    def _with_header(self, turns: list[Message]) -> list[Message]:
        if not self.has("system"):
            return turns
        header = self.turns(self.value("system"), "system")
        own = [turn for turn in turns[:1] if turn["role"] == "system"]
        return [*(turn for turn in header if not self._is_among(turn["content"], own)), *turns]

    def _tools(self, reply: Any) -> str:
        if self.has("tools"):
            return self.tools(self.listed("tools"))
        holders = (self.row.structured("input"), reply)  # OpenAI's pairs have them in `input`
        found = (one["tools"] for one in holders if isinstance(one, dict) and one.get("tools"))
        return self.tools(next(found, []))

    def _repeats(self, turns: Sequence[Message]) -> bool:
        """Whether the question's columns, if any, say what the turns have said."""
        asked = [turn for turn in turns if turn["role"] == "user"]
        return all(self._is_in(name, asked) for name in self.asking[:1])

    def _use_if_in(self, name: str, turns: Sequence[Message]) -> None:
        """A column that repeats the turns is not left out."""
        if self.has(name) and self._is_in(name, turns):
            self.used.add(name)

    def _is_in(self, name: str, turns: Sequence[Message]) -> bool:
        value, text = self.row.structured(name), self.row.cells.get(name, "")
        said = self.turns(value, "user") if are_turns(value) else transcript(text)
        texts = [turn["content"] for turn in said if turn["role"] == "user"] or [text]
        return bool(texts[0]) and self._is_among(texts[0], turns)

    def _said(self, turns: list[Message], text: str) -> list[Message]:
        """The turns of a transcript. Only HH-RLHF's and ChatML's cannot be a text about a talk."""
        if turns and not text.lstrip().startswith(("Human:", "<|im_start|>")):
            what = tr("texts that name their speakers, and are read as turns")
            self.note("guessed", "transcripts", what, repr(text[:80]))
        return turns

    def _is_in_a_side(self, turn: Message) -> bool:
        if self.has("rejected") and not (self.has("chosen") or self.has("output")):
            return True  # it is the chosen side
        sides = (self.row.cells.get(name, "") for name in ("chosen", "rejected", "output"))
        return turn["content"].strip() in map(str.strip, sides)

    @staticmethod
    def _is_among(text: str, turns: Sequence[Message]) -> bool:
        own = text.replace("\r\n", "\n").strip()
        return any(own in turn["content"] for turn in turns)


def _lists(turn: Message, tools: str) -> bool:
    """Whether it is a system turn with all of these in it, so that a template would repeat them."""
    listed = turn["content"].partition("<tools>")[2] if turn["role"] == "system" else ""
    names = (tool["function"]["name"] for tool in json.loads(tools or "[]"))
    return all(f'{name}"' in listed or f"{name}'" in listed for name in names)


def _is_said(one: object) -> bool:
    """A turn or a part of one, and not one of several replies."""
    return are_turns(one) or (isinstance(one, dict) and "type" in one)
