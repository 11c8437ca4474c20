import json
from pathlib import Path

import pytest
import torch

from rig.exams import QUESTIONS, Plain, save_model, sit
from rig.servers import chat_reply, openai_server
from seatrial.compose import compose
from seatrial.compose.requests import requests_for
from seatrial.core.errors import BadInput, RunFailed
from seatrial.core.updates import Notice
from seatrial.evaluation.job import UNREAD, Item, Question, Subject, Task
from seatrial.evaluation.served_exam import KEY_VARIABLE
from seatrial.evaluation.spec import EvalSpec
from seatrial.launch.spec import Cluster
from seatrial.stages.evaluate import evaluate
from seatrial.trial.baseline import check_against_baseline
from seatrial.trial.folder import RunIdentity
from seatrial.trial.steps import final_exam

ASKED = [*QUESTIONS[2:4], Question(id="e", text="天", options=tuple("甲乙丙丁戊"), answer="E")]
TOO_LONG = (400, {"message": "This model's maximum context length is 64 tokens."})


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("served") / "model", "gpt2")


@pytest.fixture(scope="module")
def server_of(model):
    """The tiny model under transformers, answering in the form of vLLM or of llama.cpp."""
    plain = Plain(model)
    names = [plain.tokenizer.decode([token]) for token in range(300)]

    @torch.inference_mode()
    def answer(kind, body):
        prompt, size = body["prompt"], body.get("logprobs")
        if not size:
            return text_reply(plain.continued(prompt, body["max_tokens"]), "length")
        if size > 20 and kind == "vllm":
            return 400, {"message": "Requested sample logprobs, greater than max allowed: 20"}
        tokens = plain.tokenizer.encode(prompt)
        table = plain.model(torch.tensor([tokens])).logits[0].log_softmax(-1)
        values, best = (one.tolist() for one in table[-1].topk(min(size, 300)))
        top = [{"token": names[n], "logprob": x} for n, x in zip(best, values, strict=True)]
        if kind == "llama.cpp":
            return text_reply(names[best[0]], "length", {"content": [{"top_logprobs": top}]})
        echoed = tokens if body.get("echo") else []
        own = [table[at - 1, token].item() if at else None for at, token in enumerate(echoed)]
        logprobs = {
            "tokens": [names[token] for token in (*echoed, best[0])],
            "token_logprobs": [*own, values[0]],
            "top_logprobs": [{one["token"]: one["logprob"] for one in top}],
        }
        return text_reply(names[best[0]], "length", logprobs)

    return lambda kind: lambda body: answer(kind, body)


@pytest.fixture
def served(tmp_path):
    with openai_server(None) as server:

        def sit_there(answer, exam=ASKED, **settings):
            if not isinstance(exam, Task):
                names = {"handle": "s", "name": "天文", "category": None}
                exam = [Subject(**names, examples=QUESTIONS[:2], questions=exam)]
            server.answer, told = answer, []
            usual = {"endpoint": server.url, "model": "m", "shots": 2, "cloze": False}
            spec = EvalSpec(**usual | {"requests": 2} | settings)
            found = evaluate(spec, exam, Path(), Cluster(), tmp_path, told.append)
            server.metrics, server.environment = found.metrics, found.environment
            server.notices = " ".join(one.text for one in told if isinstance(one, Notice))
            return list(map(json.loads, found.files["eval/predictions"].read_bytes().splitlines()))

        server.sit = sit_there
        yield server


def text_reply(text, finish_reason="stop", logprobs=None):
    return {"choices": [{"text": text, "finish_reason": finish_reason, "logprobs": logprobs}]}


def listing(top):
    return text_reply(next(iter(top)), "length", {"top_logprobs": [top]})


def predictions(rows):
    return [row["prediction"] for row in rows]


@pytest.mark.parametrize("kind", ["vllm", "llama.cpp"])
def test_a_served_model_answers_as_it_does_here(model, server_of, served, kind):
    rows = served.sit(server_of(kind), rotations=True, cloze=True)
    for row, local in zip(rows, sit(model, ASKED, rotations=True), strict=True):
        for name in ("prompt", "prediction", "rotations", "shots"):
            assert row[name] == getattr(local, name)
        listed = {letter: local.logprobs[letter] for letter in row["logprobs"]}
        assert row["logprobs"] == pytest.approx(listed, abs=1e-3)
        if kind == "vllm":
            assert row["cloze_logprobs"] == pytest.approx(local.cloze_logprobs, abs=1e-3)
            assert row["cloze_prediction"] == local.cloze_prediction
            assert row["answer_bytes"] == local.answer_bytes
    assert served.metrics["eval/served/logprobs"] == len(ASKED)
    assert ("eval/cloze_accuracy" in served.metrics) == (kind == "vllm")
    assert ("no cloze" in served.notices) == (kind != "vllm")


