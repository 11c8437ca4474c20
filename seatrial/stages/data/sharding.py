"""Divides a corpus among tasks, by its files alone, so that any number of workers agree."""

import math
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace

from seatrial.stages.data.documents import CorpusFile, Span
from seatrial.stages.data.limits import document_bytes
from seatrial.stages.data.readers.json_lines import is_indented
from seatrial.stages.data.streams import Opener

SHARD_BYTES = 2**22
# Each partition of the index reads a little of every shard. For that to grow no faster than the
# corpus, the number of both grows as its square root.
_BYTES_A_READ = 2**16
_FILE_OVERHEAD_BYTES = 2**10


def shards_of(files: list[CorpusFile]) -> list[list[CorpusFile]]:
    size = max(SHARD_BYTES, math.isqrt(_BYTES_A_READ * sum(file.size for file in files)))
    shards: list[list[CorpusFile]] = []
    filled = size
    for file in files:
        for part in _parts(file, size):
            if filled >= size:
                shards.append([])
                filled = 0
            shards[-1].append(part)
            filled += size if part.span else part.size + _FILE_OVERHEAD_BYTES
    return shards


def _parts(file: CorpusFile, size: int) -> list[CorpusFile]:
    """Only JSON lines and Parquet can be entered in the middle, and only when they are unpacked."""
    splitters = {"json_lines": _line_spans, "parquet": _group_spans}
    if file.size > 2 * size and file.kind in splitters and not (file.compression or file.member):
        # A file that cannot be split is read whole, and its reader says what is wrong with it.
        with suppress(OSError, ValueError), closing(Opener()) as opener:
            spans = splitters[file.kind](file, opener, size)
            return [replace(file, span=span) for span in spans] or [file]
    return [file]


def _line_spans(file: CorpusFile, opener: Opener, size: int) -> Iterator[Span]:
    encoding = opener.encoding(file)
    if encoding.replace("_", "-").startswith(("utf-16", "utf-32")) or is_indented(file, opener):
        return
    start, line = 0, 1
    with opener.binary(file) as opened:
        while chunk := opened.read(size) + opened.readline(4 * document_bytes()):
            yield Span(start, start := start + len(chunk), line, encoding)
            line += chunk.count(b"\n")


def _group_spans(file: CorpusFile, opener: Opener, size: int) -> Iterator[Span]:
    import pyarrow.parquet as pq

    with opener.binary(file) as opened:
        facts = pq.read_metadata(opened)
    step, row = max(1, facts.num_row_groups * size // file.size), 1
    for start in range(0, facts.num_row_groups, step):
        yield (span := Span(start, min(start + step, facts.num_row_groups), row))
        row += sum(facts.row_group(group).num_rows for group in range(start, span.stop))
