"""A verdict, in the terminal and as a page."""

from pathlib import Path

from rich.table import Table
from rich.text import Text

from seatrial.core.files import write_atomically
from seatrial.core.results import Language
from seatrial.report.summary import REPORT_FILE, plain_console
from seatrial.stages.verdict.record import VERDICT_FILE, Side, Verdict

_COLOURS = {"pass": "green", "fail": "red", "inconclusive": "yellow", "not judged": "dim"}


def print_verdict(verdict: Verdict, folder: Path) -> None:
    console = plain_console()
    console.print(
        f"\n{verdict.headline}", style=f"bold {_COLOURS[verdict.verdict]}", soft_wrap=True
    )
    for name, side in (("Baseline ", verdict.baseline), ("Candidate", verdict.candidate)):
        console.print(f"{name} {describe(side)}", soft_wrap=True)
    table = Table(box=None, show_header=False, pad_edge=False)
    for is_short in (True, True, True, False):
        table.add_column(no_wrap=is_short)
    for check in verdict.checks:
        outcome = Text(check.outcome, style=_COLOURS[check.outcome])
        table.add_row(check.group, outcome, Text(check.basis or "", style="cyan"), check.detail)
    console.print("", table, "")
    for label, name in (("Verdict", VERDICT_FILE), ("Report", REPORT_FILE)):
        console.print(f"{label}: {folder / name}", soft_wrap=True)


def write_verdict_page(verdict: Verdict, folder: Path, language: Language = "en") -> Path:
    from seatrial.report.answers import TONES, verdict_answers
    from seatrial.report.charts.verdict import charts_of
    from seatrial.report.rendering import render

    ours, theirs = verdict.baseline.environment, verdict.candidate.environment
    html = render(
        "verdict.html.jinja",
        language=language,
        verdict=verdict,
        answers=list(verdict_answers(verdict)),
        tones=TONES,
        describe=describe,
        charts=list(charts_of(verdict)),
        environment={key: (ours.get(key, ""), theirs.get(key, "")) for key in ours | theirs},
    )
    write_atomically(folder / REPORT_FILE, html)
    return folder / REPORT_FILE


def describe(side: Side) -> str:
    facts = (side.environment.get(key) for key in ("device", "precision", "layout"))
    repeats = f"{len(side.runs)} repeats" if len(side.runs) > 1 else None
    return "; ".join(filter(None, [*facts, repeats]))
