"""Why a run's figure cannot settle a clause: by the verdict's rules, and by the contract."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from seatrial.backends.profiles import find_profile, shipped_name
from seatrial.core.messages import tr
from seatrial.stages.acceptance.contract import Clause, Contract
from seatrial.stages.acceptance.figures import Evidence, Figure
from seatrial.stages.acceptance.logged import STEADY_SECONDS
from seatrial.stages.acceptance.metrics import BAD_STEPS, CORRUPTIONS, NUMERICS, Metric
from seatrial.stages.acceptance.record import Terms
from seatrial.stages.importing.record import Workload
from seatrial.stages.train.history import WORSE_THAN_AT_FIRST
from seatrial.stages.verdict import evidence as rules
from seatrial.stages.verdict.imported_stability import missing_steps, rise_of
from seatrial.stages.verdict.imported_terms import unknown_of_speed, work_differences
from seatrial.stages.verdict.reliability import why_unseen
from seatrial.stages.verdict.runs import ImportedRun, Run

_AGREEMENT = 0.01
_OF_THE_BATCH = ("train/step_seconds", "train/val_loss", "train/memory_gib")


@dataclass(frozen=True)
class Doubt:
    words: str
    may_fail: bool = False
    """It bars a pass, and cannot excuse a failure."""


def flaws(metric: Metric, evidence: Evidence) -> Iterator[str]:
    """Of the run's own files. Each is worded to follow "The run's"."""
    run, stated = evidence.run, evidence.run.result.metrics.get(metric.name)
    checks: list[rules.Flaw] = [rules.busy] * metric.is_timed
    if metric.kind in ("train", "drill"):
        checks += [rules.steps_gap, rules.timing_conflict, lambda _: _events_conflict(evidence)]
    if metric.kind == "exam":
        checks += [rules.answers_gap, rules.answers_conflict]
    if run.result.is_imported and metric.kind in ("train", "drill"):
        checks += [_log_gap] + [rules.goodput_conflict] * ("stability/kept_seconds" in run.metrics)
    yield from filter(None, (check(run) for check in checks))
    figure = evidence.figures.get(metric.name)
    if figure and not (stated is None or math.isclose(stated, figure.value, rel_tol=_AGREEMENT)):
        yield tr(
            "result.json has {:g} for {}, and its raw records give {:g}.",
            stated,
            metric.name,
            figure.value,
        )
    if metric.is_timed and _was_busy(evidence):
        yield rules.WAS_BUSY


def _was_busy(evidence: Evidence) -> bool:
    counts = (evidence.figures.get(f"{part}/busy_devices") for part in ("doctor", "stability"))
    return any(count and count.value for count in counts)


def _events_conflict(evidence: Evidence) -> str | None:
    """The table of steps is made from the events, and must still be what they give."""
    run, history = evidence.run, evidence.history
    if not (run.steps and history) or run.is_emulated:
        return None
    timed = [step.step for step in history.warm_steps]
    is_same = (
        history.status == "ok"
        and [step.step for step in history.steps] == run.steps.number.tolist()
        and np.allclose([step.seconds for step in history.steps], run.steps.seconds, rtol=1e-6)
        and np.allclose([x.data_seconds for x in history.steps], run.steps.data_seconds, atol=1e-6)
        and timed == run.steps.number[run.steps.is_timed].tolist()
        and (history.joined is None or history.joined.devices in (None, run.devices))
    )
    return None if is_same else tr("events contradict its train/steps.csv or its result.json.")


def _log_gap(run: Run) -> str | None:
    assert isinstance(run, ImportedRun)
    if run.record.is_cut_short:
        return tr("log ends early. If that was meant, import it with log.stops_planned=true.")
    if missing := missing_steps(run):
        return tr("log lacks {:,} steps. Give all its files.", missing)
    if rise_of(run) > WORSE_THAN_AT_FIRST:
        return tr("loss ends {:.0%} above its lowest. It may have diverged.", rise_of(run) - 1)
    return None


def devices_in(metric: Metric, evidence: Evidence) -> int | None:
    """Those on which the metric was measured."""
    run = evidence.run
    if metric.kind == "screen" and (screen := evidence.screen):
        each = screen.norms.counters.devices if screen.norms.counters else 1
        return len(screen.nodes) * max(1, each)
    if metric.kind == "doctor" and isinstance(run, ImportedRun):
        own = (
            x for x in run.record.collectives if metric.name.startswith(f"doctor/{x.operation}_")
        )
        return max((one.ranks or 0 for one in own), default=0) or None
    if metric.kind == "doctor" and evidence.readings:
        return len(evidence.readings.devices)
    return run.devices


