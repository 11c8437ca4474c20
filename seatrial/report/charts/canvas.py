"""A chart is inline SVG. It holds numbers and our own words, never users' text."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

INK, MEASURED, MODELLED = "#1d2733", "#1769aa", "#c2570c"
_STYLE = {
    "svg.fonttype": "none",  # the browser draws the text, in either language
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


def cross_out(axes: Axes, x: NDArray[np.float64]) -> None:
    """Marks runs that diverged, along the top."""
    axes.plot(x, np.full(len(x), 0.96), "x", c=MODELLED, transform=axes.get_xaxis_transform())
