"""What is kept of a text to compare it with others, and the rule for how two are related."""

import hashlib
import re
import struct
import zlib
from collections.abc import Iterator, Sequence
from itertools import starmap

import numpy as np
from numpy.typing import NDArray
from rensa import RMinHash

from seatrial.stages.data.lookalikes import folded

Hashes = NDArray[np.uint64]

SHINGLE_CHARS = 5
PERMUTATIONS = 128
_BINS = 32
SIGNATURES = np.dtype(
    [
        ("digest", "<u8", 2),
        ("signature", "<u2", PERMUTATIONS),  # 16 bits of a value agree by chance too seldom
        ("phrases", "<u2", _BINS),  # a MinHash of pairs of shingles
        ("wording", "<u4"),  # a checksum of a short text, without its numbers and operators
        ("figures", "<u4"),  # and one of those
        ("length", "<u4"),
    ]
)
Signatures = NDArray[np.void]

EXACT, NEAR, KIN, ALONE = range(4)
KIN_SIMILARITY = 0.6
"""Documents this alike are kept, but are the last to be held out for validation."""

# A longer text that differs only in numbers is a reprint, with another date or count of readers.
_SHORT_CHARS = 400
_FIGURES = re.compile(r"([\d零一二两三四五六七八九十百千万亿半²³¹⁰-⁹¼-¾+*/%^×÷−±<>=≤≥≠-]+)")
# Texts in a small alphabet share most shingles once they are long enough, but few pairs of them.
_SATURATED_CHARS, _LEAST_PHRASES, _PHRASE_GAP = 4000, 4, 12

_CHARS_AT_ONCE = 2**16
_MARGIN = SHINGLE_CHARS // 2
_ODD, _OTHER_ODD = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xD6E8FEB86659FD93)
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


def signatures_of(texts: Sequence[str]) -> Signatures:
    """Each depends on its own text alone."""
    marks = np.zeros(len(texts), SIGNATURES)
    least = np.full((len(texts), PERMUTATIONS), 2**32 - 1, np.uint32)
    marks["phrases"] = 2**16 - 1
    digests, pieces, rows, size = [], list[str](), list[int](), 0
    checksums = [(0, 0)] * len(texts)
    for row, text in enumerate(texts):
        digest = hashlib.sha256()
        for piece in _pieces(text, digest):
            if size >= _CHARS_AT_ONCE or (rows and rows[-1] == row):
                _add(marks, least, pieces, np.array(rows))
                pieces, rows, size = [], [], 0
            if len(text) < _SHORT_CHARS:
                checksums[row] = _checksums(piece)
            pieces.append(piece)
            rows.append(row)
            size += len(piece) + PERMUTATIONS // 4
        digests.append(digest.digest()[:16])
    if pieces:
        _add(marks, least, pieces, np.array(rows))
    marks["digest"] = np.frombuffer(b"".join(digests), "<u8").reshape(-1, 2)
    marks["wording"], marks["figures"] = np.array(checksums, np.uint32).reshape(-1, 2).T
    marks["signature"] = least.astype(np.uint16)
    return marks


def _checksums(text: str) -> tuple[int, int]:
    parts = _FIGURES.split(text)
    wording, figures = (" ".join(parts[n::2]).encode("utf-16-le", "replace") for n in (0, 1))
    return zlib.crc32(wording), zlib.crc32(figures)


def _pieces(text: str, digest: "hashlib._Hash") -> Iterator[str]:
    """Folded, without spaces, and overlapping: each character is the middle of one shingle."""
    before = "\0" * _MARGIN
    for start in range(0, len(text) or 1, _CHARS_AT_ONCE):
        piece = folded(text[start : start + _CHARS_AT_ONCE])
        digest.update(piece.encode("utf-16-le", "replace"))
        piece = piece.replace(" ", "").replace("\n", "").replace("\t", "")
        piece = before + piece
        if start + _CHARS_AT_ONCE >= len(text):
            piece += "\0" * (_MARGIN + 1)  # one more, so that an empty text has a shingle
        if len(piece) >= SHINGLE_CHARS:
            yield piece
        before = piece[-2 * _MARGIN :]


def _add(marks: Signatures, least: np.ndarray, pieces: list[str], rows: np.ndarray) -> None:
    """Adds a piece to each of these rows."""
    ends = np.cumsum([len(piece) for piece in pieces])
    hashes = _shingles(characters_of("".join(pieces)))
    # A shingle that straddles two pieces is replaced by the one before, which changes no set.
    lasts, starts = ends - SHINGLE_CHARS, np.r_[0, ends[:-1]]
    for offset in range(1, SHINGLE_CHARS):
        hashes[lasts[:-1] + offset] = hashes[lasts[:-1]]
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
    # One sum with other figures is another sum.
    is_near &= (own["wording"] != other["wording"]) | (own["figures"] == other["figures"])
    kinds = np.select([is_same, is_near, similarity >= KIN_SIMILARITY], [EXACT, NEAR, KIN], ALONE)
    return kinds.astype(np.uint64)
