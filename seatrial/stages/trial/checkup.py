"""What a request asks of the doctor."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from seatrial.backends.registry import find_hardware
from seatrial.core.devices import DeviceProfile, find_profile, profile_reported_as
from seatrial.core.errors import BadInput
from seatrial.core.updates import Sink
from seatrial.launch.turns import turn
from seatrial.stages.doctor.profile import chosen_profile, home_profile_file
from seatrial.stages.doctor.stage import Checkup, every_device, examine
from seatrial.stages.train.setup import precision_for
from seatrial.stages.trial.spec import Request, TrialSpec


def check_up(request: Request, out: Path, sink: Sink) -> Checkup:
    """A trial's is brief, in its own precision, and must not replace the home's whole profile."""
    spec, is_whole = request.spec, request.command == "doctor"
    precision = None if is_whole else precision_for(spec.train, spec.cluster)
    checkup = examine(spec.doctor, spec.cluster, doctor_ranks(request), out, sink, precision)
    if is_whole:
        checkup.profile.write(home_profile_file(spec.home, spec.backend.name))
    return checkup


def doctor_ranks(request: Request) -> int:
    spec = request.spec
    at_least = every_device(spec.cluster) if request.command == "doctor" or spec.plan.choose else 1
    return spec.doctor.ranks or max(at_least, spec.parallel.ranks)


def profile_to_plan_for(spec: TrialSpec, say: Callable[[str], None]) -> DeviceProfile:
    """The user's, the doctor's, or the datasheet's. A device with none is measured now."""
    cluster = spec.cluster
    if profile := chosen_profile(spec.device, spec.home, spec.backend.name):
        return profile
    if emulated := cluster.capabilities.emulates:
        return find_profile(emulated)
    if not cluster.is_this_machine:
        raise BadInput("The plan needs a device. Set device=NAME, or run `seatrial doctor` first.")
    if profile := profile_reported_as(find_hardware(spec.backend.name).name):
        return profile
    say("No device is set, so this one is measured first. For another, set device=NAME.")
    with (
        turn(True, lambda: say("Waiting for another trial.")),
        tempfile.TemporaryDirectory() as out,
    ):
        profile = examine(spec.doctor, cluster, every_device(cluster), Path(out)).profile
    profile.write(home_profile_file(spec.home, spec.backend.name))
    return profile
