import json
import re
from collections.abc import Iterator
from typing import Any

from seatrial.stages.data.documents import (
    CorpusFile,
    Unreadable,
    check_document_size,
    document_bytes,
)
from seatrial.stages.data.streams import Opener

_DECODER = json.JSONDecoder(strict=False)
_INDENTED = re.compile(r'\s*(\[ *\n|\{ *\n\s*")')
_VALUE = re.compile(r"[^\s\ufeff,]")
_OPENING_CHARS = 256


def records(file: CorpusFile, opener: Opener) -> Iterator[tuple[int, Any]]:
    with opener.text(file) as opened:
        number = file.span.first_record if file.span else 1
        while line := opened.readline(document_bytes()):
            check_document_size(f"{file.source}:{number}", len(line))
            # A line may be very long, so it is neither copied nor kept.
            if start := _VALUE.search(line):
                record, line, start = _parsed(line, start.start()), "", None
                yield number, record
            number += 1


def _parsed(line: str, start: int) -> Any:
    try:
        record, end = _DECODER.raw_decode(line, start)
        if line[end:].strip() in ("", ","):
            return record
    except (ValueError, RecursionError):
        pass
    return Unreadable("the line is not valid JSON")


def is_indented(file: CorpusFile, opener: Opener) -> bool:
    """Whether it is JSON over many lines, whatever its name says."""
    with opener.text(file, is_sample=True) as opened:
        return bool(_INDENTED.match(opened.read(_OPENING_CHARS)))
