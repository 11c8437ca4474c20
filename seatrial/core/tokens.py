"""Token shards: flat files of ids that are memory-mapped and read as one stream a split."""

from functools import lru_cache
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from seatrial.core.spec import Record

Split = Literal["train", "val"]
INDEX_FILE = "index.json"
_MAX_OPEN_SHARDS = 256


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

    def count(self, split: Split) -> int:
        return sum(shard.tokens for shard in self.shards if shard.split == split)


class TokenStream:
    """A split's shards, end to end."""

    def __init__(self, folder: Path, split: Split) -> None:
        index = TokenIndex.read(folder)
        shards = [shard for shard in index.shards if shard.split == split]
        # Each map holds a file descriptor, and a process has only so many.
        self._map = lru_cache(_MAX_OPEN_SHARDS)(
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
