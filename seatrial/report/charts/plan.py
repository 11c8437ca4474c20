"""The charts of a plan. Every figure in them is modelled."""

from collections.abc import Iterator, Mapping, Sequence

from seatrial.report.charts.canvas import INK, MEASURED, MODELLED, Chart, axes_of
from seatrial.stages.plan.record import WHAT_IFS, Plan

_COLOURS = (
    *("#145a8d", "#7fb3d5", "#c2570c", "#8d8d8d", "#9b6fc7", "#e8c547"),
    *("#c9ced4", "#1e7b45", "#6fbf8f", "#b3261e", "#e79a94", "#1d2733"),
)


def charts_of(plan: Plan) -> Iterator[Chart]:
    seconds = [layout.seconds_by_part for layout in plan.layouts]
    yield _stacked(Chart("Step time", "By part (modelled)."), "seconds", seconds)
    gib = [layout.gib_by_part for layout in plan.layouts]
    caption = f"By part on the fullest stage, of {plan.room_gib:.3g} GiB (modelled)."
    yield _stacked(Chart("Memory", caption), "GiB", gib)
    if not plan.what_if:
        return
    chart = Chart(
        "What if", "The first layout, with one thing changed. More peak alone lowers MFU."
    )
    with axes_of(chart, "multiple of the device's own", "MFU") as axes:
        for what, colour in zip(WHAT_IFS, (MODELLED, MEASURED, INK), strict=True):
            points = [(row.factor, row.mfu) for row in plan.what_if if row.what == what]
            axes.plot(*zip(*points, strict=True), "o--", c=colour, ms=4, lw=1.2, label=what)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("×{x:g}")
        axes.set_ylim(bottom=0)
        axes.legend()
    yield chart


def _stacked(chart: Chart, unit: str, rows: Sequence[Mapping[str, float]]) -> Chart:
    places, left = range(1, len(rows) + 1), [0.0] * len(rows)
    with axes_of(chart, unit, "layout", height=3.1 if len(rows) > 2 else 2) as axes:
        for part, colour in zip(rows[0], _COLOURS, strict=False):
            sizes = [row[part] for row in rows]
            if any(size > sum(row.values()) / 200 for size, row in zip(sizes, rows, strict=True)):
                label = part.replace("_communication", " comm.").replace("_", " ")
                axes.barh(places, sizes, 0.6, left, color=colour, label=label)
            left = [before + size for before, size in zip(left, sizes, strict=True)]
        axes.set_yticks(places[:: 1 + len(rows) // 12])
        axes.set_ylim(max(2, len(rows)) + 0.6, 0.4)
        axes.set_axisbelow(True)
        axes.figure.legend(loc="outside right upper", fontsize=8)
    return chart
