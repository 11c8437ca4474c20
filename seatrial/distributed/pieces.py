"""Rectangles of named tensors, and passing them from the ranks that have them to those in need.

Initial weights, checkpoints and exports all go this way, so that no rank holds more than its share
and one tensor. A vector is one column.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from seatrial.distributed.rank import Rank

_Value = TypeVar("_Value")


class Piece(NamedTuple):
    name: str
    rows: range
    columns: range

    @classmethod
    def whole(cls, name: str, size: Sequence[int]) -> "Piece":
        return cls(name, range(size[0]), range(int(np.prod(size[1:]))))

    @property
    def size(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)

    def within(self, outer: "Piece") -> tuple[slice, slice]:
        """Where it lies in the tensor of a piece that holds it."""
        top, left = self.rows.start - outer.rows.start, self.columns.start - outer.columns.start
        return slice(top, top + len(self.rows)), slice(left, left + len(self.columns))

    def cut(self, start: int, stop: int) -> Iterator["Piece"]:
        """Its elements from `start` to `stop`: a row's end, whole rows, and a row's beginning."""
        width = len(self.columns)
        while start < stop:
            row, column = divmod(start, width)
            rows = 0 if column else (stop - start) // width
            taken = rows * width or min(width - column, stop - start)
            columns = self.columns if rows else self.columns[column : column + taken]
            yield Piece(self.name, self.rows[row : row + (rows or 1)], columns)
            start += taken


Reader = Callable[[Piece, Piece], Tensor]
"""Gets one of a rank's own pieces and a part of it, and gives that part in fp32 on the host."""


class Incomplete(Exception):
    """No rank has some part of the tensor that it names."""


@cache
def host_group(_purpose: str) -> dist.ProcessGroup:
    """A gloo group apart from training's. Each thread needs its own, made in the same order."""
    return dist.new_group(backend="gloo")


def everyones(mine: _Value, rank: Rank, purpose: str = "main") -> list[_Value]:
    """All-gather, on the hosts."""
    answers = [mine] * rank.world
    if rank.world > 1:
        dist.all_gather_object(answers, mine, group=host_group(purpose))
    return answers


def exchange(
    rank: Rank,
    held: Sequence[Piece],
    read: Reader,
    wanted: Sequence[Piece],
    turns: Mapping[str, int],
) -> Iterator[tuple[Piece, Tensor]]:
    """Gives each wanted piece. Held ones must not overlap, and every rank must exhaust it.

    All ranks give the same `turns`, by name. Only one turn's tensors are in memory at a time.
    """
    numbers = {name: number for number, name in enumerate(turns)}
    tables = everyones((_table(held, numbers, rank), _table(wanted, numbers, rank)), rank)
    all_held, all_wanted = (_Directory([pair[side] for pair in tables]) for side in (0, 1))
    del tables
    by_turn: dict[int, tuple[list[Piece], list[Piece]]] = defaultdict(lambda: ([], []))
    for side, pieces in enumerate((held, wanted)):
        for piece in pieces:
            by_turn[turns[piece.name]][side].append(piece)
    sources = {piece: all_held.meeting(piece, numbers[piece.name]) for piece in wanted}
    lacking = [one.name for one in wanted if _area(p for _, p in sources[one]) != _area([one])]
    if names := [name for some in everyones(lacking[:1], rank) for name in some]:
        raise Incomplete(names[0])
    for _, (own, needed) in sorted(by_turn.items()):
        asked = [
            (peer, part, one)
            for one in own
            for peer, part in all_wanted.meeting(one, numbers[one.name])
        ]
        coming = [(peer, part, one) for one in needed for peer, part in sources[one]]
        yield from _one_turn(rank, read, asked, coming, numbers)
        rank.heartbeat.progress()


_Transfer = tuple[int, Piece, Piece]
"""The other rank, what passes, and this rank's piece that it is a part of."""


def _one_turn(
    rank: Rank,
    read: Reader,
    asked: list[_Transfer],
    coming: list[_Transfer],
    numbers: Mapping[str, int],
) -> Iterator[tuple[Piece, Tensor]]:
    def order(transfer: _Transfer) -> tuple[int, int, int]:
        """Both ends must post their messages in one order."""
        part = transfer[1]
        return numbers[part.name], part.rows.start, part.columns.start

    filled = {whole: torch.empty(whole.size) for whole in dict.fromkeys(one[2] for one in coming)}
    works, apart, taken = [], [], dict[Piece, Tensor]()
    for peer, part, whole in sorted(coming, key=order):
        if peer != rank.index:
            if not (target := filled[whole][part.within(whole)]).is_contiguous():
                apart.append((target, target := torch.empty(part.size)))
            works.append(dist.irecv(target, peer, host_group("main")))
    homes = {part: whole for peer, part, whole in coming if peer == rank.index}
    for peer, part, own in sorted(asked, key=order):
        if peer == rank.index:
            filled[homes[part]][part.within(homes[part])] = read(own, part)
            continue
        if part not in taken:  # replicas ask for the same
            taken[part] = read(own, part).contiguous()
        works.append(dist.isend(taken[part], peer, host_group("main")))
    while works:
        works.pop().wait()  # type: ignore[union-attr]
    taken.clear()
    while apart:
        Tensor.copy_(*apart.pop())
    for whole in [*filled]:
        yield whole, filled.pop(whole)


def _area(pieces: Iterable[Piece]) -> int:
    return sum(len(one.rows) * len(one.columns) for one in pieces)


def _table(pieces: Sequence[Piece], numbers: Mapping[str, int], rank: Rank) -> NDArray[np.int32]:
    rows = [
        (numbers[name], rank.index, rows.start, rows.stop, columns.start, columns.stop)
        for name, rows, columns in pieces
    ]
    return np.array(rows, np.int32).reshape(-1, 6)


class _Directory:
    """Every rank's pieces, as numbers: under ZeRO-3 a thousand ranks have a million."""

    def __init__(self, tables: Sequence[NDArray[np.int32]]) -> None:
        table = np.concatenate(tables)
        self._table = table[np.argsort(table[:, 0], kind="stable")]
        self._names = np.ascontiguousarray(self._table[:, 0])

    def meeting(self, piece: Piece, number: int) -> list[tuple[int, Piece]]:
        """The ranks whose pieces overlap this one, each with the overlap."""
        first, last = np.searchsorted(self._names, np.array([number, number + 1], np.int32))
        table, (name, rows, columns) = self._table[first:last], piece
        starts = np.maximum(table[:, [2, 4]], [rows.start, columns.start])
        stops = np.minimum(table[:, [3, 5]], [rows.stop, columns.stop])
        found = np.c_[table[:, 1], starts, stops][(starts < stops).all(1)].tolist()
        return [
            (peer, Piece(name, range(top, bottom), range(left, right)))
            for peer, top, left, bottom, right in found
        ]
