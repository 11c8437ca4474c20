import csv
import subprocess
import sys
from itertools import combinations
from types import SimpleNamespace

import pytest
import torch

from rig.data import write_files
from seatrial.backends.cpu import CpuBackend
from seatrial.backends.kernels.spec import Kernel
from seatrial.backends.profiles import DeviceProfile, find_profile, shipped_profiles
from seatrial.core.errors import BadInput, RunFailed
from seatrial.core.readings import DeviceReading, Health, LinkTiming, MatmulRate, Readings
from seatrial.distributed.rank import Rank
from seatrial.launch.spec import BackendSpec, Cluster
from seatrial.stages.doctor.probes import link_rounds
from seatrial.stages.doctor.profile import DoctorSpec
from seatrial.stages.doctor.stage import (
    examine,
    installation_problems,
    slow_devices,
    slow_links,
    warnings_about,
)
from seatrial.training import measuring


@pytest.mark.slow
def test_it_measures_two_devices_and_their_link_and_names_the_slow_one(plant, tmp_path):
    plant("slow_device")
    cluster, notices = Cluster(BackendSpec(name="planted")), []
    report = examine(DoctorSpec(seconds=0.01), cluster, 2, tmp_path, notices.append, "fp32")
    assert [n.text for n in notices if "is slow" in str(n) and "(rank 1)" in n.text]
    assert find_profile(str(tmp_path / "device.yaml")) == report.profile
    assert (report.profile.basis, report.profile.devices_per_node) == ("measured", 2)
    rows = list(csv.DictReader(report.findings.files["doctor/collectives"].read_text().split()))
    assert len({(row["kind"], row["size_bytes"]) for row in rows}) == 4 * 6
    for row in rows:  # with two ranks, each sends half of a tensor, or for all-reduce two halves
        sent = int(row["size_bytes"]) * (1 if row["kind"] == "all_reduce" else 0.5)
        assert float(row["bus_gb_per_s"]) * 1e9 * float(row["seconds"]) == pytest.approx(sent)


@pytest.mark.slow
def test_arithmetic_is_checked_in_the_precision_that_trains(plant, tmp_path):
    plant("bf16_matmuls")
    cluster, spec = Cluster(BackendSpec(name="planted")), DoctorSpec(seconds=0.01)
    assert examine(spec, cluster, 1, tmp_path / "fp32", precision="fp32").profile.peak_tflops
    with pytest.raises(RunFailed, match="multiplies wrongly in bf16, with the kernel plain"):
        examine(spec, cluster, 1, tmp_path / "bf16", precision="bf16")


def test_the_peak_is_the_fastest_kernels(monkeypatch):
    def taking(seconds):
        return lambda *_: clock.append(clock[-1] + seconds)

    clock = [0.0]
    kernels = [Kernel("linear", "fast", taking(0.05)), Kernel("linear", "plain", taking(0.1))]
    monkeypatch.setattr(measuring, "time", SimpleNamespace(perf_counter=lambda: clock[-1]))
    monkeypatch.setattr(measuring, "_SIZES", (256,))
    monkeypatch.setattr(CpuBackend, "kernels", lambda *_: kernels)
    (rate,) = measuring.square_rates(Rank(CpuBackend(), torch.device("cpu"), print), "fp32", 0.1)
    assert (rate.kernel, rate.tflops) == ("fast", pytest.approx(2 * 256**3 / 0.05 / 1e12))


def device(rank, tflops=700, memory=3000, **changes):
    fields = {"host": f"node{rank // 2}", "slot": rank % 2, "name": "NVIDIA H100 80GB HBM3"}
    fields |= {"versions": {"driver": "570"}, "other_use": None, "health": Health()}
    rate = MatmulRate(precision="bf16", rows=1, inner=1, columns=1, tflops=tflops)
    rates = {"matmuls": [rate], "memory_gb_per_s": memory, "checkpoint_gb_per_s": 1}
    return DeviceReading(rank=rank, memory_gib=80, **rates | fields | changes)


