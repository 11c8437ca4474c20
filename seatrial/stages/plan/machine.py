"""A device profile and a software stack's efficiencies give what one rank really gets."""

import math
from dataclasses import dataclass, replace
from functools import cache
from importlib import resources
from typing import Literal

import yaml

from seatrial.backends.profiles import DeviceProfile, Link, shipped_name, shipped_profiles
from seatrial.core.errors import BadInput, suggest
from seatrial.core.messages import tr
from seatrial.core.spec import Precision, Spec
from seatrial.stages.plan.workload import Stack

Collective = Literal["all_reduce", "all_gather", "all_to_all"]

_USUAL_DEVICE = "a100"
_LAUNCH_US = 5.0
# The doctor's best figures are about this share of a datasheet's, to which efficiencies are fitted.
_MEASURED_SHARE = 0.85


class Efficiency(Spec):
    """All the constants that are fitted, for one device and one software stack."""

    matmul: float = 0.8
    """Of the peak, in a large matmul."""
    attention: float = 0.6
    """The same in attention."""
    memory: float = 0.8
    """Of the memory's bandwidth."""
    link: float = 0.7
    """Of the bandwidth inside a node."""
    network: float = 0.7
    """Of that between nodes."""
    jitter: float = 0.02
    """The standard deviation of a device's step time, as a share of it."""
    threads: float = 0.9
    """On a CPU, of its cores' rate when a rank has several, which wait for each other."""
    latency: float = 1.0
    """A multiple of the links' stated latencies."""
    launch: float = 1.0
    """A multiple of the time that it takes to start a kernel."""
    fp8: float = 1.0
    """Of what fp8's higher peak promises a matmul."""
    experts: float = 1.0
    """Of a dense matmul's rate, in the experts' grouped ones."""


def software_of(stack: Stack, compiled: bool = True, flash: bool = True) -> str:
    """A stack's generation matters as much as its name. Ours is nearest to compiled FSDP."""
    if stack == "seatrial" or (stack == "fsdp" and compiled):
        return "fsdp_compiled"
    return "megatron_unfused" if stack == "megatron" and not flash else stack


@cache
def fitted_efficiencies() -> dict[str, dict[str, Efficiency]]:
    """The fitted constants, by device and then by software."""
    tree = yaml.safe_load((resources.files("seatrial.conf") / "efficiency.yaml").read_text("utf-8"))
    return {
        device: {stack: Efficiency(**values) for stack, values in stacks.items()}
        for device, stacks in tree.items()
    }


def device_of(profile: DeviceProfile) -> str:
    return shipped_name(profile.name) or profile.name


def family_of(profile: DeviceProfile) -> str:
    """The shipped device at the end of its chain of `behaves_like`."""
    like = _lender(profile)
    return family_of(like) if like else device_of(profile)


def _lender(profile: DeviceProfile) -> DeviceProfile | None:
    if (like := profile.behaves_like) is None or like == "cpu":
        is_known = device_of(profile) in fitted_efficiencies()
        return None if is_known else shipped_profiles()[_USUAL_DEVICE]
    if not (name := shipped_name(like)):
        raise BadInput(
            "The profile of {} has behaves_like: {}, which is no shipped device. {}",
            profile.name,
            like,
            suggest(like, shipped_profiles()),
        )
    return shipped_profiles()[name]


def _fitted_device(profile: DeviceProfile) -> str:
    fitted = fitted_efficiencies()
    own = next(filter(fitted.__contains__, (device_of(profile), profile.behaves_like)), None)
    return own or _fitted_device(_lender(profile) or profile)


def stack_on(profile: DeviceProfile, stack: Stack) -> Stack:
    """MindSpeed is Megatron's port, so each stands for the other on the other's devices."""
    if stack not in ("megatron", "mindspeed"):
        return stack
    has_port = "mindspeed" in fitted_efficiencies()[_fitted_device(profile)]
    return "mindspeed" if has_port else "megatron"


def efficiency_for(
    profile: DeviceProfile, stack: Stack, compiled: bool = True, flash: bool = True
) -> tuple[Efficiency, str]:
    """A device's own constants, else the nearest device's. The text says whose runs gave them."""
    device = _fitted_device(profile)
    fitted, stack = fitted_efficiencies()[device], stack_on(profile, stack)
    if "seatrial" in fitted:
        return fitted["seatrial"], tr("{} on {}", "seatrial", device)
    runs_of = "mindspeed" if "mindspeed" in fitted else stack.replace("seatrial", "fsdp")
    return fitted[software_of(stack, compiled, flash)], tr("{} on {}", runs_of, device)


