"""A pre-norm decoder, or the part of one that a rank holds."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from seatrial.backends.kernels.plain import Kernels
from seatrial.core.shape import Shape
from seatrial.distributed.collectives import tensor_parallel
from seatrial.distributed.mesh import Split
from seatrial.model.attending import Documents, Positions, Visibility
from seatrial.model.attention import QueryAttention, attention_for
from seatrial.model.config import NoiseSpec
from seatrial.model.experts import Experts, RoutingRecord
from seatrial.model.layers import (
    Embedding,
    GeluMlp,
    Head,
    PositionTable,
    ScoreHead,
    SwiGlu,
    norm_for,
    recomputed,
)
from seatrial.model.vision import Vision

Targets = Tensor | Callable[[Tensor, nn.Module], Tensor]
"""The next tokens, or what makes another loss of the features and the head."""


class Illustrated(NamedTuple):
    """Sequences that each begin with a picture."""

    pictures: Tensor
    tokens: Tensor


class Block(nn.Module):
    def __init__(
        self, shape: Shape, split: Split, layer: int, routing: RoutingRecord, kernels: Kernels
    ) -> None:
        super().__init__()
        self.tensor, self.parts = split.tensor, 2 if split.layout.tp_overlap else 1
        self.recompute = split.layout.recompute_of(layer)
        kind = attention_for(shape, layer)
        # PanGu-α has its final norm below the query layer, and none above.
        self.entry_norm = norm_for(shape, kernels) if kind is QueryAttention else nn.Identity()
        self.attention_norm = norm_for(shape, kernels)
        self.attention = kind(shape, split, layer, kernels)
        self.ffn_norm = norm_for(shape, kernels)
        sizes = (shape.hidden, shape.dense_width, shape.hidden)
        dense = (sizes, split.tensor, kernels, (shape.has_bias("up"), shape.has_bias("down")))
        self.ffn: nn.Module
        if shape.has_experts(layer):
            self.ffn = Experts(shape, split, layer, routing, kernels)
        elif not shape.is_gated:
            self.ffn = GeluMlp(*dense)
        else:
            self.ffn = SwiGlu(*dense, self.recompute == "selective")

    def forward(self, x: Tensor, positions: Positions) -> Tensor:
        x = self.entry_norm(x)
        attend: Callable[[Tensor], Tensor] = partial(self.attention, positions=positions)
        if positions.documents and self.parts > 1 < self.tensor.size:
            each = positions.by_part(self.parts)
            attend = lambda part: self.attention(part, next(each))  # noqa: E731
        x = x + tensor_parallel(attend, self.attention_norm(x), self.tensor, self.parts)
        return x + tensor_parallel(self.ffn, self.ffn_norm(x), self.tensor, self.parts)


class Decoder(nn.Module):
    def __init__(
        self, shape: Shape, split: Split | None = None, kernels: Kernels | None = None
    ) -> None:
        super().__init__()
        self.shape, self.split = shape, split or Split()
        self.kernels = kernels = kernels or Kernels()
        self.routing = RoutingRecord()
        self.noise = NoiseSpec()
        """It is set for a training step alone."""
        self.documents: deque[Documents] = deque()
        """Those of the passes to come, if they are masked. A pipeline hands on only tensors."""
        split = self.split
        # Else recomputing would make ZeRO-3 free a weight whose backward pass had already begun.
        self._is_nested = split.layout.zero == 3
        if shape.patches:
            self.vision = Vision(shape, kernels, split.layout.recompute == "full", self._is_nested)
        if split.is_first:
            self.embed = Embedding(shape, split.tensor, kernels)
            is_learned = shape.is_pangu
            self.positions = PositionTable(shape.positions, shape.hidden) if is_learned else None
        layers = range(shape.layers) if split.layers is None else split.layers
        self.blocks = nn.ModuleDict(
            {str(n): Block(shape, split, n, self.routing, kernels) for n in layers}
        )
        if split.is_last:
            self.norm = nn.Identity() if shape.is_pangu else norm_for(shape, kernels)
            self.head = ScoreHead(shape) if shape.is_scorer else Head(shape, split.tensor, kernels)
            if shape.is_tied and split.is_first:
                self.head.weight = self.embed.weight

    def forward(
        self,
        given: Tensor | Illustrated,
        targets: Targets | None = None,
        visibility: Visibility | None = None,
    ) -> Tensor:
        """From tokens, or the stage before's output, to what the head reads or to its loss."""
        if isinstance(given, Illustrated):
            words = self.embed(given.tokens)
            x = torch.cat([self.vision(given.pictures, words.dtype), words], dim=1)
        else:
            x = self.embed(given) if self.split.is_first else given
        x = _noised(x, self.noise.embeddings * self.split.is_first)
        documents = self.documents.popleft() if self.documents else None
        positions = Positions.of(x, self.shape, self.split, visibility, documents)
        if self.split.is_first and self.positions is not None:
            x = x + self.positions(positions.index)
        for block in self.blocks.values():
            x = recomputed(block.recompute == "full", block, x, positions, nested=self._is_nested)
            x = _noised(x, self.noise.hidden)
        if not self.split.is_last:
            return x
        if callable(targets):
            return targets(self.norm(x), self.head)
        return self.norm(x) if targets is None else self.head(self.norm(x), targets)

    def logits(self, tokens: Tensor | Illustrated) -> Tensor:
        """For a whole model."""
        return self.head(self(tokens))


def _noised(x: Tensor, strength: float) -> Tensor:
    if not strength:
        return x
    size = x.detach().float().square().mean(-1, keepdim=True).sqrt()
    return x + torch.randn_like(x) * (strength * size).to(x.dtype)
