"""Finds an exam's files, by split and subject: in a folder or a zip, or on the hub."""

import os
import re
import shutil
import zipfile
import zlib
from collections import defaultdict
from pathlib import Path, PurePosixPath

from seatrial.core.errors import BadInput
from seatrial.core.messages import tr
from seatrial.core.store import Store, key_of
from seatrial.core.writing import sha256_of
from seatrial.files.audit import Audit
from seatrial.files.locations import is_visible, locate, name_in_zip
from seatrial.files.tables import TABLE_SUFFIXES, check_unpacked_size, table_suffix

MAPPING_FILE = "subject_mapping.json"
MAPPING_FILES = (MAPPING_FILE, "mapping.json")
MAX_FILES = 20_000
_MAX_DEPTH = 4
USUAL_SPLITS = ("dev", "val", "test", "train")
SHARD = re.compile(r"-\d+-of-\d+.*")
# On the hub, MMLU repeats every subject in the first, and has other exams in the second.
_NOT_SUBJECTS = ("all", "auxiliary_train")
_SUFFIXES = (*TABLE_SUFFIXES, ".txt")
# What comes with an exam and holds no questions.
_BESIDE_AN_EXAM = re.compile(
    r"(readme|licen[cs]e|notice|citation|changelog)\b.*|.+\.(py|sh|lock|ya?ml|cff)"
    r"|(subject_)?mapping\.json|dataset_(infos?|dict)\.json|state\.json|submission\w*\.json"
    r"|possibly_contaminated_urls\.txt|thumbs\.db|desktop\.ini",
    re.IGNORECASE,
)
# As Windows, macOS, Drive and browsers name a copy.
_COPY = re.compile(
    r"^(copy of |副本[ _]?|复件 ?)|[ _-]{0,3}的?(副本|拷贝|複本|复件|备份) ?\d{0,3}"
    r"|([ -]{1,3}copy|[ _.-]{1,3}(copy$|bak|backup))\b ?\d{0,3}"
    r"| ?[(（](\d{1,3}|(another )?copy ?\d{0,3})[)）]"
)

Files = dict[str, dict[str, list[Path]]]
"""By split, then by subject. Those whose path names no split are under an empty one."""


def local_copy(given: str, store: Store) -> Path:
    """The exam as a local folder or table, downloaded or unpacked if need be."""
    patterns = [f"*{suffix}{gz}" for suffix in (*TABLE_SUFFIXES, ".zip") for gz in ("", ".gz")]
    path = locate(given, "eval.path", patterns, "dataset")
    if path.is_dir() and len(archives := list(path.glob("*.zip"))) == 1:
        has_tables = any(table_suffix(file) != ".txt" for file in tables_in(path))
        path = path if has_tables else archives[0]
    if path.suffix.lower() != ".zip" or path.is_dir():
        return path
    # LLaMA-Factory keeps the subjects' names beside the archive.
    beside = [file for name in MAPPING_FILES if (file := path.parent / name).is_file()]

    def unpack(folder: Path) -> None:
        _unpack(path, folder)
        for file in beside:
            if not (copy := folder / path.stem / file.name).exists():
                shutil.copyfile(file, copy)

    key = key_of([*map(sha256_of, [path, *beside])], path.name, _SUFFIXES)
    return store.obtain("exams", key, unpack)[0] / path.stem


def tables_in(folder: Path) -> list[Path]:
    return [file for file in _contents(folder) if table_suffix(file) in _SUFFIXES]


def stem_of(file: Path) -> str:
    return Path(file.name.lower().removesuffix(".gz")).stem


def _contents(folder: Path) -> list[Path]:
    return [file for file in files_in(folder) if not _BESIDE_AN_EXAM.fullmatch(file.name)]


def files_in(folder: Path) -> list[Path]:
    found: list[Path] = []
    for root, folders, names in os.walk(folder, followlinks=True):
        is_deepest = len(Path(root).relative_to(folder).parts) >= _MAX_DEPTH
        folders[:] = [] if is_deepest else sorted(filter(is_visible, folders))
        found += [Path(root, name) for name in sorted(filter(is_visible, names))]
        if len(found) > MAX_FILES:
            raise BadInput(
                "eval.path={} has over {:,} files. Give the exam's own folder.", folder, MAX_FILES
            )
    return found


def by_split(folder: Path, asked: str, audit: Audit | None = None) -> Files:
    """`SPLIT/SUBJECT[_SPLIT]`, else `SUBJECT/SPLIT[-00000-of-00001]` or `SUBJECT_SPLIT`."""
    audit = audit or Audit()
    known, files = {*USUAL_SPLITS, asked}, defaultdict[str, dict[str, list[Path]]](dict)
    tables = _without_copies(tables_in(folder), known - {asked, "dev"}, audit)
    with_folder = known & {split_named(file.parent.name) for file, _ in tables}
    with_csv = {file.parent for file, _ in tables if table_suffix(file) == ".csv"}
    for file, name in tables:
        stem, parent = SHARD.sub("", name), file.parent.name.lower()
        subject, _, ending = stem.rpartition("_")
        if in_its_folder := (split := split_named(parent)) in known:
            subject = subject if subject and split_named(ending) == split else stem
        elif (split := split_named(stem)) in known:
            subject = parent
            if subject in _NOT_SUBJECTS and file.parent != folder:
                continue
        elif not (subject and (split := split_named(ending)) in known):
            split, subject = "", stem
        if split in with_folder and not in_its_folder:
            if split == asked:
                note_aside(file, audit)
        elif table_suffix(file) == ".json" and file.parent in with_csv and not _is_list(file):
            note_aside(file, audit)
        else:
            files[split].setdefault(subject, []).append(file)
    sat = files.get(asked) or files.get("", {})
    homes = {file.parent for own in sat.values() for file in own}
    for file in _contents(folder):
        if table_suffix(file) not in _SUFFIXES and file.parent in homes:
            note_unread(tr("{}: {}", file, tr("save it as CSV or .xlsx")), audit)
    return files


