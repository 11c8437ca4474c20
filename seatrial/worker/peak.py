"""The peak FLOP/s that MFU is a share of."""

import time

import torch

from seatrial.core.events import Peak
from seatrial.core.spec import Precision
from seatrial.worker.engine.config import DTYPES
from seatrial.worker.rank import Rank

_SIZES = (256, 512, 1024, 1536, 2048, 3072, 4096, 8192, 16384)
_SECONDS_A_SIZE = 0.5


def find_peak(rank: Rank, precision: Precision) -> Peak:
    """The datasheet's figure, else the best measured rate, summed over the job's devices."""
    began = time.perf_counter()
    datasheet = rank.backend.datasheet_flops(precision)
    shared = rank.backend.capabilities.ranks_share_device
    mine = 0.0
    if not shared:
        mine = datasheet or best_matmul_rate(rank, DTYPES[precision])
    elif rank.local_index == 0:
        # One rank measures the device with everyone's threads while the others wait.
        threads = torch.get_num_threads()
        # Under OMP_PROC_BIND a rank sees only its main thread's core, but it has more threads.
        torch.set_num_threads(max(threads, rank.backend.host_threads()))
        mine = datasheet or best_matmul_rate(rank, DTYPES[precision])
        torch.set_num_threads(threads)
    return Peak(
        flops_per_s=rank.total([mine])[0],
        source="datasheet" if datasheet else "measured",
        seconds=time.perf_counter() - began,
    )


def best_matmul_rate(rank: Rank, dtype: torch.dtype) -> float:
    """The fastest of many square matmuls, which grow until one would take too long."""
    best = 0.0
    for size in _SIZES:
        flops = 2 * size**3
        if best and flops / best > _SECONDS_A_SIZE / 2:
            break
        a, b, product = torch.randn(3, size, size, device=rank.device).to(dtype)
        deadline = time.perf_counter() + _SECONDS_A_SIZE
        while (began := time.perf_counter()) < deadline:
            torch.mm(a, b.T, out=product)
            rank.backend.synchronize()
            best = max(best, flops / (time.perf_counter() - began))
    return best
