"""The charts of the doctor's readings."""

from collections.abc import Iterator
from statistics import median

from matplotlib.ticker import EngFormatter

from seatrial.core.readings import Readings
from seatrial.report.charts.canvas import INK, MEASURED, MODELLED, Chart, axes_of

_COLOURS = (MEASURED, MODELLED, INK)


def charts_of(readings: Readings) -> Iterator[Chart]:
    squares = [m for d in readings.devices for m in d.matmuls if m.rows == m.inner == m.columns]
    chart = Chart("Matmuls", "Square ones, on the median device.")
    with axes_of(chart, "size", "TFLOP/s") as axes:
        for precision, colour in zip({m.precision: 0 for m in squares}, _COLOURS, strict=False):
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
    chart = Chart("Collectives", f"Bus bandwidth over {readings.ranks} ranks.")
    with axes_of(chart, "bytes", "GB/s") as axes:
        for kind, colour in zip({t.kind: 0 for t in readings.collectives}, _COLOURS, strict=True):
            points = [
                (t.size_bytes, t.bus_gb_per_s) for t in readings.collectives if t.kind == kind
            ]
            label = kind.replace("_", "-")
            axes.semilogx(*zip(*points, strict=True), "o-", c=colour, ms=4, label=label)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.legend()
    yield chart
