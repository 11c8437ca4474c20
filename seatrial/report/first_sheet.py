"""Chooses what fits on the certificate's first sheet.

Each text is granted a number of lines, and certificate.css cuts it there with an ellipsis. So
the sheet's height is known without a browser, whatever the reader's fonts. Both languages get
the same grant, and so show the same clauses.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from seatrial.core.messages import chinese, tr
from seatrial.report.clauses import ClauseRow

# Heights in CSS pixels, as certificate.css sets them.
_ROOM = 708
_LINE, _ROW_PADDING, _HEADING, _BEHIND = 13, 5, 22, 22
_OTHER_GAPS = 16
"""How many times certificate.css uses `--air` outside the clauses' rows."""
# Widths in CSS pixels, of a wide font.
_SHEET, _CELL_PADDING, _LETTER, _DIGIT = 703, 12, 5.4, 6.2
_FULL, _NARROWEST = 640, 60
_MOST_NOTE_LINES = 3
_MOST_AIR = 8
_FIRST_WIDE = "\u2e80"
_GRANTS = ((6, 3), (4, 3), (3, 3), (2, 3), (2, 2), (1, 2), (1, 1))
"""The lines of a cause and the least number of notes of each kind, from roomy to tight."""
_GRAVITY = ("fail", "inconclusive", "pass")


@dataclass(frozen=True)
class Cut:
    text: str
    lines: int


@dataclass(frozen=True)
class FittedRow:
    row: ClauseRow
    label: Cut
    terms: Cut
    note: Cut

    @property
    def height(self) -> int:
        second = max(self.terms.lines, bool(self.row.basis))
        return _ROW_PADDING + _LINE * (self.label.lines + second + self.note.lines)


@dataclass(frozen=True)
class FirstSheet:
    rows: list[FittedRow]
    behind: Counter[str]
    """The outcomes of the clauses that did not fit."""
    remarks: list[Cut]
    not_shown: list[Cut]
    air: int
    """The pixels of spare room that each gap takes, so that a short contract is not cramped."""


def first_sheet(
    rows: Sequence[ClauseRow], remarks: Sequence[str], not_shown: Sequence[str]
) -> FirstSheet:
    widths = _word_widths(rows)
    lists = [
        [_cut(text, _FULL, _MOST_NOTE_LINES) for text in texts] for texts in (remarks, not_shown)
    ]
    # What was not shown has its heading and a line even when there is nothing to say.
    room = _ROOM - _HEADING * (1 + bool(remarks)) - _LINE * (not not_shown)
    for lines, least in _GRANTS:
        fitted = [_fitted(row, widths, lines) for row in rows]
        if sum(one.height for one in fitted) + _height(lists, [least] * 2) <= room:
            break
    else:
        least, room = 2, room - _BEHIND
        fitted = _gravest(rows, widths, room - _height(lists, [least] * 2))
    room -= sum(one.height for one in fitted)
    counts = [least, least]
    for place in [1, 0] * (room // _LINE):
        more = [one + (index == place) for index, one in enumerate(counts)]
        if _height(lists, more) <= room:
            counts = more
    behind = Counter[str](row.clause.outcome for row in rows)
    behind.subtract(one.row.clause.outcome for one in fitted)
    gaps = 2 * len(fitted) + _OTHER_GAPS
    air = min(_MOST_AIR, max(0, room - _height(lists, counts)) // gaps)
    return FirstSheet(fitted, +behind, lists[0][: counts[0]], lists[1][: counts[1]], air)


def _gravest(rows: Sequence[ClauseRow], widths: tuple[float, float], room: int) -> list[FittedRow]:
    """It stops at the first that does not fit, so a pass never takes a graver clause's place."""
    ordered = sorted(rows, key=lambda row: (_GRAVITY.index(row.clause.outcome), not row.basis))
    fitted = [_fitted(row, widths, 2) for row in ordered]
    return fitted[: sum(bottom <= room for bottom in accumulate(one.height for one in fitted))]


def _word_widths(rows: Sequence[ClauseRow]) -> tuple[float, float]:
    """The numbers are never cut, so a label has what they leave. The terms also span the limit."""
    cells = [
        (
            _DIGIT * len(row.limit) + _LETTER * _length(row.unit),
            max(_DIGIT * len(row.value) + _LETTER * _length(row.unit), _DIGIT * len(row.basis)),
            _DIGIT * max(len(row.interval), len("95% interval")),
            _DIGIT * max(len(row.margin), len("margin")),
            _DIGIT * (len(row.clause.outcome) + 3),
            _DIGIT * len(str(row.clause.number)),
        )
        for row in rows
    ]
    columns = [max(column) + _CELL_PADDING for column in zip(*cells, strict=True)]
    label = max(_NARROWEST, _SHEET - sum(columns))
    return label, label + sum(columns[:1])


def _fitted(row: ClauseRow, widths: tuple[float, float], note_lines: int) -> FittedRow:
    return FittedRow(
        row,
        _cut(row.clause.label, widths[0], 3),
        _cut(row.terms, widths[1], 2),
        _cut(tr(" ").join(row.notes), _FULL, note_lines),
    )


def _height(lists: Sequence[Sequence[Cut]], counts: Sequence[int]) -> int:
    pairs = zip(lists, counts, strict=True)
    return _LINE * sum(cut.lines for cuts, most in pairs for cut in cuts[:most])


def _cut(text: str, width: float, most: int) -> Cut:
    return Cut(text, min(most, math.ceil(_LETTER * _length(text) / width)))


def _length(text: str) -> int:
    """In the longer language. A library's table of widths would change between its versions."""
    both = (text, "".join(piece for piece, _ in chinese(text)))
    return max(sum(1 + (letter >= _FIRST_WIDE) for letter in one) for one in both)
