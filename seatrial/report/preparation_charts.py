"""Charts of the stages before training: the doctor, the scaling law, the pilots and the plan."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle
from statistics import median

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

from seatrial.core.messages import tr
from seatrial.core.readings import Readings
from seatrial.core.results import Result
from seatrial.report.charts import INK, MEASURED, MODELLED, Chart, axes_of, cross_out
from seatrial.report.evidence import Columns
from seatrial.report.formatting import abbreviated
from seatrial.stages.importing.record import Bandwidths
from seatrial.stages.pilot.record import MixPath, PilotRecord
from seatrial.stages.plan.stage import WHAT_IFS, Plan
from seatrial.stages.scaling.fitting import Floats
from seatrial.stages.scaling.law import Costs, Law

_COLLECTIVE_COLOURS = (MEASURED, MODELLED, INK, "#1e7b45")

_MOST_SIZES_NAMED = 6
_LEVELS = 4
_NEAR_A_LEVEL = 0.15
_GREY = "#9aa5b1"

_PART_COLOURS = (
    *("#145a8d", "#7fb3d5", "#c2570c", "#8d8d8d", "#9b6fc7", "#e8c547"),
    *("#c9ced4", "#1e7b45", "#6fbf8f", "#b3261e", "#e79a94", "#1d2733"),
)


def doctor_charts(readings: Readings) -> Iterator[Chart]:
    squares = [m for d in readings.devices for m in d.matmuls if m.rows == m.inner == m.columns]
    chart = Chart("Matmuls", tr("Square ones, on the median device."))
    with axes_of(chart, "size", "TFLOP/s") as axes:
        for precision, colour in zip(
            {m.precision: 0 for m in squares}, _COLLECTIVE_COLOURS, strict=False
        ):
            own = [m for m in squares if m.precision == precision]
            sizes = sorted({m.rows for m in own})
            rates = [median(m.tflops for m in own if m.rows == size) for size in sizes]
            axes.plot(sizes, rates, "o-", c=colour, ms=4, label=precision)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:.0f}")
        axes.set_ylim(bottom=0)
        axes.legend()
    yield chart
    if not readings.collectives:
        return
    chart = Chart("Collectives", tr("Bus bandwidth over {} ranks.", readings.ranks))
    with axes_of(chart, "bytes", "GB/s") as axes:
        for kind, colour in zip(
            {t.kind: 0 for t in readings.collectives}, _COLLECTIVE_COLOURS, strict=False
        ):
            points = [
                (t.size_bytes, t.bus_gb_per_s) for t in readings.collectives if t.kind == kind
            ]
            label = kind.replace("_", "-")
            axes.semilogx(*zip(*points, strict=True), "o-", c=colour, ms=4, label=label)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.legend()
    yield chart


def bandwidth_chart(collectives: Sequence[Bandwidths]) -> Chart:
    chart = Chart("Collectives", tr("Bus bandwidth by size."))
    with axes_of(chart, "bytes", "GB/s") as axes:
        for one, colour in zip(collectives, cycle(colormaps["tab10"](range(10)))):
            points = [point for point in one.bus_gb_per_s.items() if point[0]]
            axes.semilogx(*zip(*points, strict=True), "o-", c=colour, ms=4)
            ranks = f" × {one.ranks}" * bool(one.ranks)
            chart.key.append((to_hex(colour), one.operation.replace("_", "-") + ranks))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return chart


def scaling_charts(points: Columns, result: Result) -> Iterator[Chart]:
    """A sweep that could not be fitted still shows its runs."""
    usual = {"flops": 6 * points["params"] * points["tokens"], "unique_tokens": points["tokens"]}
    points = {**usual, "used": np.isfinite(points["loss"]), **points}
    law = Law.from_metrics(result.metrics) if "scaling/E" in result.metrics else None
    costs = Costs.of(points["params"], points["tokens"], points["flops"])
    is_ladder = "hidden" in points or len(np.unique(points["params"])) <= _MOST_SIZES_NAMED
    yield _by_size(points, law, result.metrics) if is_ladder else _by_compute(points, law, costs)
    if law:
        yield _isoflops(points, law, costs)
        yield _residuals(points, law)


def _by_size(points: Columns, law: Law | None, metrics: Mapping[str, float]) -> Chart:
    chart = Chart(
        "Scaling law", tr("Dots are runs, and dashes the law (modelled). A cross diverged.")
    )
    full = metrics.get("train/tokens", 0) if "train/val_loss" in metrics else 0
    span = np.geomspace(points["tokens"].min(), max(points["tokens"].max(), full))
    sizes = np.unique(points["params"])
    with axes_of(chart, "training tokens", "validation loss") as axes:
        for size, colour in zip(sizes, _blues(len(sizes)), strict=True):
            rows = points["params"] == size
            if law:
                curve = law.losses(size + 0 * span, span, metrics.get("data/train_tokens"))
                axes.plot(span, curve, "--", c=colour, lw=1)
            label = abbreviated(size)
            if "hidden" in points:
                label = chart.label(tr("width {:.0f}", points["hidden"][rows][0]))
            axes.plot(
                points["tokens"][rows], points["loss"][rows], "o", c=colour, ms=5, label=label
            )
        cross_out(axes, points["tokens"][np.isnan(points["loss"])])
        if full and (predicted := metrics.get("scaling/predicted_loss")):
            ends = [metrics.get(f"scaling/predicted_loss_{x}", predicted) for x in ("low", "high")]
            axes.plot([full, full], ends, "_-", c=MODELLED, lw=1)
            axes.plot(full, predicted, "D", c=MODELLED, mfc="none", label="full run, predicted")
            axes.plot(full, metrics["train/val_loss"], "*", c=INK, ms=9, label="full run, measured")
        _counts_on_x(axes)
        axes.legend(fontsize=8)
    return chart


def _by_compute(points: Columns, law: Law | None, costs: Costs) -> Chart:
    chart = Chart("Scaling law", tr("Darker dots are larger models. Grey ones were left out."))
    used, flops = points["used"] > 0, points["flops"]
    with axes_of(chart, "training FLOPs", "loss") as axes:
        _dots(axes, flops, points["loss"], points)
        cross_out(axes, flops[np.isnan(points["loss"])])
        if law:
            span = np.geomspace(flops[used].min(), 10 * flops.max(), 20)
            lowest = [law.losses(*costs.curve(budget)).min() for budget in span]
            axes.plot(span, lowest, "--", c=MODELLED, lw=1.2, label="compute-optimal (modelled)")
            axes.legend()
        axes.set_xscale("log")
    return chart


def _isoflops(points: Columns, law: Law, costs: Costs) -> Chart:
    chart = Chart(
        "IsoFLOP curves",
        tr("The law at equal compute (modelled), with the runs near it. A ring is the best size."),
    )
    used, logs = points["used"] > 0, np.log(points["flops"])
    levels, sizes = _levels(logs[used]), points["params"][used]
    shown = (sizes.min() / 2, sizes.max() * 2)
    with axes_of(chart, "parameters", "loss") as axes:
        for level, colour in zip(levels, _blues(len(levels)), strict=True):
            params, tokens = costs.curve(float(np.exp(level)))
            losses = law.losses(params, tokens)
            seen = (params >= shown[0]) & (params <= shown[1])
            seen &= losses <= 1.03 * points["loss"][used].max()
            label = chart.label(tr("{} FLOPs", f"{np.exp(level):.1e}".replace("e+", "e")))
            axes.plot(params[seen], losses[seen], "--", c=colour, lw=1, label=label)
            if seen[best := losses.argmin()]:
                axes.plot(params[best], losses[best], "o", c=MODELLED, mfc="none", ms=8)
            near = used & (np.abs(logs - level) < _NEAR_A_LEVEL)
            axes.plot(points["params"][near], points["loss"][near], "o", c=colour, ms=4)
        _counts_on_x(axes)
        axes.legend(fontsize=8)
    return chart


def _residuals(points: Columns, law: Law) -> Chart:
    chart = Chart("Residuals", tr("Each run's loss over the law's. A trend means a poor forecast."))
    fitted = law.losses(points["params"], points["tokens"], points["unique_tokens"])
    with axes_of(chart, "training FLOPs", "above the law, %") as axes:
        axes.axhline(0, c=MODELLED, ls="--", lw=1)
        misses = 100 * (points["loss"] / fitted - 1)
        reach = max(1e-3, 1.3 * np.abs(misses[points["used"] > 0]).max())
        _dots(axes, points["flops"], np.clip(misses, -reach, reach), points)
        _counts_on_x(axes)
        axes.xaxis.set_major_formatter(lambda value, _: f"{value:.0e}".replace("e+", "e"))
    if np.any(np.abs(misses) > reach):
        chart.caption += tr(" Grey runs at the edge were left out, and lie beyond it.")
    return chart


def _levels(logs: Floats) -> list[float]:
    """In each part of the range, the compute that the most runs have."""
    company = (np.abs(logs[:, None] - logs) < _NEAR_A_LEVEL).sum(1)
    parts = np.minimum(_LEVELS - 1, _LEVELS * (logs - logs.min()) // (np.ptp(logs) or 1))
    return [logs[parts == part][company[parts == part].argmax()] for part in np.unique(parts)]


def _dots(axes: Axes, x: Floats, y: Floats, points: Columns) -> None:
    used, logs = points["used"] > 0, np.log(points["params"])
    shades = colormaps["Blues"](0.35 + 0.65 * (logs - logs.min()) / (np.ptp(logs) or 1))
    axes.scatter(x[used], y[used], s=14, c=shades[used])
    axes.scatter(x[~used], y[~used], s=14, edgecolors=_GREY, facecolors="none")


def _blues(count: int) -> list[object]:
    return [MEASURED] if count == 1 else [*colormaps["Blues"](np.linspace(0.45, 1, count))]


def _counts_on_x(axes: Axes) -> None:
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,)))
    axes.xaxis.set_major_formatter(lambda value, _: abbreviated(value))
    axes.xaxis.set_minor_formatter(NullFormatter())


def pilot_charts(runs: Columns | None, record: PilotRecord | None) -> Iterator[Chart]:
    if runs:
        yield _rates(runs)
    if record and record.mix:
        yield _mix(record.mix)


def _rates(runs: Columns) -> Chart:
    chart = Chart("Learning rate", tr("Each is scaled to its size's width. A cross diverged."))
    widths = runs.get("hidden", 0 * runs["lr"])
    with axes_of(chart, "the full model's peak rate", "validation loss") as axes:
        for width, style in zip(np.unique(widths), ["o-", "s--", "^:"] * len(widths), strict=False):
            rates, losses = runs["full_lr"][widths == width], runs["loss"][widths == width]
            label = chart.label(tr("width {:.0f}", width)) if width else ""
            axes.plot(rates, losses, style, c=MEASURED, label=label)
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
        "Data mix", tr("Each domain's share as the pilots adjusted it. A dot is the frozen one.")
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


def plan_charts(plan: Plan) -> Iterator[Chart]:
    seconds = [layout.seconds_by_part for layout in plan.layouts]
    yield _stacked(Chart("Step time", tr("By part (modelled).")), "seconds", seconds)
    gib = [layout.gib_by_part for layout in plan.layouts]
    caption = tr("By part on the fullest stage, of {:.3g} GiB (modelled).", plan.room_gib)
    yield _stacked(Chart("Memory", caption), "GiB", gib)
    if not plan.what_if:
        return
    chart = Chart(
        "What if", tr("The first layout, with one thing changed. More peak alone lowers MFU.")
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
        for part, colour in zip(rows[0], _PART_COLOURS, strict=False):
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
