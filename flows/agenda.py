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
from seatrial.flows.contract_runs import Planned, Site, Work, doctor_of, exam_of, offered, screen_of
from seatrial.flows.session import checked
from seatrial.stages.acceptance.contract import PUBLISHED, Clause, Contract
from seatrial.stages.acceptance.doubts import of_reference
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
    r"(launcher|backend|home|out|experiment|accept|ui|schedule|multirun|compare|report|screen)(\.|$)"
    r"|checkpoint\.(local|durable$|per_node)|data\.scheduler|posttrain|train\.hours"
)
_OF_THE_CONTRACT = re.compile(
    r"(model|workload)(\.|$)|recipe$|compare\.baseline|screen\.(enabled|only|previous)"
    r"|train(\.(seq_len|global_batch|init|mask_documents|hours))?$"
)
_ORDER = ("screen", "doctor", "train", "speedup", "exam", "drill", "soak")


def site_for(contract: Contract | None, overrides: Sequence[str], is_dry: bool) -> Site:
    keys = [*map(key_of_override, overrides)]
    for key, override in zip(keys, overrides, strict=True):
        if _OF_THE_CONTRACT.match(key) or re.fullmatch(r"\+*train\.precision=\W?fp8\W?", override):
            raise BadInput(
                "{} changes what is judged, so it belongs in the contract, under workloads.",
                override,
            )
    kept = [one for key, one in zip(keys, overrides, strict=True) if key != "out"]
    runs_here = not contract or not all(clause.given for clause in contract.clauses)
    spec = requests_for("screen", overrides)[0].spec
    sees_devices = spec.cluster.is_this_machine or spec.launcher.name == "external"
    if runs_here and sees_devices and not {"backend", "backend.name"} & {*keys}:
        spec = requests_for("screen", ["backend=auto", *overrides])[0].spec
        kept.insert(0, f"backend={spec.backend.name}")
    promised = contract.devices if contract else None
    if not runs_here:
        return Site(spec, tuple(kept), promised or 1)
    profile, capabilities = _profile(contract, spec), spec.cluster.capabilities
    if (
        profile
        and not profile.is_host
        and capabilities.ranks_share_device
        and not capabilities.emulates
    ):
        if not is_dry:
            raise BadInput(
                "The {} is not what backend={} trains on. Set backend, or add --dry-run.",
                *(profile.name, spec.backend.name),
            )
        devices = promised or spec.plan.devices or profile.devices_per_node
        return Site(spec, tuple(kept), devices, profile, is_on_paper=True)
    if promised and promised > (there := offered(spec)) and not capabilities.emulates:
        raise BadInput(
            "The contract is for {:,} devices, and the cluster has {:,} without its spares and "
            "excluded hosts. Give the launcher all its nodes.",
            *(promised, there),
        )
    return Site(spec, tuple(kept), promised or offered(spec), profile)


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
                raise BadInput("of: {} cannot set its limit. The reference's {}", clause.of, flaw)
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
