"""A cache of folders, each named by a hash of its spec, its inputs and the code that made it."""

import hashlib
import json
from collections.abc import Callable
from functools import cache
from importlib import metadata, resources
from pathlib import Path
from typing import Literal

from filelock import FileLock
from pydantic import ValidationError

from seatrial.core.files import folder_in_one_piece
from seatrial.core.spec import Record

MANIFEST_FILE = "manifest.json"


class Manifest(Record):
    format: Literal[1] = 1
    sizes: dict[str, int]


def key_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


@cache
def code_version(packages: tuple[str, ...], libraries: tuple[str, ...] = ()) -> str:
    """A hash of our packages' source and of the libraries' versions."""
    root = Path(str(resources.files("seatrial")))
    digest = hashlib.sha256()
    for package in packages:
        for source in sorted((root / package).rglob("*.py")):
            digest.update(source.read_bytes())
    return key_of(digest.hexdigest(), [metadata.version(library) for library in libraries])


class Store:
    def __init__(self, root: Path) -> None:
        self.root = root

    def find(self, kind: str, key: str) -> Path | None:
        """The entry's folder, if it is there and none of its files is missing or cut short."""
        folder = self.root / kind / key
        try:
            manifest = Manifest.model_validate_json((folder / MANIFEST_FILE).read_bytes())
            whole = all((folder / name).stat().st_size == n for name, n in manifest.sizes.items())
        except (OSError, ValidationError):
            return None
        return folder if whole else None

    def obtain(self, kind: str, key: str, build: Callable[[Path], None]) -> tuple[Path, bool]:
        """The entry's folder, and whether it was there already. `build` fills an empty folder."""
        folder = self.root / kind / key
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f".{key}.lock")):
            if self.find(kind, key):
                return folder, True
            with folder_in_one_piece(folder) as draft:
                build(draft)
                files = (path for path in draft.rglob("*") if path.is_file())
                sizes = {str(path.relative_to(draft)): path.stat().st_size for path in files}
                (draft / MANIFEST_FILE).write_text(Manifest(sizes=sizes).model_dump_json(), "utf-8")
        return folder, False
