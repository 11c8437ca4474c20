"""The part of a model that one rank holds, and the ranks that hold the rest."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from seatrial.core.layout import Layout


@dataclass(frozen=True)
class Axis:
    """This rank's place in one dimension of a layout."""

    index: int = 0
    size: int = 1
    group: ProcessGroup | None = None

    def share(self, count: int) -> range:
        return range(count * self.index // self.size, count * (self.index + 1) // self.size)


@dataclass(frozen=True)
class Split:
    """By default, the whole model on one rank."""

    layout: Layout = field(default_factory=Layout)
    layers: range | None = None
    stage: Axis = Axis()
    tensor: Axis = Axis()
    sequence: Axis = Axis()
    expert: Axis = Axis()

    @property
    def is_first(self) -> bool:
        return self.stage.index == 0

    @property
    def is_last(self) -> bool:
        return self.stage.index == self.stage.size - 1


@dataclass(frozen=True)
class Shard:
    """A tensor rank's slices of one dimension of a weight."""

    dim: int
    whole: int
    slices: tuple[range, ...]

    @classmethod
    def of(cls, dim: int, sections: Sequence[int], axis: Axis) -> "Shard":
        """Each section of a fused weight, such as Q, K and V, is shared out on its own."""
        starts = accumulate(sections, initial=0)
        shares = zip(starts, map(axis.share, sections), strict=False)
        slices = tuple(range(start + share.start, start + share.stop) for start, share in shares)
        return cls(dim, sum(sections), slices)

    @property
    def size(self) -> int:
        return sum(map(len, self.slices))

    def whole_size(self, own: Sequence[int]) -> list[int]:
        return [self.whole if dim == self.dim else size for dim, size in enumerate(own)]

    def take(self, whole: Tensor) -> Tensor:
        return torch.cat([whole.narrow(self.dim, s.start, len(s)) for s in self.slices], self.dim)

    def spread(self, own: Tensor) -> Tensor:
        """The whole weight, with zeros for the other ranks' slices."""
        whole = own.new_zeros(self.whole_size(own.shape))
        pieces = own.split([len(s) for s in self.slices], self.dim)
        for place, piece in zip(self.slices, pieces, strict=True):
            whole.narrow(self.dim, place.start, len(place)).copy_(piece)
        return whole
