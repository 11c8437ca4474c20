"""The declared ablations become arms, each with its validated changes."""

import math
import re
from collections.abc import Iterator
from itertools import product

from seatrial.compose.overrides import rejoined, split, sweep_values
from seatrial.compose.spec import compose
from seatrial.core.errors import BadInput
from seatrial.stages.pilot.declared import MAX_ARMS, Declared, declared_arms
from seatrial.stages.pilot.spec import Arm
from seatrial.stages.pilot.variants import check_arm_key
from seatrial.stages.trial.spec import Request


def with_arms(request: Request) -> Request:
    arms: list[Arm] = []
    for declared in declared_arms(request.spec.pilot.ablations * ("pilot" in request.stages)):
        try:
            arms += _expanded(declared, MAX_ARMS - len(arms))
        except BadInput as error:
            raise BadInput(f"{declared.file}, arm {declared.name}: {error}") from None
    if twice := [arm.name for n, arm in enumerate(arms) if arm.name in [a.name for a in arms[:n]]]:
        raise BadInput(f"pilot.ablations has two arms named {twice[0]}. Rename one.")
    return request.model_copy(update={"arms": tuple(arms)})


def _expanded(declared: Declared, room: int) -> Iterator[Arm]:
    """An override with several values makes an arm of each."""
    axes = [sweep_values(one, multirun=True) for one in rejoined(declared.overrides)]
    if math.prod(map(len, axes)) > room:
        raise BadInput(f"there are more than {MAX_ARMS} arms. Declare fewer.")
    for key in (keys := [split(axis[0])[0] for axis in axes]):
        check_arm_key(key)
    for chosen in product(*axes):
        settings = compose(chosen).settings
        changes = {key: settings[key] for key in keys}
        varied = [split(one)[1] for one, axis in zip(chosen, axes, strict=True) if len(axis) > 1]
        name = re.sub(r"[^\w.-]+", "_", "_".join([declared.name, *varied]))
        yield Arm(name=name, changes=changes, is_shipped=declared.is_shipped)
