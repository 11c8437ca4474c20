"""SigLIP's vision encoder and LLaVA's projector: a picture becomes a token for each patch."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seatrial.backends.kernels.plain import Kernels
from seatrial.core.shape import COLOURS, Shape
from seatrial.distributed.mesh import Axis
from seatrial.model.layers import ColumnLinear, GeluMlp, PositionTable, RowLinear, recomputed

_EPS = 1e-6
_WHOLE = Axis()


class VisionBlock(nn.Module):
    def __init__(self, shape: Shape, kernels: Kernels) -> None:
        super().__init__()
        width, self.heads = shape.vision_hidden, shape.vision_heads
        self.attention_norm = nn.LayerNorm(width, _EPS)
        self.qkv = ColumnLinear(width, [width] * 3, _WHOLE, kernels, bias=True)
        self.out = RowLinear(width, width, _WHOLE, kernels, bias=True)
        self.ffn_norm = nn.LayerNorm(width, _EPS)
        self.ffn = GeluMlp((width, shape.vision_ffn, width), _WHOLE, kernels, (True, True))

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3 * self.heads, -1))
        mixed = F.scaled_dot_product_attention(*qkv.transpose(1, 2).chunk(3, dim=1))
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.ffn(self.ffn_norm(x))


class Vision(nn.Module):
    def __init__(self, shape: Shape, kernels: Kernels, recomputes: bool, is_nested: bool) -> None:
        super().__init__()
        self.side, self.recomputes, self.is_nested = shape.patch_size, recomputes, is_nested
        width = shape.vision_hidden
        # Not in fp8, whose kernels take only some widths.
        exact = Kernels(linear=kernels.linear)
        self.patches = ColumnLinear(COLOURS * self.side**2, [width], _WHOLE, exact, bias=True)
        self.positions = PositionTable(shape.patches, width)
        self.blocks = nn.ModuleList(VisionBlock(shape, kernels) for _ in range(shape.vision_layers))
        sizes = (width, shape.hidden, shape.hidden)
        self.projector = GeluMlp(sizes, _WHOLE, kernels, (True, True))

    def forward(self, pictures: Tensor, dtype: torch.dtype) -> Tensor:
        """`pictures` are bytes: batch, height, width, colours."""
        grid = pictures.unflatten(2, (-1, self.side)).unflatten(1, (-1, self.side))
        # In a convolution's order: colour, then row, then column.
        patches = grid.permute(0, 1, 3, 5, 2, 4).flatten(3).flatten(1, 2)
        x = self.patches((patches.float() / 127.5 - 1).to(dtype))
        x = x + self.positions(torch.arange(x.shape[1], device=x.device))
        for block in self.blocks:
            x = recomputed(self.recomputes, block, x, nested=self.is_nested)
        return self.projector(x)
