"""A command and its overrides give a request for each job, with the arms of its ablations."""

import math
import re
import shlex
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

from seatrial.backends.registry import find_hardware
from seatrial.compose.spec import MAX_JOBS, compose, key_of_override, rejoined, split, sweep_values
from seatrial.core.errors import BadInput
from seatrial.core.secrets import redact
from seatrial.core.writing import fresh_name
from seatrial.launch.placement import Placement, leader_address, placement
from seatrial.stages.pilot.spec import MAX_ARMS, Arm, Declared, declared_arms
from seatrial.stages.pilot.variants import check_arm_key
from seatrial.trial.spec import Request, TrialSpec

_COMMAND_DEFAULTS = {
    # The small model that its demo starts from.
    "posttrain": ("model.hidden=64", "train.budget_flops=5e11"),
    "screen": ("faults.start_seconds=300",),  # all wait that long for a node that hangs at once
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
        raise BadInput("The multirun has more than {} jobs. Sweep fewer values.", MAX_JOBS)
    jobs = []
    for chosen in product(*axes):
        varied = [one for one, axis in zip(chosen, axes, strict=True) if len(axis) > 1]
        defaults = _COMMAND_DEFAULTS.get(command, ())
        spec = compose([*defaults, *chosen])
        if spec.launcher.name == "external" and (found := placement()):
            chosen = (*chosen, *_filling(spec, found, {*map(key_of_override, chosen)}))
            spec = compose([*defaults, *chosen])
        jobs.append((spec, chosen, varied))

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


def _filling(spec: TrialSpec, found: Placement, typed: set[str]) -> Iterator[str]:
    """The overrides that make a run use all that torchrun or an operator has started."""
    launcher, layout = spec.launcher, spec.parallel
    nodes, each = found.nodes or launcher.nodes, launcher.ranks_per_node
    if "launcher.nodes" in typed and launcher.nodes != nodes:
        raise BadInput(
            "launcher.nodes={} disagrees with {}. Leave it out.", launcher.nodes, found.evidence
        )
    if found.nodes:
        yield f"launcher.nodes={nodes}"
    if "launcher.port" not in typed and (port := leader_address()[1]):
        yield f"launcher.port={port + 1}"  # torchrun's own store has that one
    is_sized = "parallel.dp" in typed or ("parallel" in typed and layout.dp > 1)
    if found.processes_a_node > 1:
        each = each or found.processes_a_node
    elif not (each or is_sized or spec.cluster.capabilities.ranks_share_device):
        each = find_hardware(spec.backend.name).devices - launcher.spares * (nodes == 1)
    if each:
        yield f"launcher.ranks_per_node={each}"
    ranks = (nodes - launcher.spares * (nodes > 1)) * (each or 1)
    if spec.plan.choose:
        yield from [] if "plan.devices" in typed else [f"plan.devices={ranks}"]
    elif not (is_sized or spec.workload.is_twin):  # a twin takes the ranks that share its batch
        yield f"parallel.dp={max(layout.dp, ranks // (layout.ranks // layout.dp))}"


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


def with_arms(request: Request) -> Request:
    arms: list[Arm] = []
    for declared in declared_arms(request.spec.pilot.ablations * ("pilot" in request.stages)):
        try:
            arms += _expanded(declared, MAX_ARMS - len(arms))
        except BadInput as error:
            raise BadInput("{}, arm {}: {}", declared.file, declared.name, error) from None
    if twice := [arm.name for n, arm in enumerate(arms) if arm.name in [a.name for a in arms[:n]]]:
        raise BadInput("pilot.ablations has two arms named {}. Rename one.", twice[0])
    return request.model_copy(update={"arms": tuple(arms)})


def _expanded(declared: Declared, room: int) -> Iterator[Arm]:
    """An override with several values makes an arm of each."""
    axes = [sweep_values(one, multirun=True) for one in rejoined(declared.overrides)]
    if math.prod(map(len, axes)) > room:
        raise BadInput("there are more than {} arms. Declare fewer.", MAX_ARMS)
    for key in (keys := [split(axis[0])[0] for axis in axes]):
        check_arm_key(key)
    for chosen in product(*axes):
        settings = compose(chosen).settings
        changes = {key: settings[key] for key in keys}
        varied = [split(one)[1] for one, axis in zip(chosen, axes, strict=True) if len(axis) > 1]
        name = re.sub(r"[^\w.-]+", "_", "_".join([declared.name, *varied]))
        yield Arm(name=name, changes=changes, is_shipped=declared.is_shipped)
