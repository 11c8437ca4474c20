"""Work in progress: each task's folder, and the Parquet files of documents in it.

Libraries are imported where they are used: the node form imports this module and lacks them.
"""

import json
import re
import secrets
import shutil
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

from seatrial.stages.data.documents import Document

KEPT = ("source", "domain", "text")
DROPPED = ("source", "domain", "reason", "detail", "text")
_BYTES_A_ROW_GROUP = 2**21

HELD_OUT = "held_out"
"""The folder of an entry that lists the sources of its validation documents."""
_PASSAGES, _PASSAGE_CHARS, _FEWEST_CHARS = 8, 50, 10


@dataclass(frozen=True)
class Work:
    root: Path

    def folder(self, phase: str, number: int) -> Path:
        return self.root / phase / f"{number:05d}"

    def files(self, phase: str, name: str) -> list[Path]:
        """A finished phase's files, in its tasks' order."""
        return [folder / name for folder in sorted((self.root / phase).glob("[0-9]*"))]


def drafts_in(phase: Path) -> dict[str, int]:
    """By name, the number of each task that has begun and not ended, as one whose worker died."""
    found = (re.fullmatch(r"\.(\d+)-\w+", path.name) for path in phase.iterdir())
    return {one[0]: int(one[1]) for one in found if one}


def run_task(task: Callable[[Any, Path], None], item: Any, folder: Path) -> None:
    """A worker that was given up for lost may still be running it, so each has its own draft."""
    draft = folder.with_name(f".{folder.name}-{secrets.token_hex(4)}")
    draft.mkdir()
    try:
        task(item, draft)
        try:
            draft.rename(folder)
        except OSError:
            if not folder.exists():
                raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


class PartWriter:
    def __init__(self, path: Path, columns: Sequence[str], compression: str = "zstd") -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        self._schema = pa.schema([(name, pa.string()) for name in columns])
        self._writer = pq.ParquetWriter(
            path,
            self._schema,
            compression=compression,
            use_dictionary=["domain"],
            write_statistics=False,
        )
        self._rows: list[tuple[bytes, ...]] = []
        self._bytes = 0

    def add(self, doc: Document) -> bytes:
        """Returns its text in UTF-8."""
        why = (doc.dropped.encode(), doc.detail.encode()) if doc.dropped else ()
        text = doc.text.encode()
        self._rows.append((doc.source.encode(), doc.domain.encode(), *why, text))
        self._bytes += len(text) + len(doc.source)
        if self._bytes >= _BYTES_A_ROW_GROUP:
            self._flush()
        return text

    def close(self) -> None:
        self._flush()
        self._writer.close()

    def _flush(self) -> None:
        import pyarrow as pa

        # From buffers, since `pa.array` imports pandas, which takes each worker a second.
        columns = []
        for values in zip(*self._rows, strict=True):
            ends = array("i", accumulate(map(len, values), initial=0))
            buffers = [None, pa.py_buffer(ends), pa.py_buffer(b"".join(values))]
            columns.append(pa.Array.from_buffers(pa.string(), len(values), buffers))
        if columns:
            self._writer.write_batch(pa.RecordBatch.from_arrays(columns, schema=self._schema))
        self._rows, self._bytes = [], 0


def read_part(path: Path) -> Iterator[Document]:
    """A row group at a time, so that two long documents are never held together."""
    import pyarrow.parquet as pq

    with pq.ParquetFile(path, pre_buffer=False) as file:
        for group in range(file.num_row_groups):
            columns = file.read_row_group(group, use_threads=False).to_pydict().values()
            for source, domain, *why, text in zip(*columns, strict=True):
                yield Document(source, domain, text, *why)


def batches_of(documents: Iterator[Document], chars: int) -> Iterator[list[Document]]:
    batch, size = [], 0
    for doc in documents:
        batch.append(doc)
        if (size := size + len(doc.text) + 100) >= chars:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def held_out_and_their_copies(entry: Path) -> frozenset[str]:
    """A copy is a duplicate, or any dropped document that quotes one: filters run first."""
    from ahocorasick_rs import AhoCorasick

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
