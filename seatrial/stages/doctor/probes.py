"""On the ranks: the doctor's measurements of each device, of the collectives, and of each link."""

import os
import socket
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations
from pathlib import Path

import torch
import torch.distributed as dist

from seatrial.backends.accelerator import node_alarms
from seatrial.backends.kernels.check import error_of, shortened
from seatrial.backends.kernels.plain import DTYPES
from seatrial.backends.kernels.spec import Need
from seatrial.core.distributions import median_interval
from seatrial.core.errors import BadInput, RunFailed, first_line
from seatrial.core.events import Finished, Warned
from seatrial.core.messages import message_of, tr
from seatrial.core.readings import (
    CollectiveKind,
    CollectiveTiming,
    DeviceReading,
    LinkTiming,
    MatmulRate,
    RankReadings,
    Readings,
)
from seatrial.core.spec import Precision
from seatrial.core.writing import write_atomically
from seatrial.distributed.rank import Rank
from seatrial.launch.job_file import DoctorJob
from seatrial.training.measuring import (
    matmul_kernels,
    matmul_rate,
    square_rates,
    timings,
    whole_device,
)

_CHAINED = 100
_OF_AN_INTEGER = 1e-3  # fp8's scales leave a trace of what should be zero
_STREAM_BYTES = 2**27
_CHECKPOINT_BYTES = 2**26
_FOR_AN_INTERVAL = 6
_OF_A_MESSAGE = 8  # times its size, a device must hold
_SMALLEST_MESSAGE_BYTES = 2**10

Pair = tuple[int, int]


def examine(job: DoctorJob, rank: Rank) -> None:
    rank.barrier()
    other_use = rank.backend.other_use() if rank.speaks_for_device else None
    rank.barrier()
    nodes = [round(node) for node in rank.each(rank.place.node)]
    leads_node = nodes.index(rank.place.node) == rank.index
    device = _examine_device(job, rank, other_use, leads_node) if rank.speaks_for_device else None
    rank.backend.pin(rank.local_index, rank.slots)
    collectives = list(_collectives(rank, job)) if rank.world > 1 else []
    everyone = rank.gathered(RankReadings(device=device, links=list(links(rank, nodes))))
    if rank.index == 0:
        readings = Readings(
            ranks=rank.world,
            nodes=len(set(nodes)),
            devices=[one.device for one in everyone if one.device],
            collectives=collectives,
            links=[link for one in everyone for link in one.links],
        )
        write_atomically(job.readings, readings.model_dump_json(indent=1))
    rank.emit(Finished(job=job.name, status="ok"))