def against_contract(
    clause: Clause, contract: Contract, devices: int | None, terms: Terms | None, evidence: Evidence
) -> Iterator[Doubt]:
    """Whether it was measured on what the clause says, for as long, and on a sound run."""
    metric, run = clause.metric, evidence.run
    if devices and (had := devices_in(metric, evidence)) != devices:
        if had is None:
            yield Doubt(tr("The run does not say how many devices it had. Set log.devices."))
        elif had < devices or metric.kind != "screen":  # spares are screened too
            words = tr("The clause is for {:,} devices, and the run had {:,}.", devices, had)
            yield Doubt(words, may_fail=metric.is_count and had < devices)
    fewest = evidence.history.fewest_devices if evidence.history else None
    if fewest and devices and fewest < devices == run.devices:
        words = tr("Some of its steps were on only {:,} devices. Add launcher.spares.", fewest)
        yield Doubt(words, may_fail=metric.is_count)
    if contract.device and (other := _other_device(contract.device, evidence)):
        name = find_profile(contract.device).name
        yield Doubt(tr("The contract is for the {}, and the run had the {}.", name, other))
    if clause.hours and not (hours := hours_of(metric, evidence)) >= clause.hours * (1 - 1e-9):
        words = tr("The clause asks for {:.4g} h, and the run had {:.4g} h.", clause.hours, hours)
        yield Doubt(words, may_fail=metric.is_count)
    if metric.needs_workload and metric.kind != "exam":
        yield from map(Doubt, _other_work(clause, terms, evidence))
    if why := not run.result.is_imported and metric.is_count and why_unseen(metric.name, run):
        yield Doubt(why, may_fail=True)
    yield from (Doubt(words, may_fail=True) for words in _upsets(clause, contract, evidence))


def _other_device(promised: str, evidence: Evidence) -> str | None:
    """A log that names no device is taken at the contract's word."""
    run = evidence.run
    if isinstance(run, ImportedRun):
        names = [run.record.workload.device]
    else:
        names = [run.result.environment.get("device", "?")]
        names += [one.name for one in evidence.readings.devices] if evidence.readings else []
        names += [evidence.screen.device] if evidence.screen else []
        names += (
            [evidence.history.joined.device] if evidence.history and evidence.history.joined else []
        )
    return next((name for name in names if name and shipped_name(name) != promised), None)


def hours_of(metric: Metric, evidence: Evidence) -> float:
    if metric.kind == "screen":
        return evidence.screen.minutes / 60 if evidence.screen else 0.0
    steady = evidence.figures.get(STEADY_SECONDS)
    return steady.value / 3600 if steady else 0.0


def _other_work(clause: Clause, terms: Terms | None, evidence: Evidence) -> Iterator[str]:
    run = evidence.run
    if evidence.precision == "fp8" and terms and not terms.allows_fp8:
        yield tr("The run was in fp8. To allow that, give the workload train.precision=fp8.")
    if not terms:
        return
    work, is_one_run = terms.work, clause.metric.kind != "speedup"
    if terms.batch_per_device:
        work = work.model_copy(update={"global_batch": terms.batch_per_device * (run.devices or 1)})
    is_named = run.result.environment.get("workload") == terms.standard
    if unknown := run.has_trained and unknown_of_speed(run):
        yield tr("The run's {}", unknown)
    elif found := differences(work, evidence.work, with_batch=is_one_run):
        yield tr("The run is not of the workload {}: {}.", clause.workload, found)
    elif not evidence.work.shape:
        yield tr("The run does not say which model it trained.")
    elif terms.standard and is_one_run and not (is_named or run.result.is_imported):
        yield tr("The run is not of the standard workload {}, unchanged.", terms.standard)


def differences(ours: Workload, theirs: Workload, with_batch: bool) -> str:
    found = [*work_differences(ours, theirs)]
    if with_batch and ours.global_batch and ours.global_batch != theirs.global_batch:
        found.append(
            tr("{}={}, then {}", "train.global_batch", ours.global_batch, theirs.global_batch)
        )
    return tr("; ").join(found)


def _upsets(clause: Clause, contract: Contract, evidence: Evidence) -> Iterator[str]:
    """No speed counts that was bought with wrong results, unless the contract allows for them."""
    run, metric = evidence.run, clause.metric
    if isinstance(run, ImportedRun) and any(one.wrong for one in run.record.collectives):
        yield tr("Some of the collectives' results failed their own check.")
    if metric.kind != "train" or metric.name == NUMERICS:
        return
    if evidence.receipts:
        yield tr("The run is a drill, with injected faults. Give a plain one.")
    same_run = (clause.workload, clause.given, bool(clause.hours))
    judged = {
        one.metric.name
        for one in contract.clauses
        if (one.workload, one.given, bool(one.hours)) == same_run and one.bound == "at_most"
    }
    names = [CORRUPTIONS, BAD_STEPS]
    names += ["stability/failed_checkpoints"] * metric.name.startswith("stability/")
    for name in (name for name in names if name not in judged):
        if count := max(evidence.figures.get(name, Figure(0)).value, run.metrics.get(name, 0)):
            yield tr("The run had {}={:g}, which no clause allows for.", name, count)


def of_reference(
    metric: Metric, reference: Evidence, work: Workload | None, devices: int | None
) -> Iterator[str]:
    """Why it sets no limit for this work on so many devices. Each follows "The reference's"."""
    run = reference.run
    if run.result.status != "ok":
        yield tr("run did not finish.")
    if run.is_emulated:
        yield tr("run was emulated.")
    trains = metric.kind in ("train", "drill", "speedup")
    if unknown := trains and run.has_trained and unknown_of_speed(run):
        yield unknown
    if not ((figure := reference.figures.get(metric.name)) and figure.value > 0):
        yield tr("result has no {}.", metric.name)
    elif figure.ends[1] == math.inf:
        yield tr("run has too few timed steps for an interval.")
    yield from flaws(metric, reference)
    if found := trains and work and differences(work, reference.work, metric.name in _OF_THE_BATCH):
        yield tr("work is another: {}.", found)
    if not metric.scales and devices and (had := devices_in(metric, reference)) != devices:
        yield tr("run had {} devices, and not {:,}.", had or tr("unknown"), devices)
