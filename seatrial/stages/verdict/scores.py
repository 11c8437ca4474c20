"""The candidate's exam against the baseline's, question by question."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean

from seatrial.core.distributions import binomial_at_least
from seatrial.core.messages import tr
from seatrial.evaluation.metrics import CHANCE, Z
from seatrial.stages.verdict.evidence import Sides, answers_conflict, answers_gap
from seatrial.stages.verdict.record import Check, Outcome, Row, unjudged
from seatrial.stages.verdict.runs import Run, basis_of

# One tail of a 95% interval.
_SIGNIFICANT = 0.025
_AT_CHANCE = tr("The baseline is at chance.")


def check_scores(pairs: Sequence[tuple[Run, Run]], margin: float) -> Iterator[Check]:
    sides = Sides(*zip(*pairs, strict=True))
    metrics = pairs[0][0].metrics
    is_task = "eval/questions" in metrics and "eval/subjects" not in metrics
    for way, name, score in (
        ("prediction", "exactly" if is_task else "by letter", "eval/accuracy_micro"),
        ("cloze_prediction", "by cloze", "eval/cloze_accuracy_micro"),
    ):
        check = unjudged("scores", name)
        if not all(any(run.has_sat_exam for run in side) for side in sides):
            yield check.ending("not judged", tr("The runs did not both sit an exam."))
        elif _is_at_chance_unlisted(pairs[0][0], score):
            yield check.ending("not judged", _AT_CHANCE)
        elif gap := sides.first(answers_gap):
            yield check.unless(gap)
        else:
            yield sides.despite(_paired(check, way, pairs, margin), answers_conflict)


def _is_at_chance_unlisted(baseline: Run, score: str) -> bool:
    """A run may be passed on without its answers, which quote the exam."""
    metrics = baseline.metrics
    if "eval/predictions" in baseline.result.files or not {score, "eval/questions"} <= {*metrics}:
        return False
    return _is_guess(baseline, metrics[score], round(metrics["eval/questions"]), "cloze" in score)


def _paired(check: Check, way: str, pairs: Sequence[tuple[Run, Run]], margin: float) -> Check:
    """Bonett and Price's interval for the change, and McNemar's exact test of it."""
    marks = [[run.answers.are_right[way] if run.answers else {} for run in pair] for pair in pairs]
    if any(ours.keys() != theirs.keys() for ours, theirs in marks):
        return check.unless(tr("The runs did not answer the same questions."))
    # Repeats of a seed answer the same questions again, so the worst stands for them.
    by_baseline = {
        pair[0].folder: one
        for pair, one in sorted(
            zip(pairs, marks, strict=True), key=lambda x: -sum(x[1][1].values())
        )
    }
    both = [(ours[key], theirs[key]) for ours, theirs in by_baseline.values() for key in ours]
    if not both:
        return check.ending("not judged", tr("The exam has no such score."))
    count, lost, gained = len(both), both.count((True, False)), both.count((False, True))
    before, after = (fmean(side) for side in zip(*both, strict=True))
    down, up = (lost + 1) / (count + 2), (gained + 1) / (count + 2)
    width = Z * math.sqrt((up + down - (up - down) ** 2) / (count + 2))
    low, high = up - down - width, up - down + width
    chance = binomial_at_least(lost, lost + gained, 0.5)
    detail = tr(
        "Right {}: {:.1%} of {:,} questions, then {:.1%}; {} lost and {} gained (p = {:.2g}).",
        tr(check.name),
        before,
        count,
        after,
        lost,
        gained,
        chance,
    )
    row = Row(baseline=f"{before:.1%}", candidate=f"{after:.1%}")
    check = check.ending("not judged", detail, basis=basis_of(*pairs[0]), value=chance, row=row)
    # Two models that guess differ by luck alone.
    if _is_guess(pairs[0][0], before, count, "cloze" in way):
        return check.ending("not judged", tr("{} {}", detail, _AT_CHANCE))
    outcome: Outcome = "inconclusive"
    if chance < _SIGNIFICANT and after < before - margin:
        outcome = "fail"
    elif chance >= _SIGNIFICANT and low >= -margin:
        outcome = "pass"
    else:
        detail += tr(
            " The change lies between {:+.1%} and {:+.1%}: add questions or seeds.", low, high
        )
    return check.ending(
        outcome,
        detail,
        limit=_SIGNIFICANT,
        cause="scores" if outcome == "fail" else None,
        row=row.model_copy(update={"limit": f">= {before - margin:.1%}"}),
        beside=[
            Row(
                label="95% interval",
                candidate=tr("{:.1%} to {:.1%}", before + low, min(1, before + high)),
            )
        ],
    )


def _is_guess(baseline: Run, share: float, count: int, is_cloze: bool) -> bool:
    metrics = baseline.metrics
    guessed = metrics.get("eval/chance", 0.0 if "eval/exact_match" in metrics else CHANCE)
    guessed = metrics.get(f"eval/{'cloze_' * is_cloze}chance_micro", guessed)
    return binomial_at_least(round(share * count), count, guessed) > _SIGNIFICANT
