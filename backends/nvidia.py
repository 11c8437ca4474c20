"""NVIDIA GPUs: CUDA, NCCL, and NVML, which answers without opening a device."""

import os
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING

import pynvml

from seatrial.backends.accelerator import (
    AcceleratorBackend,
    hides_all,
    node_alarms,
    one_name,
    processes_besides_ours,
    versions_of,
    with_faults,
)
from seatrial.backends.cuda_start import UNTIL_THE_FORK, cuda_starts
from seatrial.backends.kernels.spec import Kernel, Need
from seatrial.backends.nvml import Inventory, ask, memory_bytes, read_inventory
from seatrial.backends.protocol import Capabilities, Hardware
from seatrial.core.errors import BadInput, DeviceLost
from seatrial.core.messages import tr
from seatrial.core.readings import Health
from seatrial.core.spec import Precision

if TYPE_CHECKING:
    import torch

_FIRST_WITH_BF16, _FIRST_WITH_FP8, _HOPPER = (8, 0), (8, 9), (9, 0)
# Not the software power cap: a healthy device sits at that under load.
_THROTTLES = {
    0x08: tr("a hardware slowdown"),
    0x20: tr("a thermal slowdown by the driver"),
    0x40: tr("a thermal slowdown by the hardware"),
    0x80: tr("the power supply's brake"),
}


class NvidiaBackend(AcceleratorBackend):
    device_type = "cuda"

    @property
    def capabilities(self) -> Capabilities:
        precisions: tuple[Precision, ...] = ("bf16", "fp16", "fp32")
        if self._level < _FIRST_WITH_BF16:
            precisions = precisions[1:]
        return Capabilities(
            precisions=(*precisions, "fp8") if self._level >= _FIRST_WITH_FP8 else precisions,
            collectives="nccl",
            ranks_share_device=False,
            compile_repaid_flops=1e15,
        )

    def probe(self) -> Hardware | None:
        if not (devices := self._inventory.devices):
            return None
        cuda = ask(pynvml.nvmlSystemGetCudaDriverVersion)
        return Hardware(
            one_name([device.name for device in devices]),
            devices=len(devices),
            memory_bytes=min(device.memory_bytes for device in devices),
            versions={
                "driver": ask(pynvml.nvmlSystemGetDriverVersion) or "unknown",
                "cuda_driver": f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else "unknown",
                **versions_of("nvidia-nccl-cu12", "nvidia-nccl-cu13"),
            },
            faults=self._inventory.faults,
        )

    def why_absent(self) -> str:
        inventory = self._inventory
        return "" if inventory.devices else with_faults(inventory.absence, inventory.faults)

    def expects_device(self) -> bool:
        return self._inventory.has_driver and not hides_all("CUDA_VISIBLE_DEVICES")

    def bus_ids(self) -> list[str | None]:
        return [device.bus_id for device in self._inventory.devices]

    def environment(self, local_ranks: int) -> dict[str, str]:
        # CUDA's own order is fastest first, and NVML's is by bus.
        order = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
        return super().environment(local_ranks) | order | UNTIL_THE_FORK

    def device(self, local_rank: int) -> "torch.device":
        devices = self._inventory.devices
        if devices and (self._inventory.faults or devices[0].is_slice):
            # How CUDA counts past a lost GPU or among slices depends on the driver. UUIDs do not.
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(device.uuid for device in devices)
        return super().device(local_rank)

    def check_torch(self) -> None:
        import torch

        # torch_npu's `transfer_to_npu` makes `torch.cuda` answer for Ascend, but not this.
        if torch.version.cuda is None:
            raise BadInput("backend=nvidia needs torch built for CUDA, not {}.", torch.__version__)
        if cuda_starts():
            return
        if faults := self._inventory.faults:
            raise DeviceLost(with_faults(tr("CUDA cannot start on this node."), faults))
        raise BadInput(
            "torch was built for CUDA {}, and cannot use this driver. Upgrade the driver, or "
            "install a torch for an older CUDA.",
            torch.version.cuda,
        )

    def kernels(self, need: Need) -> Iterable[Kernel]:
        from seatrial.backends.kernels.cuda import cuda_kernels

        return cuda_kernels(need, generation=self._level[0])

    def health(self) -> Health:
        device, alarms = self._inventory.devices[self.index], node_alarms(self._inventory.faults)
        try:
            memory_bytes(device.handle)
        except pynvml.NVMLError as error:
            return Health(alarms=(tr("the NVML error {}", error), *alarms))
        card = device.card
        # The card's power is not a slice's.
        milliwatts = None if device.is_slice else ask(pynvml.nvmlDeviceGetPowerUsage, card)
        reasons = ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons, card)
        if reasons is None:  # its name in older drivers
            reasons = ask(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, card) or 0
        return Health(
            power_watts=None if milliwatts is None else milliwatts / 1000,
            temperature_c=ask(pynvml.nvmlDeviceGetTemperature, card, pynvml.NVML_TEMPERATURE_GPU),
            clock_mhz=ask(pynvml.nvmlDeviceGetClockInfo, card, pynvml.NVML_CLOCK_SM),
            memory_errors=ask(
                pynvml.nvmlDeviceGetTotalEccErrors,
                card,
                pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED,
                pynvml.NVML_VOLATILE_ECC,
            ),
            alarms=(*(words for bit, words in _THROTTLES.items() if reasons & bit), *alarms),
        )

    def other_use(self) -> str | None:
        # By count: NVML gives the host's process ids, which mean nothing in a container.
        handle = self._inventory.devices[self.index].handle
        processes = ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
        return processes_besides_ours(len(processes or ()))

    @property
    def _level(self) -> tuple[int, int]:
        """The oldest GPU's compute capability. A launcher with none must rule nothing out."""
        cards = [device.card for device in self._inventory.devices]
        levels = (ask(pynvml.nvmlDeviceGetCudaComputeCapability, card) for card in cards)
        return min(filter(None, levels), default=_HOPPER)

    @cached_property
    def _inventory(self) -> Inventory:
        return read_inventory()
