"""The trainer. One loop serves sweep points, pilots, post-training and the full run."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor
from torch.profiler import profile, record_function, supported_activities

from seatrial.checkpoint.checkpointer import Checkpointer
from seatrial.core.errors import BadInput
from seatrial.core.events import Finished, Ready, RolledBack, Routing, Step, Trouble, Warned
from seatrial.core.messages import tr
from seatrial.distributed.rank import Rank
from seatrial.health.guard import LossGuard
from seatrial.health.injection import FaultInjector, Targets
from seatrial.health.stragglers import StragglerWatch
from seatrial.model.config import NoiseSpec
from seatrial.training import engine_state
from seatrial.training.callbacks import (
    Callback,
    CheckpointCallback,
    ExamCallback,
    RemixCallback,
    ValidationCallback,
    export_model,
)
from seatrial.training.corruption_watch import CorruptionWatch
from seatrial.training.data_loader import DataLoader, ExampleBatch, ExampleLoader, document_starts
from seatrial.training.engine import Batch, Engine, Outcome
from seatrial.training.fingerprint import take_fingerprint
from seatrial.training.job import TrainJob, lr_at
from seatrial.training.measuring import DeviceMonitor, SteadyClock, find_peak, warn_of_other_use
from seatrial.training.picture_loader import PictureLoader
from seatrial.training.records import SPAN_PREFIX, trace_file

Ending = Literal["ok", "diverged", "interrupted"]
# The columns of the table to which each rank adds its row at each step.
_LOSS, _STOP, _TIME_UP, _WATTS, _DATA, _COMPUTE, _MASKED, _CORRUPTION = range(8)
_RUN_OVER_PROBE = 8


def train(job: TrainJob, rank: Rank, must_stop: Callable[[], bool]) -> None:
    peak, began = None, time.perf_counter()
    if job.measure_peak or job.is_probe:
        warn_of_other_use(rank)
    if job.measure_peak:
        rank.emit(peak := find_peak(rank, job.precision, job.profiled_device))
    rank.backend.forget_peak_memory()
    rank.backend.pin(rank.local_index, rank.slots)
    with ExitStack() as stack:
        trainer = Trainer(job, rank, must_stop, stack)
        status = trainer.run()
        rank.heartbeat.stop_stepping()
        for alarm in trainer.monitor.alarms():
            rank.emit(alarm)
    memory_gib = rank.highest(rank.backend.peak_memory_bytes() / 2**30)
    if peak and status == "ok":
        warn_of_other_use(rank)
        # The higher counts, since a probe at a slow moment would flatter the MFU.
        is_worth_it = time.perf_counter() - began > _RUN_OVER_PROBE * peak.seconds
        if rank.each(peak.source != "datasheet" and is_worth_it)[0]:
            rank.emit(find_peak(rank, job.precision, job.profiled_device))
    is_timed = job.steady_seconds is not None
    rank.emit(
        Finished(job=job.name, status=status, memory_gib=memory_gib, is_by_the_clock=is_timed)
    )


class Trainer:
    """Every rank runs it, and all take the same branches."""

    def __init__(
        self, job: TrainJob, rank: Rank, must_stop: Callable[[], bool], stack: ExitStack
    ) -> None:
        self.job, self.rank, self.must_stop = job, rank, must_stop
        self.monitor = stack.enter_context(closing(DeviceMonitor(rank)))
        self.engine = engine = stack.enter_context(closing(Engine(job, rank)))
        batch = engine.mesh.batch
        loader: ExampleLoader | PictureLoader | DataLoader = (
            ExampleLoader(job, batch.index, batch.size)
            if job.tuning
            else (PictureLoader if job.shape.patches else DataLoader)(job, batch, rank.device)
        )
        self.loader = stack.enter_context(closing(loader))
        self.checkpointer = None
        if spec := job.checkpointing or job.trunk:
            self.checkpointer = stack.enter_context(closing(Checkpointer(spec, rank, job.name)))

        self.clock = SteadyClock(job.steady_seconds)
        self.guard = LossGuard(job.faults)
        self.watch = None
        if job.faults and job.faults.check_every:
            self.watch = CorruptionWatch(engine, job.faults.check_every, job.faults.check_share)
        self.injector = FaultInjector(
            [fault for fault in job.drill if fault.rank % rank.world == rank.index],
            rank.index,
            Targets(
                engine.model,
                self.watch.watched if self.watch else list,
                engine.before_update,
                engine.after_update,
                self.checkpointer.newest if self.checkpointer else lambda: None,
            ),
            is_pure_pipeline=job.layout.pp == job.ranks,
        )
        self.stragglers = None
        # Ranks that outnumber a host's cores take turns, so their times say nothing. Nor do they
        # where each rank's documents give it other work.
        if job.faults and rank.slots <= rank.backend.host_threads() and job.document_end is None:
            self.stragglers = StragglerWatch(job.layout.pp, job.faults.straggler_ratio)

        self.saving = (
            CheckpointCallback(engine, self.checkpointer, self.guard, self.injector, self.watch)
            if self.checkpointer
            else None
        )
        self.validation = ValidationCallback(engine, loader)
        self.exam = ExamCallback(engine, job.exam) if job.exam else None
        remix = (
            RemixCallback(engine, loader, job.remix)
            if job.remix and isinstance(loader, DataLoader)
            else None
        )
        callbacks: list[Callback | None] = [self.saving, remix, self.exam]
        # The best weights are exported before the save, or a resumed run would miss them.
        callbacks.insert(0 if self.validation.keeps_best else 1, self.validation)
        self.callbacks = [one for one in callbacks if one]

    def run(self) -> Ending:
        step, emit = self._start(), self.rank.emit
        while step < self.job.steps:
            step += 1
            event, is_stopping, is_time_up = self._step(step)
            emit(event)
            response, warning = self.guard.respond(event)
            if warning:
                emit(warning)
            if response == "diverged":
                self._await_checkpoint()  # the next job may share its trunk
                return "diverged"
            if response == "rollback":
                step = self._load()
                emit(RolledBack(job=self.job.name, step=step))
                continue
            if event.trouble in ("nan", "zero_loss"):
                continue  # the weights may be at fault, so a save or a stop waits for a sound step
            self._call_back(event, is_stopping, is_time_up)
            if is_stopping:
                return "interrupted"
            if is_time_up:
                break
        return self._finish(step)

    def _call_back(self, event: Step, is_stopping: bool, is_time_up: bool) -> None:
        saves_last = is_time_up and bool(self.job.checkpointing and self.job.checkpointing.final)
        for callback in self.callbacks:
            if callback is self.saving:
                callback.after_step(event, is_stopping or saves_last)
            else:
                with self.clock.stopped():
                    callback.after_step(event, is_stopping or is_time_up)

    def _start(self) -> int:
        """Returns the step that the weights hold."""
        job, step, tensor_gib = self.job, self._load(), None
        if step == 0 and job.fingerprint and not isinstance(self.loader, ExampleLoader):
            tensor_gib = take_fingerprint(self.engine, self.loader, job.fingerprint)
            if self.watch:
                self.watch.seal(step)
        self.rank.emit(
            Ready(
                job=job.name,
                step=step,
                layout=job.describe_layout(),
                compiled=self.engine.compiled,
                kernels=self.engine.kernel_names.describe(),
                tensor_gib=tensor_gib,
                checks_state_every=self.watch.state_every if self.watch else None,
            )
        )
        if step == 0 and job.start:
            self.validation.validate(0, may_export=False)
        return step

    def _load(self) -> int:
        """The newest whole checkpoint, else the initial weights. Returns the step."""
        manifest, restore = None, partial(engine_state.restore, self.engine)
        with self.rank.heartbeat.unhurried():
            if self.checkpointer:
                manifest = self.checkpointer.load_newest(self.job.last_step_to_save, restore)
            if manifest is None:
                engine_state.initialise(self.engine)
        if position := manifest.position if manifest else None:
            if position.shuffle != self.job.shuffle:
                raise BadInput(
                    "This run's checkpoint was trained on another order of samples. Move out "
                    "aside, and add train.shuffle={}.",
                    position.shuffle,
                )
            self.guard.resume(position.recent_losses, position.passed_over)
        else:
            self.guard.resume()
        step = manifest.step if manifest else 0
        if self.watch:
            self.watch.seal(step)
        return step

    def _step(self, step: int) -> tuple[Step, bool, bool]:
        """One timed step as an event, whether any rank was asked to stop, and if time is up."""
        engine, job, rank = self.engine, self.job, self.rank
        profiled = job.profile is not None and step in job.profiled_steps
        lr = lr_at(step, job.steps, job.lr, job.optimizer)
        rank.heartbeat.take_waited_seconds()
        self.clock.begin_step()
        with _traced(job.profile if profiled else None, rank, step):
            began = time.perf_counter()
            self.injector.before_step(step)
            asked = time.perf_counter()
            with record_function(f"{SPAN_PREFIX}data"):
                batch = self.loader.train(step)
            outcome, row = self._compute(step, batch, lr, time.perf_counter() - asked)
            # All that the ranks must agree on goes into one collective.
            table = row.new_zeros(rank.world, len(row))
            table[rank.index] = row
            routing = (
                [engine.model.routing.take(job.shape, rank.device)] if job.shape.experts else []
            )
            totals = rank.summed(torch.cat([one.flatten() for one in (table, *routing)]))
            if routing and outcome.applied:
                engine.model.routing.balance(job.shape, totals[table.numel() :].view_as(routing[0]))
            totals = totals.cpu()
            rank.backend.synchronize()
            seconds = time.perf_counter() - began
        rank.heartbeat.stepped(seconds)
        table = totals[: table.numel()].view_as(table)
        self._check_ranks(step, table)
        loss, stops, times_up, watts = table[:, :_DATA].sum(0).tolist()
        event = Step(
            job=job.name,
            step=step,
            loss=loss,
            grad_norm=outcome.grad_norm,
            lr=lr,
            seconds=seconds,
            data_seconds=min(seconds, table[:, _DATA].max().item()),
            skipped=not outcome.applied,
            trouble=self._trouble(step, loss, outcome),
            loss_scale=outcome.loss_scale if job.precision == "fp16" else None,
            profiled=profiled,
            watts=watts if watts >= 0 else None,
            routing=_routing(totals[table.numel() :].view_as(routing[0])) if routing else None,
        )
        if isinstance(batch, ExampleBatch):
            sums, count = rank.total([*batch.notes.values()]), job.global_batch * job.layout.tp
            notes = {name: one / count for name, one in zip(batch.notes, sums, strict=True)}
            tokens, flops = batch.work
            event = event.model_copy(update={"tokens": tokens, "flops": flops, "notes": notes})
        elif job.document_end is not None:
            needed = job.shape.flops_per_token(job.seq_len) - table[:, _MASKED].mean().item()
            event = event.model_copy(update={"flops": round(needed * job.tokens_per_step)})
        return event, bool(stops), times_up == rank.world

    def _compute(
        self, step: int, batch: Batch, lr: float, data_seconds: float
    ) -> tuple[Outcome, Tensor]:
        """The forward and backward passes and the update. Also gives this rank's row."""
        engine, job, rank = self.engine, self.job, self.rank
        began = time.perf_counter()  # a rank with a slow disk is no straggler
        # Random numbers follow from the step, so that a checkpoint need hold no generator.
        torch.default_generator.manual_seed(job.seed << 31 ^ step)
        if job.noise.is_on:  # the device's too, and alike only where ranks hold the same tokens
            torch.manual_seed(
                hash((job.seed, step, engine.mesh.data.index, engine.mesh.split.stage.index))
            )
        if self.watch:
            self.watch.begin(step)
        engine.model.noise = job.noise
        outcome = engine.step(
            batch, lr, partial(self.guard.objection, step) if job.faults else None
        )
        engine.model.noise = NoiseSpec()
        rank.backend.synchronize()
        waited = rank.heartbeat.take_waited_seconds()
        self.injector.stretch(time.perf_counter() - began - waited)
        compute_seconds = time.perf_counter() - began - waited
        own = [self.must_stop(), self.clock.is_up, self.monitor.take_watts()]
        own += [data_seconds, compute_seconds, _masked_flops(job, batch)]
        checks = [self.watch.row()] if self.watch else []
        return outcome, torch.cat([outcome.loss.reshape(1), outcome.loss.new_tensor(own), *checks])

    def _check_ranks(self, step: int, table: Tensor) -> None:
        """For silent corruption and stragglers."""
        if self.watch:
            self.watch.judge(table[:, _CORRUPTION:])
        named = self.stragglers.add(table[:, _COMPUTE].tolist()) if self.stragglers else {}
        for slow, ratio in named.items():
            message = tr(
                "Rank {} is a straggler: up to step {} it computed {:.2f} times as long as its "
                "peers. Check its device with `seatrial doctor`.",
                slow,
                step,
                ratio,
            )
            self.rank.emit(Warned(message=message, alarm="straggler", step=step, rank=slow))

    def _trouble(self, step: int, loss: float, outcome: Outcome) -> Trouble | None:
        if outcome.objection:
            return outcome.objection
        if not self.job.faults and (objection := self.guard.objection(step, loss)):
            return objection
        return None if outcome.applied or outcome.overflowed else "nan"

    def _await_checkpoint(self) -> None:
        if self.saving:
            self.saving.wait()

    def _finish(self, step: int) -> Ending:
        job = self.job
        self._await_checkpoint()
        if self.watch:
            self.watch.check_now()
        if not math.isfinite(self.validation.validate(step)):
            return "diverged"
        self.rank.heartbeat.stop_stepping()
        if self.exam:
            self.exam.examine(step)
        if job.export and not job.export.keeps_best:
            export_model(self.engine, job.export, step)
        return "ok"


