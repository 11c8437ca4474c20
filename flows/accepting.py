"""`seatrial accept`: runs what a contract needs, and seals the evidence with its verdict."""

import io
import json
import re
import shlex
import shutil
import sys
import tempfile
import uuid
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stdout
from dataclasses import replace
from pathlib import Path
from statistics import mode

from seatrial.backends.profiles import DeviceProfile, profile_reported_as
from seatrial.compose.requests import requests_for
from seatrial.compose.spec import key_of_override
from seatrial.core.errors import BadInput, RunFailed
from seatrial.core.messages import message_of
from seatrial.core.results import now
from seatrial.core.secrets import redact
from seatrial.core.spec import users_path
from seatrial.core.writing import check_writable, fresh_name, write_atomically
from seatrial.flows import pods
from seatrial.flows.acceptance import UnderWay, acceptance, has_ended
from seatrial.flows.agenda import Program, given_runs, site_for
from seatrial.flows.contract_runs import Site
from seatrial.flows.default_contract import default_contract
from seatrial.flows.disks import naming_full_disk
from seatrial.flows.orchestration import orchestrated
from seatrial.flows.session import services_for
from seatrial.flows.verifying import check_intact, made_by
from seatrial.report.acceptance import print_acceptance, print_agenda
from seatrial.report.certificate import certificate_html
from seatrial.report.summary import REPORT_FILE
from seatrial.report.terminal import say
from seatrial.stages.acceptance import signing
from seatrial.stages.acceptance.contract import Contract, read_contract
from seatrial.stages.acceptance.evidence import copy_evidence, kept_override
from seatrial.stages.acceptance.pack import CHECKSUM_FILE, evidence_digest, seal, write_archive
from seatrial.stages.acceptance.record import (
    AGENDA_FILE,
    CONTRACT_FILE,
    INVENTORY_FILE,
    RUNS_FOLDER,
    Acceptance,
    Agenda,
)
from seatrial.stages.acceptance.stage import evidence_in, judge_pack
from seatrial.stages.doctor.profile import DoctorSpec
from seatrial.stages.doctor.stage import examine
from seatrial.stages.screen.stage import read_counters
from seatrial.stages.train.setup import precision_for
from seatrial.stages.verdict.record import VERDICT_FILE
from seatrial.trial.folder import locked
from seatrial.trial.spec import TrialSpec
from seatrial.trial.steps import profile_to_plan_for

WORK_FOLDER = "accept"
"""In the home. The runs are made there, since they hold weights and text."""
_A_GLANCE = DoctorSpec(seconds=0.01)
_MAY_CHANGE = re.compile(
    r"launcher(?!\.env)|home|accept\.|report\.|faults\.(max_restarts|start_seconds)"
)


def accept_anywhere(file: str | None, overrides: Sequence[str], is_dry: bool, as_json: bool) -> int:
    """Here, in the first of a job's pods, or by submitting such a job. Returns the exit status."""
    (request,) = requests_for("screen", overrides)
    launcher, stdout = None if is_dry else request.spec.launcher.name, sys.stdout

    def work() -> int:
        with redirect_stdout(io.StringIO() if as_json else stdout):
            status, found = _accept(file, overrides, is_dry)
        if as_json:
            record = Acceptance.read(found) if isinstance(found, Path) else found
            place = {"out": str(found)} if isinstance(found, Path) else {}
            print(json.dumps(place | json.loads(record.model_dump_json())))
        return status

    if launcher == "kubernetes":
        files = [str(users_path(file))] if file else []
        _accept(file, overrides, is_dry=True)
        out = _out_of(request.spec, overrides)
        again = _command_again(file, overrides, out)
        request = request.with_spec(out=out).model_copy(update={"resume_command": again})
        return pods.submit([request], [*files, *overrides, *["--json"] * as_json], "accept")
    if launcher == "external":
        status = pods.follow(request)
        return pods.lead(request, work) if status is None else status
    return work()


def _out_of(spec: TrialSpec, overrides: Sequence[str]) -> Path:
    is_typed = "out" in map(key_of_override, overrides)
    return spec.out if is_typed and spec.out else spec.home / "packs" / fresh_name("accept")


