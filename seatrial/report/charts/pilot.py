"""The pilots: each arm against the noise between seeds, the rates, and the path of the mix."""

from collections.abc import Iterator

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.ticker import NullFormatter

from seatrial.report.charts.canvas import MEASURED, Chart, axes_of, cross_out
from seatrial.report.evidence import Columns
from seatrial.stages.pilot.record import MixPath, PilotRecord


def charts_of(runs: Columns | None, record: PilotRecord | None) -> Iterator[Chart]:
    if runs:
        yield _rates(runs)
    if record and record.mix:
        yield _mix(record.mix)


def _rates(runs: Columns) -> Chart:
    chart = Chart("Learning rate", "Each is scaled to its size's width. A cross diverged.")
    widths = runs.get("hidden", 0 * runs["lr"])
    with axes_of(chart, "the full model's peak rate", "validation loss") as axes:
        for width, style in zip(np.unique(widths), ["o-", "s--", "^:"] * len(widths), strict=False):
            rates, losses = runs["full_lr"][widths == width], runs["loss"][widths == width]
            axes.plot(rates, losses, style, c=MEASURED, label=f"width {width:.0f}" * bool(width))
        cross_out(axes, runs["full_lr"][np.isnan(runs["loss"])])
        axes.set_xscale("log")
        axes.set_xticks(np.unique(runs["full_lr"]))
        axes.xaxis.set_major_formatter("{x:.2g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
        if widths.any():
            axes.legend()
    return chart


def _mix(path: MixPath) -> Chart:
    chart = Chart(
        "Data mix", "Each domain's share as the pilots adjusted it. A dot is the frozen one."
    )
    palette = colormaps["tab10" if len(path.frozen) <= 10 else "tab20"]
    with axes_of(chart, "part of the pilot", "share of the samples, %") as axes:
        for number, name in enumerate(path.frozen):
            colour = to_hex(palette(number % palette.N))
            shares = [100 * step[name] for step in path.steps.values()]
            axes.plot(list(path.steps), shares, c=colour, lw=1.4)
            axes.plot(1, 100 * path.frozen[name], "o", c=colour)
            chart.key.append((colour, name))
        axes.set_ylim(bottom=0)
    return chart
