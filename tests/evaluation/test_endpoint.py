import json
import random
import time
from collections import Counter
from email.utils import formatdate

import pytest

from rig.servers import chat_reply, openai_server
from seatrial.core.errors import BadInput, RunFailed
from seatrial.core.store import key_of
from seatrial.core.updates import Notice
from seatrial.evaluation import endpoint
from seatrial.evaluation.endpoint import Endpoint
from seatrial.files.audit import Audit

GOOD = chat_reply("好")
WHOLE = json.dumps(GOOD).encode()


def error(message, **more):
    return {"error": {"message": message, **more}}


UNUSABLE = [
    ("aborted", chat_reply("先把两", "abort")),
    ("aborted", chat_reply("先把两", "error")),
    ("aborted", chat_reply("先把两", "insufficient_system_resource")),
    ("aborted", {"choices": [{"message": {"content": "先"}, "error": {"message": "lost"}}]}),
    ("aborted", WHOLE[:30]),
    ("aborted", b""),
    ("aborted", GOOD | error("The worker died.")),
    ("cut_off", chat_reply("先把两", "length")),
    ("cut_off", chat_reply("先把两", None) | {"usage": {"completion_tokens": 9}}),
    ("filtered", chat_reply("先把两", "content_filter")),
    ("filtered", {"choices": [{"finish_reason": "content_filter"}]}),
    ("filtered", chat_reply(None, refusal="I can't help with that.")),
    ("filtered", chat_reply([{"type": "refusal", "refusal": "No."}])),
    ("filtered", (400, error("The prompt was filtered.", code="content_filter"))),
    ("filtered", (400, error("Input is inappropriate.", code="data_inspection_failed"))),
    ("empty", chat_reply(None)),
    ("empty", chat_reply(" \n")),
    ("empty", {"choices": []}),
    ("empty", {"choices": [{"text": "", "finish_reason": "stop"}]}),
    ("only_reasoning", chat_reply(None, reasoning_content="想一想")),
    ("only_reasoning", chat_reply("", reasoning="想一想")),
    ("only_reasoning", chat_reply("<think>想一想")),
    ("only_reasoning", chat_reply("<think>想一想</think>\n")),
    ("too_long", (400, {"object": "error", "message": "The maximum context length is 8 tokens."})),
    ("too_long", (400, error("request exceeds it", type="exceed_context_size_error"))),
    ("too_long", (500, error("The request exceeds the available context size."))),
    ("too_long", (424, {"error": "This model's maximum input ids length cannot be greater"})),
    ("too_long", (400, error("The input token count (9) exceeds the maximum allowed (8)."))),
    ("too_long", (413, b"<html><title>413 Request Entity Too Large</title></html>")),
]


@pytest.fixture(scope="module")
def running():
    with openai_server(None) as served:
        yield served


@pytest.fixture
def served(running, monkeypatch):
    monkeypatch.setattr(endpoint, "BACKOFF_SECONDS", 0)
    running.asked.clear()
    return running


@pytest.fixture
def ask(served, tmp_path):
    def ask(*replies, questions=("问",)):
        """The server gives the replies in turn, and the last from then on."""
        if waiting := list(replies):
            served.answer = lambda _: waiting.pop(0) if waiting[1:] else waiting[0]
        ask.audit, ask.told = Audit(), []
        names = {"model_key": "eval.model", "key_variable": "SOME_KEY"}
        client = Endpoint(served.url, "m", tmp_path, ask.audit, **names)
        return client.chat(list(map(body_of, questions)), "asking", ask.told.append)

    return ask


def body_of(question):
    return {"messages": [{"role": "user", "content": question}], "max_tokens": 9, "seed": 0}


@pytest.mark.parametrize(("trouble", "reply"), UNUSABLE)
def test_an_unusable_reply_is_counted_and_not_cached(ask, trouble, reply):
    assert ask(reply) == [None]
    assert ask.audit.counts == {f"left_out/{trouble}": 1}
    assert ask(GOOD) == ["好"]


@pytest.mark.parametrize(
    ("reply", "text"),
    [
        (chat_reply([{"type": "text", "text": "很"}, {"type": "text", "text": "好"}]), "很好"),
        (
            chat_reply([{"type": "thinking", "thinking": "嗯"}, {"type": "text", "text": "好"}]),
            "好",
        ),
        (chat_reply("\n<think>嗯</think>\n\n好"), "好"),
        (chat_reply("嗯</think>好"), "好"),
        (chat_reply("好", reasoning_content="嗯"), "好"),
        (chat_reply("Write <think>x</think> first.", "eos_token"), "Write <think>x</think> first."),
        (chat_reply("好\ud83d"), "好?"),
        (b"\xef\xbb\xbf\n\n" + WHOLE, "好"),
    ],
)
def test_the_answer_is_read_without_its_reasoning_and_cached(ask, served, reply, text):
    assert ask(reply) == ask(reply) == [text]
    assert len(served.asked) == 1
    has_reasoned = "嗯" in str(reply)
    assert ask.audit.counts == ({"left_out/reasonings": 1} if has_reasoned else {})


