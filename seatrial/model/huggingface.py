"""The decoder as a Hugging Face folder, written and read in pieces, without `transformers`."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from seatrial.core.errors import BadInput
from seatrial.core.shape import Shape
from seatrial.distributed.pieces import Piece
from seatrial.model.config import CONFIG_FILE, is_ours, read_config
from seatrial.model.families import SCORER
from seatrial.model.parameters import bias_names, tensor_sizes
from seatrial.model.tensor_files import TensorReader, bytes_of, header_of
from seatrial.model.tensor_names import VISION_TOWER, Theirs, their_tensors
from seatrial.model.weight_files import INDEX_FILE, WHOLE_FILE, places_in

BYTES_A_FILE = 4 * 2**30


def is_our_model(folder: Path) -> bool:
    return is_ours(read_config(folder))


def stored_sizes(shape: Shape) -> dict[str, tuple[int, ...]]:
    return tensor_sizes(shape) | dict.fromkeys(bias_names(shape), (shape.experts,))


@contextmanager
def open_weights(folder: Path, shape: Shape) -> Iterator[Callable[..., Tensor]]:
    """A function that reads a piece of one of our tensors, into given zeros or new ones in fp32.

    A new score head stays zero.
    """
    places, config, sizes = places_in(folder), read_config(folder), stored_sizes(shape)

    def found(name: str) -> list[Theirs]:
        parts = their_tensors(name, sizes[name], shape, config)
        if name == "embed.weight" and shape.tied and parts[0].name not in places:
            untied = shape.model_copy(update={"is_scorer": False})  # a save may keep either name
            parts = their_tensors("head.weight", sizes[name], untied, config)
        is_new = shape.is_scorer and SCORER not in str(config.get("architectures"))
        if name == "head.weight" and is_new and parts[0].name not in places:
            return []
        for part in parts:
            if part.name not in places or places[part.name].size != part.size:
                raise BadInput(
                    "The weights in {} have no {} of the size that its config.json gives. Fetch "
                    "the model again.",
                    folder,
                    part.name,
                )
        return parts

    def read(piece: Piece, zeros: Tensor | None = None) -> Tensor:
        tensor = torch.zeros(piece.size) if zeros is None else zeros
        for theirs in found(piece.name):
            before = 0
            for rows in theirs.rows:
                if both := range(max(rows[0], piece.rows[0]), min(rows.stop, piece.rows.stop)):
                    first = before + both.start - rows.start
                    stored = piece._replace(rows=range(first, first + len(both)))
                    into = tensor[piece._replace(rows=both).within(piece)]
                    reader.read(places[theirs.name], stored, into)
                before += len(rows)
        return tensor

    with TensorReader() as reader:
        yield read


class ModelWriter:
    """Each file can be written by another rank, from its tensors one at a time."""

    def __init__(self, shape: Shape, config: Mapping[str, Any]) -> None:
        self._config, self.sizes = config, stored_sizes(shape)
        self._theirs = {
            name: their_tensors(name, size, shape, config) for name, size in self.sizes.items()
        }
        # SigLIP has a last norm, which LLaVA never runs.
        self._unused = {
            f"{VISION_TOWER}.post_layernorm.{leaf}": torch.full([shape.vision_hidden], value)
            for leaf, value in (("weight", 1.0), ("bias", 0.0))
            if config["model_type"] == "llava"
        }
        groups: list[list[str]] = [[]]
        filled = 0
        for name, size in self.sizes.items():
            if filled and filled + 4 * math.prod(size) > BYTES_A_FILE:
                groups, filled = [*groups, []], 0
            groups[-1].append(name)
            filled += 4 * math.prod(size)
        numbered = [f"model-{number:05d}.safetensors" for number in range(1, len(groups) + 1)]
        self.files = dict(zip(numbered if groups[1:] else [WHOLE_FILE], groups, strict=True))
        """Our tensors' names, by file."""

    def write_file(self, file: Path, take: Callable[[], Tensor]) -> None:
        """`take` gives the tensors in the order of `files`."""
        with file.open("wb") as output:
            output.write(header_of(self._sizes_in(file.name)))
            for name in self.files[file.name]:
                tensor = take()
                for rows in (rows for one in self._theirs[name] for rows in one.rows):
                    output.write(bytes_of(tensor[rows.start : rows.stop]))
                del tensor  # before the next arrives
            output.writelines(map(bytes_of, self._unused_in(file.name).values()))

    def describe(self, folder: Path) -> None:
        """Writes the config, and for several files, their index."""
        (folder / CONFIG_FILE).write_text(json.dumps(self._config, indent=2), "utf-8")
        if len(self.files) > 1:
            places = {name: file for file in self.files for name in self._sizes_in(file)}
            total = sum(4 * math.prod(size) for size in self.sizes.values())
            index = {"metadata": {"total_size": total}, "weight_map": places}
            (folder / INDEX_FILE).write_text(json.dumps(index, indent=2), "utf-8")

    def _sizes_in(self, file: str) -> dict[str, tuple[int, ...]]:
        sizes = {one.name: one.size for name in self.files[file] for one in self._theirs[name]}
        return sizes | {name: tuple(one.shape) for name, one in self._unused_in(file).items()}

    def _unused_in(self, file: str) -> dict[str, Tensor]:
        return self._unused if file == next(iter(self.files)) else {}
