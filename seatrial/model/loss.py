"""The output projection and cross-entropy together, a few rows at a time."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

# A chunk of logits should stay in a CPU's cache, but be large enough to fill an accelerator.
_CHUNK_LOGITS_ON_HOST = 2**21
_CHUNK_LOGITS_ON_DEVICE = 2**28


def projected_cross_entropy(x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """`cross_entropy(x @ weight.T, targets)`, without ever holding all the logits."""
    if torch.is_grad_enabled():
        return _ProjectedCrossEntropy.apply(x, weight, targets)
    losses = [_summed_loss(logprobs, targets[rows]) for rows, logprobs in _chunks(x, weight)]
    return torch.stack(losses).sum() / len(x)


class _ProjectedCrossEntropy(torch.autograd.Function):
    """Takes the gradients during the forward pass, while each chunk's logits are at hand."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        x_grad = torch.empty_like(x)
        weight_grad = torch.zeros_like(weight, dtype=torch.float32)
        losses = []
        for rows, logprobs in _chunks(x, weight):
            losses.append(_summed_loss(logprobs, targets[rows]))
            # d loss / d logits = softmax - one-hot
            error = logprobs.exp_()
            error.scatter_add_(1, targets[rows, None], error.new_full((len(error), 1), -1))
            error = error.to(x.dtype)
            torch.mm(error, weight, out=x_grad[rows])
            if x.dtype == torch.float32:
                weight_grad.addmm_(error.T, x[rows])
            else:
                weight_grad += error.T @ x[rows]
        ctx.save_for_backward(x_grad, weight_grad)
        return torch.stack(losses).sum() / len(x)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        x_grad, weight_grad = ctx.saved_tensors
        scale = upstream / len(x_grad)
        return (
            (x_grad.float() * scale).to(x_grad.dtype),
            (weight_grad * scale).to(x_grad.dtype),
            None,
        )


def _chunks(x: Tensor, weight: Tensor) -> Iterator[tuple[slice, Tensor]]:
    logits = _CHUNK_LOGITS_ON_HOST if x.is_cpu else _CHUNK_LOGITS_ON_DEVICE
    size = max(256, logits // len(weight))
    for start in range(0, len(x), size):
        rows = slice(start, start + size)
        yield rows, torch.log_softmax(x[rows] @ weight.T, dim=-1, dtype=torch.float32)


def _summed_loss(logprobs: Tensor, targets: Tensor) -> Tensor:
    return -logprobs.gather(1, targets[:, None]).sum()
