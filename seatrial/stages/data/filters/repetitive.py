"""The same few words over and over, found by how well they compress."""

import zlib

import zstandard

# Prose, verse and code shrink to between a fifth and two thirds.
MIN_RATIO = 0.08
# What zlib spends on even the dullest text: its header and one spelling of the phrase.
_OVERHEAD_BYTES = 60
_MIN_BYTES = 240
# zstd is ten times as fast, and settles nearly every text.
_CLEARLY_FINE = 3 * MIN_RATIO


def rejects(text: str) -> bool:
    # Without its spaces, so that a table's padding is not taken for repetition.
    data = "".join(text.split()).encode()
    if len(data) < _MIN_BYTES:
        return False
    if len(zstandard.compress(data, 1)) - _OVERHEAD_BYTES > _CLEARLY_FINE * len(data):
        return False
    return len(zlib.compress(data, 6)) - _OVERHEAD_BYTES < MIN_RATIO * len(data)
