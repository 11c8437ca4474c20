"""Runs a phase's tasks: in this process, in local ones, on the user's Dask, or as Slurm jobs."""

import asyncio
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from seatrial.core.errors import BadInput, RunFailed
from seatrial.core.store import code_version
from seatrial.core.updates import Progress, Sink
from seatrial.launch.spec import LauncherSpec
from seatrial.stages.data.corpus import size_of
from seatrial.stages.data.dask_slurm import check_jobs, slurm_cluster
from seatrial.stages.data.documents import CorpusFile
from seatrial.stages.data.parts import Work, drafts_in, run_task
from seatrial.stages.data.spec import DataSpec

Shards = Sequence[Sequence[CorpusFile]]

_WORKER_ENVIRONMENT = {
    **dict.fromkeys(("RAYON_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
    # Arrow's own allocator reserves a gigabyte of addresses, and keeps what it has freed.
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    # glibc then reuses a batch's arrays without faults, and gives a long text's copies back.
    "MALLOC_MMAP_THRESHOLD_": str(2**23),
    "MALLOC_TRIM_THRESHOLD_": str(2**25),
}
_SAFE_BYTES, _UNPACKING = 2**23, 8
_ALIKE_BYTES = 2**23
_MOST_NAMED = 3
_MOST_WAITING = 2048
_CONNECT_SECONDS = 10
_SECONDS_BETWEEN_CHECKS = 5


@dataclass(frozen=True)
class Pool:
    work: Work
    executor: Executor | None
    sink: Sink
    check: Callable[[], None] = lambda: None
    """Raises if no worker will ever come."""
    deaths: tuple[type[BaseException], ...] = (BrokenExecutor, MemoryError)
    """What a task raises when its worker was killed, aborted or ran out of memory."""

    def run(
        self,
        phase: str,
        label: str,
        task: Callable[[Any, Path], None],
        items: Sequence[Any],
        shards: Shards = (),
    ) -> int:
        """Each item's task fills a folder. Returns how many were there already.

        Where each item is of a shard, the largest go first, so that none is left to run alone.
        """
        (root := self.work.root / phase).mkdir(parents=True, exist_ok=True)
        left = [n for n in range(len(items)) if not self.work.folder(phase, n).exists()]
        if shards and self.executor:
            left.sort(key=lambda n: -(sum(map(size_of, shards[n])) // _ALIKE_BYTES))
        before, stale = len(items) - len(left), drafts_in(root)
        self.sink(Progress(label, before, len(items)))
        running: list[int] = []
        try:
            tasks = (
                (n, partial(run_task, task, items[n], self.work.folder(phase, n))) for n in left
            )
            for done, _ in enumerate(self._finishing(tasks, running), before + 1):
                self.sink(Progress(label, done, len(items)))
        except self.deaths as error:
            if isinstance(error, BrokenExecutor):  # every task fails, even those not begun
                running = [n for name, n in drafts_in(root).items() if name not in stale] or running
            raise _death(label, [file for n in running if shards for file in shards[n]]) from None
        return before

    def _finishing(
        self, tasks: Iterator[tuple[int, Callable[[], None]]], running: list[int]
    ) -> Iterator[None]:
        """Leaves the number of a task that raises in `running`."""
        if self.executor is None:
            for number, task in tasks:
                running[:] = [number]
                yield task()
            return
        waiting: dict[Future[None], int] = {}
        ended = SimpleQueue[Future[None]]()
        try:
            while True:
                for number, task in islice(tasks, _MOST_WAITING - len(waiting)):
                    waiting[future := self.executor.submit(task)] = number
                    future.add_done_callback(ended.put)
                if not waiting:
                    return
                try:
                    future = ended.get(timeout=_SECONDS_BETWEEN_CHECKS)
                except Empty:
                    self.check()
                    continue
                running[:] = [waiting.pop(future)]
                yield future.result()
        finally:
            for future in waiting:
                future.cancel()


def _death(label: str, files: list[CorpusFile]) -> RunFailed:
    sizes = {file.source: file.size for file in sorted(files, key=size_of, reverse=True)}
    if not sizes:
        return RunFailed(
            "A worker of the data stage died, perhaps for want of memory. Run the same command "
            "to carry on, with a lower data.workers if it happens again."
        )
    named = [f"{name} ({size / 1e6:,.1f} MB)" for name, size in islice(sizes.items(), _MOST_NAMED)]
    return RunFailed(
        "A worker of the data stage died while {}, perhaps for want of memory. The largest files "
        "in hand were: {}. Run the same command to carry on. If it happens again, lower "
        "data.workers, allow more memory, split the file, or leave it out with data.exclude.",
        label,
        ", ".join(named),
    )


@contextmanager
def open_pool(
    spec: DataSpec, launcher: LauncherSpec, work: Work, shards: Shards, sink: Sink
) -> Iterator[Pool]:
    work.root.mkdir(parents=True, exist_ok=True)
    if spec.scheduler:
        with dask_pool(spec, launcher, work, sink) as pool:
            yield pool
        return
    import loky

    # Unasked, a process is started only if it will have more to do than to start.
    workers = min(len(shards), spec.workers or min(loky.cpu_count(), len(shards) // 2))
    # A library that runs out of memory aborts its process, and then another must say so.
    is_risky = any(
        file.size * (_UNPACKING if file.compression else 1) > _SAFE_BYTES
        for shard in shards
        for file in shard
    )
    if workers <= 1 and not is_risky:
        yield Pool(work, None, sink)
        return
    local = loky.ProcessPoolExecutor(
        max(1, workers), initializer=_follow, initargs=(os.getpid(),), env=_WORKER_ENVIRONMENT
    )
    try:
        yield Pool(work, local, sink)
    finally:
        local.shutdown(kill_workers=True)


def _follow(parent: int) -> None:
    """A worker leaves Ctrl-C to its parent, and does not outlive one that is killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def dask_pool(spec: DataSpec, launcher: LauncherSpec, work: Work, sink: Sink) -> Iterator[Pool]:
    from distributed import Client, KilledWorker
    from distributed.comm import CommClosedError

    with ExitStack() as stack:
        is_slurm = spec.scheduler == "slurm"
        place = (
            stack.enter_context(slurm_cluster(spec.workers or 1, launcher, work.root))
            if is_slurm
            else spec.scheduler
        )
        check = partial(check_jobs, place, work.root, set()) if is_slurm else lambda: None
        try:
            client = stack.enter_context(
                Client(place, timeout=_CONNECT_SECONDS, set_as_default=False)
            )
        except (OSError, ValueError) as error:
            raise BadInput(
                "data.scheduler={} does not answer: {}. Give a Dask scheduler's address, such as "
                "tcp://HOST:8786, or `slurm`.",
                spec.scheduler,
                error,
            ) from None
        sink(Progress("waiting for Dask's workers", 0, 0))
        while not client.nthreads():
            check()
            with suppress(TimeoutError, asyncio.TimeoutError):
                client.wait_for_workers(1, _SECONDS_BETWEEN_CHECKS)
        try:
            _check_workers(client, work)
            yield Pool(
                work, client.get_executor(pure=False), sink, check, (KilledWorker, MemoryError)
            )
        except (CancelledError, CommClosedError) as error:
            raise RunFailed(
                "Dask gave up a task: {}. Run the same command to carry on.", error
            ) from None


def _check_workers(client: Any, work: Work) -> None:
    def seen(folder: str) -> tuple[bool, str | None]:
        """Sent whole, so that it runs where seatrial is not installed."""
        try:
            from seatrial.core.store import code_version
        except ImportError:
            return True, None
        return Path(folder).is_dir(), code_version(("seatrial.stages.data",))

    for address, (has_home, version) in client.run(seen, str(work.root)).items():
        if not has_home:
            raise BadInput(
                "Dask's worker {} cannot see {}. Set home to a shared folder.", address, work.root
            )
        if version != code_version(("seatrial.stages.data",)):
            raise BadInput(
                "Dask's worker {} does not have this version of seatrial. Install it.", address
            )
