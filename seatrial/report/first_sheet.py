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

from rich.cells import cell_len

from seatrial.core.messages import chinese, tr
from seatrial.report.clauses import ClauseRow

# Heights in CSS pixels, as certificate.css sets them.
_ROOM = 690
_LINE, _ROW_PADDING, _HEADING, _BEHIND = 13, 5, 22, 22
# The characters of a wide font that fit on a line.
_LABEL_WIDTH, _TERMS_WIDTH, _FULL_WIDTH = 38, 66, 124
_MOST_NOTE_LINES = 3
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


def first_sheet(
    rows: Sequence[ClauseRow], remarks: Sequence[str], not_shown: Sequence[str]
) -> FirstSheet:
    lists = [
        [_cut(text, _FULL_WIDTH, _MOST_NOTE_LINES) for text in texts]
        for texts in (remarks, not_shown)
    ]
    # What was not shown has its heading and a line even when there is nothing to say.
    room = _ROOM - _HEADING * (1 + bool(remarks)) - _LINE * (not not_shown)
    for lines, least in _GRANTS:
        fitted = [_fitted(row, lines) for row in rows]
        if sum(one.height for one in fitted) + _height(lists, [least] * 2) <= room:
            break
    else:
        least, room = 2, room - _BEHIND
        fitted = _gravest(rows, room - _height(lists, [least] * 2))
    room -= sum(one.height for one in fitted)
    counts = [least, least]
    for place in [1, 0] * (room // _LINE):
        more = [one + (index == place) for index, one in enumerate(counts)]
        if _height(lists, more) <= room:
            counts = more
    behind = Counter[str](row.clause.outcome for row in rows)
    behind.subtract(one.row.clause.outcome for one in fitted)
    return FirstSheet(fitted, +behind, lists[0][: counts[0]], lists[1][: counts[1]])


def _gravest(rows: Sequence[ClauseRow], room: int) -> list[FittedRow]:
    """It stops at the first that does not fit, so a pass never takes a graver clause's place."""
    ordered = sorted(rows, key=lambda row: (_GRAVITY.index(row.clause.outcome), not row.basis))
    fitted = [_fitted(row, 2) for row in ordered]
    return fitted[: sum(bottom <= room for bottom in accumulate(one.height for one in fitted))]


def _fitted(row: ClauseRow, note_lines: int) -> FittedRow:
    return FittedRow(
        row,
        _cut(row.clause.label, _LABEL_WIDTH, 2),
        _cut(row.terms, _TERMS_WIDTH, 2),
        _cut(tr(" ").join(row.notes), _FULL_WIDTH, note_lines),
    )


def _height(lists: Sequence[Sequence[Cut]], counts: Sequence[int]) -> int:
    pairs = zip(lists, counts, strict=True)
    return _LINE * sum(cut.lines for cuts, most in pairs for cut in cuts[:most])


def _cut(text: str, width: int, most: int) -> Cut:
    longest = max(cell_len(text), sum(cell_len(piece) for piece, _ in chinese(text)))
    return Cut(text, min(most, math.ceil(longest / width)))
