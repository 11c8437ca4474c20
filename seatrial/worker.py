"""`python -m seatrial.worker BACKEND NODE NAME`: a node's agent, and what each of its ranks does.

The agent imports torch once, so a restart does not pay for imports. Each rank takes its job file's
jobs in order, and sends events.
"""

import ctypes
import errno
import faulthandler
import gc
import importlib
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path

import torch

from seatrial.backends.registry import load_backend
from seatrial.checkpoint.export import ExportFailed
from seatrial.core.errors import BadInput, DeviceLost, SeatrialError
from seatrial.core.events import Event, EventWriter, Failed, event_file
from seatrial.core.lifeline import DEFAULTED_VARIABLES
from seatrial.core.messages import message_of, tr
from seatrial.core.secrets import redact
from seatrial.evaluation.scoring import score
from seatrial.health.corruption import Corruption
from seatrial.health.heartbeat import Heartbeat
from seatrial.health.watchdog import Beat
from seatrial.launch.agent import BEAT, EVENT, NOTICES, Agent
from seatrial.launch.channel import allow_links
from seatrial.launch.job_file import AskJob, DoctorJob, JobFile, ScreenJob
from seatrial.launch.rendezvous import Meeting, choose_interface, join_ranks
from seatrial.stages.doctor.probes import examine
from seatrial.stages.posttrain.inference import ask
from seatrial.stages.screen.probes import probe, send_counters
from seatrial.training.engine_setup import load_deepspeed
from seatrial.training.job import TrainJob
from seatrial.training.trainer import train

_PR_SET_PDEATHSIG = 1
_YOUNG_OBJECTS = 700  # Python's own default
# By its words, since safetensors and torch raise errors of their own for it.
_FULL_DISK = tuple(map(os.strerror, (errno.ENOSPC, errno.EDQUOT)))


class _Outlet:
    """A rank's events go to its own file. The launcher hears a lane's first rank, and failures."""

    def __init__(self, pipe: int, is_first: bool) -> None:
        self._pipe, self._is_first = os.fdopen(pipe, "wb"), is_first
        self.file: EventWriter | None = None
        self._emitting, self._sending = threading.Lock(), threading.Lock()

    def emit(self, event: Event) -> None:
        line = event.model_dump_json().encode() + b"\n"
        with self._emitting:
            if self.file:
                self.file.write(line)
            if self._is_first or isinstance(event, Failed):
                self._send(EVENT + line)

    def beat(self, beat: Beat) -> None:
        self._send(BEAT + beat.model_dump_json().encode() + b"\n")

    def _send(self, line: bytes) -> None:
        with self._sending:
            self._pipe.write(line)
            self._pipe.flush()


def _warm_up(backend: str) -> None:
    importlib.import_module("torch._dynamo")
    # On an accelerator this import may open the device, which a forked rank then could not use.
    if load_backend(backend).capabilities.ranks_share_device:
        load_deepspeed()
        importlib.import_module("deepspeed.module_inject.auto_ep_config")


def _prepare(work: JobFile) -> None:
    # This import opens an accelerator too, so there each rank makes it after the fork.
    is_safe = load_backend(work.backend).capabilities.ranks_share_device
    if is_safe and any(isinstance(job, TrainJob) and job.compile for job in work.jobs):
        importlib.import_module("torch._inductor.compile_fx")


