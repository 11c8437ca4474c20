"""Reads a cluster's record of faults: a row for each fault, or for each start and end of one."""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from seatrial.core.errors import BadInput
from seatrial.core.messages import tr
from seatrial.files.audit import Audit
from seatrial.files.failure_times import UNIT_SECONDS, Clock, duration_days
from seatrial.files.names import Columns, columns_of
from seatrial.files.numbers import decimal_mark_of
from seatrial.files.rows import is_total
from seatrial.files.tables import Row, read_table

MAX_RECORD_MIB, MAX_RECORD_ROWS = 32, 100_000

_DAYS = ("", "days", "day", "d", "天")
_UNIT = re.compile("|".join(UNIT_SECONDS))
_STARTS = {"faultstart", "start", "down", "fault", "failure", "fail", "failed"}
_STARTS |= {"故障开始", "开始", "故障"}
_ENDS = {"faultend", "end", "up", "repair", "repaired", "recovered", "resolved"}
_ENDS |= {"故障结束", "结束", "恢复", "故障恢复", "修复"}
_NO_VALUE = {"", "-", "--", "–", "—", "/", "n/a", "#n/a", "na", "nan", "nat", "null", "none"}
_NO_VALUE |= {"open", "ongoing", "无", "未恢复", "未修复", "维修中", "处理中"}

_Fault = tuple[str, float, float]


@dataclass(frozen=True)
class FaultLog:
    """In order of their starts. A node's overlapping faults are one."""

    nodes: NDArray[np.int64]
    """Numbered from 0."""
    named_nodes: int
    start_days: NDArray[np.float64]
    repair_days: NDArray[np.float64]
    """NaN where the record has no end."""
    open_days: NDArray[np.float64]
    """How long a fault that never ended had lasted at the record's last entry. Else 0."""
    has_whole_days: bool
    left_out: tuple[str, ...]
    """What was not taken as it stood, with counts."""


def read_faults(path: Path) -> FaultLog:
    # A fault left out would flatter the cluster, so a bad row refuses the record.
    rows = _rows_of(path, audit := Audit(strict=True))
    columns = {name for row in rows for name in row.cells}
    duration = "duration" if "duration" in columns else None
    event = None if "end" in columns or duration else _event_column(rows, columns)
    timed = [row for row in rows if _cell(row, "start") and not _is_total(row)]
    times = [_cell(row, name) for row in timed for name in ("start", "end")]
    mark = decimal_mark_of([*times, *(_cell(row, duration or "") for row in timed)])
    clock, counts = Clock([*filter(None, times)], mark), Counter(untimed=len(rows) - len(timed))
    found = _paired(timed, event, clock, counts) if event else _listed(timed, duration, clock, mark)
    faults = sorted(found, key=lambda fault: (fault[1], fault[0], math.isnan(fault[2]), -fault[2]))
    if not faults:
        raise BadInput(
            "{} lists no faults. Give a row for each, with the columns node, start and end.", path
        )
    used = {"node", "start", "end", event, None if "end" in columns else duration, ""}
    log = _log_of(faults, counts, sorted(columns - used))
    notes = (tr("{}: {:,}", one.what, one.count) for one in audit.entries.values())
    return replace(log, left_out=(*log.left_out, *notes))


def _rows_of(path: Path, audit: Audit) -> list[Row]:
    if path.is_file() and path.stat().st_size > MAX_RECORD_MIB * 2**20:
        raise BadInput("{} is larger than {} MiB. Split it.", path, MAX_RECORD_MIB)
    rows = read_table(path, ["start"], _columns(), keep_dates=True, audit=audit)
    if len(rows) > MAX_RECORD_ROWS:
        raise BadInput("{} has over {:,} rows. Give its last months alone.", path, MAX_RECORD_ROWS)
    for typed in {row.typed.get(name, "") for row in rows for name in ("start", "end")}:
        if _columns().unit_of(typed) not in _DAYS:
            raise BadInput("{}: give {} as dates or in days, with no other unit.", path, typed)
    return rows


@cache
def _columns() -> Columns:
    return columns_of("failures").with_units(_UNIT)


def _is_total(row: Row) -> bool:
    first = next((cell for cell in row.cells.values() if cell.strip()), "")
    return (
        is_total(_cell(row, "node"))
        or is_total(_cell(row, "start"))
        or (is_total(first) and not _cell(row, "node"))
    )


