"""Anyone's table of runs, to fit or to predict."""

import math
from dataclasses import dataclass
from pathlib import Path

from seatrial.core.errors import BadInput, suggest
from seatrial.core.messages import tr
from seatrial.core.results import RESULT_FILE, Result
from seatrial.files.audit import Audit
from seatrial.files.names import Columns, columns_of
from seatrial.files.numbers import MAGNITUDE, decimal_mark_of, parse_number
from seatrial.files.rows import note_unused, without_totals
from seatrial.files.tables import Row, column_name, read_table
from seatrial.stages.importing.metrics import FINAL_LOSS

MAX_ROWS = 5000
_NUMERIC = ("params", "tokens", "unique_tokens", "loss")
_FEWEST_PARAMS = 100
_NO_LOSS = {
    *("", "-", "–", "—", "na", "n/a", "#n/a", "null", "none"),
    *("nan", "-nan", "inf", "infinity", "diverged", "oom"),
}
_YES, _NO = {"1", "1.0", "true", "yes", "y", "是"}, {"", "0", "0.0", "false", "no", "n", "否"}
_NEARLY_ALL = 0.99
_RANGES = {"loss": (1e-6, 1e6)}
_RANGE_OF_COUNTS = (1.0, 1e18)


@dataclass(frozen=True)
class TableRun:
    params: float
    tokens: float
    unique_tokens: float | None = None
    loss: float | None = None
    """None if it diverged, or is to be predicted."""
    is_excluded: bool = False


def read_runs(
    path: Path, *, with_loss: bool, exclude: str | None = None, audit: Audit | None = None
) -> list[TableRun]:
    """Without an `audit` a bad row refuses the table."""
    if results := results_in(path):
        return _runs_of(results, with_loss)
    audit, names = audit or Audit(strict=True), columns_of("scaling").with_units(MAGNITUDE)
    required = ["params", "tokens", *["loss"] * with_loss]
    rows = without_totals(read_table(path, required, names, keep_dates=True, audit=audit), audit)
    if not 0 < len(rows) <= MAX_ROWS:
        raise BadInput("{} has {:,} rows. Give from 1 to {:,}.", path, len(rows), MAX_ROWS)
    columns, flag = {name for row in rows for name in row.cells}, column_name(exclude or "")
    if exclude and flag not in columns and (flag := names.ours(flag) or flag) not in columns:
        raise BadInput(
            "scaling.exclude={} is no column of {}. {}", exclude, path, suggest(flag, columns)
        )
    note_unused(rows, {*names.values(), flag}, audit)
    mark = decimal_mark_of(row.cells.get(name, "") for row in rows for name in _NUMERIC)
    found, faults = [], []
    for row in rows:
        try:
            found.append((row, _run_of(row, names, mark, with_loss, flag)))
        except BadInput as error:
            faults.append(BadInput("{}: {}", row.where, error))
            audit.bad_row(faults[-1])
    if not found:
        raise faults[0]
    if with_loss and _ends_in_a_total([run for _, run in found]):
        audit.note("left_out", "totals", tr("rows of totals or averages"), found.pop()[0].where)
    for row, run in found:
        if run.params < _FEWEST_PARAMS:
            what = tr("sizes taken as typed, though they may be in millions or billions")
            example = tr("{}: {} is {!r}", row.where, "params", row.cells["params"])
            audit.note("guessed", "units", what, example)
    return [run for _, run in found]


def _ends_in_a_total(runs: list[TableRun]) -> bool:
    """Whatever its label, its size, tokens and loss are each the mean or sum of those above."""
    *above, last = runs

    def is_one(name: str) -> bool:
        values = [value for run in above if (value := getattr(run, name))]
        totals = (sum(values), sum(values) / len(values)) if len({*values}) > 1 else ()
        return any(math.isclose(getattr(last, name) or 0, one, rel_tol=3e-3) for one in totals)

    return len(above) > 3 and all(map(is_one, ("params", "tokens", "loss")))


def results_in(path: Path) -> list[Path]:
    """Those of the runs in a folder, ours or imported."""
    return sorted(path.glob(f"*/{RESULT_FILE}"))


def _runs_of(files: list[Path], with_loss: bool) -> list[TableRun]:
    """A law is of one kind of loss. So the training loss serves only if a validation is missing."""
    results = {file.parent: Result.read(file.parent) for file in files}
    ended = [result for result in results.values() if result.status == "ok"]
    has_validation = all(map(_is_validated, ended))
    loss, runs = "train/val_loss" if has_validation else FINAL_LOSS, []
    for folder, result in results.items():
        names = ["train/params", "train/tokens", *[loss] * (with_loss and result.status == "ok")]
        if absent := [name for name in names if not result.metrics.get(name, 0) > 0]:
            raise BadInput(
                "{} has no {}. If it is a log's, import it with the keys that its summary names.",
                folder,
                absent[0],
            )
        params, tokens, *losses = (result.metrics[name] for name in names)
        runs.append(TableRun(params, tokens, loss=losses[0] if losses else None))
    return runs


def _is_validated(result: Result) -> bool:
    """A log's last validation may be long before its end."""
    last = result.metrics.get("train/steps_done", 0)
    is_at_the_end = result.metrics.get("train/val_step", last) >= _NEARLY_ALL * last
    return "train/val_loss" in result.metrics and is_at_the_end


def _run_of(row: Row, names: Columns, mark: str | None, with_loss: bool, flag: str) -> TableRun:
    def typed(column: str) -> str:
        return row.cells.get(column, "").strip()

    def number(column: str) -> float:
        low, high = _RANGES.get(column, _RANGE_OF_COUNTS)
        unit = names.unit_of(row.typed.get(column, ""))
        if not low <= (value := parse_number(typed(column), column, mark, unit)) <= high:
            raise BadInput(
                "{} is {!r}. Give one from {:g} to {:g}.", column, typed(column), low, high
            )
        return value

    if flag and typed(flag).lower() not in _YES | _NO:
        raise BadInput("{} is {!r}. Write 1 to leave the row out, or 0.", flag, typed(flag))
    has_loss = with_loss and typed("loss").lower() not in _NO_LOSS
    # A loss of zero is what some kernels make of NaN.
    has_loss = has_loss and parse_number(typed("loss"), "loss", mark) != 0
    return TableRun(
        number("params"),
        number("tokens"),
        number("unique_tokens") if typed("unique_tokens") else None,
        number("loss") if has_loss else None,
        is_excluded=bool(flag) and typed(flag).lower() in _YES,
    )
