"""One way of training one model: all that the planner's formulas read."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Literal

from seatrial.core.layout import Layout, Recompute
from seatrial.core.shape import Shape
from seatrial.core.spec import Precision

Stack = Literal["seatrial", "megatron", "fsdp", "mindspeed"]


@dataclass(frozen=True)
class Stage:
    index: int
    layers: int
    recomputed: int
    """Of its layers, those that are recomputed in full."""
    is_last: bool

    @property
    def kind(self) -> tuple[bool, int, int, bool]:
        """Stages of one kind do the same work."""
        return self.index == 0, self.layers, self.recomputed, self.is_last


@dataclass(frozen=True)
class Workload:
    shape: Shape
    seq_len: int
    global_batch: int
    micro_batch: int
    precision: Precision
    layout: Layout
    compiled: bool = False
    # The rest describes other trainers, for their published runs.
    stack: Stack = "seatrial"
    flash_attention: bool = True
    interleave: int = 1
    splits_norms: bool = False
    """Megatron's sequence parallelism: tensor ranks split what they would otherwise each repeat."""

    @property
    def is_ours(self) -> bool:
        return self.stack == "seatrial"

    @cached_property
    def zero(self) -> int:
        return self.layout.zero_stage(self.precision)

    @cached_property
    def width(self) -> int:
        """Bytes a number."""
        return 4 if self.precision == "fp32" else 2

    @cached_property
    def tokens(self) -> int:
        """Of a micro-batch, on one rank."""
        return self.micro_batch * self.seq_len // self.layout.sp

    @cached_property
    def micro_batches(self) -> float:
        return self.global_batch / (self.layout.dp * self.micro_batch)

    @property
    def tokens_per_step(self) -> int:
        return self.global_batch * self.seq_len

    @cached_property
    def data_ranks(self) -> int:
        return self.layout.dp * self.layout.sp

    @property
    def usual_recompute(self) -> Recompute:
        """Of the layers that are not recomputed in full."""
        return "selective" if self.layout.recompute == "selective" else "none"

    @cached_property
    def stages(self) -> list[Stage]:
        layout, stages = self.layout, []
        chosen = () if isinstance(layout.recompute, str) else set(layout.recompute)
        for index, layers in enumerate(
            stage_layers(self.shape, self.seq_len, layout.pp, self.is_ours)
        ):
            again = (
                len(layers)
                if layout.recompute == "full"
                else sum(n in chosen for n in layers if chosen)
            )
            stages.append(Stage(index, len(layers), again, index == layout.pp - 1))
        return stages

    @cached_property
    def distinct_stages(self) -> list[Stage]:
        """Of stages that are alike, the earliest, which holds the most activations."""
        return list({stage.kind: stage for stage in reversed(self.stages)}.values())

    @cached_property
    def layer_params(self) -> tuple[float, float]:
        """A rank's share of one layer: the dense weights, and the experts'."""
        shape, layout = self.shape, self.layout
        attention = 2 * shape.hidden * (shape.query_width + shape.kv_width) / layout.tp
        feed_forward = (3 if shape.is_gated else 2) * shape.hidden * shape.ffn / layout.tp
        whole = (2 + shape.experts) * shape.hidden
        if shape.experts:
            return attention + whole, feed_forward * shape.experts / layout.ep
        return attention + feed_forward + whole, 0.0

    @property
    def table_params(self) -> float:
        """A rank's share of the embedding, or of the head."""
        return self.shape.vocab * self.shape.hidden / self.layout.tp

    def params_of(self, stage: Stage) -> tuple[float, float]:
        """A rank's dense weights and its experts', before ZeRO."""
        dense, experts = self.layer_params
        tables = (stage.index == 0) + stage.is_last
        positions = tables * self.shape.positions * self.shape.hidden * self.is_ours
        words = (min(1, tables) if self.shape.is_tied else tables) * self.table_params
        return stage.layers * dense + words + positions, stage.layers * experts

    def partition_of(self, stage: Stage) -> float:
        """The weights whose optimizer state a rank holds."""
        dense, experts = self.params_of(stage)
        return (
            (dense + experts * self.layout.ep) / self.data_ranks if self.zero else dense + experts
        )


@cache
def stage_layers(shape: Shape, seq_len: int, stages: int, is_balanced: bool) -> list[range]:
    """Other trainers give each stage equally many."""
    if is_balanced:
        return Layout(pp=stages).stages(shape, seq_len)
    return [
        range(shape.layers * n // stages, shape.layers * (n + 1) // stages) for n in range(stages)
    ]
