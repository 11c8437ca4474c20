"""Fits loss = E + A / params^alpha + B / tokens^beta, by a Huber loss on the log of the loss."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from seatrial.core.errors import BadInput

Form = Literal["chinchilla", "tied"]
Floats = NDArray[np.float64]

MIN_POINTS = 5
_HUBER_DELTA = 1e-3
_MAX_EXPONENT = 2.0


@dataclass(frozen=True)
class Observation:
    params: float
    tokens: float
    loss: float


@dataclass(frozen=True)
class Law:
    form: Form
    e: float
    a: float
    b: float
    alpha: float
    beta: float
    alpha_error: float
    """The standard error; infinite where the points say nothing about the exponent."""
    beta_error: float

    def loss(self, params: float, tokens: float) -> float:
        return self.e + self.a / params**self.alpha + self.b / tokens**self.beta

    @property
    def unidentified(self) -> list[str]:
        """The exponents that are less than two standard errors from zero."""
        exponents = {"alpha": (self.alpha, self.alpha_error), "beta": (self.beta, self.beta_error)}
        return [name for name, (value, error) in exponents.items() if not value > 2 * error]


def why_unfittable(sizes_and_tokens: Sequence[tuple[float, float]]) -> str | None:
    if len({size for size, _ in sizes_and_tokens}) < 2:
        return "it has one model size, and a law needs at least two"
    if len({tokens for _, tokens in sizes_and_tokens}) < 2:
        return "it has one length of training, and a law needs at least two"
    if (count := len(set(sizes_and_tokens))) < MIN_POINTS:
        return f"it has {count} points, and a law needs at least {MIN_POINTS}"
    return None


def fit_law(points: Sequence[Observation], form: Form | Literal["auto"] = "auto") -> Law:
    if reason := why_unfittable([(point.params, point.tokens) for point in points]):
        raise BadInput(f"The sweep cannot be fitted: {reason}.")
    if form == "auto":
        tied, free = holdout_error(points, "tied"), holdout_error(points, "chinchilla")
        form = "chinchilla" if tied is not None and free is not None and free < tied else "tied"
    return _fit(points, form)


def holdout_error(points: Sequence[Observation], form: Form) -> float | None:
    """The mean relative error on the largest third of the runs, of a fit to the others."""
    ordered = sorted(points, key=lambda point: point.params * point.tokens)
    cut = len(ordered) - len(ordered) // 3
    smaller, larger = ordered[:cut], ordered[cut:]
    if why_unfittable([(point.params, point.tokens) for point in smaller]):
        return None
    law = _fit(smaller, form)
    return float(np.mean([abs(law.loss(p.params, p.tokens) / p.loss - 1) for p in larger]))


def _fit(points: Sequence[Observation], form: Form) -> Law:
    from scipy.optimize import least_squares  # half a second that a refusal need not wait for

    log_n, log_d, log_loss = np.log([(p.params, p.tokens, p.loss) for p in points]).T
    # Centred, so that each amplitude can move without its exponent.
    n, d = log_n - log_n.mean(), log_d - log_d.mean()
    exponents = 1 if form == "tied" else 2

    def terms(x: Floats) -> Floats:
        """x is log E, log A, log B, alpha and, unless it is tied, beta."""
        return np.exp([np.full_like(n, x[0]), x[1] - x[3] * n, x[2] - x[-1] * d])

    def residuals(x: Floats) -> Floats:
        return np.log(terms(x).sum(0)) - log_loss

    def jacobian(x: Floats) -> Floats:
        parts = terms(x)
        shares = parts / parts.sum(0)
        slopes = [-n * shares[1], -d * shares[2]]
        return np.stack([*shares, *(slopes if exponents == 2 else [sum(slopes)])], axis=1)

    floor, typical = log_loss.min(), log_loss.mean()
    bounds = (
        [floor - 10] * 3 + [0.0] * exponents,
        [floor, *[typical + 5] * 2] + [_MAX_EXPONENT] * exponents,
    )
    starts = [
        [
            floor + np.log(e),
            *(typical + np.log([(1 - e) * a, (1 - e) * (1 - a)])),
            *[slope] * exponents,
        ]
        for e, a, slope in product((0.2, 0.8), (0.1, 0.5, 0.9), (0.15, 0.6))
    ]
    fits = [
        least_squares(
            residuals, x, jacobian, bounds, loss="huber", f_scale=_HUBER_DELTA, max_nfev=200
        )
        for x in starts
    ]
    x = min(fits, key=lambda fit: fit.cost).x
    errors = _standard_errors(jacobian(x), residuals(x))
    return Law(
        form=form,
        e=float(np.exp(x[0])),
        a=float(np.exp(x[1] + x[3] * log_n.mean())),
        b=float(np.exp(x[2] + x[-1] * log_d.mean())),
        alpha=float(x[3]),
        beta=float(x[-1]),
        alpha_error=float(errors[3]),
        beta_error=float(errors[-1]),
    )


def _standard_errors(jacobian: Floats, residuals: Floats) -> Floats:
    points, unknowns = jacobian.shape
    if points <= unknowns:
        return np.full(unknowns, np.inf)
    _, strengths, directions = np.linalg.svd(jacobian, full_matrices=False)
    variance = residuals @ residuals / (points - unknowns)
    return np.sqrt(variance * ((directions.T / np.maximum(strengths, 1e-12)) ** 2).sum(1))
