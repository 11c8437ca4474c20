"""An acceptance in the terminal: what will be run, and what it showed."""

from collections.abc import Sequence
from pathlib import Path

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.table import Table
from rich.text import Text

from seatrial.core.messages import localized, ngettext, tr
from seatrial.core.results import REPORT_FILE
from seatrial.report.clauses import BLANK, ClauseRow, answer_sentence, departures, row_of
from seatrial.report.summary import plain_console, print_wrapped
from seatrial.report.terminal import duration
from seatrial.stages.acceptance.record import Acceptance, Agenda

_COLOURS = {"pass": "green", "fail": "red", "inconclusive": "yellow"}
_MOST_NOT_SHOWN = 3


def print_agenda(agenda: Agenda, cluster: str) -> None:
    console = plain_console()
    devices = ngettext("{:,} device", "{:,} devices", agenda.devices)
    console.print()
    print_wrapped(console, _plain(tr("The runs for {} ({})", cluster, devices)), style="bold")
    if not agenda.jobs:
        print_wrapped(console, localized("No run is needed."))
        return
    table = Table(box=None, pad_edge=False)
    table.add_column(localized("run"), overflow="fold")
    table.add_column(localized("devices"), justify="right", no_wrap=True)
    table.add_column(localized("layout"), overflow="fold")
    table.add_column(localized("duration"), justify="right", no_wrap=True)
    for job in agenda.jobs:
        lasts = tr("not known") if job.seconds is None else duration(job.seconds)
        cells = (f"{job.devices:,}" if job.devices else BLANK, job.layout or BLANK)
        table.add_row(job.name, *cells, localized(lasts))
    console.print(table)
    known = [job.seconds for job in agenda.jobs if job.seconds is not None]
    total = duration(sum(known))
    if len(known) < len(agenda.jobs):
        total = tr("at least {}", total)
    words = tr("In all: {} (modelled, without start-up and queues)", total)
    print_wrapped(console, localized(words if known else "The duration is not known."))


def print_acceptance(acceptance: Acceptance, folder: Path) -> None:
    console = plain_console()
    answer = tr("{}: {}", tr(acceptance.verdict.upper()), answer_sentence(acceptance))
    console.print()
    print_wrapped(console, _plain(answer), style=f"bold {_COLOURS[acceptance.verdict]}")
    devices = f"{acceptance.devices:,} x " + (acceptance.device or tr("an unknown device"))
    print_wrapped(console, _plain(tr("{}: {}", acceptance.cluster, devices)))
    console.print()
    rows = [row_of(clause) for clause in acceptance.clauses]
    _print_clauses(console, rows)
    notes = [
        tr("Clause {}. {}", row.clause.number, tr(" ").join(row.notes))
        for outcome in ("fail", "inconclusive", "pass")
        for row in rows
        if row.clause.outcome == outcome and row.notes
    ]
    _print_list(console, "", notes)
    _print_list(console, tr("Remarks"), [*departures(acceptance), *acceptance.remarks])
    not_shown = acceptance.not_shown[:_MOST_NOT_SHOWN]
    if more := len(acceptance.not_shown) - len(not_shown):
        not_shown.append(tr("The certificate lists {} more.", more))
    _print_list(console, tr("What was not shown"), not_shown)
    console.print()
    page = tr("{} in {}", REPORT_FILE, folder) if folder.is_file() else folder / REPORT_FILE
    console.print(localized("Certificate: {}", page), soft_wrap=True)


def _print_clauses(console: Console, rows: Sequence[ClauseRow]) -> None:
    """Each clause is a line of words and a line of numbers, so that no number is ever folded."""
    headings = [*map(localized, ("figure", "95% interval", "limit", "margin"))]
    cells = [_cells(row) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(headings, *cells, strict=True)]
    outcomes = [localized(row.clause.outcome.upper()) for row in rows]
    digits = max((len(str(row.clause.number)) for row in rows), default=1)
    outcome_width = max(map(cell_len, outcomes), default=0) + 2
    indent = " " * (digits + 2 + outcome_width)

    def aligned(line: Sequence[str]) -> str:
        pairs = zip(line, widths, strict=True)
        return indent + "   ".join(" " * (width - cell_len(one)) + one for one, width in pairs)

    console.print(aligned(headings), style="bold")
    for row, outcome, line in zip(rows, outcomes, cells, strict=True):
        lead = Text.assemble(
            f"{row.clause.number:>{digits}}  ",
            (set_cell_size(outcome, outcome_width), _COLOURS[row.clause.outcome]),
        )
        label = tr(row.clause.label)
        words = tr("{} ({})", label, row.terms) if row.terms else label
        print_wrapped(console, _plain(words), lead, indent)
        console.print(aligned(line))


def _cells(row: ClauseRow) -> list[str]:
    figure = row.value + (" " + row.unit if row.unit and row.value != BLANK else "")
    if row.basis:
        figure = tr("{} ({})", figure, row.basis)
    limit = row.limit.replace("≥", ">=").replace("≤", "<=")  # a terminal may draw these wide
    return [localized("{}", one) for one in (figure, row.interval, limit, row.margin)]


def _print_list(console: Console, heading: str, texts: Sequence[str]) -> None:
    if texts:
        console.print()
        if heading:
            console.print(localized(heading), style="bold")
    for text in texts:
        print_wrapped(console, _plain(text), "- ", "  ")


def _plain(text: str) -> str:
    """A pack comes from another party, and an escape code in it could redraw the answer."""
    return "".join(one if one.isprintable() else " " for one in localized(text))
