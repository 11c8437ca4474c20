"""What PDFium finds on a page: runs of text, ruled lines, and the cells of tagged tables.

Lengths are in points, and y grows downward.
"""

import ctypes
import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import pypdfium2.raw as pdfium

_MONOSPACED = re.compile(rb"mono|courier|consol|menlo|cmtt|sftt|typewriter", re.IGNORECASE)
# PDFium gives these for a hyphen at a line's end.
_HYPHENS = (0x02, 0xFFFE, 0xAD)
_STRETCHING = frozenset("()[]{}|∑∏∫√⟨⟩\ufffd")
_THICKEST_RULE, _SAME_RULE = 3.0, 1.5
_MOST_SHAPES, _MOST_SEGMENTS = 20_000, 2_000
_MOST_DEPTH, _MOST_SPAN, _FEW_CHILDREN = 48, 64, 256


class Cell(NamedTuple):
    table: tuple[int, ...]
    """Its place in the tree of tags, which is the same on every page."""
    row: tuple[int, ...]
    column: int
    is_wide: bool


@dataclass(slots=True)
class Run:
    """Characters of one size, side by side on one baseline."""

    text: str
    left: float
    right: float
    baseline: float
    size: float
    is_code: bool = False
    cell: Cell | None = None
    turn: int = 0
    """In degrees."""

    @property
    def middle(self) -> float:
        return self.baseline - 0.3 * self.size


class Rule(NamedTuple):
    at: float
    start: float
    stop: float


@dataclass
class Page:
    runs: list[Run]
    slanted: list[Run]
    """At another angle than most: a watermark, or a stamp in the margin."""
    top: float
    bottom: float
    width: float
    has_picture: bool = False
    across: list[Rule] = field(default_factory=list)
    down: list[Rule] = field(default_factory=list)
    shades: list[Rule] = field(default_factory=list)
    """The upper and lower edges of shaded boxes."""


def read_page(page: Any, tags: "Tags") -> Page:
    text = page.get_textpage()
    runs = list(_runs(text.raw, tags.cells(page)))
    text.close()
    turns = Counter[int]()
    for run in runs:
        turns[run.turn] += len(run.text)
    turn = max(turns, key=turns.__getitem__, default=0)
    left, top, right, bottom = _turned(turn, *page.get_bbox())
    # What lies off the page is not seen.
    shown = [one.turn == turn and top - 9 < one.baseline < bottom + 9 for one in runs]
    upright, slanted = (
        [one for one, seen in zip(runs, shown, strict=True) if seen is same]
        for same in (True, False)
    )
    found = Page(upright, slanted, top, bottom, right - left)
    _add_shapes(found, page, turn)
    found.across, found.down, found.shades = map(_joined, (found.across, found.down, found.shades))
    return found


def _turned(turn: int, x0: float, y0: float, x1: float, y1: float) -> tuple[float, ...]:
    """A box, as one sees it who holds the page so that text at that angle is level."""
    if not turn:
        return x0, -y1, x1, -y0
    cos, sin = math.cos(math.radians(turn)), math.sin(math.radians(turn))
    xs = sorted((x0 * cos + y0 * sin, x1 * cos + y1 * sin))
    ys = sorted((x0 * sin - y0 * cos, x1 * sin - y1 * cos))
    return xs[0], ys[0], xs[1], ys[1]


def _runs(text: Any, cells: dict[int, Cell]) -> Iterator[Run]:
    box, matrix, name = pdfium.FS_RECTF(), pdfium.FS_MATRIX(), ctypes.create_string_buffer(128)
    x, y = ctypes.c_double(), ctypes.c_double()
    run, latest, is_spaced = None, b"", False
    size, baseline, turn, cell = 1.0, 0.0, 0, None
    for index in range(pdfium.FPDFText_CountChars(text)):
        code = pdfium.FPDFText_GetUnicode(text, index)
        if code in (32, 160, 9, 10, 13):
            is_spaced |= not pdfium.FPDFText_IsGenerated(text, index)
            continue
        char = "-" if code in _HYPHENS else chr(code) if 32 < code < 0x110000 else "\ufffd"
        owner = pdfium.FPDFText_GetTextObject(text, index)
        if (address := bytes(owner)) != latest:
            latest = address
            pdfium.FPDFText_GetMatrix(text, index, matrix)
            pdfium.FPDFText_GetCharOrigin(text, index, x, y)
            scale = math.sqrt(abs(matrix.a * matrix.d - matrix.b * matrix.c))
            size = max(1.0, abs(pdfium.FPDFText_GetFontSize(text, index)) * scale)
            turn = round(math.degrees(math.atan2(matrix.b, matrix.a)) / 10) * 10 % 360
            baseline = _turned(turn, x.value, y.value, x.value, y.value)[1]
            cell = cells.get(pdfium.FPDFPageObj_GetMarkedContentID(owner)) if cells else None
        pdfium.FPDFText_GetLooseCharBox(text, index, box)
        left, _, right, _ = _turned(turn, box.left, box.bottom, box.right, box.top)
        level = _axis(text, index, size, baseline) if char in _STRETCHING and not turn else baseline
        if (
            run
            and (run.turn, run.cell) == (turn, cell)
            and abs(run.baseline - level) + abs(run.size - size) < 0.08 * size
            and run.left - 0.1 <= left < run.right + (1.2 if is_spaced else 0.15) * size
        ):
            run.text += " " * is_spaced + char
            run.right = max(run.right, right)
        else:
            if run:
                yield run
            pdfium.FPDFText_GetFontInfo(text, index, name, len(name), None)
            is_code = char.isascii() and bool(_MONOSPACED.search(name.value))
            run = Run(" " * is_spaced + char, left, right, level, size, is_code, cell, turn)
        is_spaced = False
    if run:
        yield run


