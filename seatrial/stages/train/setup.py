"""What every training run of a trial shares, the sizes that follow from a width, and their jobs."""

import json
import math
from dataclasses import dataclass, replace
from functools import cached_property

from pydantic import ValidationError

from seatrial.backends.accelerator import check_working
from seatrial.backends.profiles import DeviceProfile
from seatrial.backends.registry import find_hardware
from seatrial.core.errors import BadInput, reason_of, suggest
from seatrial.core.messages import ngettext, tr
from seatrial.core.shape import Shape, Traits
from seatrial.core.spec import Precision
from seatrial.core.writing import read_record
from seatrial.distributed.layout import Layout, check_layout, largest_divisor, micro_batch_for
from seatrial.evaluation.job import TrainingExam
from seatrial.launch.spec import Cluster
from seatrial.stages.data.stage import PreparedData
from seatrial.stages.data.tokenizer import load_tokenizer
from seatrial.stages.evaluate import find_model
from seatrial.stages.train.spec import ModelSpec, TrainSpec
from seatrial.training.captions import PICTURES_FILE, PictureIndex
from seatrial.training.job import TrainJob
from seatrial.training.shuffle import MOST_IN_A_TABLE, Shuffle

_NOT_SIZES = {
    *("architecture", "activation", "tied", "rope_base"),
    *("experts", "top_k", "capacity", "aux_weight"),
    *("norm_eps", "qkv_bias", "out_bias", "up_bias", "down_bias", "qk_norm", "rope_scaling"),
    *("scoring", "normalize_gates", "gate_scale", "expert_groups", "top_groups", "bias_rate"),
}
# The best batch grows as about this power of the parameters (Porian et al. 2024).
_BATCH_EXPONENT = 2 / 3
FEWEST_TOKENS_A_STEP = 512
"""Below this, a step's fixed costs are most of its time."""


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
    check_working(hardware, layout.ranks + cluster.launcher.spares)
    if not shared and layout.ranks <= hardware.devices < layout.ranks + cluster.launcher.spares:
        raise BadInput(
            ngettext(
                "launcher.spares={} needs more than this machine's {} device. Set "
                "launcher.spares={}.",
                "launcher.spares={} needs more than this machine's {} devices. Set "
                "launcher.spares={}.",
                hardware.devices,
                cluster.launcher.spares,
                hardware.devices,
                hardware.devices - layout.ranks,
            )
        )
    if not shared and layout.ranks > hardware.devices:
        raise BadInput(
            ngettext(
                "The layout has {} ranks, and this machine has {} device. Lower parallel.dp, or "
                "add nodes with launcher=torchrun.",
                "The layout has {} ranks, and this machine has {} devices. Lower parallel.dp, or "
                "add nodes with launcher=torchrun.",
                hardware.devices,
                layout.ranks,
                hardware.devices,
            )
        )
    # fp32 weights and two moments, plus gradients and working weights of 2 bytes or more each.
    needed = shape.params * (4 if layout.offload and not shared else 16)
    devices = 1 if shared and not cluster.capabilities.emulates else layout.ranks
    if needed > (room := hardware.memory_bytes * devices):
        idle = not shared and layout.ranks < hardware.devices
        fix = (
            tr("Set parallel.dp={} parallel.zero=3", hardware.devices)
            if idle
            else tr("Choose a smaller model, such as a _tiny one")
        )
        raise BadInput(
            "{:,} parameters need at least {:,.0f} GiB to train, and there are {:,.0f} on {}. {}.",
            shape.params,
            needed / 2**30,
            room / 2**30,
            hardware.name,
            fix,
        )


def precision_for(train: TrainSpec, cluster: Cluster) -> Precision:
    offered = cluster.capabilities.precisions
    if train.precision and train.precision not in offered:
        raise BadInput(
            "backend={} cannot train in train.precision={}. Set train.precision to {}.",
            cluster.backend.name,
            train.precision,
            tr(" or ").join(offered),
        )
    return train.precision or offered[0]


