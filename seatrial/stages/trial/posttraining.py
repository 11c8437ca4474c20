"""What a request asks of post-training."""

from collections.abc import Callable
from pathlib import Path

from seatrial.core.devices import DeviceProfile
from seatrial.core.results import Findings
from seatrial.core.updates import Sink
from seatrial.stages.posttrain.stage import posttrain, starting_model
from seatrial.stages.trial.examining import exams_around_posttraining
from seatrial.stages.trial.spec import Request


def posttrain_trial(
    request: Request,
    trained: Path | None,
    device: DeviceProfile | None,
    out: Path,
    sink: Sink,
    keep: Callable[[Findings], None],
) -> Path:
    """The final model. One that the user names wins over the trial's, as the start."""
    spec, own = request.spec, request.spec.posttrain
    start = starting_model(own) if own.model or not trained else trained
    site = spec.site(device)
    model = posttrain(own, site, start, spec.store, out, sink, keep, spec.data.seed).model
    for findings in exams_around_posttraining(request, start, model, out, sink):
        keep(findings)
    return model
