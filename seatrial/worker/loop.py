"""The training loop. It serves sweep points, pilots and the full run alike."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Literal

from seatrial.core.events import Finished, Ready, Saved, Step, Validated
from seatrial.core.jobs import TrainJob
from seatrial.core.schedule import lr_at
from seatrial.worker import checkpoints, state
from seatrial.worker.batches import Batches
from seatrial.worker.engine import Engine
from seatrial.worker.export import export
from seatrial.worker.peak import find_peak
from seatrial.worker.rank import Rank


def train(job: TrainJob, rank: Rank, stop: threading.Event) -> None:
    if job.measure_peak:
        rank.emit(find_peak(rank, job.precision))
    with closing(Engine(job, rank)) as engine:
        status = _run(job, rank, engine, stop)
    memory_gib = rank.backend.peak_memory_bytes() / 2**30
    rank.emit(Finished(job=job.name, status=status, memory_gib=memory_gib))


def _run(
    job: TrainJob, rank: Rank, engine: Engine, stop: threading.Event
) -> Literal["ok", "diverged", "interrupted"]:
    batches, saving = Batches(job), job.checkpointing
    state.start_adam(engine, steps=0)
    done = checkpoints.resume(engine, rank, saving) if saving else 0
    rank.emit(Ready(job=job.name, step=done))

    for step in range(done + 1, job.steps + 1):
        event, stopping = _step(job, rank, engine, batches, step, stop)
        rank.emit(event)
        if _has_diverged(event):
            return "diverged"
        if saving and (stopping or step == job.steps or _is_due(step, saving.every)):
            with _timed_save(job, rank, "checkpoint", step):
                checkpoints.save(engine, rank, saving, step)
        if stopping:
            return "interrupted"
        if step < job.steps and _is_due(step, job.val_every):
            rank.emit(_validate(job, rank, engine, batches, step))

    validated = _validate(job, rank, engine, batches, job.steps)
    rank.emit(validated)
    if not math.isfinite(validated.loss):
        return "diverged"
    if job.export:
        with _timed_save(job, rank, "export", job.steps):
            export(engine, rank, job, job.export)
    return "ok"


def _step(
    job: TrainJob, rank: Rank, engine: Engine, batches: Batches, step: int, stop: threading.Event
) -> tuple[Step, bool]:
    """Trains one step, and learns whether any rank was asked to stop."""
    began = time.perf_counter()
    lr = lr_at(step, job.steps, job.lr, job.optimizer)
    outcome = engine.step(batches.train(step, rank.index, rank.world), lr)
    loss, stopping = rank.total([outcome.loss / rank.world, float(stop.is_set())])
    rank.backend.synchronize()
    event = Step(
        job=job.name,
        step=step,
        loss=loss,
        grad_norm=outcome.grad_norm,
        lr=lr,
        seconds=time.perf_counter() - began,
        skipped=outcome.skipped,
    )
    return event, stopping > 0


def _validate(job: TrainJob, rank: Rank, engine: Engine, batches: Batches, step: int) -> Validated:
    began = time.perf_counter()
    windows = batches.validation()
    summed = 0.0
    for batch in windows.split(job.micro_batch * rank.world):
        mine = batch[rank.index :: rank.world]
        # A rank with nothing left still takes part, for the sake of ZeRO-3's collectives.
        summed += engine.loss_on(mine if len(mine) else batch[:1]) * len(mine)
    loss = rank.total([summed])[0] / len(windows)
    return Validated(job=job.name, step=step, loss=loss, seconds=time.perf_counter() - began)


def _has_diverged(step: Step) -> bool:
    """A loss of exactly zero is what some kernels make of NaN."""
    return not 0 < step.loss < math.inf or not (step.skipped or math.isfinite(step.grad_norm))


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


@contextmanager
def _timed_save(
    job: TrainJob, rank: Rank, what: Literal["checkpoint", "export"], step: int
) -> Iterator[None]:
    began = time.perf_counter()
    yield
    rank.emit(Saved(job=job.name, what=what, step=step, seconds=time.perf_counter() - began))
