"""The dense layers, each with its tensor rank's shard of the weights.

A weight is used only inside its own module's `forward`, because ZeRO-3 gathers it only there.
Weights are made empty: `parameters.py` has their initial values.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from seatrial.backends.kernels.plain import Groups, Kernels
from seatrial.core.shape import Shape
from seatrial.distributed.collectives import summed, with_summed_gradient
from seatrial.distributed.mesh import Axis, Shard
from seatrial.model.loss import projected_cross_entropy

_ALONE = Axis()


def recomputed(
    wanted: bool, function: Callable[..., Tensor], *arguments: Any, nested: bool = False
) -> Tensor:
    """Activation recomputation: runs the function again in the backward pass, if wanted."""
    if not (wanted and torch.is_grad_enabled()):
        return function(*arguments)
    if nested:  # a backward pass of its own, which begins once the whole function has run again
        return checkpoint(function, *arguments, use_reentrant=True, preserve_rng_state=False)
    # An early stop could leave a collective half done, and HFU would count what never ran.
    with nullcontext() if torch.compiler.is_compiling() else set_checkpoint_early_stop(False):
        return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)


class Sharded(nn.Module):
    def __init__(self, axis: Axis, kernels: Kernels, **shards: Shard) -> None:
        super().__init__()
        self.axis, self.kernels = axis, kernels
        self.shards = shards
        """By parameter. One that is not here is whole on every tensor rank."""


class ColumnLinear(Sharded):
    """Gives this rank's share of each section of the outputs."""

    def __init__(
        self, inputs: int, sections: Sequence[int], axis: Axis, kernels: Kernels, bias: bool
    ) -> None:
        shard = Shard.of(0, sections, axis)
        super().__init__(axis, kernels, weight=shard, bias=shard)
        self.weight = _empty(shard.size, inputs)
        self.bias = _empty(shard.size) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return (self.kernels.fp8 or self.kernels.linear)(x, self.weight, self.bias)


class RowLinear(Sharded):
    """Takes this rank's share of the inputs, and gives a partial output for the ranks to sum."""

    def __init__(self, inputs: int, outputs: int, axis: Axis, kernels: Kernels, bias: bool) -> None:
        shard = Shard.of(1, [inputs], axis)
        super().__init__(axis, kernels, weight=shard)
        self.weight = _empty(outputs, shard.size)
        self.bias = _empty(outputs) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        bias: Tensor | None = self.bias
        if bias is not None:
            bias = with_summed_gradient(bias, self.axis) / self.axis.size
        return (self.kernels.fp8 or self.kernels.linear)(x, self.weight, bias)


class ReplicatedLinear(nn.Module):
    """Whole on every tensor rank, each of which has only a part of its gradient."""

    def __init__(self, inputs: int, outputs: int, axis: Axis, kernels: Kernels, bias: bool) -> None:
        super().__init__()
        self.axis, self.kernels = axis, kernels
        self.weight = _empty(outputs, inputs)
        self.bias = _empty(outputs) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else with_summed_gradient(self.bias, self.axis)
        return self.kernels.linear(x, with_summed_gradient(self.weight, self.axis), bias)


class GroupedLinear(Sharded):
    """A linear layer for each of this rank's experts, in one weight: experts, outputs, inputs."""

    def __init__(
        self, experts: range, size: Sequence[int], shard: Shard, axis: Axis, kernels: Kernels
    ) -> None:
        super().__init__(axis, kernels, weight=shard)
        self.experts = experts
        whole = enumerate((len(experts), *size))
        self.weight = _empty(*(shard.size if dim == shard.dim else length for dim, length in whole))

    def forward(self, rows: Tensor, groups: Groups) -> Tensor:
        return self.kernels.grouped_matmul(rows, self.weight, groups)


class PositionTable(nn.Module):
    def __init__(self, positions: int, width: int) -> None:
        super().__init__()
        self.weight = _empty(positions, width)

    def forward(self, positions: Tensor) -> Tensor:
        return F.embedding(positions, self.weight)


class _VocabularyRows(Sharded):
    def __init__(self, shape: Shape, axis: Axis, kernels: Kernels) -> None:
        super().__init__(axis, kernels, weight=Shard.of(0, [shape.vocab], axis))
        self.rows = axis.share(shape.vocab)
        self.weight = _empty(len(self.rows), shape.hidden)


class Embedding(_VocabularyRows):
    def forward(self, tokens: Tensor) -> Tensor:
        if self.axis.size == 1:
            return F.embedding(tokens, self.weight)
        local = tokens - self.rows.start
        mine = (local >= 0) & (local < len(self.rows))
        return summed(F.embedding(local * mine, self.weight) * mine[..., None], self.axis)


class Head(_VocabularyRows):
    def forward(
        self, x: Tensor, targets: Tensor | None = None, scored: Tensor | None = None
    ) -> Tensor:
        """The mean loss on `targets`, or without them, the logits of this rank's rows.

        A target that is not `scored` has a loss of 0.
        """
        x = with_summed_gradient(x, self.axis)
        if targets is None:
            return self.kernels.linear(x, self.weight)
        local = targets.flatten() - self.rows.start
        how = (self.axis, self.kernels, None if scored is None else scored.flatten())
        return projected_cross_entropy(x.flatten(0, 1), self.weight, local, *how)


class ScoreHead(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.weight = _empty(1, shape.hidden)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight)[..., 0]


class RmsNorm(nn.Module):
    def __init__(self, width: int, eps: float, kernels: Kernels, axis: Axis = _ALONE) -> None:
        """The ranks of `axis` each have only a part of its gradient."""
        super().__init__()
        self.eps, self.kernels, self.axis = eps, kernels, axis
        self.weight = _empty(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.norm(x, with_summed_gradient(self.weight, self.axis), self.eps)


def norm_for(shape: Shape, kernels: Kernels) -> nn.Module:
    if shape.is_pangu:
        return nn.LayerNorm(shape.hidden, shape.norm_eps)
    return RmsNorm(shape.hidden, shape.norm_eps, kernels)


def _empty(*size: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(size))


Widths = tuple[int, int, int]
"""Of a feed-forward layer's input, its inside and its output."""
Biases = tuple[bool, bool]
"""Whether it has one on the way in, and on the way out."""


class SwiGlu(nn.Module):
    def __init__(
        self, widths: Widths, tensor: Axis, kernels: Kernels, biases: Biases, selective: bool
    ) -> None:
        super().__init__()
        self.kernels, self.selective = kernels, selective
        self.gate_up = ColumnLinear(widths[0], [widths[1]] * 2, tensor, kernels, biases[0])
        self.down = RowLinear(widths[1], widths[2], tensor, kernels, biases[1])

    def forward(self, x: Tensor) -> Tensor:
        return self.down(recomputed(self.selective, self.kernels.swiglu, self.gate_up(x)))


class GeluMlp(nn.Module):
    def __init__(self, widths: Widths, tensor: Axis, kernels: Kernels, biases: Biases) -> None:
        super().__init__()
        self.up = ColumnLinear(widths[0], [widths[1]], tensor, kernels, biases[0])
        self.down = RowLinear(widths[1], widths[2], tensor, kernels, biases[1])

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(x), approximate="tanh"))
