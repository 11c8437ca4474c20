"""Stability and scores. The candidate fails only where it is worse by more than chance."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from seatrial.stages.evaluate.scores import CHANCE
from seatrial.stages.verdict.record import Check, Outcome
from seatrial.stages.verdict.runs import Run, basis_of

# One tail of a 95% interval.
_SIGNIFICANT = 0.025
_UPSETS = {
    "stability/loss_spikes": "Loss spikes, with hard batches",
    "stability/restarts": "Restarts",
    "stability/bad_steps": "Steps with a NaN or a zero loss",
}


def check_stability(baselines: Sequence[Run], candidates: Sequence[Run]) -> Iterator[Check]:
    basis = basis_of(*baselines, *candidates)
    for run in candidates:
        if (status := run.result.status) != "ok":
            yield Check(
                group="stability",
                name="completion",
                outcome="inconclusive" if status == "interrupted" else "fail",
                detail=f"The candidate ended as {status}. {run.result.error or ''}".strip(),
                basis=basis,
                cause=status,
            )
    for metric, label in _UPSETS.items():
        if counts := _values(metric, baselines, candidates):
            ours, theirs = (round(sum(side)) for side in counts)
            if metric == "stability/loss_spikes":  # the same data has the same hard batches
                ours, theirs = ours + _hard_batches(baselines), theirs + _hard_batches(candidates)
            # If both had one rate, each upset would fall to a side by its share of the runs.
            share = len(candidates) / (len(baselines) + len(candidates))
            chance = _chance_of_at_least(theirs, ours + theirs, share)
            # Even one NaN that the baseline never has is worth a repeat.
            is_new = metric == "stability/bad_steps" and theirs > 0 == ours
            yield Check(
                group="stability",
                name=metric.partition("/")[2].replace("_", " "),
                outcome="fail" if chance < _SIGNIFICANT else "inconclusive" if is_new else "pass",
                detail=f"{label}: {ours}, then {theirs} (p = {chance:.2g}).",
                basis=basis,
                value=chance,
                limit=_SIGNIFICANT,
                cause="stability" if chance < _SIGNIFICANT else None,
            )
    if goodputs := _values("stability/goodput", baselines, candidates):
        detail = "Goodput: {:.1%}, then {:.1%}.".format(*map(fmean, goodputs))
        yield Check(
            group="stability", name="goodput", outcome="not judged", detail=detail, basis=basis
        )


def _hard_batches(runs: Sequence[Run]) -> int:
    return round(sum(run.result.metrics.get("stability/hard_batches", 0) for run in runs))


def check_scores(pairs: Sequence[tuple[Run, Run]]) -> Iterator[Check]:
    """McNemar's exact test, on the questions that only one of the two got right."""
    # Repeats of a seed would give the same answers again, and are no new evidence.
    pairs = list({baseline.folder: (baseline, candidate) for baseline, candidate in pairs}.values())
    metrics = pairs[0][0].result.metrics
    guessed = metrics.get("eval/chance", 0.0 if "eval/exact_match" in metrics else CHANCE)
    is_task = "eval/questions" in metrics and "eval/subjects" not in metrics
    for way, name in (
        ("prediction", "exactly" if is_task else "by letter"),
        ("cloze_prediction", "by cloze"),
    ):
        both = [
            (was_right, theirs[way][question])
            for baseline, candidate in pairs
            if (ours := baseline.right_answers) and (theirs := candidate.right_answers)
            for question, was_right in ours[way].items()
            if question in theirs[way]
        ]
        if not both:
            detail = "The runs have no scored questions in common."
            yield Check(group="scores", name=name, outcome="not judged", detail=detail)
            continue
        lost, gained = both.count((True, False)), both.count((False, True))
        chance = _chance_of_at_least(lost, lost + gained, 0.5)
        before, after = (fmean(side) for side in zip(*both, strict=True))
        # Two models that guess differ by luck alone, and every fortieth night would fail.
        is_guess = _chance_of_at_least(round(before * len(both)), len(both), guessed) > _SIGNIFICANT
        outcome: Outcome = "not judged" if is_guess else "fail" if chance < _SIGNIFICANT else "pass"
        yield Check(
            group="scores",
            name=name,
            outcome=outcome,
            detail=f"Right {name}: {before:.1%} of {len(both):,} questions, then {after:.1%}; "
            f"{lost} lost and {gained} gained (p = {chance:.2g})."
            + " The baseline is at chance."
            * is_guess,
            basis=basis_of(*pairs[0]),
            value=chance,
            limit=_SIGNIFICANT,
            cause="scores" if outcome == "fail" else None,
        )


def _values(metric: str, *sides: Sequence[Run]) -> list[list[float]] | None:
    if any(metric not in run.result.metrics for side in sides for run in side):
        return None
    return [[run.result.metrics[metric] for run in side] for side in sides]


def _chance_of_at_least(count: int, trials: int, share: float) -> float:
    from scipy.special import bdtrc

    return float(bdtrc(count - 1, trials, share)) if count else 1.0