@contextmanager
def _traced(folder: Path | None, rank: Rank, step: int) -> Iterator[None]:
    """Saves the profiler's trace of the step in `folder`, if there is one."""
    if folder is None:
        yield
        return
    with profile(activities=list(supported_activities())) as profiler:
        rank.barrier()  # the ranks' profilers take different times to start
        with record_function(f"{SPAN_PREFIX}step"):
            yield
    folder.mkdir(parents=True, exist_ok=True)
    profiler.export_chrome_trace(str(trace_file(folder, rank.index, step)))
    rank.barrier()


def _masked_flops(job: TrainJob, batch: Batch) -> float:
    """A token's FLOPs that the documents' masks spare. Counting those would flatter the MFU."""
    if job.document_end is None or not isinstance(batch, Tensor):
        return 0.0
    rows, attention = document_starts(batch, job.document_end), job.shape.all_attention_flops
    lengths = [stop - start for row in rows for start, stop in pairwise([*row, job.seq_len])]
    return attention(job.seq_len) - sum(n * attention(n) for n in lengths) / sum(lengths)


def _routing(table: Tensor) -> Routing:
    """From the ranks' summed `RoutingRecord`s. Ratios cancel what several ranks counted alike."""
    table = table[table[:, 0] > 0]  # without the dense layers
    (sequences, balance, drops), load = table[:, :3].sum(0), table[:, 3:]
    shares = load / load.sum(1, keepdim=True)
    return Routing(
        aux_loss=(balance / sequences).item(),
        dropped_share=(drops / load.sum()).item(),
        load=shares.mean(0).tolist(),
        imbalance=(shares.max() * load.shape[1]).item(),
    )
