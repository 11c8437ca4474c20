"""An exam's metrics: accuracy with 95% intervals, bits per byte, exact match and F1."""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from statistics import NormalDist, fmean, stdev

from seatrial.core.spec import Record
from seatrial.evaluation.job import (
    ALL_LETTERS,
    LETTERS,
    UNREAD,
    Prediction,
    Prompting,
    Question,
    Subject,
    Task,
    TaskPrediction,
)
from seatrial.evaluation.multiple_choice import known_subjects

CHANCE = 1 / len(LETTERS)
Z = NormalDist().inv_cdf(0.975)

Answers = dict[str, list[Prediction]]

_IN_A_NUMBER = re.compile(r"(?<=\d)[./:](?=\d)|-(?=\d)|(?<=\d)[%‰]")


class SubjectScore(Record):
    handle: str
    name: str
    category: str | None
    questions: int
    right: int
    cloze_right: int | None


@dataclass(frozen=True)
class Score:
    value: float
    low: float
    high: float


def named(name: str, score: Score) -> dict[str, float]:
    return {name: score.value, f"{name}_low": score.low, f"{name}_high": score.high}


def subject_scores(
    subjects: Sequence[Subject], predictions: Sequence[Prediction]
) -> list[SubjectScore]:
    answers = defaultdict(list)
    for prediction in predictions:
        answers[prediction.subject].append(prediction)
    return [
        SubjectScore(
            handle=subject.handle,
            name=subject.name,
            category=subject.category,
            questions=len(answers[subject.handle]),
            right=sum(p.prediction == p.answer for p in answers[subject.handle]),
            cloze_right=sum(p.cloze_prediction == p.answer for p in answers[subject.handle])
            if all(p.cloze_prediction for p in answers[subject.handle])
            else None,
        )
        for subject in subjects
    ]


def over_questions(tallies: Sequence[tuple[float, int]]) -> Score:
    """Micro-averaged accuracy. A tally is a subject's right answers and its questions."""
    questions = sum(asked for _, asked in tallies)
    return _wilson(sum(right for right, _ in tallies) / questions, questions)


def over_subjects(tallies: Sequence[tuple[float, int]]) -> Score:
    # Small subjects weigh as much as large ones, so the mean is as noisy as fewer questions'.
    effective = len(tallies) ** 2 / sum(1 / asked for _, asked in tallies)
    return _wilson(fmean(right / asked for right, asked in tallies), effective)


def _wilson(share: float, trials: float) -> Score:
    pull = Z**2 / trials
    centre = (share + pull / 2) / (1 + pull)
    half = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return Score(share, max(0.0, centre - half), min(1.0, centre + half))


def exam_metrics(
    subjects: Sequence[Subject], predictions: Sequence[Prediction], prompting: Prompting
) -> dict[str, float]:
    asked = {(one.handle, q.id): q for one in subjects for q in one.questions}
    metrics = {"eval/subjects": len(subjects), **_letters(predictions, asked)}
    if predictions[0].answer is None:
        return metrics
    answers: Answers = {subject.handle: [] for subject in subjects}
    for prediction in predictions:
        answers[prediction.subject].append(prediction)
    usual = (
        over_questions
        if prompting.protocol == "lm_eval" or prompting.exam == "mmlu"
        else over_subjects
    )
    ways = {"accuracy": {h: [p.prediction == p.answer for p in own] for h, own in answers.items()}}
    # No cloze can choose several options, so such questions have none.
    clozes = {h: [p for p in own if p.cloze_prediction] for h, own in answers.items()}
    if prompting.cloze and any(clozes.values()):
        ways["cloze_accuracy"] = {
            h: [p.cloze_prediction == p.answer for p in own] for h, own in clozes.items() if own
        }
    if prompting.rotations:
        ways["circular_accuracy"] = {
            h: [set(p.rotations or ()) == {p.answer} for p in own] for h, own in answers.items()
        }
        rotated = {
            h: [fmean(x == p.answer for x in p.rotations or [UNREAD]) for p in own]
            for h, own in answers.items()
        }
        metrics |= named(
            "eval/rotated_accuracy", usual([(sum(one), len(one)) for one in rotated.values()])
        )
    for way, marks in ways.items():
        tallies = {handle: (sum(own), len(own)) for handle, own in marks.items()}
        everything = list(tallies.values())
        metrics |= named(f"eval/{way}", usual(everything))
        metrics |= named(f"eval/{way}_micro", over_questions(everything))
        metrics |= named(f"eval/{way}_macro", over_subjects(everything))
        for group, handles in groups_of(subjects, prompting.exam).items():
            if own := [tallies[handle] for handle in handles if handle in tallies]:
                metrics |= named(f"eval/{group}/{way}", usual(own))
    if prompting.cloze:
        metrics |= _bits_per_byte(predictions)
    return metrics | _chances([subject.questions for subject in subjects], usual, prompting.cloze)


