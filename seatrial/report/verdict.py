"""A verdict in the terminal, as a page, and as Markdown for a scheduled run."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from rich.cells import set_cell_size
from rich.table import Table
from rich.text import Text

from seatrial.core.messages import localized, tr
from seatrial.core.results import REPORT_FILE, Language, Result
from seatrial.core.secrets import redact
from seatrial.core.writing import write_atomically
from seatrial.report.figures import headline_figures
from seatrial.report.summary import plain_console
from seatrial.stages.verdict.record import VERDICT_FILE, Check, Row, Side, Verdict

_COLOURS = {"pass": "green", "fail": "red", "inconclusive": "yellow", "not judged": "dim"}
_MOST_HOSTS = 3


def print_verdict(verdict: Verdict, folder: Path) -> None:
    console = plain_console()
    first, *others = map(localized, verdict.headlines)
    console.print(f"\n{first}", style=f"bold {_COLOURS[verdict.verdict]}")
    console.print(*others, "", sep="\n")
    for name, side in (("Baseline", verdict.baseline), ("Candidate", verdict.candidate)):
        console.print(set_cell_size(localized(name), 10), localized(describe(side)), sep="")
    console.print("", _checks_table(verdict), "")
    if verdict.differences:
        table = _table("what differs", "baseline", "candidate")
        for row in verdict.differences:
            table.add_row(row.label, row.baseline, row.candidate)
        console.print(table, "")
    if notes := [*reasons(verdict), *verdict.caveats]:
        bullets = Table.grid("", "", padding=(0, 1))
        bullets.columns[1].overflow = "fold"
        for note in notes:
            bullets.add_row("-", localized(note))
        console.print(bullets, "")
    for label, name in (("Verdict", VERDICT_FILE), ("Report", REPORT_FILE)):
        console.print(f"{localized(label)}: {folder / name}", soft_wrap=True)


def write_verdict_page(verdict: Verdict, folder: Path, language: Language = "en") -> Path:
    from seatrial.report.answers import TONES, verdict_answers
    from seatrial.report.rendering import can_draw, render

    charts = []
    if can_draw():
        from seatrial.report.charts import verdict_charts

        charts = list(verdict_charts(verdict))
    ours, theirs = verdict.baseline.environment, verdict.candidate.environment
    html = render(
        "verdict.html.jinja",
        language=language,
        verdict=verdict,
        answers=list(verdict_answers(verdict)),
        tones=TONES,
        describe=describe,
        charts=charts,
        environment={key: (ours.get(key, ""), theirs.get(key, "")) for key in ours | theirs},
    )
    write_atomically(folder / REPORT_FILE, html)
    return folder / REPORT_FILE


def describe(side: Side) -> str:
    facts, hosts = side.environment, side.hosts
    more = tr(" and {} more", len(hosts) - _MOST_HOSTS) * (len(hosts) > _MOST_HOSTS)
    parts = (
        side.log and tr("{}, imported from {}", side.log, facts["imported_from"]),
        f"{side.devices} x " * bool(side.devices)
        + facts.get("device", tr("an unknown device") * bool(side.log)),
        *(facts.get(key) for key in ("precision", "layout")),
        tr("{} repeats", len(side.runs)) * (len(side.runs) > 1),
        tr("on {}{}", ", ".join(hosts[:_MOST_HOSTS]), more) * bool(hosts),
        side.date and side.date[:16].replace("T", " "),
    )
    return tr("; ").join(part for part in parts if part)


def reasons(verdict: Verdict) -> Iterator[str]:
    """What the table cannot say. The first release's verdicts have no cells, so all is said."""
    has_cells = any(check.row != Row() for check in verdict.checks)
    told = {verdict.headlines[0].partition(": ")[2]}
    for check in verdict.checks:
        is_blank = check.row == Row()
        if (check.outcome in ("fail", "inconclusive") or is_blank or not has_cells) and not any(
            text.startswith(check.detail) for text in told
        ):
            told.add(check.detail)
            yield check.detail


def _checks_table(verdict: Verdict) -> Table:
    table, group = _table("check", "baseline", "candidate", "limit", "outcome"), None
    for column in table.columns[1:4]:
        column.justify = "right"
    for check in verdict.checks:
        if check.group != group:
            table.add_row(Text(localized(group := check.group), style="bold"))
        table.add_row(f"  {localized(check.label)}", *_cells(check.row), _outcome(check))
        for row in check.beside:
            table.add_row(f"    {localized(row.label)}", *_cells(row), style="dim")
    return table


def _table(*headings: str) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(localized(heading), overflow="fold")
    return table


def _cells(row: Row) -> Iterator[str]:
    return map(localized, (row.baseline, row.candidate, row.limit))


def _outcome(check: Check) -> Text:
    is_emulated = check.basis == "emulated" and (
        check.row != Row() or check.outcome != "not judged"
    )
    words = tr(check.outcome) + tr(" (emulated)") * is_emulated
    return Text(localized(words), style=_COLOURS[check.outcome])


def markdown_summary(
    headline: str, results: Mapping[Path, Result], verdicts: Mapping[Path, Verdict]
) -> str:
    parts = [f"**{_escaped(headline)}**"]
    for folder, result in results.items():
        parts.append(f"### {_escaped(str(folder))}: {result.status}")
        if verdict := verdicts.get(folder):
            checks = [
                (c.label, c.row.baseline, c.row.candidate, c.row.limit, c.outcome, c.basis or "")
                for c in verdict.checks
            ]
            header = ("check", "baseline", "candidate", "limit", "outcome", "basis")
            parts += [
                _markdown_table(header, checks),
                *map(_escaped, [*reasons(verdict), *verdict.caveats]),
            ]
        figures = [(f.label, f.value, f.basis, f.remarks) for f in headline_figures(result)]
        parts.append(_markdown_table(("figure", "value", "basis", "note"), figures))
    return "\n\n".join(parts) + "\n"


def _markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *([_escaped(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _escaped(text: str) -> str:
    """Paths and errors are users' text."""
    return re.sub(r"([\\`*_\[\]<>|#!&~])", r"\\\1", " ".join(redact(text).split()))
