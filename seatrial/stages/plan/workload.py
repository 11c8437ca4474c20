"""One way of training one model, and the FLOPs, bytes and kernels of its forward pass on a rank."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Literal

from seatrial.core.shape import COLOURS, Shape
from seatrial.core.spec import Precision
from seatrial.distributed.layout import Layout, Recompute

Stack = Literal["seatrial", "megatron", "fsdp", "mindspeed"]

# Flash attention skips what the causal mask hides, but only in whole blocks of keys.
_KEYS_A_BLOCK = {False: 128, True: 512}
# Each score also costs an exponential and a few sums: as much as this many more dimensions.
_SOFTMAX_AS_DIMENSIONS = 12


@dataclass(frozen=True)
class Stage:
    index: int
    layers: int
    recomputed: int
    """Of its layers, those that are recomputed in full."""
    is_last: bool
    routed: int
    """Of its layers, those that have experts."""

    @property
    def kind(self) -> tuple[bool, int, int, bool, int]:
        """Stages of one kind do the same work."""
        return self.index == 0, self.layers, self.recomputed, self.is_last, self.routed


@dataclass(frozen=True)
class Workload:
    shape: Shape
    seq_len: int
    global_batch: int
    micro_batch: int
    precision: Precision
    layout: Layout
    compiled: bool = False
    # The rest describes other trainers.
    stack: Stack = "seatrial"
    flash_attention: bool = True
    interleave: int = 1
    splits_norms: bool = False
    """Megatron's sequence parallelism: tensor ranks split what they would otherwise each repeat."""
    whole_experts: bool = False
    """Tensor ranks share out the experts and the tokens, and do not split each expert."""

    @property
    def is_ours(self) -> bool:
        return self.stack == "seatrial"

    @property
    def is_megatron(self) -> bool:
        return self.stack in ("megatron", "mindspeed")

    @cached_property
    def zero(self) -> int:
        return self.layout.zero_stage(self.precision)

    @cached_property
    def width(self) -> int:
        """Bytes a number."""
        return 4 if self.precision == "fp32" else 2

    @cached_property
    def gradient_width(self) -> int:
        """The gradients of several passes are added up in fp32."""
        return 4 if self.micro_batches > 1 else self.width

    @cached_property
    def tokens(self) -> int:
        """A micro-batch's tokens on one rank."""
        return self.micro_batch * self.seq_len // self.layout.sequence_ranks

    @cached_property
    def micro_batches(self) -> float:
        return self.global_batch / (self.layout.dp * self.micro_batch)

    @property
    def tokens_per_step(self) -> int:
        return self.global_batch * self.seq_len

    @cached_property
    def data_ranks(self) -> int:
        return self.layout.data_ranks

    @cached_property
    def expert_tp(self) -> int:
        return 1 if self.whole_experts else self.layout.tp

    @cached_property
    def expert_data_ranks(self) -> int:
        """Those that hold the same experts."""
        return self.data_ranks * self.layout.tp // (self.expert_tp * self.layout.ep)

    @cached_property
    def routed_tokens(self) -> float:
        """Of a micro-batch, those that one rank sends to experts."""
        return self.tokens * self.expert_tp / self.layout.tp

    @property
    def usual_recompute(self) -> Recompute:
        """The recomputation of the layers that are not recomputed in full."""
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
            dense = sum(n in layers for n in set(self.shape.dense_layers))
            routed = (len(layers) - dense) * bool(self.shape.experts)
            stages.append(Stage(index, len(layers), again, index == layout.pp - 1, routed))
        return stages

    @cached_property
    def distinct_stages(self) -> list[Stage]:
        """Of stages that are alike, the earliest, which holds the most activations."""
        return list({stage.kind: stage for stage in reversed(self.stages)}.values())

    @cached_property
    def routed(self) -> float:
        """The share of the layers that have experts. Each layer is given the mean work."""
        return self.shape.expert_layers / self.shape.layers

    @cached_property
    def unrouted_ffn(self) -> float:
        """A rank's feed-forward width in the mean layer, without the routed experts."""
        shape = self.shape
        width = (1 - self.routed) * shape.dense_width + self.routed * shape.shared_ffn
        return width / self.layout.tp

    @cached_property
    def layer_params(self) -> tuple[float, float]:
        """A rank's share of the largest layer: the dense weights, and the experts'."""
        return self._layers_params(1, bool(self.shape.experts))

    def _layers_params(self, layers: int, routed: int) -> tuple[float, float]:
        shape, layout = self.shape, self.layout
        latent = shape.hidden * shape.latent_width
        attention = latent + (shape.attention_weights - latent) / layout.tp
        a_width = (3 if shape.is_gated else 2) * shape.hidden / layout.tp
        widths = (layers - routed) * shape.dense_width + routed * shape.shared_ffn
        whole = (2 * layers + routed * shape.experts) * shape.hidden
        experts = routed * a_width * shape.ffn * shape.experts / layout.ep
        experts *= layout.tp / self.expert_tp
        return layers * attention + a_width * widths + whole, experts

    @property
    def table_params(self) -> float:
        """A rank's share of the embedding, or of the head."""
        return self.shape.vocab * self.shape.hidden / self.layout.tp

    def params_of(self, stage: Stage) -> tuple[float, float]:
        """A rank's dense weights and its experts', before ZeRO."""
        dense, experts = self._layers_params(stage.layers, stage.routed)
        tables = (stage.index == 0) + stage.is_last
        positions = tables * self.shape.positions * self.shape.hidden * self.is_ours
        words = (min(1, tables) if self.shape.is_tied else tables) * self.table_params
        return dense + words + positions + self.shape.vision_params, experts

    def partition_of(self, stage: Stage) -> float:
        """The weights whose optimizer state a rank holds."""
        dense, experts = self.params_of(stage)
        if not self.zero:
            return dense + experts
        return dense / self.data_ranks + experts / max(1, self.expert_data_ranks)


