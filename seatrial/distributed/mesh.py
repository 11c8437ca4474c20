"""The device mesh: pipeline × data × context × sequence × tensor. Tensor ranks are neighbours."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate

import numpy as np
import torch.distributed as dist
from numpy.typing import NDArray
from torch.distributed import ProcessGroup

from seatrial.core.shape import Shape
from seatrial.distributed.layout import Layout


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
    """The part of the model that a rank holds. By default, all of it."""

    layout: Layout = field(default_factory=Layout)
    layers: range | None = None
    stage: Axis = Axis()
    tensor: Axis = Axis()
    sequence: Axis = Axis()
    """All the ranks that share a sequence: context × Ulysses."""
    context: Axis = Axis()
    ulysses: Axis = Axis()
    expert: Axis = Axis()

    @property
    def is_first(self) -> bool:
        return self.stage.index == 0

    @property
    def is_last(self) -> bool:
        return self.stage.index == self.stage.size - 1

    @property
    def own_pieces(self) -> list[int]:
        """The places of this rank's among the equal pieces of a sequence."""
        places = self.layout.sequence_pieces
        return [places[n] for n in self.sequence.share(len(places))]

    def spans(self, length: int) -> list[range]:
        """This rank's tokens of a sequence."""
        each = length // len(self.layout.sequence_pieces)
        return [range(place * each, (place + 1) * each) for place in self.own_pieces]


@dataclass(frozen=True)
class Shard:
    """A tensor rank's slices of one dimension of a weight."""

    dim: int
    slices: tuple[range, ...]

    @classmethod
    def of(cls, dim: int, sections: Sequence[int], axis: Axis) -> "Shard":
        """Each section of a fused weight, such as Q, K and V, is shared out on its own."""
        starts = accumulate(sections, initial=0)
        shares = zip(starts, map(axis.share, sections), strict=False)
        slices = tuple(range(start + share.start, start + share.stop) for start, share in shares)
        return cls(dim, slices)

    @property
    def size(self) -> int:
        return sum(map(len, self.slices))


@dataclass(frozen=True)
class Mesh:
    split: Split
    batch: Axis
    """The ranks that take different sequences."""
    data: Axis
    """The ranks that hold the same dense weights: batch × sequence."""
    expert_data: Axis
    """The ranks that hold the same experts."""
    ends: Axis
    """The first and the last stage, which share a tied embedding."""

    def replicas_of(self, is_expert: bool) -> Axis:
        return self.expert_data if is_expert else self.data


def mesh_of(layout: Layout, shape: Shape, seq_len: int) -> Mesh:
    """This rank's process groups. Every rank must call it: making a group is a collective."""
    grid = _grid(layout)
    stage = _axis(grid, 0)
    split = Split(
        layout=layout,
        layers=layout.stages(shape, seq_len)[stage.index],
        stage=stage,
        expert=_axis(grid, 2),
        sequence=_axis(grid, 3, 4),
        context=_axis(grid, 3),
        ulysses=_axis(grid, 4),
        tensor=_axis(grid, 5),
    )
    ends = _axis(grid[sorted({0, layout.pp - 1})], 0)
    return Mesh(split, _axis(grid, 1, 2), _axis(grid, 1, 2, 3, 4), _axis(grid, 1, 3, 4), ends)


@cache
def replica_groups(layout: Layout) -> tuple[list[list[int]], list[list[int]]]:
    """The ranks that hold the same dense weights, and those that hold the same experts."""
    return _rows(_grid(layout), (1, 2, 3, 4)), _rows(_grid(layout), (1, 3, 4))


def _grid(layout: Layout) -> NDArray[np.int_]:
    sizes = (layout.pp, layout.dp // layout.ep, layout.ep, layout.cp, layout.sp, layout.tp)
    return np.arange(layout.ranks).reshape(sizes)


def _rows(grid: NDArray[np.int_], dims: tuple[int, ...]) -> list[list[int]]:
    moved = np.moveaxis(grid, dims, range(-len(dims), 0))
    return moved.reshape(-1, int(np.prod(moved.shape[-len(dims) :]))).tolist()


def _axis(grid: NDArray[np.int_], *dims: int) -> Axis:
    """The ranks that differ from this one only in those dimensions of the grid."""
    mine = Axis()
    for row in _rows(grid, dims):
        group = _group(tuple(row))
        if dist.get_rank() in row:
            mine = Axis(row.index(dist.get_rank()), len(row), group)
    return mine


@cache
def _group(ranks: tuple[int, ...]) -> dist.ProcessGroup:
    """A process group, cached between jobs, since each costs threads and sockets."""
    return dist.new_group(list(ranks))
