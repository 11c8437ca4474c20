"""Runs jobs under any launcher, and passes on what the workers report."""

import math
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Protocol

from seatrial.core.errors import BadInput, RunFailed
from seatrial.core.events import (
    Event,
    EventReader,
    EventWriter,
    Exited,
    Failed,
    Launched,
    attempts_in,
    event_file,
)
from seatrial.core.files import write_atomically
from seatrial.core.jobs import Job, JobFile, TrainJob
from seatrial.launch.processes import LocalRanks, TorchrunNodes
from seatrial.launch.slurm import SlurmNodes
from seatrial.launch.spec import Cluster, LauncherSpec

_POLL_SECONDS = 0.25


class Members(Protocol):
    """The ranks or nodes of one attempt."""

    def __init__(self, work: JobFile, spec: LauncherSpec) -> None: ...

    def start(self) -> None:
        """Returns once they are running, after any wait in a queue."""

    def statuses(self) -> list[int | None]:
        """Each one's exit status, or None while it runs."""

    def kill(self) -> None: ...

    def describe(self, member: int) -> tuple[str, Path]:
        """Its name and its log."""


_LAUNCHERS: dict[str, type[Members]] = {
    "local": LocalRanks,
    "torchrun": TorchrunNodes,
    "slurm": SlurmNodes,
}


def run_jobs(
    jobs: Sequence[Job],
    cluster: Cluster,
    folder: Path,
    listen: Callable[[Event], None],
    slots: int | None = None,
) -> None:
    """Runs jobs of equally many ranks as a new attempt. `listen` hears the launcher and rank 0."""
    work = _write_job_file(jobs, cluster, folder.absolute(), slots)
    members = _LAUNCHERS[cluster.launcher.name](work, cluster.launcher)
    reader = EventReader(event_file(work.folder, work.attempt, 0))

    def follow(deadline: float) -> list[int | None]:
        while True:
            statuses = members.statuses()
            for event in reader.new_events():
                listen(event)
            if any(statuses) or None not in statuses or time.monotonic() > deadline:
                return statuses
            time.sleep(_POLL_SECONDS)

    def note(event: Event) -> None:
        with closing(EventWriter(event_file(work.folder, work.attempt, None))) as record:
            record(event)
        listen(event)

    try:
        members.start()
    except BaseException:
        members.kill()
        raise
    try:
        note(Launched())
        statuses = follow(math.inf)
    except BaseException:
        if any(isinstance(job, TrainJob) and job.checkpointing for job in jobs):
            work.stop_file.touch()
            follow(time.monotonic() + cluster.launcher.stop_seconds)
        raise
    finally:
        members.kill()
        note(Exited())
    if any(statuses):
        raise _failure(work, members, statuses)


def _write_job_file(
    jobs: Sequence[Job], cluster: Cluster, folder: Path, slots: int | None
) -> JobFile:
    (ranks,) = {job.layout.ranks if isinstance(job, TrainJob) else 1 for job in jobs}
    nodes = cluster.nodes_for(ranks)
    work = JobFile(
        backend=cluster.backend.name,
        folder=folder,
        attempt=max(attempts_in(folder), default=0) + 1,
        nodes=nodes,
        ranks_per_node=ranks // nodes,
        slots=slots or ranks // nodes,
        jobs=list(jobs),
    )
    write_atomically(work.path, work.model_dump_json(indent=1))
    return work


def _failure(work: JobFile, members: Members, statuses: Sequence[int | None]) -> Exception:
    """The first cause. A rank's death also makes its peers fail, with errors that mislead."""
    ended = [
        (*members.describe(member), status) for member, status in enumerate(statuses) if status
    ]
    for name, log, status in ended:
        if status < 0:
            hint = " Was the machine out of memory?" if status == -signal.SIGKILL else ""
            return RunFailed(
                f"{name} was ended by {signal.Signals(-status).name}.{hint} See {log}."
            )
    files = [
        event_file(work.folder, work.attempt, n) for n in range(work.nodes * work.ranks_per_node)
    ]
    failures = [
        (event.time, rank, event)
        for rank, file in enumerate(files)
        for event in EventReader(file).new_events()
        if isinstance(event, Failed)
    ]
    name, log, status = ended[0]
    if not failures:
        last_words = (
            log.read_text(errors="replace").strip().splitlines()[-1:] if log.exists() else []
        )
        return RunFailed(" ".join([f"{name} exited with {status}.", *last_words, f"See {log}."]))
    _, rank, first = min(failures, key=lambda failure: failure[:2])
    if first.bad_input:
        return BadInput(first.message)
    return RunFailed(f"Rank {rank} failed: {first.message}\nEvery log is in {work.attempt_folder}.")
