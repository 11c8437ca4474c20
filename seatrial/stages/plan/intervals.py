"""A plan's 90% intervals, which widen as it leaves the runs that were fitted."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import resources

import yaml

from seatrial.backends.profiles import DeviceProfile, shipped_name
from seatrial.core.messages import tr
from seatrial.core.spec import Spec
from seatrial.stages.plan.estimate import Estimate
from seatrial.stages.plan.machine import device_of, family_of, software_of
from seatrial.stages.plan.workload import Workload

Range = tuple[float, float]

NORMAL_90 = 1.645
# Allowances, with no published runs behind them. Other work on a host moves its timings this much.
_HOST_SPREAD, _HOST_MEMORY = 0.3, (0.95, 1.05)
# A size counts as outside the runs' only beyond this multiple of their least or greatest.
SLACK = 1.5
# Shipped devices that borrow from a chip of another design.
_UNLIKE_THEIR_LENDERS = ("v100", "l40s", "mi300x", "ascend_910")


class Covered(Spec):
    """What the fitted runs of one software on one family of devices have."""

    runs: int
    scatter: float
    """The root mean square of the errors of its dense runs, in logarithms."""
    devices: int
    zero: int
    """The highest stage."""
    seq_len: tuple[int, int]
    params: Range
    features: list[str]


class Widths(Spec):
    """Half-widths of the interval in logarithms, which add in squares."""

    base: float
    borrowed: float
    """For a device, and again for a trainer, that no run had."""
    design: float
    """Besides, for a chip whose design no run had."""
    beyond: float
    """For each other respect in which a plan is outside the runs."""


@dataclass(frozen=True)
class Doubts:
    scatter: float
    borrowed: list[str]
    is_new_design: bool
    beyond: list[str]

    def spread(self, widths: Widths) -> float:
        squares = len(self.borrowed) * widths.borrowed**2 + len(self.beyond) * widths.beyond**2
        squares += self.is_new_design * widths.design**2
        return math.sqrt(widths.base**2 + (NORMAL_90 * self.scatter) ** 2 + squares)


class FittedRuns(Spec):
    devices: list[str]
    """Those with constants of their own."""
    covered: dict[str, dict[str, Covered]]
    """By family, and then by software."""
    expert_scatter: float

    def doubts(self, load: Workload, profile: DeviceProfile) -> Doubts:
        software = software_of(load.stack, load.compiled, load.flash_attention)
        family, borrowed = self.covered.get(family_of(profile), {}), []
        name = next(filter(None, map(shipped_name, (profile.name, *profile.reported_as))), None)
        is_new_design = not family or name in (None, *_UNLIKE_THEIR_LENDERS)
        if is_new_design:
            borrowed.append(tr("a chip of another design"))
        elif device_of(profile) not in self.devices:
            borrowed.append(tr("a device whose constants are borrowed"))
        if load.is_ours:
            borrowed.append(tr("seatrial's own trainer, which is unmeasured on it"))
        elif software not in family:
            borrowed.append(tr("a trainer whose constants are borrowed"))
        everything = [one for some in self.covered.values() for one in some.values()]
        near = [one for name, one in family.items() if name.startswith(load.stack)]
        near = near or [*family.values()] or everything
        squares = sum(one.runs * one.scatter**2 for one in near) / sum(one.runs for one in near)
        squares += self.expert_scatter**2 * bool(load.shape.experts)
        return Doubts(math.sqrt(squares), borrowed, is_new_design, [*_beyond(load, near)])


class Uncertainty(FittedRuns):
    widths: Widths
    memory: Range
    """What published runs held, as multiples of their modelled tensors."""


@cache
def shipped_uncertainty() -> Uncertainty:
    text = (resources.files("seatrial.conf") / "uncertainty.yaml").read_text("utf-8")
    return Uncertainty(**yaml.safe_load(text))


def features_of(load: Workload) -> dict[str, str]:
    """Those that it has, each with its words."""
    shape, layout = load.shape, load.layout
    features = {
        "tp": (layout.tp > 1, tr("tensor parallelism")),
        "pp": (layout.pp > 1, tr("a pipeline")),
        "cp": (layout.cp > 1, tr("context parallelism")),
        "sp": (layout.sp > 1, tr("Ulysses")),
        "experts": (shape.experts, tr("experts")),
        "latent": (shape.kv_rank, tr("latent attention")),
        "pictures": (shape.patches, tr("pictures")),
        "offload": (layout.offload, tr("an offloaded optimizer")),
        "fp8": (load.precision == "fp8", "fp8"),
        "fp32": (load.precision == "fp32", "fp32"),
    }
    return {name: words for name, (has, words) in features.items() if has}


def _beyond(load: Workload, near: Sequence[Covered]) -> Iterator[str]:
    def is_outside(size: float, ranges: list[Range]) -> bool:
        return not min(a for a, _ in ranges) / SLACK <= size <= max(b for _, b in ranges) * SLACK

    if load.layout.ranks > (most := max(one.devices for one in near)):
        yield tr("more than {:,} devices", most)
    if load.zero > max(1, *(one.zero for one in near)):
        yield f"ZeRO-{load.zero}"
    seen = {name for one in near for name in one.features}
    yield from (words for name, words in features_of(load).items() if name not in seen)
    if is_outside(load.seq_len, [one.seq_len for one in near]):
        yield tr("sequences of {:,} tokens", load.seq_len)
    if is_outside(load.shape.params, [one.params for one in near]):
        yield tr("a model of this size")


@dataclass(frozen=True)
class Interval:
    """As multiples of an estimate's figures."""

    step: Range
    memory: Range
    outside: list[str]
    """The respects in which the plan is outside the fitted runs."""

    @property
    def speed(self) -> Range:
        return 1 / self.step[1], 1 / self.step[0]

    def ranges(self, found: Estimate) -> dict[str, Range]:
        """By the names of the plan's metrics."""
        figures = {
            "step_seconds": (found.seconds, self.step),
            "tokens_per_s": (found.tokens_per_s, self.speed),
            "tokens_per_s_per_device": (found.tokens_per_s_per_device, self.speed),
            "mfu": (found.mfu, self.speed),
            "memory_gib": (found.memory_gib, self.memory),
        }
        return {name: (x * low, x * high) for name, (x, (low, high)) in figures.items()}


def interval_of(found: Estimate, spread: float | None = None) -> Interval:
    """`spread`, the step's half-width in logarithms, replaces that of the published runs."""
    if found.machine.profile.is_host:
        usual, memory, outside = _HOST_SPREAD, _HOST_MEMORY, []
    else:
        known = shipped_uncertainty()
        doubts = known.doubts(found.load, found.machine.profile)
        usual, memory = doubts.spread(known.widths), known.memory
        outside = [*doubts.borrowed, *doubts.beyond]
    half = usual if spread is None else spread
    efficiency, parts = found.machine.efficiency, found.parts
    at_peak = parts["matmuls"] * efficiency.matmul + parts["attention"] * efficiency.attention
    # A datasheet's peak cannot be beaten, though a measured one can.
    least = at_peak / found.seconds if found.machine.profile.basis == "datasheet" else 0.0
    return Interval((max(math.exp(-half), min(least, 1.0)), math.exp(half)), memory, outside)
