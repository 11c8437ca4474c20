"""Charts of training and of a verdict, as inline SVG. None holds a user's text."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from seatrial.core.messages import tr
from seatrial.report.evidence import Columns, Evidence
from seatrial.report.figures import PHASES
from seatrial.stages.importing.record import SAMPLE
from seatrial.stages.train.stability import Timeline
from seatrial.stages.verdict.record import Verdict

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

_MAX_POINTS = 600
_WEAK, _STRONG = "#7fb3d5", "#145a8d"
_OF_EXPERTS = {
    "moe/imbalance": ("Expert load", tr("The busiest expert of any layer, over an even share.")),
    "moe/dropped_share": (
        "Dropped by experts",
        tr("The share of choices that were past capacity."),
    ),
}

_COLOURS = {
    "kept": MEASURED,
    "start_up": "#b8c2cc",
    "checkpoint": "#1e7b45",
    "data_wait": "#5bc0be",
    "detection": "#b3261e",
    "restart": "#f0a030",
    "repeated_steps": "#9b6fc7",
    "skipped_steps": "#000000",
    "other": "#e2e7ec",
}
_DRAWN_AS = {"peak_probe": "start_up", "rollback": "restart"}
_MOST_NUMBERS = 30

_CAPTIONS = {
    "sft": tr("Nats a token of the replies. The model is that of the lowest dot after the first."),
    "reward": tr("Nats a pair; 0.69 is chance."),
    "dpo": tr("Nats a pair, with the chosen replies' own loss added."),
}

_LEAST_ERROR = 1e-8
_TIMED = ("speed", "collectives")


@dataclass
class Chart:
    title: str
    caption: str
    svg: str = ""
    is_wide: bool = False
    key: list[tuple[str, str]] = field(default_factory=list)
    """Colours and what they stand for. The page writes it, since it may hold users' text."""
    labels: dict[str, str] = field(default_factory=dict)

    def label(self, message: str) -> str:
        """Remembers a label's id, which matplotlib drops. One without arguments needs none."""
        return self.labels.setdefault(message, message)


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


def training_charts(run: Evidence) -> Iterator[Chart]:
    if runs := run.columns("speedup/runs"):
        yield _speedup_chart(runs)
    if not (steps := run.columns("train/steps")):
        return
    metrics = run.result.metrics
    loss = loss_chart(steps, run.columns("train/validation"), metrics.get("scaling/predicted_loss"))
    if hard := metrics.get("stability/hard_batches"):
        loss.caption += tr(" {:,} brief rises are taken for hard batches, not spikes.", hard)
    yield loss
    tokens_per_step = metrics["train/tokens"] / metrics["train/steps_done"]
    speed_title = "The host's throughput" if "emulates" in run.result.environment else "Throughput"
    for title, caption, values in (
        (speed_title, tr("Tokens a second, step by step."), tokens_per_step / steps["seconds"]),
        ("Gradient norm", tr("Before clipping."), steps["grad_norm"]),
        ("Learning rate", "", steps["lr"]),
    ):
        yield _step_chart(title, caption, steps["step"], values)
    if exams := run.columns("train/exams"):
        for name in (name for name in exams if name != "step"):
            title = name.removeprefix("eval/").replace("_", " ").capitalize()
            yield _step_chart(
                title, tr("In the exam, during training."), exams["step"], exams[name]
            )
    if experts := run.columns("train/experts"):
        for column, (title, caption) in _OF_EXPERTS.items():
            yield _step_chart(title, caption, experts["step"], experts[column])


def imported_charts(run: Evidence) -> Iterator[Chart]:
    """Of whichever columns the log had."""
    steps = run.columns(SAMPLE) or run.columns("train/steps") or {}
    validation, blank = run.columns("train/validation"), {"step": np.zeros(0), "loss": np.zeros(0)}
    charts = []
    if "loss" in steps or validation:
        charts.append(loss_chart(steps if "loss" in steps else blank, validation, None))
    if "timed" in steps and (timed := steps["timed"] > 0).any():
        caption = tr("After warm-up. Stalls and drift show here.")
        charts.append(
            _step_chart("Seconds a step", caption, steps["step"][timed], steps["seconds"][timed])
        )
    for name, title in (("grad_norm", "Gradient norm"), ("lr", "Learning rate")):
        if name in steps:
            charts.append(_step_chart(title, "", steps["step"], steps[name]))
    if charts and SAMPLE in run.result.files:
        charts[0].caption += tr(" The charts show a sample of the steps, with the worst ones.")
    yield from charts


