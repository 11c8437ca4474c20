"""A tar archive, read from front to back: a compressed one cannot be entered in the middle."""

import shutil
import tarfile
import tempfile
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import PurePosixPath

from seatrial.files.locations import is_visible
from seatrial.stages.data.documents import CorpusFile, Document, Note, Unreadable, check_unpacking
from seatrial.stages.data.streams import Opener

_STRAY_BYTES = 2**16


def documents_in_tar(
    file: CorpusFile, opener: Opener, read: Callable[[CorpusFile], Iterator[Document]]
) -> Iterator[Document]:
    """Each is held back until the next, so that the last can note the files that were not read."""
    others: list[str] = []
    latest = None
    for doc in _documents(file, opener, read, others):
        yield from [latest] if latest else []
        latest = doc
    if latest is None:
        raise Unreadable("it holds no documents")
    notes = (Note("archived_files", others[0], len(others)),) if others else ()
    yield replace(latest, notes=latest.notes + notes)


def _documents(
    file: CorpusFile,
    opener: Opener,
    read: Callable[[CorpusFile], Iterator[Document]],
    others: list[str],
) -> Iterator[Document]:
    try:
        for member in _members(file, opener, others):
            yield from read(member)
    except (tarfile.TarError, Unreadable) as error:
        yield Document(file.source, file.domain, "", "unreadable", str(error))


def _members(file: CorpusFile, opener: Opener, others: list[str]) -> Iterator[CorpusFile]:
    """Each is copied to a temporary file, since readers go over a file more than once."""
    with opener.binary(file) as opened, tarfile.open(None, "r|", opened, encoding="utf-8") as tar:
        unpacked = 0  # a sparse file takes no room in the archive
        for entry in tar:
            name = entry.name.encode(errors="surrogateescape").decode(errors="backslashreplace")
            path = PurePosixPath(unicodedata.normalize("NFC", name))
            if entry.isdir() or not all(is_visible(x) or x == ".." for x in path.parts):
                continue
            member = CorpusFile("", f"{file.source}/{path}", file.domain, entry.size)
            if member.kind in (None, "tar") or not entry.isfile():
                others.append(str(path))
                continue
            check_unpacking(file.source, file.size, unpacked := unpacked + entry.size)
            is_stray = member.kind in ("json", "csv") and entry.size < _STRAY_BYTES
            with tempfile.NamedTemporaryFile() as copy:
                shutil.copyfileobj(tar.extractfile(entry), copy)  # type: ignore[arg-type]
                copy.flush()
                yield replace(member, location=copy.name, encoding=file.encoding, is_stray=is_stray)
