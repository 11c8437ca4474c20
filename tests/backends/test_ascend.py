"""By contract: stand-ins for `npu-smi` and torch_npu."""

import json
import subprocess
import sys

import pytest

from rig.drivers import Gpu, npu_table, use_npu_smi, use_nvml
from seatrial.backends.ascend import AscendBackend
from seatrial.backends.npu_smi import parse_listing
from seatrial.backends.registry import detect_backend, find_hardware
from seatrial.core.errors import BadInput

TWO_910B3 = npu_table(
    ("4     910B3", "OK", "97.6", "0", "3525 / 65536"),
    ("5     910B3", "Warning", "301.5", "0", "62878/ 65536"),
    processes=[("5       0", "4121"), ("5       0", "4122"), ("4       0", "77")],
)

# As `transfer_to_npu` leaves things: CUDA looks available.
_WITH_TORCH_NPU = """
import json, sys, types, torch
from seatrial.backends.registry import detect_backend, load_backend
chosen = []
npu = types.ModuleType("npu")
vars(npu).update(is_available=lambda: True, set_device=chosen.append)
npu.max_memory_allocated = lambda: 7
torch.utils.rename_privateuse1_backend("npu")
torch._register_device_module("npu", npu)
sys.modules["torch_npu"] = types.SimpleNamespace(npu=npu, __spec__=None)
torch.cuda.is_available = npu.is_available
backend = load_backend(detect_backend())
print(json.dumps([
    str(backend.device(1)), chosen, backend.capabilities.collectives,
    backend.datasheet_flops("bf16"), backend.environment(2)["DS_ACCELERATOR"],
    backend.peak_memory_bytes(), backend.health().power_watts, backend.health().troubles,
    backend.other_use(),
]))
"""


@pytest.mark.slow
def test_it_is_ascend_even_where_cuda_looks_available(monkeypatch, tmp_path):
    use_npu_smi(monkeypatch, tmp_path, TWO_910B3)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    found = json.loads(subprocess.check_output([sys.executable, "-c", _WITH_TORCH_NPU]))
    assert found == [
        *("npu:1", [1], "hccl", 313e12, "npu", 7, 301.5),
        *(["npu-smi's health status Warning"], "1 other process"),
    ]


def test_visible_devices_are_counted_from_0_in_a_container(monkeypatch, tmp_path):
    use_npu_smi(monkeypatch, tmp_path, TWO_910B3)
    hardware = find_hardware("ascend")
    assert (hardware.name, hardware.devices, hardware.memory_bytes) == ("Ascend 910B3", 2, 2**36)
    assert hardware.versions["driver"] == "24.1.rc2"
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "1")
    assert (AscendBackend().probe().devices, AscendBackend().health().power_watts) == (1, 301.5)
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "")
    with pytest.raises(BadInput, match="ASCEND_RT_VISIBLE_DEVICES leaves none"):
        find_hardware("ascend")


@pytest.mark.parametrize(
    ("name", "default"), [("910B", "fp16"), ("910PremiumA", "fp16"), ("910B2C", "bf16")]
)
def test_the_first_generation_has_no_bf16(monkeypatch, tmp_path, name, default):
    use_npu_smi(monkeypatch, tmp_path, npu_table((f"0  {name}", "OK", "70", "0", "0 / 32768")))
    backend = AscendBackend()
    assert (backend.capabilities.precisions[0], backend.datasheet_flops("fp16")) == (default, None)


def test_a_card_with_two_chips_shares_out_its_power():
    table = npu_table(
        ("0     Ascend910", "OK", "160.0", "0     0", "3133 / 65536"),
        ("0     Ascend910", "OK", "-", "1     1", "2876 / 65536"),
        ("1     Ascend910", "OK", "NA", "0     2", "2876 / 65536"),
        processes=[("0       1", "12")],
    )
    chips = parse_listing(table).chips
    assert [(chip.power_watts, chip.processes) for chip in chips] == [(80, 0), (80, 1), (None, 0)]


def test_a_broken_driver_and_a_missing_library_say_what_to_do(monkeypatch, tmp_path):
    use_npu_smi(monkeypatch, tmp_path, "dcmi module initialize failed. ret is -8005\n")
    with pytest.raises(BadInput, match="dcmi module initialize failed"):
        find_hardware("ascend")
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    with pytest.raises(BadInput, match=r"set_env\.sh"):
        AscendBackend().device(0)


def test_auto_does_not_choose_between_two_kinds(monkeypatch, tmp_path):
    use_npu_smi(monkeypatch, tmp_path, TWO_910B3)
    use_nvml(monkeypatch, Gpu())
    with pytest.raises(BadInput, match="finds ascend and nvidia"):
        detect_backend()
