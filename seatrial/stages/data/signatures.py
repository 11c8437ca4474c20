"""What is kept of a text to compare it with others, and the rule that says how two are related.

MinHash alone takes two sums in one wording, or two versions of a function, for copies. So a
signature also sums up what must be the same in a copy.
"""

import hashlib
import re
import struct
import unicodedata
import zlib
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import starmap

import numpy as np
from numpy.typing import NDArray
from rensa import RMinHash

from seatrial.stages.data.lookalikes import folded
from seatrial.stages.data.protected import is_source

Hashes = NDArray[np.uint64]

SHINGLE_CHARS = 5
PERMUTATIONS = 128
_BINS = 32
SIGNATURES = np.dtype(
    [
        ("digest", "<u8", 2),
        ("signature", "<u2", PERMUTATIONS),  # 16 bits of a value agree by chance too seldom
        ("phrases", "<u2", _BINS),  # a MinHash of pairs of shingles
        ("figures", "u1", _BINS),  # digits and operators, counted in bins
        ("numbers", "<u4"),  # a checksum of those and of numerals, each in its shingle
        ("wording", "<u4"),  # a checksum of the other characters
        ("code", "<u4"),  # a checksum of code, formulas and tables
        ("length", "<u4"),
    ]
)
Signatures = NDArray[np.void]

EXACT, NEAR, KIN, ALONE = range(4)
KIN_SIMILARITY = 0.6
"""Documents this alike are kept, but are the last to be held out for validation."""

# In a shorter text, one character may turn the meaning round.
SHORT_CHARS = 100
# A longer text's date is when it was posted, and not what it says.
DATED_CHARS = 400
_DATE = re.compile(r"(?:19|20)\d\d[-/.年]\d\d?[-/.月]\d\d?日?(?:t?\d\d?:\d\d(?::\d\d)?)?")
_MOST_DATES = 3
# A long text that was reworded may have one other figure for so many characters.
LONG_CHARS, CHARS_A_FIGURE = 1000, 500
_BINS_A_FIGURE = 4
# Texts in a small alphabet share most shingles once they are long enough, but few pairs of them.
_SATURATED_CHARS, _LEAST_PHRASES, _PHRASE_GAP = 4000, 4, 12

_CHARS_AT_ONCE = 2**16
_MARGIN = SHINGLE_CHARS // 2
_ODD, _OTHER_ODD = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xD6E8FEB86659FD93)
_NUMERAL, _FIGURE = 1, 2
_SIGNS_OF_CODE = (*"=({;`$\\|\t", "    ")
_SAMPLE_CHARS, _CODE_CHARS_AT_ONCE = 2**10, 2**20
# Code and formulas, even within a line, and lines that are indented or a table's. It is rougher
# than `protected_spans`, which would take a tenth of the time: a mistake here only keeps a copy.
_CODE = re.compile(
    r"[`$\\\n](?:(?<=`)(?:``[^`]*(?:`(?!``)[^`]*)*(?:```)?|[^`\n]{1,200}`)"
    r"|(?<=\$)(?:\$[^$]{1,4000}\$\$|(?![\d ])[^$\n]{1,200}\$)"
    r"|(?<=\\)[A-Za-z(\[][^\n]*|(?<=\n)(?:[\t|]|    )[^\n`]*)"
)
_ROW = struct.Struct(f"<{PERMUTATIONS}I")