@pytest.mark.parametrize("kind", ["classification", "generation"])
def test_a_served_model_does_a_task_as_it_does_here(model, server_of, served, kind):
    labels = ["天", "洪荒"] if kind == "classification" else [""]
    items = [
        Item(id=one.id, texts={x: f"这是{x}：{one.text}" for x in labels}, answers=["天"])
        for one in ASKED
    ]
    task = Task(
        name="t", kind=kind, examples=["例。\n"], items=items, stop=["\n"], max_new_tokens=3
    )
    for row, local in zip(served.sit(server_of("vllm"), task), sit(model, task=task), strict=True):
        assert (row["prompt"], row["prediction"]) == (local.prompt, local.prediction)
        assert row["is_right"] == local.is_right
        assert (row["perplexities"] or {}) == pytest.approx(local.perplexities or {}, rel=1e-3)


def test_a_list_of_five_settles_the_answer_and_its_gaps_are_counted(served):
    def mindie(body):
        if body["logprobs"] > 5:
            return 424, {"error": "logprobs should be in range [0, 5], got 20."}
        return listing({" A": -0.5, "C": -1.5, "B": -2.0, "D": -9999.0, "\n": None})

    rows = served.sit(mindie, requests=1)
    assert [row["logprobs"] for row in rows] == [{"C": -1.5, "B": -2.0}] * 3
    assert predictions(rows) == ["C"] * 3
    assert served.metrics["eval/served/unlisted_letters"] == 3
    assert [one.body["logprobs"] for one in served.asked] == [20, 5, 5, 5]


@pytest.mark.parametrize(("token", "guessed"), [(" B", None), ("▁B", None), ("B", 3)])
def test_a_letter_that_lost_its_space_is_read_and_counted(served, token, guessed):
    rows = served.sit(lambda _: listing({token: -0.1}), protocol="lm_eval")
    assert predictions(rows) == ["B"] * 3
    assert served.metrics.get("eval/served/guessed/spacing") == guessed


def test_llama_cpp_is_made_to_list_tokens_when_its_own_is_part_of_a_character(served):
    rows = served.sit(
        lambda body: listing({"D": -3}) if "grammar" in body else text_reply("\ufffd")
    )
    assert predictions(rows) == ["D"] * 3


@pytest.mark.parametrize("refuses", [False, True])
def test_without_log_probabilities_the_written_answer_counts(served, refuses):
    def answer(body):
        if refuses and "logprobs" in body:
            return 424, {"error": "logprobs is not supported in dmi mode"}
        return text_reply("不知道" if "戊" in body["prompt"] else "A\n\n下一题的答案是B")

    assert predictions(served.sit(answer)) == ["A", "A", UNREAD]
    assert served.environment["exam_served"] == "generated"
    assert served.metrics["eval/unstated_answers"] == 1
    assert served.metrics["eval/accuracy"] == pytest.approx(2 / 3)
    assert "eval/letter_mass" not in served.metrics


def test_a_refusal_halfway_does_not_change_the_method(served):
    def answer(body):
        is_refused = "戊" in body["prompt"] and "logprobs" in body
        return (400, {"message": "Bad request"}) if is_refused else listing({"A": -1.0})

    with pytest.raises(BadInput, match="Bad request"):
        served.sit(answer, requests=1)


def test_several_right_answers_are_read_from_the_text(served):
    question = ASKED[2].model_copy(update={"answer": "BE", "several": True})
    assert predictions(served.sit(lambda _: text_reply("E、B"), [question])) == ["BE"]
    assert served.metrics["eval/accuracy"] == 1


def test_a_chain_of_thought_ends_where_the_examples_do(served):
    def answer(body):
        if "logprobs" in body:
            assert body["prompt"].endswith("还没想好\n所以答案是")
            return listing({"E": -1.0})
        invented = "\n所以答案是B。\n\n另一题\nA. 1\nB. 2\n答案：所以答案是C。"
        return text_reply("还没想好" if "戊" in body["prompt"] else invented, "length")

    assert predictions(served.sit(answer, cot=True)) == ["B", "B", UNREAD]
    rows = served.sit(answer, cot=True, guess_unstated=True)
    assert [(x["prediction"], x["stated"], x["cut_off"]) for x in rows[1:]] == [
        ("B", True, False),
        ("E", False, True),
    ]


