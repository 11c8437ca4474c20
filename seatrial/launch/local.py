"""Runs a worker's ranks as processes of this machine, and passes on what they report."""

import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

from seatrial.backends.registry import load_backend
from seatrial.core.errors import BadInput, RunFailed
from seatrial.core.events import (
    Event,
    EventReader,
    EventWriter,
    Exited,
    Failed,
    Launched,
    attempt_folder,
    attempts_in,
    event_file,
)
from seatrial.core.jobs import Job, JobFile
from seatrial.core.lifeline import start_tethered, stop_tethered
from seatrial.launch.spec import Cluster

_POLL_SECONDS = 0.25


def run_jobs(
    jobs: Sequence[Job], ranks: int, cluster: Cluster, folder: Path, listen: Callable[[Event], None]
) -> None:
    """Runs the jobs as a new attempt in `folder`. `listen` hears the launcher and rank 0."""
    folder = folder.absolute()
    attempt = max(attempts_in(folder), default=0) + 1
    work = JobFile(backend=cluster.backend.name, folder=folder, attempt=attempt, jobs=list(jobs))
    job_file = attempt_folder(folder, attempt) / "jobs.json"
    job_file.parent.mkdir(parents=True)
    job_file.write_text(work.model_dump_json(indent=1), "utf-8")

    reader = EventReader(event_file(folder, attempt, 0))
    workers: list[subprocess.Popen[bytes]] = []

    def relay() -> None:
        for event in reader.new_events():
            listen(event)

    with closing(EventWriter(event_file(folder, attempt, None))) as record:
        record(launched := Launched())
        listen(launched)
        grace_seconds = cluster.launcher.stop_seconds
        try:
            for rank in range(ranks):
                workers.append(_start(work, job_file, rank, ranks))
            while not any(statuses := [w.poll() for w in workers]) and None in statuses:
                relay()
                time.sleep(_POLL_SECONDS)
            grace_seconds = 0  # after one rank's failure, the others cannot save
        finally:
            stop_tethered(workers, grace_seconds)
            record(exited := Exited())
            relay()
            listen(exited)
    if any(statuses):
        raise _failure(work, statuses)


def _start(work: JobFile, job_file: Path, rank: int, ranks: int) -> subprocess.Popen[bytes]:
    loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    environment = {
        "GLOO_SOCKET_IFNAME": loopback,
        "PYTHONFAULTHANDLER": "1",
        **load_backend(work.backend).environment(ranks),
        **os.environ,
        # DeepSpeed looks for MPI unless these are set, even for one rank.
        **dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks)),
    }
    return start_tethered("seatrial.worker", [str(job_file)], environment, _log_of(work, rank))


def _log_of(work: JobFile, rank: int) -> Path:
    return event_file(work.folder, work.attempt, rank).with_suffix(".log")


def _failure(work: JobFile, statuses: Sequence[int | None]) -> Exception:
    """The first cause. A rank's death also makes its peers fail, with errors that mislead."""
    for rank, status in enumerate(statuses):
        if status and status < 0:
            hint = " Was the machine out of memory?" if status == -signal.SIGKILL else ""
            return RunFailed(
                f"Rank {rank} was ended by {signal.Signals(-status).name}.{hint} "
                f"Its log is {_log_of(work, rank)}."
            )
    failures = [
        (event.time, rank, event)
        for rank in range(len(statuses))
        for event in EventReader(event_file(work.folder, work.attempt, rank)).new_events()
        if isinstance(event, Failed)
    ]
    if not failures:
        rank = next(rank for rank, status in enumerate(statuses) if status)
        return RunFailed(f"Rank {rank} exited with {statuses[rank]}. See {_log_of(work, rank)}.")
    _, rank, first = min(failures, key=lambda failure: failure[:2])
    if first.bad_input:
        return BadInput(first.message)
    return RunFailed(f"Rank {rank} failed: {first.message}\nIts log is {_log_of(work, rank)}.")
