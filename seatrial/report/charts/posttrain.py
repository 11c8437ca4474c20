"""Post-training's charts: each phase's loss, and what DPO does to both replies."""

from collections.abc import Iterator

from seatrial.report.charts.canvas import INK, MEASURED, Chart, axes_of
from seatrial.report.charts.training import loss_chart
from seatrial.report.evidence import Evidence
from seatrial.report.figures.posttraining import PHASES

_CAPTIONS = {
    "sft": "Nats a token of the replies. The model is that of the lowest dot after the first.",
    "reward": "Nats a pair; 0.69 is chance.",
    "dpo": "Nats a pair, with the chosen replies' own loss added.",
}


def charts_of(run: Evidence) -> Iterator[Chart]:
    for phase, title in PHASES.items():
        if steps := run.columns(f"posttrain/{phase}/steps"):
            chart = loss_chart(steps, run.columns(f"posttrain/{phase}/validation"), None)
            yield Chart(title, _CAPTIONS[phase], chart.svg)
    if steps := run.columns("posttrain/dpo/steps"):
        chart = Chart("DPO's replies", "The mean log-probability of a reply, in each step's pairs.")
        with axes_of(chart, "step", "log-probability") as axes:
            for side, colour, line in (("chosen", MEASURED, "-"), ("rejected", INK, ":")):
                axes.plot(steps["step"], steps[f"{side}_logprob"], line, c=colour, lw=1, label=side)
            axes.legend()
        yield chart
