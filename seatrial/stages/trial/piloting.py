"""What a request asks of the pilots, and whether their objection stops it."""

from pathlib import Path

from seatrial.core.results import RECIPE_FILE
from seatrial.core.updates import Notice, Sink
from seatrial.stages.pilot.gate import objection, stop
from seatrial.stages.pilot.stage import Brief, Pilots, run_pilots
from seatrial.stages.scaling.law import Law
from seatrial.stages.train.setup import Setup
from seatrial.stages.trial.recipe import full_shape
from seatrial.stages.trial.spec import Request


def pilot_trial(request: Request, setup: Setup, law: Law | None, out: Path, sink: Sink) -> Pilots:
    spec, shape = request.spec, full_shape(request, setup, law)
    corpus = (spec.data, spec.exam_probes() if request.arms else ())
    brief = Brief(law, request.pilots_choose_batch, request.arms, corpus)
    return run_pilots(spec.pilot, spec.scaling, setup, shape, spec.store, out, sink, brief)


def pass_gate(request: Request, pilots: Pilots, sink: Sink) -> None:
    """Raises to spare a full run that has yet to begin. Any other objection is only told."""
    spec = request.spec
    if not (reason := objection(spec.pilot, pilots.best, pilots.checks)):
        return
    has_begun = (request.out / RECIPE_FILE).exists()
    missed_anothers_law = spec.scaling.table and pilots.best
    if spec.pilot.gate and "train" in request.stages and not (has_begun or missed_anothers_law):
        raise stop(reason, pilots.best)
    sink(Notice(reason, is_urgent=True))
