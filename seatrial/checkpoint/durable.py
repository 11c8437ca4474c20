"""A run's folder in the durable tier. A copy's manifest comes last, and makes it count."""

import hashlib
import posixpath
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from seatrial.checkpoint.manifest import MANIFEST_FILE, Manifest, name_of, steps_among
from seatrial.core.errors import BadInput
from seatrial.core.messages import tr
from seatrial.core.secrets import redact
from seatrial.core.writing import fresh_name

_BLOCK_BYTES = 2**24


class Damaged(Exception):
    pass


def check_durable(url: str) -> None:
    try:
        system, root = _open(url)
        system.makedirs(root, exist_ok=True)
        system.pipe_file(probe := f"{root}/.{fresh_name('probe')}", b"")
        system.rm_file(probe)
    except Exception as error:  # each file system has errors of its own
        raise BadInput(
            "checkpoint.durable={} cannot be written: {}. Check the URL and its credentials, and "
            "that the package for its protocol is installed.",
            url,
            error,
        ) from None


def no_copy(step: int, error: object) -> str:
    reason = tr("it is damaged") if isinstance(error, Damaged) else error
    return redact(tr("{} has no durable copy: {}.", name_of(step), reason))


class DurableFolder:
    def __init__(self, url: str, name: str) -> None:
        self._system, root = _open(url)
        self._root = f"{root}/{name}"

    def leave_mark(self) -> str:
        """A host that finds it sees the same tier, and no folder of its own under that name."""
        self._system.makedirs(self._root, exist_ok=True)
        self._system.pipe_file(f"{self._root}/{(mark := '.' + fresh_name('mark'))}", b"")
        return mark

    def answer_mark(self, mark: str, node: int) -> None:
        """Raises unless this host can read the mark, and write beside it."""
        self._system.cat_file(f"{self._root}/{mark}")
        self._system.pipe_file(answer := f"{self._root}/{mark}-{node}", b"")
        self._system.rm_file(answer)

    def remove_mark(self, mark: str) -> None:
        self._system.rm_file(f"{self._root}/{mark}")

    def steps(self, whole_only: bool = True) -> list[int]:
        self._system.invalidate_cache()
        try:  # `exists` and `find` would take any error for an empty folder
            self._system.ls(self._root)
        except FileNotFoundError:
            return []
        files = self._system.find(self._root)
        wanted = (file for file in files if file.endswith(MANIFEST_FILE) or not whole_only)
        return steps_among({posixpath.basename(posixpath.dirname(file)) for file in wanted})

    def manifest(self, step: int) -> bytes | None:
        try:
            return self._system.cat_file(f"{self._of(step)}/{MANIFEST_FILE}")
        except FileNotFoundError:
            return None

    def get(self, step: int, name: str, file: Path) -> None:
        with (
            self._system.open(f"{self._of(step)}/{name}", "rb") as source,
            file.open("wb") as target,
        ):
            shutil.copyfileobj(source, target, _BLOCK_BYTES)

    def begin(self, step: int) -> None:
        self.remove(step)
        self._system.makedirs(self._of(step), exist_ok=True)

    def put(
        self,
        manifest: Manifest,
        name: str,
        source: BinaryIO,
        on_block: Callable[[], None] = lambda: None,
    ) -> None:
        digest = hashlib.sha256()
        self._system.makedirs(self._of(manifest.step), exist_ok=True)  # it may not show here yet
        with self._system.open(f"{self._of(manifest.step)}/{name}", "wb") as target:
            while block := source.read(_BLOCK_BYTES):
                target.write(block)
                digest.update(block)
                on_block()
        if digest.hexdigest() != manifest.sha256[name]:
            raise Damaged

    def commit(self, step: int, manifest: bytes, keep: int) -> None:
        self._system.pipe_file(f"{self._of(step)}/{MANIFEST_FILE}", manifest)
        kept = [old for old in self.steps() if old <= step][:keep]
        for old in self.steps(whole_only=False):
            if old < step and old not in kept:
                self.remove(old)

    def remove(self, step: int) -> None:
        """Deletes a copy, manifest first, and file by file: `rm` would read a pattern."""
        remote = self._of(step)
        files = self._system.find(remote) if self._system.exists(remote) else []
        for file in sorted(files, key=lambda file: not file.endswith(MANIFEST_FILE)):
            self._system.rm_file(file)
        with suppress(OSError):
            self._system.rmdir(remote)

    def _of(self, step: int) -> str:
        return f"{self._root}/{name_of(step)}"


def _open(url: str) -> tuple[Any, str]:
    from fsspec.core import url_to_fs

    system, root = url_to_fs(url)
    return system, root.rstrip("/")
