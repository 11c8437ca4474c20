"""The size and the tokens that make the best use of some compute."""

from dataclasses import dataclass

import numpy as np

from seatrial.stages.scaling.forms import Sizes, log_losses
from seatrial.stages.scaling.law import Doubt
from seatrial.stages.scaling.solver import Floats

_TOKENS_A_PARAM = np.geomspace(1e5, 1e-2, 4000)


@dataclass(frozen=True)
class Costs:
    """FLOPs a parameter and token: 6, and more where attention counts."""

    log_params: Floats
    rates: Floats

    @classmethod
    def of(cls, params: Floats, tokens: Floats, flops: Floats) -> "Costs":
        sizes, rows = np.unique(params, return_index=True)
        return cls(np.log(sizes), (flops / params / tokens)[rows])

    def curve(self, budget: float) -> tuple[Floats, Floats]:
        """Sizes, smallest first, and the tokens that the budget buys for each."""
        params = np.sqrt(budget / 6 / _TOKENS_A_PARAM)
        return params, budget / params / np.interp(np.log(params), self.log_params, self.rates)


def optima(
    doubt: Doubt, costs: Costs, budget: float, unique: float | None
) -> tuple[Floats, Floats]:
    """Parameters and tokens: under the fit, and then under each of its resamples."""
    (params, tokens), fit = costs.curve(budget), doubt.fit
    constants = np.r_[fit.constants, fit.draws]
    best = log_losses(fit.form, constants, Sizes.of(params, tokens, unique)).argmin(1)
    return params[best], tokens[best]
