"""The runs that a contract's clauses call for: each one's command, overrides and modelled time."""

import math
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from seatrial.backends.profiles import DeviceProfile
from seatrial.compose.requests import requests_for
from seatrial.compose.spec import compose, key_of_override
from seatrial.core.errors import BadInput
from seatrial.core.messages import message_of
from seatrial.core.spec import changed
from seatrial.core.updates import ignore
from seatrial.distributed.layout import divisors
from seatrial.flows.workloads import with_departures
from seatrial.stages.acceptance.contract import standard_workloads
from seatrial.stages.acceptance.record import Job, Kind, Terms
from seatrial.stages.doctor.stage import every_device
from seatrial.stages.importing.record import Workload
from seatrial.stages.importing.workload import sizes_of
from seatrial.stages.plan.stage import NothingFits, Plan, PlannedLayout
from seatrial.trial.inputs import possible_shapes, vocab_of
from seatrial.trial.planning import USUAL_SEQ_LEN, dry_run, usual_batch
from seatrial.trial.recipe import with_recipe
from seatrial.trial.sizing import sized
from seatrial.trial.spec import Request, TrialSpec

_TRAINS_ALONE = (
    *("scaling.enabled=false", "pilot.enabled=false", "eval.enabled=false"),
    *("train.export=false", "train.validations=1", "checkpoint.final=false"),
)
_STEPS, _PROFILED_STEPS = 50, 9
_OF_A_DRILL = ("kill", "hang")
# In seconds, on a CPU and on accelerators.
_DOCTOR, _RESTART = (15, 60), (10, 180)


@dataclass(frozen=True)
class Site:
    """The cluster as the command gives it."""

    spec: TrialSpec
    typed: tuple[str, ...]
    settings: tuple[str, ...]
    """The contract's."""
    devices: int
    profile: DeviceProfile | None = None
    """Of the device, if it is known before any run."""
    is_on_paper: bool = False
    """A dry run, of devices that are not at hand."""

    @property
    def overrides(self) -> tuple[str, ...]:
        return (*self.typed, *self.settings)

    @property
    def is_host(self) -> bool:
        """Whether a node's ranks share one device."""
        return not self.is_on_paper and self.spec.cluster.capabilities.ranks_share_device


@dataclass(frozen=True)
class Planned:
    job: Job
    command: str
    overrides: tuple[str, ...]


