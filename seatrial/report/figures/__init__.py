"""A result's figures in words, the same for the terminal and the page."""

from seatrial.core.results import Result
from seatrial.report.figures import planning, posttraining, preparation, scores, training
from seatrial.report.figures.figure import Figure

_EMULATION_NOTE = (
    "Emulated: this run had another device's arithmetic on a CPU. Its losses and scores are "
    "approximate, and unchecked on that device. Its speed is modelled by the planner. Other "
    "timings are the host's."
)
_DEMO_NOTE = (
    "Demo: the exam is generated, and tests recall of invented facts that the demo corpus "
    "teaches. Its scores are not C-Eval scores."
)


def headline_figures(result: Result) -> list[Figure]:
    """The earlier stages' figures matter most where the run went no further."""
    earlier = (preparation.law, preparation.pilots, preparation.devices)
    parts = (
        training.learning,
        preparation.forecasts,
        training.speed,
        training.stability,
        planning.plan,
        posttraining.posttraining,
        scores.scores,
        preparation.data,
        *(() if "train/steps" in result.files else earlier),
        preparation.savings,
    )
    return [figure for part in parts for figure in part(result)]


def caveats(result: Result) -> list[str]:
    applies = {_EMULATION_NOTE: "emulates" in result.environment, _DEMO_NOTE: result.is_demo_exam}
    return [note for note, is_true in applies.items() if is_true]
