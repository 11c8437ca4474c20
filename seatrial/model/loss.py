"""The output projection and cross-entropy together, a few rows at a time."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from seatrial.backends.kernels.plain import Kernels
from seatrial.distributed.collectives import gathered, summed
from seatrial.distributed.mesh import Axis

# Fewer rows would save memory, but each chunk reads the whole weight and adds to its gradient.
_CHUNK_LOGITS_ON_HOST = 2**24
_CHUNK_LOGITS_ON_DEVICE = 2**29
_ROWS_A_TILE = 256
_ALONE, _PLAIN = Axis(), Kernels()


def projected_cross_entropy(
    x: Tensor,
    weight: Tensor,
    targets: Tensor,
    axis: Axis = _ALONE,
    kernels: Kernels = _PLAIN,
    scored: Tensor | None = None,
) -> Tensor:
    """`cross_entropy(x @ weight.T, targets)`, without ever holding all the logits.

    The ranks of `axis` each have some rows of the weight. A target outside them is another's.
    A row that is not `scored` counts as 0 in the mean.
    """
    if torch.is_grad_enabled():
        return summed(_ProjectedCrossEntropy.apply(x, weight, targets, axis, kernels, scored), axis)
    losses = [
        _loss(kernels.linear(x[rows], weight), targets[rows], axis, kernels)[0]
        # Smaller, since a compiled run's loss is not fused here, and holds more of each logit.
        for rows in _chunks(x, weight, axis, share=0.25)
    ]
    return summed(_only(torch.cat(losses), scored).mean(), axis)


def _only(rows: Tensor, scored: Tensor | None) -> Tensor:
    return rows if scored is None else rows * (scored if rows.dim() == 1 else scored[:, None])


class _ProjectedCrossEntropy(torch.autograd.Function):
    """Takes the gradients during the forward pass, while each chunk's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        targets: Tensor,
        axis: Axis,
        kernels: Kernels,
        scored: Tensor | None,
    ) -> Tensor:
        x = _only(x, scored)  # a row of zeros adds nothing to the weight's gradient
        losses, x_grads, weight_grad = [], [], None
        for rows in _chunks(x, weight, axis):
            loss, error = _loss(kernels.linear(x[rows], weight), targets[rows], axis, kernels)
            losses.append(loss)
            x_grads.append(kernels.linear(error, weight.T))
            part = kernels.linear(error.T, x[rows].T)
            weight_grad = part if weight_grad is None else weight_grad.float().add_(part)
            del error, part  # before the next chunk's are made
        ctx.save_for_backward(_only(torch.cat(x_grads), scored), weight_grad)
        return _only(torch.cat(losses), scored).mean()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x_grad, weight_grad = ctx.saved_tensors
        # With a dimension, the scale makes the product fp32. Without, it would be rounded first.
        scale = (upstream / len(x_grad)).view(1, 1)
        scaled = [
            torch.mul(one, scale, out=torch.empty_like(one, dtype=x_grad.dtype))
            for one in (x_grad, weight_grad)
        ]
        return *scaled, None, None, None, None


def _chunks(x: Tensor, weight: Tensor, axis: Axis, share: float = 1) -> Iterator[slice]:
    budget = int(share * (_CHUNK_LOGITS_ON_HOST if x.is_cpu else _CHUNK_LOGITS_ON_DEVICE))
    # Shards may differ by a row, and ranks must agree on the chunks: so these go by the width.
    fitting = budget // (len(weight) if axis.size == 1 else 32 * x.shape[1])
    size = max(1, fitting // _ROWS_A_TILE) * _ROWS_A_TILE
    return (slice(start, start + size) for start in range(0, len(x), size))


def _loss(logits: Tensor, targets: Tensor, axis: Axis, kernels: Kernels) -> tuple[Tensor, Tensor]:
    """This rank's share of each row's loss, and the loss's gradient by this rank's logits."""
    if axis.size == 1:
        return kernels.loss(logits, targets)
    mine = (targets >= 0) & (targets < logits.shape[1])
    columns = (targets * mine)[:, None]
    picked = logits.gather(1, columns).float()
    losses, error = kernels.loss(logits, columns[:, 0])
    # The kernel took this rank's columns for all there are. These are logs of sums of exponentials.
    own = losses[:, None] + picked
    total = torch.stack(gathered(own, axis)).logsumexp(0)
    at_target = (picked - total).exp() - mine[:, None].float()
    error.mul_((own - total).exp()).scatter_(1, columns, at_target.to(error.dtype))
    return (total - picked)[:, 0] * mine, error
