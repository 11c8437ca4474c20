"""Which keys each query sees: across sequence ranks, within documents and windows, in exams."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from seatrial.backends.kernels.plain import Kernels
from seatrial.core.shape import Shape
from seatrial.distributed.collectives import regrouped, shared_with_all
from seatrial.distributed.layout import zigzag
from seatrial.distributed.mesh import Split
from seatrial.model.rope import rotations

Keys = list[tuple[Tensor, Tensor]]
"""Each layer's keys and values: batch, heads, tokens, head size."""
Documents = Sequence[Sequence[int]]
"""For each sequence of a micro-batch, where its documents start. The first starts at 0."""


@dataclass
class Visibility:
    index: Tensor
    """Each token's place in its own text."""
    mask: Tensor | None
    """Which of the past's and the row's tokens each sees. None: those before it."""
    past: Keys
    present: Keys = field(default_factory=list)
    """The past with the row's added, filled in as the layers run."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        if self.past:
            old_k, old_v = self.past[len(self.present)]
            k, v = torch.cat([old_k, k], dim=2), torch.cat([old_v, v], dim=2)
        self.present.append((k, v))
        mask = self.mask
        if window and window < k.shape[2]:
            mask = self.index[:, None] >= self.index if mask is None else mask
            # A token sees its own text alone, so counting what it sees gives those tokens' places.
            mask = mask & (self.index[:, None] + 1 - mask.cumsum(1) < window)
        mixed = F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, enable_gqa=True
        )
        return mixed.transpose(1, 2)


@dataclass(frozen=True)
class Positions:
    """Where this rank's tokens stand in their sequences, and RoPE's rotation for each."""

    index: Tensor
    cos: Tensor
    sin: Tensor
    visibility: Visibility | None = None
    documents: Documents | None = None

    @classmethod
    def of(
        cls,
        x: Tensor,
        shape: Shape,
        split: Split,
        visibility: Visibility | None,
        documents: Documents | None,
    ) -> "Positions":
        spans = split.spans(x.shape[1] * split.sequence.size)
        own = torch.cat([torch.arange(one.start, one.stop, device=x.device) for one in spans])
        index = visibility.index if visibility else own
        return cls(index, *rotations(index, shape, x.dtype), visibility, documents)

    def by_part(self, parts: int) -> Iterator["Positions"]:
        """For the parts of the micro-batch, as `chunk` makes them."""
        rows = self.documents or ()
        each = math.ceil(len(rows) / parts)
        return (replace(self, documents=rows[at : at + each]) for at in range(0, len(rows), each))


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Positions,
    window: int | None,
    split: Split,
    kernels: Kernels,
) -> Tensor:
    """All are batch, tokens, heads, head size.

    Under Ulysses, the ranks trade their tokens of every head for every token of some heads.
    """
    if positions.visibility:
        return positions.visibility.attend(q, k, v, window)
    ulysses = split.ulysses
    copies = ulysses.size // math.gcd(ulysses.size, k.shape[2])
    if copies > 1:
        k, v = k.repeat_interleave(copies, dim=2), v.repeat_interleave(copies, dim=2)
    q, k, v = [regrouped(x, ulysses, split=2, join=1) for x in (q, k, v)]
    if split.context.size > 1:
        mixed = _across_ranks(q, k, v, positions.documents, window, split, kernels)
    elif positions.documents or (window and window < q.shape[1]):
        mixed = _masked(q, k, v, [range(q.shape[1])], positions.documents, window, kernels)
    else:
        mixed = kernels.attention(q, k, v)
    return regrouped(mixed, ulysses, split=1, join=2)


def _across_ranks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    documents: Documents | None,
    window: int | None,
    split: Split,
    kernels: Kernels,
) -> Tensor:
    """Context parallelism as in Llama 3: a rank keeps its queries, and gathers all the keys."""
    context, size = split.context, q.shape[1] // 2
    places = [place for rank in range(context.size) for place in zigzag(rank, context.size)]
    by_rank = shared_with_all(torch.cat([k, v], dim=2), context).unbind()
    chunks = dict(zip(places, (half for one in by_rank for half in one.chunk(2, 1)), strict=True))
    k, v = torch.cat([chunks[place] for place in sorted(chunks)], dim=1).chunk(2, dim=2)
    spans = [range(n * size, (n + 1) * size) for n in zigzag(context.index, context.size)]
    return _masked(q, k, v, spans, documents, window, kernels)


def _masked(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spans: Sequence[range],
    documents: Documents | None,
    window: int | None,
    kernels: Kernels,
) -> Tensor:
    """The queries are those of `spans`. Each document is a call, so nothing masked is computed."""
    rows = len(q) // len(documents) if documents else len(q)
    mixed = []
    for starts, *row in zip(documents or [[0]], *(x.split(rows) for x in (q, k, v)), strict=True):
        parts = []
        for span, queries in zip(spans, row[0].chunk(len(spans), 1), strict=True):
            later = bisect_right(starts, span.start)
            first = max(starts[later - 1], span.start - window + 1 if window else 0)
            ends = [*starts[later : bisect_left(starts, span.stop)], span.stop]
            asked = queries.split(_lengths(span.start, ends), 1)
            seen = (x[:, first : span.stop].split(_lengths(first, ends), 1) for x in row[1:])
            for own, keys, values in zip(asked, *seen, strict=True):
                parts.append(kernels.masked_attention(own, keys, values, window))
        mixed.append(torch.cat(parts, dim=1))
    return torch.cat(mixed)


def _lengths(start: int, ends: Sequence[int]) -> list[int]:
    return [stop - begin for begin, stop in pairwise([start, *ends])]