def _command_again(file: str | None, overrides: Sequence[str], out: Path) -> str:
    kept = (redact(one) for one in overrides if key_of_override(one) != "out")
    return shlex.join(["seatrial", "accept", *filter(None, [file]), *kept, f"out={out}"])


def _accept(file: str | None, overrides: Sequence[str], is_dry: bool) -> tuple[int, Path | Agenda]:
    """Returns the exit status, and the pack or a dry run's agenda."""
    contract = read_contract(users_path(file)) if file else None
    site = site_for(contract, overrides, is_dry)
    spec, out = site.spec, _out_of(site.spec, overrides)
    for key, folder in {"home": spec.home, "out": out}.items():
        check_writable(folder, key)
    if spec.accept.sign:
        signing.check_key(spec.accept.sign)
    earlier = _earlier(out, contract, site)
    if not contract:
        site = replace(site, profile=site.profile or _found_profile(site, is_dry))
        file = str(out / CONTRACT_FILE if earlier else _write_default(site))
        contract = read_contract(Path(file))
    again = _command_again(file, overrides, out)
    with ExitStack() as stack, naming_full_disk(out, spec.home):
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="seatrial-")))
        own_id = earlier.id if earlier else fresh_name(uuid.uuid4().hex[:6])
        work = spec.home / WORK_FOLDER / own_id
        is_sealed = earlier and not is_dry and (out / CHECKSUM_FILE).exists()
        if earlier and is_sealed and not _has_more_to_run(earlier, work, site):
            check_intact(out)
            say(
                "The acceptance in {} has already ended. To measure again, change out. A clause "
                "can keep its run, with from: {}.",
                *(out, out / RUNS_FOLDER / "NAME"),
            )
            return _hand_over(out, site), out
        given = dict(given_runs(contract, users_path(file or "").parent, site, work, scratch))
        program = Program(site, contract, given)
        program.check_jobs(work)
        if program.jobs and not is_dry:
            stack.enter_context(services_for(requests_for("run", site.overrides)[0]))
        if program.jobs and not site.profile and (profile := _found_profile(site, is_dry)):
            program = program.with_profile(profile)
        agenda = _agenda_of(program, own_id, earlier)
        print_agenda(agenda, contract.cluster)
        if is_dry:
            return 0, agenda
        work.mkdir(parents=True, exist_ok=True)
        stack.enter_context(locked(work))
        _open(out, work, program, agenda)
        if program.jobs:
            stack.enter_context(orchestrated(own_id))
            agenda = acceptance(UnderWay(program, agenda, out, work, again))
        _seal(out, work, agenda, site)
    return _hand_over(out, site), out


def _has_more_to_run(earlier: Agenda, work: Path, site: Site) -> bool:
    """A run that failed is tried again, as long as its folder is there to carry on in."""
    needed = {one.run for one in earlier.clauses} & {job.name for job in earlier.jobs}
    begun = [
        work / name for name in needed if (work / name).is_dir() or site.spec.accept.keep_going
    ]
    return work.is_dir() and not all(map(has_ended, begun))


def _found_profile(site: Site, is_dry: bool) -> DeviceProfile | None:
    """Where neither the contract nor the command names the device. A dry run starts no node."""
    spec = site.spec
    if spec.cluster.is_this_machine and site.is_host:  # only the durations rest on it
        with tempfile.TemporaryDirectory() as folder:
            precision = precision_for(spec.train, spec.cluster)
            return examine(_A_GLANCE, spec.cluster, 2, Path(folder), precision=precision).profile
    if spec.cluster.is_this_machine:
        return profile_to_plan_for(spec, say)
    if is_dry or site.is_host:
        return None
    say("No device is set, so the nodes are asked for theirs.")
    spec.home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=spec.home) as folder:  # the nodes must see it
        nodes = read_counters(spec.cluster, Path(folder), spec.faults.start_seconds)
    if not (nodes and (profile := profile_reported_as(mode(x.device for x in nodes.values())))):
        raise BadInput("The plan needs a device. Set device=NAME, or run `seatrial doctor` first.")
    return profile


