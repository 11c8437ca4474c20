"""Exams of a model whose replies are scripted, a token a byte."""

from pathlib import Path

import pytest
import torch

from seatrial.evaluation.caveats import caveats_of
from seatrial.evaluation.job import Item, Prompting, Question, ScoreJob, Subject, Task
from seatrial.evaluation.language_model import LanguageModel
from seatrial.evaluation.scoring import QuestionScorer, answer_items
from seatrial.stages.evaluate import metrics_of

END = 256
RIVERS = ("长江", "黄河", "淮河", "珠江")


def scripted(cue, reply, chat=None, lead=9.0):
    """After the last `cue` it writes `reply`. Off that track it likes B best, by `lead`."""

    def logits_after(text):
        logits, written = torch.zeros(END + 1), text.rpartition(cue.encode())[2]
        logits[ord("B")] = lead
        if cue.encode() in text and reply.encode().startswith(written):
            logits[[*reply.encode(), END][len(written)]] = 20
        return logits

    def read(row):
        tokens = torch.cat([*(past.flatten() for past, _ in row.past), row.tokens])
        seen = (tokens[: n + 1] if row.mask is None else tokens[row.mask[n]] for n in row.reads)
        kept = tokens.view(1, 1, -1, 1)
        return torch.stack([logits_after(bytes(one.tolist())) for one in seen]), [(kept, kept)]

    return LanguageModel(
        context=2000,
        device=torch.device("cpu"),
        encode=lambda texts, _: [[*text.encode()] for text in texts],
        decode=lambda tokens: bytes(tokens).decode(errors="replace"),
        opening=[],
        ends=frozenset([END]),
        read=read,
        chat=chat,
    )


def question(answer="B", options=RIVERS, **more):
    return Question(
        id=f"{answer}{len(options)}", text="哪条？", options=options, answer=answer, **more
    )


def sit(lm, questions, precision="fp32", **prompting):
    subject = Subject(handle="s", name="地理", category=None, examples=[], questions=questions)
    job = ScoreJob(
        name="eval",
        model=Path(),
        subjects=[subject],
        prompting=Prompting(shots=0, subject_names="chinese", **prompting),
        precision=precision,
        batch_tokens=512,
        answers=Path(),
    )
    answers = QuestionScorer(job, lm, lambda: None).answers(subject, questions)
    notices = [x.notice(len(answers)) for x in caveats_of(job, answers) if x.places]
    return answers, metrics_of(job, answers), " ".join(notices)


def opens_thinking(turns, **_):
    return f"[user]{turns[-1]['content']}[bot]<think>\n"


def may_think(turns, enable_thinking=True):
    return f"[user]{turns[-1]['content']}[bot]" + "<think></think>" * (not enable_thinking)


@pytest.mark.parametrize(
    ("reply", "prediction"),
    [
        (r"所以答案是A。可是不够长，得 $\boxed{D}$", "D"),
        ("看看：\n\n逐项：\nA. 长江 长\nB. 黄河 黄\n答案：A", "A"),
        ("想不出。\n\n哪座山？\nA. 泰山\nB. 华山\n答案：B", "?"),
        ("想不出。", "?"),
    ],
)
def test_the_last_stated_answer_counts_and_none_is_wrong_though_b_is_likeliest(reply, prediction):
    (answer,), metrics, _ = sit(scripted("\n1.", reply), [question()], reasoning_tokens=99)
    assert (answer.prediction, metrics["eval/accuracy"]) == (prediction, 0)
    assert metrics["eval/unstated_answers"] == (prediction == "?")


@pytest.mark.parametrize(
    ("chat", "cue", "opening"), [(opens_thinking, "<think>\n", ""), (may_think, "[bot]", "<think>")]
)
def test_thinking_gets_more_tokens_and_if_cut_off_is_no_answer(chat, cue, opening):
    lm = scripted(cue, f"{opening}Answer: B. Or is it? No.</think>**C**", chat)
    (whole,), *_ = sit(lm, [question()], chat=True, reasoning_tokens=20, thinking_tokens=99)
    (cut,), metrics, notices = sit(lm, [question()], chat=True, reasoning_tokens=20)
    assert (whole.prediction, whole.cut_off, cut.prediction) == ("C", False, "?")
    assert metrics["eval/cut_off_replies"] == 1
    assert "cut off by max_new_tokens, or by the model's context. For example: s B4" in notices


@pytest.mark.parametrize(
    ("chat", "ending", "closed"),
    [(opens_thinking, "<think>\n\n</think>\n\n", 1), (may_think, "<think></think>", None)],
)
def test_a_letter_is_never_scored_inside_a_think_block(chat, ending, closed):
    (answer,), metrics, _ = sit(scripted(ending, "D", chat), [question()], chat=True)
    assert (answer.prediction, metrics.get("eval/closed_think_blocks")) == ("D", closed)


def test_several_answers_are_right_only_as_the_exact_set():
    asked = [question(key, several=True) for key in ("AC", "A", "ACD", "BD")]
    answers, metrics, _ = sit(scripted("答案：", "C、A"), asked)
    assert {one.prediction for one in answers} == {"AC"}
    assert "不定项选择题" in answers[0].prompt
    # The best blind guess ticks two of the four, and is right in one of six such questions.
    assert (metrics["eval/accuracy"], metrics["eval/chance"]) == pytest.approx((1 / 4, 2 / 6 / 4))
    assert "eval/cloze_accuracy" not in metrics


def test_each_question_has_its_own_letters_rotations_and_chance():
    asked = [
        question("J", tuple("甲乙丙丁戊己庚辛壬癸"), passage="天干。"),
        question("B", ("是", "否")),
    ]
    (ten, two), metrics, _ = sit(scripted("答案：", "J"), asked, rotations=True)
    assert "\n\n天干。\n哪条？\nA. 甲\n" in ten.prompt
    assert ten.prompt.endswith("J. 癸\n答案：")
    assert (ten.rotations, two.rotations) == ([*"JABCDEFGHI"], [*"BA"])
    assert (len(ten.cloze_logprobs), [*two.logprobs]) == (10, [*"AB"])
    assert metrics["eval/accuracy"] == 1
    assert metrics["eval/chance"] == metrics["eval/rotated_accuracy"] == pytest.approx(0.3)


@pytest.mark.parametrize(
    ("precision", "lead", "ties"),
    [("bf16", 0.125, 1), ("bf16", 1, 0), ("fp16", 0.125, 0), ("fp32", 0, None)],
)
def test_near_ties_are_counted_in_half_precision(precision, lead, ties):
    _, metrics, notices = sit(scripted("none", "", lead=lead), [question()], precision)
    assert (metrics.get("eval/near_ties"), "near ties" in notices) == (ties, bool(ties))


def test_a_repeated_question_is_counted():
    _, metrics, notices = sit(scripted("none", ""), [question(), question("C", RIVERS[::-1])])
    assert (metrics["eval/repeated_questions"], "For example: s C4" in notices) == (1, True)


def test_a_tasks_answer_follows_the_thinking():
    items = [Item(id="0", texts={"": "答："}, answers=["黄河"])]
    task = Task(
        name="t", kind="generation", examples=[], items=items, stop=["\n"], max_new_tokens=9
    )
    lm = scripted("答：", "<think>\n长江？\n</think>\n黄河\n问：")
    found = [answer_items(task, items, lm, 99, lambda: None, more)[0] for more in (99, 0)]
    assert [(one.prediction, one.cut_off) for one in found] == [("黄河", False), ("", True)]
