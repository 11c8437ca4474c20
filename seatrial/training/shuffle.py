"""An epoch's order of samples."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

Shuffle = Literal["table", "computed"]

MOST_IN_A_TABLE = 2**20
"""Samples. Every rank holds the table, at 8 bytes each."""
_ROUNDS = 6


def order_of(count: int, generator: np.random.Generator, kind: Shuffle) -> Callable[[int], int]:
    """Which sample comes at each place."""
    if kind == "table":
        return generator.permutation(count).item
    keys = [generator.bytes(16) for _ in range(_ROUNDS)]
    half_bits = max(1, ((count - 1).bit_length() + 1) // 2)

    def sample_at(place: int) -> int:
        # It permutes a range up to four times as long, so it is repeated until it lands in ours.
        while (place := _feistel(place, keys, half_bits)) >= count:
            pass
        return place

    return sample_at


def _feistel(number: int, keys: Sequence[bytes], half_bits: int) -> int:
    left, right = divmod(number, size := 1 << half_bits)
    for key in keys:
        mixed = hashlib.blake2b(right.to_bytes(8, "little"), digest_size=8, key=key).digest()
        left, right = right, left ^ int.from_bytes(mixed, "little") % size
    return left * size + right