def characters_of(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le", "replace"), "<u4")


def run_hashes(characters: NDArray[np.uint32], length: int) -> Hashes:
    count, wide = max(0, len(characters) - length + 1), characters.astype(np.uint64)
    hashes = np.full(count, length, np.uint64)
    for offset in range(length):
        hashes *= _ODD
        hashes += wide[offset : offset + count]
    return mixed(hashes)


def mixed(hashes: Hashes) -> Hashes:
    """Mixes hashes in place, so that each bit depends on all the others."""
    for _ in range(2):
        hashes ^= hashes >> np.uint64(31)
        hashes *= _ODD
    return hashes


def signatures_of(texts: Sequence[str], sources: Sequence[str] = ()) -> Signatures:
    """Each depends on its own text alone, and on whether its source is named as code."""
    marks = np.zeros(len(texts), SIGNATURES)
    least = np.full((len(texts), PERMUTATIONS), 2**32 - 1, np.uint32)
    marks["phrases"] = 2**16 - 1
    marks["code"] = codes = [*map(_code_of, texts, sources or [""] * len(texts))]
    digests, pieces, rows, size = [], list[str](), list[int](), 0
    for row, text in enumerate(texts):
        digest = hashlib.sha256(codes[row].to_bytes(4, "little"))
        for piece in _pieces(text, digest):
            if size >= _CHARS_AT_ONCE or (rows and rows[-1] == row):
                _add(marks, least, pieces, np.array(rows))
                pieces, rows, size = [], [], 0
            pieces.append(piece)
            rows.append(row)
            size += len(piece) + PERMUTATIONS // 4
        digests.append(digest.digest()[:16])
    if pieces:
        _add(marks, least, pieces, np.array(rows))
    marks["digest"] = np.frombuffer(b"".join(digests), "<u8").reshape(-1, 2)
    marks["signature"] = least.astype(np.uint16)
    return marks


def _code_of(text: str, source: str) -> int:
    """Letter case and indentation count here, as they do to a compiler."""
    checksum = 0
    if any(map(text.__contains__, _SIGNS_OF_CODE)):
        is_whole = is_source(text[:_SAMPLE_CHARS], source)
        for start in range(0, len(text), _CODE_CHARS_AT_ONCE):
            code = text[start : start + _CODE_CHARS_AT_ONCE]
            code = code if is_whole else "".join(_CODE.findall(code))
            checksum = zlib.crc32(code.encode("ascii", "ignore"), checksum)
            if not code.isascii():
                checksum = zlib.crc32(folded(code).encode(), checksum)
    return checksum


def _pieces(text: str, digest: "hashlib._Hash") -> Iterator[str]:
    """Folded, without spaces, and overlapping: each character is the middle of one shingle."""
    before = "\0" * _MARGIN
    for start in range(0, len(text) or 1, _CHARS_AT_ONCE):
        piece = folded(text[start : start + _CHARS_AT_ONCE])
        digest.update(piece.encode("utf-16-le", "replace"))
        piece = piece.replace(" ", "").replace("\n", "").replace("\t", "")
        if len(piece) >= DATED_CHARS and ("2" in piece or "9" in piece):
            piece = _DATE.sub("", piece, _MOST_DATES)
        piece = before + piece
        if start + _CHARS_AT_ONCE >= len(text):
            piece += "\0" * (_MARGIN + 1)  # one more, so that an empty text has a shingle
        if len(piece) >= SHINGLE_CHARS:
            yield piece
        before = piece[-2 * _MARGIN :]


def _add(marks: Signatures, least: np.ndarray, pieces: list[str], rows: np.ndarray) -> None:
    """Adds a piece to each of these rows."""
    ends = np.cumsum([len(piece) for piece in pieces])
    whole = characters_of("".join(pieces))
    hashes, middles = _shingles(whole), whole[_MARGIN:-_MARGIN].copy()
    # A shingle that straddles two pieces is replaced by the one before, which changes no set.
    lasts, starts = ends - SHINGLE_CHARS, np.r_[0, ends[:-1]]
    for offset in range(1, SHINGLE_CHARS):
        hashes[lasts[:-1] + offset], middles[lasts[:-1] + offset] = hashes[lasts[:-1]], 0
    offsets = np.r_[starts, len(hashes)].astype(np.uint64)
    found = RMinHash.digest_matrix_from_flat_token_hashes(hashes, offsets, PERMUTATIONS, 0)
    values = np.frombuffer(b"".join(starmap(_ROW.pack, found.to_rows())), "<u4")
    least[rows] = np.minimum(least[rows], values.reshape(len(rows), PERMUTATIONS))
    marks["length"][rows] += (lasts - starts + 1).astype(np.uint32)

    at = np.flatnonzero(hashes < np.uint64(2**60))  # a sixteenth of them, the same in a copy
    holders = ends.searchsorted(at, side="right")
    at, holders = (one[at + _PHRASE_GAP <= lasts[holders]] for one in (at, holders))
    phrases = mixed(hashes[at] * _ODD + hashes[at + _PHRASE_GAP])
    bins = (phrases >> np.uint64(59)).astype(np.intp)
    np.minimum.at(marks["phrases"], (rows[holders], bins), phrases.astype(np.uint16))

    at = np.flatnonzero(_classes().take(middles, mode="clip") > 0)
    holders = rows[ends.searchsorted(at, side="right")]
    np.add.at(marks["numbers"], holders, (hashes[at] >> np.uint64(32)).astype(np.uint32))
    middles[at] = 0
    marks["wording"][rows] += np.add.reduceat(middles * middles, starts, dtype=np.uint32)
    _count_figures(marks, whole, at + _MARGIN, holders)


def _shingles(characters: NDArray[np.uint32]) -> Hashes:
    """Like `run_hashes` of five, in half the passes."""
    wide = characters.astype(np.uint64)
    pairs = wide[:-1] * _ODD
    pairs += wide[1:]
    hashes = pairs[:-3] * _OTHER_ODD
    hashes += pairs[2:-1]
    hashes *= _OTHER_ODD
    hashes += wide[4:]
    hashes ^= np.right_shift(hashes, np.uint64(31), out=wide[4:])
    hashes *= _ODD
    return hashes


def _count_figures(marks: Signatures, whole: np.ndarray, at: np.ndarray, rows: np.ndarray) -> None:
    """Each with the figures beside it, so that 12 is not 21. A word beside it does not count."""
    runs = whole[at + np.arange(-1, 2)[:, None]].astype(np.uint64)
    runs *= _classes().take(runs.astype(np.intp), mode="clip") == _FIGURE
    if len(rows := rows[runs[1] > 0]):
        before, own, after = runs[:, runs[1] > 0]
        hashes = mixed((before * _ODD + own) * _ODD + after)
        bins = hashes.astype("<u8").view(np.uint8).reshape(-1, 8)[:, -_BINS_A_FIGURE:] % _BINS
        cells, span = (rows - rows[0])[:, None] * _BINS + bins, rows[-1] + 1 - rows[0]
        counts = np.bincount(cells.ravel(), minlength=span * _BINS).reshape(span, _BINS)
        marks["figures"][rows[0] : rows[-1] + 1] += counts.astype(np.uint8)


@cache
def _classes() -> NDArray[np.uint8]:
    """By character. Its last entry stands for all that are higher."""
    classes, known = np.zeros(0xA000, np.uint8), unicodedata.ucd_3_2_0  # the same in every Python
    classes[[*map(ord, "零一二两三四五六七八九十百千万亿壹贰叁肆伍陆柒捌玖拾佰仟半")]] = _NUMERAL
    classes[[*map(ord, "-*/%^&‰")]] = _FIGURE
    for code in range(0x3000):
        if known.category(chr(code)) in ("Nd", "No", "Sm"):
            classes[code] = _FIGURE
    return classes


def keys_of(signatures: Signatures, threshold: float) -> Hashes:
    """LSH keys for each document: its digest, and a hash of each band of its signature.

    With 6 values a band, a pair at 0.8 shares one 99.8% of the time; with 4, a pair at 0.5, 87%.
    """
    rows = 6 if threshold >= 0.7 else 4
    count = PERMUTATIONS // rows
    bands = signatures["signature"][:, : count * rows].reshape(len(signatures), count, rows)
    keys = mixed(np.tile(np.arange(1, count + 1, dtype=np.uint64), (len(signatures), 1)))
    for row in range(rows):
        keys = mixed(keys + bands[:, :, row])
    return np.column_stack([signatures["digest"][:, 0], keys])


def kinds_of(own: Signatures, other: Signatures, threshold: float | None) -> Hashes:
    """For each pair: `EXACT`, `NEAR`, `KIN` or `ALONE`."""
    similarity = (own["signature"] == other["signature"]).sum(1) / PERMUTATIONS
    length = np.minimum(own["length"], other["length"])
    shares_phrases = (own["phrases"] == other["phrases"]).sum(1) >= _LEAST_PHRASES
    similarity *= shares_phrases | (length < _SATURATED_CHARS)
    is_same = (own["digest"] == other["digest"]).all(1)
    is_near = similarity >= (2 if threshold is None else threshold)
    is_near &= (length > SHORT_CHARS) | (similarity == 1)
    is_near &= own["code"] == other["code"]
    is_near &= (own["wording"] != other["wording"]) | (own["numbers"] == other["numbers"])
    is_near &= _replaced_figures(own, other) <= (length >= LONG_CHARS) * length // CHARS_A_FIGURE
    kinds = np.select([is_same, is_near, similarity >= KIN_SIMILARITY], [EXACT, NEAR, KIN], ALONE)
    return kinds.astype(np.uint64)


def _replaced_figures(own: Signatures, other: Signatures) -> np.ndarray:
    """About how many each has that the other lacks. What one only adds, as a footer, is none."""
    change = (own["figures"] - other["figures"]).view(np.int8).astype(np.int32)
    gained, lost = (np.square(np.maximum(one, 0)).sum(1) for one in (change, -change))
    return np.minimum(gained, lost) / _BINS_A_FIGURE
