"""Files' SHA-256, remembered between commands so that unchanged files are not read again."""

import json
import os
import random
import time
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from seatrial.core.writing import sha256_of, write_atomically

# A file system's clock moves in ticks, of two seconds on some that keep only whole ones.
TICK_NS, _COARSE_TICK_NS = 50 * 10**6, 2 * 10**9
_THREADS = 8

Status = tuple[int, int, int, int]
"""Size, mtime, ctime and inode. No program can write to a file and keep its ctime."""


def digests_of(
    folder: Path, names: Collection[str], memory: Path | None = None, recheck_bytes: int = 0
) -> dict[str, str]:
    """By name. `memory` is a file that keeps them, and it may be lost or unwritable.

    A disk's own faults change no status, so `recheck_bytes` of files, drawn anew each time, are
    read whatever is remembered.
    """
    before, began = _recalled(memory), time.time_ns()
    with ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1)) as pool:
        statuses = {name: _status_of(folder / name) for name in names}
        known = {n: before[n][1] for n in names if n in before and before[n][0] == statuses[n]}
        for name in random.Random().sample([*known], len(known) if recheck_bytes else 0):
            if recheck_bytes > 0:
                recheck_bytes -= statuses[name][0]
                del known[name]
        new = [name for name in statuses if name not in known]
        known |= zip(new, pool.map(sha256_of, (folder / name for name in new)), strict=True)
    kept = {n: (status, known[n]) for n, status in statuses.items() if _is_settled(status, began)}
    if memory and kept != before:
        with suppress(OSError):
            write_atomically(memory, json.dumps(kept))
    return {name: known[name] for name in names}


def _status_of(path: Path) -> Status:
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def _is_settled(status: Status, began: int) -> bool:
    """Git's rule for racy files: one written in this tick may change again and keep its status."""
    changed = status[2]
    return began - changed >= (TICK_NS if changed % 10**9 else _COARSE_TICK_NS)


def _recalled(memory: Path | None) -> dict[str, tuple[Status, str]]:
    if memory:
        with suppress(OSError, ValueError, TypeError, AttributeError):
            entries = json.loads(memory.read_bytes()).items()
            return {name: (tuple(status), digest) for name, (status, digest) in entries}
    return {}
