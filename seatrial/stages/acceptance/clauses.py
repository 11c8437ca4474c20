"""Judges one clause. Only a figure that was measured as the clause says can pass it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from seatrial.core.errors import BadInput
from seatrial.core.messages import message_of, ngettext, tr
from seatrial.stages.acceptance.contract import PUBLISHED, Clause, Contract
from seatrial.stages.acceptance.doubts import Doubt, against_contract, flaws, of_reference
from seatrial.stages.acceptance.figures import Evidence, Figure, ratio_of
from seatrial.stages.acceptance.hosts import some_of
from seatrial.stages.acceptance.metrics import NUMERICS, STEADY
from seatrial.stages.acceptance.record import Bound, Judged, Terms
from seatrial.stages.verdict.comparable import differences, input_differences
from seatrial.stages.verdict.published import like_for_like
from seatrial.stages.verdict.record import Answer, at_least
from seatrial.stages.verdict.reference import reference_for
from seatrial.stages.verdict.reliability import unsound_devices
from seatrial.stages.verdict.runs import ImportedRun, Run, basis_of
from seatrial.stages.verdict.spec import CompareSpec
from seatrial.stages.verdict.stage import judge

# These may be the layout's or the image's fault, and so say nothing of the cluster.
_NOT_THE_CLUSTERS = ("error", "out_of_memory", "trial_killed", "preemption")


@dataclass(frozen=True)
class Case:
    """A clause, with all that it is judged by."""

    clause: Clause
    contract: Contract
    devices: int | None
    terms: Terms | None
    evidence: Evidence | None
    reference: Evidence | None = None
    soak: Evidence | None = None
    """Of the same work, if another clause asked for one."""
    unscreened: Sequence[str] = ()
    """Hosts that trained, and that this clause's screen left out."""


@dataclass(frozen=True)
class _Reference:
    figure: Figure | None
    name: str
    note: str = ""
    """Without a figure, why not."""


def judge_clause(case: Case) -> Judged:
    clause, metric = case.clause, case.clause.metric
    fields: dict[str, Any] = {"limit": None if clause.of else clause.limit}
    try:
        fields |= _finding(case)
    except BadInput as error:  # one of the run's files is damaged
        fields |= {"outcome": "inconclusive", "detail": message_of(error)}
    return Judged(
        number=clause.number,
        metric=metric.name,
        label=metric.label,
        unit=metric.unit,
        workload=clause.workload,
        devices=case.devices,
        hours=clause.hours,
        bound=clause.bound,
        share=clause.limit if clause.of else None,
        **fields,
    )


def _finding(case: Case) -> dict[str, Any]:
    clause, evidence = case.clause, case.evidence
    if not evidence:
        return {
            "outcome": "inconclusive",
            "detail": tr("It was not measured: its run was not made."),
        }
    run, reference = evidence.run, _reference(case, evidence)
    fields: dict[str, Any] = {"run": run.folder.name}
    if reference:
        limit = reference.figure and clause.limit * reference.figure.value
        fields |= {"limit": limit, "reference": reference.name}
    if run.result.status != "ok":
        return fields | _unfinished(evidence)
    if run.is_emulated:
        detail = tr("The run was emulated, and shows nothing of a cluster.")
        return fields | {"outcome": "inconclusive", "detail": detail, "basis": "emulated"}
    figure, note = _numerics(run) if clause.metric.name == NUMERICS else _figure(clause, evidence)
    if not figure:
        return fields | {"outcome": "inconclusive", "detail": note}
    fields |= {"value": figure.value, "basis": basis_of(run)}
    if reference and not reference.figure:
        return fields | {"outcome": "inconclusive", "detail": reference.note}
    scale = reference.figure.value if reference and reference.figure else 1.0
    judged = ratio_of(figure, reference.figure) if reference and reference.figure else figure
    outcome = _outcome(judged, clause.bound, clause.limit)
    doubts = [Doubt(tr("The run's {}", words)) for words in flaws(clause.metric, evidence)]
    doubts += against_contract(clause, case.contract, case.devices, case.terms, evidence)
    doubts += [*_of_the_figure(judged, clause, outcome), *_of_other_runs(case, scale)]
    detail = tr(" ").join(filter(None, [note, reference.note if reference else ""]))
    if clause.metric.name == NUMERICS and outcome == "fail":
        fields["cause"], detail = detail, ""
    if doubt := next((x for x in doubts if not (x.may_fail and outcome == "fail")), None):
        outcome, detail = "inconclusive", doubt.words
    if judged.low is not None and judged.ends[1] < math.inf:
        fields |= {"low": judged.ends[0] * scale, "high": judged.ends[1] * scale}
    if clause.limit:
        beyond = judged.value / clause.limit - 1
        fields["margin"] = beyond if clause.bound == "at_least" else -beyond
    return fields | {"outcome": outcome, "detail": detail}


