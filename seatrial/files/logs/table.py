"""Any table with a step, and a loss or a time."""

import math
import re
import tempfile
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from seatrial.core.errors import BadInput
from seatrial.core.messages import edited, message_of, tr
from seatrial.files.audit import Audit
from seatrial.files.logs.collector import CUT, Collector
from seatrial.files.logs.columns import number_of
from seatrial.files.logs.curves import assign, log_of_columns, no_curve, words_of
from seatrial.files.logs.lines import NUMBER, duration_of, object_in, timestamp_in
from seatrial.files.logs.record import Choices, Column, Log
from seatrial.files.logs.references import is_cut
from seatrial.files.names import columns_of, spelling
from seatrial.files.numbers import decimal_mark_of, parse_number
from seatrial.files.rows import is_total
from seatrial.files.tables import SEPARATORS, Row, column_name, read_table, workbook_rows

_EMPTY = ("", "-", "--", "n/a", "na", "#n/a", "none", "null")
_JSON = re.compile(r"\s*(\[\s*)?\{")
_COPY = "copy-of-a-log"
_PLAIN = re.compile(r"\d{1,15}(\.\d{1,20})?", re.ASCII)
_HEADER_WITHIN_LINES = 20
_ONES = str.maketrans("23456789", "1" * 8)
_UNIX_2001 = 1e9


def is_table(opening: str, choices: Choices) -> bool:
    """From the first lines alone, so that a large file that is none is not read whole."""
    if _JSON.match(opening):
        return bool(_step_among(re.findall(r'"([^"\\]{1,80})" ?:', opening), choices))
    return bool(_header(opening.split("\n"), choices))


def read_text_table(path: Path, text: str, choices: Choices) -> Log | None:
    """Delimited text, columns parted by spaces, or JSON records."""
    found = Collector()
    if _JSON.match(text):
        body, _, last = text.rpartition("\n")
        if text.lstrip().startswith("{") and last.strip() and not object_in(last):
            found.leave_out(CUT, last)
            text = body
        return _log(path, _rows(path, text.encode(), ".json", (), found), choices, found)
    lines = ["" if line.startswith("```") else line for line in text.split("\n")]
    if not (header := _header(lines, choices)):
        return None
    step, separator, width = header
    body = _whole_rows(text, lines, separator, width, found)
    return _log(path, _rows(path, body.encode(), ".csv", [step], found), choices, found)


def _header(lines: list[str], choices: Choices) -> tuple[str, str | None, int] | None:
    """The step's column, the separator, which is None for spaces, and the number of columns."""
    for header in islice(filter(str.strip, lines), _HEADER_WITHIN_LINES):
        for separator in (*SEPARATORS, None):
            names = [name.strip(' "') for name in header.split(separator)]
            step = len(names) > 1 and _step_among(names, choices)
            if step and _has_steps_below(lines, header, separator, names.index(step)):
                return step, separator, len(names)
    return None


def read_binary_table(path: Path, content: bytes, choices: Choices) -> Log | None:
    """A workbook, or Parquet."""
    found = Collector()
    if content.startswith(b"PAR1"):
        return _log(path, _rows(path, content, ".parquet", (), found), choices, found)
    heads = islice(workbook_rows(path), _HEADER_WITHIN_LINES)
    if step := next(filter(None, (_step_among(cells, choices) for _, cells in heads)), None):
        return _log(path, _rows(path, content, ".xlsx", [step], found), choices, found)
    return None


def _step_among(names: Iterable[str], choices: Choices) -> str | None:
    by_words = {spelling(words_of(name)): name for name in reversed([*names])}
    usual = [spelling(words_of(choices.step_column))] if choices.step_column else None
    usual = usual or [*columns_of("log_table")]
    return next((by_words[words] for words in usual if words in by_words), None)


def _has_steps_below(lines: list[str], header: str, separator: str | None, column: int) -> bool:
    """Prose and code have the word "step" too, but no numbers under it."""
    for line in islice(filter(str.strip, lines[lines.index(header) + 1 :]), 3):
        cells = line.split(separator)
        fits = separator or len(cells) == len(header.split())
        if fits and re.fullmatch(r'[ "]*\d[\d\s.,\'"eE+kK]*', "".join(cells[column : column + 1])):
            return True
    return False


def _whole_rows(
    text: str, lines: list[str], separator: str | None, width: int, found: Collector
) -> str:
    """Without a last row that was cut, and without the rule under a Markdown header."""
    ends = [(line.split(separator) or [""])[-1] for line in lines[-20:] if line.strip()]
    ends = [end for end in ends[:-1] if re.fullmatch(NUMBER, end.replace(",", ".").strip())] + ends[
        -1:
    ]
    if lines[-1].strip() and (len(lines[-1].split(separator)) < width or is_cut(text, ends)):
        found.leave_out(CUT, lines[-1])
        lines = lines[:-1]
    if separator == "|":
        lines = [line if line.strip("|-: ") else "" for line in lines]
    return "\n".join(lines if separator else ("\t".join(line.split()) for line in lines))


