"""The one reader of users' tables: delimited text, workbooks, JSON and Parquet. Cells stay text."""

import csv
import datetime
import io
import json
import re
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any

from seatrial.core.errors import BadInput
from seatrial.core.installed import require
from seatrial.core.messages import ngettext, tr
from seatrial.core.text import DAMAGE, NotText, read_text
from seatrial.files.audit import Audit
from seatrial.files.names import Columns, column_name

MAX_TABLE_MIB = 256
TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".json", ".jsonl", ".parquet")
SEPARATORS = ",;\t|"
_HEADER_WITHIN_ROWS, _HEADER_WITHIN_CHARS = 20, 2**14
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")

MAX_UNPACKED_MIB = 1024
_PLAIN_FORMAT = re.compile(r"(#,##)?(0+)(?:\.(0+))?(%?)")


@dataclass(frozen=True)
class Row:
    where: str
    """The file and line, for messages."""
    cells: dict[str, str]
    """By column name, in lower case."""
    nested: dict[str, Any] = field(default_factory=dict)
    """The fields that hold lists or objects."""


def read_table(
    path: Path,
    required: Sequence[str],
    other_names: Mapping[str, str] | None = None,
    headless: Sequence[str] | None = None,
    keep_line_ends: bool = False,
    keep_dates: bool = False,
    audit: Audit | None = None,
) -> list[Row]:
    """The rows below the first line that names every required column.

    A table with no such line has the columns `headless`. JSON and Parquet need no header. With
    `keep_dates`, a workbook's dates come as ISO text, and its numbers with all their digits.
    Without an `audit` a bad row refuses the table.
    """

    def names_of(cells: Iterable[str]) -> list[str]:
        return [*renamed(tuple(cells))]

    @lru_cache(maxsize=64)  # JSON repeats its names in every record
    def renamed(cells: tuple[str, ...]) -> list[str]:
        if isinstance(other_names, Columns):
            return other_names.renamed(cells)
        names = [*map(column_name, cells)]
        for old, new in (other_names or {}).items():  # of several for one column, the first wins
            if old in names and new not in names:
                names = [new if name == old else name for name in names]
        return names

    suffix = path.suffix.lower()
    text = _text_of(path, suffix in (".xlsx", ".parquet"), keep_line_ends)
    if suffix in (".json", ".jsonl", ".parquet"):
        found = parquet_records(path) if suffix == ".parquet" else json_records(path, text)
        return [_row_of(where, record, names_of) for where, record in found]

    wanted = {*map(column_name, required)}

    def header_line(separator: str) -> str:
        for line in text[:_HEADER_WITHIN_CHARS].splitlines():
            if wanted <= set(names_of(cell.strip(' "') for cell in line.split(separator))):
                return line
        return ""

    def readings() -> Iterator[Iterator[tuple[int, list[str]]]]:
        if suffix == ".xlsx":
            return iter([workbook_rows(path, keep_dates)])
        return (_records(path, text, s, is_spaced(header_line(s), s)) for s in SEPARATORS)

    for records in readings():
        with suppress(StopIteration, BadInput):
            first = islice(records, _HEADER_WITHIN_ROWS)
            header = next(names for _, cells in first if wanted <= set(names := names_of(cells)))
            break
    else:
        header = [name.lower() for name in headless or ()]
        if not (body := headless and _body(readings, len(header))):
            raise BadInput(
                "{} has no header with the columns {}. Add one.", path, ", ".join(required)
            )
        records = body
    return list(_rows(path, header, records))


def is_spaced(header: str, separator: str) -> bool:
    """If a header has a space after its separators, that space is no part of any cell."""
    names = re.sub('"[^"]*"', "name", header).split(separator)
    return any(name.startswith(" ") and name.strip() for name in names[1:])


def as_typed(value: object) -> str:
    """A JSON or Parquet value as text."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def _text_of(path: Path, is_binary: bool, keep_line_ends: bool) -> str:
    try:
        if path.stat().st_size > MAX_TABLE_MIB * 2**20:
            raise BadInput("{} is larger than {} MiB. Split it.", path, MAX_TABLE_MIB)
        text = "" if is_binary else read_text(path, keep_line_ends)
    except OSError as error:
        raise BadInput("{} cannot be read: {}.", path, error.strerror) from None
    except NotText as error:
        raise BadInput("{} cannot be read: {}. Save it as UTF-8 CSV.", path, error) from None
    if DAMAGE in text:
        line = text.count("\n", 0, text.index(DAMAGE)) + 1
        raise BadInput(
            "{}, line {} has a damaged character. Retype it, and save as UTF-8.", path, line
        )
    return text


def _body(
    readings: Callable[[], Iterator[Iterator[tuple[int, list[str]]]]], columns: int
) -> Iterator[tuple[int, list[str]]] | None:
    """A headless table's rows, under the separator that gives the most full ones."""

    def full_rows(records: Iterator[tuple[int, list[str]]]) -> int:
        count = 0
        with suppress(BadInput):  # a broken row is named when it is read for good
            for _, cells in islice(records, _HEADER_WITHIN_ROWS):
                count += len(cells) >= columns and not any(cells[columns:])
        return count

    def is_title(record: tuple[int, list[str]]) -> bool:
        first, *others = [cell for cell in record[1] if cell]
        return not others and max(map(first.count, SEPARATORS)) < columns - 1

    counts = [*map(full_rows, readings())]
    best = next(islice(readings(), counts.index(max(counts)), None))
    return dropwhile(is_title, best) if max(counts) else None


