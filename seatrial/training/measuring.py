"""Measures the device that trains: its peak, its power and health, other use, and steady time."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from statistics import fmean
from typing import Literal

import torch

from seatrial.backends.kernels.plain import DTYPES, linear
from seatrial.backends.kernels.products import Linear
from seatrial.backends.kernels.spec import PLAIN, Kernel, Need
from seatrial.backends.profiles import DeviceProfile
from seatrial.core.events import Peak, Warned
from seatrial.core.messages import tr
from seatrial.core.readings import Health, MatmulRate
from seatrial.core.spec import Precision, Translatable, WithMessages
from seatrial.distributed.rank import Rank
from seatrial.health.goodput import WARM_UP_STEPS
from seatrial.training.kernels import offered_kernels

_SIZES = (256, 512, 1024, 1536, 2048, 3072, 4096, 8192, 16384)
_SECONDS_A_SIZE, _LONGEST_CALL_SECONDS = 0.2, 0.125
_PLAIN = Kernel("linear", PLAIN, linear)

_LEAST_PAUSE_SECONDS = 0.2
# Some devices are read by starting a program, which must not take a core.
_PAUSE_OVER_READING = 10
# Events are stamped by another clock, which may run slower.
_OVER_THE_TIME = 1.001


def find_peak(rank: Rank, precision: Precision, profile: DeviceProfile | None = None) -> Peak:
    """The datasheet's figure, else the best kernel's rate, summed over the job's devices."""
    began = time.perf_counter()
    source: Literal["datasheet", "profile", "measured"] = "datasheet"
    mine = rank.backend.datasheet_flops(precision)
    if not rank.speaks_for_device:
        mine = 0.0
    elif mine is None:
        hardware = rank.backend.probe()
        is_this_device = profile and hardware and hardware.name in profile.reported_as
        stated = profile.peak_tflops.get(precision, 0) * 1e12 if profile and is_this_device else 0
        if profile and stated and profile.basis == "datasheet":
            mine = stated
        else:
            # Measured again: a profile from a busy hour would flatter every later run.
            with whole_device(rank):
                fresh = best_matmul_rate(rank, precision)
            mine, source = (stated, "profile") if stated > fresh else (fresh, "measured")
    return Peak(
        flops_per_s=rank.total([mine])[0], source=source, seconds=time.perf_counter() - began
    )


@contextmanager
def whole_device(rank: Rank) -> Iterator[None]:
    """One rank measures a shared device with everyone's threads, while the others wait."""
    threads = torch.get_num_threads()
    if rank.backend.capabilities.ranks_share_device:
        # Under OMP_PROC_BIND a rank sees only its main thread's core, but it has more threads.
        torch.set_num_threads(max(threads, rank.backend.host_threads()))
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def best_matmul_rate(rank: Rank, precision: Precision) -> float:
    return max(rate.tflops for rate in square_rates(rank, precision, _SECONDS_A_SIZE)) * 1e12


def matmul_kernels(rank: Rank, precision: Precision) -> list[Kernel]:
    """All that can multiply in that precision. An emulated fp8 may be slower than its bf16."""
    offered = offered_kernels(rank.backend, Need(precision))
    kernels = {one.name: one for one in (_PLAIN, *offered) if one.kind in ("linear", "fp8")}
    return [*kernels.values()]


def square_rates(rank: Rank, precision: Precision, seconds: float) -> Iterator[MatmulRate]:
    """The best kernel's rate in square matmuls, which grow until one would take too long."""
    kernels, best = matmul_kernels(rank, precision), 0.0
    for size in _SIZES:
        if best and 2 * size**3 / best > max(seconds, _LONGEST_CALL_SECONDS):
            return
        shape, each = (size, size, size), seconds / len(kernels)
        rates = {one: matmul_rate(rank, one, precision, shape, each) for one in kernels}
        yield (rate := max(rates.values(), key=lambda one: one.tflops))
        best = max(best, rate.tflops * 1e12)
        # fp8 overtakes bf16 only in large matmuls.
        kernels = [k for k in kernels if rates[k].tflops > rate.tflops / 3 or k.kind == "fp8"]


