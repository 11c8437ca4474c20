"""One form's constants for some runs, and those that other noise might have given."""

from dataclasses import dataclass
from itertools import product

import numpy as np

from seatrial.stages.scaling.forms import UNKNOWNS, Form, Sizes, log_losses
from seatrial.stages.scaling.solver import Floats, minimise, slopes_of

_EXPONENTS = (1e-3, 2.0)
_LOG_DECAYS = (-2.0, 8.0)
_USUAL_LOG_DECAY = 2.0
_DEVIATIONS_A_MEDIAN = 1.4826
# A wild run counts toward the noise as one that is this many deviations off.
_MOST_DEVIATIONS = 4
_LEAST_NOISE = 1e-4


@dataclass(frozen=True)
class Fit:
    form: Form
    constants: Floats
    """One row."""
    draws: Floats
    """A row for each resample."""
    noise: float
    """A run's deviation from the law, in the log of the loss."""
    freedom: int
    errors: Floats
    """Each constant's standard error. It is huge where the runs say nothing about it."""

    def predict(self, sizes: Sizes) -> tuple[Floats, Floats]:
        """The logs of the losses, and their variance if the form is the truth."""
        best = log_losses(self.form, self.constants, sizes)[0]
        if not len(self.draws):
            return best, np.zeros_like(best)
        strays = log_losses(self.form, self.draws, sizes) - best
        return best, (strays**2).mean(0) + self.noise**2


def fit_form(form: Form, sizes: Sizes, losses: Floats, resamples: int = 0) -> Fit:
    """`losses` are logs."""
    spread = _spread(form, sizes)

    def model(unknowns: Floats) -> Floats:
        return log_losses(form, unknowns @ spread, sizes)

    starts, bounds = _search_space(form, losses)
    found, costs = minimise(model, losses, starts, bounds)
    best = found[[costs.argmin()]]
    # A Huber fit passes through as many runs as it has unknowns, and those show no noise.
    misses = np.sort(np.abs(losses - model(best)[0]))[min(UNKNOWNS[form], len(losses) - 1) :]
    misses = np.minimum(misses, _MOST_DEVIATIONS * _DEVIATIONS_A_MEDIAN * np.median(misses))
    draws = np.random.default_rng(0).choice(np.r_[misses, -misses], (resamples, len(losses)))
    again = best.repeat(resamples, 0)
    if resamples:
        again, _ = minimise(model, model(best) + draws, again, bounds)
    noise, freedom = float(np.sqrt((misses**2).mean())), len(losses) - UNKNOWNS[form]
    _, strengths, directions = np.linalg.svd(slopes_of(model, best, model(best))[0].T, False)
    reach = spread.T @ directions.T / np.maximum(strengths, 1e-12)
    errors = (
        max(noise, _LEAST_NOISE) * np.sqrt((reach**2).sum(1)) if freedom > 0 else np.full(7, np.inf)
    )
    return Fit(form, best @ spread, again @ spread, noise, freedom, errors)


def _spread(form: Form, sizes: Sizes) -> Floats:
    """From unknowns to constants. A and B are sought at the runs' centre, apart from exponents."""
    units = np.eye(7)
    alpha, beta = (
        units[3] + sizes.params.mean() * units[1],
        units[4] + sizes.tokens.mean() * units[2],
    )
    own = {
        "tied": [alpha + beta],
        "chinchilla": [alpha, beta],
        "repeated": [alpha + beta, *units[5:]],
    }
    return np.stack([*units[:3], *own[form]])


def _search_space(form: Form, losses: Floats) -> tuple[Floats, tuple[Floats, Floats]]:
    floor, typical = losses.min(), losses.mean()
    exponents, decays = 1 + (form == "chinchilla"), 2 * (form == "repeated")
    limits = [(floor - 10, floor), *[(floor - 10, typical + 5)] * 2]
    limits += [*[_EXPONENTS] * exponents, *[_LOG_DECAYS] * decays]
    starts = [
        [
            floor + np.log(e),
            *(typical + np.log([(1 - e) * a, (1 - e) * (1 - a)])),
            *[slope] * exponents,
            *[_USUAL_LOG_DECAY] * decays,
        ]
        for e, a, slope in product((0.2, 0.5, 0.8), (0.1, 0.5, 0.9), (0.15, 0.35, 0.8))
    ]
    low, high = np.array(limits).T
    return np.array(starts), (low, high)