@cache
def stage_layers(shape: Shape, seq_len: int, stages: int, is_balanced: bool) -> list[range]:
    """Other trainers give each stage equally many, and the last, with the head, what is left."""
    if is_balanced:
        return Layout(pp=stages).stages(shape, seq_len)
    each = -(-shape.layers // stages)
    if each * (stages - 1) < shape.layers:
        return [range(n, min(n + each, shape.layers)) for n in range(0, shape.layers, each)]
    return [
        range(shape.layers * n // stages, shape.layers * (n + 1) // stages) for n in range(stages)
    ]


@dataclass(frozen=True)
class Work:
    matmul_flops: float = 0.0
    attention_flops: float = 0.0
    matmul_bytes: float = 0.0
    """The operands, which a matmul must read and write however fast it multiplies."""
    other_bytes: float = 0.0
    kernels: float = 0.0
    fp8_flops: float = 0.0
    expert_flops: float = 0.0
    """Of the matmuls' FLOPs, those in grouped products."""

    def __add__(self, other: "Work") -> "Work":
        return Work(
            *(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    def __mul__(self, times: float) -> "Work":
        return Work(*(value * times for value in vars(self).values()))


def matmul(rows: float, inner: float, columns: float, width: int) -> Work:
    moved = rows * inner + inner * columns + rows * columns
    return Work(matmul_flops=2 * rows * inner * columns, matmul_bytes=moved * width, kernels=1)


def linear(load: Workload, inner: float, columns: float) -> Work:
    """A block's dense layer. In fp8 each factor is read for its scale, and then cast."""
    return _cast_matmul(load, load.tokens, inner, columns, load.precision == "fp8")


def _cast_matmul(load: Workload, rows: float, inner: float, columns: float, in_fp8: bool) -> Work:
    work = matmul(rows, inner, columns, load.width)
    if not in_fp8:
        return work
    # Transformer Engine casts a weight once a step, and an input in the kernel that makes it.
    casts = inner * rows if load.stack == "megatron" else 4 * inner * (rows + columns)
    return replace(work, matmul_flops=0, fp8_flops=work.matmul_flops, other_bytes=casts, kernels=5)


def layer_without_attention(load: Workload, is_host: bool) -> Work:
    shape, tp, tokens, width = load.shape, load.layout.tp, load.tokens, load.width
    hidden, ffn, query, kv = (
        shape.hidden,
        shape.ffn / tp,
        shape.query_width / tp,
        shape.kv_width / tp,
    )
    experts = shape.experts // load.layout.ep or 1
    chosen = shape.top_k if shape.experts else 1
    rows, ups = load.routed_tokens * chosen / experts, 2 if shape.is_gated else 1
    work = _attention_projections(load)
    if shape.experts:
        wide = shape.ffn / load.expert_tp
        in_fp8 = load.precision == "fp8" and load.stack == "megatron"
        each = _cast_matmul(load, rows, hidden, ups * wide, in_fp8)
        each += _cast_matmul(load, rows, wide, hidden, in_fp8)
        each = replace(each, expert_flops=each.matmul_flops + each.fp8_flops)
        work += replace(each * experts, kernels=2) * load.routed  # two grouped products
    if unrouted := load.unrouted_ffn:
        work += linear(load, hidden, ups * unrouted) + linear(load, unrouted, hidden)
    # Numbers read and written, a token. Unfused, each arithmetic step is a pass of its own.
    is_fused = load.compiled or not load.is_ours
    norm = 5 if is_host and not (is_fused or shape.is_pangu) else 2
    repeated = (2 * norm + 6) * hidden / (tp if load.splits_norms else 1)
    rope = 0 if shape.is_pangu else (2 if is_fused else 7) * (query + kv)
    rope += 4 * (query + kv) * bool(shape.qk_norm or shape.kv_rank)  # norms, or joining the parts
    inner = load.routed * chosen * ffn + unrouted
    activation = inner * (2 if not shape.is_gated else 3 if is_fused else 5)
    kernels = 8 if is_fused or shape.is_pangu else 22
    routing = 0.0
    if shape.experts:
        work += matmul(tokens, hidden, shape.experts, 4) * load.routed
        routing, kernels = load.routed * (11 * chosen + 2) * hidden, kernels + 30
        routing *= load.routed_tokens / tokens
    moved = tokens * width * (repeated + rope + activation + routing)
    return work + Work(other_bytes=moved, kernels=kernels)


def _attention_projections(load: Workload) -> Work:
    shape, tp = load.shape, load.layout.tp
    out = linear(load, shape.value_width / tp, shape.hidden)
    if not shape.kv_rank:
        return linear(load, shape.hidden, (shape.query_width + 2 * shape.kv_width) / tp) + out
    keys = shape.heads * (shape.head_size - shape.rotated_size)
    work = matmul(load.tokens, shape.hidden, shape.latent_width, load.width)
    work += linear(load, shape.q_rank or shape.hidden, shape.query_width / tp)
    return work + linear(load, shape.kv_rank, (keys + shape.value_width) / tp) + out


def vision(load: Workload) -> Work:
    """The vision encoder and the projector."""
    shape, width = load.shape, load.shape.vision_hidden
    if not (rows := load.micro_batch * shape.patches):
        return Work()
    inner = (
        (width, 3 * width),
        (width, width),
        (width, shape.vision_ffn),
        (shape.vision_ffn, width),
    )
    ends = ((COLOURS * shape.patch_size**2, width), (width, shape.hidden), (shape.hidden,) * 2)
    block, rest = (
        sum((matmul(rows, a, b, load.width) for a, b in sizes), Work()) for sizes in (inner, ends)
    )
    moved = rows * load.width * (14 * width + 2 * shape.vision_ffn)
    block += Work(attention_flops=4 * rows * shape.patches * width, other_bytes=moved, kernels=8)
    return block * shape.vision_layers + rest


def last_matmul(load: Workload) -> Work:
    """The work of a dense layer's last matmul."""
    return linear(load, load.shape.ffn / load.layout.tp, load.shape.hidden)


def attention_core(load: Workload, is_host: bool) -> Work:
    """The scores, their softmax, and the weighted sum of the values."""
    shape = load.shape
    rows = load.tokens * shape.heads / load.layout.tp
    scores, operands = rows * load.seq_len, 4 * rows * shape.head_size * load.width
    if load.flash_attention:
        whole = shape.layers * shape.attention_flops(load.seq_len)
        unwindowed = shape.all_attention_flops(load.seq_len) / whole
        computed = min(1.0, (unwindowed + _KEYS_A_BLOCK[is_host] / load.seq_len) / 2)
        flops = 4 * scores * computed * (shape.head_size + _SOFTMAX_AS_DIMENSIONS)
        return Work(attention_flops=flops, other_bytes=operands, kernels=2)
    # The scores are written, then read and written by the softmax and the dropout, then read.
    moved = operands + 6.5 * scores * load.width
    return Work(attention_flops=4 * scores * shape.head_size, other_bytes=moved, kernels=4)


def head(load: Workload) -> Work:
    """The work of the output head and the loss, whose passes over the logits are in fp32."""
    columns = load.shape.vocab / load.layout.tp
    # torch's own loss casts them and keeps each pass apart, which doubles the traffic.
    passes = 4 if load.stack == "fsdp" and not load.compiled else 2
    scored = load.tokens - load.micro_batch * max(0, load.shape.patches - 1)
    loss = Work(other_bytes=passes * 4 * scored * columns, kernels=12)
    return matmul(scored, load.shape.hidden, columns, load.width) + loss
