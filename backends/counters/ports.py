"""A host's ports: InfiniBand and RoCE from `ibstat` and sysfs, and its network interfaces."""

import re
import socket
from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil

from seatrial.backends.counters import tools
from seatrial.backends.counters.record import Part
from seatrial.backends.counters.tools import counted, fields_of, files_in, number_in, picked

_FAILURES = {"link_downs": "counters/link_downed"}
_ERRORS = {
    "link_recoveries": "counters/link_error_recovery",
    "symbol_errors": "counters/symbol_error",
    "receive_errors": "counters/port_rcv_errors",
    "integrity_errors": "counters/local_link_integrity_errors",
    "ack_timeouts": "hw_counters/local_ack_timeout_err",
}
_IN_SYSFS = {"State": "state", "Rate": "rate", "Link layer": "link_layer"}


def rdma_ports(unread: list[str]) -> list[Part]:
    """An image may lack `ibstat`, and only sysfs has the counts."""
    ports: dict[str, dict[str, str]] = {}
    for folder in sorted(tools.SYS.glob("class/infiniband/*/ports/*")):
        card, own = folder.parents[1], files_in(folder, *_IN_SYSFS.values())
        fields = {theirs: own[name] for theirs, name in _IN_SYSFS.items() if name in own}
        fields |= files_in(card, "fw_ver", "node_guid")
        fields |= files_in(folder, *_FAILURES.values(), *_ERRORS.values())
        ports[f"{card.name}/{folder.name}"] = fields
    for name, fields in read_ibstat(tools.optional_output(unread, "ibstat")).items():
        ports[name] = ports.get(name, {}) | fields
    return [rdma_port(*port) for port in ports.items()]


def read_ibstat(text: str) -> dict[str, dict[str, str]]:
    """Each port's fields, with those of its card."""
    _, *cards = re.split(r"^CA '([^']+)'", text, flags=re.MULTILINE)
    ports = {}
    for card, section in zip(cards[::2], cards[1::2], strict=True):
        head, *own = re.split(r"^\s*Port (\d+):", section, flags=re.MULTILINE)
        for number, lines in zip(own[::2], own[1::2], strict=True):
            ports[f"{card}/{number}"] = fields_of(head) | fields_of(lines)
    return ports


def rdma_port(name: str, fields: Mapping[str, str]) -> Part:
    is_up = fields.get("State", "").lower().split()[-1:] == ["active"]  # sysfs has `4: ACTIVE`
    return Part(
        kind="port",
        name=name,
        serial=picked(fields, {"guid": "Node GUID|node_guid"}).get("guid", ""),
        settings=picked(fields, {"firmware": "Firmware version|fw_ver", "layer": "Link layer"}),
        capacity={"rdma_gbit_per_s": is_up * (number_in(fields.get("Rate", "")) or 0)},
        failures=counted(fields, _FAILURES),
        errors=counted(fields, _ERRORS),
    )


def tcp_segments() -> tuple[int, int]:
    """How many this host has sent, and sent again."""
    text = files_in(Path("/proc/net"), "snmp").get("snmp", "")
    counts = dict(zip(*map(str.split, re.findall("(?m)^Tcp: (.*)", text)), strict=True))
    return int(counts.get("OutSegs", 0)), int(counts.get("RetransSegs", 0))


def interfaces(_: list[str]) -> Iterator[Part]:
    """Those with an address, but for bridges, whose links come and go with containers."""
    for name, addresses in sorted(psutil.net_if_addrs().items()):
        folder = tools.SYS / "class/net" / name
        has_address = any(one.family == socket.AF_INET for one in addresses)
        if has_address and name != "lo" and folder.exists() and not (folder / "bridge").exists():
            fields = files_in(folder, "mtu", "speed", "carrier_down_count", "statistics/rx_errors")
            yield Part(
                kind="port",
                name=name,
                settings=picked(fields, {"mtu": "mtu", "mbit_per_s": "speed"}),
                failures=counted(fields, {"link_downs": "carrier_down_count"}),
                errors=counted(fields, {"receive_errors": "rx_errors"}),
            )
