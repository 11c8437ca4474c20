"""A run's folder becomes one HTML file that needs no network and no script."""

import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import UndefinedError
from markupsafe import Markup

from seatrial.core.errors import BadInput
from seatrial.core.readings import Readings
from seatrial.core.results import REPORT_FILE, Language, Result
from seatrial.core.writing import write_atomically
from seatrial.evaluation.metrics import Score, SubjectScore, over_questions
from seatrial.report import figures
from seatrial.report.answers import TONES, answers_of, predictions_of
from seatrial.report.evidence import Evidence
from seatrial.report.figures import caveats
from seatrial.report.formatting import Figure
from seatrial.report.imported import imported_answers, stated_rows, upset_rows
from seatrial.report.plan_figures import plan_figures
from seatrial.report.rendering import can_draw, render
from seatrial.report.screen import screen_figures, status_of
from seatrial.report.screen_pictures import pictures_of
from seatrial.stages.data.account import Account
from seatrial.stages.data.notes import described
from seatrial.stages.importing.record import RECORD, Imported
from seatrial.stages.pilot.record import PilotRecord
from seatrial.stages.plan.predictions import PREDICTED, Predictions
from seatrial.stages.plan.stage import Plan
from seatrial.stages.screen.record import Screen
from seatrial.stages.train.stability import Timeline
from seatrial.stages.verdict.record import Verdict

if can_draw():
    from seatrial.report.charts import (
        imported_charts,
        posttrain_charts,
        timeline_chart,
        training_charts,
    )
    from seatrial.report.preparation_charts import (
        bandwidth_chart,
        doctor_charts,
        pilot_charts,
        plan_charts,
        scaling_charts,
    )

_STAGE_SECONDS = "/stage_seconds"

_Contents = dict[str, Any]
"""A template's values. `figures` and `charts` are shown alike in every section."""

_GROUP = re.compile(r"eval/(hard|category/\w+)/accuracy")
_DAMAGE = (ArithmeticError, LookupError, TypeError, ValueError, UndefinedError)


def write_page(result: Result, folder: Path, language: Language = "en") -> Path:
    """The page holds both languages, and opens in `language`."""
    verdict = None
    with suppress(BadInput):  # a damaged verdict must not cost the run its page
        verdict = Verdict.of_run(folder)
    answers = imported_answers(result) if result.is_imported else answers_of(result, verdict)
    answered = {figure.metric for answer in answers for figure in answer.figures}

    def place(section: Section) -> bool:
        """Post-training may first pre-train a model, which is not what was asked about."""
        return not (section.name == "posttraining" and not answers)

    html = render(
        "run.html.jinja",
        language=language,
        result=result,
        status=status_of(result),
        verdict=verdict,
        tones=TONES,
        caveats=caveats(result),
        answers=answers,
        predictions=list(predictions_of(result)) if answers and not result.is_imported else [],
        stages={
            name.removesuffix(_STAGE_SECONDS): seconds
            for name, seconds in result.metrics.items()
            if name.endswith(_STAGE_SECONDS)
        },
        sections=sorted(sections_of(Evidence(result, folder), answered), key=place),
        again=_without_out(result.command),
    )
    write_atomically(folder / REPORT_FILE, html)
    return folder / REPORT_FILE


def _without_out(command: str) -> str:
    """With its `out`, the command would find the run ended, and do nothing."""
    try:
        return shlex.join(word for word in shlex.split(command) if not word.startswith("out="))
    except ValueError:
        return command


@dataclass(frozen=True)
class Section:
    name: str
    title: str
    html: Markup


def sections_of(run: Evidence, answered: set[str]) -> Iterator[Section]:
    """The page's sections, without the first screen's figures. A damaged file costs only one."""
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


def _drawn(charts: Callable[[], Iterable[object]]) -> list[object]:
    return list(charts()) if can_draw() else []


