"""One process's place among the ranks of a job."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from seatrial.backends.protocol import Backend
from seatrial.backends.registry import load_backend
from seatrial.core.events import Event, attempt_folder
from seatrial.core.jobs import JobFile


@dataclass(frozen=True)
class Rank:
    index: int
    world: int
    local_index: int
    local_world: int
    backend: Backend
    device: torch.device
    emit: Callable[[Event], None]

    def barrier(self) -> None:
        if self.world > 1:
            dist.barrier()

    def total(self, values: Sequence[float]) -> list[float]:
        """Each value, summed over the ranks."""
        if self.world == 1:
            return list(values)
        summed = torch.tensor(values, dtype=torch.float32, device=self.device)
        dist.all_reduce(summed)
        return summed.tolist()


def join_ranks(work: JobFile, emit: Callable[[Event], None]) -> Rank:
    index, world, local_index, local_world = (
        int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    )
    backend = load_backend(work.backend)
    device = backend.device(local_index)
    # A TCP store would listen on every interface. Each attempt has a new file: no stale keys.
    store = dist.FileStore(str(attempt_folder(work.folder, work.attempt) / "rendezvous"), world)
    dist.init_process_group(
        backend.capabilities.collectives, store=store, rank=index, world_size=world
    )
    return Rank(index, world, local_index, local_world, backend, device, emit)
