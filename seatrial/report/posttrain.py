"""Post-training's charts: each phase's loss, and what DPO does to both replies."""

from collections.abc import Callable, Iterator

from seatrial.report.charts import INK, MEASURED, Chart, Columns, axes_of, loss_chart

PHASES = {"sft": "SFT", "reward": "Reward model", "dpo": "DPO"}
_CAPTIONS = {
    "sft": "Nats a token of the replies. The model is that of the lowest dot after the first.",
    "reward": "Nats a pair; 0.69 is chance.",
    "dpo": "Nats a pair, with the chosen replies' own loss added.",
}


def charts_of(columns: Callable[[str], Columns | None]) -> Iterator[Chart]:
    for phase, title in PHASES.items():
        if steps := columns(f"posttrain/{phase}/steps"):
            chart = loss_chart(steps, columns(f"posttrain/{phase}/validation"), None)
            yield Chart(title, _CAPTIONS[phase], chart.svg)
    if steps := columns("posttrain/dpo/steps"):
        chart = Chart("DPO's replies", "The mean log-probability of a reply, in each step's pairs.")
        with axes_of(chart, "step", "log-probability") as axes:
            for side, colour, line in (("chosen", MEASURED, "-"), ("rejected", INK, ":")):
                axes.plot(steps["step"], steps[f"{side}_logprob"], line, c=colour, lw=1, label=side)
            axes.legend()
        yield chart