def loss_chart(steps: Columns, validation: Columns | None, predicted: float | None) -> Chart:
    chart = Chart("Loss", tr("Nats a token."))
    with axes_of(chart, "step", "loss") as axes:
        _curve(axes, steps["step"], steps["loss"], label="training")
        if validation:
            axes.plot(validation["step"], validation["loss"], "o", c=INK, ms=4, label="validation")
        if predicted:
            axes.axhline(predicted, c=MODELLED, ls="--", lw=1.2, label="predicted end (modelled)")
        axes.legend()
    return chart


def _step_chart(
    title: str, caption: str, step: NDArray[np.float64], values: NDArray[np.float64]
) -> Chart:
    chart = Chart(title, caption)
    with axes_of(chart, "step", "") as axes:
        _curve(axes, step, values)
        axes.update_datalim([(step[0], 0)])  # else a flat curve lies on the top edge
        axes.autoscale()
        axes.set_ylim(bottom=0)
    return chart


def _speedup_chart(runs: Columns) -> Chart:
    chart = Chart("Speed-up", tr("Strong scaling keeps the global batch; weak keeps each rank's."))
    ranks = runs["ranks"]
    with axes_of(chart, "ranks", "tokens a second") as axes:
        first = runs.get("weak_tokens_per_s", runs.get("strong_tokens_per_s", ranks))[0]
        axes.plot(ranks, ranks / ranks[0] * first, ":", c=INK, label="ideal")
        if "weak_tokens_per_s" in runs:
            axes.plot(ranks, runs["weak_tokens_per_s"], "s-", c=_WEAK, label="weak")
        if "strong_tokens_per_s" in runs:
            axes.plot(ranks, runs["strong_tokens_per_s"], "o-", c=_STRONG, label="strong")
        axes.set_xticks(ranks)
        axes.set_ylim(bottom=0)
        axes.legend()
    return chart


def _curve(axes: Axes, x: NDArray[np.float64], y: NDArray[np.float64], label: str = "") -> None:
    """A long run is drawn as the means of groups of steps, in a band that keeps every spike."""
    if not len(x):
        return
    y = np.where(np.isfinite(y), y, np.nan)
    starts = np.arange(0, len(x), math.ceil(len(x) / _MAX_POINTS))
    sizes = np.diff([*starts, len(x)])
    middle, mean = np.add.reduceat(x, starts) / sizes, np.add.reduceat(y, starts) / sizes
    if len(starts) < len(x):
        low, high = np.fmin.reduceat(y, starts), np.fmax.reduceat(y, starts)
        axes.fill_between(middle, low, high, color=MEASURED, alpha=0.2, lw=0)
    axes.plot(middle, mean, c=MEASURED, lw=1, label=label, marker="." if len(x) < 30 else "")


def timeline_chart(timeline: Timeline) -> Chart:
    caption = tr("Each rank's time. Numbers are the faults in the table below.") * bool(
        timeline.marks
    )
    chart = Chart("Timeline", caption or tr("Each rank's time."), is_wide=True)
    rows = {rank: row for row, rank in enumerate(timeline.ranks)}
    with axes_of(chart, "seconds", "", height=1.5 + 0.35 * len(rows)) as axes:
        for item, colour in _COLOURS.items():
            label = item.replace("_", " ").replace("kept", "kept steps")
            for rank, spans in timeline.ranks.items():
                if bars := [span[1:] for span in spans if _drawn_as(span[0]) == item]:
                    axes.broken_barh(bars, (rows[rank] - 0.3, 0.6), color=colour, lw=0, label=label)
                    label = ""
        for number, mark in enumerate(timeline.marks, 1):
            hit = [rows[mark.rank]] if mark.rank in rows else list(rows.values())
            axes.plot([mark.seconds] * len(hit), [row - 0.38 for row in hit], "v", c=INK, ms=5)
            if len(timeline.marks) <= _MOST_NUMBERS:
                height = -0.55 - 0.25 * (number % 2 == 0)
                axes.text(mark.seconds, height, str(number), ha="center", fontsize=8)
        axes.set_yticks(list(rows.values()), [chart.label(tr("rank {}", rank)) for rank in rows])
        axes.set_ylim(len(rows) - 0.5, -1.05 if timeline.marks else -0.5)
        axes.set_xlim(left=0)
        axes.grid(axis="y", visible=False)
        axes.set_axisbelow(True)
        if any(timeline.ranks.values()):
            axes.figure.legend(loc="outside lower center", ncols=len(_COLOURS), fontsize=9)
    return chart


def _drawn_as(item: str) -> str:
    return _DRAWN_AS.get(item, item if item in _COLOURS else "other")


