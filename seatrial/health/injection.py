"""The fault injector. It touches only this rank's own process and the job's own files."""

import os
import random
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from seatrial.core.writing import write_atomically
from seatrial.health.faults import Fault, Receipt
from seatrial.health.stragglers import STEPS_TO_LEARN

Chunk = bytes | memoryview
_SLOW_STEPS = 30
_AT_A_SAVE = ("kill_during_save", "disk_full")


@dataclass(frozen=True)
class Targets:
    """What faults can strike on this rank."""

    model: nn.Module
    state: Callable[[], Sequence[torch.Tensor]]
    before_update: list[Callable[[], None]]
    after_update: list[Callable[[], None]]
    newest_checkpoint: Callable[[], Path | None]


class FaultInjector:
    """Each kind of fault that is set off before a step is the method of its name."""

    def __init__(
        self, faults: Iterable[Fault], rank: int, targets: Targets, is_pure_pipeline: bool
    ) -> None:
        self._faults = [fault for fault in faults if not fault.receipt.exists()]
        self._rank, self._targets, self._model = rank, targets, targets.model
        self._newest_checkpoint = targets.newest_checkpoint
        self._is_pure_pipeline = is_pure_pipeline
        self._step = self._steps_seen = self._slow_until = 0
        self._slowdown = 1.0

    def before_step(self, step: int) -> None:
        """Injects a fault that is due, but not before an attempt's first step."""
        self._step, self._steps_seen = step, self._steps_seen + 1
        if self._steps_seen > 1 and (fault := self._due(step, at_a_save=False)):
            getattr(self, f"_{fault.kind}")(fault)

    def stretch(self, compute_seconds: float) -> None:
        """Sleeps like a straggler, between the backward pass and the ranks' next collective."""
        if self._step <= self._slow_until:
            time.sleep((self._slowdown - 1) * compute_seconds)

    def during_save(self, step: int, file: Path, chunks: list[Chunk]) -> Iterator[Chunk]:
        """Injects a fault into a checkpoint's write, from the writer's thread."""
        fault = self._due(step, at_a_save=True)
        if fault and fault.kind == "disk_full":
            self._record(fault, step)
            file.symlink_to("/dev/full")  # the kernel answers each write with ENOSPC
        return (
            self._dying(fault, step, chunks)
            if fault and fault.kind != "disk_full"
            else iter(chunks)
        )

    def _due(self, step: int, at_a_save: bool) -> Fault | None:
        due = (f for f in self._faults if f.step <= step and f.time <= time.time())
        return next((f for f in due if (f.kind in _AT_A_SAVE) == at_a_save and self._can(f)), None)

    def _can(self, fault: Fault) -> bool:
        if fault.kind == "slow" and self._is_pure_pipeline:
            return self._steps_seen > STEPS_TO_LEARN
        return fault.kind != "corrupt_checkpoint" or self._newest_checkpoint() is not None

    def _record(self, fault: Fault, step: int = 0) -> None:
        self._faults = [other for other in self._faults if other is not fault]
        receipt = Receipt(
            kind=fault.kind, rank=self._rank, step=step or self._step, time=time.time()
        )
        write_atomically(fault.receipt, receipt.model_dump_json())

    def _dying(self, fault: Fault, step: int, chunks: list[Chunk]) -> Iterator[Chunk]:
        yield from chunks[: 1 + fault.variant % len(chunks)]
        self._kill(fault, step)

    def _kill(self, fault: Fault, step: int = 0) -> None:
        self._record(fault, step)
        os.kill(os.getpid(), signal.SIGKILL)

    def _hang(self, fault: Fault) -> None:
        """A frozen process, or a deadlock that still sends heartbeats."""
        self._record(fault)
        if fault.variant % 2:
            os.kill(os.getpid(), signal.SIGSTOP)
        threading.Event().wait()

    def _preempt(self, fault: Fault) -> None:
        self._record(fault)
        os.kill(os.getpid(), signal.SIGTERM)

    def _slow(self, fault: Fault) -> None:
        self._record(fault)
        self._slow_until, self._slowdown = self._step + _SLOW_STEPS - 1, fault.slowdown

    def _nan(self, fault: Fault) -> None:
        def poison(_module: object, _inputs: object, output: torch.Tensor) -> torch.Tensor:
            hook.remove()
            return output * float("nan")

        self._record(fault)
        hook = self._model.register_forward_hook(poison)

    def _bitflip(self, fault: Fault) -> None:
        """Before the passes, between them, in the backward one, or on either side of the update."""
        draw, targets, pending = random.Random(fault.variant), self._targets, [fault]

        def flip(*_: object) -> None:
            if pending:
                self._record(pending.pop())
                words = draw.choice(targets.state()).data.view(-1).view(torch.int16)
                words[draw.randrange(len(words))] ^= 1 << draw.randrange(15)

        def in_backward_pass(_module: object, _inputs: object, output: torch.Tensor) -> None:
            if pending:
                output.register_hook(flip)

        [
            flip,
            lambda: self._model.register_forward_hook(flip),
            lambda: self._model.register_forward_hook(in_backward_pass),
            lambda: targets.before_update.insert(0, flip),
            lambda: targets.after_update.append(flip),
        ][fault.variant % 5]()  # type: ignore[operator]

    def _miscompute(self, fault: Fault) -> None:
        """From now on its matmuls are off by about the last bit of bf16."""
        self._record(fault)
        kernels: Any = self._model.kernels
        linear = kernels.linear
        kernels.linear = lambda *factors: linear(*factors) * (1 + 2**-7)

    def _corrupt_checkpoint(self, fault: Fault) -> None:
        """Flips a byte of the newest checkpoint, then kills the rank so that it is read."""
        files = sorted((self._newest_checkpoint() or Path()).glob("part-*"))
        with files[fault.variant % len(files)].open("r+b") as file:
            place = fault.variant % file.seek(0, os.SEEK_END)
            os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, place)[0] ^ 0xFF]), place)
        self._kill(fault)
