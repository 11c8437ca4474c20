"""GPUs, from `nvidia-smi -q`, `nvidia-smi nvlink` and the Xids in the kernel's log."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import partial

from seatrial.backends.counters.record import Part
from seatrial.backends.counters.tools import (
    counted,
    fields_of,
    number_in,
    optional_output,
    output_of,
    picked,
)
from seatrial.core.messages import tr

_GPU = re.compile(r"^GPU [0-9A-Fa-f]*([0-9A-Fa-f]{4}:\w\w:\w\w\.\d)\s*$", re.MULTILINE)
_XID = re.compile(r"NVRM: Xid \((?:PCI:)?([0-9A-Fa-f]{4}:\w\w:\w\w)[^)]*\): (\d+)")
# A program's own mistakes give these, and so do the ranks that a screen kills.
_XIDS_OF_PROGRAMS = {13, 31, 43, 45, 68}
_SETTINGS = {
    "product": "Product Name",
    "vbios": "VBIOS Version",
    "inforom": "Inforom Version/Image Version",
    "gsp_firmware": "GSP Firmware Version",
    "persistence_mode": "Persistence Mode",
    "compute_mode": "Compute Mode",
    "mig_mode": "MIG Mode/Current",
    "ecc_mode": "(ECC|Ecc) Mode/Current",
    "power_limit": "Power Readings/(Enforced )?Power Limit|GPU Power Readings/Current Power Limit",
    "applications_clock": "Applications Clocks/Graphics",
    "pcie_generation": "PCIe Generation/Max",
}
_FAILURES = {
    "ecc_uncorrected": "Volatile/([SD]RAM Uncorrectable[^/]*|Double Bit/Total)",
    "rows_remapped_uncorrected": "Remapped Rows/Uncorrectable Error|Retired Pages/Double Bit ECC",
}
_ERRORS = {
    "ecc_corrected": "Volatile/([SD]RAM Correctable|Single Bit/Total)",
    "rows_remapped": "Remapped Rows/Correctable Error|Retired Pages/Single Bit ECC",
    "pcie_replays": "Replays Since Reset",
}
# Not the software power cap: a healthy device sits at that under load.
_SLOWED = re.compile(r"Clocks (Event|Throttle) Reasons/(.*/)?[HS]W [^/]*Slowdown$")
_IN_NEED = re.compile(
    r"(Remapped Rows/(Pending|Remapping Failure Occurred)|Pending Page Blacklist"
    r"|Reset Required|Drain and Reset Recommended|SRAM Threshold Exceeded)$"
)
_UNREADABLE = re.compile("Unknown Error|GPU requires reset|GPU is lost")


def gpus(unread: list[str]) -> list[Part]:
    optional = partial(optional_output, unread)
    if not (query := output_of("nvidia-smi", "-q")):
        return []
    rates, errors = (optional("nvidia-smi", "nvlink", flag) for flag in ("-s", "-e"))
    return [*read_gpus(query, rates, errors, optional("dmesg"))]


def read_gpus(
    query: str, link_rates: str = "", link_errors: str = "", kernel_log: str = ""
) -> Iterator[Part]:
    head, *sections = _GPU.split(query)
    top, xids = fields_of(head), xids_in(kernel_log)
    rates, errors = _by_gpu(link_rates), _by_gpu(link_errors)
    listed, attached = len(sections) // 2, number_in(top.get("Attached GPUs", ""))
    is_short = attached != listed
    yield Part(
        kind="host",
        name="nvidia-smi",
        settings=picked(top, {"driver": "Driver Version", "cuda": "CUDA Version"}),
        doubts=(tr("{} GPUs listed, of {}", listed, top.get("Attached GPUs", "?")),) * is_short,
    )
    for number, (bus_id, text) in enumerate(zip(sections[::2], sections[1::2], strict=True)):
        own = xids.pop(bus_id.lower()[:-2], Counter())
        links = _links(rates.get(number, ""), errors.get(number, ""))
        yield _gpu(number, bus_id.lower(), fields_of(text), own, links)
    for bus, own in xids.items():  # one that has fallen off the bus is no longer listed
        yield Part(kind="host", name=f"GPU {bus}", failures=_of_hardware(own))


def xids_in(kernel_log: str) -> dict[str, Counter[int]]:
    """The lines of each Xid, by bus."""
    found: dict[str, Counter[int]] = defaultdict(Counter)
    for bus, code in _XID.findall(kernel_log):
        found[bus.lower()][int(code)] += 1
    return found


def _gpu(
    number: int, bus_id: str, fields: Mapping[str, str], xids: Counter[int], links: Part
) -> Part:
    serial = picked(fields, {"serial": "Serial Number", "uuid": "GPU UUID"})
    programs = {f"xid_{code}": n for code, n in xids.items() if code in _XIDS_OF_PROGRAMS}
    return Part(
        kind="device",
        name=f"GPU {number}",
        serial=next(iter(serial.values()), ""),
        bus_id=bus_id,
        settings=picked(fields, _SETTINGS),
        capacity={**counted(fields, {"pcie_lanes": "Link Width/Current"}), **links.capacity},
        full={**counted(fields, {"pcie_lanes": "Link Width/Max"}), **links.full},
        failures=counted(fields, _FAILURES) | _of_hardware(xids) | links.failures,
        errors=counted(fields, _ERRORS) | programs | links.errors,
        faults=tuple(dict.fromkeys(_faults(fields))),
    )


def _faults(fields: Mapping[str, str]) -> Iterator[str]:
    for key, value in fields.items():
        if (value == "Active" and _SLOWED.search(key)) or (value == "Yes" and _IN_NEED.search(key)):
            yield f"{key.rpartition('Reasons/')[2]}: {value}"
        elif key == "Fabric/Status" and value != "Success":
            yield f"{key}: {value}"
        elif match := _UNREADABLE.search(value):
            yield match[0]


def _of_hardware(xids: Counter[int]) -> dict[str, int]:
    return {f"xid_{code}": n for code, n in xids.items() if code not in _XIDS_OF_PROGRAMS}


def _by_gpu(text: str) -> dict[int, str]:
    _, *sections = re.split(r"^GPU (\d+):.*$", text, flags=re.MULTILINE)
    return dict(zip(map(int, sections[::2]), sections[1::2], strict=True))


def _links(rates: str, errors: str) -> Part:
    """A GPU's NVLinks together. One that is down has `<inactive>` for its rate."""
    each = [number_in(rate) or 0 for rate in re.findall(r"Link \d+: (\S+)", rates)]
    lines = re.findall(r"Link \d+: ([^:\n]+): (\d+)", errors)
    counts = {f"{number}/{name}": count for number, (name, count) in enumerate(lines)}
    return Part(
        kind="port",
        capacity={"nvlink_gb_per_s": sum(each)} if each else {},
        full={"nvlink_gb_per_s": max(each) * len(each)} if each else {},
        failures=counted(counts, {"nvlink_recoveries": "Recovery Errors|Link recovery failed.*"}),
        errors=counted(counts, {"nvlink_errors": "(Replay|CRC|Rx|Symbol) Errors"}),
    )
