"""Reads, normalises, filters and deduplicates a corpus into `clean/` and `dropped/` Parquet."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from seatrial.core.updates import Progress, Sink
from seatrial.stages.data.documents import Corpus, Document, read_documents
from seatrial.stages.data.duplicates import ExactTwins, NearTwins
from seatrial.stages.data.filters import load_filters
from seatrial.stages.data.normalise import normalise
from seatrial.stages.data.spec import DataSpec

_CHARS_A_ROW_GROUP = 2**21
_PART_FILE = "part-00000.parquet"


@dataclass
class Cleaned:
    dropped: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    """By domain, then reason."""
    lots: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    """By domain, each kept document's lot in the draw for validation."""
    chars: int = 0
    first_unreadable: str | None = None


def clean(corpus: Corpus, spec: DataSpec, folder: Path, sink: Sink) -> Cleaned:
    cleaned = Cleaned()
    with (
        closing(_Table(folder / "clean", ["source", "domain", "text"])) as kept,
        closing(
            _Table(folder / "dropped", ["source", "domain", "reason", "detail", "text"])
        ) as rest,
    ):
        for doc in _judged(corpus, spec, sink):
            if doc.dropped is None:
                kept.add(doc.source, doc.domain, doc.text)
                cleaned.lots[doc.domain].append(lot_of(doc.text, spec.seed))
                cleaned.chars += len(doc.text)
                continue
            rest.add(doc.source, doc.domain, doc.dropped, doc.detail, doc.text)
            cleaned.dropped[doc.domain][doc.dropped] += 1
            if doc.dropped == "unreadable" and not cleaned.first_unreadable:
                cleaned.first_unreadable = f"{doc.source}: {doc.detail}"
    return cleaned


def clean_documents(folder: Path) -> Iterator[Document]:
    for batch in pq.ParquetFile(folder / "clean" / _PART_FILE).iter_batches(batch_size=64):
        yield from (Document(**row) for row in batch.to_pylist())


def lot_of(text: str, seed: int) -> int:
    """A random number that belongs to the text, so that moving a file does not change the split."""
    return int.from_bytes(hashlib.blake2b(f"{seed}/{text}".encode(), digest_size=8).digest())


def _judged(corpus: Corpus, spec: DataSpec, sink: Sink) -> Iterator[Document]:
    filters = load_filters(spec.filters)
    twins: dict[str, ExactTwins | NearTwins] = {"exact_duplicate": ExactTwins()}
    if spec.near_duplicate:
        twins["near_duplicate"] = NearTwins(spec.near_duplicate)

    def judge(doc: Document) -> Document:
        if not doc.text:
            return doc.drop("empty")
        for reason, rejects in filters.items():
            if rejects(doc.text):
                return doc.drop(reason)
        for reason, seen in twins.items():
            if twin := seen.find_or_add(doc.source, doc.text):
                return doc.drop(reason, f"of {twin}")
        return doc

    done, total = 0, sum(file.size for file in corpus.files)
    for file in corpus.files:
        for doc in read_documents(file, spec.text_key):
            yield doc if doc.dropped else judge(replace(doc, text=normalise(doc.text)))
            sink(Progress("cleaning", done + doc.offset, total))
        done += file.size


class _Table:
    """A Parquet file of text columns, written a row group at a time."""

    def __init__(self, folder: Path, columns: Sequence[str]) -> None:
        folder.mkdir()
        self._schema = pa.schema([(name, pa.string()) for name in columns])
        self._writer = pq.ParquetWriter(folder / _PART_FILE, self._schema, compression="zstd")
        self._rows: list[tuple[str, ...]] = []
        self._chars = 0

    def add(self, *cells: str) -> None:
        self._rows.append(cells)
        self._chars += sum(map(len, cells))
        if self._chars >= _CHARS_A_ROW_GROUP:
            self._flush()

    def close(self) -> None:
        self._flush()
        self._writer.close()

    def _flush(self) -> None:
        if self._rows:
            columns = [list(column) for column in zip(*self._rows, strict=True)]
            self._writer.write_table(pa.table(columns, schema=self._schema))
        self._rows, self._chars = [], 0
