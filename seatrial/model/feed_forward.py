"""The dense feed-forward layers."""

import torch.nn.functional as F
from torch import Tensor, nn

from seatrial.core.shape import Shape
from seatrial.model.layers import ColumnLinear, RowLinear
from seatrial.model.recompute import recomputed
from seatrial.model.split import Axis


class SwiGlu(nn.Module):
    def __init__(self, shape: Shape, tensor: Axis, selective: bool) -> None:
        super().__init__()
        self.selective = selective
        self.gate_up = ColumnLinear(shape.hidden, [shape.ffn] * 2, tensor, bias=False)
        self.down = RowLinear(shape.ffn, shape.hidden, tensor, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(recomputed(self.selective, _gated, self.gate_up(x)))


class GeluMlp(nn.Module):
    def __init__(self, shape: Shape, tensor: Axis) -> None:
        super().__init__()
        self.up = ColumnLinear(shape.hidden, [shape.ffn], tensor, bias=shape.is_pangu)
        self.down = RowLinear(shape.ffn, shape.hidden, tensor, bias=shape.is_pangu)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(x), approximate="tanh"))


def _gated(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate) * up
