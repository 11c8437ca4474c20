"""Every config key, and one run's request."""

import platform
import shlex
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BeforeValidator, Field

from seatrial.backends.profiles import DeviceSpec
from seatrial.checkpoint.manifest import CheckpointSpec
from seatrial.core.messages import tr
from seatrial.core.results import Language
from seatrial.core.secrets import redact, redacted
from seatrial.core.spec import Count, OneOrMany, Seed, Spec, UserPath, flattened
from seatrial.core.store import Store
from seatrial.distributed.layout import Layout
from seatrial.evaluation.spec import EvalSpec
from seatrial.health.faults import FaultSpec
from seatrial.launch.spec import BackendSpec, Cluster, LauncherSpec
from seatrial.stages.acceptance.spec import AcceptSpec
from seatrial.stages.data.spec import DataSpec
from seatrial.stages.doctor.profile import DoctorSpec
from seatrial.stages.drill import DrillSpec
from seatrial.stages.importing.spec import LogSpec
from seatrial.stages.pilot.spec import Arm, PilotSpec
from seatrial.stages.plan.calibration import CalibrationSpec
from seatrial.stages.plan.spec import PlanSpec
from seatrial.stages.posttrain.spec import PosttrainSpec
from seatrial.stages.scaling.spec import ScalingSpec
from seatrial.stages.screen.spec import ScreenSpec
from seatrial.stages.speedup import SpeedupSpec
from seatrial.stages.train.spec import EnergySpec, ModelSpec, ProjectionSpec, TrainSpec
from seatrial.stages.verdict.spec import CompareSpec

Stage = Literal[
    "screen", "doctor", "data", "scaling", "pilot", "plan", "train", "posttrain", "speedup", "eval"
]


class WorkloadSpec(Spec):
    name: str | None = None
    """Set by `workload=NAME`."""
    version: Count | None = None
    """Of that workload's definition."""
    batch_per_device: Count | None = None
    """Sequences a step for each device. Unset: `train.global_batch` is the same on any number."""

    @property
    def is_twin(self) -> bool:
        return bool(self.name and not self.batch_per_device)


class ScheduledRun(Spec):
    cron: str | None = None
    """When it runs. Unset: only when it is started from Prefect."""
    overrides: Annotated[tuple[str, ...], OneOrMany] = ()
    """Its own, after those that `serve` was given."""


class ScheduleSpec(Spec):
    timezone: str = "UTC"
    """Of the crons, such as `Asia/Shanghai`."""
    nightly: ScheduledRun = ScheduledRun()
    weekly: ScheduledRun = ScheduledRun()
    screen: ScheduledRun = ScheduledRun()
    notify: Literal["failure", "always"] = "failure"
    """When the webhook in `SEATRIAL_WEBHOOK_URL` is called."""
    port: Annotated[Count, Field(le=65535)] = 4200
    """Of the Prefect server that `serve` starts on loopback, unless `PREFECT_API_URL` is set."""


class MultirunSpec(Spec):
    parallel: Count = 1
    """How many jobs of a multirun run at once. Their timed stages still take turns."""


class ReportSpec(Spec):
    enabled: bool = True
    """Whether a run draws `report.html`."""
    language: Language = "en"
    """The one that the page opens in. It holds both."""


class UiSpec(Spec):
    host: str = "127.0.0.1"
    """Where `seatrial ui` listens. MLflow has no login, so keep it on loopback."""
    port: Annotated[Count, Field(le=65535)] = 5000
    """Its port."""


def _python_version(given: object) -> object:
    """Hydra reads 3.10 as a number."""
    return f"{given:.2f}" if isinstance(given, float) else given


def _release(given: object) -> object:
    return str(given) if isinstance(given, float) else given


_Python = Annotated[Literal["3.10", "3.11", "3.12", "3.13"], BeforeValidator(_python_version)]
_Release = Annotated[str, Field(pattern=r"^\d+\.\d+(\.\d+)?$"), BeforeValidator(_release)]


