"""The sheets of a workbook, .xlsx or .xls, with each cell as it is shown."""

import datetime
import io
import re
import warnings
import zipfile
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import ROUND_HALF_UP, Decimal, localcontext
from fractions import Fraction
from pathlib import Path
from typing import IO, Any
from xml.etree.ElementTree import iterparse

from seatrial.core.errors import BadInput
from seatrial.core.installed import require
from seatrial.core.messages import tr
from seatrial.files.rows import Line

XLS_MAGIC, ZIP_MAGIC = b"\xd0\xcf\x11\xe0", b"PK\x03\x04"
_PLAIN_FORMAT = re.compile(r'(#,##)?(0+)(?:\.(0+))?(%?)(?:"([^"]*)"|\\(\w))?')
_FRACTION_FORMAT = re.compile(r"([#0]\\? )?\?+/(\?{1,4})")
_ERRORS = ("#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!")
_UNCOMPUTED = object()

_Cell = tuple[Any, str]
"""A value, and its number format."""


@dataclass
class Sheet:
    name: str
    is_hidden: bool
    rows: dict[int, list[_Cell]] = field(default_factory=dict)
    """Those that are not blank, by number."""
    hidden_rows: set[int] = field(default_factory=set)
    merged: list[tuple[int, int, int]] = field(default_factory=list)
    """The column, from 0, and the first and last row of each range that spans rows."""

    def fill_merged(self) -> set[int]:
        """A cell merged down holds for each of its rows. Gives the rows that were filled in."""
        numbers, filled = sorted(self.rows), set()
        for column, first, last in self.merged:
            top = self.rows.get(first, [])[column : column + 1]
            for number in numbers[bisect_left(numbers, first + 1) : bisect_right(numbers, last)]:
                if top and top[0][0] not in (None, ""):
                    self.put(number, column, top[0])
                    filled.add(number)
        return filled

    def put(self, number: int, column: int, cell: _Cell) -> None:
        row = self.rows.setdefault(number, [])
        row += [(None, "")] * (column + 1 - len(row))
        row[column] = cell

    def lines(self, place: str, keep_dates: bool) -> list[Line]:
        width, lines = max(map(len, self.rows.values()), default=0), []
        for number, row in sorted(self.rows.items()):
            cells = [_held(*cell) if keep_dates else _shown(*cell) for cell in row]
            lost = {
                column: error
                for column, (value, _) in enumerate(row)
                if (error := _loss(value, place, number, column, keep_dates))
            }
            lines.append(Line(number, cells + [""] * (width - len(cells)), lost=lost))
        return lines


def sheets_of(path: Path, content: bytes) -> list[Sheet]:
    """Those that are not blank."""
    is_old = content.startswith(XLS_MAGIC)
    require(str(path), "xlrd" if is_old else "openpyxl")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return [one for one in (_xls if is_old else _xlsx)(content) if one.rows]
    except Exception as error:  # zipfile's, the XML parser's, or the library's own
        raise unreadable(path, error) from None


def unreadable(path: Path, error: Exception) -> BadInput:
    return BadInput("{} cannot be read as a workbook: {}. Save it again as .xlsx.", path, error)


def _filled(row: list[_Cell]) -> list[_Cell]:
    while row and (row[-1][0] is None or not str(row[-1][0]).strip()):
        row.pop()
    return row


def _xlsx(content: bytes) -> Iterator[Sheet]:
    import openpyxl

    archive = zipfile.ZipFile(io.BytesIO(content))
    book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
    parts = (archive.read(name) for name in archive.namelist() if name.endswith("workbook.xml"))
    is_uncomputed = b'fullCalcOnLoad="1"' in next(parts, b"")
    for source in book.worksheets:
        sheet = Sheet(source.title, source.sheet_state != "visible")
        source.reset_dimensions()  # some programs write wrong ones
        for number, cells in enumerate(source.iter_rows(), 1):
            if row := _filled([(cell.value, cell.number_format or "") for cell in cells]):
                sheet.rows[number] = row
        with archive.open(source._worksheet_path) as xml:
            _read_layout(xml, sheet, is_uncomputed)
        yield sheet