def _chances(
    subjects: Sequence[Sequence[Question]],
    usual: Callable[[Sequence[tuple[float, int]]], Score],
    has_cloze: bool,
) -> dict[str, float]:
    """Of `accuracy`, and of the other means where theirs is another."""
    singles = [[one for one in own if has_cloze and not one.several] for own in subjects]
    found = {}
    for name, groups in (("chance", subjects), ("cloze_chance", singles)):
        if tallies := [(_guessed_right(own), len(own)) for own in groups if own]:
            found[f"eval/{name}"] = usual(tallies).value
            found[f"eval/{name}_micro"] = over_questions(tallies).value
    chance = found["eval/chance"]
    others = {name: value for name, value in found.items() if not math.isclose(value, chance)}
    return found if others else {"eval/chance": chance}


def _guessed_right(questions: Sequence[Question]) -> float:
    """Where several may be right, the guesser ticks as many options as serves it best."""
    by_size = defaultdict[int, float](float)
    for one in (one for one in questions if one.several):
        size = len(one.answer or "A")
        by_size[size] += 1 / math.comb(len(one.options), size)
    singles = math.fsum(1 / len(one.options) for one in questions if not one.several)
    return singles + max(by_size.values(), default=0)


def groups_of(subjects: Sequence[Subject], exam: str) -> dict[str, list[str]]:
    """The categories, and C-Eval Hard if all its subjects were asked."""
    groups: dict[str, list[str]] = {}
    for subject in subjects:
        if subject.category:
            name = re.sub(r"\W+", "_", subject.category.lower())
            groups.setdefault(f"category/{name}", []).append(subject.handle)
    hard = [handle for handle, facts in known_subjects(exam).items() if "hard" in facts[2:]]
    is_whole = hard and set(hard) <= {subject.handle for subject in subjects}
    return groups | ({"hard": hard} if is_whole else {})


def _letters(
    predictions: Sequence[Prediction], asked: dict[tuple[str, str], Question]
) -> dict[str, float]:
    """The bias is the share of predictions that would have to move to match the key's letters."""
    chosen, keyed = defaultdict[str, float](float), defaultdict[str, float](float)
    for one in predictions:
        key = one.answer or asked[one.subject, one.id].letters
        for shares, letters in ((chosen, one.prediction), (keyed, key)):
            for letter in letters if one.prediction != UNREAD else ():
                shares[letter] += 1 / len(letters)
    count = max(1, sum(one.prediction != UNREAD for one in predictions))
    every = ALL_LETTERS[: max(len(LETTERS), *(len(one.options) for one in asked.values()))]
    found = {
        "eval/position_bias": sum(abs(chosen[x] - keyed[x]) for x in every) / count / 2,
        **{f"eval/chosen/{letter}": chosen[letter] / count for letter in every},
    }
    masses = [sum(map(math.exp, one.logprobs.values())) for one in predictions if one.logprobs]
    return ({"eval/letter_mass": fmean(masses)} if masses else {}) | found


def _bits_per_byte(predictions: Sequence[Prediction]) -> dict[str, float]:
    """Bits per byte of the right options' texts, over all their bytes."""
    pairs = [
        (-one.answer_logprob / math.log(2), one.answer_bytes)
        for one in predictions
        if one.answer_logprob is not None and one.answer_bytes
    ]
    if not pairs:
        return {}
    size = sum(size for _, size in pairs)
    value = sum(bits for bits, _ in pairs) / size
    if len(pairs) == 1:
        return {"eval/bits_per_byte": value}
    half = Z * stdev(bits - value * own for bits, own in pairs) * math.sqrt(len(pairs)) / size
    return named("eval/bits_per_byte", Score(value, max(0.0, value - half), value + half))


def marked(task: Task, prediction: TaskPrediction) -> TaskPrediction:
    if not prediction.answers:
        return prediction
    if task.kind == "classification":
        return prediction.model_copy(
            update={"is_right": prediction.prediction in prediction.answers}
        )
    given, accepted = _bare(prediction.prediction), list(map(_bare, prediction.answers))
    f1 = max(character_f1(given, answer) for answer in accepted)
    return prediction.model_copy(update={"is_right": bool(given) and given in accepted, "f1": f1})


def character_f1(given: str, answer: str) -> float:
    """As in CMRC 2018, the overlap is the longest run that the two have in common."""
    overlap = SequenceMatcher(None, given, answer, autojunk=False).find_longest_match().size
    return 2 * overlap / (len(given) + len(answer)) if overlap else 0.0


def task_metrics(task: Task, predictions: Sequence[TaskPrediction]) -> dict[str, float]:
    if not (scored := [one for one in predictions if one.is_right is not None]):
        return {}
    right = over_questions([(sum(bool(one.is_right) for one in scored), len(scored))])
    if task.kind == "classification":
        chance = {"eval/chance": 1 / len(task.items[0].texts)}
        return named("eval/accuracy", right) | named("eval/accuracy_micro", right) | chance
    scores = [one.f1 or 0.0 for one in scored]
    mean, half = fmean(scores), Z * stdev(scores) / math.sqrt(len(scores)) if scores[1:] else 1.0
    f1 = Score(mean, max(0.0, mean - half), min(1.0, mean + half))
    return named("eval/exact_match", right) | named("eval/f1", f1)


def _bare(text: str) -> str:
    """Without letter case, spaces, or punctuation that is no part of a number."""
    text = unicodedata.normalize("NFKC", text).lower()
    kept = {mark.start() for mark in _IN_A_NUMBER.finditer(text)}
    return "".join(
        char
        for at, char in enumerate(text)
        if at in kept or unicodedata.category(char)[0] not in "PZC"
    )
