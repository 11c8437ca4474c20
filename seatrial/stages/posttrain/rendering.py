"""Writes turns through a chat template, in a form in which the template loses none of them."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, Literal

import jinja2

from seatrial.core.errors import BadInput, first_line
from seatrial.core.messages import tr
from seatrial.core.text import NotText, read_text
from seatrial.evaluation.prompts import FENCE, Message, tells_the_date, templated

FIX = tr("Give another as posttrain.template.")
# A noncharacter, which marks a place.
_MARK = "\ufdd1"
STAND_IN = f"{_MARK}reply{_MARK}"

_THINK, _END_THINK = "<think>", "</think>"
_EMPTY_THINKING = re.compile(r"(?:<think>\s*(?:</think>\s*)?|</think>\s*)\Z")
_TAGS_OF_REPLIES = {_THINK, _END_THINK, "<tool_call>", "</tool_call>"}


@dataclass(frozen=True)
class Form:
    """How a conversation is given to the template. The defaults are the usual way."""

    calls: Literal["objects", "strings", "text"] = "objects"
    """A call's arguments as an object or as JSON, or calls and their results as plain turns."""
    tools_as_text: bool = False
    system: Literal["turns", "first_turn", "text"] = "turns"
    """Which system turns stay such. The others join the next question."""


def read_template(file: Path) -> str | dict[str, str]:
    """Jinja, or the JSON in which a model's folder has one template or a named list of them."""
    try:
        found: Any = read_text(file)
        with suppress(ValueError, KeyError, TypeError):
            found = json.loads(found)["chat_template"]
            found = {one["name"]: one["template"] for one in found}
        for text in found.values() if isinstance(found, dict) else [found]:
            bare = re.sub(r"\{%-?\s*(end)?generation\s*-?%\}", "", text)  # transformers' own tag
            jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(bare)
    except (OSError, NotText, jinja2.TemplateSyntaxError, RecursionError, TypeError) as error:
        raise BadInput("posttrain.template={} cannot be read: {}.", file, error) from None
    return found


