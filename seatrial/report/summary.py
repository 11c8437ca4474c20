"""The summary that a run prints when it ends."""

from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table

from seatrial.core.results import RESULT_FILE, Result
from seatrial.report.figures import caveats, headline_figures
from seatrial.report.numbers import number

REPORT_FILE = "report.html"
_RANKING_COLUMNS = {
    "train/val_loss": "loss",
    "train/tokens_per_s": "tokens/s",
    "train/mfu": "MFU",
    "stability/goodput": "goodput",
    "energy/joules_per_token": "J/token",
    "eval/accuracy": "by letter",
    "eval/cloze_accuracy": "by cloze",
}


def print_summary(result: Result, folder: Path) -> None:
    console = plain_console()
    device = result.environment.get("device", "an unknown device")
    layout = f" ({result.environment['layout']})" if "layout" in result.environment else ""
    console.print(f"\n{result.status.upper()} on {device}{layout}", style="bold")
    table = Table(box=None, show_header=False, pad_edge=False)
    for justify, style in (("left", ""), ("right", "bold"), ("left", "cyan")):
        table.add_column(justify=justify, style=style, no_wrap=True)  # type: ignore[arg-type]
    table.add_column(style="dim")
    for figure in headline_figures(result):
        table.add_row(figure.label, figure.value, figure.basis, figure.remarks)
    console.print(table)
    if result.choices:
        chosen = (f"{key}={one.value} ({one.origin})" for key, one in result.choices.items())
        console.print(f"\nRecipe: {', '.join(chosen)}")
    for notice in [*caveats(result), *result.notices]:
        console.print(f"- {notice}")
    console.print()
    for label, name in (("Result", RESULT_FILE), ("Report", REPORT_FILE)):
        if (folder / name).exists():
            console.print(f"{label}: {folder / name}", soft_wrap=True)


def print_ranking(metric: str, runs: Sequence[tuple[int | None, str, Result]]) -> None:
    """Each run's place, name and result. A figure that was not measured says so."""
    labels = {metric: metric} | _RANKING_COLUMNS
    shown = [name for name in labels if any(name in result.metrics for _, _, result in runs)]
    table = Table(
        "place", "run", "status", *(labels[name] for name in shown), box=None, pad_edge=False
    )
    for place, name, result in runs:
        cells = (_with_basis(result, one) for one in shown)
        table.add_row(str(place or "-"), name, result.status, *cells)
    plain_console().print(f"\nRanked by {metric}", table)


def _with_basis(result: Result, metric: str) -> str:
    if metric not in result.metrics:
        return "-"
    basis = result.basis.get(metric, "measured")
    return number(result.metrics[metric]) + ("" if basis == "measured" else f" ({basis})")


def plain_console() -> Console:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200  # a log file should get one figure a line
    return console