@pytest.mark.parametrize(
    "first",
    [
        (503, b""),
        (429, error("Slow down."), {"Retry-After": "soon"}),
        error("Upstream failed.", code=502),
        error("The engine is overloaded.", type="server_error"),
        (200, WHOLE[:30], {"Content-Length": len(WHOLE)}),
        chat_reply("先", "abort"),
    ],
)
def test_a_passing_fault_is_asked_again(ask, first):
    assert ask(first, GOOD) == ["好"]
    assert not ask.audit.counts


@pytest.mark.parametrize(
    "header", [lambda: "7", lambda: "6.5", lambda: formatdate(time.time() + 7.5, usegmt=True)]
)
def test_retry_after_is_waited_for_and_the_user_is_told(ask, monkeypatch, header):
    waits = []
    monkeypatch.setattr(Endpoint, "_wait", lambda _, seconds: waits.append(seconds))
    assert ask(*[(429, error("Slow down."), {"Retry-After": header()})] * 5, GOOD) == ["好"]
    assert 4 < max(waits) < 8
    (notice,) = [one for one in ask.told if isinstance(one, Notice)]
    assert notice.is_urgent
    assert "Slow down." in notice.text


def test_no_request_is_sent_during_the_wait(ask, served):
    times = []

    def answer(_):
        times.append(time.monotonic())
        return GOOD if times[1:] else (429, b"", {"Retry-After": "0.2"})

    served.answer = answer
    assert ask() == ["好"]
    assert times[1] - times[0] >= 0.2


@pytest.mark.parametrize(
    ("reply", "kind", "words", "asked"),
    [
        ((404, {"object": "error", "message": "No model m."}), BadInput, "404: No model m", 1),
        ((422, {"error": "Bad top_k.", "error_type": "validation"}), BadInput, "Bad top_k", 1),
        ((422, {"detail": [{"loc": ["body", "n"], "msg": "Odd"}]}), BadInput, r"Odd \(body.n", 1),
        ((400, [error("No such field.")]), BadInput, "No such field", 1),
        (error("余额查询失败"), BadInput, "no completion: 余额查询失败", 1),
        (b"<!doctype html><style>p{}</style><p>Sign in</p>", BadInput, "completion: Sign in", 1),
        (b"<p>Docs: the context window</p>", BadInput, "no completion: Docs", 1),
        ((307, b"", {"Location": "/elsewhere"}), BadInput, "status 307", 1),
        ((429, error("Over.", code="insufficient_quota")), RunFailed, "out of credit: Over", 1),
        ((402, error("Pay.")), RunFailed, "out of credit: Pay", 1),
        ((429, error("Later."), {"Retry-After": 3600}), RunFailed, "3,600 s.*Later.*300 s", 1),
        ((502, b"<html><h1>Bad \x1b Gateway</h1></html>"), RunFailed, "502: Bad.{1,3}Gateway", 4),
        ((503, error("Loading model"), {"Retry-After": 0}), RunFailed, "Loading model", 11),
    ],
)
def test_a_refusal_gives_the_servers_reason(ask, served, reply, kind, words, asked):
    with pytest.raises(kind, match=words):
        ask(reply)
    assert len(served.asked) == asked


def test_a_key_that_the_server_repeats_is_hidden(ask, served, monkeypatch):
    monkeypatch.setenv("SOME_KEY", "sk-01\n")
    with pytest.raises(BadInput, match=r"Wrong key \*\*\*\."):
        ask((401, error("Wrong key sk-01.")))
    assert served.asked[0].key == "Bearer sk-01"


def test_the_limit_is_renamed_and_the_seed_dropped_for_a_server_that_asks(ask, served):
    renaming = error("Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
    assert ask((400, renaming), (400, error('Unknown name "seed"')), GOOD) == ["好"]
    assert served.asked[-1].body.keys() == {"model", "messages", "max_completion_tokens"}
    assert ask.audit.counts == {"changed/requests": 1}


def test_only_sound_entries_of_the_first_releases_cache_are_used(ask, served, tmp_path):
    old = {"a": '"旧"', "b": '""', "c": "null", "d": '"<think>嗯"', "e": '"cut', "f": "[1]"}
    for question, text in old.items():
        name = key_of(served.url, {"model": "m", **body_of(question)})
        (tmp_path / f"{name}.json").write_text(text, "utf-8")
    assert ask(GOOD, questions=list(old)) == ["旧", *["好"] * 5]
    assert ask.audit.counts == {"guessed/old_replies": 1}


def test_every_question_gets_its_own_reply_or_is_counted(ask, served):
    draw = random.Random(5)
    fates = {str(n): draw.choice([None, draw.choice(UNUSABLE)]) for n in range(60)}

    def answer(body):
        question = body["messages"][0]["content"]
        return fates[question][1] if fates[question] else chat_reply(f"re {question}")

    served.answer = answer
    assert ask(questions=list(fates)) == [None if fates[n] else f"re {n}" for n in fates]
    assert ask.audit.counts == Counter(f"left_out/{one[0]}" for one in fates.values() if one)
