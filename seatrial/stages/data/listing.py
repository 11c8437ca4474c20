"""Lists the files in a folder, in a zip, at a URL or on the hub, in one fixed order."""

import os
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath

from seatrial.core.archives import is_visible, name_in_zip
from seatrial.core.errors import BadInput
from seatrial.stages.data.documents import COMPRESSIONS, KINDS, CorpusFile, kind_of
from seatrial.stages.data.limits import check_unpacking
from seatrial.stages.data.streams import is_url, open_location
from seatrial.stages.hub import locate

_HUB_FILES = [f"*.{ending}" for ending in (*KINDS, *COMPRESSIONS, "zip")]


def listing_of(given: Path | str) -> tuple[str, list[tuple[str, str, int]]]:
    """The domain of files at the top, and each file's location, name and size."""
    if isinstance(given, str) and is_url(given):
        return _remote_listing(given)
    root = given if isinstance(given, Path) else locate(given, "data.path", _HUB_FILES, "dataset")
    if not root.exists():
        raise BadInput(f"data.path={root} does not exist. Give a folder of documents.")
    top = root if root.is_dir() else root.parent
    found = [
        (str(path), _printable(str(path.relative_to(top))), path.stat().st_size)
        for path in (_walk(root) if root.is_dir() else [root])
        if path.is_file()
    ]
    if isinstance(given, str):  # a data set's card is no document of it
        return given.rpartition("/")[2], [one for one in found if one[1] != "README.md"]
    return _printable(top.resolve().name), found


def _remote_listing(url: str) -> tuple[str, list[tuple[str, str, int]]]:
    import fsspec

    try:
        system, root = fsspec.url_to_fs(url)
        root = root.rstrip("/")
        if kind_of(root) or root.lower().endswith(".zip"):
            folder, name = root.split("/")[-2:]
            return folder, [(url, name, system.size(root) or 1)]
        found = system.find(root, detail=True)
    except Exception as error:  # each file system has its own
        raise BadInput(f"data.path={url} cannot be listed: {error}. Check the URL.") from None
    names = {path.removeprefix(f"{root}/"): facts["size"] or 1 for path, facts in found.items()}
    return root.rpartition("/")[2], [
        (f"{url.rstrip('/')}/{name}", name, names[name]) for name in _in_order(list(names))
    ]


def members_of(archive: CorpusFile, is_alone: bool) -> list[CorpusFile]:
    """A zip that is the whole corpus stands for its folder. A broken one is left to its reader."""
    try:
        with open_location(archive.location) as opened, zipfile.ZipFile(opened) as zipped:
            entries = {name_in_zip(one): one for one in zipped.infolist() if not one.is_dir()}
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError):
        return [archive]
    check_unpacking(archive.source, archive.size, sum(one.file_size for one in entries.values()))
    names = _in_order(list(entries))
    tops = {name.partition("/")[0] for name in names}
    is_wrapped = is_alone and len(tops) == 1 and any(name.count("/") > 1 for name in names)

    def source_of(name: str) -> str:
        inside = name.partition("/")[2] if is_wrapped else name
        return inside if is_alone and "/" in inside else f"{archive.source}/{inside}"

    return [
        replace(archive, source=source_of(n), size=entries[n].file_size, member=entries[n].filename)
        for n in names
    ]


def _in_order(names: list[str]) -> list[str]:
    """Those that are not hidden, as a folder would be walked."""
    paths = {name: PurePosixPath(name) for name in names}
    visible = (name for name in names if all(map(is_visible, paths[name].parts)))
    return sorted(visible, key=lambda name: (paths[name].parts[:-1], paths[name].name))


def _walk(root: Path) -> Iterator[Path]:
    """In a fixed order, through links but not round in circles, leaving out hidden files."""

    def refuse(error: OSError) -> None:
        raise BadInput(f"{error.filename} cannot be listed: {error.strerror}.")

    seen = set()
    for folder, subfolders, names in os.walk(root, onerror=refuse, followlinks=True):
        if (real := Path(folder).resolve()) in seen:
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(filter(is_visible, subfolders))
        yield from (Path(folder, name) for name in sorted(filter(is_visible, names)))


def _printable(name: str) -> str:
    """A zip made on Chinese Windows unpacks to names in GBK."""

    def decoded(part: bytes) -> str:
        try:
            return part.decode()
        except UnicodeDecodeError:
            return part.decode("gb18030", "backslashreplace")

    return "/".join(map(decoded, os.fsencode(name).split(b"/")))