def note_aside(file: Path, audit: Audit) -> None:
    audit.note("left_out", "other_files", tr("files that are no part of the split"), file)


def note_unread(example: object, audit: Audit) -> None:
    audit.note("left_out", "unread_files", tr("files that cannot be read as tables"), example)


def note_leaked(example: object, audit: Audit) -> None:
    audit.note("left_out", "leaked_examples", tr("examples that are questions too"), example)


def note_few_examples(example: object, audit: Audit) -> None:
    audit.note("changed", "few_examples", tr("subjects with fewer examples than asked"), example)


def add_entries(source: Audit, audit: Audit, of_examples: bool = False) -> None:
    """The examples' are kept apart, since a lost example shrinks no exam."""
    for name, entry in source.entries.items():
        ending, what = name.partition("/")[2], entry.what
        if of_examples:
            ending, what = f"examples_{ending}", tr("{}, among the examples", what)
        for n, example in enumerate(entry.examples):
            audit.note(entry.action, ending, what, example, 0 if n else entry.count)


def _is_list(file: Path) -> bool:
    """Beside CSV files, other JSON is their description."""
    with file.open("rb") as opened:
        head = opened.read(2**16).lstrip(b"\xef\xbb\xbf \t\r\n")
    return bool(re.match(rb"\[\s*\{|\{.*\}\r?\n\{", head))


def _without_copies(tables: list[Path], unasked: set[str], audit: Audit) -> list[tuple[Path, str]]:
    """Each with its name, less what marks a copy. Numbered files with no original are parts."""
    groups = defaultdict(list)
    for file in tables:
        groups[file.parent, _COPY.sub("", stem_of(file)) or stem_of(file)].append(file)
    kept = []
    for (parent, name), files in groups.items():
        originals = [file for file in files if stem_of(file) == name]
        if not originals and len({*map(sha256_of, files)}) > 1:
            kept += [(file, stem_of(file)) for file in files]
            continue
        originals = originals or files[:1]
        kept += [(file, name) for file in originals]
        if not unasked.isdisjoint(map(split_named, (parent.name, name.rpartition("_")[2]))):
            continue
        for copy in (file for file in files if file not in originals):
            if sha256_of(copy) in map(sha256_of, originals):
                audit.note("left_out", "copies", tr("copies of a file"), copy)
            else:
                what = tr("files that are named as copies, but differ from the original")
                audit.note("left_out", "changed_copies", what, copy)
    return kept


def one_copy(files: list[Path], subject: str, audit: Audit | None = None) -> list[Path]:
    """A subject's file, or its shards. A CSV wins over what it may have been saved from."""
    kept = [file for file in files if table_suffix(file) == ".csv"]
    kept = kept or [file for file in files if table_suffix(file) != ".txt"] or files
    for file in (file for file in files if file not in kept):
        what = tr("files whose subject was read from another")
        (audit or Audit()).note("left_out", "other_forms", what, file)
    copies = {(file.parent, SHARD.sub("", file.stem), file.suffix): file for file in kept}
    if len(copies) > 1:
        first, second, *_ = copies.values()
        raise BadInput("{} and {} both hold {}. Remove one.", first, second, subject)
    return kept


def split_named(name: str) -> str:
    return "val" if name.lower() in ("validation", "valid") else name.lower()


def _unpack(path: Path, folder: Path) -> None:
    (folder / path.stem).mkdir()
    try:
        with zipfile.ZipFile(path) as archive:
            entries = [entry for entry in archive.infolist() if not entry.is_dir()]
            check_unpacked_size(path, sum(entry.file_size for entry in entries))
            if len(entries) > MAX_FILES:
                raise BadInput(
                    "{} has over {:,} files. Give the exam's own archive.", path, MAX_FILES
                )
            for entry in entries:
                parts = [
                    part
                    for part in PurePosixPath(name_in_zip(entry)).parts
                    if part not in ("/", "..")
                ]
                target = folder.joinpath(path.stem, *parts)
                target.parent.mkdir(parents=True, exist_ok=True)
                target.touch()  # so that one that is no table is named as left out
                if table_suffix(target) in _SUFFIXES:
                    with archive.open(entry) as source, target.open("wb") as file:
                        shutil.copyfileobj(source, file)
    except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError, OSError) as error:
        raise BadInput(
            "{} cannot be unpacked: {}. Unpack it, and give the folder.", path, error
        ) from None