def _axis(text: Any, index: int, size: float, baseline: float) -> float:
    """The baseline of a bracket's or a sum's formula. A tall one is hung from somewhere else."""
    left, right, low, high = (ctypes.c_double() for _ in range(4))
    pdfium.FPDFText_GetCharBox(text, index, left, right, low, high)
    centred = 0.27 * size - (low.value + high.value) / 2
    return centred if abs(centred - baseline) > 0.2 * size else baseline


def _add_shapes(found: Page, page: Any, turn: int) -> None:
    kinds = (pdfium.FPDF_PAGEOBJ_PATH, pdfium.FPDF_PAGEOBJ_IMAGE)
    fill, stroke = ctypes.c_int(), ctypes.c_int()
    for _, (shape, outer) in zip(range(_MOST_SHAPES), _objects(page), strict=False):
        if (kind := pdfium.FPDFPageObj_GetType(shape)) not in kinds:
            continue
        if kind == pdfium.FPDF_PAGEOBJ_IMAGE:
            found.has_picture = True
            continue
        pdfium.FPDFPath_GetDrawMode(shape, fill, stroke)
        for points in _outlines(shape, outer):
            for part in pairwise(points) if stroke.value else [points]:
                xs, ys = zip(*part, strict=True)
                left, top, right, bottom = _turned(turn, min(xs), min(ys), max(xs), max(ys))
                if bottom - top <= _THICKEST_RULE < right - left:
                    found.across.append(Rule((top + bottom) / 2, left, right))
                elif right - left <= _THICKEST_RULE < bottom - top:
                    found.down.append(Rule((left + right) / 2, top, bottom))
                elif not stroke.value and len(points) <= 5 and bottom - top > _THICKEST_RULE:
                    found.shades += [Rule(top, left, right), Rule(bottom, left, right)]


def _objects(page: Any) -> Iterator[tuple[Any, list[Any]]]:
    """Each with the matrices of the forms that hold it, from the innermost."""
    count = pdfium.FPDFPage_CountObjects(page.raw)
    waiting: list[Any] = [(pdfium.FPDFPage_GetObject(page.raw, n), []) for n in range(count)]
    while waiting:
        shape, outer = waiting.pop()
        if (kind := pdfium.FPDFPageObj_GetType(shape)) == pdfium.FPDF_PAGEOBJ_FORM:
            pdfium.FPDFPageObj_GetMatrix(shape, matrix := pdfium.FS_MATRIX())
            inner = range(pdfium.FPDFFormObj_CountObjects(shape))
            waiting += [(pdfium.FPDFFormObj_GetObject(shape, n), [matrix, *outer]) for n in inner]
        elif kind != pdfium.FPDF_PAGEOBJ_TEXT:
            yield shape, outer


def _outlines(shape: Any, outer: list[Any]) -> list[list[tuple[float, float]]]:
    pdfium.FPDFPageObj_GetMatrix(shape, own := pdfium.FS_MATRIX())
    outlines: list[list[tuple[float, float]]] = [[]]
    at_x, at_y = ctypes.c_float(), ctypes.c_float()
    for number in range(min(_MOST_SEGMENTS, pdfium.FPDFPath_CountSegments(shape))):
        segment = pdfium.FPDFPath_GetPathSegment(shape, number)
        pdfium.FPDFPathSegment_GetPoint(segment, at_x, at_y)
        x, y = at_x.value, at_y.value
        for m in (own, *outer):
            x, y = m.a * x + m.c * y + m.e, m.b * x + m.d * y + m.f
        if pdfium.FPDFPathSegment_GetType(segment) == pdfium.FPDF_SEGMENT_MOVETO:
            outlines.append([])
        outlines[-1].append((x, y))
    return [points for points in outlines if len(points) > 1]


