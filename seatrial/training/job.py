"""A training job: all that a worker needs to train one model."""

import math
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from seatrial.backends.kernels.spec import KernelSpec
from seatrial.backends.profiles import DeviceProfile
from seatrial.checkpoint.manifest import Checkpointing, Export, Trunk
from seatrial.core.shape import Shape
from seatrial.core.spec import Count, CountOrZero, Positive, Precision, Share, Spec
from seatrial.distributed.layout import Layout
from seatrial.evaluation.job import TrainingExam
from seatrial.health.faults import Fault, FaultSpec
from seatrial.model.config import NoiseSpec
from seatrial.training.dataset import MixLimits
from seatrial.training.shuffle import Shuffle

KERNELS_FILE = "kernels.json"


class OptimizerSpec(Spec):
    """AdamW and its schedule."""

    schedule: Literal["cosine", "wsd"] = "wsd"
    """`cosine`, or `wsd`: warm-up, a stable rate, then a linear decay."""
    warmup: Share = 0.05
    """The share of the steps over which the rate rises to its peak."""
    decay: Share = 0.3
    """The share of the steps over which `wsd` decays."""
    final_lr: Share = 0.02
    """The last step's rate, as a share of the peak."""
    beta1: Annotated[Share, Field(lt=1)] = 0.9
    """The decay of Adam's mean."""
    beta2: Annotated[Share, Field(lt=1)] = 0.95
    """The decay of Adam's variance."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.1
    """It applies to matrices, not to norms."""
    clip: Positive = 1.0
    """Gradients are scaled down to this global norm."""


def last_stable_step(steps: int, spec: OptimizerSpec) -> int:
    """Under `wsd`, runs with equally many steps of warm-up are the same up to here."""
    return max(steps - round(spec.decay * steps), round(spec.warmup * steps))


def lr_at(step: int, steps: int, peak: float, spec: OptimizerSpec) -> float:
    """The rate of a step, counted from 1."""
    warmup = round(spec.warmup * steps)
    if step <= warmup:
        return peak * step / warmup
    if spec.schedule == "cosine":
        height = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
    else:
        decay = steps - last_stable_step(steps, spec)
        height = min(1.0, (steps - step) / decay) if decay else 1.0
    return peak * (spec.final_lr + (1 - spec.final_lr) * height)


class Tuning(Spec):
    objective: Literal["sft", "reward", "dpo"]
    beta: float = 0.1
    nll_weight: float = 0.0


class TrainJob(Spec):
    kind: Literal["train"] = "train"
    name: str
    tokens: Path
    shape: Shape
    seed: int
    steps: CountOrZero
    steady_seconds: float | None = None
    """It ends sooner, after this much steady time. An attempt is given what is left of it."""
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
    shuffle: Shuffle = "table"
    document_end: CountOrZero | None = None
    """With it, a token sees nothing before the last token of this id."""
    noise: NoiseSpec = NoiseSpec()
    trunk: Trunk | None = None
    start: Path | None = None
    """A Hugging Face folder with the initial weights."""
    tuning: Tuning | None = None
    """With it, `tokens` is a folder of SFT examples or preference pairs."""
    compile: bool = False
    kernels: KernelSpec = KernelSpec()
    kernels_file: Path | None = None
    """Where the choice of kernels is kept for later attempts."""
    measure_peak: bool = False
    is_probe: bool = False
    """It is run only to be timed, so other use of its device is reported."""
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
    def accumulates(self) -> bool:
        """Whether a rank adds up the gradients of several passes."""
        return self.global_batch > self.micro_batch * self.layout.dp

    @property
    def total_tokens(self) -> int:
        return self.steps * self.tokens_per_step

    @property
    def last_step_to_save(self) -> int:
        return self.trunk.fork if self.trunk else self.steps

    @property
    def masks_attention(self) -> bool:
        is_windowed = (self.shape.window or self.seq_len) < self.seq_len
        return is_windowed or self.layout.cp > 1 or self.document_end is not None

    @property
    def profiled_steps(self) -> range:
        """The last three steps: they are warm, and the profiler slows no later one."""
        return range(max(1, self.steps - 2), self.steps + 1)

    def describe_layout(self) -> str:
        return f"{self.layout.describe()}, micro-batch {self.micro_batch}"
