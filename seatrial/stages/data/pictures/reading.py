"""Finds pictures with their captions: in tables that name files, in Parquet, or side by side."""

import io
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

from seatrial.core.digests import digests_of
from seatrial.core.errors import BadInput, first_line, suggest
from seatrial.core.installed import require
from seatrial.core.messages import tr
from seatrial.core.store import Store, key_of
from seatrial.core.text import NotText, read_text
from seatrial.files.locations import is_visible, locate
from seatrial.files.names import columns_of, spelling
from seatrial.files.tables import TABLE_SUFFIXES, column_name, read_table
from seatrial.stages.data.spec import DataSpec

MAX_PIXELS, MAX_PICTURE_MIB = 2**26, 64
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF")
_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff")
_ROWS_A_BATCH = 64


@dataclass(frozen=True)
class Pair:
    source: str
    picture: Path | bytes | NDArray[np.uint8] | None
    """A file, its bytes, or pixels. None if the source names none that may be read."""
    caption: str


def picture_files(spec: DataSpec) -> tuple[Path, list[Path]]:
    """The folder that names are taken from, and the files that may count."""
    place = locate(str(spec.path), "data.path", ["*"], "dataset")
    root = place if place.is_dir() else place.parent
    if place.suffix.lower() == ".parquet":
        return root, [place]
    files = []
    for file in sorted(root.rglob("*"), key=lambda file: Path(_plain(file)).parts):
        name, suffix = file.relative_to(root), file.suffix.lower()
        is_wanted = suffix in _SUFFIXES or file == place
        is_wanted |= place == root and suffix in (*TABLE_SUFFIXES, ".txt")
        is_left_out = any(fnmatchcase(name.as_posix(), pattern) for pattern in spec.exclude)
        if is_wanted and file.is_file() and all(map(is_visible, name.parts)) and not is_left_out:
            files.append(file)
    return root, files


def pictures_hash(spec: DataSpec, store: Store | None = None) -> str:
    root, files = picture_files(spec)
    names = [file.relative_to(root).as_posix() for file in files]
    return key_of((store.digests if store else digests_of)(root, names))


def read_pairs(spec: DataSpec) -> Iterator[Pair]:
    """A picture that no caption goes with is given too, with an empty one."""
    root, files = picture_files(spec)
    pictures = [file for file in files if file.suffix.lower() in _SUFFIXES]
    texts = {file.with_suffix(""): file for file in files if file.suffix.lower() == ".txt"}
    beside = {one: texts[stem] for one in pictures if (stem := one.with_suffix("")) in texts}
    tables = [] if beside else [one for one in files if one.suffix.lower() in TABLE_SUFFIXES]
    if not (beside or tables):
        raise BadInput(
            "data.path={} holds no captions. Add a table with the columns image and caption, a "
            ".txt beside each picture, or Parquet files that hold both.",
            spec.path,
        )
    unused, listed = dict.fromkeys(pictures), {_plain(one): one for one in pictures}
    for picture, text in beside.items():
        del unused[picture]
        yield Pair(picture.relative_to(root).as_posix(), picture, _text_of(text))
    for table in tables:
        for where, given, captions in _rows_of(table, spec.text_key):
            found = given if isinstance(given, bytes) else _named(given, table, root, listed)
            unused.pop(found, None)  # type: ignore[arg-type]
            source = where.removeprefix(f"{root}/")
            for caption in captions if isinstance(captions, list) and captions else [captions]:
                yield Pair(source, found, caption.strip() if isinstance(caption, str) else "")
    yield from (Pair(file.relative_to(root).as_posix(), file, "") for file in unused)


