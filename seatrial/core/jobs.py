"""What a stage asks of a worker."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from seatrial.core.devices import DeviceProfile
from seatrial.core.exam import Prompting, Subject
from seatrial.core.faults import Fault, FaultSpec
from seatrial.core.layout import Layout
from seatrial.core.lessons import Tuning
from seatrial.core.mix import MixLimits
from seatrial.core.noise import NoiseSpec
from seatrial.core.schedule import OptimizerSpec
from seatrial.core.shape import Shape
from seatrial.core.spec import Count, CountOrZero, Precision, Spec, UserPath
from seatrial.core.tasks import Task

# Each part computes its examples again, and an interruption loses the part in hand.
_SCORED_A_PART, _GENERATED_A_PART = 128, 32
_ASKED_A_PART = 16


class CheckpointSpec(Spec):
    every: CountOrZero = 200
    """Steps between checkpoints. With 0, only an interruption and the last step write one."""
    keep: Count = 2
    """How many of the newest checkpoints are kept in the local tier."""
    local: UserPath | None = None
    """The local tier: a fast folder that every rank sees. Unset: `train/checkpoints` in `out`."""
    durable: str | None = None
    """The durable tier: a folder, or any fsspec URL such as `s3://bucket/path`. Unset: none."""
    durable_every: Count = 1
    """A checkpoint is copied there if its step is a multiple of this. The last one always is."""
    durable_keep: Count = 2
    """How many of the newest copies are kept there."""


class Checkpointing(CheckpointSpec):
    folder: Path
    name: str = "run"
    """Of the run's folder in the durable tier."""


class Trunk(Checkpointing):
    """The stable phase that runs of several lengths share. Each goes on from the one before."""

    fork: CountOrZero
    """This run's last step at the stable rate. Nothing later is saved or loaded."""


class Export(Spec):
    folder: Path
    tokenizer: Path | None
    keeps_best: bool = False
    """It holds the weights of the lowest validation loss, and not the last."""


class CheckpointOrigin(Spec):
    """What a checkpoint needs from its run, to sit an exam."""

    shape: Shape
    context: Count
    tokenizer: Path


@dataclass(frozen=True)
class Part:
    """Some questions of one subject, which one rank answers together."""

    subject: int
    places: range
    file: Path


class ScoreJob(Spec):
    kind: Literal["score"] = "score"
    name: str
    model: Path
    origin: CheckpointOrigin | None = None
    subjects: list[Subject]
    task: Task | None = None
    prompting: Prompting
    precision: Precision = "fp32"
    batch_tokens: Count
    answers: Path
    """The folder of the parts' files."""
    ranks: Count = 1

    @property
    def parts(self) -> list[Part]:
        sizes = (
            [len(self.task.items)] if self.task else [len(one.questions) for one in self.subjects]
        )
        each = _GENERATED_A_PART if self.task or self.prompting.reasoning_tokens else _SCORED_A_PART
        return [
            Part(n, range(start, min(size, start + each)), self.answers / f"{n}-{start}.jsonl")
            for n, size in enumerate(sizes)
            for start in range(0, size, each)
        ]

    @property
    def size(self) -> int:
        return sum(len(part.places) for part in self.parts)


class TrainingExam(Spec):
    job: ScoreJob
    tokenizer: Path
    folder: Path
    every: CountOrZero = 0
    """It is also sat at the last step."""

    def held_in(self, folder: Path) -> "TrainingExam":
        return self.model_copy(update={"folder": folder.absolute()})

    def at(self, step: int) -> ScoreJob:
        places = {"model": self.folder / "model", "answers": self.folder / f"step-{step}"}
        return self.job.model_copy(update=places)


class TrainJob(Spec):
    kind: Literal["train"] = "train"
    name: str
    tokens: Path
    shape: Shape
    seed: int
    steps: CountOrZero
    seq_len: Count
    global_batch: Count
    micro_batch: Count
    lr: float
    optimizer: OptimizerSpec
    precision: Precision
    layout: Layout
    val_sequences: Count
    val_every: CountOrZero = 0
    val_tokens: Path | None = None
    """Where the validation split is, if not in `tokens`."""
    mix: dict[str, float] | None = None
    """The domains' shares. Without it, the split is read as one stream."""
    remix: MixLimits | None = None
    """Within these, the shares are adjusted as it trains."""
    noise: NoiseSpec = NoiseSpec()
    trunk: Trunk | None = None
    start: Path | None = None
    """A Hugging Face folder with the initial weights."""
    tuning: Tuning | None = None
    """With it, `tokens` is a folder of lessons."""
    compile: bool = False
    measure_peak: bool = False
    profiled_device: DeviceProfile | None = None
    """Its peak counts if the ranks find that they run on that device."""
    fingerprint: Path | None = None
    profile: Path | None = None
    """Where the traces of `profiled_steps` go."""
    checkpointing: Checkpointing | None = None
    export: Export | None = None
    exam: TrainingExam | None = None
    faults: FaultSpec | None = None
    """Without it, the first NaN ends the job, and nothing else is watched for."""
    drill: tuple[Fault, ...] = ()

    @property
    def ranks(self) -> int:
        return self.layout.ranks

    @property
    def tokens_per_step(self) -> int:
        return self.global_batch * self.seq_len

    @property
    def total_tokens(self) -> int:
        return self.steps * self.tokens_per_step

    @property
    def profiled_steps(self) -> range:
        """The last three: they are warm, and the profiler leaves no later step slower."""
        return range(max(1, self.steps - 2), self.steps + 1)

    def describe_layout(self) -> str:
        return f"{self.layout.describe()}, micro-batch {self.micro_batch}"


class DoctorJob(Spec):
    kind: Literal["doctor"] = "doctor"
    name: str = "doctor"
    ranks: Count
    seconds: float
    """How long each measurement is repeated."""
    precisions: tuple[Precision, ...] = ()
    """Empty: all that the device has."""
    readings: Path


class AskJob(Spec):
    kind: Literal["ask"] = "ask"
    name: str = "ask"
    model: Path
    texts: Path
    size: CountOrZero
    answers: Path
    precision: Precision
    ranks: Count
    embeds: bool = False
    samples: CountOrZero = 0
    """How often each text is continued. With 0 it is scored."""
    max_new_tokens: CountOrZero = 0
    context: CountOrZero = 0
    temperature: float = 1.0
    ends: frozenset[int] = frozenset()
    seed: int = 0

    @property
    def parts(self) -> dict[Path, range]:
        each = 1 if self.samples else _ASKED_A_PART
        starts = range(0, self.size, each)
        return {self.answers / f"{n}.jsonl": range(n, min(self.size, n + each)) for n in starts}


Job = Annotated[TrainJob | ScoreJob | AskJob | DoctorJob, Field(discriminator="kind")]
