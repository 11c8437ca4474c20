"""Judges a contract by the runs in a pack. `accept` and `verify` both come through here."""

import hashlib
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from seatrial.backends.profiles import find_profile
from seatrial.core.errors import BadInput
from seatrial.core.writing import read_record
from seatrial.stages.acceptance.causes import likely_cause
from seatrial.stages.acceptance.clauses import Case, judge_clause
from seatrial.stages.acceptance.contract import Clause, Contract, read_contract
from seatrial.stages.acceptance.figures import Evidence
from seatrial.stages.acceptance.hosts import hosts_of, unscreened
from seatrial.stages.acceptance.metrics import NUMERICS
from seatrial.stages.acceptance.record import (
    CONTRACT_FILE,
    INVENTORY_FILE,
    RUNS_FOLDER,
    Acceptance,
    Agenda,
    Inventory,
    Judged,
    Kind,
    RunSummary,
    terms_key,
)
from seatrial.stages.acceptance.scope import bearing_overrides, not_shown, remarks
from seatrial.stages.verdict.record import worst
from seatrial.stages.verdict.runs import basis_of
from seatrial.stages.verdict.speed import means_of

_MOST_POINTS = 200
_OF_THE_SAME_WORK: tuple[Kind, ...] = ("soak", "profile")
_SOFTWARE = ("seatrial", "git_commit", "python", "torch", "deepspeed", "numpy", "platform")


def devices_for(clause: Clause, promised: int | None, offered: int) -> int | None:
    """Those that it must be measured on. An exam and a twin's arithmetic need no number."""
    is_free = clause.metric.kind == "exam" or clause.metric.name == NUMERICS
    return clause.devices or (None if is_free else promised or (None if clause.given else offered))


def judge_pack(folder: Path) -> Acceptance:
    contract, agenda = read_contract(folder / CONTRACT_FILE), Agenda.read(folder)
    inventory = read_record(folder / INVENTORY_FILE, Inventory)
    runs = evidence_in(folder / RUNS_FOLDER, agenda)
    clauses = judge_clauses(contract, agenda, runs, inventory)
    references = {one.reference for one in agenda.clauses} - {one.run for one in agenda.clauses}
    own = {name: one for name, one in runs.items() if name not in references}
    facts = [one.run.result.environment for one in own.values()]
    hosts = hosts_of(inventory, [*own.values()])
    named = [*(host.device for host in hosts), *(one.get("device") for one in facts)]
    found = next(filter(None, named), "")
    return Acceptance(
        verdict=worst(clause.outcome for clause in clauses),
        cluster=contract.cluster,
        buyer=contract.buyer,
        vendor=contract.vendor,
        device=find_profile(contract.device).name if contract.device else found,
        devices=contract.devices or agenda.devices,
        began=agenda.began,
        ended=agenda.ended or agenda.began,
        seatrial=agenda.seatrial,
        contract_sha256=hashlib.sha256(contract.content).hexdigest(),
        clauses=clauses,
        remarks=[*remarks(clauses, [*own.values()], inventory)],
        not_shown=[*dict.fromkeys(not_shown(contract, agenda, clauses, own, hosts))],
        overrides=bearing_overrides(agenda),
        runs=[*_summaries(agenda, runs)],
        hosts=hosts,
        excluded=[*dict.fromkeys(_excluded(own))],
        versions={key: one[key] for one in reversed(facts) for key in _SOFTWARE if key in one},
    )


def evidence_in(runs: Path, agenda: Agenda) -> dict[str, Evidence]:
    """A run whose result or config cannot be read is as one that was not made."""
    named = [name for one in agenda.clauses for name in (one.run, one.reference) if name]
    there = {folder.name for folder in runs.glob("*") if folder.is_dir()}
    found = {}
    for name in dict.fromkeys([*(job.name for job in agenda.jobs), *named]):
        with suppress(BadInput):
            if name in there and (one := Evidence.at(runs / name)) and one.run.settings is not None:
                found[name] = one
    return found


def judge_clauses(
    contract: Contract,
    agenda: Agenda,
    runs: Mapping[str, Evidence],
    inventory: Inventory | None = None,
) -> list[Judged]:
    damaged = BadInput("The pack's agenda is not of its contract. Copy the whole of the pack.")
    if len(agenda.clauses) != len(contract.clauses):
        raise damaged
    made = {job: runs[job.name] for job in agenda.jobs if job.name in runs}
    by_work = {(job.kind, job.workload, job.devices): one for job, one in made.items()}
    judged = []
    for clause, sources in zip(contract.clauses, agenda.clauses, strict=True):
        devices, own = devices_for(clause, contract.devices, agenda.devices), runs.get(sources.run)
        terms = agenda.workloads.get(terms_key(clause.workload, devices))
        if clause.workload and not terms:
            raise damaged
        soak, profile = (
            None if clause.given else by_work.get((kind, clause.workload, devices))
            for kind in _OF_THE_SAME_WORK
        )
        screen = own and clause.metric.kind == "screen" and own.screen
        left_out = unscreened(screen, [*made.values()], inventory) if screen else []
        reference = runs.get(sources.reference or "")
        one = judge_clause(Case(clause, contract, devices, terms, own, reference, soak, left_out))
        if own and one.outcome == "fail":
            others = [] if clause.given else [x for x in made.values() if not x.receipts]
            cause = likely_cause(clause.metric, own, others, profile, known=one.cause)
            one = one.model_copy(update={"cause": cause})
        judged.append(one)
    return judged


def _excluded(runs: Mapping[str, Evidence]) -> Iterator[str]:
    for one in runs.values():
        yield from map(str, one.run.settings.get("launcher.exclude") or ())


def _summaries(agenda: Agenda, runs: Mapping[str, Evidence]) -> Iterator[RunSummary]:
    kinds = {one.reference: "reference" for one in agenda.clauses if one.reference}
    kinds |= {one.run: "given" for one in agenda.clauses}
    made = {job.name: job.kind for job in agenda.jobs}
    for name, kind in (made | {k: v for k, v in kinds.items() if k not in made}).items():
        if not (one := runs.get(name)):
            yield RunSummary.model_validate({"name": name, "kind": kind, "status": "not run"})
            continue
        run, facts = one.run, one.run.result.environment
        stages = [x for metric, x in run.metrics.items() if metric.endswith("/stage_seconds")]
        yield RunSummary.model_validate(
            {
                "name": name,
                "kind": kind,
                "status": run.result.status,
                "date": facts.get("date", ""),
                "seconds": max(sum(stages), run.metrics.get("stability/wall_seconds", 0)) or None,
                "device": facts.get("device", ""),
                "devices": None if one.screen else run.devices,
                "layout": facts.get("layout", ""),
                "precision": run.has_trained * (run.settings.get("train.precision") or ""),
                "basis": basis_of(run),
                **_curves(one),
            }
        )


def _curves(evidence: Evidence) -> dict[str, list[float]]:
    """Times are means, so that no stall is thinned away."""
    if not (steps := evidence.run.steps):
        return {}
    parts = min(_MOST_POINTS, len(steps.number))
    shares = means_of(steps.is_timed.astype(np.float64), parts)
    sums = means_of(np.where(steps.is_timed, steps.seconds, 0.0), parts)
    seconds = sums / np.where(shares > 0, shares, math.nan)
    losses = steps.loss[np.arange(parts) * len(steps.loss) // parts]
    curves = {"losses": losses} | ({} if evidence.run.is_emulated else {"step_seconds": seconds})
    return {name: [float(f"{x:.5g}") for x in values] for name, values in curves.items()}