def _joined(rules: list[Rule]) -> list[Rule]:
    """A table's borders are often drawn a cell at a time."""
    levels: list[list[Rule]] = []
    for rule in sorted(rules):
        if not levels or rule.at - levels[-1][0].at > _SAME_RULE:
            levels.append([])
        levels[-1].append(rule)
    joined = []
    for level in levels:
        first, *rest = sorted(level, key=lambda rule: rule.start)
        joined.append(first)
        for rule in rest:
            if rule.start <= joined[-1].stop + _THICKEST_RULE:
                joined[-1] = joined[-1]._replace(stop=max(rule.stop, joined[-1].stop))
            else:
                joined.append(rule)
    return sorted(joined)


class Tags:
    """The tables in the tree of tags that Word and browsers write, a page after another."""

    def __init__(self) -> None:
        self._reached: dict[tuple[int, ...], int] = {}
        self._name = ctypes.create_string_buffer(64)

    def cells(self, page: Any) -> dict[int, Cell]:
        """By the id of their marked content."""
        found: dict[int, Cell] = {}
        if tree := pdfium.FPDF_StructTree_GetForPage(page.raw):
            for number in range(pdfium.FPDF_StructTree_CountChildren(tree)):
                if element := pdfium.FPDF_StructTree_GetChildAtIndex(tree, number):
                    self._search(element, (number,), found)
            pdfium.FPDF_StructTree_Close(tree)
        return found

    def _kind(self, element: Any) -> str:
        size = pdfium.FPDF_StructElement_GetType(element, self._name, len(self._name))
        return self._name.raw[: max(0, size - 2)].decode("utf-16-le", "replace")

    def _children(self, element: Any, path: tuple[int, ...]) -> Iterator[tuple[int, Any]]:
        """Those on this page. A book's are sought from where the last page's ended."""
        count, latest = pdfium.FPDF_StructElement_CountChildren(element), None
        for number in range(max(0, self._reached.get(path, 0) - _FEW_CHILDREN), count):
            if child := pdfium.FPDF_StructElement_GetChildAtIndex(element, number):
                if (latest := number) > _FEW_CHILDREN:
                    self._reached[path] = number
                yield number, child
            elif latest is not None and number - latest > _FEW_CHILDREN:
                return

    def _search(self, element: Any, path: tuple[int, ...], found: dict[int, Cell]) -> None:
        if self._kind(element) == "Table":
            self._add_table(element, path, found)
        elif len(path) < _MOST_DEPTH:
            for number, child in self._children(element, path):
                self._search(child, (*path, number), found)

    def _add_table(self, table: Any, path: tuple[int, ...], found: dict[int, Cell]) -> None:
        rows: list[Any] = []
        for number, child in self._children(table, path):
            inner = self._children(child, (*path, number))
            is_row = self._kind(child) == "TR"
            rows += [((number,), child)] if is_row else [((number, n), one) for n, one in inner]
        taken: set[tuple[int, int]] = set()
        for row, (place, element) in enumerate(one for one in rows if self._kind(one[1]) == "TR"):
            column = 0
            for number in range(pdfium.FPDF_StructElement_CountChildren(element)):
                if pdfium.FPDF_StructElement_GetChildMarkedContentID(element, number) >= 0:
                    continue  # the row's own background
                while (row, column) in taken:
                    column += 1
                cell = pdfium.FPDF_StructElement_GetChildAtIndex(element, number)
                high, wide = (_span(cell, name) if cell else 1 for name in (b"RowSpan", b"ColSpan"))
                taken |= {(row + i, column + j) for i in range(high) for j in range(wide)}
                if cell:
                    found |= dict.fromkeys(_contents(cell, 0), Cell(path, place, column, wide > 1))


def _span(cell: Any, name: bytes) -> int:
    number = ctypes.c_float()
    for index in range(pdfium.FPDF_StructElement_GetAttributeCount(cell)):
        attributes = pdfium.FPDF_StructElement_GetAttributeAtIndex(cell, index)
        value = pdfium.FPDF_StructElement_Attr_GetValue(attributes, name)
        if value and pdfium.FPDF_StructElement_Attr_GetNumberValue(value, number):
            return max(1, min(_MOST_SPAN, int(number.value)))
    return 1


def _contents(element: Any, depth: int) -> Iterator[int]:
    for number in range(pdfium.FPDF_StructElement_CountChildren(element)):
        if (own := pdfium.FPDF_StructElement_GetChildMarkedContentID(element, number)) >= 0:
            yield own
        elif depth < _MOST_DEPTH and (
            child := pdfium.FPDF_StructElement_GetChildAtIndex(element, number)
        ):
            yield from _contents(child, depth + 1)
