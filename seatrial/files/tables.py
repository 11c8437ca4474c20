"""The one reader of users' tables: delimited text, workbooks, JSON and Parquet. Cells stay text."""

import gzip
import io
import json
import math
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

from seatrial.core.errors import BadInput
from seatrial.core.installed import require
from seatrial.core.messages import ngettext, tr
from seatrial.core.text import DAMAGE, NotText, decoded
from seatrial.files.audit import Audit
from seatrial.files.delimited import SEPARATORS, Delimited, is_spaced
from seatrial.files.json_tables import json_entries, key_twice
from seatrial.files.names import Columns, column_name
from seatrial.files.rows import HALF_A_CHARACTER, Line, Numeral, Row, as_typed, note_unused
from seatrial.files.workbooks import XLS_MAGIC, ZIP_MAGIC, Sheet, sheets_of, unreadable

__all__ = ["SEPARATORS", "Row", "as_typed", "column_name", "is_spaced", "note_unused", "read_table"]

MAX_TABLE_MIB, MAX_UNPACKED_MIB = 256, 1024
TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xls", ".json", ".jsonl", ".ndjson", ".parquet")
_NOT_READ = (
    *(".ods", ".xlsb", ".numbers", ".et", ".doc", ".docx", ".pdf", ".arrow", ".feather"),
    *(".zip", ".7z", ".rar", ".tar", ".zst", ".bz2", ".xz", ".pkl", ".pickle"),
)
_HEADER_WITHIN_ROWS, _HEADER_WITHIN_CHARS = 20, 2**14
_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')


class NoHeader(BadInput):
    """No line names the required columns. A reader may try others."""


