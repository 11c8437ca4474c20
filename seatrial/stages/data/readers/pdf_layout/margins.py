"""Running heads, footers and page numbers."""

import re
from collections import Counter
from collections.abc import Iterator

from seatrial.stages.data.readers.pdf_layout.lines import Line, across, rows_of
from seatrial.stages.data.readers.pdf_layout.pages import Page

_PAGE_NUMBER = re.compile(
    r"[-–—·\[(]?(page|p\.|第)?(\d{1,4}|[ivx]{1,6})页?([/,，]|of)?(共?\d{1,4}页?)?[-–—·\])]?", re.I
)
_NUMBER = re.compile(r"\d{1,9}")
_MOST_ROWS, _NEAR_PAGES = 3, (-2, -1, 1, 2)
_EDGE, _VERY_EDGE = 0.2, 0.06

Row = list[Line]


def running_rows(pages: list[Page], lines: list[list[Line]], body_size: float) -> list[list[Row]]:
    """For each page, the rows at its top and bottom that are no part of the text."""
    rows = [rows_of(own) for own in lines]
    found: list[list[Row]] = [[] for _ in pages]
    for side in (1, -1):
        edges = [
            list(_outer(page, own[::side], side)) for page, own in zip(pages, rows, strict=True)
        ]
        repeated = [
            [row for row in own if _is_repeated(row, number, edges)]
            for number, own in enumerate(edges)
        ]
        # A line that opens two pages by chance stands where the others have their text.
        body = Counter(
            y
            for own, again in zip(rows, repeated, strict=True)
            for y in {round(row[0].baseline / 4) for row in own if row not in again}
        )
        heights = Counter(round(row[0].baseline / 4) for again in repeated for row in again)
        for number, (page, own) in enumerate(zip(pages, edges, strict=True)):
            for place, row in enumerate(own):
                inner = rows[number][::side][place + 1 : place + 2]
                gap = abs(inner[0][0].baseline - row[0].baseline) / row[0].size if inner else 9
                y = round(row[0].baseline / 4)
                is_header = len(row) > 1 and gap < 3 and len(inner[0]) >= len(row)
                is_running = row in repeated[number] and heights[y] > body[y] and not is_header
                if is_running and len(row) > 1 and gap < 2 and not _is_far_out(page, row):
                    is_running = False
                is_alone = gap > 1.9 and place == 0
                is_number = _PAGE_NUMBER.fullmatch("".join(across(row).text.split()))
                is_small = _is_far_out(page, row) and row[0].size < 0.95 * body_size
                is_usual = heights[y] > max(2, 2 * body[y])  # a head that names the section
                if not (is_running or (is_alone and (is_number or is_small or is_usual))):
                    break
                found[number] += [row] * (row not in found[number])
    return found


def _outer(page: Page, rows: list[Row], side: int) -> Iterator[Row]:
    for row in rows[:_MOST_ROWS]:
        depth = (row[0].baseline - page.top) / (page.bottom - page.top)
        if (depth if side == 1 else 1 - depth) < _EDGE:
            yield row


def _is_far_out(page: Page, row: Row) -> bool:
    depth = (row[0].baseline - page.top) / (page.bottom - page.top)
    return min(depth, 1 - depth) < _VERY_EDGE


def _is_repeated(row: Row, number: int, edges: list[list[Row]]) -> bool:
    """Whether a page nearby has it at the same height, with no change but the page's number."""
    text = across(row).text
    for step in _NEAR_PAGES:
        for other in edges[number + step] if 0 <= number + step < len(edges) else ():
            if abs(other[0].baseline - row[0].baseline) > 2:
                continue
            theirs = across(other).text
            pairs = zip(_NUMBER.findall(text), _NUMBER.findall(theirs), strict=False)
            is_in_step = all(int(b) - int(a) in (0, step) for a, b in pairs)
            if is_in_step and _NUMBER.sub("0", text) == _NUMBER.sub("0", theirs):
                return True
            ends = zip((row[0].text, row[-1].text), (other[0].text, other[-1].text), strict=True)
            is_apart = len(row) == len(other) == 2 and not _NUMBER.fullmatch(row[0].text)
            if is_apart and any(_NUMBER.fullmatch(a) and b == str(int(a) + step) for a, b in ends):
                return True
    return False
