"""Reads a conversation's turns in the public forms: OpenAI's, ShareGPT's, Anthropic's, transcripts.

A turn is text throughout. Reasoning opens its `content`, in `<think>`, `tool_calls` is JSON, and
a reply that has no loss has the `weight` "0".
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from seatrial.core.messages import tr
from seatrial.evaluation.prompts import Message
from seatrial.files.audit import Action, Audit
from seatrial.files.names import columns_of, spelling
from seatrial.files.rows import as_typed, is_id

_ROLES = {
    **dict.fromkeys(("user", "human", "prompter", "用户", "人类"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "model", "chatgpt", "ai", "助手"), "assistant"),
    **dict.fromkeys(("bing", "bard", "chatbot", "functioncall", "toolcall"), "assistant"),
    **dict.fromkeys(("system", "developer", "系统"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "工具"), "tool"),
    **dict.fromkeys(("functionresponse", "toolresponse", "toolresult"), "tool"),
}
_SPEAKERS = "Human|User|Assistant|System|HUMAN|USER|ASSISTANT|SYSTEM|用户|助手|系统"
# The first that divides a text is taken, so a reply of HH-RLHF may have a line `User: ...`.
_TRANSCRIPTS = [
    re.compile(r"(?:<\|im_end\|>\n?)?<\|im_start\|>(\w+)(?:\n|\Z)"),
    re.compile(r"(?:\A|\n\n)(Human|Assistant): ?|\A(System): ?"),
    re.compile(rf"### ?({_SPEAKERS})[:：] ?"),
    re.compile(rf"^({_SPEAKERS}|FUNCTION RESPONSE)[:：] ?", re.MULTILINE),
]
# MOSS and Hermes store turns in their own templates' marks, around which another would put its own.
_MOSS_TURN = re.compile(r"<\|(?:Human|MOSS)\|>: ?(.*)<eo[hm]>", re.DOTALL)
_RESULT, _END_RESULT = "<tool_response>", "</tool_response>"
_HARMLESS = {"type", "index", "model", "annotations", "markdown", "timestamp"}


def is_trained(turn: Message) -> bool:
    return turn["role"] == "assistant" and "weight" not in turn


def shown(turn: Message) -> str:
    return repr((turn["content"] or turn.get("tool_calls", ""))[:80])


def named(record: dict[Any, Any]) -> dict[str, Any]:
    """Its filled fields, by our names. Parquet gives every turn the fields of all."""
    filled = {str(name): value for name, value in record.items() if value is not None}
    return dict(zip(columns_of("turns").renamed(filled), filled.values(), strict=True))


def are_turns(value: object) -> bool:
    some = value if isinstance(value, list) else [value]
    return bool(some) and all(
        isinstance(one, dict) and spelling(str(named(one).get("role"))) in _ROLES for one in some
    )


def transcript(text: str) -> list[Message]:
    """The turns of a text that names its speakers, or none."""
    text = text.replace("\r\n", "\n").strip().removesuffix("<|im_end|>")
    for form in _TRANSCRIPTS:
        marks = [*form.finditer(text)] if form.match(text) else []
        roles = [_ROLES.get(spelling(mark[mark.lastindex or 0]), "") for mark in marks]
        if all(roles) and {"user", "assistant"} <= {*roles}:
            stops = [*(mark.start() for mark in marks[1:]), len(text)]
            return [
                {"role": role, "content": _without_end(text[mark.end() : stop])}
                for role, mark, stop in zip(roles, marks, stops, strict=True)
            ]
    return []


def with_reasoning(reasoning: str, reply: str) -> str:
    bare = reasoning.strip().removeprefix("<think>").removesuffix("</think>").strip("\n")
    is_there = "</think>" in reply and bare in reply
    return f"<think>\n{bare}\n</think>\n\n{reply}" if bare and not is_there else reply


class TurnReader:
    """Reads one row's turns. A `ValueError` says what is wrong with the row."""

    def __init__(self, where: str, audit: Audit, has_padding: bool = False) -> None:
        """With `has_padding` a null is no value, but a field that only other rows have."""
        self.where, self._audit, self._has_padding = where, audit, has_padding
        self._noted: set[tuple[str, str]] = set()

    def note(self, action: Action, name: str, what: str, example: str) -> None:
        """Once, though the row's prompt is read again for each of its replies."""
        if (name, example) not in self._noted:
            self._noted.add((name, example))
            self._audit.note(action, name, what, tr("{}: {}", self.where, example))

    def turns(self, given: Any, role: str) -> list[Message]:
        """`role` is that of a bare text. Several bare texts take turns."""
        found: list[Message] = []
        if isinstance(given, dict) and "messages" in given:
            given = given["messages"]
        if isinstance(given, dict) and given and all(str(x).startswith("turn_") for x in given):
            given = [*given.values()]
        is_one = not isinstance(given, list) or (given and all(map(_is_part, given)))
        for one in [given] if is_one else given:
            if isinstance(one, dict):
                found += self._of_record(named(one), role)
            elif isinstance(one, list) and not is_one:
                if len(one) != 2:
                    raise ValueError(tr("has a history that is no list of [question, reply] pairs"))
                found += [*self.turns(one[0], "user"), *self.turns(one[1], "assistant")]
            else:
                answers = found and found[-1]["role"] == "user"
                found += self._of_record({"content": one}, "assistant" if answers else role)
        return found

    def tools(self, given: Any) -> str:
        """As JSON, in OpenAI's form."""
        tools = []
        for tool in _listed(given):
            own = tool.get("function") or tool
            if not (isinstance(own, dict) and own.get("name")):
                raise ValueError(tr("has a tool or a tool call with no `name`"))
            own = {"parameters" if k == "input_schema" else k: x for k, x in own.items()}
            own = {key: x for key, x in _without_nulls(own).items() if key != "type"}
            tools.append({"type": "function", "function": own})
        return json.dumps(tools, ensure_ascii=False, default=str) if tools else ""

    def in_order(self, turns: Sequence[Message]) -> list[Message]:
        """Begins with a question, and has no speaker twice in a row, as templates ask."""
        runs: list[list[Message]] = []
        is_asked = False
        for turn in turns:
            is_asked |= turn["role"] == "user"
            if turn["role"] == "system" and not turn["content"]:
                continue
            if not is_asked and turn["role"] != "system":
                self.note("left_out", "turns", _unpaired(), shown(turn))
            elif runs and runs[-1][0]["role"] == turn["role"] != "tool":
                runs[-1].append(turn)
            else:
                runs.append([turn])
        return [run[0] if len(run) == 1 else self._joined(run) for run in runs]

    def up_to_last_reply(self, turns: Sequence[Message]) -> list[Message]:
        stop = max((place for place, turn in enumerate(turns, 1) if is_trained(turn)), default=0)
        for turn in turns[stop:] if stop else ():
            self.note("left_out", "turns", _unpaired(), shown(turn))
        return [*turns[:stop]]

    def _joined(self, run: Sequence[Message]) -> Message:
        texts = [turn["content"] for turn in run if turn["content"]]
        if len(texts) > 1:
            what = tr("turns joined to the one before, which has the same speaker")
            self.note("changed", "joined_turns", what, shown(run[-1]))
        joined = {name: text for turn in run for name, text in turn.items()}
        if calls := [call for turn in run for call in json.loads(turn.get("tool_calls", "[]"))]:
            joined["tool_calls"] = json.dumps(calls, ensure_ascii=False)
        return joined | {"content": "\n".join(texts)}

    def _of_record(self, record: dict[str, Any], role: str) -> Iterator[Message]:
        if "role" not in record and "user" in record:
            sides = {x: record.pop(x) for x in ("system", "user", "assistant") if x in record}
            if "assistant" not in sides and "content" in record:
                sides["assistant"] = record.pop("content")
            self._note_fields(record)
            yield from (turn for side, text in sides.items() for turn in self.turns(text, side))
            return
        typed = str(record.pop("role", role))
        if (speaker := spelling(typed)) not in _ROLES:
            raise ValueError(
                tr("has a turn of {!r}. Keep only system, user, assistant and tool", typed)
            )
        role, content = _ROLES[speaker], record.pop("content", record.pop("refusal", None))
        calls = _listed(record.pop("tool_calls", []))
        if speaker in ("functioncall", "toolcall") and not calls:
            before, mark, after = (
                content.rpartition("</think>") if isinstance(content, str) else ("", "", content)
            )
            content, calls = before + mark, _listed(after)
        if role == "system" and (
            tools := self.tools(record.pop("tools", record.pop("functions", [])))
        ):
            yield {"role": role, "content": "", "tools": tools}
        if content is None and not calls:
            raise ValueError(tr("has a turn whose `content` or `value` is no text"))
        parts = self._parts(content, role)
        yield from parts["results"]
        text = _tidy("\n".join(parts["texts"]))
        text = marked[1] if (marked := _MOSS_TURN.fullmatch(text)) else text
        if role == "assistant" and isinstance(record.get("reasoning"), str):
            parts["thoughts"].insert(0, record.pop("reasoning"))
        text = with_reasoning("\n".join(parts["thoughts"]), text)
        turn = {"role": role, "content": text}
        if calls := [*calls, *parts["calls"]]:
            turn["tool_calls"] = json.dumps(
                [*map(self._call, calls)], ensure_ascii=False, default=str
            )
        if role == "tool":
            turn |= {x: as_typed(record.pop(x)) for x in ("name", "tool_call_id") if x in record}
        if not self._has_loss(record.pop("weight", 1)) and role == "assistant":
            turn["weight"] = "0"
        self._note_fields(record)
        if role == "tool" and text.startswith(_RESULT) and text.endswith(_END_RESULT):
            for result in text.split(_END_RESULT)[:-1]:
                yield turn | {"content": result.strip().removeprefix(_RESULT).strip()}
        elif text or not parts["results"]:
            yield turn

    def _has_loss(self, weight: object) -> bool:
        typed = as_typed(weight).strip().lower()
        if typed not in ("0", "0.0", "false", "1", "1.0", "true"):
            self.note("changed", "weights", tr("weights of turns that are taken as 1"), typed)
        return typed not in ("0", "0.0", "false")

    def _parts(self, content: Any, role: str) -> dict[str, list[Any]]:
        parts: dict[str, list[Any]] = {"texts": [], "thoughts": [], "calls": [], "results": []}
        some = content if isinstance(content, list) else [] if content is None else [content]
        if (
            role == "tool"
            and isinstance(content, list | dict)
            and not (some and all(map(_is_part, some)))
        ):
            some = [json.dumps(content, ensure_ascii=False, default=str)]
        elif content == []:
            raise ValueError(tr("has a turn whose `content` or `value` is no text"))
        for part in some:
            if not isinstance(part, dict | list):
                parts["texts"].append(as_typed(part))
                continue
            own = {k: x for k, x in part.items() if x is not None} if isinstance(part, dict) else {}
            kind = str(own.get("type", next(iter(own), "list")))
            text = next((own[x] for x in (kind, "text", "value", "content") if x in own), None)
            if kind in ("tool_use", "tool_call"):
                parts["calls"] += [own] if "name" in own or "function" in own else _listed(text)
            elif kind == "tool_result":
                result = {"content": text or "", "tool_call_id": own.get("tool_use_id")}
                parts["results"] += self._of_record(named(result), "tool")
            elif kind in ("thinking", "reasoning") and isinstance(text, str):
                parts["thoughts"].append(text)
            elif kind.endswith(("text", "refusal")) and not isinstance(text, list | dict | None):
                parts["texts"].append(as_typed(text))
            else:  # without its picture, a reply would teach the model to make things up
                raise ValueError(tr("has a part of the type {!r}. Only text is trained on", kind))
        return parts

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        own = call.get("function") or call
        if not (isinstance(own, dict) and own.get("name")):
            raise ValueError(tr("has a tool or a tool call with no `name`"))
        names = ("arguments", "parameters", "input", "args")
        arguments = _unquoted(next((own[name] for name in names if own.get(name)), {}))
        if not isinstance(arguments, dict):
            raise ValueError(tr("has a tool call whose arguments are no JSON object"))
        function = {
            "name": str(own["name"]),
            "arguments": _without_nulls(arguments)
            if self._has_padding and isinstance(own.get("arguments"), dict)
            else arguments,
        }
        return {"type": "function", "function": function} | (
            {"id": as_typed(call["id"])} if call.get("id") else {}
        )

    def _note_fields(self, record: dict[str, Any]) -> None:
        for name, value in record.items():
            if value and name not in _HARMLESS and not is_id(name):
                what = tr("fields of turns that are not used")
                self.note("left_out", "turn_fields", what, name)


def _unpaired() -> str:
    return tr("turns before the first question or after the last reply that has a loss")


def _tidy(text: str) -> str:
    return text.replace("\r\n", "\n").lstrip("\n").rstrip()


def _without_end(text: str) -> str:
    """Glaive closes each reply of a transcript with GPT-2's end mark."""
    return _tidy(text.rstrip().removesuffix("<|endoftext|>"))


def _is_part(one: object) -> bool:
    return isinstance(one, dict) and "type" in one and "role" not in named(one)


def _unquoted(value: Any) -> Any:
    """JSON in a string, perhaps twice over."""
    with suppress(ValueError, RecursionError):
        for _ in range(2):
            value = json.loads(value, strict=False) if isinstance(value, str) else value
    return value


def _listed(given: Any) -> list[dict[str, Any]]:
    found = _unquoted(given) or []
    some = [*map(_unquoted, found)] if isinstance(found, list) else [found]
    if not all(isinstance(one, dict) for one in some):
        raise ValueError(tr("has tools or tool calls that are no JSON objects"))
    return some


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        kept = (one for one in value.items() if one[1] is not None or one[0] == "default")
        return {key: _without_nulls(one) for key, one in kept}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value
