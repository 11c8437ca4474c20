"""A pack's checksums and its archive."""

import hashlib
import os
import re
import shutil
import stat
import tempfile
import unicodedata
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path, PurePosixPath

from seatrial.core.errors import BadInput, first_line
from seatrial.core.messages import tr
from seatrial.core.results import REPORT_FILE
from seatrial.core.writing import draft_of, sha256_of
from seatrial.stages.acceptance.evidence import is_inside
from seatrial.stages.acceptance.record import AGENDA_FILE

CHECKSUM_FILE = "SHA256SUMS"
SIGNATURES_FOLDER = "signatures"
MOST_UNPACKED_GIB = 16
MOST_FILES = 100_000

_MOST_LINE_BYTES = 1024
_LITTER = re.compile(r"__MACOSX(/.*)?|(.*/)?(\.DS_Store|Thumbs\.db|desktop\.ini|\._[^/]*)")
_SIGNATURE = re.compile(rf"{SIGNATURES_FOLDER}/[\w-]+\.sig", re.ASCII)
_LINE = re.compile(r"([0-9a-f]{64})  (.+)")
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError)


@dataclass
class Contents:
    """What a folder holds, by path from it. No link is followed."""

    files: list[str] = field(default_factory=list)
    """Without the checksum file and the signatures."""
    signatures: list[str] = field(default_factory=list)
    irregular: list[str] = field(default_factory=list)
    """Links, pipes and devices."""
    empty_folders: list[str] = field(default_factory=list)
    litter: list[str] = field(default_factory=list)
    """What a file manager has dropped in."""

    @classmethod
    def of(cls, folder: Path) -> "Contents":
        found, waiting = cls(), [folder]
        while waiting:
            paths = list((parent := waiting.pop()).iterdir())
            if not paths and parent not in (folder, folder / SIGNATURES_FOLDER):
                found.empty_folders.append(parent.relative_to(folder).as_posix())
            for path in paths:
                name, mode = path.relative_to(folder).as_posix(), path.lstat().st_mode
                if stat.S_ISDIR(mode) and name != "__MACOSX":
                    waiting.append(path)
                elif not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
                    found.irregular.append(name)
                elif _LITTER.fullmatch(name):
                    found.litter.append(name)
                elif _SIGNATURE.fullmatch(name):
                    found.signatures.append(name)
                elif name != CHECKSUM_FILE:
                    found.files.append(name)
        return cls(**{part: sorted(names) for part, names in vars(found).items()})


def is_pack(folder: Path) -> bool:
    """Whether it is a sealed one, intact or not."""
    return (folder / CHECKSUM_FILE).is_file() and (folder / AGENDA_FILE).is_file()


def evidence_digest(folder: Path) -> str:
    """The SHA-256 of the checksum file without the certificate's line, since that prints it."""
    names = (name for name in Contents.of(folder).files if name != REPORT_FILE)
    return hashlib.sha256(_listing({name: sha256_of(folder / name) for name in names})).hexdigest()


def seal(folder: Path) -> None:
    """Writes the checksum file. Signatures of an earlier one no longer hold, and are deleted."""
    file = folder / CHECKSUM_FILE
    draft_of(file).unlink(missing_ok=True)
    contents = Contents.of(folder)
    odd = (name for name in contents.files if not (is_inside(name) and _is_one_line(name)))
    for name in (*contents.irregular, *odd):
        raise BadInput(
            "{} cannot be part of a pack: it is a link, or has an odd name. Move it away, and "
            "give the same command again.",
            shown(str(folder / name)),
        )
    for name in contents.empty_folders:
        os.removedirs(folder / name)
    listing = _listing({name: sha256_of(folder / name) for name in contents.files})
    if not (file.exists() and file.read_bytes() == listing):
        for name in contents.signatures:
            (folder / name).unlink()
        draft_of(file).write_bytes(listing)
        draft_of(file).replace(file)


def alterations(folder: Path, contents: Contents) -> Iterator[str]:
    """How the files differ from their checksums."""
    for name in contents.irregular:
        yield tr("{} is a link, or is not a plain file.", shown(name))
    if CHECKSUM_FILE in contents.irregular:
        return
    if not (folder / CHECKSUM_FILE).is_file():
        yield tr("{} was removed.", CHECKSUM_FILE)
        return
    with (folder / CHECKSUM_FILE).open("rb") as file:
        text = file.read(MOST_FILES * _MOST_LINE_BYTES)
    lines = map(_LINE.fullmatch, os.fsdecode(text).split("\n"))
    sealed = {line[2]: line[1] for line in lines if line}
    if _listing(sealed) != text:
        yield tr("{} was edited: its lines are not in their sealed form or order.", CHECKSUM_FILE)
    now = {name: sha256_of(folder / name) for name in contents.files}
    added = {name: checksum for name, checksum in now.items() if name not in sealed}
    for name, checksum in sealed.items():
        if name in now:
            if now[name] != checksum:
                yield tr("{} does not match its checksum in {}.", shown(name), CHECKSUM_FILE)
        elif renamed := next((new for new in added if added[new] == checksum), None):
            del added[renamed]
            yield tr("{} was renamed to {}.", shown(name), shown(renamed))
        elif name not in contents.irregular:
            yield tr("{} was removed.", shown(name))
    expected = {str(parent) for name in sealed for parent in PurePosixPath(name).parents}
    for name in (*added, *(one for one in contents.empty_folders if one not in expected)):
        yield tr("{} was added: {} does not list it.", shown(name), CHECKSUM_FILE)


