"""One process's place among the ranks of a job."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from seatrial.backends.protocol import Backend
from seatrial.backends.registry import find_hardware, load_backend
from seatrial.core.events import Event, Joined
from seatrial.core.jobs import JobFile


@dataclass(frozen=True)
class Rank:
    backend: Backend
    device: torch.device
    emit: Callable[[Event], None]
    index: int = 0
    world: int = 1
    local_index: int = 0
    local_world: int = 1
    slots: int = 1
    """How many ranks its host is divided among."""

    def barrier(self) -> None:
        if self.world > 1:
            dist.barrier()

    def summed(self, values: Tensor) -> Tensor:
        if self.world > 1:
            dist.all_reduce(values)
        return values

    def total(self, values: Sequence[float]) -> list[float]:
        """Each value, summed over the ranks."""
        return self.summed(torch.tensor(values, dtype=torch.float32, device=self.device)).tolist()

    def highest(self, value: float) -> float:
        return max(self.total([value * (index == self.index) for index in range(self.world)]))


def join_ranks(work: JobFile, emit: Callable[[Event], None]) -> Rank:
    index, world, local_index, local_world = (
        int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    )
    hardware, backend = find_hardware(work.backend), load_backend(work.backend)
    device = backend.device(local_index)
    # A TCP store listens on every interface, so one host uses a file, which is new each attempt.
    file = work.attempt_folder / "rendezvous"
    store = dist.FileStore(str(file), world) if work.nodes == 1 else None
    dist.init_process_group(
        backend.capabilities.collectives, store=store, rank=index, world_size=world
    )
    emit(Joined(device=hardware.name, nodes=work.nodes, ranks=world))
    return Rank(backend, device, emit, index, world, local_index, local_world, work.slots)
