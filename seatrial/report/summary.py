"""The summary that a run prints when it ends."""

from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table

from seatrial.core.results import RESULT_FILE, Result
from seatrial.report.figures import DEMO_NOTE, headline_figures

REPORT_FILE = "report.html"


def print_summary(result: Result, folder: Path) -> None:
    console = _console()
    device = result.environment.get("device", "an unknown device")
    layout = f" ({result.environment['layout']})" if "layout" in result.environment else ""
    console.print(f"\n{result.status.upper()} on {device}{layout}", style="bold")
    table = Table(box=None, show_header=False, pad_edge=False)
    for justify, style in (("left", ""), ("right", "bold"), ("left", "cyan")):
        table.add_column(justify=justify, style=style, no_wrap=True)  # type: ignore[arg-type]
    table.add_column(style="dim")
    for figure in headline_figures(result):
        table.add_row(figure.label, figure.value, figure.basis, figure.note)
    console.print(table)
    if result.choices:
        chosen = (f"{key}={one.value} ({one.origin})" for key, one in result.choices.items())
        console.print(f"\nRecipe: {', '.join(chosen)}")
    for notice in [*([DEMO_NOTE] if result.is_demo_exam else []), *result.notices]:
        console.print(f"- {notice}")
    console.print()
    for label, name in (("Result", RESULT_FILE), ("Report", REPORT_FILE)):
        if (folder / name).exists():
            console.print(f"{label}: {folder / name}", soft_wrap=True)


def print_comparison(results: Sequence[tuple[str, Result]]) -> None:
    """A multirun's jobs, side by side."""
    columns = [{figure.label: figure for figure in headline_figures(r)} for _, r in results]
    table = Table("", "", *(name for name, _ in results), box=None, pad_edge=False)
    table.add_row("Status", "", *(result.status for _, result in results))
    for label, figure in {k: v for column in columns for k, v in column.items()}.items():
        values = (column[label].value if label in column else "-" for column in columns)
        table.add_row(label, figure.basis, *values)
    _console().print("", table)


def _console() -> Console:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200  # a log file should get one figure a line
    return console
