"""Reads what an OpenAI-compatible server sent: a completion, or its reason for giving none."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from seatrial.core.messages import tr
from seatrial.evaluation.replies import THINK_MARKS

Trouble = Literal["aborted", "cut_off", "empty", "filtered", "only_reasoning", "too_long"]

# Any other finish_reason, such as `abort` or `insufficient_system_resource`, is an abort.
_ENDINGS: dict[str, Trouble | None] = {
    **dict.fromkeys(["", "stop", "stop_sequence", "eos", "eos_token", "end_turn", "normal"]),
    **dict.fromkeys(["length", "max_tokens", "model_length"], "cut_off"),
    **dict.fromkeys(["content_filter", "sensitive", "safety", "recitation", "refusal"], "filtered"),
}
_TOO_LONG = re.compile(
    r"context[ _](?:length|size|window)|maximum (?:model|input ids|allowed) length"
    r"|(?:prompt|input|messages?)\b[^.]{0,60}\btoo (?:long|large)|range of input length"
    r"|(?:token|prompt|input|messages?) (?:len|length|count)\b"
    r"[^.]{0,60}\b(?:must|exceed|cannot|larger)"
    r"|messages len not in|max_new_tokens` must be <=|exceeded model token limit|超长|超过最大长度",
    re.IGNORECASE,
)
_FILTERED = re.compile(
    r"content_filter|content_policy|content management policy|data_?inspection_?failed"
    r"|content exists risk|invalid_prompt|敏感内容",
    re.IGNORECASE,
)
_OUT_OF_CREDIT = re.compile(
    r"insufficient[ _](?:user_)?(?:quota|balance|credits?)|exceeded_current_quota"
    r"|billing_(?:hard_limit|not_active)|arrearage|余额不足|欠费",
    re.IGNORECASE,
)
_BUSY = re.compile(
    r"server_error|overloaded|rate[ _]limit|unavailable|try again|繁忙", re.IGNORECASE
)
_MOST_REASON_CHARS = 4000


@dataclass(frozen=True)
class Reply:
    text: str = ""
    """As far as it got, without the reasoning."""
    reasoning: str = ""
    logprobs: Any = None
    """In the server's own form."""
    trouble: Trouble | None = None
    reason: str = ""
    """The server's own words for the trouble."""
    is_cut: bool = False
    """It reached `max_tokens`, as its caller allowed."""
    new_tokens: int | None = None
    was_cached: bool = False

    @property
    def usable(self) -> str | None:
        return None if self.trouble else self.text


def described(trouble: Trouble) -> str:
    return {
        "aborted": tr("replies that the server broke off"),
        "cut_off": tr("replies that reached the limit of new tokens"),
        "empty": tr("empty replies"),
        "filtered": tr("prompts that the server filtered or the model refused"),
        "only_reasoning": tr("replies with reasoning but no answer"),
        "too_long": tr("prompts too long for the served model"),
    }[trouble]


def parsed(content: bytes) -> Any:
    """None if it is not JSON. A token may end inside a character, so bad bytes are let be."""
    with suppress(ValueError, RecursionError):
        return json.loads(content.decode("utf-8-sig", errors="replace"))
    return None


def reply_in(answer: Any, most_tokens: int, is_chat: bool) -> Reply | None:
    """Of a completion or a chat completion. None if it is neither."""
    try:
        if answer["choices"] == []:
            return Reply(trouble="empty", reason="choices=[]")
        choice = answer["choices"][0]
        ending = str(choice.get("finish_reason") or "").lower()
        new_tokens = (answer.get("usage") or {}).get("completion_tokens")
        if not ending and new_tokens == most_tokens:
            ending = "length"
        error = choice.get("error") or answer.get("error")
        trouble = "aborted" if error else _ENDINGS.get(ending, "aborted")
        reason = _words(error) or f"finish_reason={ending or None}"
        message = choice.get("message") or {"content": choice.get("text")}
        # The tags in plain text are the caller's to read.
        text, reasoning, refusal = _parts(message) if is_chat else (_sound(choice["text"]), "", "")
    except (LookupError, TypeError, AttributeError):
        return None
    if refusal:
        trouble, reason = "filtered", refusal
    elif not trouble and not text.strip():
        trouble = "only_reasoning" if reasoning.strip() else "empty"
    return Reply(text, reasoning, choice.get("logprobs"), trouble, reason, new_tokens=new_tokens)