class BundleSpec(Spec):
    forms: Annotated[tuple[Literal["node", "full", "data"], ...], OneOrMany] = (
        "node",
        "full",
        "data",
    )
    """What `seatrial bundle` packs. `data` is the corpus at `data.path`, if any, prepared."""
    platform: Literal["x86_64", "aarch64"] | None = None
    """The site's, as `uname -m` prints it. Unset: this machine's."""
    python: _Python | None = None
    """The version of the site's Python that has torch. Unset: this one's."""
    numpy: _Release | None = None
    """The site's version, which the packages must fit. Unset: 1.26, or 2.1 from Python 3.13."""

    @property
    def machine(self) -> str:
        return self.platform or platform.machine().replace("arm64", "aarch64")  # macOS's name

    @property
    def python_version(self) -> str:
        return self.python or "{}.{}".format(*sys.version_info)

    @property
    def numpy_version(self) -> str:
        return self.numpy or ("1.26" if self.python_version < "3.13" else "2.1")


class TrialSpec(Spec):
    preset_name: str = ""
    """Set by `preset=NAME`."""
    home: UserPath = Path("results")
    """Holds the store, `mlflow.db` and Prefect's state. `SEATRIAL_HOME` sets it too."""
    out: UserPath | None = None
    """This run's folder. Unset: a new one under `home`."""
    experiment: Annotated[str, Field(min_length=1, max_length=200)] = "seatrial"
    """The MLflow experiment."""
    seed: Seed = 0
    """Seeds the initial weights and the order of the samples."""
    recipe: UserPath | None = None
    """A run's folder. The trial takes its data settings, tokenizer, model, training and exam."""
    workload: WorkloadSpec = WorkloadSpec()
    backend: BackendSpec = BackendSpec()
    device: DeviceSpec = DeviceSpec()
    launcher: LauncherSpec = LauncherSpec()
    screen: ScreenSpec = ScreenSpec()
    doctor: DoctorSpec = DoctorSpec()
    data: DataSpec = DataSpec()
    scaling: ScalingSpec = ScalingSpec()
    pilot: PilotSpec = PilotSpec()
    plan: PlanSpec = PlanSpec()
    calibration: CalibrationSpec = CalibrationSpec()
    model: ModelSpec = ModelSpec()
    train: TrainSpec = TrainSpec()
    parallel: Layout = Layout()
    checkpoint: CheckpointSpec = CheckpointSpec()
    faults: FaultSpec = FaultSpec()
    drill: DrillSpec = DrillSpec()
    projection: ProjectionSpec = ProjectionSpec()
    speedup: SpeedupSpec = SpeedupSpec()
    posttrain: PosttrainSpec = PosttrainSpec()
    eval: EvalSpec = EvalSpec()
    energy: EnergySpec = EnergySpec()
    compare: CompareSpec = CompareSpec()
    accept: AcceptSpec = AcceptSpec()
    log: LogSpec = LogSpec()
    multirun: MultirunSpec = MultirunSpec()
    schedule: ScheduleSpec = ScheduleSpec()
    report: ReportSpec = ReportSpec()
    ui: UiSpec = UiSpec()
    bundle: BundleSpec = BundleSpec()

    @property
    def cluster(self) -> Cluster:
        return Cluster(self.backend, self.launcher)

    @property
    def store(self) -> Store:
        return Store(self.home / "store")

    @property
    def settings(self) -> dict[str, Any]:
        """Every value, under its dotted key."""
        return dict(flattened(self.model_dump(mode="json")))

    @property
    def examines_in_training(self) -> bool:
        return bool(self.eval.every) or self.pilot.rank_by != "loss"

    @property
    def has_exam(self) -> bool:
        is_given = bool(self.eval.path) or self.eval.name == self.data.source == "demo"
        return self.eval.enabled and is_given and not self.data.is_bare_tokens

    def to_yaml(self) -> str:
        return yaml.safe_dump(
            redacted(self.model_dump(mode="json")), allow_unicode=True, sort_keys=False
        )


