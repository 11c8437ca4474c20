"""Which documents another preparation of the corpus must lack, to share this one's validation."""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from ahocorasick_rs import AhoCorasick

from seatrial.stages.data.documents import Document
from seatrial.stages.data.parts import read_part

HELD_OUT = "held_out"
"""The folder of an entry that lists the sources of its validation documents."""
_PASSAGES, _PASSAGE_CHARS, _FEWEST_CHARS = 8, 50, 10


def held_out_and_their_copies(entry: Path) -> frozenset[str]:
    """A copy is a duplicate, or any dropped document that quotes one: filters run first."""
    own = {one for file in (entry / HELD_OUT).glob("*") for one in json.loads(file.read_bytes())}
    texts = (doc.text for doc in _documents(entry / "clean") if doc.source in own)
    finder = AhoCorasick([*{passage for text in texts for passage in _passages(text)}])
    found, copies = list(own), defaultdict(list)
    for doc in _documents(entry / "dropped"):
        if finder.find_matches_as_indexes("".join(doc.text.split())):
            found.append(doc.source)
        elif doc.dropped in ("exact_duplicate", "near_duplicate"):
            copies[doc.detail.removeprefix("of ")].append(doc.source)
    for source in found:  # it grows, since a copy may have copies of its own
        found += copies.pop(source, [])
    return frozenset(found)


def _documents(folder: Path) -> Iterator[Document]:
    return (doc for file in folder.glob("*.parquet") for doc in read_part(file))


def _passages(text: str) -> list[str]:
    bare = "".join(text.split())
    stride = max(_PASSAGE_CHARS, len(bare) // _PASSAGES)
    starts = range(0, max(1, len(bare) - _PASSAGE_CHARS + 1), stride)
    return [bare[start : start + _PASSAGE_CHARS] for start in starts if len(bare) >= _FEWEST_CHARS]
