"""What makes an exam's score mean less than it seems to: counted, each with an example."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from seatrial.core.messages import tr
from seatrial.evaluation.job import Prediction, ScoreJob, TaskPrediction
from seatrial.evaluation.multiple_choice import known_subjects
from seatrial.evaluation.questions import identity_of

# Two steps of a logit between 16 and 32, which has 8 bits in bf16 and 11 in fp16.
_TIE_WITHIN = {"bf16": 2 * 2.0**-3, "fp16": 2 * 2.0**-6}
# The published exams repeat a few questions, which their users can do nothing about.
_USUAL_REPEATS = 0.05
_LOST = ("bad_rows", "unread_files", "changed_copies", "sheets", "unanswered")


@dataclass(frozen=True)
class Caveat:
    name: str
    words: str
    """They follow "3 of 20"."""
    places: list[str]
    is_shown: bool = True

    def notice(self, questions: int) -> str:
        counted = tr("{} of {} {}", len(self.places), questions, self.words)
        return tr("{} For example: {}", counted, self.places[0])


def lost_from_exam(metrics: Mapping[str, float]) -> str | None:
    """The metric that counts what was left out of a run's exam, if that may be questions."""
    return next((name for x in _LOST if metrics.get(name := f"eval/left_out/{x}")), None)


def caveats_of(job: ScoreJob, answers: Sequence[Prediction | TaskPrediction]) -> Iterator[Caveat]:
    """Those that this way of asking can have, even if it had none."""

    def places(some: Iterator[Prediction | TaskPrediction]) -> list[str]:
        return [f"{one.subject} {one.id}" for one in some]

    offered = {one.handle: len(one.examples) for one in job.subjects}
    offered |= {job.task.name: len(job.task.examples)} if job.task else {}
    yield Caveat(
        "shortened_prompts",
        tr("prompts lost examples to fit the model's context."),
        places(x for x in answers if x.shots < min(job.prompting.shots, offered[x.subject])),
    )
    yield Caveat(
        "truncated_prompts",
        tr("prompts were cut to fit the model's context."),
        places(one for one in answers if one.truncated),
    )
    lettered = [one for one in answers if isinstance(one, Prediction)]
    if written := [one for one in lettered if one.stated is not None]:
        yield Caveat(
            "unstated_answers",
            tr("reasonings named no answer, so the likeliest letter stands.")
            if job.prompting.guess_unstated
            else tr("replies stated no answer, and count as wrong."),
            places(one for one in written if not one.stated),
        )
    if written or (job.task and job.task.kind == "generation"):
        yield Caveat(
            "cut_off_replies",
            tr("replies were cut off by max_new_tokens, or by the model's context."),
            places(one for one in answers if one.cut_off),
        )
    if closed := places(one for one in lettered if one.closed_thinking):
        words = tr(
            "prompts had their think block closed. To let the model think, set eval.cot=true."
        )
        yield Caveat("closed_think_blocks", words, closed)
    if within := _TIE_WITHIN.get(job.precision):
        yield Caveat(
            "near_ties",
            tr(
                "answers are near ties, which {} can turn either way. Set eval.precision=fp32.",
                job.precision,
            ),
            places(one for one in answers if _lead_of(one) <= within),
        )
    if repeats := [*_repeats(job)]:
        is_published = {*offered} <= known_subjects(job.prompting.exam).keys()
        is_usual = is_published and len(repeats) < _USUAL_REPEATS * len(answers)
        words = tr("questions repeat an earlier one, and count again.")
        yield Caveat("repeated_questions", words, repeats, not is_usual)


def _lead_of(answer: Prediction | TaskPrediction) -> float:
    """Of the likeliest option over the next, in nats. A written answer has no such thing."""
    if isinstance(answer, TaskPrediction):
        scores = [-math.log(one) for one in (answer.perplexities or {}).values()]
    else:
        scores = [*answer.logprobs.values()] if answer.stated is None else []
    *_, second, first = sorted([-math.inf, -math.inf, *scores])
    return first - second if len(scores) > 1 else math.inf


def _repeats(job: ScoreJob) -> Iterator[str]:
    asked = [(s.handle, q.id, identity_of(q)) for s in job.subjects for q in s.questions]
    if task := job.task:
        asked = [(task.name, item.id, tuple(item.texts.values())) for item in task.items]
    seen = set()
    for subject, key, identity in asked:
        if (subject, identity) in seen:
            yield f"{subject} {key}"
        seen.add((subject, identity))
