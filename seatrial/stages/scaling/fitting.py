"""Fits the forms of a scaling law by a Huber loss, with a bootstrap and a backtest.

scipy's solvers take one problem a call, and a fit with its intervals needs thousands.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

HUBER_DELTA = 1e-3
_NUDGE = 1e-6
_MOST_ROUNDS = 300
_LEAST_GAIN = 1e-7

Form = Literal["chinchilla", "tied", "repeated", "coupled"]

UNKNOWNS: dict[Form, int] = {"tied": 4, "chinchilla": 5, "repeated": 6, "coupled": 5}
LOG_E, ALPHA, BETA = 0, 3, 4
"""Columns: log E, log A, log B, alpha, beta, and the logs of the two decays and the coupling."""
_CONSTANTS = 8
_ONE_LINE = 0.995

_EXPONENTS = (1e-3, 2.0)
_LOG_DECAYS = (-2.0, 8.0)
_USUAL_LOG_DECAY = 2.0
# From a sum of the two terms to little more than the larger one.
_LOG_COUPLINGS = (0.0, 3.0)
_USUAL_LOG_COUPLING = 1.0
_DEVIATIONS_A_MEDIAN = 1.4826
# A wild run counts toward the noise as one that is this many deviations off.
_MOST_DEVIATIONS = 4
_LEAST_NOISE = 1e-4

_SHARES_FITTED = (1 / 3, 1 / 2, 2 / 3)
_SHARE_PREDICTED = 1 / 4
_RESAMPLES = 30
# A wild run says nothing about the form.
_MOST_MEDIANS = 5


def huber(residuals: Floats) -> Floats:
    size = np.abs(residuals)
    return np.where(size < HUBER_DELTA, size**2 / 2, HUBER_DELTA * (size - HUBER_DELTA / 2))


def slopes_of(model: Callable[[Floats], Floats], x: Floats, values: Floats) -> Floats:
    """The Jacobian, by problem, unknown and value."""
    return (
        np.stack([model(x + nudge) - values for nudge in _NUDGE * np.eye(x.shape[1])], 1) / _NUDGE
    )


def minimise(
    model: Callable[[Floats], Floats],
    targets: Floats,
    starts: Floats,
    bounds: tuple[Floats, Floats],
) -> tuple[Floats, Floats]:
    """Each problem's solution and cost, by Levenberg-Marquardt on reweighted squares.

    `model` maps rows of unknowns to rows of values. `targets` has one row, or one a problem.
    """
    x = np.clip(starts, *bounds)
    values, eye = model(x), np.eye(x.shape[1])
    targets = np.broadcast_to(targets, values.shape)
    cost, damping = huber(values - targets).sum(1), np.full(len(x), 1e-3)
    live = np.arange(len(x))
    for _ in range(_MOST_ROUNDS):
        residuals = values[live] - targets[live]
        slopes = slopes_of(model, x[live], values[live])
        pulls = 1 / np.maximum(1, np.abs(residuals) / HUBER_DELTA)
        gradient = (slopes @ (pulls * residuals)[..., None])[..., 0]
        # An unknown that presses against its bound sits the round out.
        is_free = np.where(gradient > 0, x[live] > bounds[0], x[live] < bounds[1])
        slopes *= is_free[..., None]
        curvature = (slopes * pulls[:, None]) @ slopes.transpose(0, 2, 1)
        brake = damping[live, None, None] * (curvature + 1e-9) * eye + 1e-14 * eye
        step = np.linalg.solve(curvature + brake, (gradient * is_free)[..., None])[..., 0]
        tried = np.clip(x[live] - step, *bounds)
        tried_values = model(tried)
        gain = cost[live] - huber(tried_values - targets[live]).sum(1)
        better = live[is_better := gain > 0]
        x[better], values[better] = tried[is_better], tried_values[is_better]
        cost[better] -= gain[is_better]
        damping[live] = np.maximum(1e-12, damping[live] * np.where(is_better, 0.2, 8))
        is_done = np.where(is_better, gain < _LEAST_GAIN * cost[live], damping[live] > 1e3)
        if not len(live := live[~is_done]):
            break
    return x, cost


@dataclass(frozen=True)
class Sizes:
    """The runs' parameters and tokens, as natural logarithms."""

    params: Floats
    tokens: Floats
    unique: Floats

    @classmethod
    def of(cls, params: object, tokens: object, unique: object = None) -> "Sizes":
        n, d = (np.log(np.atleast_1d(np.asarray(one, float))) for one in (params, tokens))
        return cls(n, d, np.fmin(d, np.log(np.asarray(unique, float))))

    def __getitem__(self, rows: np.ndarray) -> "Sizes":
        return Sizes(self.params[rows], self.tokens[rows], self.unique[rows])

    def beyond(self, known: "Sizes") -> Floats:
        """How far each lies outside the known runs: in compute, size or length."""
        pairs = [(getattr(self, x), getattr(known, x)) for x in ("compute", "params", "tokens")]
        gaps = [np.maximum(own - other.max(), other.min() - own) for own, other in pairs]
        return np.max(gaps, axis=0).clip(0)

    @property
    def is_one_line(self) -> bool:
        """Size and length rise together, so that their effects cannot be told apart."""
        return bool(np.corrcoef(self.params, self.tokens)[0, 1] > _ONE_LINE)

    def off_line(self, known: "Sizes") -> Floats:
        """How far each lies from the known runs' line, if they have one."""
        if not known.is_one_line:
            return np.zeros_like(self.params)
        return np.abs(
            self.tokens - np.polyval(np.polyfit(known.params, known.tokens, 1), self.params)
        )

    @property
    def compute(self) -> Floats:
        return self.params + self.tokens


