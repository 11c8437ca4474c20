"""A command that runs once on every node: its part there, and its submission to Kubernetes."""

from collections.abc import Callable, Sequence

from seatrial.compose.spec import quoted
from seatrial.launch import external, kubernetes
from seatrial.launch.placement import placement, unbind
from seatrial.report.terminal import say
from seatrial.trial.preflight import check_placement
from seatrial.trial.spec import Request

_OURS = ("launcher", "launcher.name", "launcher.exclude", "home", "out")


def follow(request: Request) -> int | None:
    """The exit status of any process but the first, which must run the trial itself."""
    spec, found = request.spec, placement()
    check_placement(request)
    if found:
        unbind(found)
    if not found or found.leads:
        return None
    if found.local_rank:
        return 0  # the first process of its node forks all the node's ranks
    return external.follow(spec.cluster, found.node, spec.home, spec.faults.start_seconds, say)


def lead(request: Request, command: Callable[[], int]) -> int:
    spec = request.spec
    return external.lead(spec.cluster, spec.home, spec.faults.start_seconds, command)


def submit(requests: Sequence[Request], words: Sequence[str], name: str | None = None) -> int:
    """`words` are the command's overrides and flags. `name` is its name, if not the requests'."""
    first = requests[0]
    spec, out = first.spec, first.out.parent if "-m" in words else first.out
    kept = (word for word in words if word.lstrip("+").partition("=")[0] not in _OURS)
    places = (f"{key}={quoted(str(path))}" for key, path in (("home", spec.home), ("out", out)))
    command = [name or first.command, *kept, "launcher=external", *places]
    job = kubernetes.Job(spec.cluster, command, spec.home, first.out, spec.faults.max_restarts)
    try:
        return job.run(say, first.resume_command)
    except KeyboardInterrupt:
        say("To carry on: {}", first.resume_command)
        raise
