"""The page's charts, as inline SVG. They hold numbers and our own words, never users' text."""

import io
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

Columns = Mapping[str, NDArray[np.float64]]

INK, MEASURED, MODELLED = "#1d2733", "#1769aa", "#c2570c"
_RUNGS = ("#7fb3d5", "#3d8fc4", "#145a8d", "#0b3350")
_MAX_POINTS = 600
_STYLE = {
    "svg.fonttype": "none",  # the browser draws the text
    "svg.hashsalt": "seatrial",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa5b1",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8ecf0",
    "legend.frameon": False,
}


@dataclass
class Chart:
    title: str
    caption: str
    svg: str = ""
    is_wide: bool = False
    key: list[tuple[str, str]] = field(default_factory=list)
    """Colours and what they stand for. The page writes it, since it may hold users' text."""


def loss_chart(steps: Columns, validation: Columns | None, predicted: float | None) -> Chart:
    chart = Chart("Loss", "Nats a token.")
    with axes_of(chart, "step", "loss") as axes:
        _curve(axes, steps["step"], steps["loss"], label="training")
        if validation:
            axes.plot(validation["step"], validation["loss"], "o", c=INK, ms=4, label="validation")
        if predicted:
            axes.axhline(predicted, c=MODELLED, ls="--", lw=1.2, label="predicted end (modelled)")
        axes.legend()
    return chart


def step_chart(
    title: str, caption: str, step: NDArray[np.float64], values: NDArray[np.float64]
) -> Chart:
    chart = Chart(title, caption)
    with axes_of(chart, "step", "") as axes:
        _curve(axes, step, values)
        axes.set_ylim(bottom=0)
    return chart


def speedup_chart(runs: Columns) -> Chart:
    chart = Chart("Speed-up", "Strong scaling keeps the global batch; weak keeps each rank's.")
    ranks = runs["ranks"]
    with axes_of(chart, "ranks", "tokens a second") as axes:
        axes.plot(ranks, ranks / ranks[0] * runs["weak_tokens_per_s"][0], ":", c=INK, label="ideal")
        axes.plot(ranks, runs["weak_tokens_per_s"], "s-", c=_RUNGS[0], label="weak")
        axes.plot(ranks, runs["strong_tokens_per_s"], "o-", c=_RUNGS[2], label="strong")
        axes.set_xticks(ranks)
        axes.set_ylim(bottom=0)
        axes.legend()
    return chart


@contextmanager
def axes_of(chart: Chart, x_label: str, y_label: str, height: float = 3.1) -> Iterator[Axes]:
    with mpl.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(10.6 if chart.is_wide else 5.2, height), layout="constrained")
        yield figure.add_subplot(xlabel=x_label, ylabel=y_label)
        text = io.StringIO()
        figure.savefig(
            text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Type", "Format"))
        )
    chart.svg = text.getvalue()[text.getvalue().index("<svg") :]


def _curve(axes: Axes, x: NDArray[np.float64], y: NDArray[np.float64], label: str = "") -> None:
    """A long run is drawn as the means of groups of steps, in a band that keeps every spike."""
    y = np.where(np.isfinite(y), y, np.nan)
    starts = np.arange(0, len(x), math.ceil(len(x) / _MAX_POINTS))
    sizes = np.diff([*starts, len(x)])
    middle, mean = np.add.reduceat(x, starts) / sizes, np.add.reduceat(y, starts) / sizes
    if len(starts) < len(x):
        low, high = np.fmin.reduceat(y, starts), np.fmax.reduceat(y, starts)
        axes.fill_between(middle, low, high, color=MEASURED, alpha=0.2, lw=0)
    axes.plot(middle, mean, c=MEASURED, lw=1, label=label, marker="." if len(x) < 30 else "")


def cross_out(axes: Axes, x: NDArray[np.float64]) -> None:
    """Marks runs that diverged, along the top."""
    axes.plot(x, np.full(len(x), 0.96), "x", c=MODELLED, transform=axes.get_xaxis_transform())
