"""Lists a corpus's files in a fixed order, gives each a domain, and divides them into shards."""

import os
import zipfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePosixPath
from unicodedata import normalize

import numpy as np

from seatrial.core.digests import digests_of
from seatrial.core.errors import BadInput
from seatrial.core.messages import tr
from seatrial.core.store import Store, key_of
from seatrial.core.writing import read_record
from seatrial.files.locations import is_visible, locate, name_in_zip
from seatrial.stages.data.account import ACCOUNT_FILE, Account
from seatrial.stages.data.documents import (
    COMPRESSIONS,
    KINDS,
    CorpusFile,
    Span,
    check_document_size,
    check_unpacking,
    document_bytes,
    is_tar_or_source,
    kind_of,
)
from seatrial.stages.data.portable import PORTABLE_FILE, damaged, is_portable
from seatrial.stages.data.readers.json_lines import is_indented
from seatrial.stages.data.streams import Opener, is_url, open_location

_STRAY_BYTES = 2**16
_TABLES = ("json", "csv", "parquet")

_HUB_FILES = [f"*.{ending}" for ending in (*KINDS, *COMPRESSIONS, "zip")]

SHARD_BYTES = 2**22
# Shards grow to four times that once there are 128, and further only to keep their number.
_ENOUGH_SHARDS, _MOST_SHARDS = 2**7, 2**15
_BYTES_A_READ = 2**18
_FILE_OVERHEAD_BYTES = 2**10


@dataclass(frozen=True)
class Corpus:
    files: list[CorpusFile]
    passed_over: list[str]
    """Files of other kinds."""

    @property
    def as_first_released(self) -> "Corpus":
        """That release passed over tar archives and source code."""
        return replace(self, files=[one for one in self.files if not is_tar_or_source(one.source)])


def find_corpora(places: Sequence[Path | str | None], exclude: Sequence[str] = ()) -> Corpus:
    """The later ones' sources begin with their folders' names, so that no two are the same."""
    if isinstance(first := places[0], Path) and is_portable(first):
        return _as_corpus(first)
    whole = find_corpus(places[0], exclude) if places[0] else Corpus([], [])
    for place in map(Path, filter(None, places[1:])):
        more = find_corpus(place, exclude)
        whole.files.extend(replace(one, source=f"{place.name}/{one.source}") for one in more.files)
        whole.passed_over.extend(more.passed_over)
    return whole


def _as_corpus(portable: Path) -> Corpus:
    """Prepared data has its account's domains, and its list of checksums stands for its files."""
    if not (account := read_record(portable / ACCOUNT_FILE, Account)):
        raise damaged(portable, ACCOUNT_FILE)
    checksums = str(portable / PORTABLE_FILE)
    return Corpus([CorpusFile(checksums, "", one.domain, 0) for one in account.domains], [])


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
        others = tr(" It has other files, such as {}.", passed_over[0]) if passed_over else ""
        raise BadInput(
            "data.path={} holds no documents.{} Add files such as .txt, .html, .jsonl or "
            ".parquet, in one subfolder a domain.",
            given,
            others,
        )
    with_documents = {file.domain for file in files if file.kind not in _TABLES}
    for number, file in enumerate(files):
        if file.kind in _TABLES and file.size < _STRAY_BYTES:
            is_stray = file.domain in with_documents or bool(with_documents and file.domain == top)
            files[number] = replace(file, is_stray=is_stray)
    return Corpus(files, passed_over)


def corpus_hash(corpus: Corpus, store: Store | None = None) -> str:
    """A hash of the names and contents. A file at a URL is known by its tag, size and date.

    The store remembers each file's, and one that has not changed is not read.
    """
    locations = list(dict.fromkeys(file.location for file in corpus.files))
    urls = [*filter(is_url, locations)]
    paths = {one: str(Path(one).absolute()) for one in locations if not is_url(one)}
    # Named by the files' folder, so that it outlasts one that is added or removed.
    top = Path(os.path.commonpath([os.path.dirname(one) for one in paths.values()] or ["/"]))  # noqa: PTH120
    try:
        with ThreadPoolExecutor(8) as pool:
            hashes = dict(zip(urls, pool.map(_version_of, urls), strict=True))
        hashes |= (store.digests if store else digests_of)(top, paths.values())
    except OSError as error:
        raise BadInput("{} cannot be read: {}.", error.filename, error.strerror) from None
    return key_of(
        [(f.source, f.domain, hashes[paths.get(f.location, f.location)]) for f in corpus.files]
    )


def _version_of(url: str) -> str:
    import fsspec

    system, path = fsspec.url_to_fs(url)
    facts = system.info(path)
    tags = ("etag", "md5hash", "blob_id", "last-modified", "lastmodified", "mtime", "created")
    return key_of(facts["size"], {k: str(v) for k, v in facts.items() if k.lower() in tags})


