"""The attention layers, over a tensor rank's heads: grouped-query, latent, and PanGu-α's."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seatrial.backends.kernels.plain import Kernels
from seatrial.core.shape import Shape
from seatrial.distributed.collectives import with_summed_gradient
from seatrial.distributed.mesh import Split
from seatrial.model.attending import Positions, attend
from seatrial.model.layers import (
    ColumnLinear,
    PositionTable,
    ReplicatedLinear,
    RmsNorm,
    RowLinear,
    recomputed,
)

_LATENT_EPS = 1e-6  # DeepSeek's, whatever its config says


class _Attending(nn.Module):
    def __init__(self, shape: Shape, split: Split, layer: int, kernels: Kernels) -> None:
        super().__init__()
        self.shape, self.split, self.kernels = shape, split, kernels
        self.window = shape.window_of(layer)
        self.selective = split.layout.recompute_of(layer) == "selective"

    def _output_layer(self) -> RowLinear:
        shape, tensor = self.shape, self.split.tensor
        bias = shape.has_bias("out")
        return RowLinear(shape.value_width, shape.hidden, tensor, self.kernels, bias)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, positions: Positions) -> Tensor:
        return attend(q, k, v, positions, self.window, self.split, self.kernels)


class Attention(_Attending):
    def __init__(self, shape: Shape, split: Split, layer: int, kernels: Kernels) -> None:
        super().__init__(shape, split, layer, kernels)
        tensor = split.tensor
        self.heads = [shape.heads // tensor.size, shape.kv_heads // tensor.size]
        sections = [shape.query_width, shape.kv_width, shape.kv_width]
        self.qkv = ColumnLinear(shape.hidden, sections, tensor, kernels, shape.has_bias("qkv"))
        if shape.qk_norm:
            self.q_norm = RmsNorm(shape.head_size, shape.norm_eps, kernels, tensor)
            self.k_norm = RmsNorm(shape.head_size, shape.norm_eps, kernels, tensor)
        self.out = self._output_layer()

    def forward(self, x: Tensor, positions: Positions) -> Tensor:
        qkv = self.qkv(x).unflatten(-1, (-1, self.shape.head_size))
        if self.shape.qk_norm:
            q, k, v = qkv.split([*self.heads, self.heads[1]], dim=2)
            qkv = torch.cat([self.q_norm(q), self.k_norm(k), v], dim=2)
        return self.out(recomputed(self.selective, self._mix, qkv, positions))

    def _mix(self, qkv: Tensor, positions: Positions) -> Tensor:
        qk, v = qkv.split([sum(self.heads), self.heads[1]], dim=2)
        if not self.shape.is_pangu:
            qk = self.kernels.rope(qk, positions.cos, positions.sin)
        q, k = qk.split(self.heads, dim=2)
        return self._attend(q, k, v, positions).flatten(2)


class LatentAttention(_Attending):
    """DeepSeek's. Only a head's last dimensions are rotated, and all heads share those of a key."""

    def __init__(self, shape: Shape, split: Split, layer: int, kernels: Kernels) -> None:
        super().__init__(shape, split, layer, kernels)
        assert shape.kv_rank
        tensor, bias, rotated = split.tensor, shape.qkv_bias, shape.rotated_size
        self.heads, self.unrotated = shape.heads // tensor.size, shape.head_size - rotated
        if shape.q_rank:
            self.q_in = ReplicatedLinear(shape.hidden, shape.q_rank, tensor, kernels, bias)
            self.q_in_norm = RmsNorm(shape.q_rank, _LATENT_EPS, kernels, tensor)
        inputs = shape.q_rank or shape.hidden
        self.q = ColumnLinear(inputs, [shape.query_width], tensor, kernels, bias=False)
        self.kv_in = ReplicatedLinear(shape.hidden, shape.kv_rank + rotated, tensor, kernels, bias)
        self.kv_in_norm = RmsNorm(shape.kv_rank, _LATENT_EPS, kernels, tensor)
        width = shape.heads * self.unrotated + shape.value_width
        self.kv = ColumnLinear(shape.kv_rank, [width], tensor, kernels, bias=False)
        self.out = self._output_layer()
        scaling = shape.rope_scaling
        self.sharpness = scaling.gain(scaling.mscale_all_dim) ** 2 if scaling else 1.0

    def forward(self, x: Tensor, positions: Positions) -> Tensor:
        shape = self.shape
        q = self.q(self.q_in_norm(self.q_in(x)) if shape.q_rank else x)
        latent, shared = self.kv_in(x).split([shape.kv_rank, shape.rotated_size], dim=-1)
        kv = self.kv(self.kv_in_norm(latent))
        return self.out(recomputed(self.selective, self._mix, q, kv, shared, positions))

    def _mix(self, q: Tensor, kv: Tensor, shared: Tensor, positions: Positions) -> Tensor:
        shape, heads, values = self.shape, self.heads, self.shape.head_value_size
        q, turning = q.unflatten(-1, (heads, -1)).split([self.unrotated, shape.rotated_size], -1)
        k, v = kv.unflatten(-1, (heads, -1)).split([self.unrotated, values], -1)
        both = torch.cat([turning, shared[:, :, None]], dim=2)
        if shape.rope_interleaved:  # any order gives the same scores, if queries and keys share it
            both = both.unflatten(-1, (-1, 2)).mT.flatten(-2)
        turned, shared = self.kernels.rope(both, positions.cos, positions.sin).split([heads, 1], 2)
        q = torch.cat([q, turned], dim=-1) * self.sharpness
        k = torch.cat([k, shared.expand_as(turned)], dim=-1)
        # Fused kernels want values as wide as keys.
        mixed = self._attend(q, k, F.pad(v, (0, shape.head_size - values)), positions)
        return mixed[..., :values].flatten(2)


class QueryAttention(_Attending):
    """PanGu-α's top layer, whose queries come from a table of positions and not from the text."""

    def __init__(self, shape: Shape, split: Split, layer: int, kernels: Kernels) -> None:
        super().__init__(shape, split, layer, kernels)
        self.queries = PositionTable(shape.positions, shape.hidden)
        self.q = ColumnLinear(shape.hidden, [shape.query_width], split.tensor, kernels, bias=True)
        self.kv = ColumnLinear(shape.hidden, [shape.kv_width] * 2, split.tensor, kernels, bias=True)
        self.out = self._output_layer()

    def forward(self, x: Tensor, positions: Positions) -> Tensor:
        queries = with_summed_gradient(self.queries(positions.index), self.split.tensor)
        # Projected for each sequence, as the original does, so that the FLOP count holds.
        q = self.q(queries.expand_as(x).contiguous()).unflatten(-1, (-1, self.shape.head_size))
        k, v = self.kv(x).unflatten(-1, (-1, self.shape.head_size)).chunk(2, dim=2)
        return self.out(recomputed(self.selective, self._attend, q, k, v, positions).flatten(2))


def attention_for(shape: Shape, layer: int) -> type[_Attending]:
    if shape.is_pangu and layer == shape.layers - 1:
        return QueryAttention
    return LatentAttention if shape.kv_rank else Attention
