"""Parts CSV and its kin into lines of cells. A row with bad quotes costs only itself, if it can."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from seatrial.core.errors import BadInput
from seatrial.core.messages import tr
from seatrial.core.text import DAMAGE
from seatrial.files.audit import Audit
from seatrial.files.rows import Line

SEPARATORS = ",;\t|"
_MOST_LINES_A_CELL = 200
_MOST_READINGS = 8
"""Of the whole text, by going back after bad quotes."""


def is_spaced(header: str, separator: str) -> bool:
    """If a header has a space after its separators, that space is no part of any cell."""
    names = re.sub('"[^"]*"', "name", header).split(separator)
    return any(name.startswith(" ") and name.strip() for name in names[1:])


class Delimited:
    """The lines that are not blank. Set `width` once the header is known."""

    def __init__(self, path: Path, text: str, separator: str, spaced: bool, audit: Audit) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), len(text)))
        self.width = 0
        self._path, self._separator, self._spaced, self._audit = path, separator, spaced, audit
        self._file, self._size = io.StringIO(text, newline=""), len(text)
        self._is_damaged = DAMAGE in text
        self._taken: list[str] = []
        self._read_again = 0

    def __iter__(self) -> Iterator[Line]:
        number, taken = 1, self._taken
        reader = self._reader(iter(self._next_line, ""))
        while (start := self._file.tell()) < self._size:
            taken.clear()
            try:
                cells, fault = next(reader), None
            except csv.Error as error:
                reader = self._reader(iter(self._next_line, ""))
                cells, fault = self._recovered(number, start, error)
            if len(taken) > 1 and not fault and all(map(self._is_unquoted, taken)):
                self._keep_first_line(start)  # two stray quotes ran whole rows together
                cells = self._as_unquoted(number)
            if self._is_damaged and any(DAMAGE in line for line in taken):
                at = number + next(n for n, line in enumerate(taken) if DAMAGE in line)
                fault = damaged(self._path, at)
            is_rule = self._separator == "|" and not "".join(cells).strip("-: ")
            if fault or (not is_rule and any(map(str.strip, cells))):
                yield Line(number, cells, fault)
            number += len(taken)

    def _next_line(self) -> str:
        if line := self._file.readline():
            self._taken.append(line)
        return line

    def _reader(self, lines: Iterator[str], strict: bool = True) -> Iterator[list[str]]:
        return csv.reader(
            lines, delimiter=self._separator, strict=strict, skipinitialspace=self._spaced
        )

    def _recovered(
        self, number: int, start: int, error: csv.Error
    ) -> tuple[list[str], BadInput | None]:
        """The bad row is its first line, if a whole row follows. Else its end cannot be told."""
        fault = BadInput("{}, line {}: {}. Check that row's quotes.", self._path, number, error)
        following = next(self._reader(filter(str.strip, self._taken[1:]), strict=False), None)
        if following is not None and len(following) != self.width:
            raise fault from None
        is_at_once = len(self._taken) == 1
        self._keep_first_line(start)
        if self._is_unquoted(self._taken[0]):
            return self._as_unquoted(number), None
        if is_at_once and self._taken[0].count('"') % 2 and not self._take_open_cell():
            self._keep_first_line(start)
        if self._taken[1:]:
            lines = tr("{} to {}", number, number + len(self._taken) - 1)
            fault = BadInput("{}, line {}: {}. Check that row's quotes.", self._path, lines, error)
        return [], fault

    def _take_open_cell(self) -> bool:
        """A cell with a stray quote may go on for lines, which must not pass for rows."""
        whole_rows = 0
        for line in islice(iter(self._next_line, ""), _MOST_LINES_A_CELL):
            if line.count('"') % 2:
                return not line.startswith('"') or line[1:2] in (self._separator, "\r", "\n", "")
            whole_rows += len(next(self._reader(iter([line]), strict=False))) == self.width
            if whole_rows > 1:
                break
        return False

    def _keep_first_line(self, start: int) -> None:
        self._read_again += self._file.tell() - start
        if self._read_again > _MOST_READINGS * self._size + 2**20:
            raise BadInput("{} has too many unclosed quotes. Save it again as CSV.", self._path)
        del self._taken[1:]
        self._file.seek(start + len(self._taken[0]))

    def _is_unquoted(self, line: str) -> bool:
        """Much TSV is written with no quoting, so that a quote is a character like any other."""
        return self._separator == "\t" and 0 < line.count("\t") == self.width - 1

    def _as_unquoted(self, number: int) -> list[str]:
        where = tr("{}, line {}", self._path, number)
        self._audit.note("guessed", "quotes", tr("rows whose quotes are taken as text"), where)
        return self._taken[0].rstrip("\r\n").split("\t")


def damaged(path: Path, line: int) -> BadInput:
    return BadInput(
        "{}, line {} has a damaged character. Retype it, and save as UTF-8.", path, line
    )
