"""A model behind an endpoint, as an exam asks it: log-probabilities, and greedy replies.

Servers differ in what they give. Each thing is asked for until the server has refused it once.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import Any

from seatrial.core.errors import BadInput
from seatrial.evaluation.endpoint import Body, Endpoint, Rejected
from seatrial.evaluation.endpoint_replies import Reply
from seatrial.evaluation.prompts import Message, without_system_turn
from seatrial.evaluation.replies import open_block

Prompt = str | list[Message]

# OpenAI and vLLM list 20 tokens at most, and MindIE 5 for plain text. llama.cpp lists any number.
USUAL_LISTS, LONG_LISTS = (20, 5), (1000,)
# What servers give in place of minus infinity.
_NO_CHANCE = -9999
_NO_SUCH_ROUTE = (404, 405, 501)


class Unanswered(Exception):
    def __init__(self, reply: Reply) -> None:
        self.reply = reply


@dataclass(frozen=True)
class ScoredText:
    logprob: float
    tokens: int
    bytes: int
    """With any of the prompt that is in its first token."""


@dataclass
class Abilities:
    """What the server has taken and what it has refused, such as `echo`."""

    has: set[str] = field(default_factory=set)
    lacks: set[str] = field(default_factory=set)


class ServedModel:
    """One for each question, whose replies it keeps. All of them share `known`."""

    def __init__(self, endpoint: Endpoint, known: Abilities, may_think: bool, longest: int) -> None:
        """`longest`: the limit of new tokens for a reply that thinks first."""
        self._endpoint, self._has, self._lacks = endpoint, known.has, known.lacks
        self._may_think, self._longest = may_think, longest
        self.replies: list[Reply] = []

    def likeliest(self, prompt: Prompt, sizes: Iterable[int]) -> dict[str, float]:
        """The likeliest next tokens, in the first size of list that the server gives."""
        for size in sizes:
            body = {"logprobs": size}
            if not isinstance(prompt, str):
                body = {"logprobs": True, "top_logprobs": size}
            if not (reply := self._if_able(f"top {size}", prompt, body)):
                continue
            if not reply.logprobs and "\ufffd" in reply.text:
                # llama.cpp lists nothing if its token is part of a character. It reports the
                # probabilities from before its grammar, so forcing another token changes none.
                reply = self._if_able("grammar", prompt, body | {"grammar": 'root ::= "A"'})
            return _first_list(reply.logprobs) if reply and not reply.reasoning else {}
        return {}

    def scored(self, prompt: str, options: Sequence[str]) -> list[ScoredText] | None:
        """Each option after the prompt, by its echoed tokens. None if the server echoes none."""
        texts = []
        for text in (prompt, *(prompt + option for option in options)):
            if (echoed := self._echoed(text) if text else []) is None:
                return None
            texts.append(echoed)
        own = [token for token, _ in texts[0]]
        shared = len(commonprefix([[token for token, _ in text] for text in texts]))
        # Nothing predicts the first token.
        values = [[value for _, value in text[max(1, shared) :]] for text in texts[1:]]
        merged = "".join(own[shared:]).replace("\ufffd", "?")
        return [
            ScoredText(sum(one), len(one), len((merged + option).encode()) if one else 0)
            for one, option in zip(values, options, strict=True)
        ]

    def write(self, prompt: Prompt, limit: int) -> Reply:
        reply = self._ask(prompt, {"max_tokens": limit})
        # A template may have opened a think block, which a short reply does not show.
        is_brief_chat = not (isinstance(prompt, str) or self._may_think)
        is_thinking = reply.reasoning or open_block(reply.text) or reply.trouble or is_brief_chat
        if reply.is_cut and is_thinking and self._longest > limit:
            try:
                reply = self._ask(prompt, {"max_tokens": self._longest})
            except Unanswered as error:
                if error.reply.trouble != "too_long":
                    raise
        if reply.trouble:
            raise Unanswered(reply)
        return reply

    def _echoed(self, text: str) -> list[tuple[str, float]] | None:
        if not (reply := self._if_able("echo", text, {"echo": True, "logprobs": 1})):
            return None
        try:
            pairs = list(
                zip(reply.logprobs["tokens"], reply.logprobs["token_logprobs"], strict=True)
            )
            pairs = pairs[: len(pairs) - (1 if reply.new_tokens is None else reply.new_tokens)]
            return [(pairs[0][0], 0.0), *((token, float(value)) for token, value in pairs[1:])]
        except (LookupError, TypeError, ValueError):
            # llama.cpp and MindIE ignore `echo`, and list only the new token.
            self._lacks.add("echo")
            return None

    def _if_able(self, ability: str, prompt: Prompt, body: Body) -> Reply | None:
        """A reply of one token. If the fault is not the ability's, a plain request shows it."""
        if ability in self._lacks:
            return None
        try:
            reply = self._ask(prompt, {"max_tokens": 1, **body})
        except Rejected:
            if ability in self._has:  # the rest of the exam must not be scored in another way
                raise
            self._lacks.add(ability)
            return None
        self._has.add(ability)
        return reply

    def _ask(self, prompt: Prompt, settings: Body) -> Reply:
        # A server may take other defaults from the model's generation_config.json.
        body = {"temperature": 0, **settings}
        if isinstance(prompt, str):
            reply = self._endpoint.ask("completions", {"prompt": prompt, **body}, may_be_cut=True)
        else:
            brief = {} if self._may_think else {"chat_template_kwargs": {"enable_thinking": False}}
            reply = self._chat(prompt, body | brief)
        self.replies.append(reply)
        if reply.trouble in ("aborted", "filtered", "too_long"):
            raise Unanswered(reply)
        return reply

    def _chat(self, turns: list[Message], body: Body) -> Reply:
        lacked_system = "system" in self._lacks
        messages = without_system_turn(turns) if lacked_system else turns
        try:
            return self._endpoint.ask("chat/completions", {"messages": messages, **body}, True)
        except Rejected as error:
            if lacked_system or not any(x in error.reason.lower() for x in ("system", "alternate")):
                raise
        self._lacks.add("system")  # some templates have no such turn
        return self._chat(turns, body)


def explained(error: Rejected, is_chat: bool) -> BadInput:
    if error.status in _NO_SUCH_ROUTE and not is_chat:
        return BadInput("{} If it serves only chats, set eval.chat=true.", error)
    return error


def _first_list(logprobs: Any) -> dict[str, float]:
    """Chats have a list of records, which llama.cpp gives for plain text too. Others, a mapping."""
    try:
        if logprobs.get("content"):
            pairs = [(x["token"], x["logprob"]) for x in logprobs["content"][0]["top_logprobs"]]
        else:
            pairs = list(logprobs["top_logprobs"][0].items())
        sound = [(value, token) for token, value in pairs if _NO_CHANCE < (value or 0) < math.inf]
        # Some servers give a token as its vocabulary spells it. Of two alike, the likelier stays.
        return {
            token.replace("▁", " ").replace("Ġ", " "): float(value)
            for value, token in sorted(one for one in sound if one[0] is not None)
        }
    except (AttributeError, LookupError, TypeError):
        return {}