def matmul_rate(
    rank: Rank, kernel: Kernel, precision: Precision, shape: tuple[int, int, int], seconds: float
) -> MatmulRate:
    rows, inner, columns = shape
    a, b = (
        torch.randn(size, device=rank.device).to(DTYPES[precision])
        for size in ((rows, inner), (columns, inner))
    )
    function = kernel.function
    work = function.bare(a, b) if isinstance(function, Linear) else partial(function, a, b)
    tflops = 2 * rows * inner * columns / min(timings(rank, work, seconds)) / 1e12
    sizes = {"rows": rows, "inner": inner, "columns": columns}
    return MatmulRate(precision=precision, **sizes, tflops=tflops, kernel=kernel.name)


def timings(rank: Rank, work: Callable[[], object], seconds: float) -> list[float]:
    """Seconds a call. On an accelerator, short calls are queued together to hide the wait."""
    taken: list[float] = []
    calls = 1
    deadline = time.perf_counter() + seconds
    while len(taken) < 2 or time.perf_counter() < deadline:
        rank.backend.synchronize()
        began = time.perf_counter()
        for _ in range(calls):
            work()
        rank.backend.synchronize()
        taken.append((elapsed := time.perf_counter() - began) / calls)
        calls *= 2 if elapsed < 2e-3 else 1
    return taken


class _Use(WithMessages):
    others: Translatable | None


def warn_of_other_use(rank: Rank) -> None:
    """Warns of other work on a device. All ranks must call it, so that they are idle."""
    rank.barrier()
    mine = _Use(others=rank.backend.other_use() if rank.speaks_for_device else None)
    for index, use in enumerate(rank.gathered(mine)):
        if use.others:
            message = tr(
                "Rank {}'s device is in use by {}. Its figures may be too low.", index, use.others
            )
            rank.emit(Warned(message=message, alarm="busy_device", rank=index))


class Sensors:
    """Reads a device from a thread, since some are read by starting a program."""

    def __init__(self, read: Callable[[], Health]) -> None:
        self._read, self._closed = read, threading.Event()
        self._first = read()
        self._samples: list[Health] = []
        self._thread = threading.Thread(target=self._sample, name="sensors", daemon=True)
        self.troubles = Health(alarms=self._first.alarms)
        """Every alarm so far, and the memory errors that are new."""

    def start(self) -> None:
        if self._first != Health() and not self._thread.ident:
            self._thread.start()

    def take(self) -> list[Health]:
        """The readings since the last call."""
        samples, self._samples = self._samples, []
        return samples

    def close(self) -> None:
        self._closed.set()

    def _sample(self) -> None:
        pause = 0.0
        while not self._closed.wait(pause):
            began, now = time.monotonic(), self._read()
            pause = max(_LEAST_PAUSE_SECONDS, _PAUSE_OVER_READING * (time.monotonic() - began))
            self._samples.append(now)
            errors = (now.memory_errors or 0) - (self._first.memory_errors or 0)
            self.troubles = Health(
                alarms=tuple(dict.fromkeys(self.troubles.alarms + now.alarms)),
                # A device that is lost can no longer count them.
                memory_errors=max(errors, self.troubles.memory_errors or 0),
            )


class DeviceMonitor:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._sensors = Sensors(rank.backend.health if rank.speaks_for_device else Health)
        self._latest = float("nan") if rank.speaks_for_device else 0.0

    def take_watts(self) -> float:
        """This rank's mean power since the last call. NaN if unknown, which a sum carries."""
        # Only from the first step on, so that an idle device's draw is never taken for training's.
        self._sensors.start()
        watts = [one.power_watts for one in self._sensors.take() if one.power_watts is not None]
        self._latest = watts[-1] if watts else self._latest
        return fmean(watts) if watts else self._latest

    def alarms(self) -> list[Warned]:
        """Every device's alarms during the run. All the ranks must call it."""
        return [
            Warned(
                message=tr("Rank {}'s device reported {} during the run.", index, trouble),
                alarm="device_alarm",
                rank=index,
            )
            for index, health in enumerate(self._rank.gathered(self._sensors.troubles))
            for trouble in health.troubles
        ]

    def close(self) -> None:
        self._sensors.close()


class SteadyClock:
    """Whether an attempt has had its steady time, which the goodput tracker counts alike."""

    def __init__(self, seconds: float | None) -> None:
        self._seconds = math.inf if seconds is None else seconds * _OVER_THE_TIME
        self._steps, self._began = 0, math.inf

    def begin_step(self) -> None:
        self._steps += 1
        if self._steps == WARM_UP_STEPS + 1:
            self._began = time.perf_counter()

    @contextmanager
    def stopped(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._began += time.perf_counter() - began

    @property
    def is_up(self) -> bool:
        return time.perf_counter() - self._began >= self._seconds