class Request(Spec):
    command: Stage | Literal["run", "drill"]
    spec: TrialSpec
    overrides: tuple[str, ...] = ()
    """As the user typed them."""
    varied: tuple[str, ...] = ()
    """The overrides that tell this job from the others of its multirun."""
    resume_command: str = ""
    """It carries on with this job and the others of its multirun."""
    follows: Path | None = None
    """The job of its multirun that is its baseline."""
    baseline_folder: Path | None = None
    """Of the runs that `compare.baseline` names, the one with its seed, else the first."""
    reused: tuple[str, ...] = ()
    """The keys that it took from `recipe`."""
    arms: tuple[Arm, ...] = ()
    """What `pilot.ablations` declares."""
    departures: tuple[str, ...] | None = None
    """The keys in which it differs from its standard workload. None until that is checked."""

    def with_spec(self, **changes: object) -> "Request":
        return self.model_copy(update={"spec": self.spec.model_copy(update=changes)})

    @property
    def command_line(self) -> str:
        """The command that repeats this one job, with any password hidden."""
        return shlex.join(["seatrial", self.command, *map(redact, self.overrides)])

    @property
    def baseline(self) -> str | None:
        """What it is judged against when it has ended."""
        return str(self.follows) if self.follows else self.spec.compare.baseline

    @property
    def out(self) -> Path:
        if self.spec.out is None:
            raise ValueError(tr("the request has no `out` yet"))
        return self.spec.out

    @property
    def stages(self) -> tuple[Stage, ...]:
        """The stages that run, in order. A single stage brings only the data that it needs."""
        is_gated = self.spec.screen.enabled and self.command in ("run", "train", "drill")
        return ("screen", *self._own_stages) if is_gated else self._own_stages

    @property
    def _own_stages(self) -> tuple[Stage, ...]:
        spec = self.spec
        if self.command in ("train", "drill"):
            return ("doctor", "data", "plan", "train") if spec.plan.choose else ("data", "train")
        if self.command == "posttrain":
            return ("posttrain",) if spec.posttrain.model else ("data", "train", "posttrain")
        if self.command != "run":
            is_alone = self.command in ("screen", "doctor", "data", "plan", "eval")
            return (self.command,) if is_alone else ("data", self.command)
        training = spec.scaling.enabled or spec.pilot.enabled or spec.train.enabled
        wanted: dict[Stage, bool] = {
            "doctor": spec.doctor.enabled and spec.train.enabled,
            "data": spec.data.enabled or training,
            "scaling": spec.scaling.enabled,
            "pilot": spec.pilot.enabled,
            "plan": spec.train.enabled and (spec.plan.enabled or spec.plan.choose),
            "train": spec.train.enabled,
            "posttrain": spec.posttrain.enabled,
            "eval": spec.eval.enabled and self.why_no_exam is None,
        }
        return tuple(stage for stage, runs in wanted.items() if runs)

    @property
    def why_no_exam(self) -> str | None:
        """Why a whole trial leaves out the exam without being told to."""
        spec = self.spec
        if self.command != "run" or not spec.eval.enabled or spec.eval.model:
            return None
        if not (spec.train.enabled or spec.posttrain.enabled):
            return tr("There was no exam, since no model was trained. Set eval.model to score one.")
        if not (spec.train.export or spec.posttrain.enabled or self.asks_for_exam):
            return tr("There was no exam, since train.export=false leaves no model to score.")
        if spec.eval.name == "demo" and spec.data.source != "demo" and not self.user_set("eval"):
            return tr(
                "There was no exam: the demo's asks about the demo corpus. Set eval.path for one."
            )
        return None

    @property
    def asks_for_exam(self) -> bool:
        return bool({"eval", "eval.enabled", "eval.path", "eval.template"} & self.typed_keys)

    @property
    def trains(self) -> bool:
        return bool({"scaling", "pilot", "train", "speedup"} & set(self.stages))

    @property
    def examines_posttraining(self) -> bool:
        """Whether an exam suits the model. The demo's says nothing of one from elsewhere."""
        is_ours = not self.spec.posttrain.model or self.user_set("eval")
        return self.spec.has_exam and bool(self.spec.eval.path or is_ours)

    @property
    def pilots_choose_batch(self) -> bool:
        """Whether they may. Not if that changes a length given in steps, or the plan."""
        is_given = self.user_set("train.global_batch") or "train.global_batch" in self.reused
        is_given |= self.spec.plan.choose
        return "pilot" in self.stages and not is_given and self.spec.train.steps is None

    @property
    def typed_keys(self) -> set[str]:
        return {override.partition("=")[0].lstrip("+~") for override in self.overrides}

    def user_set(self, key: str) -> bool:
        """Whether the user typed the key, or chose the group that holds it."""
        return bool(self.typed_keys & {key, key.partition(".")[0]})