def pixels_of(pair: Pair, size: int) -> NDArray[np.uint8] | str:
    """Upright, on white, and stretched to a square. Or why it cannot be read."""
    if isinstance(given := pair.picture, np.ndarray):
        return given
    if given is None:
        return tr("it names no picture in the folder")
    from PIL import Image, ImageOps

    try:
        if (
            len(given) if isinstance(given, bytes) else given.stat().st_size
        ) > MAX_PICTURE_MIB << 20:
            return tr("it is larger than {} MiB", MAX_PICTURE_MIB)
        with Image.open(
            io.BytesIO(given) if isinstance(given, bytes) else given, formats=_FORMATS
        ) as opened:
            if opened.width * opened.height > MAX_PIXELS:
                return tr("it has more than {:,} pixels", MAX_PIXELS)
            upright = ImageOps.exif_transpose(opened)
        if upright.mode.startswith("I;16"):  # converting would clip it
            upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
        white = Image.new("RGBA", upright.size, "white")
        opaque = Image.alpha_composite(white, upright.convert("RGBA")).convert("RGB")
        return np.asarray(opaque.resize((size, size), Image.Resampling.BICUBIC))
    except Image.UnidentifiedImageError:
        return tr("it is not a picture in {}", ", ".join(_FORMATS))
    except Exception as error:  # each of Pillow's decoders has errors of its own
        return first_line(error)


def _plain(path: Path) -> str:
    """macOS decomposes the accents of a file's name, and not those in the table that names it."""
    return normalize("NFC", os.path.normpath(path))


def _text_of(file: Path) -> str:
    try:
        return read_text(file).strip() if file.stat().st_size < MAX_PICTURE_MIB << 20 else ""
    except (OSError, NotText):
        return ""


def _named(name: object, table: Path, root: Path, listed: Mapping[str, Path]) -> Path | None:
    """Only a file that was listed, so that a table reaches nothing outside the folder."""
    typed = str(name).strip().replace("\\", "/")
    tried = (_plain(one / typed) for one in (table.parent, root, root / "images"))
    return next((listed[path] for path in tried if path in listed), None)


def _rows_of(table: Path, key: str | None) -> Iterator[tuple[str, Any, Any]]:
    """Where each row is, its picture's name or bytes, and its caption or captions."""
    if table.suffix.lower() == ".parquet":
        yield from _parquet_rows(table, key)
        return
    rows = read_table(table, ["image"], dict.fromkeys(_names_of("image"), "image"))
    names = [*{name: None for row in rows for name in (*row.cells, *row.nested)}]
    picture, caption = _columns(table, names, key) if rows else ("", "")
    for row in rows:
        yield row.where, row.cells.get(picture), row.cells.get(caption, row.nested.get(caption))


def _parquet_rows(table: Path, key: str | None) -> Iterator[tuple[str, Any, Any]]:
    require(str(table), "pyarrow")
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(table)
        names = {column_name(name): name for name in file.schema_arrow.names}
        picture, caption = (names[one] for one in _columns(table, [*names], key))
        batches = file.iter_batches(_ROWS_A_BATCH, columns=[picture, caption])
        for number, row in enumerate((row for one in batches for row in one.to_pylist()), 1):
            given = row[picture]
            if isinstance(given, dict):  # as Hugging Face's data sets hold them
                given = given.get("bytes") or given.get("path")
            yield tr("{}, record {}", table, number), given, row[caption]
    except (pyarrow.ArrowException, OSError) as error:
        raise BadInput("{} cannot be read as Parquet: {}", table, error) from None


def _names_of(ours: str) -> list[str]:
    return [name for name, own in columns_of("pictures").items() if own == ours]


def _columns(table: Path, names: Sequence[str], key: str | None) -> tuple[str, str]:
    spelt, words = {spelling(name): name for name in reversed(names)}, _names_of("caption")
    if not (picture := next((spelt[name] for name in _names_of("image") if name in spelt), None)):
        raise BadInput("{} has no header with the columns {}. Add one.", table, "image")
    others = [name for name in names if name != picture]
    if key:
        if column_name(key) not in others:
            raise BadInput("{} has no column {}. {}", table, key, suggest(key, others))
        return picture, column_name(key)
    exact = [name for name in others if spelling(name) in words]
    likely = exact or [name for name in others if any(word in name for word in words)]
    if len(likely) != 1:
        raise BadInput(
            "It is not clear which column of {} holds the captions. Set data.text_key to one of: "
            "{}.",
            table,
            ", ".join(likely or others),
        )
    return picture, likely[0]
