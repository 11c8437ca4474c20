"""What every training run of a trial shares, and the jobs that are made from it."""

import json
from dataclasses import dataclass, replace
from functools import cached_property

from seatrial.backends.registry import find_hardware
from seatrial.core.devices import DeviceProfile
from seatrial.core.errors import BadInput, suggest
from seatrial.core.jobs import TrainingExam, TrainJob
from seatrial.core.layout import Layout
from seatrial.core.layout_rules import check_layout, largest_divisor, micro_batch_for
from seatrial.core.shape import Shape
from seatrial.core.spec import Precision
from seatrial.launch.spec import Cluster
from seatrial.stages.data.stage import PreparedData
from seatrial.stages.train.ladder import rung_of, shape_of
from seatrial.stages.train.spec import ModelSpec, TrainSpec


def check_training(shape: Shape, train: TrainSpec, layout: Layout, cluster: Cluster) -> None:
    check_layout(layout, shape, train.seq_len, precision_for(train, cluster))
    micro_batch_for(layout, train.global_batch, train.micro_batch)
    cluster.nodes_for(layout.ranks, layout.tp)
    if cluster.is_this_machine:
        _check_room(shape, layout, cluster)


def _check_room(shape: Shape, layout: Layout, cluster: Cluster) -> None:
    """Refuses what these ranks could never hold, before the machine runs out of memory."""
    hardware = find_hardware(cluster.backend.name)
    shared = cluster.capabilities.ranks_share_device
    if not shared and layout.ranks <= hardware.devices < layout.ranks + cluster.launcher.spares:
        raise BadInput(
            f"launcher.spares={cluster.launcher.spares} needs more than this machine's "
            f"{hardware.devices} devices. Set launcher.spares={hardware.devices - layout.ranks}."
        )
    if not shared and layout.ranks > hardware.devices:
        raise BadInput(
            f"The layout has {layout.ranks} ranks, and this machine has {hardware.devices} "
            "devices. Lower parallel.dp, or add nodes with launcher=torchrun."
        )
    # fp32 weights and two moments, plus gradients and working weights of 2 bytes or more each.
    needed = shape.params * (4 if layout.offload and not shared else 16)
    devices = 1 if shared and not cluster.capabilities.emulates else layout.ranks
    if needed > (room := hardware.memory_bytes * devices):
        idle = not shared and layout.ranks < hardware.devices
        fix = (
            f"Set parallel.dp={hardware.devices} parallel.zero=3"
            if idle
            else "Choose a smaller model, such as a _tiny one"
        )
        raise BadInput(
            f"{shape.params:,} parameters need at least {needed / 2**30:,.0f} GiB to train, and "
            f"there are {room / 2**30:,.0f} on {hardware.name}. {fix}."
        )


def precision_for(train: TrainSpec, cluster: Cluster) -> Precision:
    offered = cluster.capabilities.precisions
    if train.precision and train.precision not in offered:
        raise BadInput(
            f"backend={cluster.backend.name} cannot train in train.precision={train.precision}. "
            f"Set train.precision to {' or '.join(offered)}."
        )
    return train.precision or offered[0]


def as_piloted(train: TrainSpec, layout: Layout, batch: int | None, mix: str | None) -> TrainSpec:
    """A larger batch is accumulated, so that it needs no more memory than was checked."""
    changes: dict[str, object] = {
        "mix": mix or train.mix,
        "global_batch": batch or train.global_batch,
    }
    if batch and batch > train.global_batch:
        changes["micro_batch"] = micro_batch_for(layout, train.global_batch, train.micro_batch)
    return train.model_copy(update=changes)


@dataclass(frozen=True)
class Setup:
    data: PreparedData
    model: ModelSpec
    train: TrainSpec
    layout: Layout
    cluster: Cluster
    seed: int
    profile: DeviceProfile | None = None
    exam: TrainingExam | None = None
    points_exam: TrainingExam | None = None
    points_devices: int | None = None

    def __post_init__(self) -> None:
        if (tokens := self.data.index.count("train")) <= self.train.seq_len:
            raise BadInput(
                f"The training split has {tokens} tokens, too few for one sequence of "
                f"train.seq_len={self.train.seq_len}. Add documents, or lower train.seq_len."
            )

        if (tokens := self.data.index.count("val")) <= self.layout.sp:
            raise BadInput(f"The validation split has only {tokens} tokens. Raise data.val_share.")

    def shape(self, hidden: int) -> Shape:
        return shape_of(self.model, hidden, self.data.index.vocab, self.train.seq_len)

    def rung(self, hidden: int) -> Shape:
        return rung_of(self.model, hidden, self.data.index.vocab, self.train.seq_len)

    def budget_tokens(self, shape: Shape) -> float:
        return self.train.budget_flops / shape.flops_per_token(self.train.seq_len)

    def full_steps(self, shape: Shape) -> int:
        train = self.train
        return train.steps_for(self.budget_tokens(shape)) if train.steps is None else train.steps

    def point(self, name: str, shape: Shape, tokens: float, lr: float, batch: int) -> TrainJob:
        """Every layout trains the same model, so a small one starts from one rank."""
        most = micro_batch_for(self.layout, self.train.global_batch, self.train.micro_batch)
        micro_batch = largest_divisor(batch, up_to=most)
        own = {"compile": False, "global_batch": batch, "micro_batch": micro_batch}
        train = self.train.model_copy(update=own)
        small = replace(self, layout=Layout(), train=train)
        return small.job(name, shape, train.steps_for(tokens), lr)

    @cached_property
    def mix(self) -> dict[str, float] | None:
        """The shares of the domains that `train.mix` gives any weight."""
        if not self.train.mix:
            return None
        weights, known = json.loads(self.train.mix), self.data.index.domains(self.train.seq_len)
        if unknown := sorted(name for name in weights.keys() - known.keys() if weights[name]):
            raise BadInput(
                f"train.mix names {unknown[0]}, which is no domain with a whole sequence of "
                f"training tokens. {suggest(unknown[0], known)}"
            )
        total = sum(weights.values())
        return {name: weight / total for name, weight in weights.items() if weight}

    def compiles(self, shape: Shape, steps: int) -> bool:
        if self.train.compile is not None:
            return self.train.compile
        flops = steps * self.train.tokens_per_step * shape.flops_per_token(self.train.seq_len)
        repaid = self.cluster.capabilities.compile_repaid_flops
        return self.layout.can_compile and flops / self.layout.ranks > repaid

    def job(self, name: str, shape: Shape, steps: int, lr: float) -> TrainJob:
        train = self.train
        check_training(shape, train, self.layout, self.cluster)
        return TrainJob(
            name=name,
            tokens=self.data.tokens.absolute(),
            shape=shape,
            seed=self.seed,
            steps=steps,
            seq_len=train.seq_len,
            global_batch=train.global_batch,
            micro_batch=micro_batch_for(self.layout, train.global_batch, train.micro_batch),
            lr=lr,
            optimizer=train.optimizer,
            precision=precision_for(train, self.cluster),
            layout=self.layout,
            val_sequences=train.val_sequences,
            mix=self.mix,
            noise=train.noise,
            compile=self.compiles(shape, steps),
        )