def run_rank(work: JobFile, index: int, pipe: int, secret: str, scratch: Path) -> None:
    """A rank's main function, in a process that was just forked. It never returns."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # Each of its gloo groups takes a socket for every other rank.
    allow_links(2 * work.lane_size)
    # Else a collection would stall a step to walk all of torch. Tensors in cycles must go soon.
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)
    stopping = threading.Event()
    on_notice = (lambda *_: stopping.set()) if work.saves_when_stopped else signal.SIG_DFL
    for number in NOTICES:
        signal.signal(number, on_notice)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, NOTICES)
    outlet, heartbeat, status = _Outlet(pipe, index % work.lane_size == 0), Heartbeat(), 1
    heartbeat.beat_into(outlet.beat)
    try:
        events = event_file(work.folder, work.attempt, index)
        events.parent.mkdir(parents=True, exist_ok=True)  # the launcher's may not show here yet
        with events.with_suffix(".log").open("ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        faulthandler.enable()
        outlet.file = EventWriter(events)
        meeting = Meeting(secret=secret, folder=scratch)
        _take_jobs(work, index, meeting, outlet.emit, heartbeat, stopping.is_set)
        status = 0
    except Exception as error:
        outlet.emit(_failure(error, work))
        traceback.print_exc()
    finally:
        try:
            sys.stdout.flush()
            sys.stderr.flush()
        finally:  # torch's orderly exit takes seconds, and after a peer's failure it can hang
            os._exit(status)


def _take_jobs(
    whole: JobFile,
    number: int,
    meeting: Meeting,
    emit: Callable[[Event], None],
    heartbeat: Heartbeat,
    must_stop: Callable[[], bool],
) -> None:
    work, index = whole.lane_of(number), number % whole.lane_size
    _set_environment(work, index)
    if isinstance(work.jobs[0], ScreenJob) and work.jobs[0].probe == "counters":
        send_counters(work.backend, emit)
        return
    choose_interface(work, index, emit, heartbeat)
    rank = join_ranks(whole, number, meeting, emit, heartbeat)
    for job in work.jobs:
        offered = rank.backend.capabilities.precisions
        if isinstance(job, TrainJob | ScreenJob) and job.precision not in offered:
            raise BadInput(  # a launcher on another host could not know
                "This device has no {}. Set train.precision={}.", job.precision, offered[0]
            )
        if isinstance(job, TrainJob):
            train(job, rank, must_stop if job.checkpointing else lambda: False)
        elif isinstance(job, DoctorJob):
            examine(job, rank)
        elif isinstance(job, ScreenJob):
            probe(job, rank)
        elif isinstance(job, AskJob):
            ask(job, rank)
        else:
            score(job, rank)
    rank.barrier()


def _set_environment(work: JobFile, index: int) -> None:
    """Sets the rank's variables. The user's own win over the backend's."""
    place = work.places[index]
    ours = os.environ.get(DEFAULTED_VARIABLES, "").split()
    backend = load_backend(work.backend)
    for name, value in backend.environment(work.slots).items():
        if name in ours:
            os.environ[name] = value
    if timeouts := getattr(backend, "timeout_variables", None):  # optional, so not in the protocol
        for name, value in timeouts(work.timeout_seconds).items():
            os.environ.setdefault(name, value)
    os.environ.update(work.variables)
    threads = os.environ.get("OMP_NUM_THREADS", "")
    if threads.isdecimal() and 0 < int(threads) != torch.get_num_threads():
        torch.set_num_threads(int(threads))
    os.environ.update(  # DeepSpeed looks for MPI unless these are set, even for one rank
        RANK=str(index),
        WORLD_SIZE=str(len(work.places)),
        LOCAL_RANK=str(place.slot),
        LOCAL_WORLD_SIZE=str(len(work.ranks_beside(index))),
    )


def _failure(error: Exception, work: JobFile) -> Failed:
    text = (
        message_of(error)
        if isinstance(error, SeatrialError)
        else f"{type(error).__name__}: {error}"
    )
    if isinstance(error, Corruption):
        return Failed(
            message=text, bad_input=False, cause="silent_corruption", culprit=error.culprit
        )
    if isinstance(error, DeviceLost):
        return Failed(message=text, bad_input=False, cause="lost_device")
    if isinstance(error, ExportFailed):
        return Failed(message=text, bad_input=False, is_final=True)
    if any(words in text for words in _FULL_DISK):
        message = tr(
            "The disk is full: {}. Free some space. The same command with the same out carries on.",
            tr("{} ({})", getattr(error, "filename", None) or work.folder, redact(text)),
        )
        return Failed(message=message, bad_input=False, is_final=True)
    is_memory = isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        words in text for words in ("out of memory", "can't allocate memory")
    )
    return Failed(
        message=redact(text),
        bad_input=isinstance(error, BadInput),
        cause="out_of_memory" if is_memory else "error",
    )


if __name__ == "__main__":
    backend_name, node, name = sys.argv[1:]
    agent = Agent(int(node), run_rank, _prepare)
    _warm_up(backend_name)
    agent.serve(name)
    os._exit(0)  # torch's orderly exit takes seconds
