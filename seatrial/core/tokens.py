"""Token shards: flat files of ids that are memory-mapped and read as one stream a split."""

from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from seatrial.core.spec import Record

Split = Literal["train", "val"]
INDEX_FILE = "index.json"
_MAX_OPEN_SHARDS, _MAX_OPEN_A_DOMAIN = 256, 4


class Shard(Record):
    file: str
    split: Split
    domain: str
    tokens: int


class TokenIndex(Record):
    format: Literal[1] = 1
    dtype: Literal["<u2", "<u4"]
    vocab: int
    shards: list[Shard]

    @staticmethod
    def dtype_for(vocab: int) -> Literal["<u2", "<u4"]:
        return "<u2" if vocab <= 2**16 else "<u4"

    @classmethod
    def read(cls, folder: Path) -> "TokenIndex":
        return cls.model_validate_json((folder / INDEX_FILE).read_bytes())

    def write(self, folder: Path) -> None:
        (folder / INDEX_FILE).write_text(self.model_dump_json(indent=1), encoding="utf-8")

    def domains(self, longer_than: int) -> dict[str, int]:
        """The training tokens of each that has more than so many."""
        sizes = Counter[str]()
        for shard in self.shards:
            sizes[shard.domain] += shard.tokens * (shard.split == "train")
        return {name: sizes[name] for name in sorted(sizes) if sizes[name] > longer_than}

    def count(self, split: Split) -> int:
        return sum(shard.tokens for shard in self.shards if shard.split == split)


class TokenStream:
    """A split's shards, or one domain's, end to end."""

    def __init__(self, folder: Path, split: Split, domain: str | None = None) -> None:
        index = TokenIndex.read(folder)
        shards = [
            one for one in index.shards if one.split == split and domain in (None, one.domain)
        ]
        # Each map holds a file descriptor, and a process has only so many.
        self._map = lru_cache(_MAX_OPEN_SHARDS if domain is None else _MAX_OPEN_A_DOMAIN)(
            lambda shard: np.memmap(folder / shards[shard].file, index.dtype, mode="r")
        )
        self._starts = np.cumsum([0, *(shard.tokens for shard in shards)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def read(self, start: int, length: int) -> NDArray[np.int64]:
        tokens = np.empty(length, np.int64)
        shard = int(np.searchsorted(self._starts, start, side="right")) - 1
        offset, filled = start - self._starts[shard], 0
        while filled < length:
            piece = self._map(shard)[offset : offset + length - filled]
            tokens[filled : filled + len(piece)] = piece
            shard, offset, filled = shard + 1, 0, filled + len(piece)
        return tokens

    def windows(self, starts: Iterable[int], length: int) -> NDArray[np.int64]:
        """Each has `length + 1` tokens: the inputs and, one on, their targets."""
        return np.stack([self.read(start, length + 1) for start in starts])

    def spread_windows(self, most: int, longest: int, multiple: int = 1) -> NDArray[np.int64]:
        """Evenly over the stream, so that each domain weighs as much as its tokens."""
        length = min(longest, len(self) - 1) // multiple * multiple
        available = (len(self) - 1) // length
        count = min(most, available)
        return self.windows((n * available // count * length for n in range(count)), length)
