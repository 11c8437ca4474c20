"""One rank's process, which takes the job file's jobs in order."""

import ctypes
import faulthandler
import os
import signal
import sys
import threading
import traceback

import torch

from seatrial.backends.registry import load_backend
from seatrial.core.errors import BadInput, SeatrialError
from seatrial.core.event_files import EventWriter, event_file
from seatrial.core.events import Failed
from seatrial.core.job_file import JobFile
from seatrial.core.jobs import AskJob, DoctorJob, TrainJob
from seatrial.core.lifeline import DEFAULTED_VARIABLES
from seatrial.core.secrets import redact
from seatrial.worker.asking import ask
from seatrial.worker.exam.scoring import score
from seatrial.worker.loop import train
from seatrial.worker.network import choose_interface
from seatrial.worker.probes import examine
from seatrial.worker.rank import join_ranks
from seatrial.worker.replicas import Corruption
from seatrial.worker.vitals import Vitals

_PR_SET_PDEATHSIG = 1


def run_rank(work: JobFile, index: int) -> None:
    """In a process that was just forked. It never returns."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    restore_signals()
    events = event_file(work.folder, work.attempt, index)
    with events.with_suffix(".log").open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    faulthandler.enable()
    emit, status = EventWriter(events), 0
    try:
        _take_jobs(work, index, emit)
    except Exception as error:
        traceback.print_exc()
        emit(_failure(error))
        status = 1
    sys.stdout.flush()
    sys.stderr.flush()
    # torch's orderly exit takes seconds, and after a peer's failure it can hang.
    os._exit(status)


def restore_signals() -> None:
    """Elastic sets handlers of its own for these when it starts ranks."""
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)


def _take_jobs(whole: JobFile, number: int, emit: EventWriter) -> None:
    work, index, vitals = whole.lane_of(number), number % whole.lane_size, Vitals()
    vitals.beat_into(whole.beat_file(number))
    signalled = threading.Event()
    if work.saves_when_stopped:
        signal.signal(signal.SIGTERM, lambda *_: signalled.set())
    _set_environment(work, index)
    choose_interface(work, index, emit, vitals)
    rank = join_ranks(whole, number, emit, vitals)

    def must_stop() -> bool:
        # The launcher asks through a file, because a signal does not cross hosts.
        return signalled.is_set() or (index == 0 and work.stop_file.exists())

    for job in work.jobs:
        if isinstance(job, TrainJob):
            if job.precision not in (offered := rank.backend.capabilities.precisions):
                raise BadInput(  # a launcher on another host could not know
                    f"This device has no {job.precision}. Set train.precision={offered[0]}."
                )
            train(job, rank, must_stop if job.checkpointing else lambda: False)
        elif isinstance(job, DoctorJob):
            examine(job, rank)
        elif isinstance(job, AskJob):
            ask(job, rank)
        else:
            score(job, rank)
    rank.barrier()


def _set_environment(work: JobFile, index: int) -> None:
    """The user's own variables win over the backend's."""
    place = work.places[index]
    ours = os.environ.get(DEFAULTED_VARIABLES, "").split()
    for name, value in load_backend(work.backend).environment(work.slots).items():
        if name in ours:
            os.environ[name] = value
    threads = os.environ.get("OMP_NUM_THREADS", "")
    if threads.isdecimal() and 0 < int(threads) != torch.get_num_threads():
        torch.set_num_threads(int(threads))
    os.environ.update(  # DeepSpeed looks for MPI unless these are set, even for one rank
        RANK=str(index),
        WORLD_SIZE=str(len(work.places)),
        LOCAL_RANK=str(place.slot),
        LOCAL_WORLD_SIZE=str(len(work.ranks_beside(index))),
    )


def _failure(error: Exception) -> Failed:
    text = str(error) if isinstance(error, SeatrialError) else f"{type(error).__name__}: {error}"
    if isinstance(error, Corruption):
        return Failed(
            message=text, bad_input=False, cause="silent_corruption", culprit=error.culprit
        )
    is_memory = isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        words in text for words in ("out of memory", "can't allocate memory")
    )
    return Failed(
        message=redact(text),
        bad_input=isinstance(error, BadInput),
        cause="out_of_memory" if is_memory else "error",
    )
