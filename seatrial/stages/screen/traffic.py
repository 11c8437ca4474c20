"""On the ranks: echoes between a pair of nodes, rail by rail, and collectives over a group."""

import math
import statistics
import time
from collections.abc import Callable
from itertools import pairwise

import torch
import torch.distributed as dist
from torch import Tensor

from seatrial.backends.counters.ports import tcp_segments
from seatrial.distributed.rank import Rank
from seatrial.stages.doctor.probes import bus_bytes, collective_calls, echo, timed
from seatrial.stages.screen.readings import Collectives, Echoes, Timing

# A tensor-parallel layer's, a bucket of gradients, and a ZeRO stage's whole layer.
_MESSAGE_BYTES, _HOSTS_MESSAGE_BYTES = (2**20, 2**25, 2**29), (2**16, 2**21)
_ECHO_BYTES, _HOSTS_ECHO_BYTES = 2**28, 2**20
_ECHOES_A_TURN = 4
_FEWEST_SEGMENTS = 10_000  # beside RDMA, TCP has too few for a share to mean anything
_MOST_ALL_TO_ALL = 512  # each rank keeps buffers for every other, and experts span no more
_FEWEST_CALLS, _MOST_CALLS = 3, 10_000


def echoes(rank: Rank, seconds: float) -> Echoes:
    """The rails take turns, so that two which share a port do not slow each other."""
    rank.backend.pin(rank.local_index, rank.slots)
    rails, is_host = rank.world // 2, rank.backend.capabilities.ranks_share_device
    first, words = rank.index % rails, (_HOSTS_ECHO_BYTES if is_host else _ECHO_BYTES) // 4
    sent = torch.arange(words, dtype=torch.int32, device=rank.device)
    message = sent * (rank.index == first)

    def there_and_back(tensor: Tensor) -> float:
        return timed(rank, lambda: echo(rank, first, first + rails, tensor))

    def turn() -> float:
        taken = 0.0
        for rail in range(rails):
            rank.barrier()
            taken += sum(there_and_back(message) for _ in range(_ECHOES_A_TURN * (rail == first)))
        return taken

    turn()  # it opens the connections
    latency = min(there_and_back(message[:1]) for _ in range(10)) / 2
    busy, ends, before = 0.0, [time.perf_counter()], tcp_segments()
    while len(ends) < 3 or rank.highest(ends[-1] - ends[0]) < seconds:
        busy += turn()
        ends.append(time.perf_counter())
    sent_now, resent = (now - then for now, then in zip(tcp_segments(), before, strict=True))
    turns = [later - earlier for earlier, later in pairwise(ends)]
    # The mean, since a median would hide lost packets.
    rates = rank.each(2 * _ECHOES_A_TURN * len(turns) * sent.nbytes / busy / 1e9)
    return Echoes(
        gb_per_s=rates[:rails],
        latency_us=rank.each(latency * 1e6)[:rails],
        stall_seconds=rank.highest(max(turns) - statistics.median_low(turns)),
        resent=rank.highest(resent / max(_FEWEST_SEGMENTS, sent_now)),
        is_garbled=bool(rank.highest(float(not torch.equal(message, sent)))),
    )


def collectives(rank: Rank, seconds: float) -> Collectives:
    rank.backend.pin(rank.local_index, rank.slots)
    sizes = _HOSTS_MESSAGE_BYTES if rank.backend.capabilities.ranks_share_device else _MESSAGE_BYTES
    timings = []
    for size in sizes:
        whole, received = torch.zeros(
            2, rank.world, max(1, size // 4 // rank.world), device=rank.device
        )
        calls = collective_calls(whole, received)
        if rank.world > _MOST_ALL_TO_ALL:
            del calls["all_to_all"]
        for kind, work in calls.items():
            taken = _slowest_ranks(rank, work, seconds / len(sizes) / len(calls))
            usual = statistics.median(taken)
            timings.append(
                Timing(
                    kind=kind,
                    size_bytes=whole.nbytes,
                    seconds=usual,
                    bus_gb_per_s=bus_bytes(kind, whole) / usual / 1e9,
                    tail_seconds=taken[math.ceil(0.99 * len(taken)) - 1],
                    calls=len(taken),
                )
            )
    return Collectives(timings=timings, is_garbled=_sums_wrongly(rank, sizes[1] // 4))


def _slowest_ranks(rank: Rank, work: Callable[[], object], seconds: float) -> list[float]:
    """For each call, the time of the rank that took longest. They are sorted."""
    timed(rank, work)
    rank.barrier()
    once = rank.highest(timed(rank, work))
    calls = round(min(_MOST_CALLS, max(_FEWEST_CALLS, seconds / once)))
    taken = torch.tensor([timed(rank, work) for _ in range(calls)], device=rank.device)
    dist.all_reduce(taken, dist.ReduceOp.MAX)
    return sorted(taken.tolist())


def _sums_wrongly(rank: Rank, count: int) -> bool:
    """Small whole numbers have one sum, in whatever order they are added."""
    pattern = (torch.arange(count, dtype=torch.int32) % 251).to(rank.device, torch.float32)
    total = rank.summed(pattern * (1 + rank.index % 3))
    wanted = pattern * sum(1 + index % 3 for index in range(rank.world))
    return bool(rank.highest(float(not torch.equal(total, wanted))))
