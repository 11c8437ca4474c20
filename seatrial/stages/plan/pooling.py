"""Fits all accelerators' efficiencies at once, so that what runs cannot tell apart stays equal.

Each constant is a shared value, plus effects of the device, of the software, and of the pair.
Every effect is drawn toward zero, and moves only as far as runs demand.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from seatrial.backends.profiles import DeviceProfile
from seatrial.stages.plan.machine import Efficiency, Machine, device_of, family_of, software_of
from seatrial.stages.plan.runs import TabledRun
from seatrial.stages.plan.timing import step_seconds

Floats = NDArray[np.float64]

# A step's time is linear in the inverse of each, but for overlaps and the choice of stage.
RATES = ("matmul", "attention", "memory", "link", "network", "fp8", "experts")
FITTED = (*RATES, "jitter")
_USUAL = np.array([0.8, 0.5, 0.9, 0.7, 0.7, 0.85, 0.7, 0.02])
# Caches can beat the memory's bandwidth, but nothing beats the peak or the wire.
_IS_SHARE = np.array([name not in ("memory", "jitter") for name in FITTED])
# Standard deviations, of a share's log-odds and otherwise of the logarithm. Chips differ most in
# their kernels. The network and stragglers belong to a cluster, so no chip has effects on them.
_SPREADS = {
    "shared": (1.0, 1.0, 0.5, 1.0, 1.0, 1.0, 1.0, 0.7),
    "family": (1.5, 1.0, 1.0, 0, 0, 0.3, 0.3, 0),
    "device": (0.2, 0.2, 0.1, 0, 0, 0.2, 0.2, 0),
    "stack": (0.3, 0.3, 0.15, 0.3, 0.3, 0.3, 0.3, 0.2),
    "software": (0.3, 0.5, 0.15, 0.3, 0.3, 0.3, 0.3, 0.2),
    "pair": (0.3, 0.3, 0.15, 1.0, 0.2, 0.2, 0.2, 0.2),
}
# A source's noise is estimated from its runs, and from this many more with the usual noise.
_USUAL_NOISE, _USUAL_RUNS = 0.04, 4
_TAILS = 4
"""The degrees of freedom of the errors' t distribution, by which an odd run counts less."""
_ROUNDS, _STEPS, _LONGEST_STEP = 3, 25, 0.5
_CLOSE_ENOUGH = 0.003


def pair_of(run: TabledRun) -> tuple[str, str]:
    load = run.load
    return device_of(run.profile), software_of(load.stack, load.compiled, load.flash_attention)


def _effects(profile: DeviceProfile, software: str) -> list[tuple[str, str]]:
    """MindSpeed is Megatron on other kernels, so only its pair's effect sets it apart."""
    device, like = device_of(profile), software.replace("mindspeed", "megatron")
    names = ("", family_of(profile), device, like.split("_")[0], like)
    return [*zip(_SPREADS, (*names, f"{device} {software}"), strict=True)]


def _constants(effects: Floats) -> Floats:
    odds = np.where(_IS_SHARE, _USUAL / (1 - _USUAL), _USUAL) * np.exp(effects)
    return np.where(_IS_SHARE, odds / (1 + odds), odds)


def _efficiency(constants: Floats) -> Efficiency:
    return Efficiency(**dict(zip(FITTED, constants.tolist(), strict=True)))


@dataclass(frozen=True)
class PooledFit:
    effects: dict[tuple[str, str], Floats]

    def efficiency(self, profile: DeviceProfile, software: str) -> Efficiency:
        """An effect that no run had is zero."""
        known = [self.effects[key] for key in _effects(profile, software) if key in self.effects]
        return _efficiency(_constants(np.sum(known, axis=0)))

    def error(self, run: TabledRun) -> float:
        """The logarithm of the predicted speed over the measured one."""
        predicted = run.predicted(self.efficiency(run.profile, pair_of(run)[1]))
        return math.log(predicted / (run.measured or math.nan))