def _data(run: Evidence) -> _Contents:
    account = run.record("data/account", Account)
    return {
        "figures": list(figures.data(run.result)),
        "account": account if account and account.domains else None,
        "notes": {kind: what for kind, (_, what) in described().items()},
    }


def _scaling(run: Evidence) -> _Contents:
    points = run.columns("scaling/points")
    return {
        "figures": [*figures.law(run.result), *figures.forecasts(run.result)],
        "charts": _drawn(lambda: scaling_charts(points, run.result)) if points else [],
    }


def _pilots(run: Evidence) -> _Contents:
    record = run.record("pilot/pilots", PilotRecord)
    return {
        "figures": list(figures.savings(run.result)),
        "charts": _drawn(lambda: pilot_charts(run.columns("pilot/runs"), record)),
        "pilots": record,
    }


def _plan(run: Evidence) -> _Contents:
    record = run.record("plan/layouts", Plan)
    return {
        "figures": list(plan_figures(run.result)),
        "charts": _drawn(lambda: plan_charts(record)) if record else [],
        "plan": record,
        "predictions": run.record(PREDICTED, Predictions),
    }


def _source(run: Evidence) -> _Contents:
    record = run.record(RECORD, Imported)
    return {"record": record, "stated": stated_rows(record)} if record else {}


def _training(run: Evidence) -> _Contents:
    return {
        "figures": [*figures.learning(run.result), *figures.speed(run.result)],
        "charts": _drawn(
            lambda: (imported_charts if run.result.is_imported else training_charts)(run)
        ),
        "choices": run.result.choices,
    }


def _stability(run: Evidence) -> _Contents:
    timeline, metrics = run.record("train/timeline", Timeline), run.result.metrics
    own = "host/stability" if "emulates" in run.result.environment else "stability"
    lost = [(k.split("/")[-1], v) for k, v in metrics.items() if k.startswith(f"{own}/lost_")]
    kept = ("steps that were kept", metrics.get(f"{own}/kept_seconds"))
    return {
        "figures": list(figures.stability(run.result)),
        "charts": _drawn(lambda: [timeline_chart(timeline)]) if timeline else [],
        "timeline": timeline,
        "upsets": upset_rows(record) if (record := run.record(RECORD, Imported)) else [],
        "wall": metrics.get(f"{own}/wall_seconds"),
        "spent": [kept, *sorted(lost, key=lambda item: -item[1])] if lost else [],
    }


def _posttraining(run: Evidence) -> _Contents:
    return {
        "figures": list(figures.posttraining(run.result)),
        "charts": _drawn(lambda: posttrain_charts(run)),
    }


def _scores(run: Evidence) -> _Contents:
    rows = [*_groups(run.result.metrics), *_subjects(run)]
    return {
        "figures": list(figures.scores(run.result)),
        "rows": rows,
        "exam": rows and figures.exam_title(run.result),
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
    readings, record = run.record("doctor/readings", Readings), run.record(RECORD, Imported)
    charts = _drawn(lambda: doctor_charts(readings)) if readings else []
    if record and record.collectives:
        charts = _drawn(lambda: [bandwidth_chart(record.collectives)])
    return {
        "figures": list(figures.devices(run.result)),
        "charts": charts,
        "readings": readings,
    }


def _screen(run: Evidence) -> _Contents:
    if not (screen := run.record("screen/screen", Screen)):
        return {}
    return {"figures": screen_figures(run.result), "screen": screen, **pictures_of(screen)}


_SECTIONS: dict[str, tuple[str, Callable[[Evidence], _Contents]]] = {
    "screen": ("Screen", _screen),
    "data": ("Data", _data),
    "scaling": ("Scaling law", _scaling),
    "pilots": ("Pilots", _pilots),
    "plan": ("Plan", _plan),
    "training": ("Training", _training),
    "stability": ("Stability", _stability),
    "posttraining": ("Post-training", _posttraining),
    "scores": ("Scores", _scores),
    "devices": ("Devices", _devices),
    "source": ("Source", _source),
}
