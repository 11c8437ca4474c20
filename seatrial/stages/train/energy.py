"""What training drew, where its devices' power can be read."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from seatrial.core.events import Step
from seatrial.core.results import Findings
from seatrial.core.spec import Positive, Spec

JOULES_A_KWH = 3.6e6


class EnergySpec(Spec):
    pue: Annotated[Positive, Field(ge=1)] = 1.0
    """The site's power over its devices' own. Raise it for cooling, and for the hosts too."""
    price_per_kwh: Positive | None = None
    """In any currency. Unset: no cost is given."""


def energy_findings(steps: Sequence[Step], tokens_per_step: int, spec: EnergySpec) -> Findings:
    steps = [step for step in steps if step.watts is not None]
    if not (joules := [(step.watts or 0) * step.seconds for step in steps]):
        return Findings()
    a_token = sum(joules) / sum(step.tokens or tokens_per_step for step in steps)
    modelled = {"energy/site_joules_per_token": a_token * spec.pue}
    if spec.price_per_kwh:
        kwh = a_token * spec.pue * 1e9 / JOULES_A_KWH
        modelled["energy/cost_per_billion_tokens"] = kwh * spec.price_per_kwh
    watts = sum(joules) / sum(step.seconds for step in steps)
    return Findings({"energy/joules_per_token": a_token, "energy/watts": watts}, modelled)
