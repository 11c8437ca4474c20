"""Conversations become tokens, through the model's chat template, with their replies marked."""

import json
import unicodedata
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property
from os.path import commonprefix
from pathlib import Path
from typing import Any

from pydantic import Field

from seatrial.core.errors import BadInput, first_line
from seatrial.core.messages import tr
from seatrial.core.writing import write_atomically
from seatrial.evaluation.prompts import DATE, Message
from seatrial.files.audit import Audit
from seatrial.model.tokenizer import tokenizer_in
from seatrial.stages.posttrain.conversations import Conversation
from seatrial.stages.posttrain.rendering import (
    FIX,
    STAND_IN,
    Form,
    Template,
    read_template,
    reasoning_of,
    squeezed,
)
from seatrial.stages.posttrain.turns import is_trained, shown
from seatrial.training.dataset import Text

__all__ = ["PLAIN_TEMPLATE", "Chat", "parts_of", "read_template"]

PLAIN_TEMPLATE = (
    "{% for turn in messages %}"
    "{% if turn.role == 'assistant' %}答：\n{{ turn.content }}{{ eos_token }}"
    "{% else %}{{ '问：' if turn.role == 'user' }}{{ turn.content }}{{ '\\n' }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}答：{{ '\\n' }}{% endif %}"
)
# A prompt may leave its reply no less of the room than this.
_REPLYS_SHARE = 0.25
_MOST_CHARS_A_TOKEN = 64


class _Split(Text):
    earlier: list[Text] = Field(exclude=True)
    """Texts for the replies that this one lacks, or has in another form than they are given in."""


def parts_of(text: Text) -> list[Text]:
    """What SFT trains on for one conversation. Each reply has its loss in just one of them."""
    own = Text(tokens=text.tokens, replies=text.replies)
    return [*text.earlier, own] if isinstance(text, _Split) else [text]


