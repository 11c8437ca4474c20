"""Which documents another preparation of the corpus must lack, to share this one's validation."""

import json
from collections import defaultdict
from pathlib import Path

import pyarrow.parquet as pq

HELD_OUT = "held_out"
"""The folder of an entry that lists the sources of its validation documents."""


def held_out_and_their_copies(entry: Path) -> frozenset[str]:
    found = [one for file in (entry / HELD_OUT).glob("*") for one in json.loads(file.read_bytes())]
    copies = defaultdict(list)
    duplicates = [("reason", "in", ("exact_duplicate", "near_duplicate"))]
    for file in (entry / "dropped").glob("*.parquet"):
        rows = pq.read_table(file, columns=["source", "detail"], filters=duplicates)
        for source, detail in zip(*rows.to_pydict().values(), strict=True):
            copies[detail.removeprefix("of ")].append(source)
    for source in found:  # it grows, since a copy may have copies of its own
        found += copies.pop(source, [])
    return frozenset(found)
