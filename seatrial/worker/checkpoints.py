"""Saves checkpoints in the background, and loads the newest whole one.

Training stalls only while its state is copied. Each rank's thread then writes its share into a
draft folder, which rank 0 renames once every share is on the disk.
"""

import os
import shutil
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch.distributed as dist
from torch import Tensor

from seatrial.core.checkpoints import MANIFEST_FILE, Manifest, Position, name_of, steps_in, verified
from seatrial.core.events import Committed, Warned
from seatrial.core.jobs import Checkpointing
from seatrial.worker.engine import state
from seatrial.worker.engine.engine import Engine
from seatrial.worker.tensor_files import Chunk, chunks_of, file_of, open_shares, write_chunks
from seatrial.worker.vitals import BACKGROUND_THREAD

Meddler = Callable[[Path, list[Chunk]], Iterable[Chunk]]
"""Gets a file that is about to be written and its bytes, and gives what is written."""


class Checkpoints:
    def __init__(self, engine: Engine, spec: Checkpointing) -> None:
        self._engine, self._rank, self._spec = engine, engine.rank, spec
        self._group = _background_group()
        self._writer = ThreadPoolExecutor(1, BACKGROUND_THREAD)
        self._pending: Future[bool] | None = None

    def save(self, step: int, position: Position, meddle: Meddler = lambda _, all_: all_) -> None:
        self.wait()
        tensors = dict(state.share_of(self._engine, state.PARTS))
        counters = state.counters_of(self._engine)
        manifest = Manifest(step=step, counters=counters, sha256={}, position=position)
        self._pending = self._writer.submit(self._write, manifest, tensors, meddle)

    def wait(self) -> bool:
        """Until the last save has ended on every rank. Says whether it was committed."""
        with self._rank.vitals.awaiting_background():
            return self._pending.result() if self._pending else False

    def load_newest(self, latest: int) -> Manifest | None:
        self.wait()
        rank, spec = self._rank, self._spec
        steps = [step for step in steps_in(spec.folder) if step <= latest]
        rank.barrier()  # all have listed them before rank 0 sets one aside
        for step in steps:
            folder = spec.folder / name_of(step)
            # The ranks share the hashing, and agree on the answer.
            manifest = verified(folder, step, rank.index, rank.world)
            if rank.total([float(manifest is None)]) == [0] and manifest:
                with open_shares(folder / name for name in manifest.sha256) as (keys, read):
                    state.restore(self._engine, manifest.counters, keys, read)
                return manifest
            message = f"The checkpoint {folder.name} is damaged and was passed over."
            rank.emit(Warned(message=message, alarm="damaged_checkpoint", step=step))
            if rank.index == 0:  # so that it never counts among those that are kept
                shutil.rmtree(aside := folder.with_name(f"damaged-{folder.name}"), True)
                with suppress(OSError):
                    folder.rename(aside)
        return None

    def close(self) -> None:
        self._writer.shutdown(wait=False)

    def _write(self, manifest: Manifest, tensors: dict[str, Tensor], meddle: Meddler) -> bool:
        """A save that fails is reported, and training goes on."""
        began, rank = time.perf_counter(), self._rank
        draft = self._spec.folder / ".next.draft"
        file = file_of(draft, rank.index)

        def prepare() -> str:
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)
            return ""

        try:
            self._together(prepare, only_first=True)
            checksums = self._together(lambda: write_chunks(file, meddle(file, chunks_of(tensors))))
            tensors.clear()
            files = {file_of(draft, index).name: sha for index, sha in enumerate(checksums)}
            whole = manifest.model_copy(update={"sha256": files}).sealed()
            self._together(lambda: self._commit(draft, whole), only_first=True)
        except OSError as error:
            if rank.index == 0:
                shutil.rmtree(draft, ignore_errors=True)
            message = (
                f"The checkpoint of step {manifest.step} could not be written: {error}. "
                "The earlier ones are kept."
            )
            rank.emit(Warned(message=message, alarm="failed_checkpoint", step=manifest.step))
            return False
        seconds = time.perf_counter() - began
        rank.emit(Committed(job=self._engine.job.name, step=manifest.step, seconds=seconds))
        return True

    def _together(self, work: Callable[[], str], only_first: bool = False) -> list[str]:
        """Each rank's answer. If one rank's disk fails it, all raise."""
        try:
            mine = (work() if self._rank.index == 0 or not only_first else "", "")
        except OSError as error:
            mine = ("", error.strerror or str(error))
        answers = [mine] * self._rank.world
        if self._rank.world > 1:
            dist.all_gather_object(answers, mine, group=self._group)
        if problem := next((problem for _, problem in answers if problem), None):
            raise OSError(problem)
        return [answer for answer, _ in answers]

    def _commit(self, draft: Path, manifest: Manifest) -> str:
        write_chunks(draft / MANIFEST_FILE, [manifest.model_dump_json(indent=2).encode()])
        _sync(draft)
        folder = self._spec.folder / name_of(manifest.step)
        shutil.rmtree(folder, ignore_errors=True)
        draft.rename(folder)
        _sync(folder.parent)  # only then may an older one go
        for step in [s for s in steps_in(folder.parent) if s <= manifest.step][self._spec.keep :]:
            # Renamed first, so that a kill leaves no half of one under a checkpoint's name.
            shutil.rmtree(old := folder.with_name(".old.draft"), ignore_errors=True)
            shutil.rmtree(folder.with_name(name_of(step)).rename(old), ignore_errors=True)
        return ""


@cache
def _background_group() -> dist.ProcessGroup:
    """The writers' own, on the host, so that they never come between training's collectives."""
    return dist.new_group(backend="gloo")


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
