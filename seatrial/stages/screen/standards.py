"""The figures that nodes are judged by, and the rule that sets their limits from the fleet."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from statistics import median, median_high, median_low
from typing import NamedTuple

from seatrial.backends.profiles import DeviceProfile
from seatrial.core.messages import tr
from seatrial.core.spec import Precision
from seatrial.stages.screen.record import Standard

TOLERANCE, HOSTS_TOLERANCE = 0.05, 0.3
# A normal fleet has one figure in 100,000 this far down, and a node has some tens of figures.
_DEVIATIONS, _DEVIATIONS_TO_DOUBT = 4.3, 3.0
_MAD_TO_DEVIATION = 1.4826
_FEWEST_FOR_A_SPREAD = 8
_WIDEST = 0.5
# Sound devices reach 80 to 90% of their memory's rate, and 50 to 100% of their links'.
_OF_MEMORY, OF_A_LINK = 0.5, 1 / 3
# Of a sound node, the chance that is accepted of failing it.
_RISK = 1e-5
_LEAST_ENDURANCE = 0.8


class Quantity(NamedTuple):
    label: str
    unit: str
    tolerances: float
    """How many times `screen.tolerance` it may fall short."""


QUANTITIES = {
    "matmul": Quantity(tr("sustained matmuls"), "TFLOP/s", 1),
    "endurance": Quantity(tr("the burn's last rate over its first"), "", 10),
    "memory": Quantity(tr("memory bandwidth"), "GB/s", 1),
    "to_device": Quantity(tr("copies to the device"), "GB/s", 4),
    "to_host": Quantity(tr("copies to the host"), "GB/s", 4),
    "device_links": Quantity(tr("links inside the node"), "GB/s", 4),
    "collectives": Quantity(tr("all-reduce inside the node"), "GB/s", 2),
    "training": Quantity(tr("training"), "tokens/s", 2),
    "storage": Quantity(tr("writes to storage"), "GB/s", 10),
}


def standard_of(values: Sequence[float], tolerance: float) -> Standard:
    """It holds while up to half of the values are bad."""
    usual, spread = median_high(values), 0.0
    if len(values) >= _FEWEST_FOR_A_SPREAD and usual:
        spread = _MAD_TO_DEVIATION * median_low(abs(value / usual - 1) for value in values)
    margin = min(_WIDEST, max(tolerance, _DEVIATIONS * spread))
    doubt = min(margin, max(0.8 * tolerance, _DEVIATIONS_TO_DOUBT * spread))
    limits = {"limit": usual * (1 - margin), "doubt": usual * (1 - doubt)}
    return Standard(usual=usual, spread=spread, count=len(values), **limits)


class Dips:
    """How often, and how far, sound parts have read low. Real noise has long tails."""

    def __init__(self, shares: Iterable[float], measurements: int) -> None:
        """Each dip is a share of its figure's median."""
        self._shares, self._measurements = sorted(shares), max(1, measurements)

    def is_behind(self, values: Sequence[float], standard: Standard, figures: int) -> bool:
        """Whether they are low too often for it to happen to one of a sound node's `figures`."""
        lows = [value for value in values if value < standard.doubt]
        if len(lows) < 2 * len(values) / 3 or not lows or median(values) >= standard.limit:
            return False
        if len(lows) < (2 if is_deep(max(lows), standard) else 3):
            return False
        chance = bisect_right(self._shares, max(lows) / standard.usual) / self._measurements
        return figures * math.comb(len(values), len(lows)) * chance ** len(lows) < _RISK


def is_deep(value: float, standard: Standard) -> bool:
    """Even once, a dip of twice the margin is worth telling."""
    return value < 2 * standard.limit - standard.usual


def floors_of(
    profile: DeviceProfile | None, precision: Precision, devices: int, tolerance: float
) -> dict[str, float]:
    """The least that a node must give, whatever the others do."""
    floors = {"endurance": min(_LEAST_ENDURANCE, max(_WIDEST, 1 - 2 * tolerance))}
    if profile:
        floors["matmul"] = profile.slow_below * profile.peak_tflops.get(precision, 0)
        floors["memory"] = _OF_MEMORY * profile.memory_gb_per_s
    # A part of a node may lack the links of the whole.
    if profile and profile.inside and devices == profile.devices_per_node:
        floors["collectives"] = OF_A_LINK * profile.inside.gb_per_s
    return floors
