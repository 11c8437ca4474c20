"""An exam as a worker gets it: multiple-choice questions or a template's task, and the answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from string import ascii_uppercase
from typing import Literal

from seatrial.core.shape import Shape
from seatrial.core.spec import Count, CountOrZero, Dtype, Record, Spec

Letter = str
"""An option's letter. Several right answers are their sorted letters, such as `ABD`."""
LETTERS: tuple[Letter, ...] = ("A", "B", "C", "D")
"""Of the usual four options. A question has its own `letters`."""
ALL_LETTERS = tuple(ascii_uppercase)
UNREAD = "?"
"""The prediction of a reply that states no answer. It is never right."""

# Each part computes its examples again, and an interruption loses the part in hand.
_SCORED_A_PART, _GENERATED_A_PART = 128, 32


class Question(Record):
    id: str
    text: str
    options: tuple[str, ...]
    answer: Letter | None
    explanation: str | None = None
    passage: str = ""
    several: bool = False
    """More than one option may be right, and only the exact set counts."""

    @property
    def letters(self) -> tuple[Letter, ...]:
        return ALL_LETTERS[: len(self.options)]

    @property
    def with_passage(self) -> str:
        return f"{self.passage}\n{self.text}" if self.passage else self.text

    @property
    def right_options(self) -> list[str]:
        return [self.options[ALL_LETTERS.index(letter)] for letter in self.answer or ""]

    def shifted(self, answer: Letter, by: int) -> Letter:
        """Each letter moves on by so many places, and the last is followed by the first."""
        if answer == UNREAD:
            return answer
        letters = self.letters
        return "".join(sorted(letters[(letters.index(x) + by) % len(letters)] for x in answer))

    def rotated(self, by: int) -> "Question":
        """Option `by` comes first."""
        answer = self.answer and self.shifted(self.answer, -by)
        return self.model_copy(
            update={"options": self.options[by:] + self.options[:by], "answer": answer}
        )


class Subject(Record):
    handle: str
    name: str
    category: str | None
    examples: list[Question]
    questions: list[Question]


class Prompting(Record):
    shots: int
    subject_names: Literal["chinese", "handle"]
    exam: Literal["ceval", "cmmlu", "mmlu"] = "ceval"
    protocol: Literal["official", "lm_eval"] = "official"
    chat: bool = False
    reasoning_tokens: int = 0
    """Above 0, the model reasons for up to this long before it answers."""
    thinking_tokens: int = 0
    """The limit instead, if it is higher, for a reply that has a think block."""
    guess_unstated: bool = False
    rotations: bool = False
    cloze: bool = True


class Prediction(Record):
    subject: str
    id: str
    prompt: str
    prediction: Letter
    answer: Letter | None
    logprobs: dict[Letter, float]
    delimiter: str = ""
    """What stands between the prompt and the letter."""
    shots: int
    """The examples that fitted the model's context."""
    truncated: bool
    """The prompt lost its beginning even with no example."""
    cloze_prediction: Letter | None = None
    cloze_logprobs: dict[Letter, float] | None = None
    answer_logprob: float | None = None
    answer_bytes: int | None = None
    """Of the right option's text, with any of the prompt that is in its first token."""
    reasoning: str | None = None
    stated: bool | None = None
    """Whether the reply named its answer, where it had to write one."""
    cut_off: bool = False
    """The reply reached the limit of new tokens."""
    closed_thinking: bool = False
    """The chat template opened a think block, which was closed before the answer."""
    rotations: list[Letter] | None = None
    """The option that was chosen under each rotation, by its original letter."""


def best_letter(scores: Sequence[float]) -> Letter:
    return max(zip(ALL_LETTERS, scores, strict=False), key=lambda pair: pair[1])[0]


class Item(Record):
    id: str
    texts: dict[str, str]
    """By label. Generation has one, the prompt, under an empty label."""
    answers: list[str]


class Task(Record):
    name: str
    kind: Literal["classification", "generation"]
    examples: list[str]
    items: list[Item]
    stop: list[str] = []
    max_new_tokens: int = 0


class TaskPrediction(Record):
    subject: str
    id: str
    prompt: str
    prediction: str
    answers: list[str]
    shots: int
    truncated: bool
    perplexities: dict[str, float] | None = None
    is_right: bool | None = None
    f1: float | None = None
    cut_off: bool = False


class CheckpointOrigin(Spec):
    """What a checkpoint needs from its run, to be scored on an exam."""

    shape: Shape
    context: Count
    tokenizer: Path


@dataclass(frozen=True)
class Part:
    """Some questions of one subject, which one rank answers together."""

    subject: int
    places: range
    file: Path


class ScoreJob(Spec):
    kind: Literal["score"] = "score"
    name: str
    model: Path
    origin: CheckpointOrigin | None = None
    subjects: list[Subject]
    task: Task | None = None
    prompting: Prompting
    precision: Dtype = "fp32"
    shard: bool | None = None
    batch_tokens: Count
    answers: Path
    """The folder of the parts' files."""
    ranks: Count = 1

    @property
    def parts(self) -> list[Part]:
        sizes = (
            [len(self.task.items)] if self.task else [len(one.questions) for one in self.subjects]
        )
        each = _GENERATED_A_PART if self.task or self.prompting.reasoning_tokens else _SCORED_A_PART
        return [
            Part(n, range(start, min(size, start + each)), self.answers / f"{n}-{start}.jsonl")
            for n, size in enumerate(sizes)
            for start in range(0, size, each)
        ]

    @property
    def size(self) -> int:
        return sum(len(part.places) for part in self.parts)


class TrainingExam(Spec):
    job: ScoreJob
    tokenizer: Path
    folder: Path
    every: CountOrZero = 0
    """It is also scored at the last step."""

    def held_in(self, folder: Path) -> "TrainingExam":
        return self.model_copy(update={"folder": folder.absolute()})

    def at(self, step: int) -> ScoreJob:
        places = {"model": self.folder / "model", "answers": self.folder / f"step-{step}"}
        return self.job.model_copy(update=places)
