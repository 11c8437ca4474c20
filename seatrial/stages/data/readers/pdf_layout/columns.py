"""Puts a page's lines and tables in reading order, a column after another."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from seatrial.stages.data.readers.pdf_layout.lines import Line
from seatrial.stages.data.readers.pdf_layout.pages import Rule
from seatrial.stages.data.readers.pdf_layout.tables import Table

Item = Line | Table

_MOST_TRIED, _MOST_DEPTH = 12, 6
_NARROWEST_EMS, _FULL_LINES = 8, 3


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
        verdicts = [is_clear and _is_split(band, start, is_known) for is_clear, band in bands]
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
    return [band for band in bands if band[1]]


def _is_split(band: list[Item], start: float, is_known: bool) -> bool:
    """Columns of prose have full lines. A table's have short ones, level with each other."""
    first = [item for item in band if item.left < start - 3]
    second = [item for item in band if item.left >= start - 3]
    if not (first and second):
        return False
    width = start - min(item.left for item in first)
    full, full_beside = (
        sum(
            isinstance(item, Line)
            and item.right - item.left > max(0.72 * width, _NARROWEST_EMS * item.size)
            for item in side
        )
        for side in (first, second)
    )
    tops = {round(item.top) + near for item in second for near in (-1, 0, 1)}
    is_level = sum(round(item.top) in tops for item in first) > 0.7 * len(first)
    reach = max(item.right for item in second) - start
    if full >= _FULL_LINES and reach > 0.6 * width and (full_beside or not is_level):
        return True
    has_table = any(isinstance(item, Table) for item in band)
    if is_known:
        return bool(full or has_table or not is_level)
    is_half = 0.75 * width < reach < width
    return has_table or (is_half and full_beside >= _FULL_LINES and not is_level and full > 0)
