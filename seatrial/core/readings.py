"""What a device says of itself, and what the doctor's probes measure."""

from typing import Literal

from seatrial.core.messages import ngettext, tr
from seatrial.core.spec import Precision, Record, Translatable, WithMessages

CollectiveKind = Literal["all_reduce", "all_gather", "all_to_all", "reduce_scatter"]


class Health(Record):
    """A device's power, temperature and errors. None is what cannot be read."""

    power_watts: float | None = None
    temperature_c: float | None = None
    clock_mhz: float | None = None
    memory_errors: int | None = None
    """Uncorrected ones, since the driver was loaded."""
    alarms: tuple[Translatable, ...] = ()
    """Why it is throttled or unwell."""

    @property
    def troubles(self) -> list[str]:
        errors = (
            [
                ngettext(
                    "{} uncorrected memory error",
                    "{} uncorrected memory errors",
                    self.memory_errors,
                )
            ]
            if self.memory_errors
            else []
        )
        return [*map(tr, self.alarms), *errors]


class MatmulRate(Record):
    precision: Precision
    rows: int
    inner: int
    columns: int
    tflops: float
    kernel: str = "plain"
    """The fastest at this shape."""


class DeviceReading(WithMessages):
    rank: int
    host: str
    slot: int
    name: str
    memory_gib: float
    versions: dict[str, str]
    other_use: Translatable | None
    """What else was using the device."""
    matmuls: list[MatmulRate]
    memory_gb_per_s: float
    checkpoint_gb_per_s: float
    launch_us: float | None = None
    is_host: bool = False
    host_threads: int = 1
    health: Health

    def peak_tflops(self, precision: Precision) -> float:
        return max((one.tflops for one in self.matmuls if one.precision == precision), default=0)


class CollectiveTiming(Record):
    kind: CollectiveKind
    size_bytes: int
    """Of the whole tensor on a rank."""
    seconds: float
    bus_gb_per_s: float
    """What each rank's link carried, as nccl-tests counts it."""
    low_gb_per_s: float | None = None
    high_gb_per_s: float | None = None
    """Its 95% interval, if there were enough calls for one."""


class LinkTiming(Record):
    first: int
    second: int
    same_node: bool
    gb_per_s: float
    latency_us: float


class RankReadings(Record):
    device: DeviceReading | None
    links: list[LinkTiming]


class Readings(Record):
    format: Literal[1] = 1
    ranks: int
    nodes: int
    devices: list[DeviceReading]
    collectives: list[CollectiveTiming]
    links: list[LinkTiming]
