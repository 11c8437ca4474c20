"""Asks an OpenAI-compatible endpoint. Each answer is kept, so a stopped run pays for none twice."""

import json
import os
import time
import urllib.request
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError

from seatrial.core.errors import BadInput, RunFailed
from seatrial.core.files import write_atomically
from seatrial.core.store import key_of
from seatrial.core.updates import Progress, Sink
from seatrial.stages.posttrain.spec import SynthesisSpec

KEY_VARIABLE = "SEATRIAL_GENERATOR_KEY"
_AT_ONCE, _TIMEOUT_SECONDS, _MOST_BYTES = 8, 300, 2**22
_PAUSES_SECONDS = (0, 1, 4, 15)


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """The key must reach only the host that the user named."""

    def redirect_request(self, *_: object) -> None:
        return None


def ask_endpoint(
    spec: SynthesisSpec, questions: Sequence[str], seed: int, folder: Path, sink: Sink
) -> list[str | None]:
    """None for an answer that was cut short."""

    def answer(numbered: tuple[int, str]) -> str | None:
        body = {
            "model": spec.generator,
            "messages": [{"role": "user", "content": numbered[1]}],
            "max_tokens": spec.max_new_tokens,
            "temperature": spec.temperature,
            "seed": seed + numbered[0],
        }
        if not (file := folder / f"{key_of(spec.endpoint, body)}.json").exists():
            write_atomically(file, json.dumps(_reply(str(spec.endpoint), body)))
        return json.loads(file.read_bytes())

    pool, answers = ThreadPoolExecutor(_AT_ONCE), []
    try:
        for one in pool.map(answer, enumerate(questions)):
            answers.append(one)
            sink(Progress("asking the endpoint", len(answers), len(questions)))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return answers


def _reply(endpoint: str, body: object) -> str | None:
    path, mark, query = endpoint.partition("?")
    url = f"{path.rstrip('/').removesuffix('/chat/completions')}/chat/completions{mark}{query}"
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get(KEY_VARIABLE, "").strip():
        headers["Authorization"] = f"Bearer {key}"
    for pause in _PAUSES_SECONDS:
        time.sleep(pause)
        try:
            request = urllib.request.Request(url, json.dumps(body).encode(), headers)
            opener = urllib.request.build_opener(_NoRedirects)
            with opener.open(request, timeout=_TIMEOUT_SECONDS) as response:
                choice = json.loads(response.read(_MOST_BYTES))["choices"][0]
            text = (choice["message"]["content"] or "").encode(errors="replace").decode()
            return None if choice.get("finish_reason") == "length" else text
        except HTTPError as error:
            problem = f"status {error.code}"
            if error.code != 429 and error.code < 500:
                raise BadInput(
                    f"{url} answered with {problem}. Check the URL, posttrain.synthesis.generator, "
                    f"and the key in {KEY_VARIABLE}."
                ) from None
        except (OSError, HTTPException) as error:
            problem = str(error)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise BadInput(f"{url} gave no chat completion. Check the URL.") from None
    raise RunFailed(
        f"{url} keeps failing ({problem}). The same command with the same out carries on."
    )