def shown(name: str) -> str:
    """Another party's name for a file must not move the cursor or begin a line."""
    return name if name.isprintable() else ascii(name)


def _is_one_line(name: str) -> bool:
    return "\n" not in name and "\r" not in name


def _listing(checksums: Mapping[str, str]) -> bytes:
    return os.fsencode("".join(f"{checksums[name]}  {name}\n" for name in sorted(checksums)))


def write_archive(folder: Path) -> Path:
    """`FOLDER.zip`, or `FOLDER-2.zip` and so on if that name is another file's."""
    folder = Path(os.path.abspath(folder))  # noqa: PTH100 (a link keeps its own name)
    contents = Contents.of(folder)
    names = [CHECKSUM_FILE, *contents.files, *contents.signatures]
    members = {f"{folder.name}/{name}": folder / name for name in names}
    places = (folder.with_name(f"{folder.name}{f'-{n}' * (n > 1)}.zip") for n in count(1))
    file = next(one for one in places if not os.path.lexists(one) or _is_part(one, members))
    draft = draft_of(file)
    try:
        with zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
            for member, path in members.items():
                archive.write(path, member)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
    return file


def _is_part(file: Path, members: Mapping[str, Path]) -> bool:
    """Whether it is this very pack's archive, with no signature that the folder lacks."""
    member, checksums = next(iter(members.items()))
    with suppress(OSError, KeyError, RuntimeError, *_ZIP_ERRORS):
        if file.is_file() and not file.is_symlink():
            with zipfile.ZipFile(file) as archive, archive.open(member) as theirs:
                ours = checksums.read_bytes()
                return theirs.read(len(ours) + 1) == ours and {*archive.namelist()} <= {*members}
    return False


@contextmanager
def unpacked(file: Path) -> Iterator[Path]:
    """Gives the pack of an archive, in a temporary folder."""
    with tempfile.TemporaryDirectory(prefix="seatrial-") as temporary:
        root = Path(temporary)
        try:
            with zipfile.ZipFile(file) as archive:
                for entry in _checked_entries(archive, file, root):
                    (root / entry.filename).parent.mkdir(parents=True, exist_ok=True)
                    # zipfile reads no more than the size that the entry states.
                    with archive.open(entry) as packed, (root / entry.filename).open("xb") as out:
                        shutil.copyfileobj(packed, out)
        except (OSError, *_ZIP_ERRORS) as error:
            raise BadInput(
                "{} cannot be unpacked: {}. Give a pack's folder, or the whole of its zip file.",
                file,
                shown(first_line(error)),
            ) from None
        tops = [path for path in root.iterdir() if not _LITTER.fullmatch(path.name)]
        if len(tops) > 1 and any(map(is_pack, tops)) and not is_pack(root):
            raise _refusal(file, tr("it holds other things beside the pack's folder"))
        yield tops[0] if len(tops) == 1 and tops[0].is_dir() else root


def _checked_entries(archive: zipfile.ZipFile, file: Path, root: Path) -> list[zipfile.ZipInfo]:
    entries, seen = archive.infolist(), set()
    size = sum(entry.file_size for entry in entries)
    if len(entries) > MOST_FILES or size > MOST_UNPACKED_GIB * 2**30:
        why = tr("it unpacks to over {} GiB or {:,} files", MOST_UNPACKED_GIB, MOST_FILES)
        raise _refusal(file, why)
    for entry in entries:
        name = entry.orig_filename.removesuffix("/")
        # Some file systems take these for one name.
        folded = unicodedata.normalize("NFC", name).casefold()
        if not is_inside(name) or entry.filename != entry.orig_filename:
            raise _refusal(file, tr("{} would lie outside its folder", shown(name)))
        if stat.S_IFMT(entry.external_attr >> 16) not in (0, stat.S_IFREG, stat.S_IFDIR):
            raise _refusal(file, tr("{} is a link, or is not a plain file", shown(name)))
        if folded in seen:
            raise _refusal(file, tr("it holds {} twice", shown(name)))
        if entry.flag_bits & 1 or entry.compress_type not in (0, zipfile.ZIP_DEFLATED):
            raise _refusal(file, tr("{} is encrypted, or is not packed by deflate", shown(name)))
        seen.add(folded)
    if size > shutil.disk_usage(root).free:
        raise BadInput(
            "{} unpacks to {:.1f} GiB, and {} has less free. Set TMPDIR to a larger disk.",
            file,
            size / 2**30,
            root.parent,
        )
    return [entry for entry in entries if not entry.is_dir()]


def _refusal(file: Path, why: str) -> BadInput:
    return BadInput("{} is refused: {}. Ask for the archive that seatrial wrote.", file, why)
