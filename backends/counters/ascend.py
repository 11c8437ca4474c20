"""NPUs and their RoCE ports, from `npu-smi` and `hccn_tool`."""

import re
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from seatrial.backends import npu_smi
from seatrial.backends.counters.record import Part
from seatrial.backends.counters.tools import Unread, counted, fields_of, optional_output, picked
from seatrial.core.messages import tr

_HCCN_TOOL = Path("/usr/local/Ascend/driver/tools/hccn_tool")
_QUESTIONS = ("-link", "-speed", "-net_health", "-stat", "-link_stat", "-tls")
_ERRORS = {
    "bad_packets": "mac_[rt]x_bad_pkt_num|roce_[rt]x_err_pkt_num",
    "retransmissions": "roce_new_pkt_rty_num",
}


def npus(unread: list[str]) -> list[Part]:
    if not npu_smi.is_installed():
        return []
    try:
        listing = npu_smi.read_listing()
    except npu_smi.NoListing as error:
        raise Unread(error.args[0]) from None
    optional = partial(optional_output, unread)

    def parts_of(chip: npu_smi.Chip) -> Iterator[Part]:
        card, own = map(str, chip.place)
        board = optional("npu-smi", "info", "-t", "board", "-i", card)
        ecc = optional("npu-smi", "info", "-t", "ecc", "-i", card, "-c", own)
        yield read_npu(chip, f"{board}\n{ecc}")
        tool, number = shutil.which("hccn_tool") or str(_HCCN_TOOL), str(chip.physical_id)
        if text := "\n".join(optional(tool, "-i", number, one, "-g") for one in _QUESTIONS).strip():
            yield read_port(chip.physical_id, text)

    with ThreadPoolExecutor(len(listing.chips)) as pool:  # each call takes up to a second
        each = [*pool.map(lambda chip: [*parts_of(chip)], listing.chips)]
    driver = Part(kind="host", name="npu-smi", settings={"driver": listing.version})
    return [driver, *(part for parts in each for part in parts)]


def read_npu(chip: npu_smi.Chip, text: str) -> Part:
    fields, health = fields_of(text), (tr("npu-smi's health status {}", chip.health),)
    return Part(
        kind="device",
        name=f"NPU {chip.physical_id}",
        serial=picked(fields, {"serial": "Serial Number"}).get("serial", ""),
        bus_id=chip.bus_id or "",
        settings={"product": chip.name} | picked(fields, {"firmware": "Firmware Version"}),
        failures=counted(fields, {"ecc_uncorrected": "(HBM|DDR) Double Bit Error Count"}),
        errors=counted(fields, {"ecc_corrected": "(HBM|DDR) Single Bit Error Count"}),
        faults=health * (chip.health not in ("OK", "Warning")),
        doubts=health * (chip.health == "Warning"),
    )


def read_port(number: int, text: str) -> Part:
    """`text` is all that `hccn_tool` has said of it."""
    fields = fields_of(re.sub(r"(?m)^\[devid \d+\]", "", text))
    said = picked(fields, {"link": "link status", "health": "net health status"})
    megabits = counted(fields, {"speed": "Speed"}).get("speed")
    is_down = said.pop("link", "UP") != "UP"
    switch = re.findall(r"tls switch\[(\d)\]", text)  # HCCL cannot join ranks that differ in it
    return Part(
        kind="port",
        name=f"NPU {number} RoCE",
        settings=said | dict(zip(["tls"], switch, strict=False)),
        capacity={"rdma_gbit_per_s": 0 if is_down else (megabits or 0) / 1000}
        if is_down or megabits
        else {},
        # Older drivers count only the ups, of which each down is followed by one.
        failures=counted(fields, {"link_ups": "link up count", "link_downs": "link down count"}),
        errors=counted(fields, _ERRORS),
    )
