"""Reads all of a node's counters, by whichever tools it has."""

import os
import platform
import resource
import socket
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import psutil

from seatrial.backends.counters import tools
from seatrial.backends.counters.ascend import npus
from seatrial.backends.counters.nvidia import gpus
from seatrial.backends.counters.ports import interfaces, rdma_ports
from seatrial.backends.counters.record import Counters, Part
from seatrial.backends.counters.tools import Unread, counted, files_in, picked
from seatrial.backends.protocol import Backend
from seatrial.core.installed import version_of
from seatrial.core.messages import tr

NODE_VARIABLE = "SEATRIAL_NODE_NAME"
"""The scheduler's name for the node, where the host's own is a pod's."""
_BOARD = "class/dmi/id"
_SETTINGS = {
    "bios": f"{_BOARD}/bios_version",
    "cpu_governor": "devices/system/cpu/cpu0/cpufreq/scaling_governor",
    "huge_pages": "kernel/mm/transparent_hugepage/enabled",
}
_READERS: tuple[Callable[[list[str]], Iterable[Part]], ...] = (gpus, npus, rdma_ports, interfaces)


def read_counters(backend: Backend) -> Counters:
    hardware = backend.probe()
    faults = [*hardware.faults] if hardware else [tr("no device. {}", backend.why_absent())]
    unread: list[str] = []
    parts: list[Part] = []
    for read in _READERS:
        try:
            parts += read(unread)
        except Unread as error:  # a driver that does not answer matters only if it is needed
            is_needed = not backend.capabilities.ranks_share_device
            (faults if is_needed else unread).append(error.args[0])
    bus_ids = backend.bus_ids() if hasattr(backend, "bus_ids") else []  # not in the protocol
    parts += _on_the_bus(bus_ids, {part.bus_id for part in parts})
    versions = {"device": hardware.name, **hardware.versions} if hardware else {}
    return Counters(
        host=os.environ.get(NODE_VARIABLE) or socket.gethostname(),
        machine="".join(files_in(Path("/proc/sys/kernel/random"), "boot_id").values()),
        device=hardware.name if hardware else "",
        devices=hardware.devices if hardware else 0,
        bus_ids=bus_ids,
        parts=[_host(versions, faults), *parts],
        unread=[*dict.fromkeys(unread)],
    )


def _host(versions: dict[str, str], faults: list[str]) -> Part:
    fields = files_in(tools.SYS, *_SETTINGS.values(), f"{_BOARD}/product_serial")
    for number, folder in enumerate(tools.SYS.glob("devices/system/edac/mc/mc*")):
        own = files_in(folder, "ue_count", "ce_count")
        fields |= {f"{number}/{name}": count for name, count in own.items()}
    software = {name: version_of(name) or "none" for name in ("seatrial", "torch", "deepspeed")}
    software |= {"kernel": platform.release(), "python": platform.python_version()}
    software |= {"locked_memory": str(resource.getrlimit(resource.RLIMIT_MEMLOCK)[0])}
    return Part(
        kind="host",
        serial=fields.get(f"{_BOARD}/product_serial", ""),
        settings=versions | software | picked(fields, _SETTINGS),
        capacity={"memory_gib": psutil.virtual_memory().total / 2**30, "cpus": os.cpu_count() or 1},
        failures=counted(fields, {"ecc_uncorrected": "ue_count"}),
        errors=counted(fields, {"ecc_corrected": "ce_count"}),
        faults=tuple(faults),
    )


def _on_the_bus(bus_ids: Iterable[str | None], known: set[str]) -> Iterator[Part]:
    """The devices that no tool has described, as sysfs has them."""
    names = ("serial_number", "unique_id", "vbios_version", "pcie_replay_count")
    for slot, bus_id in enumerate(bus_ids):
        if bus_id and bus_id not in known:
            folder = tools.SYS / "bus/pci/devices" / bus_id
            fields = files_in(folder, *names, "current_link_width", "max_link_width")
            yield Part(
                kind="device",
                name=f"device {slot}",
                serial=fields.get("serial_number") or fields.get("unique_id", ""),
                bus_id=bus_id,
                settings=picked(fields, {"vbios": "vbios_version"}),
                capacity={**counted(fields, {"pcie_lanes": "current_link_width"})},
                full={**counted(fields, {"pcie_lanes": "max_link_width"})},
                errors=counted(fields, {"pcie_replays": "pcie_replay_count"}),
            )
