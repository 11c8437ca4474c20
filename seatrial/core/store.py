"""A cache of folders, each named by a hash of its spec, its inputs and the code that made it."""

import hashlib
import json
import re
import time
from collections.abc import Callable, Collection
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Literal

from filelock import FileLock
from pydantic import ValidationError

from seatrial.core.digests import TICK_NS, digests_of
from seatrial.core.installed import version_of
from seatrial.core.messages import tr
from seatrial.core.spec import Record
from seatrial.core.updates import Notice, Sink, ignore
from seatrial.core.writing import folder_in_one_piece

MANIFEST_FILE = "manifest.json"
RECHECKED_BYTES = 2**28
"""So much of an entry is read before each use, even if it seems unchanged."""
_OUR_IMPORT = re.compile(r"^ *from (seatrial[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


class Manifest(Record):
    format: Literal[1] = 1
    sizes: dict[str, int]
    sha256: dict[str, str] | None = None
    """The first release wrote none."""


def key_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


@cache
def code_version(roots: tuple[str, ...], libraries: tuple[str, ...] = ()) -> str:
    """A hash of these modules or packages, of all of ours that they import, and of the libraries.

    It follows imports so that moved code stays in the hash. A root that is gone raises.
    """
    waiting, sources = [file for root in roots for file in _files_of(root)], {}
    while waiting:
        if (file := waiting.pop()) not in sources:
            sources[file] = file.read_text("utf-8")
            for package, names in _OUR_IMPORT.findall(sources[file]):
                modules = (f"{package}.{name}" for name in re.findall(r"\w+", names))
                waiting += [_file_of(package), *filter(Path.exists, map(_file_of, modules))]
    return with_libraries(key_of(sorted(sources.values())), libraries)


def _files_of(root: str) -> list[Path]:
    if not (file := _file_of(root)).exists():
        raise ModuleNotFoundError(f"{root} has moved, and a cache's key still names it")
    return [*file.parent.rglob("*.py")] if file.stem == "__init__" else [file]


def _file_of(module: str) -> Path:
    path = Path(str(resources.files("seatrial"))).joinpath(*module.split(".")[1:])
    return path / "__init__.py" if (path / "__init__.py").exists() else path.with_suffix(".py")


def with_libraries(source_hash: str, libraries: tuple[str, ...]) -> str:
    return key_of(source_hash, [version_of(library) for library in libraries])


class Store:
    def __init__(self, root: Path) -> None:
        self.root = root

    def digests(self, folder: Path, names: Collection[str]) -> dict[str, str]:
        """Files' SHA-256. One that has not changed since it was last hashed is not read."""
        return digests_of(folder, names, self._memory_of(folder))

    def checked_digests(self, folder: Path, names: Collection[str]) -> dict[str, str]:
        """The same, but a sample of the unchanged files is read too: all, if they are small."""
        return digests_of(folder, names, self._memory_of(folder), RECHECKED_BYTES)

    def _memory_of(self, folder: Path) -> Path:
        return self.root / "digests" / f"{key_of(str(folder.resolve()))}.json"

    def find(
        self, kind: str, key: str, is_whole: Callable[[Path], bool] = lambda _: False
    ) -> Path | None:
        """The entry's folder, if it is there and each of its files is as it was written.

        `is_whole` is asked about an entry without checksums.
        """
        folder = self.root / kind / key
        try:
            manifest = Manifest.model_validate_json((folder / MANIFEST_FILE).read_bytes())
            whole = all((folder / name).stat().st_size == n for name, n in manifest.sizes.items())
            if manifest.sha256 is None:
                whole = whole and is_whole(folder)
            else:
                whole = whole and self._digests_of_entry(folder, manifest.sizes) == manifest.sha256
        except (OSError, ValidationError):
            return None
        return folder if whole else None

    def _digests_of_entry(self, folder: Path, sizes: dict[str, int]) -> dict[str, str]:
        is_small = sum(sizes.values()) <= RECHECKED_BYTES
        return (digests_of if is_small else self.checked_digests)(folder, sizes)

    def obtain(
        self, kind: str, key: str, build: Callable[[Path], None], sink: Sink = ignore
    ) -> tuple[Path, bool]:
        """The entry's folder, and whether it was there already. `build` fills an empty folder."""
        folder = self.root / kind / key
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f".{key}.lock")):
            if self.find(kind, key):
                return folder, True
            if folder.exists():
                sink(Notice(tr("The store's copy in {} was damaged, and is made again.", folder)))
            with folder_in_one_piece(folder) as draft:
                build(draft)
                files = (path for path in draft.rglob("*") if path.is_file())
                sizes = {str(path.relative_to(draft)): path.stat().st_size for path in files}
                memory = self._memory_of(folder) if sum(sizes.values()) > RECHECKED_BYTES else None
                time.sleep(TICK_NS / 1e9 if memory else 0)  # or the latest would not be remembered
                manifest = Manifest(sizes=sizes, sha256=digests_of(draft, sizes, memory))
                (draft / MANIFEST_FILE).write_text(manifest.model_dump_json(), "utf-8")
        return folder, False
