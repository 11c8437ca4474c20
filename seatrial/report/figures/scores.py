"""The exam's figures."""

from collections.abc import Iterator

from seatrial.core.results import Result
from seatrial.report.figures.figure import Figure, figure

_TITLES = {"demo": "Demo exam", "ceval": "C-Eval", "cmmlu": "CMMLU", "mmlu": "MMLU"}
_WAYS = {
    "cloze_accuracy": "Cloze",
    "accuracy": "Accuracy",
    "exact_match": "Exact match",
    "f1": "F1",
}


def exam_title(result: Result) -> str:
    if result.environment.get("exam_subjects") == "own":  # only its layout is the named exam's
        return "Your exam"
    exam = result.environment.get("exam", "ceval")
    return _TITLES.get(exam, exam)


def scores(result: Result) -> Iterator[Figure]:
    exam = exam_title(result)
    yield from _accuracies(result, exam)
    for name, label, form in (
        ("hard/accuracy", f"{exam} Hard", ".1%"),
        ("rotated_accuracy", "Over all rotations", ".1%"),
        ("circular_accuracy", "Right in every rotation", ".1%"),
        ("bits_per_byte", "Bits a byte of the answer", ".3f"),
        ("exact_match", f"{exam} exact match", ".1%"),
        ("f1", f"{exam} F1", ".1%"),
    ):
        yield from figure(result, f"eval/{name}", label, form)
    shares = ", ".join(f"{letter} {{eval/chosen/{letter}:.0%}}" for letter in "ABCD")
    letters = f"chosen: {shares}; the letters have {{eval/letter_mass:.0%}} of the probability"
    yield from figure(result, "eval/position_bias", "Position bias", ".0%", letters)
    if not {"eval/accuracy", "eval/f1"} & result.metrics.keys():
        yield from figure(result, "eval/questions", f"{exam} questions", ",", "not scored")
    yield from beside(result, "eval/graph", "eval", "with the graph", "without it")
    asked = "of {eval/questions:,}"
    yield from figure(result, "eval/graph/grounded_questions", "Questions with paths", ",", asked)


def beside(result: Result, own: str, other: str, this: str, that: str) -> Iterator[Figure]:
    """One sitting of the exam beside another."""
    for name, label in _WAYS.items():
        note = f"{{{other}/{name}:.1%}} {that}"
        yield from figure(result, f"{own}/{name}", f"{label} {this}", ".1%", note)


def _accuracies(result: Result, exam: str) -> Iterator[Figure]:
    metrics = result.metrics
    subjects = metrics.get("eval/subjects")
    ways = {
        "eval/cloze_accuracy": "by cloze",
        "eval/accuracy": "by letter" if subjects else "accuracy",
    }
    for name in (name for name in ways if name in metrics):
        low, high, chance = metrics[f"{name}_low"], metrics[f"{name}_high"], metrics["eval/chance"]
        verdict = (
            "above chance" if low > chance
            else "below chance" if high < chance
            else "cannot be told from chance"
        )  # fmt: skip
        note = (
            f"{verdict} ({chance:.0%}); "
            f"{metrics[f'{name}_micro']:.1%} over {metrics['eval/questions']:,} questions"
        )
        if subjects:
            note += f" in {subjects} subject{'s' * (subjects != 1)}"
        if name == "eval/accuracy":
            note += f"; {metrics['eval/mean_shots']:.1f} examples a prompt"
        yield from figure(result, name, f"{exam} {ways[name]}", ".1%", note)
