"""The one reader of users' tables. Every cell stays the text that was typed."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from seatrial.core.errors import BadInput
from seatrial.core.text import DAMAGE, NotText, read_text

MAX_TABLE_MIB = 256
_SEPARATORS = ",;\t|"
_HEADER_WITHIN_ROWS = 20


@dataclass(frozen=True)
class Row:
    where: str
    """The file and line, for messages."""
    cells: dict[str, str]
    """By column name, in lower case."""


def read_table(path: Path, required: Sequence[str]) -> list[Row]:
    """The rows below the first line that names every required column."""
    try:
        if path.stat().st_size > MAX_TABLE_MIB * 2**20:
            raise BadInput(f"{path} is larger than {MAX_TABLE_MIB} MiB. Split it.")
        text = read_text(path)
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}.") from None
    except NotText as error:
        raise BadInput(f"{path} cannot be read: {error}. Save it as UTF-8 CSV.") from None

    if DAMAGE in text:
        line = text.count("\n", 0, text.index(DAMAGE)) + 1
        raise BadInput(
            f"{path}, line {line} has a damaged character. Retype it, and save as UTF-8."
        )

    wanted = {name.lower() for name in required}
    for separator in _SEPARATORS:
        records = _records(path, text, separator, _is_spaced(text, separator, required[-1]))
        try:
            header = next(
                names
                for _, cells in islice(records, _HEADER_WITHIN_ROWS)
                if wanted <= set(names := [cell.strip().lower() for cell in cells])
            )
        except (StopIteration, BadInput):
            continue
        return list(_rows(path, header, records))
    raise BadInput(f"{path} has no header with the columns {', '.join(required)}. Add one.")


def _is_spaced(text: str, separator: str, column: str) -> bool:
    """If the header has a space after its separators, that space is no part of any cell."""
    pattern = rf'{re.escape(separator)}( *)"?{re.escape(column)}"? *({re.escape(separator)}|$)'
    header = re.search(pattern, text, re.IGNORECASE | re.MULTILINE)
    return bool(header and header[1])


def _records(
    path: Path, text: str, separator: str, spaced: bool
) -> Iterator[tuple[int, list[str]]]:
    """The records that are not blank, each with the line on which it begins."""
    reader = csv.reader(
        io.StringIO(text), delimiter=separator, strict=True, skipinitialspace=spaced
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