def as_piloted(train: TrainSpec, layout: Layout, batch: int | None, mix: str | None) -> TrainSpec:
    """The spec with the pilots' batch and mix. A larger batch is accumulated, to save memory."""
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
        if self.model.image_size:
            pictures = read_record(self.data.tokens / PICTURES_FILE, PictureIndex)
            if not (pictures and pictures.size == self.model.image_size):
                raise BadInput(
                    "The data has no pictures of model.image_size={}. Prepare it with this model.",
                    self.model.image_size,
                )
            return
        if (tokens := self.data.index.count("train")) <= self.train.seq_len:
            raise BadInput(
                "The training split has {} tokens, too few for one sequence of train.seq_len={}. "
                "Add documents, or lower train.seq_len.",
                tokens,
                self.train.seq_len,
            )

        if (tokens := self.data.index.count("val")) <= len(self.layout.sequence_pieces):
            raise BadInput(
                ngettext(
                    "The validation split has only {} token. Raise data.val_share.",
                    "The validation split has only {} tokens. Raise data.val_share.",
                    tokens,
                )
            )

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
        """A small run's job. It starts from one rank, since every layout trains the same model."""
        most = micro_batch_for(self.layout, self.train.global_batch, self.train.micro_batch)
        micro_batch = largest_divisor(batch, up_to=most)
        own = {"init": None, "compile": False, "global_batch": batch, "micro_batch": micro_batch}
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
                "train.mix names {}, which is no domain with a whole sequence of training tokens. "
                "{}",
                unknown[0],
                suggest(unknown[0], known),
            )
        total = sum(weights.values())
        return {name: weight / total for name, weight in weights.items() if weight}

    @cached_property
    def document_end(self) -> int | None:
        """Random tokens have no end mark, so id 0 stands for one."""
        if not (self.train.mask_documents and self.data.tokenizer):
            return 0 if self.train.mask_documents else None
        vocabulary = load_tokenizer(str(self.data.tokenizer))
        return vocabulary.tokenizer.token_to_id(vocabulary.end_of_text)

    @property
    def shuffle(self) -> Shuffle:
        samples = self.data.index.count("train") // self.train.seq_len
        if self.model.image_size:
            samples = PictureIndex.read(self.data.tokens).counts["train"]
        return self.train.shuffle or ("table" if samples <= MOST_IN_A_TABLE else "computed")

    def compiles(self, shape: Shape, steps: int) -> bool:
        if self.train.compile is not None:
            return self.train.compile
        flops = steps * self.train.tokens_per_step * shape.flops_per_token(self.train.seq_len)
        repaid = self.cluster.capabilities.compile_repaid_flops
        return flops / self.layout.ranks > repaid

    def job(self, name: str, shape: Shape, steps: int, lr: float) -> TrainJob:
        train = self.train
        check_training(shape, train, self.layout, self.cluster)
        precision = precision_for(train, self.cluster)
        is_host = self.cluster.capabilities.ranks_share_device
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
            precision=precision,
            layout=self.layout.with_usual_overlap(precision, is_host),
            val_sequences=train.val_sequences,
            mix=self.mix,
            shuffle=self.shuffle,
            document_end=self.document_end,
            start=find_model(train.init, key="train.init") if train.init else None,
            noise=train.noise,
            compile=self.compiles(shape, steps),
            kernels=train.kernels,
        )


def shape_of(model: ModelSpec, hidden: int, vocab: int, seq_len: int) -> Shape:
    """The shape for a width. Sizes that `model` sets win over those that follow from it."""
    if model.vocab and model.vocab < vocab:
        raise BadInput(
            "model.vocab={} is smaller than the data's vocabulary of {}. Raise model.vocab, or "
            "lower data.vocab.",
            model.vocab,
            vocab,
        )
    usual_head = 16 if hidden < 128 else 32 if hidden < 256 else 64 if hidden < 2048 else 128
    heads = model.heads or max(1, hidden // (model.head_size or usual_head))
    if model.architecture == "pangu":
        kv_heads, ffn, positions = heads, 4 * hidden, model.positions or seq_len
    else:
        # SwiGLU has three matrices, so 8/3 of the width costs what 4 times does with two.
        # A token's experts share that width between them.
        active = model.top_k if model.experts else 1
        kv_heads = heads if model.kv_rank else _usual_kv_heads(heads)
        ffn, positions = math.ceil(hidden / 6 / active) * 16, 0
        ffn = ffn if model.activation == "swiglu" else ffn * 3 // 2
    try:
        return Shape(
            **model.model_dump(include={*_NOT_SIZES, *Traits.model_fields}),
            hidden=hidden,
            # Near the published shapes: 13 layers at width 1,024, 29 at 4,096.
            layers=model.layers or max(2, round(math.sqrt(hidden) / 2 - 3)),
            heads=heads,
            kv_heads=model.kv_heads or (kv_heads if model.gqa else heads),
            head_size=model.head_size or max(2, hidden // heads // 2 * 2),
            ffn=model.ffn or ffn,
            vocab=model.vocab or vocab,
            positions=positions,
        )
    except ValidationError as error:
        raise BadInput(reason_of(error.errors()[0])) from None


def rung_of(model: ModelSpec, hidden: int, vocab: int, seq_len: int) -> Shape:
    """A small model of the same architecture, with none of the full model's sizes."""
    return shape_of(without_sizes(model), hidden, vocab, seq_len)


def without_sizes(model: ModelSpec) -> ModelSpec:
    return ModelSpec(**model.model_dump(include={*_NOT_SIZES, "gqa"}))


def usual_batch(rung: Shape, full: Shape, train: TrainSpec) -> int:
    """The full model's batch, halved or doubled as often as the rung's size suggests."""
    halvings = round(_BATCH_EXPONENT * math.log2(full.matmul_params / rung.matmul_params))
    batch = train.global_batch << max(0, -halvings)
    for _ in range(halvings):
        if batch // 2 * train.seq_len >= FEWEST_TOKENS_A_STEP:
            batch //= 2
    return batch


def usual_lr(hidden: int) -> float:
    """A rule of thumb for AdamW, which the pilots correct: 3e-3 at width 128, 2e-4 at 4,096."""
    return float(f"{3e-3 * (hidden / 128) ** -0.75:.2g}")


def _usual_kv_heads(heads: int) -> int:
    """A power of two, which ranks can share out, with at least two query heads to each."""
    return next((count for count in (8, 4, 2) if heads % count == 0 and heads >= 2 * count), 1)
