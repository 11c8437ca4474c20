"""What the screen's probes send to the launcher."""

from seatrial.core.events import Interrupted
from seatrial.core.readings import CollectiveTiming
from seatrial.core.spec import Record, Translatable, WithMessages


class Window(Record):
    """A stretch of a device's burn."""

    seconds: float
    """When it ended."""
    tflops: float
    watts: float | None = None
    celsius: float | None = None
    mhz: float | None = None


class DeviceBurn(WithMessages):
    slot: int
    figures: dict[str, float]
    windows: list[Window] = []
    kernel: str = ""
    """Devices with the same one must give the same bits."""
    digest: str = ""
    """Of its first product."""
    products: int = 0
    odd_products: int = 0
    """Those that differed from the first."""
    wrong_words: int = 0
    tested_gib: float = 0
    miscomputes: Translatable | None = None
    alarms: tuple[Translatable, ...] = ()
    other_use: Translatable | None = None


class Burn(WithMessages):
    """One node, alone."""

    devices: list[DeviceBurn]
    figures: dict[str, float] = {}
    is_garbled: bool = False
    """A collective gave a wrong result."""
    loss: float | None = None
    """At the end of its short training run."""
    interrupted: Interrupted | None = None
    """Why that run did not finish."""


class Echoes(Record):
    """A pair of nodes."""

    gb_per_s: list[float]
    """By rail: between the two devices of each slot."""
    latency_us: list[float] = []
    stall_seconds: float = 0
    """How much longer than usual the slowest turn through the rails took."""
    resent: float = 0
    """The share of either host's TCP segments that it had to send again."""
    is_garbled: bool = False


class Timing(CollectiveTiming):
    tail_seconds: float
    """The 99th percentile of the calls, which in a short screen is the slowest."""
    calls: int


class Collectives(Record):
    """A group of nodes."""

    timings: list[Timing]
    is_garbled: bool = False

    @property
    def all_reduce_gb_per_s(self) -> float:
        return max(one.bus_gb_per_s for one in self.timings if one.kind == "all_reduce")
