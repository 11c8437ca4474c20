"""The figures of a multiple-choice exam."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from statistics import fmean, stdev

from seatrial.core.exam import LETTERS, Prediction, Prompting, Subject
from seatrial.stages.evaluate.exams import known_subjects
from seatrial.stages.evaluate.scores import CHANCE, Score, Z, named, over_questions, over_subjects

Answers = dict[str, list[Prediction]]


def exam_metrics(
    subjects: Sequence[Subject], predictions: Sequence[Prediction], prompting: Prompting
) -> dict[str, float]:
    metrics = {"eval/subjects": len(subjects), **_letters(predictions)}
    if prompting.reasoning_tokens:
        metrics["eval/unstated_answers"] = sum(not one.stated for one in predictions)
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
    if prompting.cloze:
        ways["cloze_accuracy"] = {
            h: [p.cloze_prediction == p.answer for p in own] for h, own in answers.items()
        }
    if prompting.rotations:
        ways["circular_accuracy"] = {
            h: [set(p.rotations or ()) == {p.answer} for p in own] for h, own in answers.items()
        }
        rotated = {
            h: [(p.rotations or []).count(p.answer) / len(LETTERS) for p in own if p.answer]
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
            metrics |= named(f"eval/{group}/{way}", usual([tallies[handle] for handle in handles]))
    if prompting.cloze:
        metrics |= _bits_per_byte(predictions)
    return metrics | {"eval/chance": CHANCE}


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


def _letters(predictions: Sequence[Prediction]) -> dict[str, float]:
    """The bias is the share of predictions that would have to move to match the key's letters."""
    count = len(predictions)
    chosen = Counter(p.prediction for p in predictions)
    keyed = Counter(p.answer for p in predictions)
    expected = {x: CHANCE if None in keyed else keyed[x] / count for x in LETTERS}
    return {
        "eval/letter_mass": fmean(sum(map(math.exp, p.logprobs.values())) for p in predictions),
        "eval/position_bias": sum(abs(chosen[x] / count - expected[x]) for x in LETTERS) / 2,
        **{f"eval/chosen/{letter}": chosen[letter] / count for letter in LETTERS},
    }


def _bits_per_byte(predictions: Sequence[Prediction]) -> dict[str, float]:
    """Of the right options' texts, over all their bytes."""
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
