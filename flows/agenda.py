"""Checks a contract against the cluster, and lists what must be run, before any of it is."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from seatrial.backends.profiles import DeviceProfile, find_profile, profile_reported_as
from seatrial.backends.registry import find_hardware
from seatrial.compose.requests import requests_for
from seatrial.compose.spec import key_of_override
from seatrial.core.errors import BadInput
from seatrial.core.messages import tr
from seatrial.core.results import RESULT_FILE
from seatrial.flows.comparison import find_runs
from seatrial.flows.contract_runs import Planned, Site, Work, doctor_of, exam_of, offered, screen_of
from seatrial.flows.importing import Importer
from seatrial.flows.session import checked
from seatrial.stages.acceptance.contract import PUBLISHED, Clause, Contract
from seatrial.stages.acceptance.doubts import of_reference
from seatrial.stages.acceptance.evidence import copy_evidence
from seatrial.stages.acceptance.figures import Evidence
from seatrial.stages.acceptance.metrics import NUMERICS
from seatrial.stages.acceptance.record import Sources, Terms, terms_key
from seatrial.stages.acceptance.stage import devices_for
from seatrial.stages.doctor.profile import chosen_profile
from seatrial.stages.importing.record import Workload
from seatrial.stages.verdict.published import like_for_like
from seatrial.stages.verdict.reference import reference_for
from seatrial.trial.spec import TrialSpec

# A contract may come from the other party, so it starts no program and chooses no place.
_OF_THE_SITE = re.compile(
    r"(launcher|backend|home|out|experiment|accept|ui|schedule|multirun|compare|report)(\.|$)"
    r"|screen\.topology|checkpoint\.(local|durable$|per_node)|data\.scheduler|posttrain"
)
_OF_THE_CONTRACT = re.compile(
    r"(model|workload)(\.|$)|recipe$|train(\.(seq_len|global_batch|init|mask_documents))?$"
)
_OF_THE_CLAUSES = re.compile(r"compare\.baseline|screen\.(enabled|only|previous)|train\.hours")
_FOR_EVERY_RUN = ("screen", "doctor", "drill", "faults", "checkpoint", "speedup")
_ORDER = ("screen", "doctor", "train", "speedup", "exam", "drill", "soak")


def site_for(contract: Contract | None, overrides: Sequence[str], is_dry: bool) -> Site:
    settings = contract.settings if contract else ()
    _check_settings(settings)
    _check_typed(overrides, agreed={*map(key_of_override, settings)})
    keys, spec = {*map(key_of_override, overrides)}, requests_for("screen", overrides)[0].spec
    runs_here = not contract or not all(clause.given for clause in contract.clauses)
    sees_devices = spec.cluster.is_this_machine or spec.launcher.name == "external"
    found = ["backend=auto"] * (
        runs_here and sees_devices and not {"backend", "backend.name"} & keys
    )
    spec = requests_for("screen", [*found, *overrides, *settings])[0].spec
    typed = [one for one in overrides if key_of_override(one) != "out"]
    typed = [f"backend={spec.backend.name}"] * len(found) + typed
    promised = contract.devices if contract else None
    site = Site(spec, tuple(typed), settings, promised or 1)
    if not runs_here:
        return site
    profile, capabilities = _profile(contract, spec), spec.cluster.capabilities
    is_cpu = capabilities.ranks_share_device and not capabilities.emulates
    if profile and is_cpu and not profile.is_host:
        if not is_dry:
            raise BadInput(
                "The {} is not what backend={} trains on. Set backend, or add --dry-run.",
                *(profile.name, spec.backend.name),
            )
        devices = promised or spec.plan.devices or profile.devices_per_node
        return replace(site, devices=devices, profile=profile, is_on_paper=True)
    if promised and promised > (there := offered(spec)) and not capabilities.emulates:
        on_paper = tr(" To plan for devices that are not here, set device=NAME.") * (
            is_dry and is_cpu
        )
        raise BadInput(
            "The contract is for {:,} devices, and the cluster has {:,} without its spares and "
            "excluded hosts. Give the launcher all its nodes.{}",
            *(promised, there, on_paper),
        )
    return replace(site, devices=promised or offered(spec), profile=profile)


def _check_typed(overrides: Sequence[str], agreed: set[str]) -> None:
    for override in overrides:
        key = key_of_override(override)
        _check_is_no_clauses(override)
        is_fp8 = key == "train.precision" and "fp8" in override
        if _OF_THE_CONTRACT.match(key) or is_fp8:
            raise BadInput(
                "{} changes what is judged, so it belongs in the contract, under workloads.",
                override,
            )
        if key in agreed:
            raise BadInput("{} is among the contract's settings. Drop {}.", key, override)


def _check_is_no_clauses(override: str) -> None:
    if _OF_THE_CLAUSES.match(key_of_override(override)):
        raise BadInput("The clauses decide that, with hours, of and from. Drop {}.", override)


def _check_settings(settings: Sequence[str]) -> None:
    with _about(tr("The contract's settings")):
        _check_own(settings)
        for one in settings:
            if key_of_override(one).partition(".")[0] not in _FOR_EVERY_RUN:
                raise BadInput("{} is not for every run. Put it under workloads.", one)


def _profile(contract: Contract | None, spec: TrialSpec) -> DeviceProfile | None:
    cluster, promised = spec.cluster, contract and contract.device and find_profile(contract.device)
    is_real = cluster.is_this_machine and not cluster.capabilities.ranks_share_device
    name = find_hardware(spec.backend.name).name if is_real else None
    if promised and name and name not in promised.reported_as:
        raise BadInput(
            "The contract is for the {}, and this machine has the {}.", promised.name, name
        )
    if spec.device.name or not (promised or cluster.capabilities.emulates):
        chosen = chosen_profile(spec.device, spec.home, spec.backend.name)
        return chosen or (profile_reported_as(name) if name else None)
    return promised or find_profile(str(cluster.capabilities.emulates))


def given_runs(
    contract: Contract, beside: Path, site: Site, work: Path, scratch: Path
) -> Iterator[tuple[str, Evidence]]:
    """Each run and log that the contract names. A path is taken from the contract's folder."""
    names = [
        x for one in contract.clauses for x in (one.given, one.of != PUBLISHED and one.of) if x
    ]
    of_logs = [one for one in site.overrides if key_of_override(one).startswith("log.")]
    for number, name in enumerate(dict.fromkeys(names), 1):
        plain = re.sub(r"[^\w.-]+", "_", Path(name).name, flags=re.ASCII).strip("._")[:40]
        folder = work / f"given-{number}-{plain}".rstrip("-")
        if not (folder / RESULT_FILE).exists():
            path, folder = beside / Path(name).expanduser(), scratch / folder.name
            importer = Importer(site.spec, of_logs)
            runs = find_runs(str(path) if path.exists() else name, site.spec.home, importer)
            if len(runs) > 1:
                raise BadInput("{} holds {} runs. Name one of them.", name, len(runs))
            copy_evidence(runs[0].folder, folder)
        if evidence := Evidence.at(folder):
            yield name, evidence