class Template:
    """A tokenizer's chat template. What it writes is for `tokens`, and is not plain text."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._controls = tokenizer, re.compile("(?!)")
        self.tells_the_date = tells_the_date(tokenizer.chat_template)
        asked, answered = (
            {"role": role, "content": f"{role}0451"} for role in ("user", "assistant")
        )
        probe = self.written([asked, answered])
        if not (asked["content"] in probe and answered["content"] in probe):
            raise BadInput("The chat template does not write each turn's `content`. {}", FIX)
        self.opening = self.written([asked]).rpartition(asked["content"])[2]
        self.closing = probe.rpartition(answered["content"])[2]
        # DeepSeek's marks of roles are not special, and neither are Qwen's `<think>` and the like.
        names = [
            one.content
            for one in tokenizer.added_tokens_decoder.values()
            if one.special or (one.content in probe and one.content.startswith(("<", "[")))
        ]
        self._special = {x.content for x in tokenizer.added_tokens_decoder.values() if x.special}
        names = sorted({*names} - _TAGS_OF_REPLIES, key=lambda name: (-len(name), name))
        self._controls = re.compile("|".join(map(re.escape, names)) or "(?!)")
        self._takes_reasoning = False
        with suppress(BadInput):
            own = answered | {"reasoning_content": STAND_IN, "thinking": STAND_IN}
            self._takes_reasoning = STAND_IN in self._applied([asked, own], None)

    def control_in(self, text: str) -> str | None:
        """The name of a control token, which stays text."""
        return found[0] if (found := self._controls.search(text)) else None

    def tokens(self, written: str) -> list[int]:
        return [
            token
            for place, piece in enumerate(written.split(FENCE))
            if piece
            for token in self._tokenizer.encode(
                piece, add_special_tokens=False, split_special_tokens=place % 2 == 1, verbose=False
            )
        ]

    def form_for(self, turns: Sequence[Message], tools: str = "") -> Form:
        """The most usual form in which the template writes every turn, call and tool."""
        marked, marked_tools, marks = _marked(turns, tools)
        problem = BadInput("The chat template does not write each turn's `content`. {}", FIX)
        for form in _forms(turns, tools):
            try:
                written = self.written(marked, marked_tools, form)
            except BadInput as error:
                problem = error
            else:  # arguments that a template prints as they come would be Python's, not JSON
                if all(mark in written for mark in marks) and f"{{'{_MARK}" not in written:
                    return form
        raise problem

    def written(self, turns: Sequence[Message], tools: str = "", form: Form | None = None) -> str:
        """It opens a reply, unless the turns end with one."""
        return self._applied(*self._given(turns, tools, form or Form()))

    def with_reply(self, turns: Sequence[Message], tools: str, form: Form) -> str:
        """As `written`, but the last reply is whole even where the template strips or trims it."""
        given, schemas = self._given(turns, tools, form)
        written, own = self._applied(given, schemas), given[-1]
        reply = "".join(own.get(name, "") for name in ("reasoning_content", "content"))
        if not reply:
            return written
        whole = self._fenced(_as_text(turns[-1]) if form.calls == "text" else turns[-1]["content"])
        rest = {name: x for name, x in own.items() if name not in ("reasoning_content", "thinking")}
        framed = self._applied([*given[:-1], rest | {"content": STAND_IN}], schemas)
        before, is_written, after = framed.rpartition(STAND_IN)
        if "reasoning_content" in own:
            # The question may quote the reply, so only what follows it is searched.
            tail = squeezed(written[max(0, len(before) - len(self.opening) - 32) :])
            if all(squeezed(own[name]) in tail for name in ("reasoning_content", "content")):
                return written
        elif _END_THINK not in whole and written.endswith(whole.removeprefix(" ") + after):
            return written  # a template may trim a space, but not the indentation of code
        if not is_written:
            return written
        if _END_THINK in whole and self.opening.rstrip().endswith(_THINK) and _THINK not in whole:
            whole = f"{_THINK}\n{whole}"  # the model wrote it after the template's own tag
        if whole.lstrip().startswith(_THINK):
            before = before[:-32] + _EMPTY_THINKING.sub("", before[-32:])
        return before + whole + after

    def _given(
        self, turns: Sequence[Message], tools: str, form: Form
    ) -> tuple[list[dict[str, Any]], list[Any] | None]:
        given: list[dict[str, Any]] = []
        for turn in _in_form(turns, tools, form):
            own: dict[str, Any] = {name: self._fenced(text) for name, text in turn.items()}
            if "tool_calls" in own:
                own["tool_calls"] = json.loads(own["tool_calls"])
                for call in own["tool_calls"] if form.calls == "strings" else ():
                    call["function"]["arguments"] = _json(call["function"]["arguments"])
            reasoning, answer = reasoning_of(own["content"])
            if own["role"] == "assistant" and reasoning and self._takes_reasoning:
                own |= {"content": answer, "reasoning_content": reasoning, "thinking": reasoning}
            given.append(own)
        return given, json.loads(self._fenced(tools)) if tools and not form.tools_as_text else None

    def _fenced(self, text: str) -> str:
        def fenced(found: re.Match[str]) -> str:
            name = found[0]  # one that is not special stays text only if it is encoded in two
            return (
                FENCE + (name if name in self._special else name[0] + 2 * FENCE + name[1:]) + FENCE
            )

        return self._controls.sub(fenced, text.replace(FENCE, ""))

    def _applied(self, turns: Sequence[dict[str, Any]], tools: list[Any] | None) -> str:
        try:
            return templated(self._tokenizer, turns, tools)
        except Exception as error:  # whatever the template raises
            raise BadInput("The chat template fails: {}. {}", first_line(error), FIX) from None


def reasoning_of(reply: str) -> tuple[str, str]:
    """What a reply has in its opening `<think>`, and the rest."""
    thought, is_closed, answer = reply.partition(_END_THINK)
    if is_closed and thought.lstrip().startswith(_THINK):
        return thought.lstrip().removeprefix(_THINK).strip("\n"), answer.lstrip("\n")
    return "", reply


def squeezed(text: str) -> str:
    return "".join(text.replace(FENCE, "").split())


def _forms(turns: Sequence[Message], tools: str) -> Iterator[Form]:
    has_calls = any("tool_calls" in turn or turn["role"] == "tool" for turn in turns)
    calls: Any = ("objects", "strings", "text") if has_calls else ("objects",)
    systems: Any = ("turns", "first_turn", "text")
    for how, as_text, system in product(calls, (False, True) if tools else (False,), systems):
        # A template's own words about its tools would ask for calls in another form.
        if how != "text" or as_text or not tools:
            yield Form(how, as_text, system)


def _marked(turns: Sequence[Message], tools: str) -> tuple[list[Message], str, list[str]]:
    """A mark in place of each text that must be written. `Chat` looks for the replies itself."""
    marks: list[str] = []

    def mark() -> str:
        marks.append(f"{_MARK}{len(marks)}{_MARK}")
        return marks[-1]

    marked = []
    for turn in turns:
        is_reply = turn["role"] == "assistant"
        marked.append(turn | {"content": turn["content"][:1] if is_reply else mark()})
        if "tool_calls" in turn:
            for call in (calls := json.loads(turn["tool_calls"])):
                call["function"]["arguments"] = {mark(): 1} | call["function"]["arguments"]
            marked[-1]["tool_calls"] = _json(calls)
    for tool in (schemas := json.loads(tools or "[]")):
        tool["function"]["description"] = mark()
    return marked, _json(schemas) if tools else "", marks


def _in_form(turns: Sequence[Message], tools: str, form: Form) -> list[Message]:
    turns = [*turns]
    if form.tools_as_text:
        listed = "\n".join(map(_json, json.loads(tools)))
        own = [turns.pop(0)["content"]] if turns[0]["role"] == "system" else []
        turns.insert(
            0, {"role": "system", "content": "\n\n".join([*own, f"<tools>\n{listed}\n</tools>"])}
        )
    shaped: list[Message] = []
    for place, turn in enumerate(turns):
        role, between = turn["role"], "\n\n"
        if form.calls == "text" and (role == "tool" or "tool_calls" in turn):
            turn = {"role": "user" if role == "tool" else role, "content": _as_text(turn)}
            between = "\n"
        elif role == "system" and form.system in ("text", "first_turn" * bool(place)):
            turn = {"role": "user", "content": turn["content"]}
        if shaped and shaped[-1]["role"] == turn["role"] == "user":
            turn = turn | {"content": shaped.pop()["content"] + between + turn["content"]}
        shaped.append({name: text for name, text in turn.items() if name != "weight"})
    return shaped


def _as_text(turn: Message) -> str:
    """A call or its result, as Hermes and Qwen write them."""
    if turn["role"] == "tool":
        return f"<tool_response>\n{turn['content']}\n</tool_response>"
    calls = (_json(call["function"]) for call in json.loads(turn.get("tool_calls", "[]")))
    return "\n".join(
        filter(None, [turn["content"], *map("<tool_call>\n{}\n</tool_call>".format, calls)])
    )


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