def table_suffix(path: Path) -> str:
    """In lower case, and of what is inside a `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_table(
    path: Path,
    required: Sequence[str],
    other_names: Mapping[str, str] | None = None,
    headless: Sequence[str] | None = None,
    keep_line_ends: bool = False,
    keep_dates: bool = False,
    audit: Audit | None = None,
) -> list[Row]:
    """The rows below the first line that names every required column, in each sheet that has one.

    A table with no such line has the columns `headless`. JSON and Parquet need no header. With
    `keep_dates`, a workbook's dates come as ISO text, and its numbers with all their digits.
    Without an `audit` a bad row refuses the table.
    """
    table = _Table(path, required, other_names or {}, headless or (), audit)
    suffix, content = table_suffix(path), _content_of(path)
    if suffix == ".parquet" or content.startswith(b"PAR1\x15"):
        rows = table.of_records(_parquet_records(path, content))
    elif suffix == ".xlsx" or content.startswith((XLS_MAGIC, ZIP_MAGIC)):
        rows = table.of_sheets(_sheets(path, content), keep_dates)
    else:
        try:
            text = decoded(content, keep_line_ends)
        except NotText as error:
            raise BadInput("{} cannot be read: {}. Save it as UTF-8 CSV.", path, error) from None
        del content
        if suffix in (".json", ".jsonl", ".ndjson") or _JSON.match(text):
            rows = table.of_records(json_entries(path, text, table.is_header, table.audit))
        else:
            rows = table.of_text(text)
    found = [*rows]
    if table.first_fault and not found:
        raise table.first_fault
    return found


def _content_of(path: Path) -> bytes:
    if (suffix := table_suffix(path)) in _NOT_READ:
        raise BadInput(
            "{} is a {} file, which is not read as a table. Save it as CSV, .xlsx or JSON lines.",
            path,
            suffix,
        )
    most = MAX_TABLE_MIB * 2**20
    try:
        content = path.read_bytes() if path.stat().st_size <= most else None
        if content and content.startswith(b"\x1f\x8b"):
            content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(most + 1)
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise BadInput("{} cannot be read: {}.", path, reason) from None
    if content is None or len(content) > most:
        raise BadInput("{} is larger than {} MiB. Split it.", path, MAX_TABLE_MIB)
    return content


class _Table:
    """Gives a file's lines or records their columns' names."""

    def __init__(
        self,
        path: Path,
        required: Sequence[str],
        other_names: Mapping[str, str],
        headless: Sequence[str],
        audit: Audit | None,
    ) -> None:
        self.path, self.required, self.other_names = path, required, other_names
        self.headless = [name.lower() for name in headless]
        self.audit, self.is_audited = audit or Audit(strict=True), audit is not None
        self.wanted = {*map(column_name, required)}
        self.known = {*self.wanted, *other_names.values(), *self.headless}
        self.first_fault: BadInput | None = None
        self._numbers = count(1)
        self._names = lru_cache(maxsize=64)(self._renamed)  # JSON repeats them in every record
        self._typed = lru_cache(maxsize=64)(lambda x: dict(zip(self._names(x), x, strict=True)))
        self._last_header: tuple[str, ...] = ()

    def _renamed(self, cells: tuple[str, ...]) -> list[str]:
        if isinstance(self.other_names, Columns):
            return self.other_names.renamed(cells)
        names = [*map(column_name, cells)]
        for old, new in self.other_names.items():  # of several for one column, the first wins
            if old in names and new not in names:
                names = [new if name == old else name for name in names]
        return names

    def is_header(self, cells: Iterable[str]) -> bool:
        return self.wanted <= {*self._names(tuple(cells))}

    def _bad(self, error: BadInput) -> None:
        self.first_fault = self.first_fault or error
        self.audit.bad_row(error)
        next(self._numbers)

    def _no_header(self) -> NoHeader:
        message = tr(
            "{} has no header with the columns {}. Add one.", self.path, ", ".join(self.required)
        )
        return NoHeader("{}", message)

    def of_records(self, records: Iterable[tuple[str, Any]]) -> Iterator[Row]:
        for where, record in records:
            try:
                yield self._row_of(where, record)
            except BadInput as error:
                self._bad(error)

    def _row_of(self, where: str, record: object) -> Row:
        if isinstance(record, BadInput):
            raise record
        if not isinstance(record, dict):
            raise BadInput("{} is not an object with named fields.", where)
        written = json.dumps(record, ensure_ascii=False, default=str)
        if HALF_A_CHARACTER.search(written):
            raise BadInput("{} has half of a character, such as \\ud83d. Remove it.", where)
        if DAMAGE in written:
            raise BadInput("{} has a damaged character. Retype it, and save as UTF-8.", where)
        fields: dict[str, Any] = {}
        names = self._names(tuple(record))
        for place, (name, value) in enumerate(zip(names, record.values(), strict=True), 1):
            if value is None or (self.is_audited and _is_nan(value)):
                continue
            if fields.setdefault(name, value) is not value and fields[name] != value:
                if name in self.known:
                    raise key_twice(where, name)
                fields[f"{name} {place}"] = value
        nested = {name: value for name, value in fields.items() if isinstance(value, list | dict)}
        cells = {name: as_typed(value) for name, value in fields.items() if name not in nested}
        return Row(where, cells, nested, "", self._typed(tuple(record)), next(self._numbers))

    def of_text(self, text: str) -> Iterator[Row]:
        opening = text[:_HEADER_WITHIN_CHARS].splitlines()

        def reading(separator: str, audit: Audit) -> Delimited:
            split = ((line, (x.strip(' "') for x in line.split(separator))) for line in opening)
            header = next((line for line, cells in split if self.is_header(cells)), "")
            return Delimited(self.path, text, separator, is_spaced(header, separator), audit)

        heads: dict[str, list[Line]] = {}
        for separator in SEPARATORS:
            head = heads[separator] = []
            with suppress(BadInput):  # a broken row is named when it is read for good
                for line in islice(reading(separator, Audit()), _HEADER_WITHIN_ROWS):
                    head.append(line)
                    if self.is_header(line.cells):
                        break
            if head and self.is_header(head[-1].cells):
                break
        else:
            separator = max(heads, key=lambda one: self._full_rows(heads[one]))
            if not self._full_rows(heads[separator]):
                faults = (line.fault for line in heads[","][:1] if DAMAGE in "".join(line.cells))
                raise next(faults, None) or self._no_header()
        source = reading(separator, self.audit)
        source.width = len(self.headless)
        header, lines = self._headed(str(self.path), iter(source), heads[separator])
        source.width = len(header)
        return self._rows(str(self.path), header, lines)

    def of_sheets(self, sheets: Sequence[Sheet], keep_dates: bool) -> Iterator[Row]:
        found = []
        for sheet in sheets:
            place = tr("{}, sheet {}", self.path, sheet.name) if sheets[1:] else str(self.path)
            found.append((sheet, place, sheet.fill_merged(), sheet.lines(place, keep_dates)))
        heads = {one.name: lines[:_HEADER_WITHIN_ROWS] for one, *_, lines in found}
        shown = [one.name for one in sheets if not one.is_hidden]
        read = [name for name in shown if any(self.is_header(x.cells) for x in heads[name])]
        if not (read := read or [name for name in shown if self._full_rows(heads[name])]):
            raise self._no_header()
        for sheet, place, merged, lines in found:
            if sheet.name not in read:
                what = tr("sheets that are hidden or have no header")
                self.audit.note("left_out", "sheets", what, place)
                continue
            header, body = self._headed(place, iter(lines), heads[sheet.name])
            below = self._with_losses(header, [*body], keep_dates)
            for name, what, numbers in (
                ("hidden_rows", tr("hidden rows, read like the others"), sheet.hidden_rows),
                ("merged_cells", tr("rows that share a merged cell with the row above"), merged),
            ):
                for line in (one for one in below if one.number in numbers):
                    self.audit.note("guessed", name, what, tr("{}, line {}", place, line.number))
            yield from self._rows(place, header, below, sheet.name)

    def _with_losses(self, header: list[str], lines: list[Line], of_numbers: bool) -> list[Line]:
        """A lost cell costs its row, unless its column is unknown and holds nothing else.

        A reader of numbers refuses such a cell itself, if it uses the column.
        """
        lost = Counter(column for line in lines for column in line.lost)
        for column, times in [*lost.items()]:
            if column < len(header) and header[column] in self.known:
                continue
            filled = [one for one in lines if one.cells[column].strip()]
            if times == len(filled) and not of_numbers:
                what = tr("columns of dates, or of formulas with no value, taken as they stand")
                self.audit.note("guessed", "lost_columns", what, filled[0].lost[column])
            if times == len(filled) or of_numbers:
                del lost[column]
        faults = (next((x for at, x in one.lost.items() if at in lost), None) for one in lines)
        return [Line(x.number, x.cells, fault) for x, fault in zip(lines, faults, strict=True)]

    def _full_rows(self, head: Sequence[Line]) -> int:
        """Of a table with no header."""
        width = len(self.headless)
        return sum(0 < width <= len(x.cells) and not any(x.cells[width:]) for x in head)

    def _headed(
        self, place: str, lines: Iterator[Line], head: Sequence[Line]
    ) -> tuple[list[str], Iterator[Line]]:
        """The columns' names, and the lines below them."""
        has_header = any(self.is_header(line.cells) for line in head)
        for line in lines:
            filled = [cell for cell in line.cells if cell.strip()]
            if has_header and self.is_header(line.cells):
                if line.fault:
                    raise line.fault
                self._last_header = tuple(line.cells)
                return [*self._names(self._last_header)], lines
            if not has_header and (
                len(filled) != 1 or max(map(filled[0].count, SEPARATORS)) >= len(self.headless) - 1
            ):
                return self.headless, chain([line], lines)
            if not "".join(filled).startswith("sep="):  # Excel's note of the separator
                example = tr("{}: {}", tr("{}, line {}", place, line.number), " ".join(filled))
                self.audit.note("left_out", "title_rows", tr("rows above the header"), example)
        raise self._no_header()

    def _rows(
        self, place: str, header: list[str], lines: Iterable[Line], sheet: str = ""
    ) -> Iterator[Row]:
        if twice := [name for name, n in Counter(header).items() if name and n > 1]:
            raise BadInput("{} has two columns named {}. Rename one.", place, twice[0])
        named = max((at for at, name in enumerate(header, 1) if name), default=0)
        typed = self._typed(self._last_header)
        unnamed = [at for at, name in enumerate(header) if not name]
        first = next(at for at, name in enumerate(header) if name) if named else 0
        for line in lines:
            where, cells = tr("{}, line {}", place, line.number), line.cells
            if line.fault:
                self._bad(line.fault)
            elif len(cells) < named or any(cell.strip() for cell in cells[len(header) :]):
                self._bad(_misfit(where, len(cells), len(header)))
            elif len(cells[first]) < 80 and self._repeats(cells, header, first):
                self.audit.note("left_out", "headers", tr("headers that are repeated"), where)
            else:
                by_name = dict(zip(header, cells, strict=False))
                if unnamed[1:]:
                    filled = [at for at in unnamed[1:] if at < len(cells) and cells[at].strip()]
                    by_name |= {f"column {at + 1}": cells[at] for at in filled}
                    by_name[""] = "".join(cells[unnamed[0] : unnamed[0] + 1])
                yield Row(where, by_name, {}, sheet, typed, next(self._numbers))

    def _repeats(self, cells: list[str], header: list[str], first: int) -> bool:
        """As where files were joined. One cell is tried first, since most rows are no header."""
        name = column_name(cells[first])
        if name != header[first] and self._renamed((name,)) != [header[first]]:
            return False
        if self._renamed(tuple(cells[: len(header)])) != header[: len(cells)]:
            return False
        if isinstance(names := self.other_names, Columns):
            for before, now in zip(self._last_header, cells, strict=False):
                if names.unit_of(before) != names.unit_of(now):
                    raise BadInput("{} has both {} and {}. Use one unit.", self.path, before, now)
        return True