class Chat:
    def __init__(
        self, model: Path, template: Path | None, seq_len: int, audit: Audit | None = None
    ) -> None:
        try:
            self._tokenizer = tokenizer_in(model)
            if not (
                self._tokenizer.encode("答案A", add_special_tokens=False)
                and self._tokenizer.eos_token
            ):
                raise ValueError(tr("its files are missing, or name no end mark"))
        except Exception as error:  # transformers', or tokenizers' bare class
            reason = first_line(error)
            raise BadInput("The tokenizer in {} cannot be loaded: {}.", model, reason) from None
        opens = self._tokenizer.encode("A")[0] == self._tokenizer.bos_token_id
        own = read_template(template) if template else self._tokenizer.chat_template
        self._tokenizer.chat_template = own or "{{ bos_token }}" * opens + PLAIN_TEMPLATE
        self.seq_len, self._generation = seq_len, model / "generation_config.json"
        self.audit, self._template = audit or Audit(), Template(self._tokenizer)
        self._closing = self._template.tokens(self._template.closing)
        self._opening_tokens = len(self._template.tokens(self._template.opening))
        # Without an end mark the model would never learn to stop.
        self._added_end = [] if self.ends & {*self._closing} else [self._tokenizer.eos_token_id]
        self._closing += self._added_end
        end = next(place for place, token in enumerate(self._closing, 1) if token in self.ends)
        self._after_end = len(self._closing) - end  # Phi-3 writes more after the last reply
        if self._added_end:
            what = tr("chat templates that close no reply, so that an end mark is added")
            self.audit.note("changed", "end_mark", what, self._tokenizer.eos_token)
        if self._template.tells_the_date:
            what = tr("chat templates that ask for today's date, and are given a fixed one")
            self.audit.note("changed", "date", what, DATE)

    @cached_property
    def ends(self) -> frozenset[int]:
        """The stop tokens, with the one that closes a reply, which a base model may not name."""
        more = self._generation_config.get("eos_token_id") or []
        marks = self._tokenizer.added_tokens_decoder
        closing = [token for token in self._closing if token in marks and marks[token].special]
        known = [self._tokenizer.eos_token_id, *(more if isinstance(more, list) else [more])]
        return frozenset([*known, *closing[:1]])

    @property
    def troubles(self) -> Counter[str]:
        return Counter({name.partition("/")[2]: n for name, n in self.audit.counts.items()})

    def save(self, folder: Path) -> Path:
        self._tokenizer.save_pretrained(folder)
        settings = self._generation_config | {"eos_token_id": sorted(self.ends)}
        write_atomically(folder / self._generation.name, json.dumps(settings, indent=2))
        return folder

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True)

    def prompt(
        self, turns: Sequence[Message], tools: str = "", form: Form | None = None
    ) -> tuple[list[Message], list[int]] | None:
        """The latest turns that fit, as tokens. None if the last question alone does not."""
        form = form or self._template.form_for(turns, tools)
        header = [turn for turn in turns[:1] if turn["role"] == "system"]
        room, starts, chars = self.seq_len * (1 - _REPLYS_SHARE), [], 0
        for start in reversed(range(len(turns))):
            chars += max(_MOST_CHARS_A_TOKEN, len(turns[start]["content"]))  # a token at least
            if chars > _MOST_CHARS_A_TOKEN * room:
                break
            starts += [start] * (turns[start]["role"] == "user")

        @cache
        def tokens_from(start: int) -> list[int]:
            written = self._template.written([*header, *turns[start:]], tools, form)
            return self._template.tokens(written)

        if starts and len(tokens_from(starts[-1])) > room:
            del starts[bisect_right(starts, room, key=lambda start: len(tokens_from(start))) :]
        return ([*header, *turns[starts[-1] :]], tokens_from(starts[-1])) if starts else None

    def text(self, conversation: Conversation, last_alone: bool = False) -> Text | None:
        """Its last reply, with the earlier ones that can share a text. `parts_of` has them all."""
        try:
            texts = self._texts(conversation, last_alone)
        except BadInput as error:
            self.audit.bad_row(BadInput("{}: {}", conversation.where, error))
            return None
        if len(texts) > 1:
            what = tr("conversations split into several texts, so that every reply has a loss")
            self.audit.note("changed", "split", what, conversation.where)
            return _Split(tokens=texts[0].tokens, replies=texts[0].replies, earlier=texts[:0:-1])
        return next(iter(texts), None)

    def completed(self, prompt: Sequence[int], reply: Sequence[int]) -> Text:
        """A finished reply is closed as the template closes those that trained the reward model."""
        tokens = [*prompt, *reply]
        if reply[-1] in self.ends:
            tokens += self._closing[1:] if self._closing[:1] == [reply[-1]] else []
        tokens = tokens[: self.seq_len]
        return Text(tokens=tokens, replies=[(len(prompt), len(tokens))])

    def uninstructed(self, text: Text) -> Text:
        """Its last reply, token for token, as the answer to an empty question."""
        opening = self._template.tokens(self._template.written([{"role": "user", "content": ""}]))
        start, stop = text.replies[-1]
        tokens = opening + text.tokens[start:stop]
        return Text(tokens=tokens, replies=[(len(opening), len(tokens))])

    def _texts(self, conversation: Conversation, last_alone: bool) -> list[Text]:
        """From the last reply back. One that a later text has as it is given joins that text."""
        turns, tools, where = conversation.turns, conversation.tools, conversation.where
        form = self._template.form_for(turns, tools)
        self._note_form(conversation, form)
        places = [n for n, turn in enumerate(turns) if n and is_trained(turn)]
        texts: list[tuple[list[int], list[tuple[int, int]]]] = []
        first, header = len(turns), turns[: turns[0]["role"] == "system"]
        for place in reversed(places[-1:] if last_alone else places):
            reply = turns[place]
            example = tr("{}: {}", where, shown(reply))
            if not (reply["content"] or "tool_calls" in reply):
                self.audit.note("left_out", "empty", tr("replies that are empty"), where)
                continue
            reply = reply | {"content": reply["content"][: _MOST_CHARS_A_TOKEN * self.seq_len]}
            if first < place:
                tokens, start = self._through([*header, *turns[first:place], reply], tools, form)
                stop = len(commonprefix([tokens, texts[-1][0]]))
                if start < stop >= len(tokens) - self._after_end:
                    self._verify(reply, tokens[start:stop], example)
                    texts[-1][1].insert(0, (start, stop))
                    continue
            if not (found := self.prompt(turns[:place], tools, form)):
                what = tr("replies whose question is too long for posttrain.seq_len")
                self.audit.note("left_out", "too_long", what, example)
                continue
            if (first := place - len(found[0]) + len(header)) > len(header):
                what = tr("texts that lost their earliest turns to fit posttrain.seq_len")
                self.audit.note("changed", "shortened", what, example)
            tokens, start = self._through([*found[0], reply], tools, form, found[1])
            if start >= min(len(tokens), self.seq_len):
                raise BadInput("The chat template does not write the assistant's replies. {}", FIX)
            if len(tokens) > self.seq_len:
                what = tr("replies that lost their end to fit posttrain.seq_len")
                self.audit.note("changed", "cut", what, example)
            self._verify(reply, tokens[start:], example)
            self._verify_prompt(*found, where)
            texts.append((tokens[: self.seq_len], [(start, min(len(tokens), self.seq_len))]))
        return [Text(tokens=tokens, replies=replies) for tokens, replies in texts]

    def _through(
        self, turns: Sequence[Message], tools: str, form: Form, asked: list[int] | None = None
    ) -> tuple[list[int], int]:
        """The tokens up to the last reply's end, and where what the model must write begins."""
        template = self._template
        asked = asked or template.tokens(template.written(turns[:-1], tools, form))
        tokens = template.tokens(template.with_reply(turns, tools, form)) + self._added_end
        if (start := len(commonprefix([asked, tokens]))) < len(asked):
            # The template opens a reply in one way, and writes a finished one in another.
            other = [*turns[:-1], {"role": "assistant", "content": STAND_IN}]
            own = len(commonprefix([template.tokens(template.written(other, tools, form)), tokens]))
            start = min(start, own) if len(asked) - start <= self._opening_tokens else own
        return tokens, max(1, start)

    def _verify(self, reply: Message, scored: Sequence[int], example: str) -> None:
        """The guard against all that a template or a tokenizer may do: is the target there?"""
        text, targets = self._folded_text(scored), [*reasoning_of(reply["content"])]
        for call in json.loads(reply.get("tool_calls", "[]")):
            targets += [call["function"]["name"], *call["function"]["arguments"]]
        if lost := [target for target in targets if _folded(target) not in text]:
            what = tr("parts of replies that the chat template or the tokenizer does not keep")
            self.audit.note("left_out", "reply_parts", what, example, len(lost))

    def _verify_prompt(self, turns: Sequence[Message], tokens: Sequence[int], where: str) -> None:
        text = self._folded_text(tokens)
        for turn in turns:
            if turn["role"] in ("system", "user") and _folded(turn["content"]) not in text:
                what = tr("questions that the chat template or the tokenizer alters")
                self.audit.note("changed", "questions", what, tr("{}: {}", where, shown(turn)))

    def _folded_text(self, tokens: Sequence[int]) -> str:
        return _folded(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def _note_form(self, conversation: Conversation, form: Form) -> None:
        for name, what in _departures(form):
            self.audit.note("changed", name, what, conversation.where)
        texts = (text for turn in conversation.turns for text in turn.values())
        if mark := next(filter(None, map(self._template.control_in, texts)), None):
            what = tr("conversations that name a control token, which is kept as plain text")
            self.audit.note("guessed", "control_text", what, tr("{}: {}", conversation.where, mark))

    @cached_property
    def _generation_config(self) -> dict[str, Any]:
        with suppress(OSError, ValueError):
            return dict(json.loads(self._generation.read_bytes()))
        return {}


def _departures(form: Form) -> Iterator[tuple[str, str]]:
    if form.system != "turns":
        yield "system", tr("system turns joined to a question, since the template drops them")
    if form.tools_as_text:
        yield "tools", tr("lists of tools put in the system turn, since the template drops them")
    if form.calls == "text":
        yield "calls", tr("conversations whose tool calls are text, since the template drops them")


def _folded(text: str) -> str:
    return squeezed(unicodedata.normalize("NFKC", text))