def posttrain_charts(run: Evidence) -> Iterator[Chart]:
    for phase, title in PHASES.items():
        if steps := run.columns(f"posttrain/{phase}/steps"):
            chart = loss_chart(steps, run.columns(f"posttrain/{phase}/validation"), None)
            yield Chart(title, _CAPTIONS[phase], chart.svg)
    if steps := run.columns("posttrain/dpo/steps"):
        chart = Chart(
            "DPO's replies", tr("The mean log-probability of a reply, in each step's pairs.")
        )
        with axes_of(chart, "step", "log-probability") as axes:
            for side, colour, line in (("chosen", MEASURED, "-"), ("rejected", INK, ":")):
                axes.plot(steps["step"], steps[f"{side}_logprob"], line, c=colour, lw=1, label=side)
            axes.legend()
        yield chart


def verdict_charts(verdict: Verdict) -> Iterator[Chart]:
    if verdict.layers:
        yield _layers(verdict)
    if verdict.baseline.losses and verdict.candidate.losses:
        yield from _losses(verdict)
    if verdict.baseline.step_seconds and verdict.candidate.step_seconds:
        yield _step_times(verdict)
    if any(check.group in _TIMED and check.value for check in verdict.checks):
        yield _speed(verdict)


def _layers(verdict: Verdict) -> Chart:
    chart = Chart(
        "Layers", tr("How far each is from the baseline's, on the same weights and batch.")
    )
    places = np.arange(len(verdict.layers))
    with axes_of(chart, "layer", "relative error") as axes:
        for label, colour in (("output", MEASURED), ("gradient", MODELLED)):
            errors = [max(getattr(layer, label), _LEAST_ERROR) for layer in verdict.layers]
            axes.semilogy(places, errors, "o-", c=colour, ms=4, label=label)
        shown = [0, *places[1:-1][:: 1 + len(places) // 10], places[-1]]
        short = {"embedding": "embed", "vision encoder": "vision"}
        names = [verdict.layers[place].name.removeprefix("layer ") for place in shown]
        axes.set_xticks(shown, [short.get(name, name) for name in names])
        axes.set_ylim(_LEAST_ERROR / 3, 3)
        axes.legend()
    return chart


def _losses(verdict: Verdict) -> Iterator[Chart]:
    count = min(len(verdict.baseline.losses), len(verdict.candidate.losses))
    ours, theirs = (np.array(side.losses[:count]) for side in (verdict.baseline, verdict.candidate))
    steps = verdict.baseline.loss_steps or 1 + np.arange(count) * verdict.steps_a_loss
    chart = Chart("Loss", tr("Nats a token."))
    with axes_of(chart, "step", "loss") as axes:
        axes.plot(steps, ours, c=INK, lw=1.6, label="baseline")
        axes.plot(steps, theirs, c=MODELLED, lw=0.8, label="candidate")
        axes.legend()
    yield chart
    chart = Chart("Loss difference", tr("The candidate's over the baseline's, step by step."))
    with axes_of(chart, "step", "per cent") as axes, np.errstate(all="ignore"):
        axes.plot(steps, 100 * (theirs / ours - 1), c=MEASURED, lw=1)
    yield chart


def _step_times(verdict: Verdict) -> Chart:
    chart = Chart("Step times", tr("After warm-up. Stalls and drift show here."))
    with axes_of(chart, "step", "seconds") as axes:
        for label, side, colour in (
            ("baseline", verdict.baseline, INK),
            ("candidate", verdict.candidate, MODELLED),
        ):
            steps = side.timed_steps or 1 + np.arange(len(side.step_seconds)) * verdict.steps_a_loss
            axes.plot(steps, side.step_seconds, c=colour, lw=0.8, label=label)
        axes.set_ylim(bottom=0)
        axes.legend()
    return chart


def _speed(verdict: Verdict) -> Chart:
    chart = Chart("Speed", tr("Above 1, the candidate is better. Bars are 95% intervals."))
    checks = [check for check in verdict.checks if check.group in _TIMED and check.value][::-1]
    with axes_of(chart, "share of the baseline", "") as axes:
        for row, check in enumerate(checks):
            colour = INK if check.outcome == "not judged" else MEASURED
            axes.plot([check.low or 0, min(check.high or 0, 3)], [row, row], c=colour, lw=2)
            axes.plot(check.value or 0, row, "o", c=colour)
        if limit := next((check.limit for check in checks if check.limit), None):
            axes.axvline(limit, c=MODELLED, ls="--", lw=1.2, label="threshold")
            axes.legend()
        axes.set_yticks(range(len(checks)), [check.name.replace("_", " ") for check in checks])
        axes.set_ylim(-0.6, len(checks) - 0.1)
    return chart
