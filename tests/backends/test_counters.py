"""The readers of vendors' tools, on their real output where there is some."""

import os

import pytest

from rig.data import real, write_files
from seatrial.backends import npu_smi
from seatrial.backends.counters import ascend, nvidia, ports, tools
from seatrial.backends.counters.node import read_counters
from seatrial.backends.cpu import CpuBackend


def report(name):
    return (real("field") / "device_reports" / name).read_text()


def gpus(name, **more):
    return [*nvidia.read_gpus(report(name), **more)]


def test_of_eight_h100s_the_throttled_one_is_named_and_its_power_cap_is_no_fault():
    driver, *devices = gpus("nvidia_smi_q_h100_8_throttled.txt")
    assert (driver.settings["driver"], driver.doubts, len(devices)) == ("535.183.01", (), 8)
    assert {one.name: one.faults for one in devices if one.faults} == {
        "GPU 2": ("HW Slowdown/HW Power Brake Slowdown: Active", "SW Thermal Slowdown: Active")
    }
    first = devices[0]
    assert (first.bus_id, first.serial[:12]) == ("0000:53:00.0", "GPU-566e6f65")
    assert (first.capacity, first.errors["pcie_replays"]) == ({"pcie_lanes": 16}, 120)
    assert first.failures == {"ecc_uncorrected": 0, "rows_remapped_uncorrected": 0}
    assert (first.settings["power_limit"], first.settings["ecc_mode"]) == ("700.00 W", "Enabled")


@pytest.mark.parametrize(
    ("name", "count", "doubts"),
    [
        ("4090_8", 8, ()),
        ("titanv_driver560", 1, ()),
        ("h100_truncated", 1, ("1 GPUs listed, of 8",)),
    ],
)
def test_sound_gpus_have_no_fault_and_a_report_that_is_cut_short_is_doubted(name, count, doubts):
    driver, *devices = gpus(f"nvidia_smi_q_{name}.txt")
    assert (len(devices), driver.doubts) == (count, doubts)
    assert not any(one.faults or any(one.failures.values()) for one in devices)


def test_xids_are_counted_by_device_and_those_of_programs_are_no_failure():
    log = report("dmesg_xid_119.log") + report("dmesg_xid_mixed.log")
    assert nvidia.xids_in(log) == {"0000:9b:00": {119: 5}, "0000:38:00": {13: 16, 43: 1}}
    log = log.replace("0000:38:00", "0000:53:00")
    _, listed, fallen = gpus("nvidia_smi_q_h100_truncated.txt", kernel_log=log)
    assert (listed.failures, listed.errors["xid_13"], fallen.failures) == ({}, 16, {"xid_119": 5})


def test_an_inactive_nvlink_lowers_its_gpus_rate():
    rates = report("nvlink_status_a100.txt").replace("Link 3: 25 GB/s", "Link 3: <inactive>", 1)
    errors = "GPU 1: A100\n\t Link 0: Replay Errors: 3\n\t Link 1: CRC Errors: 4\n"
    _, first, second, *_ = gpus("nvidia_smi_q_4090_8.txt", link_rates=rates, link_errors=errors)
    assert [one.capacity["nvlink_gb_per_s"] for one in (first, second)] == [275, 300]
    assert (first.full["nvlink_gb_per_s"], second.errors["nvlink_errors"]) == (300, 7)


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("a100_all_active", (9, 0, 0)),
        ("h100_all_active", (12, 0, 8)),
        ("h100_some_down", (12, 3, 8)),
    ],
)
def test_ibstats_ports_have_a_rate_only_while_they_are_up(name, counts):
    read = ports.read_ibstat(report(f"ibstat_{name}_0.txt"))
    rates = [ports.rdma_port(*one).capacity["rdma_gbit_per_s"] for one in read.items()]
    assert (len(rates), rates.count(0), rates.count(400)) == counts


def test_hccn_tools_counts_are_read():
    calls = report("hccn_tool_8.txt").split("/usr/local/Ascend/driver/tools/hccn_tool -i ")
    said = "".join(one.partition("\n")[2] for one in calls if one.startswith("4 "))
    port = ascend.read_port(4, f"{said}\nlink status: UP\nSpeed: 200000 Mb/s\n")
    assert (port.failures, port.capacity) == ({"link_ups": 2}, {"rdma_gbit_per_s": 200})
    down = ascend.read_port(4, "link status: DOWN\nSpeed: Unknown!\nroce_rx_err_pkt_num:7")
    assert (down.capacity, down.errors) == ({"rdma_gbit_per_s": 0}, {"bad_packets": 7})


def test_an_npu_has_its_serial_number_and_its_memory_errors():
    chip = npu_smi.parse_listing(report("npu_smi_info_8.txt")).chips[3]
    text = "\tSerial Number : 0333\n\tHBM Double Bit Error Count : 2\n"
    npu = ascend.read_npu(chip, text)
    assert (npu.name, npu.serial, npu.faults) == ("NPU 3", "0333", ())
    assert npu.failures == {"ecc_uncorrected": 2}


def test_a_node_is_read_from_sysfs_and_a_tool_that_fails_is_named(tmp_path, monkeypatch):
    port = "class/infiniband/mlx5_0/ports/1"
    files = {f"{port}/state": "4: ACTIVE\n", f"{port}/rate": "400 Gb/sec (4X NDR)\n"}
    files |= {f"{port}/counters/link_downed": "3\n", "class/infiniband/mlx5_0/fw_ver": "28.1\n"}
    files |= {"bin/nvidia-smi": "#!/bin/sh\necho No devices were found; exit 6"}
    monkeypatch.setattr(tools, "SYS", write_files(tmp_path, files))
    (tmp_path / "bin/nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    counters = read_counters(CpuBackend())
    (found,) = [part for part in counters.parts if part.name == "mlx5_0/1"]
    assert (found.failures, found.settings) == ({"link_downs": 3}, {"firmware": "28.1"})
    assert counters.port_gb_per_s == 50
    assert "`nvidia-smi -q` failed: No devices were found" in counters.unread
