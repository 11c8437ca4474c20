"""An exam as a worker gets it: multiple-choice questions or a template's task, and the answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from seatrial.core.shape import Shape
from seatrial.core.spec import Count, CountOrZero, Dtype, Record, Spec

Letter = Literal["A", "B", "C", "D"]
LETTERS: tuple[Letter, ...] = ("A", "B", "C", "D")

# Each part computes its examples again, and an interruption loses the part in hand.
_SCORED_A_PART, _GENERATED_A_PART = 128, 32


class Question(Record):
    id: str
    text: str
    options: tuple[str, str, str, str]
    answer: Letter | None
    explanation: str | None = None

    def rotated(self, by: int) -> "Question":
        """Option `by` comes first."""
        answer = self.answer and LETTERS[LETTERS.index(self.answer) - by]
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
    """Whether the reasoning named its answer. If not, the likeliest letter after it stands."""
    rotations: list[Letter] | None = None
    """The option that was chosen under each rotation, by its original letter."""


def best_letter(scores: Sequence[float]) -> Letter:
    return max(zip(LETTERS, scores, strict=True), key=lambda pair: pair[1])[0]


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
