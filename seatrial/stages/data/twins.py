"""Finds each document's earlier twin: the same text, or nearly the same.

A document goes if any earlier one is its twin, so no task needs the whole graph.
"""

from pathlib import Path

import numpy as np

from seatrial.stages.data.exchange import (
    group_starts,
    range_of_shard,
    read_range,
    rows_by_shard,
    write_sorted,
)
from seatrial.stages.data.minhash import MARKS, PERMUTATIONS, Marks
from seatrial.stages.data.shingles import Hashes
from seatrial.stages.data.spec import DataSpec
from seatrial.stages.data.work import Work

# A document's relation is its kind times `KIND`, plus the other's id. The lowest one counts.
EXACT, NEAR, KIN, ALONE = range(4)
KIND = 2**60
KIN_SIMILARITY = 0.6
"""Documents this alike are kept, but are the last to be held out for validation."""
# Pages of one template share some bands, and comparing them all would take quadratic time.
_NEIGHBOURS = 8
_PAIRS_AT_ONCE = 2**14


def compare_partition(work: Work, spec: DataSpec, bounds: range, out: Path) -> None:
    """Those that share a key are compared with the first few that have it, and the latest few.

    What one bucket finds never bears on another, so the partitions' bounds change nothing.
    """
    keys, ids = read_range(work.files("screened", "keys.npy"), bounds)
    first = group_starts(keys)
    later = np.flatnonzero(first < np.arange(len(keys)))
    known = np.unique(ids[np.r_[later, first[later]]])
    marks, at = _marks_of(work, known), known.searchsorted(ids)
    relations = np.full(len(known), ALONE * KIND, np.uint64)
    for step in range(_NEIGHBOURS):
        later = later[later - first[later] > step]
        is_open = np.ones(len(later), bool)
        for others in (first[later] + step, later - 1 - step):
            for start in range(0, len(later), _PAIRS_AT_ONCE):
                part = slice(start, start + _PAIRS_AT_ONCE)
                own, other = at[later[part]], at[others[part]]
                kinds = _kinds(marks[own], marks[other], spec.near_duplicate)
                is_open[part] &= kinds >= KIN
                kinds = kinds if spec.deduplicate else np.maximum(kinds, np.uint64(KIN))
                np.minimum.at(relations, own, kinds * np.uint64(KIND) + known[other])
                # A twin is dropped, and leaves the earlier one as fit for validation as any.
                np.minimum.at(relations, other[kinds == KIN], np.uint64(KIN * KIND))
        later = later[is_open]
    is_related = relations < ALONE * KIND
    write_sorted(out / "relations.npy", known[is_related], relations[is_related])


def gather_relations(work: Work, shard: int, out: Path) -> None:
    """One for each of the shard's documents."""
    bounds = range_of_shard(shard)
    ids, found = read_range(work.files("compared", "relations.npy"), bounds)
    count = len(np.load(work.folder("screened", shard) / "marks.npy", mmap_mode="r"))
    relations = np.full(count, ALONE * KIND, np.uint64)
    np.minimum.at(relations, (ids - np.uint64(bounds.start)).astype(np.int64), found)
    np.save(out / "relations.npy", relations)


def is_kept(work: Work, ids: Hashes) -> np.ndarray:
    kept = np.empty(len(ids), bool)
    for shard, places, rows in rows_by_shard(ids):
        relations = np.load(work.folder("related", shard) / "relations.npy", mmap_mode="r")
        kept[places] = relations[rows] >= KIN * KIND
    return kept


def _marks_of(work: Work, ids: Hashes) -> Marks:
    marks = np.empty(len(ids), MARKS)
    for shard, places, rows in rows_by_shard(ids):
        marks[places] = np.load(work.folder("screened", shard) / "marks.npy", mmap_mode="r")[rows]
    return marks


def _kinds(own: Marks, other: Marks, threshold: float | None) -> Hashes:
    similarity = (own["signature"] == other["signature"]).sum(1) / PERMUTATIONS
    is_same = (own["digest"] == other["digest"]).all(1)
    is_near = similarity >= (2 if threshold is None else threshold)
    kinds = np.select([is_same, is_near, similarity >= KIN_SIMILARITY], [EXACT, NEAR, KIN], ALONE)
    return kinds.astype(np.uint64)