class Pool:
    """Runs to fit. Each is reduced to its seconds by rate, which makes a fit take milliseconds."""

    def __init__(self, runs: Sequence[TabledRun]) -> None:
        self.runs = runs
        self._at_usual = np.array([_terms(run, _USUAL) for run in runs])

    def fit(self, chosen: Sequence[int] | None = None) -> PooledFit:
        """To all the runs, or to those at some places."""
        places = list(range(len(self.runs)) if chosen is None else chosen)
        runs, terms = [self.runs[place] for place in places], self._at_usual[places]
        own = [_effects(run.profile, pair_of(run)[1]) for run in runs]
        keys = sorted({key for some in own for key in some})
        has = np.array([[key in some for key in keys] for some in own], dtype=float)
        spreads = np.array([_SPREADS[level] for level, _ in keys])
        # Attention without a fused kernel says next to nothing about that kernel.
        spreads[[key == ("software", "megatron_unfused") for key in keys], 1] *= 4
        scores = np.zeros(spreads.shape)
        for done in range(_ROUNDS):
            constants = _constants(has @ (scores * spreads))
            for n, run in enumerate(runs if done else ()):
                reduced = terms[n] @ _inverses(constants[n])
                if abs(reduced / _seconds(run, constants[n]) - 1) > _CLOSE_ENOUGH:
                    terms[n] = _terms(run, constants[n])
            scores = _descend(runs, terms, has, spreads, scores)
        return PooledFit(dict(zip(keys, scores * spreads, strict=True)))


def _seconds(run: TabledRun, constants: Floats) -> float:
    """Without stragglers."""
    machine = Machine(run.profile, run.load.precision, _efficiency(constants))
    parts = step_seconds(run.load, machine)
    return sum(parts.values()) - parts["stragglers"]


def _inverses(constants: Floats) -> Floats:
    """What each rate's seconds are multiplied by, and 1 for the rest. Two also scale matmuls."""
    inverses = 1 / constants
    inverses[..., -1] = 1
    inverses[..., 5:7] *= inverses[..., :1]
    return inverses


def _terms(run: TabledRun, constants: Floats) -> Floats:
    """The seconds that `_inverses` multiplies, from the step's slopes at these constants."""
    tried = np.array([constants, *(constants * (1 - 1e-3 * np.eye(len(FITTED))[:-1]))])
    seconds = [_seconds(run, one) for one in tried]
    return np.linalg.solve(_inverses(tried), seconds).astype(np.float64)


def _descend(
    runs: list[TabledRun], terms: Floats, has: Floats, spreads: Floats, scores: Floats
) -> Floats:
    """Gauss-Newton, reweighted at each step. `scores` are the effects in standard deviations."""
    ranks = np.array([run.load.layout.ranks for run in runs])
    measured = np.array([run.load.tokens_per_step / (run.measured or math.nan) for run in runs])
    slowest = np.sqrt(2 * np.log(ranks))
    groups = np.unique([f"{run.source} {pair_of(run)}" for run in runs], return_inverse=True)[1]
    for _ in range(_STEPS):
        constants = _constants(has @ (scores * spreads))
        parts, waiting = terms * _inverses(constants), constants[:, -1] * slowest
        errors = np.log(parts.sum(1) * (1 + waiting) * ranks / measured)
        slopes = -parts / parts.sum(1, keepdims=True)
        slopes[:, 0] += slopes[:, 5:7].sum(1)
        slopes[:, -1] = waiting / (1 + waiting)
        slopes *= np.where(_IS_SHARE, 1 - constants, 1)
        design = (has[:, :, None] * slopes[:, None, :] * spreads).reshape(len(runs), -1)
        sizes = np.bincount(groups, np.abs(errors)) + _USUAL_RUNS * _USUAL_NOISE
        noise = (sizes / (np.bincount(groups) + _USUAL_RUNS))[groups]
        weighted = design.T * (_TAILS + 1) / (_TAILS * noise**2 + errors**2)
        step = np.linalg.solve(
            weighted @ design + np.eye(scores.size), weighted @ errors + scores.ravel()
        )
        scores = scores - (step / max(1, abs(step).max() / _LONGEST_STEP)).reshape(scores.shape)
        if abs(step).max() < 0.01:
            break
    return scores
