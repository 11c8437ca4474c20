"""A shared folder on which each host sees the others' writes late, even those that were synced.

Run as a script, it serves it through FUSE: MOUNT/N is host N's view of BACKING.
"""

import errno
import os
import shlex
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import pytest

from rig.cli import environment, wait_for

_STAT = ("st_mode", "st_nlink", "st_uid", "st_gid", "st_size", "st_atime", "st_mtime", "st_ctime")


@contextmanager
def slow_files(folder, lag_seconds):
    """Gives the launcher's view, and for a host's number the shell line that mounts its own."""
    if os.geteuid() or not (Path("/dev/fuse").exists() and shutil.which("fusermount3")):
        pytest.skip("the slow file system needs root and FUSE: apt-get install fuse3")
    backing, views, shared = (folder / name for name in ("backing", "views", "shared"))
    for one in (backing, views, shared):
        one.mkdir(parents=True)
    command = [sys.executable, __file__, backing, views, str(lag_seconds)]
    paths = os.pathsep.join([str(Path(__file__).parents[1]), os.getenv("PYTHONPATH", "")])
    server = subprocess.Popen(command, env=environment(PYTHONPATH=paths), start_new_session=True)
    try:
        wait_for(lambda: views.is_mount() or server.poll() is not None)
        subprocess.run(["mount", "--bind", views / "0", shared], check=True)
        yield shared, lambda host: shlex.join(["mount", "--bind", f"{views}/{host}", str(shared)])
    finally:
        subprocess.run(["umount", "--lazy", "--quiet", shared, views])
        server.kill()
        server.wait()


class _Views:
    use_ns = False

    def __init__(self, backing, lag_seconds):
        self._backing, self._lag = backing, lag_seconds
        self._made = {}  # by folder and name: the hosts that made it, and when the first did
        self._growth = defaultdict(list)  # by file: each write's host, time and the size before

    def _split(self, path):
        host, _, rest = path[1:].partition("/")
        return host, self._backing / rest

    def _is_hidden(self, host, real):
        hosts, at = self._made.get((real.parent.stat().st_ino, real.name), ({host}, 0))
        return host not in hosts and time.monotonic() < at + self._lag

    def _make(self, host, real, is_new=True):
        key = real.parent.stat().st_ino, real.name
        if is_new or key not in self._made:
            self._made[key] = set(), time.monotonic()
        self._made[key][0].add(host)

    def _size(self, host, status):
        writes = self._growth[status.st_ino]
        while writes and writes[0][1] + self._lag < time.monotonic():
            del writes[0]
        return next((size for writer, _, size in writes if writer != host), status.st_size)

    def getattr(self, path, fh=None):
        host, real = self._split(path)
        if not fh and self._is_hidden(host, real):
            raise OSError(errno.ENOENT, "")
        status = os.fstat(fh) if fh else real.lstat()  # as on NFS, an open file outlives its name
        return {key: getattr(status, key) for key in _STAT} | {"st_size": self._size(host, status)}

    def readdir(self, path, fh):
        host, real = self._split(path)
        return [".", "..", *(x.name for x in real.iterdir() if not self._is_hidden(host, x))]

    def mkdir(self, path, mode):
        host, real = self._split(path)
        self._make(host, real, not real.exists())
        real.mkdir(mode, exist_ok=True)
        return 0

    def create(self, path, mode, flags):
        host, real = self._split(path)
        self._make(host, real, is_new := not real.exists())
        descriptor = os.open(real, flags | os.O_CREAT, mode)
        if is_new:
            self._growth.pop(os.fstat(descriptor).st_ino, None)
        return descriptor

    def open(self, path, flags):
        return os.open(self._split(path)[1], flags)

    def read(self, path, size, offset, fh):
        return os.pread(fh, size, offset)

    def write(self, path, data, offset, fh):
        status = os.fstat(fh)
        self._growth[status.st_ino].append((self._split(path)[0], time.monotonic(), status.st_size))
        return os.pwrite(fh, data, offset)

    def release(self, path, fh):
        return os.close(fh) or 0

    def rename(self, old, new):
        host, real = self._split(new)
        self._split(old)[1].rename(real)
        return self._make(host, real) or 0

    def truncate(self, path, length, fh=None):
        return os.truncate(self._split(path)[1], length) or 0

    def chmod(self, path, mode):
        return self._split(path)[1].chmod(mode) or 0

    def utimens(self, path, times=None):
        return os.utime(self._split(path)[1], times) or 0

    def symlink(self, name, target):
        return self._split(name)[1].symlink_to(target) or 0

    def readlink(self, path):
        return str(self._split(path)[1].readlink())

    def unlink(self, path):
        return self._split(path)[1].unlink() or 0

    def rmdir(self, path):
        return shutil.rmtree(self._split(path)[1]) or 0


if __name__ == "__main__":
    from mfusepy import FUSE

    backing, views, lag = sys.argv[1:]
    uncached = dict.fromkeys(("attr_timeout", "entry_timeout", "negative_timeout"), 0)
    FUSE(_Views(Path(backing), float(lag)), views, foreground=True, nothreads=True, **uncached)
