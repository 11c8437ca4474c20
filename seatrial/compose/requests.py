"""A command and its overrides give a request for each job."""

import math
import shlex
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from seatrial.compose.arms import with_arms
from seatrial.compose.overrides import MAX_JOBS, rejoined, sweep_values
from seatrial.compose.spec import compose
from seatrial.core.errors import BadInput
from seatrial.core.files import fresh_name
from seatrial.core.secrets import redact
from seatrial.stages.trial.spec import Request

_COMMAND_DEFAULTS = {
    # The small model that its demo starts from.
    "posttrain": ("model.hidden=64", "train.budget_flops=5e11"),
    "pilot": ("pilot.ablations=all",),
    # None changes what is trained, so a drill ends with the weights of a plain run.
    "drill": ("checkpoint.every=10", "faults.hang_seconds=5", "faults.isolate_after=null"),
}


def requests_for(
    command: str, overrides: Sequence[str], *, multirun: bool = False
) -> list[Request]:
    """One request, or one for each combination of a multirun. Each has its own `out`."""
    axes = [sweep_values(override, multirun) for override in rejoined(overrides)]
    if math.prod(map(len, axes)) > MAX_JOBS:
        raise BadInput(f"The multirun has more than {MAX_JOBS} jobs. Sweep fewer values.")
    jobs = []
    for chosen in product(*axes):
        varied = [one for one, axis in zip(chosen, axes, strict=True) if len(axis) > 1]
        jobs.append((compose([*_COMMAND_DEFAULTS.get(command, ()), *chosen]), chosen, varied))

    fresh = fresh_name(command)
    outs = [spec.out or spec.home / "runs" / fresh for spec, _, _ in jobs]
    fixed_out = [] if jobs[0][0].out else [f"out={outs[0]}"]
    again = shlex.join(
        ["seatrial", command, *["-m"] * multirun, *map(redact, overrides), *fixed_out]
    )
    if multirun and (len(outs) == 1 or len(set(outs)) < len(outs)):
        outs = [out / str(number) for number, out in enumerate(outs)]
    requests = [
        Request.model_validate(
            {
                "command": command,
                "spec": spec.model_copy(update={"out": out}),
                "overrides": chosen,
                "varied": varied,
                "resume_command": again,
            }
        )
        for (spec, chosen, varied), out in zip(jobs, outs, strict=True)
    ]
    return _with_leaders([*map(with_arms, requests)])


def _with_leaders(requests: Sequence[Request]) -> list[Request]:
    """Of the jobs that differ only in their backend, the first is the others' baseline."""
    leaders: dict[tuple[str, ...], Path] = {}
    led = []
    for request in requests:
        others = tuple(one for one in request.varied if not one.startswith(("backend", "out=")))
        is_comparable = {"train", "eval"} & set(request.stages) and not request.baseline
        is_varied = any(one.startswith("backend") for one in request.varied)
        leader = leaders.setdefault(others, request.out)
        follows = leader if is_comparable and is_varied and leader != request.out else None
        led.append(request.model_copy(update={"follows": follows}))
    return led
