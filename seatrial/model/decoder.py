"""A pre-norm decoder with RoPE, grouped-query attention, SwiGLU and untied embeddings."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seatrial.core.shape import Shape
from seatrial.model.loss import projected_cross_entropy


class Attention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.qkv = nn.Linear(shape.hidden, shape.query_width + 2 * shape.kv_width, bias=False)
        self.out = nn.Linear(shape.query_width, shape.hidden, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        heads, kv_heads = self.shape.heads, self.shape.kv_heads
        qkv = self.qkv(x).unflatten(-1, (-1, self.shape.head_size))
        qk, v = qkv.split([heads + kv_heads, kv_heads], dim=2)
        q, k = _rotate(qk, cos, sin).split([heads, kv_heads], dim=2)
        mixed = F.scaled_dot_product_attention(
            q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=True, enable_gqa=True
        )
        return self.out(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate_up = nn.Linear(shape.hidden, 2 * shape.ffn, bias=False)
        self.down = nn.Linear(shape.ffn, shape.hidden, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(x).chunk(2, dim=-1)
        return self.down(F.silu(gate) * up)


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(shape.hidden, shape.norm_eps)
        self.attention = Attention(shape)
        self.ffn_norm = nn.RMSNorm(shape.hidden, shape.norm_eps)
        self.ffn = FeedForward(shape)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x), cos, sin)
        return x + self.ffn(self.ffn_norm(x))


class Head(nn.Module):
    """The loss is computed inside `forward`, because ZeRO-3 gathers the weight only there."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape.vocab, shape.hidden))

    def forward(self, x: Tensor, targets: Tensor | None = None) -> Tensor:
        if targets is None:
            return F.linear(x, self.weight)
        return projected_cross_entropy(x.flatten(0, 1), self.weight, targets.flatten())


class Decoder(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.embed = nn.Embedding(shape.vocab, shape.hidden)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = nn.RMSNorm(shape.hidden, shape.norm_eps)
        self.head = Head(shape)

    def forward(self, tokens: Tensor, targets: Tensor | None = None) -> Tensor:
        """The mean loss on `targets`, or without them, the logits."""
        return self.head(self.features(tokens), targets)

    def features(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens)
        cos, sin = _rotation(self.shape, tokens.shape[1], x)
        for block in self.blocks:
            x = block(x, cos, sin)
        return self.norm(x)


def _rotation(shape: Shape, length: int, like: Tensor) -> tuple[Tensor, Tensor]:
    # Not a buffer: DeepSpeed would cast it to half precision, which blurs late positions.
    exponents = torch.arange(0, shape.head_size, 2, device=like.device).float() / shape.head_size
    positions = torch.arange(length, device=like.device).float()
    angles = torch.outer(positions, 1.0 / shape.rope_base**exponents)[:, None]
    return angles.cos().to(like.dtype), angles.sin().to(like.dtype)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
