"""A run's curves, step by step, and its speed-up over ranks."""

import math
from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import NDArray

from seatrial.report.charts.canvas import INK, MEASURED, MODELLED, Chart, axes_of
from seatrial.report.evidence import Columns, Evidence

_MAX_POINTS = 600
_WEAK, _STRONG = "#7fb3d5", "#145a8d"
_OF_EXPERTS = {
    "moe/imbalance": ("Expert load", "The busiest expert of any layer, over an even share."),
    "moe/dropped_share": ("Dropped by experts", "The share of choices that were past capacity."),
}


def charts_of(run: Evidence) -> Iterator[Chart]:
    if runs := run.columns("speedup/runs"):
        yield _speedup_chart(runs)
    if not (steps := run.columns("train/steps")):
        return
    metrics = run.result.metrics
    loss = loss_chart(steps, run.columns("train/validation"), metrics.get("scaling/predicted_loss"))
    if hard := metrics.get("stability/hard_batches"):
        loss.caption += f" {hard:,} brief rises are taken for hard batches, not spikes."
    yield loss
    tokens_per_step = metrics["train/tokens"] / metrics["train/steps_done"]
    speed_title = "The host's throughput" if "emulates" in run.result.environment else "Throughput"
    for title, caption, values in (
        (speed_title, "Tokens a second, step by step.", tokens_per_step / steps["seconds"]),
        ("Gradient norm", "Before clipping.", steps["grad_norm"]),
        ("Learning rate", "", steps["lr"]),
    ):
        yield _step_chart(title, caption, steps["step"], values)
    if exams := run.columns("train/exams"):
        for name in (name for name in exams if name != "step"):
            title = name.removeprefix("eval/").replace("_", " ").capitalize()
            yield _step_chart(title, "In the exam, during training.", exams["step"], exams[name])
    if experts := run.columns("train/experts"):
        for column, (title, caption) in _OF_EXPERTS.items():
            yield _step_chart(title, caption, experts["step"], experts[column])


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


def _step_chart(
    title: str, caption: str, step: NDArray[np.float64], values: NDArray[np.float64]
) -> Chart:
    chart = Chart(title, caption)
    with axes_of(chart, "step", "") as axes:
        _curve(axes, step, values)
        axes.set_ylim(bottom=0)
    return chart


def _speedup_chart(runs: Columns) -> Chart:
    chart = Chart("Speed-up", "Strong scaling keeps the global batch; weak keeps each rank's.")
    ranks = runs["ranks"]
    with axes_of(chart, "ranks", "tokens a second") as axes:
        axes.plot(ranks, ranks / ranks[0] * runs["weak_tokens_per_s"][0], ":", c=INK, label="ideal")
        axes.plot(ranks, runs["weak_tokens_per_s"], "s-", c=_WEAK, label="weak")
        axes.plot(ranks, runs["strong_tokens_per_s"], "o-", c=_STRONG, label="strong")
        axes.set_xticks(ranks)
        axes.set_ylim(bottom=0)
        axes.legend()
    return chart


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
