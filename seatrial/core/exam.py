"""Multiple-choice questions, their prompts, and a model's answers."""

import re
from collections.abc import Sequence
from typing import Literal

from seatrial.core.spec import Record

Letter = Literal["A", "B", "C", "D"]
LETTERS: tuple[Letter, ...] = ("A", "B", "C", "D")

_BLANK_AT_END = re.compile(r"(?<!_)_{2,}[。．.\s]*\Z")


class Question(Record):
    id: str
    text: str
    options: tuple[str, str, str, str]
    answer: Letter | None


class Subject(Record):
    handle: str
    name: str
    category: str | None
    examples: list[Question]
    questions: list[Question]


class Prompting(Record):
    shots: int
    subject_names: Literal["chinese", "handle"]


class Prediction(Record):
    subject: str
    id: str
    prompt: str
    prediction: Letter
    answer: Letter | None
    logprobs: dict[Letter, float]
    shots: int
    """The examples that fitted the model's context."""
    truncated: bool
    """The prompt lost its beginning even with no example."""
    cloze_prediction: Letter
    cloze_logprobs: dict[Letter, float]


def letter_prompt(subject: Subject, question: Question, prompting: Prompting, shots: int) -> str:
    """C-Eval's answer-only prompt. The letter follows it with no space."""
    name = subject.name if prompting.subject_names == "chinese" else subject.handle
    header = f"以下是中国关于{name}考试的单项选择题，请选出其中的正确答案。\n\n"
    examples = "".join(f"{_asked(shot)}{shot.answer}\n\n" for shot in subject.examples[:shots])
    return header + examples + _asked(question)


def cloze_prompt(question: Question) -> str:
    """What an option's own text follows: the sentence up to a final blank, else the question."""
    return (
        _BLANK_AT_END.sub("", question.text)
        if _ends_in_blank(question)
        else f"{question.text}\n答案："
    )


def best_letter(scores: Sequence[float]) -> Letter:
    return max(zip(LETTERS, scores, strict=True), key=lambda pair: pair[1])[0]


def _ends_in_blank(question: Question) -> bool:
    blank = _BLANK_AT_END.search(question.text)
    # With an earlier blank too, the option would not follow on from the sentence.
    return blank is not None and blank.start() > 0 and "__" not in question.text[: blank.start()]


def _asked(question: Question) -> str:
    options = "".join(f"\n{x}. {text}" for x, text in zip(LETTERS, question.options, strict=True))
    return f"{question.text}{options}\n答案："