def _outcome(figure: Figure, bound: Bound, limit: float) -> Answer:
    low, high = figure.ends
    return at_least(low, high, limit) if bound == "at_least" else at_least(-high, -low, -limit)


def _of_the_figure(figure: Figure, clause: Clause, outcome: Answer) -> Iterator[Doubt]:
    if figure.ends[1] == math.inf and clause.metric.kind != "exam":
        yield Doubt(tr("The run has too few timed steps for an interval. Add steps."))
    if outcome == "inconclusive":
        fix = tr("Add questions.") if clause.metric.kind == "exam" else tr("Measure for longer.")
        yield Doubt(tr("The interval covers the limit. {}", fix))
    for value, why in figure.others:
        # The interval moves with the figure, so that noise is not taken for the difference.
        ends = [end * value / figure.value if figure.value else value for end in figure.ends]
        if _outcome(Figure(value, ends[0], ends[1]), clause.bound, clause.limit) != outcome:
            yield Doubt(why)


def _of_other_runs(case: Case, scale: float) -> Iterator[Doubt]:
    """A pass does not stand against what the same acceptance saw elsewhere."""
    clause, metric = case.clause, case.clause.metric
    if hosts := case.unscreened:
        named = some_of(hosts)
        yield Doubt(tr("These hosts trained, and were not screened: {}.", named), may_fail=True)
    longer = case.soak and metric.kind == "train" and case.soak.figures.get(metric.name)
    if not longer or clause.hours or metric.name == "train/val_loss":
        return
    if _outcome(Figure(longer.value / scale), clause.bound, clause.limit) == "fail":
        words = tr("In the soak it was {:.4g}. To judge that, give the clause hours.", longer.value)
        yield Doubt(words, may_fail=True)


def _unfinished(evidence: Evidence) -> dict[str, Any]:
    """A run that diverged, or that faults brought down, fails whatever it was to show."""
    result, history = evidence.run.result, evidence.history
    last = history.time.outages[-1] if history and history.time.outages else None
    is_down = bool(last and not last.resumed and last.failure.cause not in _NOT_THE_CLUSTERS)
    has_failed = result.status == "diverged" or (result.status == "failed" and is_down)
    has_failed |= result.is_imported and result.status == "failed"
    told = tr(" ").join(filter(None, [tr("The run ended as {}.", tr(result.status)), result.error]))
    if has_failed:
        return {"outcome": "fail", "cause": told}
    return {"outcome": "inconclusive", "detail": told}


