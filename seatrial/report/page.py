"""A run's folder becomes one HTML file that needs no network and no script."""

import csv
import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from seatrial.core.errors import BadInput
from seatrial.core.files import write_atomically
from seatrial.core.readings import Readings
from seatrial.core.results import Result
from seatrial.report import (
    charts,
    doctor_charts,
    pilot_charts,
    plan_charts,
    posttrain,
    scaling_charts,
)
from seatrial.report.figures import caveats, exam_title, headline_figures
from seatrial.report.summary import REPORT_FILE
from seatrial.report.templates import render
from seatrial.report.timeline_chart import timeline_chart
from seatrial.stages.data.account import Account
from seatrial.stages.pilot.record import PilotRecord
from seatrial.stages.plan.record import Plan
from seatrial.stages.train.stability import Timeline

_GROUP = re.compile(r"eval/(hard|category/\w+)/accuracy")
_LOST = "stability/lost_seconds/"


def write_page(result: Result, folder: Path) -> Path:
    try:
        text = _text(result, folder, "doctor/readings")
        readings = Readings.model_validate_json(text) if text else None
        text = _text(result, folder, "train/timeline")
        timeline = Timeline.model_validate_json(text) if text else None
        text = _text(result, folder, "plan/layouts")
        plan = Plan.model_validate_json(text) if text else None
        text = _text(result, folder, "data/account")
        account = Account.model_validate_json(text) if text else None
        text = _text(result, folder, "pilot/pilots")
        pilots = PilotRecord.model_validate_json(text) if text else None
        points = _columns(result, folder, "scaling/points")
        html = render(
            "page.html.jinja",
            plan=plan,
            planning=list(plan_charts.charts_of(plan)) if plan else [],
            exam=exam_title(result),
            groups=[name.rpartition("/")[0] for name in result.metrics if _GROUP.fullmatch(name)],
            readings=readings,
            timeline=timeline,
            stability=[timeline_chart(timeline)] if timeline else [],
            doctor=list(doctor_charts.charts_of(readings)) if readings else [],
            result=result,
            caveats=caveats(result),
            figures=headline_figures(result),
            training=list(_training_charts(result, folder)),
            forecast=list(scaling_charts.charts_of(points, result)) if points else [],
            pilots=pilots,
            posttraining=list(posttrain.charts_of(partial(_columns, result, folder))),
            piloting=list(pilot_charts.charts_of(_columns(result, folder, "pilot/runs"), pilots)),
            time_items=_time_items(result),
            account=account,
            subjects=_json(result, folder, "eval/subjects"),
        )
    except (KeyError, ValueError) as error:
        raise BadInput(f"A file in {folder} is damaged ({error!r}). Copy the run again.") from error
    write_atomically(folder / REPORT_FILE, html)
    return folder / REPORT_FILE


def _training_charts(result: Result, folder: Path) -> Iterator[charts.Chart]:
    if runs := _columns(result, folder, "speedup/runs"):
        yield charts.speedup_chart(runs)
    if not (steps := _columns(result, folder, "train/steps")):
        return
    validation = _columns(result, folder, "train/validation")
    yield charts.loss_chart(steps, validation, result.metrics.get("scaling/predicted_loss"))
    tokens_per_step = result.metrics["train/tokens"] / result.metrics["train/steps_done"]
    speed_title = "The host's throughput" if "emulates" in result.environment else "Throughput"
    for title, caption, values in (
        (speed_title, "Tokens a second, step by step.", tokens_per_step / steps["seconds"]),
        ("Gradient norm", "Before clipping.", steps["grad_norm"]),
        ("Learning rate", "", steps["lr"]),
    ):
        yield charts.step_chart(title, caption, steps["step"], values)
    if exams := _columns(result, folder, "train/exams"):
        for name in (name for name in exams if name != "step"):
            title = name.removeprefix("eval/").replace("_", " ").capitalize()
            yield charts.step_chart(
                title, "In the exam, during training.", exams["step"], exams[name]
            )
    if experts := _columns(result, folder, "train/experts"):
        for title, caption, column in (
            ("Expert load", "The busiest expert of any layer, over an even share.", "imbalance"),
            (
                "Dropped by experts",
                "The share of choices that were past capacity.",
                "dropped_share",
            ),
        ):
            yield charts.step_chart(title, caption, experts["step"], experts[f"moe/{column}"])


def _time_items(result: Result) -> list[tuple[str, float]]:
    metrics = result.metrics
    if not metrics.get("stability/wall_seconds"):
        return []
    lost = [
        (k.removeprefix(_LOST).replace("_", " "), v)
        for k, v in metrics.items()
        if k.startswith(_LOST)
    ]
    return [
        ("steps that were kept", metrics["stability/kept_seconds"]),
        *sorted(lost, key=lambda item: -item[1]),
    ]


def _text(result: Result, folder: Path, name: str) -> str | None:
    """A partial copy of a run still gets a page, without the parts that it lacks."""
    path = folder / result.files.get(name, "")
    return path.read_text("utf-8") if path.is_file() else None


def _json(result: Result, folder: Path, name: str) -> Any:
    return json.loads(_text(result, folder, name) or "null")


def _columns(result: Result, folder: Path, name: str) -> charts.Columns | None:
    rows = list(csv.DictReader((_text(result, folder, name) or "").splitlines()))
    if not rows:
        return None
    return {column: np.array([float(row[column] or "nan") for row in rows]) for column in rows[0]}
