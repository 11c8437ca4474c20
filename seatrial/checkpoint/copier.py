"""Durable copies that the nodes make themselves, each rank of its own part, in the background."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from seatrial.checkpoint.durable import Damaged, DurableFolder, no_copy
from seatrial.checkpoint.manifest import Checkpointing, Manifest
from seatrial.checkpoint.parts import file_of
from seatrial.core.errors import BadInput, first_line
from seatrial.core.events import Copied, Warned
from seatrial.core.messages import tr
from seatrial.core.secrets import redact
from seatrial.core.writing import sha256_of
from seatrial.distributed.pieces import everyones, host_group
from seatrial.distributed.rank import Rank
from seatrial.health.heartbeat import BACKGROUND_THREAD

_THREAD = f"{BACKGROUND_THREAD} copier"


class NodeCopier:
    """Every rank makes the same calls."""

    def __init__(self, spec: Checkpointing, rank: Rank, job_name: str) -> None:
        self._spec, self._rank, self._job_name = spec, rank, job_name
        self._thread = ThreadPoolExecutor(1, _THREAD)
        self._pending: Future[None] | None = None
        self._offered: Manifest | None = None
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

    def offer(self, folder: Path, manifest: Manifest) -> None:
        if manifest is not self._offered:
            # Opened now: an open file outlives the local tier's retention.
            source = file_of(folder, self._rank.index).open("rb")
            self._offered = manifest
            self._pending = self._thread.submit(self._copy, source, manifest)

    def wait(self) -> None:
        with self._rank.heartbeat.awaiting_background(_THREAD):
            if self._pending:
                self._pending.result()

    def close(self) -> None:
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

    def discard(self, step: int) -> None:
        """So that a damaged copy never counts among those that are kept."""
        if self._rank.index == 0:
            self._tier.remove(step)

    def _copy(self, source: BinaryIO, manifest: Manifest) -> None:
        rank, step, began = self._rank, manifest.step, time.perf_counter()
        name, is_first = file_of(Path(), rank.index).name, rank.index == 0
        on_block = rank.heartbeat.background_progress
        with source:
            problem = (
                self._together(lambda: self._tier.begin(step), is_first)
                or self._together(lambda: self._tier.put(manifest, name, source, on_block), True)
                or self._together(
                    lambda: self._tier.commit(step, manifest.text(), self._spec.durable_keep),
                    is_first,
                )
            )
        if problem:
            rank.emit(Warned(message=no_copy(step, problem), alarm="failed_checkpoint", step=step))
        else:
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
