"""Minimises a Huber loss for many problems at once: from many starts, or on many resamples.

scipy's solvers take one problem a call, and a fit with its intervals needs thousands.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

HUBER_DELTA = 1e-3
_NUDGE = 1e-6
_MOST_ROUNDS = 300
_LEAST_GAIN = 1e-7


def huber(residuals: Floats) -> Floats:
    size = np.abs(residuals)
    return np.where(size < HUBER_DELTA, size**2 / 2, HUBER_DELTA * (size - HUBER_DELTA / 2))


def slopes_of(model: Callable[[Floats], Floats], x: Floats, values: Floats) -> Floats:
    """By problem, unknown and value."""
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
