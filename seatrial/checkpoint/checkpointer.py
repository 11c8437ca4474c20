"""Saves checkpoints in the background, and loads the newest whole one.

Training stalls only while its state is copied. Each rank's thread then writes its share into a
draft folder, which is renamed once every share is on the disk.
"""

import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from torch import Tensor

from seatrial.checkpoint.copier import NodeCopier
from seatrial.checkpoint.finding import folders_on_node, in_shared_folder, node_folder, on_own_disks
from seatrial.checkpoint.manifest import MANIFEST_FILE, Checkpointing, Manifest, name_of, steps_in
from seatrial.checkpoint.parts import Checkpoint, Chunk, chunks_of, file_of, write_chunks
from seatrial.core.errors import RunFailed
from seatrial.core.events import Committed, Warned
from seatrial.core.messages import tr
from seatrial.distributed.pieces import Piece, everyones, host_group
from seatrial.distributed.rank import Rank
from seatrial.files.visibility import refresh
from seatrial.health.heartbeat import BACKGROUND_THREAD

WriteHook = Callable[[Path, list[Chunk]], Iterable[Chunk]]
"""Gets a file that is about to be written and its bytes, and gives what is written."""


class Checkpointer:
    def __init__(self, spec: Checkpointing, rank: Rank, job_name: str) -> None:
        self.spec, self._rank, self._job_name = spec, rank, job_name
        self._folder = node_folder(spec.folder, rank) if spec.per_node else spec.folder
        self._leads = (rank.local_index if spec.per_node else rank.index) == 0
        """Whether it is the one rank that renames and deletes in its folder."""
        if rank.world > 1:
            host_group("writer")
        self._writer = ThreadPoolExecutor(1, BACKGROUND_THREAD)
        self._pending: Future[bool] | None = None
        copier = NodeCopier(spec, rank, job_name) if spec.durable else None
        self._copier = copier if copier and copier.reaches_tier() else None

    def save(
        self,
        manifest: Manifest,
        tensors: Iterable[tuple[Piece, Tensor]],
        hook: WriteHook = lambda _, chunks: chunks,
    ) -> None:
        """`tensors` are this rank's share. They are read only once the last save has ended."""
        self.wait()
        self._pending = self._writer.submit(self._write, manifest, dict(tensors), hook)

    def newest(self) -> Path | None:
        self.wait()
        return next((self._folder / name_of(step) for step in steps_in(self._folder)), None)

    def wait(self) -> bool:
        """Waits for the last save on every rank, and says whether it was committed."""
        with self._rank.heartbeat.awaiting_background():
            return self._pending.result() if self._pending else False

    def finish(self) -> None:
        """Waits for the last save, and for its durable copy if the nodes make those."""
        self.wait()
        if self._copier:
            self._copier.finish()

    def load_newest(self, latest: int, restore: Callable[[Checkpoint], None]) -> Manifest | None:
        self.wait()
        scratch = self._folder / f".fetched-{self._rank.index}"
        steps, has_copies = self._steps_that_any_rank_sees()
        for step in (step for step in steps if step <= latest):
            try:
                if found := self._find(step, scratch):
                    restore(found)
                    return found.manifest
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
            self._set_aside(step)
        if self.spec.per_node and (has_copies or self.spec.has_saved):
            raise RunFailed(
                "This run has saved before, and these nodes can load no checkpoint of it. It was "
                "not started from step 0. Check checkpoint.durable and the nodes' disks, or "
                "choose another out."
            )
        return None

    def close(self) -> None:
        self._writer.shutdown(wait=False)
        if self._copier:
            self._copier.close()

    @property
    def _folders(self) -> list[Path]:
        return folders_on_node(self.spec.folder) if self.spec.per_node else [self._folder]

    def _steps_that_any_rank_sees(self) -> tuple[list[int], bool]:
        """Each host has its own view, and all must try the same. Also if any can be fetched."""
        refresh([self.spec.folder.parent])
        own = [step for folder in self._folders for step in steps_in(folder)]
        copied = self._copier.steps() if self._copier and self.spec.per_node else []
        seen, copies = zip(*everyones((own + copied, copied), self._rank), strict=True)
        return sorted({step for steps in seen for step in steps}, reverse=True), any(copies)

    def _find(self, step: int, scratch: Path) -> Checkpoint | None:
        rank, name = self._rank, name_of(step)
        if not (self.spec.per_node and (copier := self._copier)):
            found = in_shared_folder(self._folder / name, step, rank)
            is_damaged = not found
        else:
            copy, fetch = copier.manifest(step), partial(copier.fetch, scratch)
            found, is_damaged = on_own_disks(self.spec.folder, step, rank, copy, fetch)
            # A copy that seems damaged stays: one node's own disk or mount may be at fault.
            copy, fetched = everyones(copy, rank)[0], everyones(scratch.exists(), rank)
            is_damaged |= bool(copy and not found)
            if found and any(fetched):
                message = tr("The checkpoint {} was fetched from the durable tier.", name)
                rank.emit(Warned(message=message))
            elif found and copy != found.manifest.text():
                copier.hold(found.manifest, {one.name: one.open("rb") for one in found.files})
        if found and is_damaged:
            message = tr("The checkpoint {} is damaged in the local tier.", name)
        elif is_damaged:
            message = tr("The checkpoint {} is damaged and was passed over.", name)
        else:
            message = tr("The checkpoint {} was passed over: a part is on a lost node.", name)
        if is_damaged or not found:
            alarm = "damaged_checkpoint" if is_damaged else None
            rank.emit(Warned(message=message, alarm=alarm, step=step))  # type: ignore[arg-type]
        return found

    def _set_aside(self, step: int) -> None:
        """So that it never counts among those that are kept."""
        for folder in (one / name_of(step) for one in self._folders if self._leads):
            if folder.exists():
                shutil.rmtree(aside := folder.with_name(f"damaged-{folder.name}"), True)
                with suppress(OSError):
                    folder.rename(aside)

    def _write(self, manifest: Manifest, tensors: dict[Piece, Tensor], hook: WriteHook) -> bool:
        """A save that fails is reported, and training goes on."""
        began, rank, step = time.perf_counter(), self._rank, manifest.step
        draft = stem = self._folder / ".next.draft"
        opened: dict[str, BinaryIO] = {}

        def write() -> str:
            draft.mkdir(parents=True, exist_ok=True)
            file = file_of(draft, rank.index)
            checksum = write_chunks(file, hook(file, chunks_of(tensors)))
            if self._copier:  # now, since its name after the commit may be slow to show here
                opened[file.name] = file.open("rb")
            return checksum

        try:
            draft = stem.with_name(self._together(lambda: _clear_drafts(stem), self._leads)[0])
            checksums = self._together(write, True)
            tensors.clear()
            files = {file_of(draft, index).name: sha for index, sha in enumerate(checksums)}
            whole = manifest.model_copy(update={"sha256": files}).sealed()
            self._together(lambda: self._commit(draft, whole), self._leads)
            self._together(lambda: self._prune(step), self._leads)  # once every node has the new
        except OSError as error:
            for file in opened.values():
                file.close()
            if self._leads:
                shutil.rmtree(draft, ignore_errors=True)
            message = tr(
                "The checkpoint of step {} could not be written: {}. The earlier ones are kept.",
                step,
                error,
            )
            rank.emit(Warned(message=message, alarm="failed_checkpoint", step=step))
            return False
        seconds, copier = time.perf_counter() - began, self._copier
        rank.emit(
            Committed(job=self._job_name, step=step, seconds=seconds, nodes_copy=bool(copier))
        )
        if copier:
            is_due = step % self.spec.durable_every == 0
            may_start = is_due and all(everyones(copier.is_idle, rank, "writer"))
            copier.hold(whole, opened)
            if may_start:
                copier.start()
        return True

    def _together(self, work: Callable[[], str | None], is_mine: bool) -> list[str]:
        """Runs `work` and gathers each rank's answer. A disk error on one raises on all."""
        try:
            mine = ((is_mine and work()) or "", "")
        except OSError as error:
            mine = ("", error.strerror or str(error))
        answers = everyones(mine, self._rank, "writer")
        if problem := next((problem for _, problem in answers if problem), None):
            raise OSError(problem)
        return [answer for answer, _ in answers]

    def _commit(self, draft: Path, manifest: Manifest) -> None:
        write_chunks(draft / MANIFEST_FILE, [manifest.text()])
        _sync(draft)
        folder = self._folder / name_of(manifest.step)
        shutil.rmtree(folder, ignore_errors=True)
        draft.rename(folder)
        _sync(folder.parent)  # only then may an older one go

    def _prune(self, step: int) -> None:
        steps = sorted({old for one in self._folders for old in steps_in(one) if old <= step})
        for old in (one / name_of(n) for n in steps[: -self.spec.keep] for one in self._folders):
            # Renamed first, so that a kill leaves no half of one under a checkpoint's name.
            shutil.rmtree(trash := self._folder / ".old.draft", ignore_errors=True)
            with suppress(FileNotFoundError):
                shutil.rmtree(old.rename(trash), ignore_errors=True)


def fresh_draft(stem: Path, rank: Rank) -> Path:
    """A folder's name that all the ranks agree on."""
    return stem.with_name(everyones(_clear_drafts(stem, rank.index == 0), rank)[0])


def _clear_drafts(stem: Path, may_delete: bool = True) -> str:
    """Gives a new name. Under an old one, NFS may still show the folder that was renamed since."""
    for old in stem.parent.glob(f"{stem.name}*") if may_delete else ():
        shutil.rmtree(old, ignore_errors=True)
    return f"{stem.name}-{secrets.token_hex(4)}"


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