def _parts(message: Mapping[str, Any]) -> tuple[str, str, str]:
    """Its answer, its reasoning and its refusal."""
    content = message.get("content") or ""
    reasoning = _sound(message.get("reasoning_content") or message.get("reasoning"))
    refusal = _sound(message.get("refusal"))
    if not isinstance(content, str):
        parts = [{"text": part} if isinstance(part, str) else part for part in content]
        said = [part for part in parts if part.get("type", "text") in ("text", "output_text")]
        content = "".join(part["text"] for part in said)
        refusal += "".join(_sound(part.get("refusal")) for part in parts)
        reasoning += "".join(
            _words(part.get("thinking") or part.get("text"))
            for part in parts
            if part.get("type") in ("thinking", "reasoning")
        )
    text, tagged = without_reasoning(_sound(content))
    return text, reasoning + tagged, refusal


def without_reasoning(text: str) -> tuple[str, str]:
    """The answer and the reasoning. Some templates open `<think>` in the prompt themselves."""
    for opening, closing in THINK_MARKS.items():
        before, closed, after = text.partition(closing)
        if text.lstrip().startswith(opening) or (closed and opening not in before):
            return after.lstrip(), before.lstrip().removeprefix(opening).strip()
    return text, ""


def _sound(text: Any) -> str:
    """JSON can hold half of a surrogate pair, which no file can."""
    return (text or "").encode(errors="replace").decode()


def error_in(answer: Any) -> Any:
    """The error, if the answer is one. Gateways send theirs with status 200 too."""
    if isinstance(answer, list) and answer:
        answer = answer[0]
    if not isinstance(answer, dict) or answer.get("choices"):
        return None
    names = ("error", "message", "detail", "msg", "error_msg", "Error")
    return answer if any(answer.get(name) for name in names) else None


def status_in(error: Mapping[str, Any]) -> int | None:
    """The HTTP status that an error gives as its code, or that its words imply."""
    inner = error["error"] if isinstance(error.get("error"), dict) else error
    codes = (str(inner.get(name)) for name in ("code", "status", "status_code"))
    implied = 503 if _BUSY.search(_words(error)) else None
    return next((int(code) for code in codes if re.fullmatch("[45][0-9][0-9]", code)), implied)


def reason_in(content: bytes) -> str:
    """The server's own words, on one line, from JSON, a page or plain text."""
    if error := error_in(parsed(content)):
        text = _words(error)
    elif re.match(rb"\s*<[!?a-zA-Z]", content):
        from lxml import etree

        page = etree.HTML(content, etree.HTMLParser(encoding="utf-8"))
        shown = "//text()[not(ancestor::script or ancestor::style)]"
        text = "" if page is None else " ".join(page.xpath(shown))
    else:
        text = content.decode(errors="replace")
    printable = (x if x.isprintable() else " " for x in text[:_MOST_REASON_CHARS])
    return " ".join("".join(printable).split())


def _words(error: Any, depth: int = 6) -> str:
    """The message, with the names of its kind. FastAPI's list of faults gives each one's place."""
    if not error or not depth:
        return ""
    if isinstance(error, list):
        return "; ".join(_words(one, depth - 1) for one in error)
    if not isinstance(error, dict):
        return str(error)
    names = ("error", "Error", "message", "detail", "msg", "error_msg", "text")
    said = dict.fromkeys(filter(None, (_words(error.get(name), depth - 1) for name in names)))
    kinds = [error.get(name) for name in ("type", "error_type", "code")]
    kinds.append(".".join(map(str, place)) if isinstance(place := error.get("loc"), list) else None)
    named = ", ".join(dict.fromkeys(kind for kind in kinds if kind and isinstance(kind, str)))
    return ": ".join(said) + f" ({named})" * bool(named)


def trouble_of_prompt(status: int, reason: str) -> Trouble | None:
    """What is wrong with this prompt alone, so that the others may still be answered."""
    if status in (401, 404, 429):
        return None
    if status == 413 or _TOO_LONG.search(reason):
        return "too_long"
    return "filtered" if _FILTERED.search(reason) else None


def is_out_of_credit(status: int, reason: str) -> bool:
    """OpenAI gives it the status of a rate limit, but no wait helps."""
    return status == 402 or bool(_OUT_OF_CREDIT.search(reason))
