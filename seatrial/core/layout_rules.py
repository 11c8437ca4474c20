"""The layouts that cannot run, or would train another model, each with the nearest that works."""

import math
from functools import cache

from seatrial.core.errors import BadInput
from seatrial.core.layout import Layout
from seatrial.core.shape import Shape
from seatrial.core.spec import Precision


def check_layout(layout: Layout, shape: Shape, seq_len: int, precision: Precision) -> None:
    _check_zero(layout, shape, precision)
    if layout.overlap and layout.pp > 1:
        raise BadInput(
            f"parallel.overlap=true cannot be combined with parallel.pp={layout.pp}: a DeepSpeed "
            "pipeline reduces its gradients after the last micro-batch. Set parallel.overlap=false."
        )
    if layout.ep > 1 and not shape.experts:
        raise BadInput(
            f"parallel.ep={layout.ep} needs a model with experts. Set model=moe, or parallel.ep=1."
        )
    if layout.dp % layout.ep:
        raise BadInput(
            f"parallel.ep={layout.ep} does not divide parallel.dp={layout.dp}: experts are shared "
            f"out among the data-parallel ranks. Set parallel.dp={_multiple(layout.dp, layout.ep)}."
        )
    _check_divides("ep", layout.ep, {"experts": shape.experts})
    _check_divides("tp", layout.tp, {"KV heads": shape.kv_heads})
    heads = "query heads of a tensor rank" if layout.tp > 1 else "query heads"
    _check_divides(
        "sp", layout.sp, {heads: shape.heads // layout.tp, "tokens of a sequence": seq_len}
    )
    if layout.pp > shape.layers:
        raise BadInput(
            f"parallel.pp={layout.pp} is more than the model's {shape.layers} layers. "
            f"Set parallel.pp={shape.layers}."
        )
    if not isinstance(layout.recompute, str) and max(layout.recompute, default=0) >= shape.layers:
        raise BadInput(
            f"parallel.recompute names layer {max(layout.recompute)}, and the model's layers are "
            f"0 to {shape.layers - 1}. Leave it out."
        )
    if shape.is_pangu and seq_len > shape.positions:
        raise BadInput(
            f"train.seq_len={seq_len} is more than the model's {shape.positions} learned "
            f"positions. Set model.positions={seq_len}, or train.seq_len={shape.positions}."
        )


def micro_batch_for(layout: Layout, global_batch: int, micro_batch: int | None) -> int:
    """The sequences that a rank takes in one pass: the user's, else the most that make sense."""
    if global_batch % layout.dp:
        raise BadInput(
            f"train.global_batch={global_batch} cannot be shared among parallel.dp={layout.dp} "
            f"ranks. Set train.global_batch={_multiple(global_batch, layout.dp)}."
        )
    share = global_batch // layout.dp
    halved = layout.tp_overlap and layout.tp > 1
    sizes = [size for size in divisors(share) if size > halved]
    if not sizes:
        raise BadInput(
            "parallel.tp_overlap=true splits a micro-batch in two, and each rank has one sequence. "
            f"Set train.global_batch={2 * global_batch}, or parallel.tp_overlap=false."
        )
    if micro_batch is None:
        # A pipeline idles for (pp - 1) micro-batches a step, so it wants several for each stage.
        largest = share if layout.pp == 1 else share // (4 * layout.pp)
        return max((size for size in sizes if size <= largest), default=sizes[0])
    if micro_batch in sizes:
        return micro_batch
    problem = (
        "cannot be split in two by parallel.tp_overlap=true"
        if share % micro_batch == 0
        else f"does not divide the {share} sequences that each rank gets of "
        f"train.global_batch={global_batch} with parallel.dp={layout.dp}"
    )
    raise BadInput(
        f"train.micro_batch={micro_batch} {problem}. "
        f"Set train.micro_batch={_nearest(micro_batch, sizes)}."
    )


def _check_zero(layout: Layout, shape: Shape, precision: Precision) -> None:
    zero = layout.zero_stage(precision)
    conflicts = [
        (
            layout.pp > 1 and zero > 1,
            f"parallel.pp={layout.pp}",
            "DeepSpeed pipelines support ZeRO 0 and 1",
            1,
        ),
        (
            shape.experts and zero == 3,
            f"model.experts={shape.experts}",
            "DeepSpeed trains experts with ZeRO 0 to 2",
            2,
        ),
        (
            precision != "fp32" and zero == 0,
            f"train.precision={precision}",
            "DeepSpeed keeps fp32 master weights and scales the loss only under ZeRO",
            1,
        ),
        (layout.offload and zero == 0, "parallel.offload=true", "offload is a part of ZeRO", 1),
        (
            layout.overlap and zero == 0,
            "parallel.overlap=true",
            "it is ZeRO's buckets that overlap",
            1,
        ),
    ]
    for applies, setting, reason, nearest in conflicts:
        if applies:
            raise BadInput(
                f"{setting} cannot be combined with parallel.zero={zero}: {reason}. "
                f"Set parallel.zero={nearest}."
            )


def _check_divides(key: str, ranks: int, amounts: dict[str, int]) -> None:
    for what, amount in amounts.items():
        if amount % ranks:
            nearest = _nearest(ranks, divisors(math.gcd(*amounts.values())))
            raise BadInput(
                f"parallel.{key}={ranks} does not divide the {amount} {what}. "
                f"Set parallel.{key}={nearest}."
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