def test_a_chat_model_that_must_think_is_given_room_and_only_its_answer_is_read(served):
    def answer(body):
        if body["messages"][0]["role"] == "system":
            return 400, {"error": {"message": "System role not supported"}}
        if body["max_tokens"] > 1000:
            return chat_reply("答案是 D", reasoning_content="答案是A？再想想")
        reply = chat_reply("答案是A", "length")
        top = [{"token": "答案", "logprob": -0.01}, {"token": "A", "logprob": -12.0}]
        reply["choices"][0]["logprobs"] = {"content": [{"top_logprobs": top}]}
        return reply

    assert predictions(served.sit(answer, chat=True)) == ["D"] * 3
    assert served.metrics["eval/served/changed/headers"] == 3
    assert {one.path for one in served.asked} == {"/v1/chat/completions"}
    assert served.asked[-1].body["chat_template_kwargs"] == {"enable_thinking": False}


def test_a_long_prompt_loses_examples_and_then_only_its_own_mark(served):
    def answer(body):
        is_long = body["prompt"].count("答案：") > 2 or "戊" in body["prompt"]
        return TOO_LONG if is_long else listing({"A": -1.0})

    rows = served.sit(answer)
    assert [(row["prediction"], row["shots"]) for row in rows] == [("A", 1), ("A", 1), (UNREAD, 0)]
    assert served.metrics["eval/served/left_out/too_long"] == 1
    assert served.metrics["eval/accuracy"] == pytest.approx(2 / 3)
    assert "1 of 3 questions lack a usable reply" in served.notices


def test_a_second_attempt_asks_only_what_had_no_usable_reply(served):
    def answer(body):
        return text_reply("E", "abort") if "戊" in body["prompt"] else listing({"A": -1.0})

    with pytest.raises(RunFailed, match=r"1 of 3 .* broke off, such as s e"):
        served.sit(answer, strict=True)
    served.asked.clear()
    assert predictions(served.sit(lambda _: listing({"E": -1.0}))) == ["A", "A", "E"]
    assert (len(served.asked), served.metrics["eval/resumed_questions"]) == (1, 2)


@pytest.mark.parametrize(
    ("reply", "kind", "words"),
    [
        (text_reply(""), RunFailed, "3 of 3 questions got no usable reply"),
        ((404, {"detail": "Not Found"}), BadInput, "Not Found.* set eval.chat=true"),
        ((401, {"error": "Unauthorized"}), BadInput, f"Unauthorized.*{KEY_VARIABLE}"),
    ],
)
def test_a_server_that_answers_nothing_gives_no_score(served, reply, kind, words):
    with pytest.raises(kind, match=words):
        served.sit(lambda _: reply)


def test_without_echo_a_label_is_written_if_it_comes_last(served):
    def task(form):
        items = [
            Item(id=x, texts={y: form.format(x, y) for y in ("好", "好坏参半")}, answers=["好"])
            for x in "甲乙丙"
        ]
        return Task(name="t", kind="classification", examples=[], items=items)

    def answer(body):
        return text_reply(
            {"甲：": "好。", "乙：": "好坏参半", "丙：": "嗯"}.get(body["prompt"], "嗯")
        )

    assert predictions(served.sit(answer, task("{}：{}。"))) == ["好", "好坏参半", UNREAD]
    assert served.metrics["eval/served/left_out/unlabelled"] == 1
    with pytest.raises(BadInput, match="Put the label last"):
        served.sit(answer, task("{1}：{0}"))


def test_the_command_needs_no_weights_and_keeps_the_key_out_of_its_files(
    served, tmp_path, monkeypatch
):
    monkeypatch.setenv(KEY_VARIABLE, "sk-served")
    (exam := tmp_path / "sums.csv").write_text("question,A,B,C,D,answer\n1+1,1,2,3,4,B\n")
    served.answer = lambda _: listing({"B": -0.1})
    own = [f"eval.endpoint={served.url}", f"eval.path={exam}", "eval.shots=0"]
    (request,) = requests_for("eval", [*own, "eval.model=team/name", f"out={tmp_path / 'out'}"])
    check_against_baseline(request)
    assert RunIdentity.of(request).settings["eval.endpoint"] == served.url
    assert final_exam(request, None, request.out, print).metrics["eval/accuracy"] == 1
    assert {(one.key, one.body["model"]) for one in served.asked} == {
        ("Bearer sk-served", "team/name")
    }
    assert not any(b"sk-served" in file.read_bytes() for file in request.out.rglob("*.json*"))
    with pytest.raises(BadInput, match="needs the served name"):
        compose(own)