def _figure(clause: Clause, evidence: Evidence) -> tuple[Figure | None, str]:
    """With what a reader must know of it, or why there is none."""
    metric, run, history = clause.metric, evidence.run, evidence.history
    if metric.kind == "drill" and not (evidence.receipts or run.result.is_imported):
        return None, tr("It was not measured: no fault was injected.")
    if not (figure := evidence.figures.get(metric.name)):
        why = next(flaws(metric, evidence), None)
        why = why or (run.result.is_imported and next(_lacks(run), None)) or None
        lack = tr("The run's {}", why) if why else tr("The run has no record of {}.", metric.name)
        return None, tr("It was not measured. {}", lack)
    facts, note = run.result.environment, ""
    if metric.name == STEADY and history and not history.stalls:
        note = tr("No checkpoint was written in that time.")
    elif metric.name == "train/mfu" and history and history.peak:
        if history.peak.source != "datasheet":
            note = tr("Its peak was measured on these devices, and is no datasheet's.")
    elif metric.kind == "drill" and evidence.receipts:
        kinds = ", ".join(dict.fromkeys(receipt.kind for receipt in evidence.receipts))
        count = len(evidence.receipts)
        note = ngettext("{} fault struck: {}.", "{} faults struck: {}.", count, count, kinds)
    elif metric.kind == "speedup":
        sizes = [*evidence.scaling_steps[metric.name.split("/")[1].split("_")[0]]]
        note = tr("From {:,} to {:,} ranks.", sizes[0], sizes[-1])
    elif metric.kind == "exam" and run.answers:
        note = tr("{:,} questions of the exam {}.", run.answers.questions, facts.get("exam", "?"))
    return figure, note


def _lacks(run: Run) -> Iterator[str]:
    assert isinstance(run, ImportedRun)
    if keys := ", ".join(one.key for one in run.record.missing):
        yield tr("log lacks what a speed needs: set {} when you import it.", keys)


def _numerics(run: Run) -> tuple[Figure | None, str]:
    verdict = judge(reference_for(run.result.environment.get("workload")), [run], CompareSpec())
    if verdict.verdict == "inconclusive":
        return None, verdict.headlines[0]
    failed = [check for check in verdict.checks if check.outcome == "fail"]
    return Figure(len(failed)), failed[0].detail if failed else ""


def _reference(case: Case, evidence: Evidence) -> _Reference | None:
    clause, run, theirs = case.clause, evidence.run, case.reference
    if not clause.of:
        return None
    if clause.of == PUBLISHED:
        return _published(case, run)
    if not theirs:
        return _Reference(None, clause.of, tr("The reference is not in the pack."))
    name = tr("{} (imported)", clause.of) if theirs.run.result.is_imported else clause.of
    metric = clause.metric
    reasons = [*of_reference(metric, theirs, evidence.work, case.devices)]
    if metric.kind == "exam":
        found = input_differences(theirs.run, run.result.environment)
        reasons += [tr("work is another: {}.", one) for one in found]
    elif metric.name == "train/val_loss":
        reasons += [tr("work is another: {}.", one) for one in differences(theirs.run, run)]
    if why := next(iter(reasons), None) or (metric.is_timed and unsound_devices(theirs.run)):
        return _Reference(None, name, tr("The reference's {}", why))
    terms = [_terms_of(theirs), _terms_of(evidence)]
    is_unequal = metric.needs_workload and metric.kind != "exam" and terms[0] != terms[1]
    note = tr("The reference had {}, and this run {}.", *terms) if is_unequal else ""
    return _Reference(theirs.figures[metric.name], name, note)


def _terms_of(evidence: Evidence) -> str:
    terms = (evidence.precision, evidence.run.devices, evidence.work.global_batch)
    return tr("{} on {} devices with a batch of {}", *(one or "?" for one in terms))


def _published(case: Case, run: Run) -> _Reference:
    facts, standard = run.result.environment, case.terms and case.terms.standard
    device, precision = facts.get("device", ""), run.settings.get("train.precision", "")
    version = facts.get("workload_version", "1")
    found = (
        standard
        and version.isdecimal()
        and like_for_like(standard, int(version), device, precision, run.devices or 0)
    )
    if not found:
        why = tr("Nothing is published for this workload, device, number and precision.")
        return _Reference(None, tr("the published speed"), why)
    note = tr("The published speed came from another trainer, {} ({}).", found.stack, found.source)
    rate = Figure(found.by_devices[run.devices or 0])
    return _Reference(rate, tr("the published speed of {}", found.stack), note)
