"""The client of an OpenAI-compatible endpoint. Only sound replies are cached."""

import json
import os
import re
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from seatrial.core.errors import BadInput, RunFailed
from seatrial.core.messages import tr
from seatrial.core.secrets import HIDDEN, redact
from seatrial.core.store import key_of
from seatrial.core.updates import Notice, Progress, Sink, Update
from seatrial.core.writing import write_atomically
from seatrial.evaluation import endpoint_replies as replies
from seatrial.evaluation.endpoint_replies import Reply
from seatrial.files.audit import Audit

if TYPE_CHECKING:
    from urllib3 import Retry

Route = Literal["completions", "chat/completions"]
Body = Mapping[str, Any]
_Asked = TypeVar("_Asked")
_Answer = TypeVar("_Answer")

LONGEST_WAIT_SECONDS = 300
BACKOFF_SECONDS = 2.0
# A server that says how long to wait is asked again more often than one that just fails.
_RETRIES, _RETRIES_WHEN_TOLD = 3, 10
_CONNECT_SECONDS, _MOST_BYTES, _SHOWN_CHARS = 30, 2**24, 500
_PASSING_STATUSES = frozenset({408, 409, 425, 429, *range(500, 600)} - {501, 505})
_UNSUPPORTED = re.compile(r"unsupported|not support|only no echo|instead", re.IGNORECASE)
# A request is sent again without one of these, if the server refuses it by name.
_OPTIONAL = ("seed", "chat_template_kwargs")
_CACHED = ("text", "reasoning", "logprobs", "is_cut", "new_tokens")


class Rejected(BadInput):
    """The server will not take a request of this form."""

    def __init__(self, status: int, reason: str, message: str, *values: object) -> None:
        super().__init__(message, *values)
        self.status, self.reason = status, reason


@dataclass(frozen=True)
class _Response:
    status: int
    """0 if none came."""
    content: bytes = b""
    wait_seconds: float | None = None