def _row_of(where: str, record: object, names_of: Callable[[Iterable[str]], list[str]]) -> Row:
    if not isinstance(record, dict):
        raise BadInput("{} is not an object with named fields.", where)
    if _HALF_A_CHARACTER.search(json.dumps(record, ensure_ascii=False, default=str)):
        raise BadInput("{} has half of a character, such as \\ud83d. Remove it.", where)
    named = zip(names_of(record), record.values(), strict=True)
    fields = {name: value for name, value in named if value is not None}
    nested = {name: value for name, value in fields.items() if isinstance(value, list | dict)}
    cells = {name: as_typed(value) for name, value in fields.items() if name not in nested}
    return Row(where, cells, nested)


def _records(
    path: Path, text: str, separator: str, spaced: bool
) -> Iterator[tuple[int, list[str]]]:
    """The records that are not blank, each with the line on which it begins."""
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=separator, strict=True, skipinitialspace=spaced
    )
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise BadInput("{}, line {}: {}. Check that row's quotes.", path, line, error) from None


def _rows(path: Path, header: list[str], records: Iterator[tuple[int, list[str]]]) -> Iterator[Row]:
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise BadInput("{} has two columns named {}. Rename one.", path, twice[0])
    named = max(position for position, name in enumerate(header, 1) if name)
    for line, cells in records:
        where = tr("{}, line {}", path, line)
        if len(cells) < named or any(cell.strip() for cell in cells[len(header) :]):
            raise BadInput(
                ngettext(
                    "{} has {} cell, and the header has {}. Add what is missing, or quote a cell "
                    "that holds the separator.",
                    "{} has {} cells, and the header has {}. Add what is missing, or quote a cell "
                    "that holds the separator.",
                    len(cells),
                    where,
                    len(cells),
                    len(header),
                )
            )
        if [cell.strip().lower() for cell in cells] != header:
            yield Row(where, dict(zip(header, cells, strict=False)))


def workbook_rows(path: Path, keep_dates: bool = False) -> Iterator[tuple[int, list[str]]]:
    """The rows of the first sheet that has any, each cell as it is shown."""
    require(str(path), "openpyxl")
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            check_unpacked_size(path, sum(entry.file_size for entry in archive.infolist()))
        with warnings.catch_warnings(), path.open("rb") as file:
            warnings.simplefilter("ignore")
            sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
            filled = (list(_sheet_rows(path, sheet, keep_dates)) for sheet in sheets)
            rows = next(filter(None, filled), [])
    except BadInput:
        raise
    except Exception as error:  # zipfile's, the XML parser's, or openpyxl's own
        raise BadInput(
            "{} cannot be read as a workbook: {}. Save it again as .xlsx.", path, error
        ) from None
    width = max((len(cells) for _, cells in rows), default=0)
    return ((number, cells + [""] * (width - len(cells))) for number, cells in rows)


def json_records(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    """An array of objects, or one object a line. Numbers stay as they were typed."""

    def parsed(document: str, first_line: int) -> Any:
        try:
            return json.loads(document, parse_float=str, parse_int=str, parse_constant=str)
        except json.JSONDecodeError as error:
            raise BadInput(
                "{}, line {} is not JSON: {}.", path, first_line + error.lineno - 1, error.msg
            ) from None
        except RecursionError:
            raise BadInput("{}, line {} is nested too deeply.", path, first_line) from None

    if text.lstrip().startswith("["):
        return ((tr("{}, record {}", path, n), one) for n, one in enumerate(parsed(text, 1), 1))
    lines = enumerate(text.split("\n"), 1)
    return ((tr("{}, line {}", path, n), parsed(line, n)) for n, line in lines if line.strip())


def parquet_records(path: Path) -> Iterator[tuple[str, Any]]:
    require(str(path), "pyarrow")
    import pyarrow
    import pyarrow.parquet

    try:
        with path.open("rb") as opened:
            file = pyarrow.parquet.ParquetFile(opened)
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            check_unpacked_size(path, sum(group.total_byte_size for group in groups))
            records = file.read().to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise BadInput("{} cannot be read as Parquet: {}", path, error) from None
    return ((tr("{}, record {}", path, n), one) for n, one in enumerate(records, 1))


def check_unpacked_size(path: Path, size: int) -> None:
    if size > MAX_UNPACKED_MIB * 2**20:
        raise BadInput("{} unpacks to more than {} MiB. Split it.", path, MAX_UNPACKED_MIB)


def _sheet_rows(path: Path, sheet: Any, keep_dates: bool) -> Iterator[tuple[int, list[str]]]:
    sheet.reset_dimensions()  # some programs write wrong ones
    for number, row in enumerate(sheet.iter_rows(), 1):
        if any(cell.value is not None and str(cell.value).strip() for cell in row):
            where = tr("{}, line {}", path, number)
            yield number, [_held(cell) if keep_dates else _shown(cell, where) for cell in row]


def _held(cell: Any) -> str:
    if isinstance(cell.value, datetime.timedelta):
        return f"{cell.value.total_seconds()} s"
    return "" if cell.value is None else str(cell.value)


def _shown(cell: Any, where: str) -> str:
    value = cell.value
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        raise BadInput(
            "{}: the spreadsheet has made a date or a time of cell {}, so what was typed is lost. "
            "Format the cell as text, and type it again.",
            where,
            cell.coordinate,
        )
    if isinstance(value, bool):
        return str(value).upper()
    if not isinstance(value, int | float):
        return "" if value is None else str(value)
    if not (form := _PLAIN_FORMAT.fullmatch(cell.number_format.rstrip("_ )"))):
        return str(value) if isinstance(value, int) else f"{value:.15g}"
    grouped, whole, decimals, percent = form.groups(default="")
    width = len(whole) + len(decimals) + bool(decimals)
    return (
        f"{value * (100 if percent else 1):0{width}{',' * bool(grouped)}.{len(decimals)}f}{percent}"
    )