def _cell(row: Row, name: str) -> str:
    typed = row.cells.get(name, "").strip()
    if not any(unicodedata.category(sign) == "No" for sign in typed):  # or 1½ would be 11⁄2
        typed = unicodedata.normalize("NFKC", typed).strip()
    return "" if typed.lower() in _NO_VALUE else typed


def _word(row: Row, name: str) -> str:
    return re.sub(r"[\s_-]", "", _cell(row, name).lower())


def _event_column(rows: Sequence[Row], columns: set[str]) -> str | None:
    """The one that says whether a row is a start or an end. Read as faults, ends would double."""
    for name in ("event", *sorted(columns - {"node", "start"})):
        words = {_word(row, name) for row in rows}
        if words & _ENDS and (words & _STARTS or name == "event"):
            return name
    return None


def _node(row: Row) -> str:
    """A fault on no named node overlaps no other. No name begins with a space."""
    return _cell(row, "node").casefold() or f" {row.where}"


def _listed(
    rows: Sequence[Row], duration: str | None, clock: Clock, mark: str | None
) -> Iterator[_Fault]:
    for row in rows:
        start, end = clock.days(_cell(row, "start"), row.where), math.nan
        if typed := _cell(row, "end"):
            end = clock.days(typed, row.where)
        elif duration and (typed := _cell(row, duration)):
            unit = _columns().unit_of(row.typed[duration])
            end = start + duration_days(typed, unit, mark, row.where)
        if end < start:
            raise BadInput("{}: the fault ends before it starts. Correct its times.", row.where)
        yield _node(row), start, end


def _paired(rows: Sequence[Row], event: str, clock: Clock, counts: Counter[str]) -> list[_Fault]:
    events = []
    for row in rows:
        if (word := _word(row, event)) not in _STARTS and word not in _ENDS:
            raise BadInput(
                "{}: the event is {!r}. Write fault_start or fault_end.",
                row.where,
                _cell(row, event),
            )
        if not _cell(row, "node"):
            raise BadInput("{} names no node. Give it in a column named node.", row.where)
        events.append((clock.days(_cell(row, "start"), row.where), word in _ENDS, _node(row)))
    faults: list[_Fault] = []
    begun: dict[str, list[float]] = defaultdict(list)
    for day, is_end, node in sorted(events):
        if not is_end:
            begun[node].append(day)
        elif begun[node]:
            # The latest, so that one missing end does not stretch every later repair. A fault that
            # starts at the very moment of this end is the next one.
            is_next = len(begun[node]) > 1 and begun[node][-1] == day
            faults.append((node, begun[node].pop(-1 - is_next), day))
        else:
            counts["unstarted"] += 1
    return faults + [(node, day, math.nan) for node, days in begun.items() for day in days]


def _log_of(faults: Sequence[_Fault], counts: Counter[str], ignored: Sequence[str]) -> FaultLog:
    numbers: dict[str, int] = {}
    latest: dict[str, list[float]] = {}
    kept = []
    for node, start, end in faults:
        before = latest.get(node)
        if before and (start < before[2] or start == before[1]):
            counts["overlapping"] += 1
            before[2] = max(before[2], end)  # a NaN leaves the known end
        else:
            latest[node] = [numbers.setdefault(node, len(numbers)), start, end, 0.0]
            kept.append(latest[node])
    ended = [one[2] for one in kept if not math.isnan(one[2])]
    last = max([faults[-1][1], *ended])
    for one in latest.values():
        one[3] = last - one[1] if ended and math.isnan(one[2]) else 0.0
    nodes, starts, ends, open_days = np.array(kept).T
    counts["endless"] = len(kept) - len(ended)
    notes = {
        "untimed": tr("totals and rows with no start, left out: {:,}", counts["untimed"]),
        "unstarted": tr("ends with no start, left out: {:,}", counts["unstarted"]),
        "overlapping": tr("faults of a node already down, merged: {:,}", counts["overlapping"]),
        "endless": tr("faults with no end, whose repair is estimated: {:,}", counts["endless"]),
    }
    left_out = [note for kind, note in notes.items() if counts[kind]]
    if has_whole_days := bool((starts % 1 == 0).all()):
        left_out.append(tr("it has no times of day, so each day's faults are spread over it"))
    if ignored:
        left_out.append(tr("columns not used: {}", ", ".join(ignored[:12])))
    named = sum(not node.startswith(" ") for node in numbers)
    times = (starts, ends - starts, open_days)
    return FaultLog(nodes.astype(np.int64), named, *times, has_whole_days, tuple(left_out))