def listing_of(given: Path | str) -> tuple[str, list[tuple[str, str, int]]]:
    """The domain of files at the top, and each file's location, name and size."""
    if isinstance(given, str) and is_url(given):
        return _remote_listing(given)
    root = given if isinstance(given, Path) else locate(given, "data.path", _HUB_FILES, "dataset")
    if not root.exists():
        raise BadInput("data.path={} does not exist. Give a folder of documents.", root)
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
        raise BadInput("data.path={} cannot be listed: {}. Check the URL.", url, error) from None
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
        inside = normalize("NFC", name.partition("/")[2] if is_wrapped else name)
        return inside if is_alone and "/" in inside else f"{archive.source}/{inside}"

    return [
        replace(archive, source=source_of(n), size=entries[n].file_size, member=entries[n].filename)
        for n in names
    ]


def _in_order(names: list[str]) -> list[str]:
    """The visible entries, in the order that a folder would be walked."""
    paths = {name: PurePosixPath(normalize("NFC", name)) for name in names}
    visible = (name for name in names if all(map(is_visible, paths[name].parts)))
    return sorted(visible, key=lambda name: (paths[name].parts[:-1], paths[name].name))


def _walk(root: Path) -> Iterator[Path]:
    """A folder's visible files in a fixed order, following links but not cycles."""

    def refuse(error: OSError) -> None:
        raise BadInput("{} cannot be listed: {}.", error.filename, error.strerror)

    seen = set()
    for folder, subfolders, names in os.walk(root, onerror=refuse, followlinks=True):
        if (real := Path(folder).resolve()) in seen:
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(filter(is_visible, subfolders), key=_printable)
        visible = sorted(filter(is_visible, sorted(names)), key=_printable)
        yield from (Path(folder, name) for name in visible)


def _printable(name: str) -> str:
    """A zip made on Chinese Windows unpacks to names in GBK, and macOS decomposes accents."""

    def decoded(part: bytes) -> str:
        try:
            return part.decode()
        except UnicodeDecodeError:
            return part.decode("gb18030", "backslashreplace")

    return normalize("NFC", "/".join(map(decoded, os.fsencode(name).split(b"/"))))


def shards_of(files: list[CorpusFile]) -> list[list[CorpusFile]]:
    total = sum(file.size for file in files)
    size = max(SHARD_BYTES, min(4 * SHARD_BYTES, total // _ENOUGH_SHARDS), total // _MOST_SHARDS)
    large = [file for file in files if file.size > 2 * size]
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        parts = dict(zip(large, pool.map(partial(_parts, size=size), large), strict=True))
    shards: list[list[CorpusFile]] = []
    filled = size
    for file in files:
        for part in parts.get(file, [file]):
            if filled >= size or file in parts:
                shards.append([])
                filled = 0
            shards[-1].append(part)
            filled += size if part.span else part.size + _FILE_OVERHEAD_BYTES
    return shards


def size_of(file: CorpusFile) -> int:
    """The bytes of a file that one shard reads. Parquet's parts are all about a shard's size."""
    if not file.span:
        return file.size
    return file.span.stop - file.span.start if file.span.encoding else SHARD_BYTES


def _parts(file: CorpusFile, size: int) -> list[CorpusFile]:
    """Only JSON lines and Parquet can be entered in the middle, and only when they are unpacked."""
    splitters = {"json_lines": _line_spans, "parquet": _group_spans}
    if file.kind in splitters and not (file.compression or file.member):
        # A file that cannot be split is read whole, and its reader says what is wrong with it.
        with suppress(OSError, ValueError), closing(Opener()) as opener:
            spans = splitters[file.kind](file, opener, size)
            return [replace(file, span=span) for span in spans] or [file]
    return [file]


def _line_spans(file: CorpusFile, opener: Opener, size: int) -> Iterator[Span]:
    encoding = opener.encoding(file)
    if encoding.replace("_", "-").startswith(("utf-16", "utf-32")) or is_indented(file, opener):
        return
    start, line = 0, 1
    with opener.binary(file) as opened:
        while True:
            length = lines = 0
            while length < size and (chunk := opened.read(min(_BYTES_A_READ, size - length))):
                length += len(chunk)
                # Ten times as fast as `count`, and other threads run meanwhile.
                lines += int(np.count_nonzero(np.frombuffer(chunk, np.uint8) == ord("\n")))
            if not length:
                return
            rest = opened.readline(4 * document_bytes())
            yield Span(start, start := start + length + len(rest), line, encoding)
            line += lines + rest.endswith(b"\n")


def _group_spans(file: CorpusFile, opener: Opener, size: int) -> Iterator[Span]:
    import pyarrow.parquet as pq

    with opener.binary(file) as opened:
        facts = pq.read_metadata(opened)
    step, row = max(1, facts.num_row_groups * size // file.size), 1
    for start in range(0, facts.num_row_groups, step):
        yield (span := Span(start, min(start + step, facts.num_row_groups), row))
        row += sum(facts.row_group(group).num_rows for group in range(start, span.stop))