def readings(devices, links=()):
    links = [
        LinkTiming(first=a, second=b, same_node=a // 2 == b // 2, gb_per_s=rate, latency_us=5)
        for a, b, rate in links
    ]
    return Readings(ranks=len(devices), nodes=2, devices=devices, collectives=[], links=links)


def test_devices_are_held_to_their_peers_and_to_their_datasheet():
    mixed = readings([device(0, 690), device(1, 520), device(2, 710, memory=2000), device(3)])
    assert sorted(slow_devices(mixed, "bf16", 0.85)) == [1, 2]
    assert "Device 1 of node0" in slow_devices(mixed, "bf16", 0.85)[1]
    assert "datasheet's 989" in slow_devices(readings([device(0, 300)]), "bf16", 0.85)[0]


def test_a_device_that_no_one_gets_near_its_datasheet_has_a_lower_floor():
    def named(tflops):
        found = readings([device(0, tflops, name="AMD Instinct MI300X")])
        return list(slow_devices(found, "bf16", 0.85))

    assert (named(620), named(400)) == ([], [0])  # of 1,307


def test_a_link_is_held_to_its_own_tier():
    found = readings([device(0)], [(0, 1, 370), (2, 3, 360), (0, 2, 48), (1, 3, 12)])
    (sentence,) = slow_links(found, 0.6)
    assert "ranks 1 and 3" in sentence


def test_a_busy_or_throttled_device_and_an_odd_driver_are_warned_of():
    odd = {"other_use": "1 other process", "health": Health(alarms=("heat",))}
    found = readings([device(0), device(2, versions={"driver": "535"}, **odd)])
    busy, hot, driver = warnings_about(found)
    assert ("in use by" in busy, "heat" in hot, "node1 has 535" in driver) == (True, True, True)


@pytest.mark.slow
def test_a_cpu_that_another_process_keeps_busy_is_noticed():
    spin = [sys.executable, "-c", "print(flush=True)\nwhile True: pass"]
    count = CpuBackend().host_threads() // 4 + 1
    spinners = [subprocess.Popen(spin, stdout=subprocess.PIPE) for _ in range(count)]
    try:
        assert all(spinner.stdout.readline() for spinner in spinners)
        assert "cores busy" in CpuBackend().other_use()
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.communicate()


def test_every_pair_in_a_node_and_a_ring_between_nodes_is_timed_with_no_rank_in_two_at_once():
    rounds = link_rounds([0] * 4 + [1] * 4 + [2] * 4)
    inside = [pair for start in (0, 4, 8) for pair in combinations(range(start, start + 4), 2)]
    ring = [(rank, (rank + 4) % 12) for rank in range(12)]
    assert sorted(pair for pairs in rounds for pair in pairs) == sorted(inside + ring)
    assert all(len({rank for pair in pairs for rank in pair}) == 2 * len(pairs) for pairs in rounds)


def test_a_library_outside_its_range_is_named(monkeypatch):
    monkeypatch.setattr("importlib.metadata.requires", lambda _: ["pydantic<1", "no-such>=1"])
    problems = " ".join(installation_problems())
    assert "seatrial needs pydantic<1" in problems
    assert "no-such is not installed" in problems


@pytest.mark.parametrize(
    ("is_ours", "basis", "stated", "expected"),
    [
        (True, "measured", 3, (3e12, "profile")),
        (True, "measured", 1, (2e12, "measured")),
        (True, "datasheet", 1, (1e12, "datasheet")),
        (False, "datasheet", 900, (2e12, "measured")),
    ],
)
def test_mfu_takes_the_peak_of_this_devices_profile(monkeypatch, is_ours, basis, stated, expected):
    monkeypatch.setattr(measuring, "best_matmul_rate", lambda *_: 2e12)
    profile = DeviceProfile(
        name="x",
        basis=basis,
        reported_as=[CpuBackend().probe().name] * is_ours,
        peak_tflops={"fp32": stated},
        memory_gib=1,
        memory_gb_per_s=1,
    )
    found = measuring.find_peak(Rank(CpuBackend(), torch.device("cpu"), print), "fp32", profile)
    assert (found.flops_per_s, found.source) == (pytest.approx(expected[0]), expected[1])


def test_each_shipped_figure_has_its_source():
    figures = {"peak_tflops", "memory_gib", "memory_gb_per_s", "watts", "inside", "between"}
    assert all(figures <= profile.sources.keys() for profile in shipped_profiles().values())
    assert find_profile("A100-80GB").peak_tflops["bf16"] == 312


@pytest.mark.parametrize("encoding", ["utf-8-sig", "gbk", "utf-16"])
def test_a_users_profile_is_read_as_it_was_saved(tmp_path, encoding):
    text = (
        "name: 国产加速卡\r\npeak_tflops: {fp16: 200}\r\nmemory_gib: 32\r\nmemory_gb_per_s: 9e2\r\n"
    )
    write_files(tmp_path, {"good.yaml": text.encode(encoding), "bad.yaml": text + "wats: 3"})
    profile = find_profile(str(tmp_path / "good.yaml"))
    assert (profile.name, profile.memory_gb_per_s) == ("国产加速卡", 900)
    with pytest.raises(BadInput, match="wats"):
        find_profile(str(tmp_path / "bad.yaml"))
