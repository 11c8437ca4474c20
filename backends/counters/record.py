"""A node's counters, in one form for every vendor."""

from typing import Literal

from seatrial.core.spec import Record, Translatable, WithMessages


class Part(Record):
    """The host, one of its devices, or one of its ports."""

    kind: Literal["host", "device", "port"]
    name: str = ""
    serial: str = ""
    bus_id: str = ""
    settings: dict[str, str] = {}
    """These should be the same on every node."""
    capacity: dict[str, float] = {}
    """These should be no lower than on the others. A port that is down has a rate of 0."""
    full: dict[str, float] = {}
    """What a capacity could be, where the part says so."""
    failures: dict[str, int] = {}
    """Counts that must not rise."""
    errors: dict[str, int] = {}
    """Counts of corrected errors, of which a few are usual."""
    faults: tuple[Translatable, ...] = ()
    doubts: tuple[Translatable, ...] = ()


class Counters(WithMessages):
    host: str
    machine: str = ""
    """The same for nodes that share a kernel, as containers may."""
    device: str = ""
    devices: int = 0
    bus_ids: list[str | None] = []
    """By slot."""
    parts: list[Part] = []
    unread: list[Translatable] = []
    """What could not be read, and why."""

    def device_in(self, slot: int) -> Part | None:
        bus_id = self.bus_ids[slot] if slot < len(self.bus_ids) else None
        return next((part for part in self.parts if bus_id and part.bus_id == bus_id), None)

    @property
    def port_gb_per_s(self) -> float:
        """The rate of its fastest port for collectives."""
        return max((part.capacity.get("rdma_gbit_per_s", 0) for part in self.parts), default=0) / 8
