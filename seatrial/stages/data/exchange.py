"""The files through which tasks exchange keys: an external sort, a merge, and look-ups by id.

Each works in bounded memory, and opens a file once however often it returns to it.
"""

import os
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

Pairs = NDArray[np.uint64]
"""A row is a key and its value."""

PAIRS_IN_MEMORY = 2**18
EVERY_KEY = range(2**64)
_PAIR_BYTES = 16
_LEAST_PAIRS_A_READ = 2**10
_NO_PAIRS = np.empty((0, 2), "<u8")


def pairs_of(keys: ArrayLike, values: ArrayLike) -> Pairs:
    return np.column_stack([np.asarray(one, "<u8") for one in (keys, values)])


def blocks_of(path: Path, dtype: DTypeLike, rows: int) -> Iterator[np.ndarray]:
    with path.open("rb") as file:
        while content := file.read(rows * np.dtype(dtype).itemsize):
            yield np.frombuffer(content, dtype)


def write_sorted(path: Path, blocks: Iterable[Pairs]) -> None:
    """By key. Equal keys keep their order."""
    spill, ends = path.with_suffix(".runs"), [0]
    with spill.open("w+b") as runs:
        for run in _runs(blocks):
            ends.append(ends[-1] + len(run))
            runs.write(run.tobytes())
        runs.flush()
        if len(ends) > 2:
            with path.open("wb") as file:
                for block in _merged([_Cursor(runs.fileno(), *run) for run in pairwise(ends)]):
                    file.write(block.tobytes())
    if len(ends) > 2:
        spill.unlink()
    else:
        spill.rename(path)


def _runs(blocks: Iterable[Pairs]) -> Iterator[Pairs]:
    waiting, count = [], 0
    for block in blocks:
        waiting.append(block)
        if (count := count + len(block)) >= PAIRS_IN_MEMORY:
            yield _sorted(waiting)
            waiting, count = [], 0
    if count:
        yield _sorted(waiting)


def _sorted(blocks: Sequence[Pairs]) -> Pairs:
    whole = np.concatenate(blocks)
    return whole.take(np.argsort(whole[:, 0], kind="stable"), axis=0)


def read_sorted(paths: Iterable[Path], bounds: range = EVERY_KEY) -> Iterator[Pairs]:
    """The pairs within bounds, by key and then by file. A key's pairs are all in one block."""
    with ExitStack() as stack:
        cursors = []
        for path in paths:
            file = stack.enter_context(path.open("rb", buffering=0)).fileno()
            places, key = range(os.fstat(file).st_size // _PAIR_BYTES), partial(_key_at, file)
            ends = (bisect_left(places, end, key=key) for end in (bounds.start, bounds.stop))
            cursors.append(_Cursor(file, *ends))
        yield from _merged(cursors)


def _key_at(file: int, place: int) -> int:
    return int.from_bytes(os.pread(file, 8, place * _PAIR_BYTES), "little")


class _Cursor:
    def __init__(self, file: int, start: int, stop: int) -> None:
        self._file, self._next, self._stop = file, start, stop
        self.held = _NO_PAIRS

    @property
    def has_more(self) -> bool:
        return self._next < self._stop

    def fill(self, size: int) -> None:
        """To that many pairs, or with more while they all have one key."""
        while self.has_more and (len(self.held) < size or self.held[0, 0] == self.held[-1, 0]):
            count = size - len(self.held) if len(self.held) < size else len(self.held)
            count = min(count, self._stop - self._next)
            content = os.pread(self._file, count * _PAIR_BYTES, self._next * _PAIR_BYTES)
            self.held = np.r_[self.held, np.frombuffer(content, "<u8").reshape(count, 2)]
            self._next += count

    def take(self, below: np.uint64 | None) -> Pairs:
        count = len(self.held) if below is None else self.held[:, 0].searchsorted(below)
        taken, self.held = self.held[:count], self.held[count:]
        return taken


def _merged(cursors: list[_Cursor]) -> Iterator[Pairs]:
    size = max(_LEAST_PAIRS_A_READ, PAIRS_IN_MEMORY // max(1, len(cursors)))
    while cursors := [one for one in cursors if one.has_more or len(one.held)]:
        for cursor in cursors:
            cursor.fill(size)
        # No key below this one is still on the disk.
        below = min((one.held[-1, 0] for one in cursors if one.has_more), default=None)
        yield _sorted([cursor.take(below) for cursor in cursors])


@dataclass(frozen=True)
class Group:
    """Neighbouring shards whose keys one task sorts together."""

    number: int
    shards: range
    starts: tuple[int, ...]
    """The id of each shard's first document, and the id after the last. Ids count the corpus's."""

    @property
    def ids(self) -> range:
        return range(self.starts[0], self.starts[-1])

    def __iter__(self) -> Iterator[tuple[int, range]]:
        """Each shard, with its documents' ids."""
        return zip(self.shards, (range(*ends) for ends in pairwise(self.starts)), strict=True)


class GroupFiles:
    """The files of one name that the groups wrote, each with a record for each of its ids."""

    def __init__(self, paths: Sequence[Path], firsts: Sequence[int]) -> None:
        self._paths, self._firsts = paths, np.array(firsts, np.uint64)
        self._files: dict[int, int] = {}

    def close(self) -> None:
        while self._files:
            os.close(self._files.popitem()[1])

    def groups_of(self, ids: NDArray[np.uint64]) -> np.ndarray:
        return self._firsts.searchsorted(ids, side="right") - 1

    def records(self, ids: NDArray[np.uint64], dtype: DTypeLike) -> np.ndarray:
        groups, size = self.groups_of(ids), np.dtype(dtype).itemsize
        starts = (ids - self._firsts[groups]) * np.uint64(size)
        found = self.read(groups.tolist(), starts.tolist(), [size] * len(ids))
        return np.frombuffer(b"".join(found), dtype)

    def read(self, groups: list[int], starts: list[int], sizes: list[int]) -> Iterator[bytes]:
        for group in {*groups} - self._files.keys():
            self._files[group] = os.open(self._paths[group], os.O_RDONLY)
        return map(os.pread, map(self._files.__getitem__, groups), sizes, starts)
