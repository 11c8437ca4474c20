"""The flow of an acceptance: the inventory, each run, and the search for a failure's cause."""

import math
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from seatrial.compose.requests import requests_for
from seatrial.compose.spec import quoted
from seatrial.core.errors import BadInput, RunFailed
from seatrial.core.results import RESULT_FILE, Result, now
from seatrial.core.writing import read_record, write_atomically
from seatrial.flows.agenda import Program
from seatrial.flows.contract_runs import Planned, screen_of
from seatrial.flows.orchestration import flow, task
from seatrial.flows.session import checked, run_trial
from seatrial.report.terminal import say
from seatrial.stages.acceptance.figures import Evidence
from seatrial.stages.acceptance.record import (
    INVENTORY_FILE,
    Agenda,
    Inventory,
    Judged,
)
from seatrial.stages.acceptance.stage import evidence_in, judge_clauses
from seatrial.stages.screen.stage import read_counters

_LONG_SOAK_HOURS = 1
# A soak ends by the clock. It has steps enough for this many times the short run's pace.
_MOST_PACE = 4
# Between its checkpoints. A fault then costs a soak of three days a third of a point.
_SAVE_SECONDS = 1800
_OVER_THE_PLAN = 2


@dataclass
class UnderWay:
    program: Program
    agenda: Agenda
    out: Path
    work: Path
    """Where the runs are made."""
    again: str
    """The command that carries on."""

    def failures(self) -> list[Judged]:
        """Of the clauses whose runs have been made here."""
        contract, runs = self.program.contract, evidence_in(self.work, self.agenda)
        judged = judge_clauses(contract, self.agenda, runs)
        return [x for x in judged if x.outcome == "fail" and x.run in self.program.jobs]

    def add(self, planned: Planned) -> Planned:
        jobs = {job.name: job for job in (*self.agenda.jobs, planned.job)}
        self.agenda = self.agenda.model_copy(update={"jobs": [*jobs.values()]})
        return planned


@flow(name="seatrial-accept", run_name="{state.out.name}")
def acceptance(state: UnderWay) -> Agenda:
    program = state.program
    take_inventory(state)
    for planned in program.jobs.values():
        is_long = planned.job.kind == "soak" and (planned.job.hours or 0) >= _LONG_SOAK_HOURS
        is_long &= not (state.work / planned.job.name).exists()
        if is_long and not program.site.spec.accept.keep_going and state.failures():
            say(
                "A clause has failed, so {} is not begun. accept.keep_going=true would.",
                planned.job.name,
            )
        else:
            run_job(state, planned)
    for planned in _searches_for_a_cause(state):
        say("A clause has failed. The run {} looks for the cause.", planned.job.name)
        with suppress(BadInput):  # the verdict stands without it
            run_job(state, state.add(planned))
    return state.agenda


@task(name="inventory")
def take_inventory(state: UnderWay) -> None:
    """If a resumed acceptance has other nodes or parts, it screens and measures those again."""
    spec, file = state.program.site.spec, state.work / INVENTORY_FILE
    before = read_record(file, Inventory)
    say("Reading the nodes' serial numbers and versions.")
    try:
        nodes = read_counters(spec.cluster, state.work / ".inventory", spec.faults.start_seconds)
    except RunFailed as error:  # the runs will meet it too, and be judged by it
        say("seatrial: {}", error)
        return
    inventory = before.followed_by(nodes, now()) if before else Inventory(date=now(), nodes=nodes)
    if before and (before.new_among(nodes) or before.gone != inventory.gone):
        stale = (x.name for x in state.agenda.jobs if x.kind in ("screen", "doctor"))
        for name in {*stale, "screen"}:
            shutil.rmtree(state.work / name, ignore_errors=True)
    write_atomically(file, inventory.model_dump_json(indent=1))


def run_job(state: UnderWay, planned: Planned) -> None:
    """As a subflow."""
    job, folder, site = planned.job, state.work / planned.job.name, state.program.site
    if has_ended(folder):
        return
    usual, more = ["report.enabled=false"], [f"out={quoted(str(folder))}"]
    if job.kind == "soak":
        short = Evidence.at(state.work / job.name.replace("soak-", "train-", 1))
        if not (short and (step := short.run.metrics.get("train/step_seconds"))):
            return
        seconds = (job.hours or 0) * 3600
        usual.append(f"checkpoint.every={math.ceil(min(_SAVE_SECONDS, seconds / 3) / step)}")
        more.append(f"train.steps={math.ceil(_MOST_PACE * seconds / step) + 10}")
    if site.spec.launcher.name == "slurm":  # unless the site has set its own limit
        minutes = (job.seconds or 0) / 60 * (1.1 if job.hours else _OVER_THE_PLAN)
        usual.append(f"launcher.minutes={60 + math.ceil(minutes)}")
    (request,) = requests_for(planned.command, [*usual, *planned.overrides, *more])
    request = checked(request.model_copy(update={"resume_command": state.again}))[0]
    if run_trial(request) == BadInput.exit_status:
        raise BadInput("The run {} was refused. Mend that, then: {}", job.name, state.again)


def _searches_for_a_cause(state: UnderWay) -> Iterator[Planned]:
    """A screen if there are nodes to tell apart, then a profile of each workload that was slow."""
    program, site = state.program, state.program.site
    timed = [
        x for x in state.failures() if program.contract.clauses[x.number - 1].metric.kind != "exam"
    ]
    if timed and "screen" not in program.jobs and site.spec.cluster.offered_nodes > 1:
        yield screen_of(site, None)
    screened = Evidence.at(state.work / "screen")
    if screened and screened.screen and screened.screen.outcome == "fail":
        return
    for one in (x for x in timed if x.value and x.metric.startswith("train/")):
        if (clause := program.contract.clauses[one.number - 1]).metric.is_timed:
            planned = program.work_of(clause).profile("profile-" + one.run.partition("-")[2])
            if not has_ended(state.work / planned.job.name):
                yield planned
            else:
                state.add(planned)


def has_ended(folder: Path) -> bool:
    return (folder / RESULT_FILE).exists() and Result.read(folder).status in ("ok", "diverged")