def log_losses(form: Form, constants: Floats, sizes: Sizes) -> Floats:
    """A row for each row of constants, and a column for each run."""
    e, a, b, alpha, beta, data_decay, size_decay, log_coupling = constants.T[..., None]
    n, d = sizes.params, sizes.tokens
    if form == "coupled":
        # A p-norm of the two terms, as in Kaplan et al. 2020: the scarcer resource holds the
        # loss up, so a wider model gains more from more tokens.
        p = np.exp(log_coupling)
        return np.logaddexp(e, np.logaddexp(p * (a - alpha * n), p * (b - beta * d)) / p)
    if form == "repeated":
        # Muennighoff et al. 2023: repeats of the data are worth less and less, and so are the
        # parameters past the size that would suit one epoch of it.
        suited = np.minimum(n, np.maximum(0, (a - b + beta * sizes.unique) / alpha))
        n, d = _worth(n, suited, size_decay), _worth(d, sizes.unique, data_decay)
    return np.log(np.exp(e) + np.exp(a - alpha * n) + np.exp(b - beta * d))


def _worth(whole: Floats, fresh: Floats, log_decay: Floats) -> Floats:
    decay = np.exp(log_decay)
    return fresh + np.log1p(-decay * np.expm1(-np.expm1(whole - fresh) / decay))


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

    def is_closer_than(self, other: "Fit", share: float) -> bool:
        return max(self.noise, _LEAST_NOISE) < share * other.noise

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
    errors = max(noise, _LEAST_NOISE) * _reach(form, best @ spread, sizes)
    errors = errors if freedom > 0 else np.full(_CONSTANTS, np.inf)
    return Fit(form, best @ spread, again @ spread, noise, freedom, errors)


def _reach(form: Form, constants: Floats, sizes: Sizes) -> Floats:
    """Each constant's standard error for a unit of noise."""
    spread = _spread(form, sizes)
    if form == "coupled":  # untied, or one exponent would vouch for the other
        spread = np.r_[_spread("chinchilla", sizes), spread[-1:]]

    def model(moves: Floats) -> Floats:
        return log_losses(form, constants + moves @ spread, sizes)

    still = np.zeros((1, len(spread)))
    _, strengths, directions = np.linalg.svd(slopes_of(model, still, model(still))[0].T, False)
    return np.linalg.norm(spread.T @ directions.T / np.maximum(strengths, 1e-12), axis=1)


def _spread(form: Form, sizes: Sizes) -> Floats:
    """From unknowns to constants. A and B are sought at the runs' centre, apart from exponents."""
    units = np.eye(_CONSTANTS)
    alpha, beta = (
        units[3] + sizes.params.mean() * units[1],
        units[4] + sizes.tokens.mean() * units[2],
    )
    own = {
        "tied": [alpha + beta],
        "chinchilla": [alpha, beta],
        "repeated": [alpha + beta, *units[5:7]],
        "coupled": [alpha + beta, units[7]],
    }
    return np.stack([*units[:3], *own[form]])


def _search_space(form: Form, losses: Floats) -> tuple[Floats, tuple[Floats, Floats]]:
    floor, typical = losses.min(), losses.mean()
    exponents, decays = 1 + (form == "chinchilla"), 2 * (form == "repeated")
    couplings = int(form == "coupled")
    limits = [(floor - 10, floor), *[(floor - 10, typical + 5)] * 2]
    limits += [*[_EXPONENTS] * exponents, *[_LOG_DECAYS] * decays, *[_LOG_COUPLINGS] * couplings]
    starts = [
        [
            floor + np.log(e),
            *(typical + np.log([(1 - e) * a, (1 - e) * (1 - a)])),
            *[slope] * exponents,
            *[_USUAL_LOG_DECAY] * decays,
            *[_USUAL_LOG_COUPLING] * couplings,
        ]
        for e, a, slope in product((0.2, 0.5, 0.8), (0.1, 0.5, 0.9), (0.15, 0.35, 0.8))
    ]
    low, high = np.array(limits).T
    return np.array(starts), (low, high)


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
