"""Corrects a machine's efficiencies by steps that were timed on it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from seatrial.core.spec import Count, Positive, Spec
from seatrial.stages.plan.estimate import Estimate
from seatrial.stages.plan.intervals import SLACK, features_of, shipped_uncertainty
from seatrial.stages.plan.machine import Machine
from seatrial.stages.plan.timing import step_seconds
from seatrial.stages.plan.workload import Workload

# Each factor slows these rates, or lengthens these times.
_RATES = (("matmul", "attention"), ("memory",), (), ("link",), ("network",))
# By whether it is a CPU. One multiple serves every latency, and a cluster's is its network's.
_TIMES = {
    True: ((), (), ("launch",), ("latency",), ()),
    False: ((), (), ("launch",), (), ("latency",)),
}
# As logarithms: how far a timing, all factors together, and one of them alone may be off.
_NOISE, _TOGETHER, _APART = 0.02, 1.0, 0.4
# A node's links and the network are other hardware, so nothing else says how fast they are.
_COMMON = np.outer([1.0, 1, 1, 0, 0], [1.0, 1, 1, 0, 0])
WAITS = ("_communication", "pipeline_bubble", "stragglers")
"""The endings of the parts of a step in which a rank waits for others."""
_ROUNDS, _NUDGE = 12, 1e-4
# Allowances, by whether it is a CPU; for more layers of the same width, or another; and for the
# share of a step that waits for other ranks.
_BETWEEN_RUNS, _SCALED_UP, _ANOTHER_MODEL, _OF_THE_WAITS = {True: 0.3, False: 0.03}, 0.05, 0.1, 1.0
# These change a rank's own work. The others' cost is in its waits.
_OWN_WORK = {"experts", "latent", "pictures", "offload", "fp8", "fp32"}


class CalibrationSpec(Spec):
    measure: bool | None = None
    """Whether a plan first times the model here. Unset: in a whole trial that is long enough."""
    seconds: Positive = 90
    """About how long that may take, besides starting and compiling."""
    ranks: Count | None = None
    """The most that take part. Unset: two nodes' worth, or in a trial all of the layout's."""
    runs: str | None = None
    """Runs or logs on the same kind of device, with commas between. They correct `plan`."""


@dataclass(frozen=True)
class Timed:
    """A step that was measured."""

    load: Workload
    seconds: float
    sharers: int | None = None
    """The ranks among which a CPU's cores were split, if not its own."""

    def planned_seconds(self, machine: Machine) -> float:
        own = machine.for_ranks(self.sharers or self.load.layout.ranks)
        own = replace(own, precision=self.load.precision)
        return sum(step_seconds(self.load, own).values())


def calibrated(machine: Machine, timings: Sequence[Timed]) -> Machine:
    """The likeliest correction, by Gauss and Newton's method.

    The factors for arithmetic, memory and launches share a common one, so what the timings cannot
    tell apart moves together.
    """
    measured, count = np.log([one.seconds for one in timings]), len(_RATES)
    prior = np.linalg.inv(_TOGETHER**2 * _COMMON + _APART**2 * np.eye(count))

    def errors(logs: NDArray[np.float64]) -> NDArray[np.float64]:
        tried = _slowed(machine, logs)
        return np.log([one.planned_seconds(tried) for one in timings]) - measured

    logs: NDArray[np.float64] = np.zeros(count)
    for _ in range(_ROUNDS):
        now = errors(logs)
        slopes = np.array([errors(logs + _NUDGE * axis) - now for axis in np.eye(count)]).T / _NUDGE
        curvature = slopes.T @ slopes / _NOISE**2 + prior
        move = np.linalg.solve(curvature, slopes.T @ now / _NOISE**2 + prior @ logs)
        logs = logs - move / max(1.0, float(np.abs(move).max()))
    return _slowed(machine, logs)


def misfit(machine: Machine, timings: Sequence[Timed]) -> float:
    """The largest share by which the machine's plan misses a timing."""
    return max(abs(one.planned_seconds(machine) / one.seconds - 1) for one in timings)


def spread_after(found: Estimate, timings: Sequence[Timed]) -> float:
    """Half the step's 90% interval, as a logarithm. What was not timed keeps an allowance."""
    load, machine = found.load, found.machine
    squares = (
        _BETWEEN_RUNS[machine.profile.is_host] ** 2 + math.log1p(misfit(machine, timings)) ** 2
    )
    if any(one.load == load for one in timings):
        return math.sqrt(squares)
    waits = sum(x for part, x in found.parts.items() if part.endswith(WAITS)) / found.seconds
    has_its_layers = any(one.load.shape.hidden == load.shape.hidden for one in timings)
    squares += (_SCALED_UP if has_its_layers else _ANOTHER_MODEL) ** 2
    squares += _untimed_respects(load, timings) * shipped_uncertainty().widths.beyond ** 2
    return math.sqrt(squares + math.log1p(waits * _OF_THE_WAITS) ** 2)


def _untimed_respects(load: Workload, timings: Sequence[Timed]) -> int:
    """The kinds of work that no timing had, or that every timing had and the plan lacks."""
    own, timed = {*features_of(load)}, [{*features_of(one.load)} for one in timings]
    kinds = (own - set.union(*timed)) | (set.intersection(*timed) - own)
    # A probe has a rank's share of a sequence.
    lengths = [one.load.seq_len for one in timings]
    shortest, longest = load.seq_len / load.layout.sequence_ranks / SLACK, load.seq_len * SLACK
    return len(kinds & _OWN_WORK) + (max(lengths) < shortest or min(lengths) > longest)


def _slowed(machine: Machine, logs: NDArray[np.float64]) -> Machine:
    own, changes = machine.efficiency, dict[str, float]()
    lengthened = _TIMES[machine.profile.is_host]
    for rates, times, factor in zip(_RATES, lengthened, map(math.exp, logs), strict=True):
        changes |= {name: getattr(own, name) / factor for name in rates}
        changes |= {name: getattr(own, name) * factor for name in times}
    return replace(machine, efficiency=own.model_copy(update=changes))
