"""How well a form extrapolates: it is fitted to the smaller runs, and predicts the largest."""

from dataclasses import dataclass

import numpy as np

from seatrial.stages.scaling.fitting import fit_form
from seatrial.stages.scaling.forms import UNKNOWNS, Form, Sizes
from seatrial.stages.scaling.solver import Floats

_SHARES_FITTED = (1 / 3, 1 / 2, 2 / 3)
_SHARE_PREDICTED = 1 / 4
_RESAMPLES = 30
# A wild run says nothing about the form.
_MOST_MEDIANS = 5


@dataclass(frozen=True)
class Backtest:
    errors: Floats
    """In the log of the loss."""
    variances: Floats
    """What noise alone would explain."""
    distances: Floats

    @property
    def error(self) -> float:
        return float(np.abs(self.errors).mean())

    @property
    def drift(self) -> float:
        """The error that noise does not explain, for each factor e of extrapolation."""
        unexplained = (self.errors**2 - self.variances).sum()
        return float(np.sqrt(max(0, unexplained) / max(1e-9, (self.distances**2).sum())))


def backtest(
    form: Form, sizes: Sizes, losses: Floats, rival: Form | None = None
) -> Backtest | None:
    """None if too few runs would be left. Against a rival, only where both can be fitted."""
    order, count, found = np.argsort(sizes.compute, kind="stable"), len(losses), []
    largest = order[-max(1, round(_SHARE_PREDICTED * count)) :]
    for fitted in sorted({round(share * count) for share in _SHARES_FITTED}):
        known = sizes[smaller := order[:fitted]]
        is_varied = fitted > 1 and min(np.ptp(known.params), np.ptp(known.tokens)) > 0
        if is_varied and fitted > max(UNKNOWNS[form], UNKNOWNS[rival or form]):
            fit = fit_form(form, known, losses[smaller], 0 if rival else _RESAMPLES)
            predicted, variances = fit.predict(sizes[largest])
            errors = predicted - losses[largest]
            most = _MOST_MEDIANS * np.median(np.abs(errors))
            found.append((errors.clip(-most, most), variances, sizes[largest].beyond(known)))
    return Backtest(*np.concatenate(found, axis=1)) if found else None
