"""The same few words over and over, found by how well they compress."""

import zlib

import zstandard

from seatrial.stages.data.edits import chunks_of
from seatrial.stages.data.protected import prose_of

# Prose, verse and code shrink to between a fifth and two thirds.
MIN_RATIO = 0.08
# What zlib spends on even the dullest text: its header and one spelling of the phrase.
_OVERHEAD_BYTES = 60
_MIN_BYTES = 240
# zstd is ten times as fast, and a text's first half settles nearly every one.
_CLEARLY_FINE = 3 * MIN_RATIO


def rejects(text: str) -> bool:
    """Tables, matrices and generated code are regular by nature, so only prose can fail."""
    return _is_repetitive(text) and _is_repetitive(prose_of(text))


def _is_repetitive(text: str) -> bool:
    if 4 * len(text) < _MIN_BYTES:
        return False
    half = text[: len(text) // 2].encode()
    if len(zstandard.compress(half, 1)) - _OVERHEAD_BYTES > _CLEARLY_FINE * len(half):
        return False
    size, packed = 0, -_OVERHEAD_BYTES
    for chunk in chunks_of(text):
        # Without its spaces, so that padding is not taken for repetition.
        size += len(data := "".join(chunk.split()).encode())
        packed += len(zlib.compress(data, 6))
    return size >= _MIN_BYTES and packed < MIN_RATIO * size
