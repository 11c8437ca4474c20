"""Arranges the ranks as pipeline × data × sequence × tensor, with tensor ranks side by side."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch.distributed as dist
from numpy.typing import NDArray

from seatrial.core.jobs import TrainJob
from seatrial.core.layout import Layout
from seatrial.model.decoder import Held
from seatrial.model.split import Axis, Split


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

    def replicas_of(self, held: Held) -> Axis:
        return self.expert_data if held.is_expert else self.data


def mesh_of(job: TrainJob) -> Mesh:
    """Every rank must call it: making a group is a collective."""
    layout, grid = job.layout, _grid(job.layout)
    stage = _axis(grid, 0)
    split = Split(
        layout=layout,
        layers=layout.stages(job.shape, job.seq_len)[stage.index],
        stage=stage,
        expert=_axis(grid, 2),
        sequence=_axis(grid, 3),
        tensor=_axis(grid, 4),
    )
    ends = _axis(grid[sorted({0, layout.pp - 1})], 0)
    return Mesh(split, _axis(grid, 1, 2), _axis(grid, 1, 2, 3), _axis(grid, 1, 3), ends)


@cache
def replica_groups(layout: Layout) -> tuple[list[list[int]], list[list[int]]]:
    """The ranks that hold the same dense weights, and those that hold the same experts."""
    return _rows(_grid(layout), (1, 2, 3)), _rows(_grid(layout), (1, 3))


def _grid(layout: Layout) -> NDArray[np.int_]:
    sizes = (layout.pp, layout.dp // layout.ep, layout.ep, layout.sp, layout.tp)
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
    """Kept between a worker's jobs, since each group costs threads and sockets."""
    return dist.new_group(list(ranks))