def _examine_device(
    job: DoctorJob, rank: Rank, other_use: str | None, leads_node: bool
) -> DeviceReading:
    hardware = rank.backend.probe()
    assert hardware is not None  # the rank has joined on it
    with whole_device(rank):
        precisions = job.precisions or _own_precisions(rank)
        check_arithmetic(rank, precisions)
        matmuls = [rate for one in precisions for rate in _matmuls(rank, one, job.seconds)]
        health = rank.backend.health()  # while it is still warm
        a, b, total = torch.ones(3, _STREAM_BYTES // 4, device=rank.device)
        stream_seconds = min(timings(rank, lambda: torch.add(a, b, out=total), job.seconds))
    # A node's faults count once, on its first rank, whether or not the backend raises them.
    of_node = node_alarms(hardware.faults)
    own = tuple(alarm for alarm in health.alarms if alarm not in of_node)
    alarms = own + of_node if leads_node else own
    return DeviceReading(
        rank=rank.index,
        host=socket.gethostname(),
        slot=rank.place.slot,
        name=hardware.name,
        memory_gib=hardware.memory_bytes / 2**30,
        versions={"torch": torch.__version__, **hardware.versions},
        other_use=other_use,
        matmuls=matmuls,
        memory_gb_per_s=3 * _STREAM_BYTES / stream_seconds / 1e9,
        checkpoint_gb_per_s=write_rate(job.readings.with_name(f".probe{rank.index}")) / 1e9,
        launch_us=_launch_seconds(rank, job.seconds) * 1e6,
        is_host=rank.backend.capabilities.ranks_share_device,
        host_threads=rank.backend.host_threads(),
        health=health.model_copy(update={"alarms": alarms}),
    )


def _launch_seconds(rank: Rank, seconds: float) -> float:
    """Kernel launch time, from tiny operations in a forward and a backward pass."""
    weight = torch.ones(8, device=rank.device, requires_grad=True)

    def chain() -> None:
        x = weight
        for _ in range(_CHAINED):
            x = x * weight
        x.sum().backward()

    return statistics.median(timings(rank, chain, seconds)) / (3 * _CHAINED)


def _own_precisions(rank: Rank) -> Sequence[Precision]:
    """A host only emulates fp8. A device has it only with a library, which an image may lack."""
    capabilities = rank.backend.capabilities
    if "fp8" in capabilities.precisions and not capabilities.ranks_share_device:
        try:
            for kernel in matmul_kernels(rank, "fp8"):
                kernel.function(*torch.ones(2, 16, 16, device=rank.device, dtype=DTYPES["fp8"]))
        except (BadInput, RuntimeError) as error:
            reason = message_of(error) if isinstance(error, BadInput) else first_line(error)
            rank.emit(Warned(message=tr("fp8 was not measured. {}", reason)))
        else:
            return capabilities.precisions
    return [precision for precision in capabilities.precisions if precision != "fp8"]


def check_arithmetic(rank: Rank, precisions: Sequence[Precision]) -> None:
    """Each precision has its own circuits. Products of -1, 0 and 1 must be exact in all of them.

    Those leave most bits unused, so random numbers must then come out within rounding.
    """
    size = 256 if rank.device.type == "cpu" else 2048
    a, b = torch.randint(-1, 2, (2, size, size), generator=torch.Generator().manual_seed(0))
    exact = a.double() @ b.double().T
    pairs = ((one, kernel) for one in precisions for kernel in matmul_kernels(rank, one))
    for precision, kernel in pairs:
        product = kernel.function(*(one.to(rank.device, DTYPES[precision]) for one in (a, b)))
        error = (product.cpu() - exact).abs().max()
        is_exact = error < _OF_AN_INTEGER if kernel.kind == "fp8" else error == 0
        if not (is_exact and error_of(kernel, shortened(Need(precision)), rank.device) <= 1):
            raise RunFailed(
                "device {} of {} multiplies wrongly in {}, with the kernel {}.",
                rank.place.slot,
                socket.gethostname(),
                precision,
                kernel.name,
            )


def _matmuls(rank: Rank, precision: Precision, seconds: float) -> Iterator[MatmulRate]:
    squares = list(square_rates(rank, precision, seconds))
    yield from squares
    best = max(squares, key=lambda rate: rate.tflops).kernel
    kernel = next(one for one in matmul_kernels(rank, precision) if one.name == best)
    # A layer's shapes: many tokens through a wide matrix, and a few through a square one.
    width = max(128, squares[-1].rows // 4)
    for shape in ((2 * width, width, 4 * width), (16, 2 * width, 2 * width)):
        yield matmul_rate(rank, kernel, precision, shape, seconds)


def write_rate(file: Path) -> float:
    """Bytes a second, to the disk that the run's checkpoints would go to."""
    block = os.urandom(2**22)
    began = time.perf_counter()
    try:
        with file.open("wb") as output:
            output.writelines([block] * (_CHECKPOINT_BYTES // len(block)))
            output.flush()
            os.fsync(output.fileno())
        return _CHECKPOINT_BYTES / (time.perf_counter() - began)
    finally:
        file.unlink(missing_ok=True)


def _largest_message_bytes(rank: Rank) -> int:
    return 2**25 if rank.device.type == "cpu" else 2**28


def _collectives(rank: Rank, job: DoctorJob) -> Iterator[CollectiveTiming]:
    size, is_whole = _largest_message_bytes(rank), not job.precisions
    if is_whole and rank.device.type != "cpu":
        # Among hundreds of ranks, only gigabytes reach the links' peak.
        hardware = rank.backend.probe()
        is_small = not hardware or hardware.memory_bytes < _OF_A_MESSAGE * 8 * size
        size *= 1 if rank.highest(float(is_small)) else 8
    while size >= _SMALLEST_MESSAGE_BYTES:
        whole, received = torch.zeros(
            2, rank.world, max(1, size // 4 // rank.world), device=rank.device
        )
        for kind, work in collective_calls(whole, received).items():
            taken = _call_seconds(rank, work, job.seconds / 2, _FOR_AN_INTERVAL if is_whole else 3)
            middle, gigabytes = rank.highest(statistics.median(taken)), bus_bytes(kind, whole) / 1e9
            ends = [gigabytes / rank.highest(one) for one in median_interval(taken)]
            yield CollectiveTiming(
                kind=kind,
                size_bytes=whole.nbytes,
                seconds=middle,
                bus_gb_per_s=gigabytes / middle,
                low_gb_per_s=min(ends, default=None),
                high_gb_per_s=max(ends, default=None),
            )
        size //= 8


def bus_bytes(kind: CollectiveKind, whole: torch.Tensor) -> float:
    """What each rank's link carries, as nccl-tests counts it. `whole` has a row for each rank."""
    return whole.nbytes * (len(whole) - 1) / len(whole) * (2 if kind == "all_reduce" else 1)


def collective_calls(
    whole: torch.Tensor, received: torch.Tensor
) -> dict[CollectiveKind, Callable[[], object]]:
    return {
        "all_reduce": lambda: dist.all_reduce(whole),
        "all_gather": lambda: dist.all_gather_into_tensor(received.flatten(), whole[0]),
        "reduce_scatter": lambda: dist.reduce_scatter_tensor(received[0], whole.flatten()),
        "all_to_all": lambda: dist.all_to_all_single(received, whole),
    }


def _call_seconds(
    rank: Rank, work: Callable[[], object], seconds: float, least: int
) -> list[float]:
    """All ranks must agree on the number of calls."""
    timed(rank, work)
    calls = round(min(50, max(least, seconds / rank.highest(timed(rank, work)))))
    return [timed(rank, work) for _ in range(calls)]


def timed(rank: Rank, work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    rank.backend.synchronize()
    return time.perf_counter() - began


def links(rank: Rank, nodes: list[int]) -> Iterator[LinkTiming]:
    """Times a round trip between pairs of ranks. No rank is in two pairs at once."""
    large = torch.zeros(_largest_message_bytes(rank) // 16, device=rank.device)
    for pairs in link_rounds(nodes):
        rank.barrier()
        for first, second in (pair for pair in pairs if rank.index in pair):
            trip, pause = (_echo_seconds(rank, first, second, one) for one in (large, large[:1]))
            if rank.index == first:
                yield LinkTiming(
                    first=first,
                    second=second,
                    same_node=nodes[first] == nodes[second],
                    gb_per_s=2 * large.nbytes / trip / 1e9,
                    latency_us=pause / 2 * 1e6,
                )


def _echo_seconds(rank: Rank, first: int, second: int, message: torch.Tensor) -> float:
    return min(timed(rank, lambda: echo(rank, first, second, message)) for _ in range(6))


def echo(rank: Rank, first: int, second: int, message: torch.Tensor) -> None:
    if rank.index == first:
        dist.send(message, second)
        dist.recv(message, second)
    else:
        dist.recv(message, first)
        dist.send(message, first)


def link_rounds(nodes: Sequence[int]) -> list[list[Pair]]:
    """From each rank's node: every pair inside a node, and a ring of nodes for each slot."""
    by_node = defaultdict(list)
    for rank, node in enumerate(nodes):
        by_node[node].append(rank)
    groups = list(by_node.values())
    pairs = [pair for group in groups for pair in combinations(group, 2)]
    for group, following in zip(groups, groups[1:] + groups[: len(groups) > 2], strict=False):
        pairs += zip(group, following, strict=False)
    rounds: list[tuple[list[Pair], set[int]]] = []
    for pair in pairs:
        free = next((one for one in rounds if one[1].isdisjoint(pair)), None)
        if free is None:
            rounds.append(free := ([], set()))
        free[0].append(pair)
        free[1].update(pair)
    return [together for together, _ in rounds]
