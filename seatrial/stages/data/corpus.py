"""A corpus: the files that hold documents, their domains, and a hash of them all."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

from seatrial.core.errors import BadInput
from seatrial.core.files import sha256_of
from seatrial.core.store import key_of
from seatrial.stages.data.documents import CorpusFile
from seatrial.stages.data.limits import check_document_size
from seatrial.stages.data.listing import listing_of, members_of
from seatrial.stages.data.streams import is_url

_STRAY_BYTES = 2**16
_TABLES = ("json", "csv", "parquet")


@dataclass(frozen=True)
class Corpus:
    files: list[CorpusFile]
    passed_over: list[str]
    """Files of other kinds."""


def find_corpora(places: Sequence[Path | str | None], exclude: Sequence[str] = ()) -> Corpus:
    """The later ones' sources begin with their folders' names, so that no two are the same."""
    whole = find_corpus(places[0], exclude) if places[0] else Corpus([], [])
    for place in map(Path, filter(None, places[1:])):
        more = find_corpus(place, exclude)
        whole.files.extend(replace(one, source=f"{place.name}/{one.source}") for one in more.files)
        whole.passed_over.extend(more.passed_over)
    return whole


def find_corpus(given: Path | str, exclude: Sequence[str] = ()) -> Corpus:
    top, found = listing_of(given)
    files, passed_over = [], []
    for location, name, size in found:
        is_alone = len(found) == 1 and "/" not in name
        file = CorpusFile(location, name, "", size)
        for one in members_of(file, is_alone) if name.lower().endswith(".zip") else [file]:
            if any(fnmatchcase(one.source, pattern) for pattern in exclude):
                continue
            first, slash, _ = one.source.partition("/")
            if one.kind is None and not one.source.lower().endswith(".zip"):
                passed_over.append(one.source)
            else:
                files.append(replace(one, domain=first.removesuffix(".zip") if slash else top))
            if one.kind in ("plain", "html", "docx"):
                check_document_size(one.source, one.size)
    if not any(file.size for file in files):
        others = f" It has other files, such as {passed_over[0]}." if passed_over else ""
        raise BadInput(
            f"data.path={given} holds no documents.{others} "
            "Add files such as .txt, .html, .jsonl or .parquet, in one subfolder a domain."
        )
    with_documents = {file.domain for file in files if file.kind not in _TABLES}
    for number, file in enumerate(files):
        if file.kind in _TABLES and file.size < _STRAY_BYTES:
            is_stray = file.domain in with_documents or bool(with_documents and file.domain == top)
            files[number] = replace(file, is_stray=is_stray)
    return Corpus(files, passed_over)


def corpus_hash(corpus: Corpus) -> str:
    """Of the names and contents. A file at a URL is known by its server's tag, size and date."""
    locations = list(dict.fromkeys(file.location for file in corpus.files))
    try:
        with ThreadPoolExecutor(8) as pool:
            hashes = dict(zip(locations, pool.map(_version_of, locations), strict=True))
    except OSError as error:
        raise BadInput(f"{error.filename} cannot be read: {error.strerror}.") from None
    return key_of([(file.source, file.domain, hashes[file.location]) for file in corpus.files])


def _version_of(location: str) -> str:
    if is_url(location):
        import fsspec

        system, path = fsspec.url_to_fs(location)
        facts = system.info(path)
        tags = ("etag", "md5hash", "blob_id", "last-modified", "lastmodified", "mtime", "created")
        return key_of(facts["size"], {k: str(v) for k, v in facts.items() if k.lower() in tags})
    status = (path := Path(location)).stat()
    return _hashed(path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@cache
def _hashed(path: Path, _status: tuple[int, ...]) -> str:
    """A trial asks several times."""
    return sha256_of(path)
