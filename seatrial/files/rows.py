"""A row of a user's table, whatever kind of file it came from."""

import ast
import json
import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from seatrial.core.errors import BadInput
from seatrial.core.messages import tr
from seatrial.files.audit import Audit
from seatrial.files.names import column_name, spelling

HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")
_OPENING = re.compile(r"""\s*(\[\s*[-\d"'{\[\]]|\{\s*["'}])""")
_MOST_LITERAL_CHARS = 2**22
_ID = re.compile(r"|id|idx|index|no\.?|#|uu?id|qid|unnamed\d+|indexlevel\d+|序号|编号|题号|行号")
_ID_OF_SOMETHING = re.compile(r".+[ _-](id|idx|uuid)")
_TOTAL = re.compile(
    r"(grand|sub|overall|weighted)?(totals?|sum|averages?|avg|mean|median|geomean|overall|std|stdev"
    r"|stddev|standarddeviation)(of)?(all)?(\d*(runs?|rows?|models?|steps?))?"
    r"|(总|加权|算术|几何)?(合计|总计|小计|共计|总和|求和|汇总|平均|均值|中位数|标准差)(值|数|分)?"
    r"|合計|總計|小計"
)
_NO_LABEL = re.compile(r"[\W\d]*([eE][+-]?\d+)?\s*[kKmMbBgGtT千百万亿]{0,2}\s*")
_SUBTOTAL = re.compile(r"( (sub)?total| average| avg|合计|总计|小计|汇总|平均值?)$")


class Numeral(str):
    """A JSON number, as it was typed."""

    __slots__ = ()


class _Decimal(float):
    """A float whose `str` is as it was typed: 2.50 stays 2.50."""

    typed = ""

    def __str__(self) -> str:
        return self.typed or repr(self)


@dataclass(frozen=True)
class Line:
    """The cells of a line of text or of a sheet's row, before they have names."""

    number: int
    cells: list[str]
    fault: BadInput | None = None
    """Why the line is no row."""
    lost: dict[int, BadInput] = field(default_factory=dict)
    """By position, the cells that no longer hold what was typed."""


@dataclass(frozen=True)
class Row:
    where: str
    """The file and line, for messages."""
    cells: dict[str, str]
    """By column name, in lower case."""
    nested: dict[str, Any] = field(default_factory=dict)
    """The fields that hold lists or objects. JSON's numbers in them are text."""
    sheet: str = ""
    """Its sheet's name, in a workbook."""
    typed: Mapping[str, str] = field(default_factory=dict, compare=False)
    """Each column's name as the file has it."""
    number: int = field(default=0, compare=False)
    """From 1. Rows that could not be read count too."""

    def structured(self, name: str) -> Any:
        """The field's list or object, also from a cell that has it as JSON or as Python prints it.

        Numbers are numbers, and `as_typed` gives their text. None for any other cell.
        """
        try:
            if name in self.nested:
                return _with_numbers(self.nested[name])
            found = _with_numbers(_literal(self.cells.get(name, "")))
            written = json.dumps(found, ensure_ascii=False)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return None
        if HALF_A_CHARACTER.search(written):
            raise BadInput("{} has half of a character, such as \\ud83d. Remove it.", self.where)
        return found if isinstance(found, list | dict) else None


def as_typed(value: object) -> str:
    """A JSON or Parquet value as text."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def _with_numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_numbers(one) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_with_numbers, value)]
    if not isinstance(value, Numeral):
        return value
    if value.lstrip("-").isdigit():
        return int(value)
    number = _Decimal(value)
    number.typed = str(value)
    return number


def _literal(text: str) -> Any:
    if not _OPENING.match(text):
        return None
    try:
        return json.loads(text, parse_float=Numeral, strict=False)
    except json.JSONDecodeError:
        if len(text) > _MOST_LITERAL_CHARS:
            return None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of unknown escapes
        return ast.literal_eval(ast.parse(_with_commas(text.strip()), mode="eval"))


_TOKEN = re.compile(
    r"""(?:'[^'\\]*(?:\\.[^'\\]*)*'?|"[^"\\]*(?:\\.[^"\\]*)*"?|[\w.+-]+(?:=\w+)?|\S)""", re.DOTALL
)


def _with_commas(text: str) -> str:
    """NumPy prints `['a' 'b']`, which Python would join, and `array([1, 2], dtype=object)`."""
    kept: list[str] = []
    for token in _TOKEN.findall(text):
        if token.startswith("dtype=") and kept[-1:] == [","]:
            kept.pop()
        elif token != "array":
            if kept and kept[-1] not in "[{(,:" and token not in "]}),:":
                kept.append(",")
            kept.append(token)
    return "".join(kept)


def is_id(name: str) -> bool:
    """A column that only numbers its rows."""
    return bool(_ID.fullmatch(spelling(name)) or _ID_OF_SOMETHING.fullmatch(name))


def note_unused(rows: Iterable[Row], used: Collection[str], audit: Audit) -> None:
    """Counts the filled columns that are not in `used`, but for ids and indexes."""
    seen, unused = {name.lower() for name in used}, []
    for row in rows:
        for name, value in (*row.cells.items(), *row.nested.items()):
            if name in seen or not (value.strip() if isinstance(value, str) else value):
                continue
            seen.add(name)
            is_text = not name and not str(value).strip().isdigit()  # pandas' index has no name
            if is_text or not is_id(name):
                unused.append((row.where, row.typed.get(name, name).strip() or '""', value))
    if unused:
        (where, name, value), *others = unused
        example = tr("{}: {} is {!r}", where, name, str(value)[:60])
        if others:
            example = tr("{}. The others: {}", example, ", ".join(one[1] for one in others))
        audit.note("left_out", "columns", tr("columns that are not used"), example, len(unused))


def is_total(typed: str) -> bool:
    """Such as `Average`, `Total:`, `Mean (n=12)` or `合计`."""
    label = column_name(typed[:60]).partition("(")[0].strip(" .:*")
    return bool(_TOTAL.fullmatch(spelling(label)) or _SUBTOTAL.search(label))


def without_totals(rows: Sequence[Row], audit: Audit) -> list[Row]:
    """A row is a total if its first label says so, unless that word is usual in its column."""
    labels = Counter(cell for row in rows for cell in row.cells.items())
    most = max(1, len(rows) // 3)
    totals = {cell for cell, count in labels.items() if count <= most and is_total(cell[1])}
    kept = []
    for row in rows:
        words = (cell for cell in row.cells.items() if not _NO_LABEL.fullmatch(cell[1][:60]))
        if (first := next(words, None)) and first in totals:
            example = tr("{}: {}", row.where, first[1].strip())
            audit.note("left_out", "totals", tr("rows of totals or averages"), example)
        else:
            kept.append(row)
    return kept
