"""`python -m seatrial.worker.agent BACKEND MAILBOX NODE`: a node's warm process.

It imports torch once and forks the ranks of each attempt, so a restart does not pay for imports.
"""

import importlib
import multiprocessing
import os
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, PContext, ProcessFailure
from torch.distributed.elastic.multiprocessing.api import RunProcsResult, SignalException

from seatrial.backends.registry import load_backend
from seatrial.core.job_file import JobFile
from seatrial.core.jobs import TrainJob
from seatrial.core.mailbox import Mailbox, NodeState
from seatrial.worker.engine.library import load_deepspeed
from seatrial.worker.process import restore_signals, run_rank

_POLL_SECONDS = 0.05
# After one rank fails, the rest get this long to fail too, in case no launcher ends them.
_GRACE_SECONDS = 5


class ForkedRanks(PContext):
    """Elastic's own contexts give the survivors of a failure 30 s, and lose who died first."""

    def __init__(self, work: JobFile, node: int) -> None:
        self.ranks = [rank for rank, place in enumerate(work.places) if place.node == node]
        arguments = {local: (work, rank) for local, rank in enumerate(self.ranks)}
        variables: dict[int, dict[str, str]] = {local: {} for local in arguments}
        super().__init__("rank", run_rank, arguments, variables, DefaultLogsSpecs(os.devnull))
        fork = multiprocessing.get_context("fork")
        self._processes = [fork.Process(target=run_rank, args=one) for one in arguments.values()]

    def statuses(self) -> dict[int, int | None]:
        return {rank: one.exitcode for rank, one in zip(self.ranks, self._processes, strict=True)}

    def pids(self) -> dict[int, int]:
        return {local: one.pid for local, one in enumerate(self._processes) if one.pid}

    def _start(self) -> None:
        for process in self._processes:
            process.start()

    def _poll(self) -> RunProcsResult | None:
        statuses = list(self.statuses().values())
        failures = {
            local: ProcessFailure(local, self.pids()[local], status, "")
            for local, status in enumerate(statuses)
            if status
        }
        return RunProcsResult(failures=failures) if failures or None not in statuses else None

    def _close(self, death_sig: signal.Signals, timeout: int = 30) -> None:
        for process in self._processes:
            if process.is_alive():
                process.kill()  # also ends a stopped one
        for process in self._processes:
            process.join(timeout)


def serve(mailbox: Mailbox, node: int) -> None:
    state = NodeState(host=socket.gethostname())
    mailbox.report(node, state)
    while True:
        order = mailbox.order()
        if order is None or order.number == state.order:
            time.sleep(_POLL_SECONDS)
            continue
        state = NodeState(host=state.host, order=order.number)
        if order.dismissed:
            return
        work = order.job_file and JobFile.model_validate_json(order.job_file.read_bytes())
        if work and node in {place.node for place in work.places}:
            if any(isinstance(job, TrainJob) and job.compile for job in work.jobs):
                importlib.import_module("torch._inductor.compile_fx")
            _attend(ForkedRanks(work, node), mailbox, node, state)
        else:
            mailbox.report(node, state)


def _attend(ranks: ForkedRanks, mailbox: Mailbox, node: int, state: NodeState) -> None:
    """Reports on the ranks until they have ended, or a new order ends them."""
    kills, deadline = _kills_for_memory(), float("inf")
    ranks.start()
    try:
        while time.monotonic() < deadline:
            try:
                result = ranks.wait(0)
                if (statuses := ranks.statuses()) != state.statuses:
                    changes = {"statuses": statuses, "out_of_memory": _kills_for_memory() > kills}
                    mailbox.report(node, state := state.model_copy(update=changes))
                order = mailbox.order()
                if None not in statuses.values() or (order and order.number != state.order):
                    return
                if result:
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
                time.sleep(_POLL_SECONDS)
            except SignalException:  # a preemption: the ranks save first
                for local, status in enumerate(ranks.statuses().values()):
                    if status is None:
                        os.kill(ranks.pids()[local], signal.SIGTERM)
    finally:
        ranks.close()
        restore_signals()


def _kills_for_memory() -> int:
    """The count of this process's control group, or failing that, of the whole host."""
    files = [Path("/proc/vmstat")]
    with suppress(OSError):
        group = Path("/proc/self/cgroup").read_text().rpartition("0::")[2].strip()
        files.insert(0, Path(f"/sys/fs/cgroup{group}/memory.events"))
    for file in files:
        with suppress(OSError, IndexError):
            return int(file.read_text().partition("oom_kill ")[2].split()[0])
    return 0


def _warm_up(backend: str) -> None:
    importlib.import_module("torch._dynamo")
    # On an accelerator this import may open the device, which a forked rank then could not use.
    if load_backend(backend).capabilities.ranks_share_device:
        load_deepspeed()
        importlib.import_module("deepspeed.module_inject.auto_ep_config")


if __name__ == "__main__":
    backend_name, folder, number = sys.argv[1:]
    _warm_up(backend_name)
    serve(Mailbox(Path(folder)), int(number))
    os._exit(0)  # torch's orderly exit takes seconds