@dataclass
class Program:
    """What `accept` will do."""

    site: Site
    contract: Contract
    given: Mapping[str, Evidence]
    """The runs and logs that the contract names, by its words for them."""
    jobs: dict[str, Planned] = field(default_factory=dict)
    sources: list[Sources] = field(default_factory=list)
    terms: dict[str, Terms] = field(default_factory=dict)
    _works: dict[str, Work] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, overrides in self.contract.workloads.items():
            with _about(tr("The workload {}", name)):
                _check_own(overrides)
        for clause in self.contract.clauses:
            with _about(
                tr("Clause {}", clause.number)
                + (f" ({clause.workload})" if clause.workload else "")
            ):
                self._add(clause)
        ordered = sorted(self.jobs.values(), key=lambda one: _ORDER.index(one.job.kind))
        self.jobs = {one.job.name: one for one in ordered}

    def check_jobs(self, work: Path) -> None:
        for one in self.jobs.values() if not self.site.is_on_paper else ():
            with _about(tr("The run {}", one.job.name)):
                checked(
                    requests_for(one.command, [*one.overrides, f"out={work / one.job.name}"])[0],
                    False,
                )

    def work_of(self, clause: Clause) -> Work:
        devices = devices_for(clause, self.contract.devices, self.site.devices)
        key, name = terms_key(clause.workload, devices), str(clause.workload)
        if key not in self._works:
            alike = (
                x.of for x in self.contract.clauses if x.workload == name and x.of in self.given
            )
            like = next((self.given[str(of)].work for of in alike), Workload())
            own = self.contract.workloads.get(name, ())
            self._works[key] = Work(self.site, name, own, devices, like)
        return self._works[key]

    def _add(self, clause: Clause) -> None:
        devices = devices_for(clause, self.contract.devices, self.site.devices)
        key, kind = terms_key(clause.workload, devices), clause.metric.kind
        if clause.workload and kind == "exam":
            self.terms.setdefault(key, Terms(work=Workload()))
        elif clause.workload and not (clause.given and key in self.terms):
            self.terms[key] = self.work_of(clause).terms(is_run_here=not clause.given)
        if clause.of:
            self._check_reference(clause, devices, self.terms.get(key))
        run = (
            self.given[clause.given].run.folder.name
            if clause.given
            else self._job_for(clause, devices)
        )
        reference = (
            self.given[clause.of].run.folder.name if clause.of in self.given and clause.of else None
        )
        self.sources.append(Sources(run=run, reference=reference))

    def _job_for(self, clause: Clause, devices: int | None) -> str:
        site, kind, workload = self.site, clause.metric.kind, str(clause.workload)
        if devices and devices > site.devices:
            raise BadInput("it is for {:,} devices, and there are {:,}.", devices, site.devices)
        ending = f"-on-{devices}" if devices and devices != site.devices else ""
        if kind == "screen":
            return self._longest(screen_of(site, clause.hours))
        if kind == "doctor":
            return self._longest(doctor_of(site, f"doctor{ending}", devices or site.devices))
        if kind == "exam":
            own = self.contract.workloads.get(workload, ())
            return self._longest(exam_of(site, f"exam-{workload}", workload, own))
        work, name = self.work_of(clause), workload + ending
        if clause.metric.name == NUMERICS:
            reference_for(work.terms(is_run_here=True).standard)
            covered = work.covered()
            name = workload if covered == site.devices else f"{workload}-on-{covered}"
        elif kind != "speedup" and (covered := work.covered()) != devices:
            raise BadInput(
                "it would train on {:,} devices, and not {:,}. Change its layout, or give the "
                "clause devices: {}.",
                *(covered, devices, covered),
            )
        if kind == "speedup":
            scaling = clause.metric.name.removeprefix("speedup/").removesuffix("_efficiency")
            return self._longest(work.scaling(f"{scaling}-{name}", scaling))
        if kind == "drill":
            return self._longest(work.drill(f"drill-{name}"))
        short = self._longest(work.training(f"train-{name}"))
        return self._longest(work.soak(f"soak-{name}", clause.hours)) if clause.hours else short

    def _longest(self, planned: Planned) -> str:
        """Clauses that need the same run share it, for the longest time that any asks."""
        name = planned.job.name
        if name not in self.jobs or (planned.job.hours or 0) > (self.jobs[name].job.hours or 0):
            self.jobs[name] = planned
        return name

    def _check_reference(self, clause: Clause, devices: int | None, terms: Terms | None) -> None:
        if clause.of != PUBLISHED:
            work = terms.work if terms else None
            flaws = of_reference(clause.metric, self.given[str(clause.of)], work, devices)
            if flaw := next(flaws, None):
                is_log = self.given[str(clause.of)].run.result.is_imported
                how = tr(" `seatrial import LOG KEY=VALUE out=DIR` makes a folder to name instead.")
                raise BadInput(
                    "of: {} cannot set its limit. The reference's {}{}",
                    clause.of,
                    flaw,
                    how * is_log,
                )
            return
        if not (terms and terms.standard):
            raise BadInput("only a standard workload, unchanged, has published speeds.")
        if (profile := self.site.profile) and not clause.given:
            spec = self.work_of(clause).request().spec
            precision = spec.train.precision or next(iter(profile.peak_tflops))
            names = (profile.name, *profile.reported_as)
            version = spec.workload.version or 1
            if not any(
                like_for_like(terms.standard, version, x, precision, devices or 0) for x in names
            ):
                raise BadInput(
                    "nothing is published for it on {:,} × {} in {}. Give a figure or a run.",
                    *(devices, profile.name, precision),
                )

    def with_profile(self, profile: DeviceProfile) -> "Program":
        return Program(replace(self.site, profile=profile), self.contract, self.given)


def _check_own(overrides: Sequence[str]) -> None:
    for override in overrides:
        key, value = key_of_override(override), override.partition("=")[2]
        _check_is_no_clauses(override)
        is_section = value.lstrip().startswith("{") and "." not in key
        if _OF_THE_SITE.match(key) or is_section or "${" in value:
            raise BadInput("{} has no place in a contract. Give it on the command line.", override)
    requests_for("train", overrides)


@contextmanager
def _about(what: str) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        raise BadInput("{}: {}", what, error) from None
