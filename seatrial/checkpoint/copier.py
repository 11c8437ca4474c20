"""Durable copies that the nodes make themselves, each rank of its own part, in the background."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from seatrial.checkpoint.durable import Damaged, DurableFolder, no_copy
from seatrial.checkpoint.manifest import Checkpointing, Manifest
from seatrial.core.errors import BadInput, first_line
from seatrial.core.events import Copied, Warned
from seatrial.core.messages import tr
from seatrial.core.secrets import redact
from seatrial.core.writing import sha256_of
from seatrial.distributed.pieces import everyones, host_group
from seatrial.distributed.rank import Rank
from seatrial.health.heartbeat import BACKGROUND_THREAD

_THREAD = f"{BACKGROUND_THREAD} copier"
_Held = tuple[Manifest, dict[str, BinaryIO]]
"""A checkpoint, and this rank's files of it. An open file outlives renaming and retention."""


class NodeCopier:
    """Every rank makes the same calls."""

    def __init__(self, spec: Checkpointing, rank: Rank, job_name: str) -> None:
        self._spec, self._rank, self._job_name = spec, rank, job_name
        self._thread = ThreadPoolExecutor(1, _THREAD)
        self._pending: Future[None] | None = None
        self._held: _Held | None = None
        self._copied: Manifest | None = None
        if rank.world > 1:
            host_group("copier")

    @cached_property
    def _tier(self) -> DurableFolder:
        return DurableFolder(str(self._spec.durable), self._spec.name)

    def reaches_tier(self) -> bool:
        """Whether every node does. If not, the launcher copies what it can see."""
        rank, mark = self._rank, str(self._spec.mark)
        problem = self._together(
            lambda: self._tier.answer_mark(mark, rank.place.node), rank.local_index == 0, "main"
        )
        if problem and self._spec.per_node:
            raise BadInput(
                "A node cannot reach the launcher's checkpoint.durable: {}. Give every node its "
                "mount or its credentials, or set checkpoint.per_node=false.",
                problem,
            )
        if problem:
            message = tr(
                "A node cannot reach the launcher's checkpoint.durable: {}. Copies pass through "
                "the launcher, whose link bounds their speed.",
                problem,
            )
            rank.emit(Warned(message=message))
        return not problem

    @property
    def is_idle(self) -> bool:
        return not self._pending or self._pending.done()

    def hold(self, manifest: Manifest, files: dict[str, BinaryIO]) -> None:
        """Takes the newest checkpoint. The last one's files close once nothing copies them."""
        before, self._held = self._held, (manifest, files)
        for file in before[1].values() if before else ():
            self._thread.submit(file.close)

    def start(self) -> None:
        if self._held:
            self._pending = self._thread.submit(self._copy, *self._held)

    def finish(self) -> None:
        """Returns once the newest is copied, or a last try has failed."""
        self._wait()
        if self._held and self._held[0] is not self._copied:
            self.start()
            self._wait()

    def _wait(self) -> None:
        with self._rank.heartbeat.awaiting_background(_THREAD):
            if self._pending:
                self._pending.result()

    def close(self) -> None:
        for file in self._held[1].values() if self._held else ():
            self._thread.submit(file.close)
        self._thread.shutdown(wait=False)

    def steps(self) -> list[int]:
        return self._tier.steps() if self._rank.index == 0 else []

    def manifest(self, step: int) -> bytes | None:
        return self._tier.manifest(step) if self._rank.index == 0 else None

    def fetch(self, scratch: Path, manifest: Manifest, name: str) -> Path | None:
        scratch.mkdir(parents=True, exist_ok=True)
        try:
            self._tier.get(manifest.step, name, file := scratch / name)
        except FileNotFoundError:
            return None
        self._rank.heartbeat.progress()
        return file if sha256_of(file) == manifest.sha256[name] else None

    def _copy(self, manifest: Manifest, files: dict[str, BinaryIO]) -> None:
        rank, step, began = self._rank, manifest.step, time.perf_counter()

        def put() -> None:
            for name, source in files.items():
                source.seek(0)
                self._tier.put(manifest, name, source, rank.heartbeat.background_progress)

        def commit() -> None:
            self._tier.commit(step, manifest.text(), self._spec.durable_keep)

        problem = (
            self._together(lambda: self._tier.begin(step), rank.index == 0)
            or self._together(put, True)
            or self._together(commit, rank.index == 0)
        )
        if problem:
            rank.emit(Warned(message=no_copy(step, problem), alarm="failed_checkpoint", step=step))
        else:
            self._copied = manifest
            rank.emit(Copied(job=self._job_name, step=step, seconds=time.perf_counter() - began))

    def _together(self, work: Callable[[], None], is_mine: bool, thread: str = "copier") -> str:
        """What went wrong on any rank, if anything did."""
        problem = ""
        try:
            if is_mine:
                work()
        except Exception as error:  # each file system has errors of its own
            problem = "it is damaged" if isinstance(error, Damaged) else redact(first_line(error))
            problem = str(problem) or type(error).__name__
        return next(filter(None, everyones(problem, self._rank, thread)), "")