def _read_layout(xml: IO[bytes], sheet: Sheet, is_uncomputed: bool) -> None:
    """What openpyxl's streaming reader does not tell."""
    from openpyxl.utils.cell import coordinate_to_tuple, range_boundaries

    for _, element in iterparse(xml):
        space, _, tag = element.tag.rpartition("}")
        if tag == "c" and element.find(space + "}f") is not None and element.get("r"):
            value = element.findtext(space + "}v")
            # XlsxWriter stores 0 for every formula, and asks to have them computed on opening.
            if (not value and element.get("t") != "str") or (value == "0" and is_uncomputed):
                number, column = coordinate_to_tuple(element.get("r"))
                sheet.put(number, column - 1, (_UNCOMPUTED, ""))
        elif tag == "row":
            if element.get("hidden") in ("1", "true"):
                sheet.hidden_rows.add(int(element.get("r", 0)))
            element.clear()
        elif tag == "mergeCell":
            column, first, _, last = range_boundaries(element.get("ref"))
            if column and first and last > first:
                sheet.merged.append((column - 1, first, last))


def _xls(content: bytes) -> Iterator[Sheet]:
    import xlrd

    book = xlrd.open_workbook(
        file_contents=content, formatting_info=True, ragged_rows=True, logfile=io.StringIO()
    )

    def cell_of(cell: Any) -> _Cell:
        value, form = cell.value, book.format_map.get(book.xf_list[cell.xf_index].format_key)
        if cell.ctype == xlrd.XL_CELL_DATE:
            is_span = form and "[h" in form.format_str.lower()
            value = datetime.timedelta(value) if is_span else value
            value = value if is_span else xlrd.xldate_as_datetime(value, book.datemode)
        elif cell.ctype == xlrd.XL_CELL_BOOLEAN:
            value = bool(value)
        elif cell.ctype == xlrd.XL_CELL_ERROR:
            value = xlrd.error_text_from_code[value]
        elif cell.ctype == xlrd.XL_CELL_NUMBER and value.is_integer() and abs(value) < 1e15:
            value = int(value)
        return value, form.format_str if form else ""

    for source in book.sheets():
        sheet = Sheet(source.name, bool(source.visibility))
        for number, cells in enumerate(source.get_rows(), 1):
            if row := _filled([*map(cell_of, cells)]):
                sheet.rows[number] = row
        sheet.hidden_rows = {n + 1 for n, row in source.rowinfo_map.items() if row.hidden}
        sheet.merged = [(left, top + 1, end) for top, end, left, _ in source.merged_cells]
        yield sheet


def _loss(value: Any, place: str, number: int, column: int, keep_dates: bool) -> BadInput | None:
    is_date = isinstance(value, datetime.date | datetime.time | datetime.timedelta)
    if not (value is _UNCOMPUTED or value in _ERRORS or (is_date and not keep_dates)):
        return None
    letters, rest = "", column + 1
    while rest:
        rest, letter = divmod(rest - 1, 26)
        letters = chr(ord("A") + letter) + letters
    where, cell = tr("{}, line {}", place, number), f"{letters}{number}"
    if is_date:
        return BadInput(
            "{}: the spreadsheet has made a date or a time of cell {}, so what was typed is lost. "
            "Format the cell as text, and type it again.",
            where,
            cell,
        )
    return BadInput(
        "{}: cell {} is a formula with no value. Open the workbook, correct it and save it.",
        where,
        cell,
    )


def _held(value: Any, number_format: str) -> str:
    """With all its digits, and with the unit that its format shows."""
    if isinstance(value, datetime.timedelta):
        return f"{value.total_seconds()} s"
    if type(value) in (int, float) and (
        form := _PLAIN_FORMAT.fullmatch(number_format.rstrip("_ )"))
    ):
        return f"{value * 100:.15g}%" if form[4] else f"{value}{form[5] or form[6] or ''}"
    return "" if value is None else "=" if value is _UNCOMPUTED else str(value)


def _shown(value: Any, number_format: str) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if not isinstance(value, int | float):
        return _held(value, number_format)
    if form := _FRACTION_FORMAT.fullmatch(number_format):  # a spreadsheet's own, for a typed 1/3
        size = Fraction(f"{abs(value):.15g}").limit_denominator(10 ** len(form[2]) - 1)
        ones, part = divmod(size, 1) if form[1] else (0, size)
        return "-" * (value < 0) + (" ".join(str(x) for x in (ones, part) if x) or "0")
    if not (form := _PLAIN_FORMAT.fullmatch(number_format.rstrip("_ )"))):
        return str(value) if isinstance(value, int) else f"{value:.15g}"
    grouped, whole, decimals, percent, *unit = form.groups(default="")
    width = len(whole) + len(decimals) + bool(decimals)
    with localcontext() as context:
        context.rounding = ROUND_HALF_UP  # as spreadsheets do, where Python would show 2.5 as 2
        number = Decimal(f"{value * (100 if percent else 1):.15g}")
        digits = f"{number:0{width}{',' * bool(grouped)}.{len(decimals)}f}"
    return digits + percent + "".join(unit)
