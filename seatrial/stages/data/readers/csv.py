"""A delimited table of any length, whose columns' names are not known beforehand."""

import csv
import io
import re
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, pairwise
from typing import IO, Any

from seatrial.files.numbers import is_number
from seatrial.files.tables import SEPARATORS, is_spaced
from seatrial.stages.data.documents import (
    CorpusFile,
    Note,
    Unreadable,
    check_document_size,
    document_bytes,
)
from seatrial.stages.data.readers.fields import Noted, is_usual_name
from seatrial.stages.data.streams import Opener

_SAMPLE_CHARS, _SAMPLE_ROWS = 2**18, 50
_ESCAPE = re.compile(r'\\(["\\])')
_SENTENCE = re.compile(r"(?:\S+ ){4}\S|[^ -~]{10}")
_NAME = re.compile("[^。！？，]{1,40}")


def records(file: CorpusFile, opener: Opener) -> Iterator[tuple[int, Any]]:
    csv.field_size_limit(max(csv.field_size_limit(), document_bytes()))
    with opener.text(file, newline="", is_sample=True) as opened:
        separator, header, line = _form_of(sample := opened.read(_SAMPLE_CHARS))
    spaced = is_spaced(io.StringIO(sample, "").readlines()[line - 1], separator)
    names = _names(header)
    with opener.text(file, newline="") as opened:
        lines = _Lines(opened, file.source)
        deque(islice(lines, line), 0)
        rows = _Rows(lines, separator, spaced, len(names))
        while True:
            cells, guess = rows.next()
            if not lines.taken:
                return
            if cells is None:
                yield line + 1, Unreadable("its quotes are not closed")
            elif cells != header and any(map(str.strip, cells)):
                record = _record(names, cells, separator)
                if guess and isinstance(record, dict):
                    (record := Noted(record)).note = Note(guess, f"line {line + 1}")
                yield line + 1, record
            line += len(lines.taken)


def _names(header: list[str]) -> list[str]:
    """A second column of one name is `text (2)`, so that it hides no other."""
    names, seen = [], Counter[str]()
    for number, cell in enumerate(header, 1):
        seen[name := cell.strip() or f"column {number}"] += 1
        names.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return names


class _Lines:
    """A file's lines, of which those of the present row can be read again."""

    def __init__(self, opened: IO[str], source: str) -> None:
        self._opened, self._source, self._again = opened, source, deque[str]()
        self.taken: list[str] = []

    def __iter__(self) -> Iterator[str]:
        while text := (
            self._again.popleft() if self._again else self._opened.readline(document_bytes())
        ):
            check_document_size(self._source, len(text))
            self.taken.append(text)
            yield text

    def give_back(self, kept: int) -> None:
        self._again.extendleft(reversed(self.taken[kept:]))
        del self.taken[kept:]


class _Rows:
    """Reads each row as Excel writes it, or else as Spark does, or else with no quoting."""

    def __init__(self, lines: _Lines, separator: str, is_spaced: bool, width: int) -> None:
        self._lines, self._separator, self._width = lines, separator, width
        self._is_spaced, self._escapes = is_spaced, (False, True)

    def next(self) -> tuple[list[str] | None, str]:
        """The cells, and the kind of guess that they needed."""
        (taken := self._lines.taken).clear()
        for is_escaped in self._escapes:
            cells = self._parsed(is_escaped)
            has_escapes = any('\\"' in text for text in taken)
            if cells is not None and (len(cells) == self._width or not has_escapes):
                if self._are_rows(taken):
                    break
                if is_escaped and has_escapes:
                    self._escapes = (True, False)
                return cells, "backslash_quotes" * (is_escaped and has_escapes)
        self._lines.give_back(1)  # the row is its first line, and the others are read again
        is_unquoted = cells is not None or self._separator == "\t" or taken[0].count('"') % 2 == 0
        cells = taken[0].rstrip("\r\n").split(self._separator)
        return cells if is_unquoted and len(cells) == self._width else None, "plain_quotes"

    def _parsed(self, is_escaped: bool) -> list[str] | None:
        self._lines.give_back(0)
        lines = map(self._unescaped, self._lines) if is_escaped else self._lines
        try:
            rows = csv.reader(
                lines, delimiter=self._separator, strict=True, skipinitialspace=self._is_spaced
            )
            return next(rows, [])
        except csv.Error:
            return None

    def _unescaped(self, line: str) -> str:
        """Spark escapes only within quotes, so csv's `escapechar` would spoil `C:\\data`."""
        if '"' not in line and len(self._lines.taken) == 1:
            return line
        return _ESCAPE.sub(lambda found: '""' if found[1] == '"' else found[1], line)

    def _are_rows(self, lines: list[str]) -> bool:
        """Whether a quote has run whole rows together."""
        if len(lines) < 2 or self._width < 2:
            return False
        rows = [line.split(self._separator) for line in lines if line.strip()]
        if any(len(cells) != self._width for cells in rows):
            return False
        # Commas are common in a text's lines, so there the rows' numbers must run on too.
        firsts = [cells[0].strip() for cells in rows]
        if self._separator == "\t":
            return all(firsts) and len({first.isdecimal() for first in firsts}) == 1
        is_numbered = all(first.isdecimal() and len(first) < 19 for first in firsts)
        return is_numbered and all(int(b) == int(a) + 1 for a, b in pairwise(firsts))


def _record(names: list[str], cells: list[str], separator: str) -> Any:
    if len(names) == 1:
        return {names[0]: separator.join(cells)}
    if any(map(str.strip, cells[len(names) :])):
        return Unreadable(f"it has {len(cells)} cells, and the header {len(names)}")
    pairs = zip(names, cells, strict=False)
    return {name: cell for name, cell in pairs if is_usual_name(name) or not is_number(cell)}


def _form_of(sample: str) -> tuple[str, list[str], int]:
    """The separator and header under which the most rows are whole, and the header's last line."""
    forms = []
    for separator in SEPARATORS:
        rows = []
        reader = csv.reader(io.StringIO(sample, ""), delimiter=separator, skipinitialspace=True)
        with suppress(csv.Error):
            for cells in islice(reader, _SAMPLE_ROWS):
                rows += [(cells, reader.line_num)] * any(map(str.strip, cells))
        widths = Counter(len(cells) for cells, _ in rows)
        for place, (cells, line) in enumerate(rows[:20]):
            named = [cell.strip() for cell in cells if cell.strip()]
            is_usual = any(map(is_usual_name, named))
            is_title = len(named) == 1 and not is_usual and place + 1 < len(rows)
            if all(map(_NAME.fullmatch, named)):
                merit = (is_usual, not is_title, widths[len(cells)], len(cells), -place)
                forms.append((merit, separator, cells, line))
            if len(named) > 1 or is_usual:  # only a title comes before the header
                break
    best = max(forms, key=lambda form: form[0], default=None)
    if not best or _is_data(best[2]):
        raise Unreadable("it has no header. Add a line that names its columns")
    return best[1:]


def _is_data(cells: list[str]) -> bool:
    """A number beside a sentence, as in a table of labelled texts."""
    has_both = any(map(is_number, cells)) and any(map(_SENTENCE.search, cells))
    return has_both and not any(map(is_usual_name, cells))
