"""Communication that gradients flow through. On an axis of one rank, each is a no-op."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from seatrial.distributed.mesh import Axis


def summed(partial: Tensor, axis: Axis) -> Tensor:
    """All-reduce in the forward pass, and the identity in the backward pass."""
    if axis.size == 1:
        return partial
    pending: list[dist.Work] = []
    total = _StartSum.apply(partial, axis, pending)
    pending.pop().wait()
    return total


def with_summed_gradient(replica: Tensor, axis: Axis) -> Tensor:
    """The identity in the forward pass, and all-reduce in the backward pass."""
    if axis.size == 1:
        return replica
    pending: list[dist.Work] = []
    return _StartGradientSum.apply(_AwaitGradientSum.apply(replica, pending), axis, pending)


def tensor_parallel(layer: Callable[[Tensor], Tensor], x: Tensor, axis: Axis, parts: int) -> Tensor:
    """Runs a layer whose ranks each give a partial output, on `parts` parts of the batch.

    One part's all-reduce is under way while the next part computes. Autograd runs the latest
    nodes first, so with all the waits made first, the backward pass overlaps in the same way.
    """
    if axis.size == 1:
        return layer(x)
    sums: list[dist.Work] = []
    gradient_sums: list[list[dist.Work]] = [[] for _ in range(parts)]
    pairs = zip(x.chunk(parts), gradient_sums, strict=False)
    inputs = [(_AwaitGradientSum.apply(part, pending), pending) for part, pending in pairs]
    outputs = [
        _StartSum.apply(layer(_StartGradientSum.apply(part, axis, pending)), axis, sums)
        for part, pending in inputs
    ]
    for work in sums:
        work.wait()
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def regrouped(x: Tensor, axis: Axis, split: int, join: int) -> Tensor:
    """Ulysses' all-to-all: shares out dimension `split`, and gathers dimension `join`."""
    if axis.size == 1:
        return x
    ones = [1] * axis.size
    return torch.cat(
        exchanged(torch.stack(x.chunk(axis.size, split)), axis, ones, ones).unbind(), join
    )


def exchanged(rows: Tensor, axis: Axis, sent: Sequence[int], received: Sequence[int]) -> Tensor:
    """All-to-all of rows, with a count for each rank."""
    return rows if axis.size == 1 else _Exchange.apply(rows, axis, sent, received)


def shared_with_all(x: Tensor, axis: Axis) -> Tensor:
    """All-gather into a new first dimension, and reduce-scatter in the backward pass."""
    return x[None] if axis.size == 1 else _Gather.apply(x, axis)


def gathered(x: Tensor, axis: Axis) -> list[Tensor]:
    """All-gather. No gradient flows."""
    if axis.size == 1:
        return [x]
    everyone = [
        torch.empty_like(x, memory_format=torch.contiguous_format) for _ in range(axis.size)
    ]
    dist.all_gather(everyone, x.contiguous(), group=axis.group)
    return everyone


def gather_in_place(whole: Tensor, own: Tensor, group: dist.ProcessGroup | None = None) -> None:
    """Fills a flat tensor with each rank's equal part."""
    parts = whole.view(-1, len(own)).unbind()
    mine = parts[dist.get_rank(group)].copy_(own)
    if not whole.is_cpu:
        dist.all_gather_into_tensor(whole, mine, group)
        return
    for rank, part in enumerate(parts):  # gloo's all-gather would hold a second whole
        dist.broadcast(part, group=group, group_src=rank)


def _start_sum(x: Tensor, axis: Axis, pending: list[dist.Work]) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    # Through `.data`, or the collective's write would look to autograd like a change in place.
    pending.append(dist.all_reduce(total.data, group=axis.group, async_op=True))
    return total


class _StartSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: Axis, pending: list[dist.Work]) -> Tensor:
        return _start_sum(x, axis, pending)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient, None, None


class _StartGradientSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: Axis, pending: list[dist.Work]) -> Tensor:
        ctx.axis, ctx.pending = axis, pending
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _start_sum(gradient, ctx.axis, ctx.pending), None, None


class _AwaitGradientSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, pending: list[dist.Work]) -> Tensor:
        ctx.pending = pending
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        ctx.pending.pop().wait()
        return gradient, None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: Axis) -> Tensor:
        ctx.axis = axis
        everyone = x.new_empty(axis.size, *x.shape)
        dist.all_gather_into_tensor(everyone.flatten(0, 1), x.contiguous(), group=axis.group)
        return everyone

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # It moves the same bytes as a reduce-scatter, which older gloo lacks, and adds in fp32.
        ones = [1] * ctx.axis.size
        return exchanged(gradient, ctx.axis, ones, ones).sum(0), None


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, axis: Axis, sent: Sequence[int], received: Sequence[int]
    ) -> Tensor:
        ctx.way_back = (axis, received, sent)
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), list(received), list(sent), axis.group)
        return arrived

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _Exchange.apply(gradient, *ctx.way_back), None, None, None
