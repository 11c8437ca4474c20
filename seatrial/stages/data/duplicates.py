"""Finds a document's earlier twin: the same text, or nearly the same."""

import hashlib

from rensa import RMinHash

# Characters, not words: Chinese has no spaces to split on.
SHINGLE_CHARS = 5
_PERMUTATIONS = 128
# Pages of one template share some bands, and comparing them all would take quadratic time.
_MAX_BUCKET = 16
_CHARS_AT_ONCE = 2**16


class ExactTwins:
    def __init__(self) -> None:
        self._sources: dict[bytes, str] = {}

    def find_or_add(self, source: str, text: str) -> str | None:
        digest = hashlib.blake2b(text.encode(), digest_size=16).digest()
        twin = self._sources.get(digest)
        self._sources.setdefault(digest, source)
        return twin


class NearTwins:
    """MinHash: bands of the signature propose candidates, and the whole signature decides."""

    def __init__(self, threshold: float) -> None:
        self._threshold = threshold
        # With 8 rows a band, a pair at 0.8 is proposed 95% of the time; with 4, a pair at 0.5, 87%.
        self._rows = 8 if threshold >= 0.8 else 4
        self._buckets: dict[int, list[int]] = {}
        self._kept: list[tuple[str, RMinHash]] = []

    def find_or_add(self, source: str, text: str) -> str | None:
        signature = _signature(text)
        values, starts = signature.digest(), range(0, _PERMUTATIONS, self._rows)
        bands = [hash((start, *values[start : start + self._rows])) for start in starts]
        for candidate in sorted({n for band in bands for n in self._buckets.get(band, ())}):
            twin, theirs = self._kept[candidate]
            if signature.jaccard(theirs) >= self._threshold:
                return twin
        for band in bands:
            if len(bucket := self._buckets.setdefault(band, [])) < _MAX_BUCKET:
                bucket.append(len(self._kept))
        self._kept.append((source, signature))
        return None


def _signature(text: str) -> RMinHash:
    text = "".join(text.lower().split())
    # A text shorter than a shingle is its own shingle. With none, all such texts would be equal.
    shingles = max(1, len(text) - SHINGLE_CHARS + 1)
    signature = RMinHash(_PERMUTATIONS, 0)
    for first in range(0, shingles, _CHARS_AT_ONCE):
        starts = range(first, min(first + _CHARS_AT_ONCE, shingles))
        signature.update([text[start : start + SHINGLE_CHARS] for start in starts])
    return signature