class Endpoint:
    def __init__(
        self,
        url: str,
        model: str,
        cache: Path,
        audit: Audit,
        *,
        model_key: str,
        key_variable: str,
        at_once: int = 8,
        timeout_seconds: float = 300,
    ) -> None:
        """`model_key` is the setting that names the model, for messages."""
        self.url, self.model, self._cache, self._audit = url, model, cache, audit
        self._model_key, self._key_variable = model_key, key_variable
        self._at_once, self._timeout_seconds = at_once, timeout_seconds
        self._key = os.environ.get(key_variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise BadInput("{} holds characters that no key has. Set it again.", key_variable)
        self._lock, self._ended = threading.Lock(), threading.Event()
        self._updates: SimpleQueue[Update | BaseException | None] = SimpleQueue()
        self._paused_until, self._has_told_of_waiting = 0.0, False
        self._limit_name = "max_tokens"

    def chat(self, bodies: Sequence[Body], label: str, sink: Sink) -> list[str | None]:
        """Each reply's text, or None where there is no usable one. The audit counts those."""
        found = self.each(lambda body: self.ask("chat/completions", body), bodies, label, sink)
        for body, reply in zip(bodies, found, strict=True):
            asked = body["messages"][-1]["content"][:80]
            if reply.trouble:
                self.count(reply, asked)
            elif reply.reasoning:
                what = tr("reasonings that came before a reply")
                self._audit.note("left_out", "reasonings", what, f"{asked}: {reply.reasoning}")
        return [reply.usable for reply in found]

    def count(self, reply: Reply, where: str) -> None:
        if reply.trouble:
            what, example = replies.described(reply.trouble), f"{where} ({reply.reason})"
            with self._lock:
                self._audit.note("left_out", reply.trouble, what, example)

    def each(
        self, work: Callable[[_Asked], _Answer], items: Sequence[_Asked], label: str, sink: Sink
    ) -> list[_Answer]:
        """Does the work for several items at once. The first error ends it, and is raised here."""
        waiting: SimpleQueue[int] = SimpleQueue()
        for place in range(len(items)):
            waiting.put(place)
        ended = self._ended = threading.Event()
        updates = self._updates = SimpleQueue()
        answers: dict[int, _Answer] = {}

        def serve() -> None:
            try:
                with suppress(Empty):
                    while not ended.is_set():
                        place = waiting.get_nowait()
                        answers[place] = work(items[place])
                        updates.put(None)
            except BaseException as error:
                updates.put(error)

        # An executor's threads would make Ctrl-C wait for every reply that is under way.
        for _ in range(min(self._at_once, len(items))):
            threading.Thread(target=serve, daemon=True).start()
        done = 0
        try:
            while done < len(items):
                if isinstance(update := updates.get(), BaseException):
                    raise update
                done += update is None
                sink(update or Progress(label, done, len(items)))
        except BaseException:
            ended.set()
            raise
        return [answers[place] for place in range(len(items))]

    def ask(self, route: Route, body: Body, may_be_cut: bool = False) -> Reply:
        """`may_be_cut`: the caller expects to reach `max_tokens`, as when it wants one token."""
        body = {"model": self.model, **body}
        file = self._cache / f"{key_of(self.url, body)}.json"
        if cached := self._cached(file):
            return cached
        reply = self._reply(route, body)
        if reply.trouble == "aborted":  # the server was short of memory, or restarting
            reply = self._reply(route, body)
        if reply.trouble in ("cut_off", "empty") and may_be_cut:
            has_any = reply.text.strip() or reply.reasoning or reply.logprobs
            is_cut = reply.trouble == "cut_off"
            reply = replace(reply, trouble=None if has_any else reply.trouble, is_cut=is_cut)
        if not reply.trouble:
            kept = {name: getattr(reply, name) for name in _CACHED}
            with self._lock:  # two threads may have asked the same
                write_atomically(file, json.dumps(kept))
        return reply

    def _cached(self, file: Path) -> Reply | None:
        kept = replies.parsed(file.read_bytes()) if file.exists() else None
        if isinstance(kept, dict) and kept.keys() == set(_CACHED):
            return Reply(**kept, was_cached=True)
        # The first release kept the bare text, whatever it was.
        text, reasoning = replies.without_reasoning(kept if isinstance(kept, str) else "")
        if not text.strip():
            return None
        with self._lock:
            what = tr("replies cached with no record of how they ended, and taken as whole")
            self._audit.note("guessed", "old_replies", what, file)
        return Reply(text, reasoning)

    def _reply(self, route: Route, body: Body) -> Reply:
        name = self._limit_name
        sent = {name if key == "max_tokens" else key: value for key, value in body.items()}
        try:
            return self._retried(self._address(route), sent, body["max_tokens"])
        except Rejected as error:
            reason = error.reason
            if name == "max_tokens" and _wants_new_limit(reason):
                self._limit_name = "max_completion_tokens"
                return self._reply(route, body)
            named = [x for x in _OPTIONAL if x in body and re.search(rf"(?i)\b{x}\b", reason)]
            if not named:
                raise
        with self._lock:
            what = tr("requests sent again without a setting that the server refused")
            self._audit.note("changed", "requests", what, reason)
        return self._reply(route, {key: value for key, value in body.items() if key not in named})

    def _address(self, route: str) -> str:
        path, mark, query = self.url.partition("?")
        return f"{re.sub('(/chat)?/completions$', '', path.rstrip('/'))}/{route}{mark}{query}"

    def _retried(self, url: str, body: Body, most_tokens: int) -> Reply:
        from urllib3 import Retry
        from urllib3.exceptions import MaxRetryError

        retry = Retry(_RETRIES_WHEN_TOLD, other=_RETRIES, backoff_factor=BACKOFF_SECONDS)
        while True:
            self._wait(self._paused_until - time.monotonic())
            response = self._post(url, body, retry)
            status, answer = response.status, replies.parsed(response.content)
            if status == 200 and (error := replies.error_in(answer)):
                status = replies.status_in(error) or status
            elif status == 200 and (
                reply := replies.reply_in(answer, most_tokens, "messages" in body)
            ):
                return replace(reply, reason=self._shown(reply.reason))
            elif status == 200 and answer is None and response.content.lstrip()[:1] in b"{":
                return Reply(trouble="aborted", reason=tr("its JSON is incomplete"))
            reason = self._shown(replies.reason_in(response.content)) or tr("no reason given")
            if response.status == 200 and not replies.error_in(answer):  # a page may say anything
                raise self._rejection(url, status, reason)
            if replies.is_out_of_credit(status, reason):
                raise RunFailed(
                    "{} says that the account is out of credit: {} Add some. The same command "
                    "with the same out carries on.",
                    url,
                    reason,
                )
            if not _wants_new_limit(reason) and (own := replies.trouble_of_prompt(status, reason)):
                return Reply(trouble=own, reason=reason)
            is_lasting = status == 500 and _UNSUPPORTED.search(reason)  # as llama.cpp sends it
            if is_lasting or (status and status not in _PASSING_STATUSES):
                raise self._rejection(url, status, reason)
            reason = tr("status {}: {}", status, reason) if status else reason
            told = response.wait_seconds
            try:
                retry = retry.increment(error=OSError(reason) if told is None else None)
            except MaxRetryError:
                raise RunFailed(
                    "{} keeps failing ({}). The same command with the same out carries on.",
                    url,
                    reason,
                ) from None
            self._pause(url, reason, told, retry.get_backoff_time())

    def _rejection(self, url: str, status: int, reason: str) -> Rejected:
        if status == 200:
            return Rejected(status, reason, "{} gave no completion: {} Check the URL.", url, reason)
        return Rejected(
            status,
            reason,
            "{} answered with status {}: {} Check the URL, {}, and the key in {}.",
            url,
            status,
            reason,
            self._model_key,
            self._key_variable,
        )

    def _pause(self, url: str, reason: str, told: float | None, backoff_seconds: float) -> None:
        if told is not None and told > LONGEST_WAIT_SECONDS:
            raise RunFailed(
                "{} asks for a wait of {:,.0f} s ({}), and the limit is {} s. The same command "
                "with the same out carries on later.",
                url,
                told,
                reason,
                LONGEST_WAIT_SECONDS,
            )
        seconds = backoff_seconds if told is None else told
        with self._lock:
            if told is not None:  # a rate limit is the account's, so every thread waits
                self._paused_until = max(self._paused_until, time.monotonic() + told)
            if seconds and not self._has_told_of_waiting:
                self._has_told_of_waiting = True
                text = tr("Waiting {:.0f} s to ask {} again ({}).", seconds, url, reason)
                self._updates.put(Notice(redact(text), is_urgent=True))
        if seconds:
            self._updates.put(Progress("waiting for the endpoint", 0, 0))
        self._wait(seconds)

    def _wait(self, seconds: float) -> None:
        if self._ended.wait(max(0, seconds)):
            raise InterruptedError  # another request has failed, and nobody waits for this one

    def _post(self, url: str, body: Body, retry: "Retry") -> _Response:
        import requests
        from urllib3.exceptions import HTTPError, InvalidHeader

        try:
            with requests.post(
                url,
                data=json.dumps(body),
                headers={"Content-Type": "application/json"}
                | ({"Authorization": f"Bearer {self._key}"} if self._key else {}),
                auth=lambda request: request,  # else ~/.netrc would replace the key
                allow_redirects=False,  # the key must reach only the host that the user named
                timeout=(_CONNECT_SECONDS, self._timeout_seconds),
                stream=True,
            ) as response:
                content = response.raw.read(_MOST_BYTES + 1, decode_content=True)
        except (requests.exceptions.SSLError, requests.exceptions.InvalidURL) as error:
            raise BadInput("{} cannot be used: {} Check the URL.", url, error) from None
        except (requests.RequestException, HTTPError) as error:
            return _Response(0, str(error).encode())
        if len(content) > _MOST_BYTES:
            raise BadInput("{} sent over {} MiB. Check the URL.", url, _MOST_BYTES >> 20)
        told = None
        # Retry reads whole seconds and dates. Some gateways give a fraction.
        with suppress(InvalidHeader, ValueError, OverflowError):
            header = response.headers.get("Retry-After", "").strip()
            is_fraction = re.fullmatch(r"[0-9]*\.[0-9]+", header)
            told = float(header) if is_fraction else retry.parse_retry_after(header)
        return _Response(response.status_code, content, told)

    def _shown(self, reason: str) -> str:
        """Servers repeat a wrong key. It is hidden before the text is cut."""
        reason = redact(reason.replace(self._key, HIDDEN) if len(self._key) > 3 else reason)
        return reason if len(reason) <= _SHOWN_CHARS else reason[:_SHOWN_CHARS] + "…"


def _wants_new_limit(reason: str) -> bool:
    """OpenAI's reasoning models refuse `max_tokens`, and older servers ignore its new name."""
    return "max_completion_tokens" in reason and bool(_UNSUPPORTED.search(reason))