@dataclass
class Work:
    """One of a contract's workloads, on some number of devices."""

    site: Site
    name: str
    own: Sequence[str]
    """The contract's overrides."""
    devices: int | None
    like: Workload = field(default_factory=Workload)
    """What its reference trained, which gives the sizes that the contract leaves open."""

    def __post_init__(self) -> None:
        self._keys = {*map(key_of_override, self.own)}
        self._is_standard = self.name in standard_workloads()
        self._overrides = self._for_training()
        self._requests: dict[tuple[str, ...], Request] = {}
        self._plans: dict[tuple[str, ...], PlannedLayout | None] = {}

    def _for_training(self) -> tuple[str, ...]:
        site, keys = self.site, self._keys
        given = (*[f"workload={self.name}"] * self._is_standard, *site.overrides, *self.own)
        if self._is_standard or "workload" in keys:
            devices = self.devices or site.devices
            is_fewer = site.is_on_paper or devices < offered(site.spec)
            return (*given, *[f"plan.devices={devices}"] * is_fewer)
        if "recipe" in keys:
            return (*given, *self._layout(given))
        has_data = any(key in ("data", "data.path", "preset") for key in keys)
        has_length = "train.budget_flops" in keys
        usual = [*_TRAINS_ALONE, *["data=synthetic"] * (not has_data)]
        usual += [f"train.steps={_STEPS}"] * (not has_length)
        spec, devices = compose([*usual, *given]), self.devices or 1
        if not spec.model.hidden:
            raise BadInput("it has no model. Add one, such as model=llama3_1_8b.")
        length = spec.train.seq_len if site.is_host else spec.model.context or USUAL_SEQ_LEN
        length = spec.train.seq_len if "train.seq_len" in keys else self.like.seq_len or length
        batch = math.lcm(spec.train.global_batch, devices, spec.parallel.dp)
        batch = batch if site.is_host else usual_batch(devices, length)
        if self.like.global_batch and self.like.devices:  # as much for each device as it had
            batch = max(1, self.like.global_batch * devices // self.like.devices)
        usual += [f"train.seq_len={length}", f"train.global_batch={batch}"]
        usual += [f"data.vocab={min(spec.data.vocab, spec.model.vocab or 2**30)}"] * (not has_data)
        return (*usual, *given, *self._layout(given))

    def _layout(self, given: Sequence[str]) -> list[str]:
        """Over all the devices, in whatever is left open."""
        keys, devices = {*map(key_of_override, given)}, self.devices
        if not devices or {"parallel", "parallel.dp"} & keys:
            return []
        if not self.site.is_host:
            return ["plan.choose=true", f"plan.devices={devices}"]
        layout, each = compose(given).parallel, self.site.spec.launcher.ranks_per_node or 1
        return [f"parallel.dp={max(layout.dp, devices * each * layout.dp // layout.ranks)}"]

    def request(self, *more: str) -> Request:
        if more not in self._requests:
            (request,) = requests_for("train", [*self._overrides, *more])
            on_paper = self.site.profile if self.site.is_on_paper else None
            self._requests[more] = with_departures(with_recipe(sized(request, on_paper)))
        return self._requests[more]

    def terms(self, is_run_here: bool) -> Terms:
        """An earlier run or a log may have had any batch that the contract does not state."""
        request = self.request() if is_run_here else self._unsized()
        spec, shape = request.spec, possible_shapes(request.spec)[0]
        each = None if "train.global_batch" in self._keys else spec.workload.batch_per_device
        is_stated = is_run_here or spec.workload.name or "train.global_batch" in self._keys
        if self._is_standard and request.departures:
            raise BadInput(
                "it differs from the standard one in {}. Give it another name, or drop that.",
                ", ".join(request.departures),
            )
        work = Workload(
            global_batch=spec.train.global_batch
            if is_stated and (is_run_here or not each)
            else None,
            seq_len=spec.train.seq_len,
            sizes=sizes_of(shape),
            shape=shape,
        )
        return Terms(
            work=work,
            batch_per_device=None if is_run_here else each,
            standard=spec.workload.name if self._is_standard or request.departures == () else None,
            allows_fp8=spec.train.precision == "fp8" and "train.precision" in self._keys,
        )

    def _unsized(self) -> Request:
        (request,) = requests_for("train", self._overrides)
        return with_recipe(request)

    def covered(self) -> int:
        """The devices that it would train on."""
        spec = self.request().spec
        ranks = (spec.plan.choose and spec.plan.devices) or spec.parallel.ranks
        is_shared = self.site.is_host and not spec.cluster.capabilities.emulates
        return spec.cluster.nodes_for(ranks) if is_shared else ranks

    def plan(self, *more: str) -> PlannedLayout | None:
        """None, if the device is not known."""
        if more not in self._plans:
            profile = self.site.profile
            self._plans[more] = _plan(self.request(*more), profile) if profile else None
        return self._plans[more]

    def training(self, name: str) -> Planned:
        return self._planned(name, "train", "train", self._overrides)

    def soak(self, name: str, hours: float) -> Planned:
        """Its most steps follow from the pace of the short run, once that is known."""
        short = self._planned(name, "soak", "train", (*self._overrides, f"train.hours={hours!r}"))
        job = short.job.model_copy(update={"hours": hours, "seconds": hours * 3600})
        return Planned(job, short.command, short.overrides)

    def drill(self, name: str) -> Planned:
        overrides = (f"drill.faults=[{','.join(_OF_A_DRILL)}]", *self._overrides)
        drill = compose(overrides).drill
        faults = drill.count or len(drill.faults or _OF_A_DRILL)
        return self._planned(
            name, "drill", "drill", overrides, faults * _RESTART[not self.site.is_host]
        )

    def profile(self, name: str) -> Planned:
        """A whole trial has a plan to set beside the profile, in any layout."""
        more = [*_TRAINS_ALONE, "train.profile=true", f"train.steps={_PROFILED_STEPS}"]
        more += ["calibration.measure=false"]  # or the plan would take on the fault
        job = Job(name=name, kind="profile", workload=self.name, devices=self.devices)
        return Planned(job, "run", (*self._overrides, *more))

    def _planned(
        self, name: str, kind: Kind, command: str, overrides: Sequence[str], more_seconds: float = 0
    ) -> Planned:
        plan, spec = self.plan(), self.request().spec
        steps = spec.train.steps
        as_given = "" if spec.plan.choose else spec.parallel.describe()
        job = Job(
            name=name,
            kind=kind,
            workload=self.name,
            devices=self.devices or self.covered(),
            layout=_described(plan) if plan else as_given,
            seconds=plan.step_seconds * steps + more_seconds if plan and steps else None,
        )
        return Planned(job, command, tuple(overrides))

    def scaling(self, name: str, kind: str) -> Planned:
        """From the fewest devices that hold the model, and at least a node of several, to all."""
        spec, plan = self.request().spec, self.plan()
        if spec.plan.choose:
            few, base = self._smallest(spec)
            times = (self.devices or 1) // few
            dp = compose(base.overrides).parallel.dp
            sizes, layout = (dp, dp * times), [*base.overrides, "plan.choose=false"]
            batch = spec.train.global_batch // (times if kind == "weak" else 1)
            layout, paces = [*layout, f"train.global_batch={batch}"], base.step_seconds
        else:
            dp, is_alone = spec.parallel.dp, self.site.is_host and self.devices == 1
            sizes = (spec.parallel.ep, max(dp, 2 * spec.parallel.ep) if is_alone else dp)
            times, layout, paces = sizes[1] // sizes[0], [], plan.step_seconds if plan else 0
        if sizes[0] == sizes[1]:
            raise BadInput("it cannot train on fewer devices, so it has no scaling to measure.")
        more = (*layout, f"speedup.dp=[{sizes[0]},{sizes[1]}]", f"speedup.kinds=[{kind}]")
        slower = times if kind == "strong" or not spec.plan.choose else 1
        job = Job(
            name=name,
            kind="speedup",
            workload=self.name,
            devices=self.devices,
            layout=f"dp={sizes[0]}, then dp={sizes[1]}",
            seconds=spec.speedup.steps * paces * (1 + slower) or None,
        )
        return Planned(job, "speedup", (*self._overrides, *more))

    def _smallest(self, spec: TrialSpec) -> tuple[int, PlannedLayout]:
        if not (profile := self.site.profile):
            raise BadInput("its scaling needs a plan. Give the contract a device.")
        devices, batch = self.devices or 1, spec.train.global_batch
        a_node = spec.launcher.ranks_per_node or profile.devices_per_node
        for few in divisors(devices)[:-1]:
            if (devices <= a_node or few % a_node == 0) and batch * few % devices == 0:
                try:
                    sizes = (f"plan.devices={few}", f"train.global_batch={batch * few // devices}")
                    if plan := self.plan(*sizes):
                        return few, plan
                except BadInput:
                    continue
        raise BadInput("it cannot train on fewer devices, so it has no scaling to measure.")


def _plan(request: Request, profile: DeviceProfile) -> PlannedLayout:
    spec = request.spec
    if not (spec.plan.choose or profile.is_host):
        spec = changed(spec, {"plan.devices": spec.parallel.ranks})
    elif not spec.plan.choose:
        spec = changed(spec, {"plan.devices": None})
    request = request.model_copy(update={"spec": spec})
    with tempfile.TemporaryDirectory() as folder:
        hidden = possible_shapes(spec)[0].hidden
        try:
            found = dry_run(request, hidden, vocab_of(spec), profile, Path(folder), ignore)
        except NothingFits as error:
            raise BadInput(message_of(error)) from None
        return Plan.model_validate_json(found.files["plan/layouts"].read_bytes()).layouts[0]


def _described(plan: PlannedLayout) -> str:
    recompute = f" recompute={plan.recompute}" * (plan.recompute != "none")
    return f"{plan.split} micro_batch={plan.micro_batch}{recompute}"


def offered(spec: TrialSpec) -> int:
    """The cluster's devices, without spares and excluded hosts. Ranks that share a CPU are one."""
    cluster = spec.cluster
    if cluster.capabilities.ranks_share_device:
        return cluster.offered_nodes
    return every_device(cluster) - spec.launcher.spares * cluster.is_this_machine


def screen_of(site: Site, hours: float | None) -> Planned:
    minutes = hours * 60 if hours else site.spec.screen.minutes
    job = Job(name="screen", kind="screen", devices=site.devices, hours=hours, seconds=minutes * 60)
    return Planned(job, "screen", (*site.overrides, f"screen.minutes={minutes!r}"))


def doctor_of(site: Site, name: str, devices: int) -> Planned:
    each = site.spec.launcher.ranks_per_node or 1 if site.is_host else 1
    is_all = site.is_on_paper or devices == offered(site.spec)
    job = Job(name=name, kind="doctor", devices=devices, seconds=_DOCTOR[not site.is_host])
    return Planned(
        job, "doctor", (*site.overrides, *[f"doctor.ranks={devices * each}"] * (not is_all))
    )


def exam_of(site: Site, name: str, workload: str, own: Sequence[str]) -> Planned:
    """Of the model that the workload names, or else of the one that it trains."""
    is_standard = workload in standard_workloads()
    overrides = (*[f"workload={workload}"] * is_standard, *site.overrides, *own)
    command = "eval" if compose(overrides).eval.model else "run"
    if "eval" not in requests_for(command, overrides)[0].stages:
        raise BadInput("it sits no exam. Give it eval.model and eval.path.")
    return Planned(Job(name=name, kind="exam", workload=workload), command, overrides)
