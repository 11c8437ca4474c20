"""What the trainer does between steps: checkpoints, validation, the data mix and exams."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Literal, Protocol

import numpy as np
from torch import Tensor

from seatrial.checkpoint.checkpointer import Checkpointer
from seatrial.checkpoint.export import best_exported, export
from seatrial.checkpoint.manifest import Export, Manifest, Picked, Position
from seatrial.core.events import Examined, Remixed, Saved, Step, Validated
from seatrial.distributed.pieces import Piece
from seatrial.evaluation.job import TrainingExam
from seatrial.evaluation.scoring import score_parts
from seatrial.files.visibility import unseen
from seatrial.health.guard import LossGuard
from seatrial.health.injection import FaultInjector
from seatrial.training import engine_state
from seatrial.training.corruption_watch import CorruptionWatch
from seatrial.training.data_loader import DataLoader, ExampleLoader
from seatrial.training.dataset import MixLimits
from seatrial.training.engine import Batch, Engine
from seatrial.training.picture_loader import PictureBatch, PictureLoader

_WINDOWS_A_DOMAIN = 4
_MOVE_A_ROUND = 0.5


class Callback(Protocol):
    def after_step(self, event: Step, is_stopping: bool) -> None:
        """Every rank calls it, after each step that leaves sound weights."""


class CheckpointCallback:
    def __init__(
        self,
        engine: Engine,
        checkpointer: Checkpointer,
        guard: LossGuard,
        injector: FaultInjector,
        watch: CorruptionWatch | None,
    ) -> None:
        self._engine, self._checkpointer = engine, checkpointer
        self._guard, self._injector, self._watch = guard, injector, watch

    def after_step(self, event: Step, is_stopping: bool) -> None:
        job, step, spec = self._engine.job, event.step, self._checkpointer.spec
        is_due = spec.final if step == job.last_step_to_save else _is_due(step, spec.every)
        if (is_due or is_stopping) and step <= job.last_step_to_save:
            with _stalled(self._engine, "checkpoint", step):
                self._save(event)
            if is_stopping:
                self.wait()

    def wait(self) -> None:
        with _stalled(self._engine, "last_checkpoint", self._engine.job.steps):
            self._checkpointer.finish()

    def _save(self, event: Step) -> None:
        engine, job, step = self._engine, self._engine.job, event.step
        position = Position(
            seed=job.seed,
            samples_seen=step * job.global_batch,
            lr=event.lr,
            passed_over=sorted(self._guard.passed_over),
            recent_losses=self._guard.recent_losses,
            shuffle=job.shuffle,
        )
        counters = engine_state.counters_of(engine)
        self._checkpointer.save(
            Manifest(step=step, counters=counters, sha256={}, position=position),
            self._checked_snapshot(),
            partial(self._injector.during_save, step),
        )

    def _checked_snapshot(self) -> Iterator[tuple[Piece, Tensor]]:
        """A checkpoint must not keep what was corrupted, even while it was being copied."""
        yield from engine_state.snapshot(self._engine)
        if self._watch:
            self._watch.check_now()


class ValidationCallback:
    """It also exports the weights of the lowest loss, if the job keeps those."""

    def __init__(self, engine: Engine, loader: DataLoader | ExampleLoader | PictureLoader) -> None:
        self._engine, self._loader = engine, loader
        self.keeps_best = bool(engine.job.export and engine.job.export.keeps_best)

    def after_step(self, event: Step, is_stopping: bool) -> None:
        job, step = self._engine.job, event.step
        if (
            step < job.steps
            and _is_due(step, job.val_every)
            and (self.keeps_best or not is_stopping)
        ):
            self.validate(step)

    def validate(self, step: int, may_export: bool = True) -> float:
        engine, spec, began = self._engine, self._engine.job.export, time.perf_counter()
        loss, mismatched = mean_loss(engine, batch := self._loader.validation()), None
        if isinstance(batch, PictureBatch) and step == engine.job.steps and len(batch) > 1:
            mismatched = mean_loss(engine, batch.mismatched())
        seconds, name = time.perf_counter() - began, engine.job.name
        engine.rank.emit(
            Validated(job=name, step=step, loss=loss, seconds=seconds, mismatched_loss=mismatched)
        )
        if (
            may_export
            and spec
            and self.keeps_best
            and loss < engine.rank.each(best_exported(spec))[0]  # rank 0 wrote it
        ):
            export_model(engine, spec, step, Picked(step=step, val_loss=loss))
        return loss


class RemixCallback:
    """Moves a pilot's data mix toward the domains whose loss still falls.

    A high loss alone would favour random text. What counts is the share of its loss that a domain
    has shed since the run was half as long, which is the slope of its own scaling curve.
    """

    def __init__(self, engine: Engine, loader: DataLoader, limits: MixLimits) -> None:
        self._engine, self._loader, self._limits = engine, loader, limits
        steps, mix = engine.job.steps, engine.job.mix or {}
        self._names, self._natural = list(mix), np.array([*mix.values()])
        self._shares = self._natural
        self._due = {steps * n // limits.rounds for n in range(1, limits.rounds)}
        # From the training split, so that validation has no say in the mix that it judges.
        self._probes = loader.last_to_be_read(_WINDOWS_A_DOMAIN)
        self._losses: list[list[float]] = []

    def after_step(self, event: Step, is_stopping: bool) -> None:
        if not is_stopping and event.step in self._due:
            self._engine.rank.emit(self._remix(event.step))

    def _remix(self, step: int) -> Remixed:
        self._losses.append(now := [mean_loss(self._engine, probe) for probe in self._probes])
        gains = np.log(np.divide(self._losses[max(0, len(self._losses) // 2 - 1)], now)).clip(0)
        if gains.sum() > 0:
            aim = np.array(self._limits.within((self._natural * gains).tolist()))
            self._shares = self._shares + _MOVE_A_ROUND * (aim - self._shares)
            self._loader.remix(step, self._shares.tolist())
        return Remixed(
            job=self._engine.job.name,
            step=step,
            shares=dict(zip(self._names, self._shares.tolist(), strict=True)),
            losses=dict(zip(self._names, now, strict=True)),
        )


class ExamCallback:
    """It scores an export, which the ranks load beside their training state."""

    def __init__(self, engine: Engine, exam: TrainingExam) -> None:
        self._engine, self._exam = engine, exam

    def after_step(self, event: Step, is_stopping: bool) -> None:
        is_due = event.step < self._engine.job.steps and _is_due(event.step, self._exam.every)
        if is_due and not is_stopping:
            self.examine(event.step)

    def examine(self, step: int) -> None:
        began, rank, job = time.perf_counter(), self._engine.rank, self._exam.at(step)
        with rank.heartbeat.unhurried():
            if rank.index == 0:  # a step that is repeated may have other weights
                shutil.rmtree(job.answers, ignore_errors=True)
            _export(self._engine, Export(folder=job.model, tokenizer=self._exam.tokenizer))
            unseen([job.model])
            score_parts(job, rank, may_give_nan=True)  # the guard deals with that at the next step
            rank.barrier()
            if rank.index == 0:
                shutil.rmtree(job.model)
        seconds = time.perf_counter() - began
        rank.emit(Examined(job=self._engine.job.name, step=step, seconds=seconds))


def export_model(engine: Engine, spec: Export, step: int, picked: Picked | None = None) -> None:
    with _stalled(engine, "export", step):
        _export(engine, spec, picked)


def mean_loss(engine: Engine, windows: Batch) -> float:
    batch, summed = engine.mesh.batch, 0.0
    # ZeRO-3 gathers the head for each example, so every rank must have equally many.
    each = 1 if engine.job.tuning and engine.zero == 3 else engine.job.micro_batch
    for part in windows.split(each * batch.size):
        mine = part[batch.index :: batch.size]
        # A rank with nothing left still takes part, for the sake of the others' collectives.
        summed += engine.summed_loss(mine if len(mine) else part[:1]) * bool(len(mine))
        engine.rank.heartbeat.progress()
    return engine.rank.total([summed])[0] / len(windows)


def _export(engine: Engine, spec: Export, picked: Picked | None = None) -> None:
    job, share = engine.job, engine_state.to_export(engine)
    export(spec, engine.rank, share, job.shape, job.seq_len, job.start, picked)


@contextmanager
def _stalled(
    engine: Engine, what: Literal["checkpoint", "last_checkpoint", "export"], step: int
) -> Iterator[None]:
    """Reports how long training stood still."""
    began, rank = time.perf_counter(), engine.rank
    with rank.heartbeat.unhurried():
        yield
        rank.barrier()  # or the others' wait for rank 0 would count as their next step
    rank.emit(Saved(job=engine.job.name, what=what, step=step, seconds=time.perf_counter() - began))


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
