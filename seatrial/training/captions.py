"""Pictures with captions on the disk. The captions are the token shards, and these lie beside."""

from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from seatrial.core.shape import COLOURS
from seatrial.core.spec import Record
from seatrial.training.dataset import Split, TokenStream

PICTURES_FILE = "pictures.json"


class PictureIndex(Record):
    format: Literal[1] = 1
    size: int
    """Pixels a side."""
    counts: dict[Split, int]
    longest_caption: int

    @classmethod
    def read(cls, folder: Path) -> "PictureIndex":
        return cls.model_validate_json((folder / PICTURES_FILE).read_bytes())


def pixels_file(folder: Path, split: Split) -> Path:
    """Bytes: pictures, rows, columns, colours."""
    return folder / f"{split}-pictures.bin"


def ends_file(folder: Path, split: Split) -> Path:
    """Where each caption ends in the split's tokens, as little-endian int64, after a 0."""
    return folder / f"{split}-captions.bin"


class Pairs:
    def __init__(self, folder: Path, split: Split) -> None:
        self._size, self._pixels = PictureIndex.read(folder).size, pixels_file(folder, split)
        self._ends = np.memmap(ends_file(folder, split), "<i8", mode="r")
        self._tokens = TokenStream(folder, split)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def lengths(self, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        """Of their captions, with the end mark."""
        return self._ends[numbers + 1] - self._ends[numbers]

    def caption(self, number: int) -> NDArray[np.int64]:
        start, stop = self._ends[number : number + 2].tolist()
        return self._tokens.read(start, stop - start)

    def picture(self, number: int) -> NDArray[np.uint8]:
        count = self._size**2 * COLOURS
        pixels = np.fromfile(self._pixels, np.uint8, count, offset=number * count)
        return pixels.reshape(self._size, self._size, COLOURS)
