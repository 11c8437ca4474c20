"""The tasks that find duplicates and repeated paragraphs across shards.

A document goes if any earlier one is its duplicate, so no task needs the whole graph.

S shards form √S groups, and the keys √S partitions. A group's task sorts its shards' keys, a
partition's task reads its range of every group, and the groups gather what was found. So the
files opened for each shard do not grow with the corpus.
"""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from seatrial.stages.data.exchange import (
    Group,
    GroupFiles,
    Pairs,
    blocks_of,
    pairs_of,
    read_sorted,
    write_sorted,
)
from seatrial.stages.data.parts import Work
from seatrial.stages.data.signatures import (
    ALONE,
    KIN,
    SIGNATURES,
    Hashes,
    keys_of,
    kinds_of,
)
from seatrial.stages.data.spec import DataSpec

# A document's relation is its kind times `KIND`, plus the other's id. The lowest one counts.
KIND = 2**60
# Pages of one template share some bands, and comparing them all would take quadratic time.
_NEIGHBOURS = 8
_ROWS_AT_ONCE = 2**12
_PAIR = np.dtype(("<u8", 2))


def groups_of(documents: Sequence[int]) -> list[Group]:
    """From the number of documents that each shard has."""
    starts, count = [0, *accumulate(documents)], math.ceil(math.sqrt(len(documents)))
    edges = pairwise(len(documents) * n // count for n in range(count + 1))
    return [Group(n, range(a, b), tuple(starts[a : b + 1])) for n, (a, b) in enumerate(edges)]


def partitions_for(groups: Sequence[Group]) -> list[range]:
    """Equal ranges of the hash space."""
    return [
        range(*ends) for ends in pairwise(2**64 * n // len(groups) for n in range(len(groups) + 1))
    ]


def index_group(work: Work, spec: DataSpec, group: Group, out: Path) -> None:
    """Joins its shards' signatures and sources, and sorts their LSH keys."""
    folders = [work.folder("screened", shard) for shard in group.shards]

    def keyed() -> Iterator[Pairs]:
        first = group.ids.start
        with (out / "signatures.bin").open("wb") as joined:
            for folder in folders:
                for marks in blocks_of(folder / "signatures.bin", SIGNATURES, _ROWS_AT_ONCE):
                    joined.write(marks.tobytes())
                    keys = keys_of(marks, spec.near_duplicate or 1.0)
                    ids = np.arange(first, first := first + len(marks))
                    yield pairs_of(keys.ravel(), ids.repeat(keys.shape[1]))

    write_sorted(out / "keys.bin", keyed())
    with (out / "sources.bin").open("wb") as joined, (out / "places.bin").open("wb") as places:
        start = 0
        for folder in folders:
            for block in blocks_of(folder / "sources.bin", np.uint8, 2**20):
                edges = np.r_[start, np.flatnonzero(block == 0) + joined.tell() + 1]
                places.write(pairs_of(edges[:-1], np.diff(edges) - 1).tobytes())
                joined.write(block.tobytes())
                start = edges[-1]


def compare_partition(
    work: Work, spec: DataSpec, firsts: Sequence[int], bounds: range, out: Path
) -> None:
    """Compares documents that share an LSH key: each with its bucket's first and latest few.

    What one bucket finds never bears on another, so the partitions' bounds change nothing.
    """

    def relations(table: GroupFiles) -> Iterator[Pairs]:
        for block in read_sorted(_of_groups(work, "indexed", "keys.bin", firsts), bounds):
            first = _bucket_starts(block[:, 0])
            later = np.flatnonzero(first < np.arange(len(block)))
            for start in range(0, len(later), _ROWS_AT_ONCE):
                some = later[start : start + _ROWS_AT_ONCE]
                yield _compare(table, spec, block[:, 1], some, first[some])

    with closing(_table(work, "signatures.bin", firsts)) as table:
        write_sorted(out / "relations.bin", relations(table))


def _compare(
    table: GroupFiles, spec: DataSpec, ids: Hashes, later: np.ndarray, first: np.ndarray
) -> Pairs:
    """`later` are places among the ids, and `first` those where their buckets start."""
    steps = np.minimum(np.arange(_NEIGHBOURS)[:, None], later - first - 1)
    known = np.unique(ids[np.unique(np.r_[later[None], first + steps, later - 1 - steps])])
    marks = table.records(known, SIGNATURES)
    relations = np.full(len(known), ALONE * KIND, np.uint64)
    for step in range(_NEIGHBOURS):
        own, is_open = known.searchsorted(ids[later]), later - first > 2 * (step + 1)
        for places in (first + step, later - 1 - step):
            other = known.searchsorted(ids[places])
            kinds = kinds_of(marks.take(own), marks.take(other), spec.near_duplicate)
            is_open &= kinds >= KIN
            kinds = kinds if spec.deduplicate else np.maximum(kinds, np.uint64(KIN))
            np.minimum.at(relations, own, kinds * np.uint64(KIND) + known[other])
            # A duplicate is dropped, so the earlier one may still be held out.
            np.minimum.at(relations, other[kinds == KIN], np.uint64(KIN * KIND))
        if not len(later := later[is_open]):
            break
        first = first[is_open]
    is_related = relations < ALONE * KIND
    return pairs_of(known[is_related], relations[is_related])


def relate_group(work: Work, firsts: Sequence[int], group: Group, out: Path) -> None:
    """Tells each shard its documents' closest relations, and sorts the kept ones' paragraphs."""
    offset = np.uint64(group.ids.start)
    relations = np.full(len(group.ids), ALONE * KIND, np.uint64)
    for block in read_sorted(_of_groups(work, "compared", "relations.bin", firsts), group.ids):
        np.minimum.at(relations, (block[:, 0] - offset).astype(np.intp), block[:, 1])
    kinds, others = np.divmod(relations, np.uint64(KIND))
    with (
        closing(_table(work, "places.bin", firsts)) as places,
        closing(_table(work, "sources.bin", firsts)) as sources,
    ):
        for shard, ids in group:
            own = slice(ids.start - group.ids.start, ids.stop - group.ids.start)
            originals = others[own][kinds[own] < KIN]
            starts, sizes = places.records(originals, _PAIR).T.tolist()
            names = sources.read(sources.groups_of(originals).tolist(), starts, sizes)
            found = [kinds[own].tolist(), [name.decode() for name in names]]
            (out / f"{shard}.json").write_text(json.dumps(found), "utf-8")

    def paragraphs() -> Iterator[Pairs]:
        """Duplicates do not count, and a paragraph never stays only in one that is dropped."""
        for shard, ids in group:
            for block in blocks_of(work.folder("screened", shard) / "paragraphs.bin", _PAIR, 2**16):
                holders = block[:, 1] + np.uint64(ids.start)
                yield pairs_of(block[:, 0], holders)[kinds[holders - offset] >= KIN]

    write_sorted(out / "paragraphs.bin", paragraphs())


def relations_of(work: Work, group: int, shard: int) -> tuple[list[int], list[str]]:
    """The kind of each document's closest relation, and the source that each duplicate copies."""
    kinds, names = json.loads((work.folder("related", group) / f"{shard}.json").read_bytes())
    return kinds, names


def count_partition(
    work: Work, least_documents: int, firsts: Sequence[int], bounds: range, out: Path
) -> None:
    def repeats() -> Iterator[Pairs]:
        for block in read_sorted(_of_groups(work, "related", "paragraphs.bin", firsts), bounds):
            first = _bucket_starts(block[:, 0])
            goes = (np.bincount(first)[first] >= least_documents) & (first < np.arange(len(block)))
            yield block[goes, ::-1]

    write_sorted(out / "repeats.bin", repeats())


def gather_repeats(work: Work, firsts: Sequence[int], group: Group, out: Path) -> None:
    repeats = read_sorted(_of_groups(work, "counted", "repeats.bin", firsts), group.ids)
    write_sorted(out / "repeats.bin", repeats)


def repeats_of(work: Work, group: int, ids: range) -> dict[int, set[int]]:
    """By a shard's row, the keys of the paragraphs that it loses."""
    repeats: dict[int, set[int]] = {}
    for block in read_sorted([work.folder("gathered", group) / "repeats.bin"], ids):
        for holder, key in block.tolist():
            repeats.setdefault(holder - ids.start, set()).add(key)
    return repeats


def _bucket_starts(keys: Hashes) -> np.ndarray:
    """For each of the sorted keys, the place of the first that is equal to it."""
    is_first = np.r_[True, keys[1:] != keys[:-1]][: len(keys)]
    return np.maximum.accumulate(np.arange(len(keys)) * is_first)


def _of_groups(work: Work, phase: str, name: str, firsts: Sequence[int]) -> list[Path]:
    """There are as many partitions as groups."""
    return [work.folder(phase, number) / name for number in range(len(firsts))]


def _table(work: Work, name: str, firsts: Sequence[int]) -> GroupFiles:
    return GroupFiles(_of_groups(work, "indexed", name, firsts), firsts)