@dataclass(frozen=True)
class Machine:
    profile: DeviceProfile
    precision: Precision
    efficiency: Efficiency
    sharers: int = 1
    """The ranks that split one device."""
    what_if: tuple[float, float, float] = (1.0, 1.0, 1.0)
    """Multiples of its peak, its memory's bandwidth and its links'."""

    def __post_init__(self) -> None:
        if self.precision not in self.profile.peak_tflops:
            raise BadInput(
                "The profile of {} has no peak for {}. Set train.precision to {}.",
                self.profile.name,
                self.precision,
                tr(" or ").join(self.profile.peak_tflops),
            )

    def for_ranks(self, ranks: int) -> "Machine":
        on_a_node = min(ranks, self.profile.devices_per_node) if self.profile.between else ranks
        return replace(self, sharers=on_a_node) if self.profile.is_host else self

    @property
    def peak_flops(self) -> float:
        return self.profile.peak_tflops[self.precision] * 1e12 * self.what_if[0] / self.sharers

    @property
    def fp8_gain(self) -> float:
        """The peak over that of bf16, in which an fp8 run has its attention, experts and head."""
        if self.precision != "fp8" or self.profile.is_host:
            return 1.0
        peaks = self.profile.peak_tflops
        return peaks["fp8"] / peaks["bf16"] if "bf16" in peaks else 2.0

    @property
    def memory_bytes(self) -> float:
        return self.profile.memory_gib * 2**30 / self.sharers

    @property
    def matmul_flops(self) -> float:
        return self.peak_flops / self.fp8_gain * self._nominal * self.efficiency.matmul

    @property
    def attention_flops(self) -> float:
        return self.peak_flops / self.fp8_gain * self._nominal * self.efficiency.attention

    @property
    def bytes_per_s(self) -> float:
        stated = self.profile.memory_gb_per_s * 1e9 * self.what_if[1] / self.sharers
        return stated * self._nominal * self.efficiency.memory

    @property
    def launch_seconds(self) -> float:
        return (self.profile.launch_us or _LAUNCH_US) * 1e-6 * self.efficiency.launch

    def collective_seconds(self, kind: Collective, size: float, ranks: int, stride: int) -> float:
        """For `size` bytes on each of `ranks` ranks, which are `stride` apart.

        A ring carries all but a rank's own share, and twice for an all-reduce. A reduce-scatter
        costs what an all-gather does. Between nodes, a ring uses the port of each of its ranks.
        """
        if ranks == 1:
            return 0.0
        near = min(ranks, max(1, self._node_ranks // stride))
        nodes = math.ceil(ranks / near)
        inside = self._inside_rate(near) if near > 1 else math.inf
        between = self._rate(self._link("between")) if nodes > 1 else math.inf
        hop = self._latency(self._link("between" if nodes > 1 else "inside"))
        if kind == "all_to_all":
            return hop + size / ranks * max((near - 1) / inside, (ranks - near) / between)
        passes = 2 if kind == "all_reduce" else 1
        # An all-reduce of many nodes goes by a tree.
        hops = near - 1 + (math.log2(nodes) if kind == "all_reduce" else nodes - 1)
        return passes * (hops * hop + size * (ranks - 1) / ranks / min(inside, near * between))

    def send_seconds(self, size: float, ranks: int) -> float:
        """Over the slowest hop of a pipeline that spans all the ranks."""
        if ranks <= self._node_ranks:
            return self._latency(self._link("inside")) + size / self._inside_rate(2)
        return self._latency(self._link("between")) + size / self._rate(self._link("between"))

    @property
    def _node_ranks(self) -> int:
        return self.sharers if self.profile.is_host else self.profile.devices_per_node

    @property
    def _nominal(self) -> float:
        if self.profile.is_host:
            return self.efficiency.threads if (self.profile.cores or 1) >= 2 * self.sharers else 1.0
        return 1 / _MEASURED_SHARE if self.profile.basis == "measured" else 1.0

    def _inside_rate(self, ranks: int) -> float:
        link = self._link("inside")
        wires = (ranks - 1) / max(1, self._node_ranks - 1) if link.kind == "mesh" else 1
        return self._rate(link) * wires

    def _rate(self, link: Link) -> float:
        stated = link.gb_per_s * 1e9 * self.what_if[2] / link.oversubscription
        share = self.efficiency.link if link is self.profile.inside else self.efficiency.network
        return stated * self._nominal * share

    def _latency(self, link: Link) -> float:
        return link.latency_us * 1e-6 * self.efficiency.latency

    def _link(self, tier: str) -> Link:
        if (link := getattr(self.profile, tier)) is None:
            where = tr("inside a node") if tier == "inside" else tr("between nodes")
            raise BadInput(
                "The profile of {} has no link {}. Add `{}` to it, or run `seatrial doctor` on "
                "such ranks.",
                self.profile.name,
                where,
                tier,
            )
        return link
