"""A page's first screen: the buyer's questions, and how near the predictions were."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from seatrial.core.messages import tr
from seatrial.core.results import Result
from seatrial.report import figures
from seatrial.report.formatting import KNOWN, Figure, filled, interval, shown
from seatrial.stages.verdict.record import Check, Verdict, worst

Tone = Literal["good", "bad", "doubt", "none"]
TONES: dict[str, Tone] = {"pass": "good", "fail": "bad", "inconclusive": "doubt"}
_MOST_FIGURES = 2
_USUAL_SPIKES = 7
"""From eight on, those of a hard domain are told apart, and the rest are a pattern."""
_NEVER_HIDDEN = ("layers", "loss curve", "restarts", "goodput")


@dataclass(frozen=True)
class Answer:
    question: str
    word: str = ""
    tone: Tone = "none"
    figures: list[Figure] = field(default_factory=list)
    remark: str = ""
    checks: list[Check] = field(default_factory=list)


@dataclass(frozen=True)
class Prediction:
    what: str
    predicted: str
    uncertainty: str
    found: str
    basis: str
    """Of what was found. What was predicted is modelled."""
    error: float | None


def answers_of(result: Result, verdict: Verdict | None) -> list[Answer]:
    """None for a command that is not about pre-training. Its page begins with its own figures."""
    command, has_trained = _command(result), _began_training(result)
    if command == "posttrain" or not (has_trained or command in ("run", "train", "drill")):
        return []
    unmeasured = (
        tr("Training was switched off.") if result.status == "ok" else tr("The run ended first.")
    )
    marks = [one for one in figures.scores(result) if one.spread and one.value.endswith("%")]
    injected = filled(tr("Faults were injected on purpose: {}.", "{drill/injected}"), result)
    reliability = injected or figures.what_no_failure_shows(result)
    return [
        _correctness(result, verdict),
        by_figures("How fast?", list(figures.speed(result)), "", unmeasured),
        by_figures("How reliably?", list(figures.stability(result)), reliability, unmeasured),
        by_figures(
            "How good is the model?", marks, _whose_scores(result), tr("No exam was scored.")
        ),
    ]


def predictions_of(result: Result) -> Iterator[Prediction]:
    is_drill = "projection/drill_goodput" in result.metrics
    goodput = "projection/drill_goodput" if is_drill else "plan/run_goodput"
    for what, predicted, found, form in (
        ("Loss", "scaling/predicted_loss", "train/val_loss", ".3f"),
        ("Seconds a step", "plan/step_seconds", "train/step_seconds", ".3g"),
        ("GiB of tensors", "plan/memory_gib", "train/tensor_memory_gib", ".3g"),
        ("Goodput", goodput, "stability/goodput", ".1%"),
    ):
        # An emulated device's timings are the plan's own, and cannot check it.
        basis = result.basis.get(found, "modelled")
        guess, truth = result.metrics.get(predicted), result.metrics.get(found)
        truth = None if basis == "modelled" else truth
        afterwards = (
            "modelled afterwards, from this drill's costs"
            if predicted.startswith("projection/")
            else ""
        )
        own_form = KNOWN if predicted in ("plan/step_seconds", "plan/memory_gib") else form
        yield Prediction(
            what=what,
            predicted="" if guess is None else shown(result, predicted, own_form),
            uncertainty=interval(result, predicted, own_form) or afterwards or "no interval",
            found="" if truth is None else format(truth, form),
            basis=basis,
            error=guess / truth - 1 if guess is not None and truth else None,
        )


def verdict_answers(verdict: Verdict) -> Iterator[Answer]:
    for group, question in (
        ("numerics", "As correct?"),
        ("speed", "As fast?"),
        ("collectives", "As fast a network?"),
        ("stability", "As reliable?"),
        ("scores", "As good a model?"),
    ):
        checks = [check for check in verdict.checks if check.group == group]
        if group == "collectives" and not checks:
            continue
        judged = [check for check in checks if check.outcome != "not judged"]
        outcome = worst(check.outcome for check in judged) if judged else "not judged"
        deciding = [*{c.detail: c for c in checks if c.outcome == outcome}.values()][:_MOST_FIGURES]
        beside = [c for c in checks if c.name in _NEVER_HIDDEN and c not in deciding]
        # The first release's tests looked for a loss, and could be too weak to find one.
        is_weak = outcome == "pass" and group in ("stability", "scores") and not verdict.date
        word = "No loss detected" if is_weak else outcome
        yield Answer(question, word, TONES.get(outcome, "none"), checks=[*deciding, *beside])


def _command(result: Result) -> str:
    return "".join(result.command.split()[1:2])


def _began_training(result: Result) -> bool:
    """A run that was killed has not entered its steps."""
    return "train/steps" in result.files or result.stopped_in == "train"


def _whose_scores(result: Result) -> str:
    if {"model_hash", "exam_served"} & result.environment.keys():
        return tr("These are of eval.model, and not of a model that this run trained.")
    return tr("These are of the post-trained model.") * ("posttrain/model" in result.files)


def by_figures(question: str, figures: list[Figure], remark: str, otherwise: str) -> Answer:
    if not figures:
        return Answer(question, "Not measured", remark=otherwise)
    return Answer(question, figures=figures[:_MOST_FIGURES], remark=remark)


def _correctness(result: Result, verdict: Verdict | None) -> Answer:
    answer = Answer("Did it train correctly?", figures=list(figures.learning(result))[:1])
    numerics = [c for c in verdict.checks if c.group == "numerics"] if verdict else []
    if result.status == "diverged":
        return replace(answer, word="No", tone="bad", remark=tr("It diverged."))
    if failed := [check.detail for check in numerics if check.outcome == "fail"]:
        return replace(answer, word="No", tone="bad", remark=failed[0])
    if result.metrics.get("train/steps_done") == 0 or "train/val_loss" not in result.metrics:
        stopped = filled(tr("Training stopped at step {}.", "{train/steps_done:,}"), result)
        why = (
            tr("Training did not finish.")
            if _began_training(result)
            else tr("No model was trained.")
        )
        return replace(answer, word="Not known", remark=stopped or why)
    doubts = [check.detail for check in numerics if check.outcome == "inconclusive"]
    if doubts := [*doubts, *doubts_of(result)]:
        return replace(
            answer, word="Look closer", tone="doubt", remark=tr(" ").join(map(tr, doubts))
        )
    if numerics and all(check.outcome == "pass" for check in numerics):
        remark = tr("Its layers and its losses agree with the baseline's.")
        word = "Yes, in emulation" if "emulates" in result.environment else "Yes"
        return replace(answer, word=word, tone="good", remark=remark)
    remark = tr("Only a comparison with a baseline checks the arithmetic.")
    return replace(answer, word="No sign of a fault", tone="good", remark=remark)


def doubts_of(result: Result) -> Iterator[str]:
    metrics = result.metrics
    for name, words in (
        ("stability/bad_steps", tr("Steps with a NaN or a zero loss")),
        ("stability/loss_spikes", tr("Loss spikes")),
        ("stability/interruptions_by_cause/silent_corruption", tr("Silent corruptions")),
    ):
        if (count := metrics.get(name, 0)) > _USUAL_SPIKES * (name == "stability/loss_spikes"):
            yield tr("{}: {}.", words, count)
    yield from (notice for notice in result.notices if "uncorrected memory error" in notice)
    loss = metrics.get("train/val_loss", 0)
    low, high = (metrics.get(f"scaling/predicted_loss_{end}", loss) for end in ("low", "high"))
    if not low <= loss <= high:
        yield tr("The loss is outside its forecast's interval.")
