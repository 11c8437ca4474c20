"""Puts a page's lines and tables in reading order, a column after another."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from seatrial.stages.data.readers.pdf_layout.lines import Line
from seatrial.stages.data.readers.pdf_layout.pages import Rule
from seatrial.stages.data.readers.pdf_layout.tables import Table

Item = Line | Table

_MOST_TRIED, _MOST_DEPTH = 12, 6
_NARROWEST_EMS, _FULL_LINES, _LEAD_POINTS = 8, 3, 24


@dataclass
class Column:
    items: list[Item]
    start: float | None = None
    """Where it begins, if a gutter lies to its left."""
    is_beside: bool = False
    """Whether it has a neighbour."""


def columns_of(items: list[Item], rules: list[Rule], known: Collection[float]) -> list[Column]:
    """`known` are the starts of columns on other pages, for one that has too little prose."""
    return list(_columns(Column(items), rules, known, 0)) if items else []


def _columns(
    whole: Column, rules: list[Rule], known: Collection[float], depth: int
) -> Iterator[Column]:
    items = sorted(whole.items, key=lambda item: item.top)
    left = min(item.left for item in items)
    starts = Counter(round(item.left) for item in items if item.left > left + 60)
    usual = [x for x, count in starts.most_common(_MOST_TRIED) if count > 1]
    for start in sorted({*usual, *(x for x in known if x > left + 60)}):
        bands = _bands(items, rules, start - 3) if depth < _MOST_DEPTH else []
        is_known = any(abs(start - x) < 3 for x in known)
        verdicts = [
            is_clear and _is_split(band, start, is_known, rules) for is_clear, band in bands
        ]
        if not any(verdicts):
            continue
        parts: list[Column] = []
        for place, (_, band) in enumerate(bands):
            if verdicts[place]:
                parts.append(Column([x for x in band if x.left < start - 3], whole.start, True))
                parts.append(Column([x for x in band if x.left >= start - 3], start, True))
            elif place and not verdicts[place - 1]:
                parts[-1].items += band
            else:
                parts.append(Column(band, whole.start, whole.is_beside))
        for part in parts:
            yield from _columns(part, rules, known, depth + 1)
        return
    yield whole


def _bands(items: list[Item], rules: list[Rule], x: float) -> list[tuple[bool, list[Item]]]:
    """From the top, and whether nothing in each crosses x. A table's rule crosses it too."""
    crossing = [(one.at, None) for one in rules if one.start < x - 9 and x + 9 < one.stop]
    bands: list[tuple[bool, list[Item]]] = []
    for _, item in sorted([*((one.top, one) for one in items), *crossing], key=lambda p: p[0]):
        is_clear = item is not None and not item.left < x < item.right
        if not bands or bands[-1][0] != is_clear:
            bands.append((is_clear, []))
        bands[-1][1].extend([item] if item else [])
    parted = []
    for is_clear, band in bands:
        first = [item for item in band if item.left < x]
        both = _heights(first) & _heights([item for item in band if item.left >= x])
        # Short lines and centred formulas may come before the columns begin.
        lead = sum(item.top < 4 * min(both) - _LEAD_POINTS for item in band) if both else 0
        lead *= bool(lead and first[0].top <= band[lead - 1].top)
        parted += [(False, band[:lead]), (is_clear, band[lead:])]
    return [band for band in parted if band[1]]


def _is_split(band: list[Item], start: float, is_known: bool, rules: list[Rule]) -> bool:
    """Columns of prose have full lines. A table's have short ones, level with each other."""
    first = [item for item in band if item.left < start - 3]
    second = [item for item in band if item.left >= start - 3]
    if not _heights(first) & _heights(second):  # one is over the other, as a centred title is
        return False
    left = min(item.left for item in first)
    width, reach = start - left, max(item.right for item in second) - start
    full, beside = _full_lines(first, left, width), _full_lines(second, start, width)
    for side, other in ((first, second), (second, first)):
        if _heights([item for item in side if isinstance(item, Table)]) & _heights(other):
            return True
    tops = {round(item.top) + near for item in second for near in (-1, 0, 1)}
    is_level = sum(round(item.top) in tops for item in first) > 0.7 * len(first)
    if is_known:
        ruled = {one.start < start - 3 for one in rules if band[0].top < one.at < band[-1].top}
        heads = {side[0].text for side in (first, second) if isinstance(side[0], Line)}
        return bool(full or not is_level or len(ruled) == 2 or len(heads) == 1)
    own = [item for item in second if item.left < start + 0.9 * width]
    rows = len({round(item.top) for item in first if item.bottom > second[0].top})
    rows_beside = len({round(item.top) for item in own})
    if full >= _FULL_LINES and 2 * full > rows and 2 * beside > rows_beside:
        return True
    is_half = 0.6 * width < reach < width
    is_prose = max(full, beside) >= _FULL_LINES and min(full, beside) > 0
    return is_half and is_prose and (not is_level or 2 * (full + beside) > len(band))


def _heights(items: list[Item]) -> set[int]:
    return {y for item in items for y in range(int(item.top) // 4, int(item.bottom) // 4)}


def _full_lines(items: list[Item], left: float, width: float) -> int:
    """How many begin at the column's edge and fill most of it."""
    return sum(
        isinstance(item, Line)
        and item.left < left + 3
        and item.right - left > max(0.72 * width, _NARROWEST_EMS * item.size)
        for item in items
    )