def _is_nan(value: object) -> bool:
    """How pandas writes a blank."""
    if isinstance(value, Numeral):
        return value == "NaN"
    return isinstance(value, float) and math.isnan(value)


def _misfit(where: str, cells: int, columns: int) -> BadInput:
    return BadInput(
        ngettext(
            "{} has {} cell, and the header has {}. Add what is missing, or quote a cell "
            "that holds the separator.",
            "{} has {} cells, and the header has {}. Add what is missing, or quote a cell "
            "that holds the separator.",
            cells,
            where,
            cells,
            columns,
        )
    )


def _sheets(path: Path, content: bytes) -> list[Sheet]:
    if not content.startswith(XLS_MAGIC):
        try:
            entries = zipfile.ZipFile(io.BytesIO(content)).infolist()
        except (zipfile.BadZipFile, ValueError, NotImplementedError) as error:
            raise unreadable(path, error) from None
        check_unpacked_size(path, sum(entry.file_size for entry in entries))
    return sheets_of(path, content)


def workbook_rows(path: Path, keep_dates: bool = False) -> Iterator[tuple[int, list[str]]]:
    """The rows of the first sheet that has any, each cell as it is shown."""
    for sheet in _sheets(path, _content_of(path))[:1]:
        yield from ((line.number, line.cells) for line in sheet.lines(str(path), keep_dates))


def _parquet_records(path: Path, content: bytes) -> Iterator[tuple[str, Any]]:
    require(str(path), "pyarrow")
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(io.BytesIO(content))
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        check_unpacked_size(path, sum(group.total_byte_size for group in groups))
        records = file.read().to_pylist()
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise BadInput("{} cannot be read as Parquet: {}", path, error) from None
    for number, record in enumerate(records, 1):
        for name, value in record.items():
            if isinstance(value, bytes):  # Hive and Impala store text so
                with suppress(UnicodeDecodeError):
                    record[name] = value.decode()
        yield tr("{}, record {}", path, number), record


def check_unpacked_size(path: Path, size: int) -> None:
    if size > MAX_UNPACKED_MIB * 2**20:
        raise BadInput("{} unpacks to more than {} MiB. Split it.", path, MAX_UNPACKED_MIB)
