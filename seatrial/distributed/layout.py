"""The parallel layout, and the checks that refuse one which cannot run or trains another model."""

import math
import re
from collections.abc import Iterable
from functools import cache
from itertools import accumulate, groupby, pairwise
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from seatrial.core.errors import BadInput
from seatrial.core.messages import ngettext, tr
from seatrial.core.shape import Shape
from seatrial.core.spec import Count, CountOrZero, Positive, Precision, Spec

Recompute = Literal["none", "selective", "full"]


class Place(Spec):
    node: int
    slot: int
    """The device's number on its node."""


class Layout(Spec):
    dp: Count = 1
    """Data-parallel ranks. Unset: as many as `parallel.ep`."""
    tp: Count = 1
    """Tensor-parallel ranks, which split each matrix. They stay inside a node."""
    pp: Count = 1
    """Pipeline stages."""
    sp: Count = 1
    """Sequence-parallel ranks (Ulysses), which split each sequence."""
    cp: Count = 1
    """Context-parallel ranks, which split each sequence however few heads there are."""
    ep: Count = 1
    """How many of the data-parallel ranks share out the experts. It adds no ranks."""
    zero: Annotated[CountOrZero, Field(le=3)] | None = None
    """ZeRO stage, 0 to 3. Unset: 0 for fp32 on one rank without offload, else 1."""
    offload: bool = False
    """Keep the optimizer's state and step on the host."""
    recompute: Recompute | tuple[CountOrZero, ...] = "none"
    """`none`, `selective`, `full`, or the layers to recompute in full, such as `[0,4-7]`."""
    overlap: bool | None = None
    """Reduce ZeRO's gradient buckets during the backward pass. Unset: wherever that helps."""
    bucket_mib: Positive = 256
    """The size of ZeRO's buckets for reducing gradients and gathering weights."""
    tp_overlap: bool = False
    """Split each micro-batch in two, so that one half computes while the other communicates."""

    @model_validator(mode="before")
    @classmethod
    def _dp_follows_ep(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("dp") is None:
            ep = values.get("ep")
            return values | {"dp": ep if type(ep) is int and ep > 0 else 1}
        return values

    @field_validator("recompute", mode="wrap")
    @classmethod
    def _one_message(cls, value: Any, validate: Any) -> Any:
        try:
            value = [value] if type(value) is int else value
            is_list = isinstance(value, list | tuple)
            return validate([n for one in value for n in _expanded(one)] if is_list else value)
        except ValueError:
            raise ValueError(tr("it should be none, selective, full or a list of layers")) from None

    @property
    def ranks(self) -> int:
        return self.pp * self.data_ranks * self.tp

    @property
    def sequence_ranks(self) -> int:
        return self.cp * self.sp

    @property
    def data_ranks(self) -> int:
        """Those that hold the same dense weights, and add up their gradients."""
        return self.dp * self.sequence_ranks

    @property
    def sequence_pieces(self) -> list[int]:
        """A sequence is cut into equal pieces. These are their places, in the order of ranks."""
        if self.cp == 1:
            return [*range(self.sp)]
        chunks = [chunk for rank in range(self.cp) for chunk in zigzag(rank, self.cp)]
        return [chunk * self.sp + piece for chunk in chunks for piece in range(self.sp)]

    def with_usual_overlap(self, precision: Precision, is_host: bool) -> "Layout":
        """On a host the collectives would take the cores that compute."""
        has_buckets = self.zero_stage(precision) and self.pp == 1 and self.data_ranks > 1
        helps = self.overlap is None and has_buckets and not is_host
        return self.model_copy(update={"overlap": True}) if helps else self

    def zero_stage(self, precision: Precision) -> int:
        if self.zero is not None:
            return self.zero
        return 0 if precision == "fp32" and self.ranks == 1 and not self.offload else 1

    def recompute_of(self, layer: int) -> Recompute:
        if isinstance(self.recompute, str):
            return self.recompute
        return "full" if layer in self.recompute else "none"

    def recomputed_flops(self, shape: Shape, seq_len: int) -> int:
        """A token's FLOPs beyond the model's. A forward pass is a third of a training pass."""
        if self.recompute == "selective":
            return shape.all_attention_flops(seq_len) // 3
        layers = (n for n in range(shape.layers) if self.recompute_of(n) == "full")
        pictures = shape.vision_blocks_flops // seq_len * (self.recompute == "full")
        return (sum(shape.block_flops(seq_len, layer) for layer in layers) + pictures) // 3

    def recomputed_attention_flops(self, shape: Shape, seq_len: int) -> int:
        """Of those, attention's own."""
        layers = (n for n in range(shape.layers) if self.recompute_of(n) != "none")
        return sum(shape.attention_flops(seq_len, shape.window_of(n)) for n in layers) // 3

    def stages(self, shape: Shape, seq_len: int) -> list[range]:
        """Each stage's layers, so that the slowest has as few FLOPs as can be.

        The last stage also has the output head, which can outweigh several layers. Odd layers
        go to the later stages, since the earlier ones hold more activations. Each has a layer,
        and one with experts if the model has any: ZeRO needs the same groups of weights on each.
        """
        if self.pp == 1:
            return [range(shape.layers)]
        head = 6 * shape.hidden * shape.vocab * shape.layers / shape.blocks_flops(seq_len)

        def counts(last: int) -> list[int]:
            even, odd = divmod(shape.layers - last, self.pp - 1)
            return [*[even] * (self.pp - 1 - odd), *[even + 1] * odd, last]

        options = map(counts, range(1, shape.layers - self.pp + 2))
        best = min(options, key=lambda option: max(option[-2], option[-1] + head))
        leading = next(n for n in range(shape.layers) if shape.has_experts(n) or not shape.experts)
        while best[0] <= leading and (fullest := max(best[1:])) > 1:
            best[0] += 1
            best[best.index(fullest, 1)] -= 1
        return [range(*bounds) for bounds in pairwise([0, *accumulate(best)])]

    @property
    def typed_recompute(self) -> str:
        """`recompute`, written as an override."""
        if isinstance(self.recompute, str):
            return self.recompute
        numbered = enumerate(sorted(set(self.recompute)))
        runs = [[n for _, n in run] for _, run in groupby(numbered, lambda pair: pair[1] - pair[0])]
        return f"[{','.join(f'{run[0]}-{run[-1]}' if run[1:] else str(run[0]) for run in runs)}]"

    def describe(self) -> str:
        changed = self.model_dump(
            exclude_defaults=True, exclude=None if self.overlap else {"overlap"}
        )
        changed |= {"recompute": self.typed_recompute} if "recompute" in changed else {}
        return " ".join(f"{key}={value}" for key, value in changed.items()) or "one rank"


def zigzag(rank: int, ranks: int) -> tuple[int, int]:
    """A context rank's two chunks: an early and a late one, so that all see equally many keys."""
    return rank, 2 * ranks - 1 - rank


def _expanded(entry: Any) -> Iterable[Any]:
    ends = re.fullmatch(r"(\d{1,4})-(\d{1,4})", entry) if isinstance(entry, str) else None
    return (ends and range(int(ends[1]), int(ends[2]) + 1)) or [entry]


def check_layout(layout: Layout, shape: Shape, seq_len: int, precision: Precision) -> None:
    _check_zero(layout, shape, precision)
    if layout.overlap and layout.pp > 1:
        raise BadInput(
            "parallel.overlap=true cannot be combined with parallel.pp={}: a DeepSpeed pipeline "
            "reduces its gradients after the last micro-batch. Set parallel.overlap=false.",
            layout.pp,
        )
    if layout.ep > 1 and not shape.experts:
        raise BadInput(
            "parallel.ep={} needs a model with experts. Set model=moe, or parallel.ep=1.", layout.ep
        )
    if layout.dp % layout.ep:
        raise BadInput(
            "parallel.ep={} does not divide parallel.dp={}: experts are shared out among the "
            "data-parallel ranks. Set parallel.dp={}.",
            layout.ep,
            layout.dp,
            _multiple(layout.dp, layout.ep),
        )
    _check_divides("ep", layout.ep, {tr("experts"): shape.experts})
    _check_divides("tp", layout.tp, {tr("KV heads"): shape.kv_heads})
    heads = tr("query heads of a tensor rank") if layout.tp > 1 else tr("query heads")
    _check_divides(
        "sp", layout.sp, {heads: shape.heads // layout.tp, tr("tokens of a sequence"): seq_len}
    )
    if seq_len % (pieces := len(layout.sequence_pieces)):
        raise BadInput(
            "parallel.cp={} cuts a sequence into {} equal pieces. Set train.seq_len={}.",
            layout.cp,
            pieces,
            _multiple(seq_len, pieces),
        )
    if shape.patches:
        _check_pictures(layout, shape, seq_len)
    if layout.pp > shape.layers:
        raise BadInput(
            ngettext(
                "parallel.pp={} is more than the model's {} layer. Set parallel.pp={}.",
                "parallel.pp={} is more than the model's {} layers. Set parallel.pp={}.",
                shape.layers,
                layout.pp,
                shape.layers,
                shape.layers,
            )
        )
    may_lack = layout.ep > 1 and layout.pp > 1 and shape.dense_layers
    for stage in layout.stages(shape, seq_len) if may_lack else ():
        if not any(map(shape.has_experts, stage)):
            raise BadInput(
                "parallel.pp={} leaves a stage with no experts, which parallel.ep={} needs on "
                "each. Lower parallel.pp.",
                layout.pp,
                layout.ep,
            )
    if not isinstance(layout.recompute, str) and max(layout.recompute, default=0) >= shape.layers:
        raise BadInput(
            "parallel.recompute names layer {}, and the model's layers are 0 to {}. Leave it out.",
            max(layout.recompute),
            shape.layers - 1,
        )
    if shape.is_pangu and seq_len > shape.positions:
        raise BadInput(
            "train.seq_len={} is more than the model's {} learned positions. Set "
            "model.positions={}, or train.seq_len={}.",
            seq_len,
            shape.positions,
            seq_len,
            shape.positions,
        )


def micro_batch_for(layout: Layout, global_batch: int, micro_batch: int | None) -> int:
    """The sequences that a rank takes in one pass: the user's, else the most that make sense."""
    if global_batch % layout.dp:
        raise BadInput(
            "train.global_batch={} cannot be shared among parallel.dp={} ranks. Set "
            "train.global_batch={}.",
            global_batch,
            layout.dp,
            _multiple(global_batch, layout.dp),
        )
    share = global_batch // layout.dp
    halved = layout.tp_overlap and layout.tp > 1
    sizes = [size for size in divisors(share) if size > halved]
    if not sizes:
        raise BadInput(
            "parallel.tp_overlap=true splits a micro-batch in two, and each rank has one "
            "sequence. Set train.global_batch={}, or parallel.tp_overlap=false.",
            2 * global_batch,
        )
    if micro_batch is None:
        # A pipeline idles for (pp - 1) micro-batches a step, so it wants several for each stage.
        largest = share if layout.pp == 1 else share // (4 * layout.pp)
        return max((size for size in sizes if size <= largest), default=sizes[0])
    if micro_batch in sizes:
        return micro_batch
    problem = (
        tr("cannot be split in two by parallel.tp_overlap=true")
        if share % micro_batch == 0
        else ngettext(
            "does not divide the {} sequence that each rank gets of train.global_batch={} with "
            "parallel.dp={}",
            "does not divide the {} sequences that each rank gets of train.global_batch={} with "
            "parallel.dp={}",
            share,
            share,
            global_batch,
            layout.dp,
        )
    )
    raise BadInput(
        "train.micro_batch={} {}. Set train.micro_batch={}.",
        micro_batch,
        problem,
        _nearest(micro_batch, sizes),
    )


def _check_pictures(layout: Layout, shape: Shape, seq_len: int) -> None:
    for key in ("tp", "pp", "sp", "cp"):
        if getattr(layout, key) > 1:
            raise BadInput(
                "A model that reads pictures trains under data parallelism and ZeRO. Set "
                "parallel.{}=1.",
                key,
            )
    if seq_len <= shape.patches:
        raise BadInput(
            "A picture takes {} tokens, which leaves its caption none of train.seq_len={}. Set "
            "train.seq_len={}.",
            shape.patches,
            seq_len,
            shape.patches + 64,
        )


def _check_zero(layout: Layout, shape: Shape, precision: Precision) -> None:
    zero = layout.zero_stage(precision)
    conflicts = [
        (
            layout.pp > 1 and zero > 1,
            f"parallel.pp={layout.pp}",
            tr("DeepSpeed pipelines support ZeRO 0 and 1"),
            1,
        ),
        (
            shape.experts and zero == 3,
            f"model.experts={shape.experts}",
            tr("DeepSpeed trains experts with ZeRO 0 to 2"),
            2,
        ),
        (
            precision != "fp32" and zero == 0,
            f"train.precision={precision}",
            tr("DeepSpeed keeps fp32 master weights and scales the loss only under ZeRO"),
            1,
        ),
        (layout.offload and zero == 0, "parallel.offload=true", tr("offload is a part of ZeRO"), 1),
        (
            layout.overlap and zero == 0,
            "parallel.overlap=true",
            tr("it is ZeRO's buckets that overlap"),
            1,
        ),
    ]
    for applies, setting, reason, nearest in conflicts:
        if applies:
            raise BadInput(
                "{} cannot be combined with parallel.zero={}: {}. Set parallel.zero={}.",
                setting,
                zero,
                reason,
                nearest,
            )


def _check_divides(key: str, ranks: int, amounts: dict[str, int]) -> None:
    for what, amount in amounts.items():
        if amount % ranks:
            nearest = _nearest(ranks, divisors(math.gcd(*amounts.values())))
            raise BadInput(
                "parallel.{}={} does not divide the {} {}. Set parallel.{}={}.",
                key,
                ranks,
                amount,
                what,
                key,
                nearest,
            )


@cache
def divisors(number: int) -> list[int]:
    small = [size for size in range(1, math.isqrt(number) + 1) if number % size == 0]
    return sorted({*small, *(number // size for size in small)})


def largest_divisor(number: int, up_to: int) -> int:
    return max(size for size in divisors(number) if size <= up_to)


def _nearest(wanted: int, options: list[int]) -> int:
    return min(options, key=lambda option: abs(option - wanted))


def _multiple(near: int, of: int) -> int:
    return max(1, round(near / of)) * of
