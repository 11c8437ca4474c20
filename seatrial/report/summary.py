"""Summaries as text: of a run, a ranking, a plan and a model's sizes."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.table import Table
from rich.text import Text

from seatrial.core.errors import BadInput
from seatrial.core.messages import localized, tr
from seatrial.core.results import REPORT_FILE, RESULT_FILE, Result
from seatrial.core.shape import Shape
from seatrial.core.spec import flattened
from seatrial.distributed.layout import Layout, check_layout
from seatrial.report.answers import answers_of
from seatrial.report.figures import caveats, headline_figures
from seatrial.report.formatting import Figure
from seatrial.report.imported import imported_answers
from seatrial.report.screen import screen_figures, screen_lines, status_of
from seatrial.report.terminal import number
from seatrial.stages.screen.record import Screen
from seatrial.stages.verdict.record import Verdict

_WIDTH, _LEAST_ROOM = 100, 24
_CLAUSE = re.compile(r".+?(?:[.;:,] |[。；：，]|$)", re.DOTALL)
# Chinese may break after any character, but not in a path or before its punctuation.
_WORD = re.compile(
    r"(?:[!-~]*/[^\s/]+/\S*|[\u4e00-\u9fff]|[^\s\u4e00-\u9fff]+)[。；：，、）]*\s*|\s+"
)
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
    console.print()
    print_wrapped(console, localized(_heading(result)), style="bold")
    with suppress(BadInput):  # without its verdict, the answer might be too kind
        verdict = Verdict.of_run(folder)
        answers = imported_answers(result) if result.is_imported else answers_of(result, verdict)
        for answer in answers[:1]:
            words = tr("{} {}. {}", tr(answer.question), tr(answer.word), tr(answer.remark))
            print_wrapped(console, localized(words))
    of_screen = [] if "train/steps" in result.files else screen_figures(result)
    _print_figures(console, [*of_screen, *headline_figures(result)])
    if "screen/screen" in result.files:
        with suppress(BadInput):  # a copy of the run may lack the file
            for line in screen_lines(
                Screen.of_run(folder), folder / result.files["screen/exclude"]
            ):
                print_wrapped(console, localized(line), indent="  ")
    if result.choices:
        chosen = (
            f"{key}={one.value} ({localized(one.origin)})" for key, one in result.choices.items()
        )
        console.print()
        print_wrapped(console, localized("Recipe: {}", ", ".join(chosen)), indent="  ")
    for notice in [*caveats(result), *result.notices]:
        print_wrapped(console, localized(notice), "- ", "  ")
    console.print()
    for label, name in (("Result", RESULT_FILE), ("Report", REPORT_FILE)):
        if (folder / name).exists():
            console.print(f"{localized(label)}: {folder / name}", soft_wrap=True)


def _heading(result: Result) -> str:
    facts, status = result.environment, tr(status_of(result).upper())
    if result.command.startswith("seatrial plan") and result.status == "ok":
        if device := facts.get("plan_device"):
            return tr("The plan for {}", device)
        return tr("Predictions for a table of runs")
    if facts.get("device") == "a table of runs":
        return tr("A scaling law, fitted to a table of runs")
    layout = f" ({facts['layout']})" if "layout" in facts else ""
    if result.is_imported and "device" not in facts:
        return tr("{}, by the log of {}{}", status, facts["imported_from"], layout)
    if result.is_imported:
        layout += tr(", from {}", facts["imported_from"])
    return tr("{} on {}{}", status, facts.get("device", tr("an unknown device")), layout)


def _print_figures(console: Console, figures: Sequence[Figure]) -> None:
    rows = [[*map(localized, (one.label, one.value, one.basis, one.remarks))] for one in figures]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for label, value, basis, remarks in rows:
        lead = Text.assemble(
            set_cell_size(label, widths[0] + 2),
            (" " * (widths[1] - cell_len(value)) + value + "  ", "bold"),
            (set_cell_size(basis, widths[2] + 2), "cyan"),
        )
        print_wrapped(console, remarks, lead, " " * lead.cell_len, "dim")


def print_wrapped(
    console: Console, text: str, lead: Text | str = "", indent: str = "", style: str = ""
) -> None:
    """Between clauses where it can. A path or a key is never cut, so that it can be copied."""
    room, lines = max(_LEAST_ROOM, console.width - len(indent)), [""]
    for clause in _CLAUSE.findall(text):
        for piece in [clause] if cell_len(clause.rstrip()) <= room else _WORD.findall(clause):
            if lines[-1] and cell_len(lines[-1] + piece.rstrip()) > room:
                lines.append("")
            lines[-1] += piece
    for place, line in enumerate(lines):
        whole = Text.assemble(indent if place else lead, (line, style))
        whole.rstrip()
        console.print(whole, soft_wrap=True)


def print_ranking(metric: str, runs: Sequence[tuple[int | None, str, Result]]) -> None:
    """Each run's place, name and result. A figure that was not measured says so."""
    labels = {metric: metric} | _RANKING_COLUMNS
    shown = [name for name in labels if any(name in result.metrics for _, _, result in runs)]
    headings = ("place", "run", "status", *(labels[name] for name in shown))
    table = Table(*map(localized, headings), box=None, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for place, name, result in runs:
        cells = (_with_basis(result, one) for one in shown)
        table.add_row(str(place or "-"), name, localized(result.status), *cells)
    plain_console().print(localized("\nRanked by {}", metric), table)


def _with_basis(result: Result, metric: str) -> str:
    if metric not in result.metrics:
        return "-"
    basis = result.basis.get(metric, "measured")
    return number(result.metrics[metric]) + (
        "" if basis == "measured" else f" ({localized(basis)})"
    )


def plain_console() -> Console:
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = min(console.width, _WIDTH) if console.is_terminal else _WIDTH
    return console


def print_shape(shape: Shape, layout: Layout, seq_len: int) -> None:
    check_layout(layout, shape, seq_len, "fp32")
    sizes = dict(flattened(shape.model_dump(mode="json", exclude_defaults=True)))
    rows = {
        "shape": ", ".join(f"{name} {value}" for name, value in sizes.items()),
        "parameters": f"{shape.params:,}",
        **({"active for a token": f"{shape.active_params:,}"} if shape.experts else {}),
        "in a token's matmuls": f"{shape.matmul_params:,}",
        "FLOPs a token": tr("{:,} at train.seq_len={}", shape.flops_per_token(seq_len), seq_len),
    }
    if layout.pp > 1:
        rows["layers a stage"] = " ".join(
            str(len(stage)) for stage in layout.stages(shape, seq_len)
        )
    console = plain_console()
    for name, text in rows.items():
        print_wrapped(console, localized(text), set_cell_size(localized(name), 22), " " * 22)
    console.print()
