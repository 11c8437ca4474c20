"""The one reader of users' tables. Every cell stays the text that was typed."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any

from seatrial.core.errors import BadInput
from seatrial.core.table_formats import json_records, parquet_records, workbook_rows
from seatrial.core.text import DAMAGE, NotText, read_text

MAX_TABLE_MIB = 256
TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".json", ".jsonl", ".parquet")
SEPARATORS = ",;\t|"
_HEADER_WITHIN_ROWS, _HEADER_WITHIN_CHARS = 20, 2**14
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")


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
) -> list[Row]:
    """The rows below the first line that names every required column.

    A table with no such line has the columns `headless`. JSON and Parquet need no header.
    """

    def names_of(cells: Iterable[str]) -> list[str]:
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
            return iter([workbook_rows(path)])
        return (_records(path, text, s, is_spaced(header_line(s), s)) for s in SEPARATORS)

    for records in readings():
        with suppress(StopIteration, BadInput):
            first = islice(records, _HEADER_WITHIN_ROWS)
            header = next(names for _, cells in first if wanted <= set(names := names_of(cells)))
            break
    else:
        header = [name.lower() for name in headless or ()]
        if not (body := headless and _body(readings, len(header))):
            raise BadInput(f"{path} has no header with the columns {', '.join(required)}. Add one.")
        records = body
    return list(_rows(path, header, records))


def column_name(typed: str) -> str:
    return unicodedata.normalize("NFKC", typed).strip().lower()


def is_spaced(header: str, separator: str) -> bool:
    """If a header has a space after its separators, that space is no part of any cell."""
    names = re.sub('"[^"]*"', "name", header).split(separator)
    return any(name.startswith(" ") and name.strip() for name in names[1:])


def as_typed(value: object) -> str:
    """Of a value in JSON or Parquet."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def _text_of(path: Path, is_binary: bool, keep_line_ends: bool) -> str:
    try:
        if path.stat().st_size > MAX_TABLE_MIB * 2**20:
            raise BadInput(f"{path} is larger than {MAX_TABLE_MIB} MiB. Split it.")
        text = "" if is_binary else read_text(path, keep_line_ends)
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}.") from None
    except NotText as error:
        raise BadInput(f"{path} cannot be read: {error}. Save it as UTF-8 CSV.") from None
    if DAMAGE in text:
        line = text.count("\n", 0, text.index(DAMAGE)) + 1
        raise BadInput(
            f"{path}, line {line} has a damaged character. Retype it, and save as UTF-8."
        )
    return text


def _body(
    readings: Callable[[], Iterator[Iterator[tuple[int, list[str]]]]], columns: int
) -> Iterator[tuple[int, list[str]]] | None:
    """Under the separator that gives the most full rows, and without a title."""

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
        raise BadInput(f"{where} is not an object with named fields.")
    if _HALF_A_CHARACTER.search(json.dumps(record, ensure_ascii=False, default=str)):
        raise BadInput(f"{where} has half of a character, such as \\ud83d. Remove it.")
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
        raise BadInput(f"{path}, line {line}: {error}. Check that row's quotes.") from None


def _rows(path: Path, header: list[str], records: Iterator[tuple[int, list[str]]]) -> Iterator[Row]:
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise BadInput(f"{path} has two columns named {twice[0]}. Rename one.")
    named = max(position for position, name in enumerate(header, 1) if name)
    for line, cells in records:
        where = f"{path}, line {line}"
        if len(cells) < named or any(cell.strip() for cell in cells[len(header) :]):
            raise BadInput(
                f"{where} has {len(cells)} cells, and the header has {len(header)}. "
                "Add what is missing, or quote a cell that holds the separator."
            )
        if [cell.strip().lower() for cell in cells] != header:
            yield Row(where, dict(zip(header, cells, strict=False)))
