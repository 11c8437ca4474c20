"""Reads rectangles from safetensors files, and writes such files one tensor at a time.

The library maps a whole file into memory to read it, and wants all of a file's tensors to write it.
"""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from io import BufferedReader
from pathlib import Path

import torch
from torch import Tensor

from seatrial.core.errors import BadInput
from seatrial.distributed.pieces import Piece
from seatrial.model.weight_files import Place

_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "F64": torch.float64}
_BYTES_A_READ = 2**22


class TensorReader(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._files: dict[Path, BufferedReader] = {}

    def read(self, place: Place, part: Piece, into: Tensor | None = None) -> Tensor:
        """That part of the tensor, in fp32 unless `into` is given."""
        if not (dtype := _DTYPES.get(place.dtype)):
            raise BadInput("{} holds weights in {}. Convert them to bf16.", place.file, place.dtype)
        if place.file not in self._files:
            self._files[place.file] = self.enter_context(place.file.open("rb"))
        file, width = self._files[place.file], math.prod(place.size[1:])
        into = torch.empty(part.size) if into is None else into
        file.seek(place.start + part.rows.start * width * dtype.itemsize)
        for some in into.split(max(1, _BYTES_A_READ // (width * dtype.itemsize))):
            rows = torch.empty(len(some), width, dtype=dtype)
            if file.readinto(rows.view(torch.uint8).numpy().data) != rows.nbytes:
                raise BadInput("{} was cut short. Fetch it again.", place.file)
            some.copy_(rows[:, part.columns.start : part.columns.stop])
        return into


def header_of(sizes: Mapping[str, Sequence[int]]) -> bytes:
    """What a file of fp32 tensors begins with. Their bytes follow, in this order."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, size in sizes.items():
        ends = [offset, offset := offset + 4 * math.prod(size)]
        header[name] = {"dtype": "F32", "shape": list(size), "data_offsets": ends}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def bytes_of(tensor: Tensor) -> memoryview:
    """Uncopied, if it is in fp32 and contiguous."""
    return tensor.float().contiguous().flatten().numpy().view("u1").data