def _rows(
    path: Path, content: bytes, suffix: str, required: Iterable[str], found: Collector
) -> list[Row]:
    """`read_table` goes by a file's name, and a log may have any name, or be gzipped.

    A bad row refuses the log, since it may be the very step that failed.
    """
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, _COPY + suffix)
        copy.write_bytes(content)
        try:
            audit = Audit(strict=True) if suffix == ".xlsx" else None  # JSON's NaN is no blank here
            rows = read_table(copy, [*required], keep_dates=True, audit=audit)
        except BadInput as error:
            raise BadInput(_renamed(message_of(error), path)) from None
    if len(sheets := dict.fromkeys(row.sheet for row in rows)) > 1:
        raise BadInput(
            "{} has steps in several sheets: {}. Save each run in a file of its own.",
            path,
            ", ".join(sheets),
        )
    if audit and (others := audit.entries.get("left_out/sheets")):
        found.leave_out(others.what, _renamed(others.examples[0], path), others.count)
    return rows


def _renamed(message: str, path: Path) -> str:
    return edited(message, lambda text: str(path) if Path(text).stem == _COPY else text)


def _log(path: Path, rows: list[Row], choices: Choices, found: Collector) -> Log | None:
    sizes: dict[str, int] = {}
    for row in rows:
        for name, cell in row.cells.items():
            sizes[name] = sizes.get(name, 0) + (cell.strip().lower() not in _EMPTY)
    if not (step := _step_among(sizes, choices)):
        return None
    del sizes[step]
    rows = [*_without_totals(rows, step, found)]
    roles = assign(path, sizes, choices)
    if "time" in roles and _is_dated(rows, roles["time"]):
        roles["timestamp"] = roles.pop("time")
    is_clock_alone = "timestamp" in roles and len(sizes) == 1
    if not ({"loss", "seconds", "time", "elapsed"} & {*roles} or is_clock_alone):
        raise no_curve(path, filter(None, sizes))
    roles["step"] = step
    numeric = [name for role, name in roles.items() if role != "timestamp"]
    # Numbers that differ only in their digits say the same of the mark.
    cells = (row.cells.get(name, "") for row in rows for name in numeric)
    mark = decimal_mark_of({*"\0".join(cells).translate(_ONES).split("\0")})
    columns = {role: _column(path, rows, name, role, mark) for role, name in roles.items()}
    if "elapsed" in roles and any(":" in row.cells.get(roles["elapsed"], "") for row in rows):
        roles["elapsed"] += " (s)"
    steps = columns["step"]
    if len(steps) > 2 and (np.diff(steps) < 0).all():  # newest first, and not a restart a row
        columns = {role: column[::-1] for role, column in columns.items()}
    if (losses := columns.pop("validation", None)) is not None:
        for at, loss in zip(columns["step"].tolist(), losses.tolist(), strict=True):
            found.validate(at, loss)
    told = [columns[role] for role in ("loss", "seconds", "time", "elapsed") if role in columns]
    is_entry = ~np.isnan(told or [columns["timestamp"]]).all(axis=0)
    columns = {role: column[is_entry] for role, column in columns.items()}
    return log_of_columns("table", path, columns, roles, choices, found)


def _without_totals(rows: list[Row], step: str, found: Collector) -> Iterator[Row]:
    """A total has its label in the step's column, or in the first."""
    for row in rows:
        labels = (row.cells.get(step, ""), next(iter(row.cells.values()), ""))
        if not labels[0].isdigit() and any(map(is_total, labels)):
            found.leave_out(tr("rows of totals or averages"), " ".join(row.cells.values()))
        else:
            yield row


def _is_dated(rows: list[Row], name: str) -> bool:
    first = next(
        cell for row in rows if (cell := row.cells.get(name, "")).strip().lower() not in _EMPTY
    )
    return timestamp_in(first) > 0 or _UNIX_2001 < number_of(first) < math.inf


def _column(path: Path, rows: list[Row], name: str, role: str, mark: str | None) -> Column:
    values = []
    for row in rows:
        try:
            values.append(_value(row.cells.get(name, ""), name, role, mark))
        except BadInput as error:
            raise BadInput("{}: {}", _renamed(row.where, path), error) from None
    return np.array(values, float)


def _value(cell: str, name: str, role: str, mark: str | None) -> float:
    if mark != "," and role != "timestamp" and _PLAIN.fullmatch(cell):
        return float(cell)
    text = column_name(cell)
    if text in _EMPTY:
        return math.nan
    if text.lstrip("+-") in ("nan", "inf", "infinity"):
        return math.inf
    if role == "timestamp":
        if not math.isnan(moment := timestamp_in(cell)):
            return moment
        # Since 2001 a Unix time has ten digits in seconds, and thirteen in ms.
        number = number_of(text.replace(",", "."))
        moments = (number / unit for unit in (1, 1e3))
        return next((one for one in moments if _UNIX_2001 < one < 10 * _UNIX_2001), math.nan)
    if role == "elapsed" and not math.isnan(seconds := duration_of(text)):
        return seconds
    if role in ("seconds", "time", "elapsed") and text[-1].isalpha():  # "5m" is no five million
        raise BadInput("{} is {!r}. Give a number.", name, cell)
    return parse_number(cell[:80].removesuffix("%" * (role == "mfu")), name, mark)