def _write_default(site: Site) -> Path:
    file = site.spec.home / "contracts" / f"{fresh_name('default')}.yaml"
    write_atomically(file, default_contract(site))
    say("There is no contract, so this one is used. Edit it as a start: {}", file)
    return file


def _earlier(out: Path, contract: Contract | None, site: Site) -> Agenda | None:
    """The acceptance that `out` holds, if it is this one."""
    if not (out / AGENDA_FILE).exists():
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise BadInput(
                "out={} is not empty, and a pack holds nothing else. Choose another out.", out
            )
        return None
    earlier = Agenda.read(out)
    if not re.fullmatch(r"[\w-]+", earlier.id):
        raise BadInput("{} is missing or damaged. Copy the whole of the pack.", out / AGENDA_FILE)
    if contract and read_contract(out / CONTRACT_FILE).content != contract.content:
        raise BadInput("out={} holds the pack of another contract. Choose another out.", out)
    before, after = (
        [one for one in some if not _MAY_CHANGE.match(key_of_override(one))]
        for some in (earlier.overrides, map(kept_override, site.typed))
    )
    if odd := sorted({*before} ^ {*after}):
        raise BadInput("out={} was begun with other settings: {}. Choose another out.", out, odd[0])
    return earlier


def _agenda_of(program: Program, own_id: str, earlier: Agenda | None) -> Agenda:
    given = [program.given[x.given].run.devices or 1 for x in program.contract.clauses if x.given]
    overrides = [
        *(earlier.overrides if earlier else ()),
        *map(kept_override, program.site.typed),
    ]
    return Agenda(
        id=own_id,
        seatrial=made_by(),
        began=earlier.began if earlier else now(),
        devices=program.site.devices if program.jobs else program.contract.devices or max(given),
        jobs=[one.job for one in program.jobs.values()],
        clauses=program.sources,
        workloads=program.terms,
        overrides=[*dict.fromkeys(overrides)],
    )


def _open(out: Path, work: Path, program: Program, agenda: Agenda) -> None:
    """Until it is sealed again, the pack has no verdict that could be taken for the new one."""
    for one in (x.run.folder for x in program.given.values() if x.run.folder.parent != work):
        copy_evidence(one, work / one.name)
    for stale in (CHECKSUM_FILE, VERDICT_FILE, REPORT_FILE):
        (out / stale).unlink(missing_ok=True)
    for stale in (RUNS_FOLDER, signing.SIGNATURES_FOLDER):
        shutil.rmtree(out / stale, ignore_errors=True)
    out.mkdir(parents=True, exist_ok=True)
    (out / CONTRACT_FILE).write_bytes(program.contract.content)
    write_atomically(out / AGENDA_FILE, agenda.model_dump_json(indent=1) + "\n")


def _seal(out: Path, work: Path, agenda: Agenda, site: Site) -> None:
    """The verdict is given on the pack's copies, so that it is the one that `verify` will give."""
    for name in evidence_in(work, agenda):
        copy_evidence(work / name, out / RUNS_FOLDER / name)
    if (work / INVENTORY_FILE).exists():
        shutil.copyfile(work / INVENTORY_FILE, out / INVENTORY_FILE)
    agenda = agenda.model_copy(update={"ended": now()})
    write_atomically(out / AGENDA_FILE, agenda.model_dump_json(indent=1) + "\n")
    judged = judge_pack(out)
    write_atomically(out / VERDICT_FILE, judged.model_dump_json(indent=1) + "\n")
    page = certificate_html(judged, evidence_digest(out), site.spec.report.language)
    write_atomically(out / REPORT_FILE, page)
    seal(out)


def _hand_over(out: Path, site: Site) -> int:
    """The answer comes first, since a key that fails must not hide it."""
    spec, judged = site.spec.accept, Acceptance.read(out)
    print_acceptance(judged, out)
    try:
        if spec.sign:
            say("It is signed with the key {}.", signing.sign(out, spec.sign))
    except RunFailed as error:  # whose status would read as a failed clause
        raise BadInput(message_of(error)) from None
    if spec.archive:
        say("Its archive is {}", write_archive(out))
    return judged.exit_status
