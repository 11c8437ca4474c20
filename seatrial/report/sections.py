"""What a page holds below its first screen: a section for each stage that left something."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from jinja2 import UndefinedError
from markupsafe import Markup

from seatrial.core.readings import Readings
from seatrial.report.charts import doctor, pilot, plan, posttrain, scaling, training
from seatrial.report.charts.timeline import timeline_chart
from seatrial.report.evidence import Evidence
from seatrial.report.figures import planning, posttraining, preparation, scores
from seatrial.report.figures import training as training_figures
from seatrial.report.figures.figure import Figure
from seatrial.report.rendering import render
from seatrial.stages.data.account import Account
from seatrial.stages.evaluate.scores import Score, SubjectScore, over_questions
from seatrial.stages.pilot.record import PilotRecord
from seatrial.stages.plan.record import Plan
from seatrial.stages.train.stability import Timeline

_Contents = dict[str, Any]
"""A template's values. `figures` and `charts` are shown alike in every section."""

_GROUP = re.compile(r"eval/(hard|category/\w+)/accuracy")
_DAMAGE = (ArithmeticError, LookupError, TypeError, ValueError, UndefinedError)


@dataclass(frozen=True)
class Section:
    name: str
    title: str
    html: Markup


def sections_of(run: Evidence, answered: set[str]) -> Iterator[Section]:
    """Without the figures that the first screen has. A damaged file costs only its section."""
    for name, (title, gather) in _SECTIONS.items():
        try:
            contents: _Contents = {"figures": [], "charts": []} | gather(run)
            figures: list[Figure] = contents["figures"]
            contents["figures"] = [one for one in figures if one.metric not in answered]
            if any(contents.values()):
                html = render(f"{name}.html.jinja", result=run.result, **contents)
                yield Section(name, title, html)
        except _DAMAGE as error:
            cause = f"{type(error).__name__}: {error}"[:300]
            yield Section(name, title, render("damaged.html.jinja", cause=cause))


def _data(run: Evidence) -> _Contents:
    account = run.record("data/account", Account)
    return {
        "figures": list(preparation.data(run.result)),
        "account": account if account and account.domains else None,
    }


def _scaling(run: Evidence) -> _Contents:
    points = run.columns("scaling/points")
    return {
        "figures": [*preparation.law(run.result), *preparation.forecasts(run.result)],
        "charts": list(scaling.charts_of(points, run.result)) if points else [],
    }


def _pilots(run: Evidence) -> _Contents:
    record = run.record("pilot/pilots", PilotRecord)
    return {
        "figures": list(preparation.savings(run.result)),
        "charts": list(pilot.charts_of(run.columns("pilot/runs"), record)),
        "pilots": record,
    }


def _plan(run: Evidence) -> _Contents:
    record = run.record("plan/layouts", Plan)
    return {
        "figures": list(planning.plan(run.result)),
        "charts": list(plan.charts_of(record)) if record else [],
        "plan": record,
    }


def _training(run: Evidence) -> _Contents:
    return {
        "figures": [*training_figures.learning(run.result), *training_figures.speed(run.result)],
        "charts": list(training.charts_of(run)),
        "choices": run.result.choices,
    }


def _stability(run: Evidence) -> _Contents:
    timeline, metrics = run.record("train/timeline", Timeline), run.result.metrics
    own = "host/stability" if "emulates" in run.result.environment else "stability"
    lost = [(k.split("/")[-1], v) for k, v in metrics.items() if k.startswith(f"{own}/lost_")]
    kept = ("steps that were kept", metrics.get(f"{own}/kept_seconds"))
    return {
        "figures": list(training_figures.stability(run.result)),
        "charts": [timeline_chart(timeline)] if timeline else [],
        "timeline": timeline,
        "wall": metrics.get(f"{own}/wall_seconds"),
        "spent": [kept, *sorted(lost, key=lambda item: -item[1])] if lost else [],
    }


def _posttraining(run: Evidence) -> _Contents:
    return {
        "figures": list(posttraining.posttraining(run.result)),
        "charts": list(posttrain.charts_of(run)),
    }


def _scores(run: Evidence) -> _Contents:
    rows = [*_groups(run.result.metrics), *_subjects(run)]
    return {
        "figures": list(scores.scores(run.result)),
        "rows": rows,
        "exam": rows and scores.exam_title(run.result),
    }


def _groups(metrics: Mapping[str, float]) -> Iterator[tuple[str, list[Score | None]]]:
    for group in filter(None, map(_GROUP.fullmatch, metrics)):
        names = [f"eval/{group[1]}/{way}" for way in ("cloze_accuracy", "accuracy")]
        ends = ("", "_low", "_high")
        yield (
            group[1].removeprefix("category/"),
            [Score(*(metrics[n + end] for end in ends)) if n in metrics else None for n in names],
        )


def _subjects(run: Evidence) -> Iterator[tuple[SubjectScore, list[Score | None]]]:
    for subject in map(SubjectScore.model_validate, run.json("eval/subjects") or ()):
        tallies = [(right, subject.questions) for right in (subject.cloze_right, subject.right)]
        yield subject, [None if n is None else over_questions([(n, of)]) for n, of in tallies]


def _devices(run: Evidence) -> _Contents:
    readings = run.record("doctor/readings", Readings)
    return {
        "figures": list(preparation.devices(run.result)),
        "charts": list(doctor.charts_of(readings)) if readings else [],
        "readings": readings,
    }


_SECTIONS: dict[str, tuple[str, Callable[[Evidence], _Contents]]] = {
    "data": ("Data", _data),
    "scaling": ("Scaling law", _scaling),
    "pilots": ("Pilots", _pilots),
    "plan": ("Plan", _plan),
    "training": ("Training", _training),
    "stability": ("Stability", _stability),
    "posttraining": ("Post-training", _posttraining),
    "scores": ("Scores", _scores),
    "devices": ("Devices", _devices),
}
