"""A checkpoint's part files. Each holds one rank's pieces, and one rank reads it back."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from seatrial.checkpoint.manifest import COPY, Manifest
from seatrial.core.errors import BadInput
from seatrial.distributed.pieces import Incomplete, Piece, everyones, exchange
from seatrial.distributed.rank import Rank
from seatrial.model.tensor_files import TensorReader, bytes_of, header_of
from seatrial.model.weight_files import Place, places_of

Chunk = bytes | memoryview

SPARE = ".spare"
"""Ends the name of a tensor that another rank saves too, so that each needs only its own file."""
# Format 1 has whole tensors, under their bare names.
_KEY = re.compile(r"(.+)@(\d+):(\d+),(\d+):(\d+)")


def file_of(folder: Path, rank: int) -> Path:
    return folder / f"part-{rank:05d}.safetensors"


def chunks_of(tensors: Mapping[Piece, Tensor]) -> list[Chunk]:
    """The file's bytes, uncopied."""
    sizes = {
        f"{name}@{rows.start}:{rows.stop},{columns.start}:{columns.stop}": (len(rows), len(columns))
        for name, rows, columns in tensors
    }
    return [header_of(sizes), *map(bytes_of, tensors.values())]


def write_chunks(file: Path, chunks: Iterable[Chunk]) -> str:
    """Returns their SHA-256, once they are on the disk. Other threads run meanwhile."""
    digest = hashlib.sha256()
    with file.open("wb") as output:
        for chunk in chunks:
            output.write(chunk)
            digest.update(chunk)
        output.flush()
        os.fsync(output.fileno())
    return digest.hexdigest()


def _piece_of(key: str, place: Place) -> Piece:
    if not (found := _KEY.fullmatch(key)):
        return Piece.whole(key, place.size)
    top, bottom, left, right = map(int, found.groups()[1:])
    return Piece(found[1], range(top, bottom), range(left, right))


@dataclass(frozen=True)
class Checkpoint:
    """One that is whole, as one of the ranks that load it sees it."""

    manifest: Manifest
    files: Sequence[Path]
    """Those that this rank reads, for itself and for the others."""
    rank: Rank

    def read(self, wanted: Sequence[Piece], names: Sequence[str]) -> Iterator[tuple[Piece, Tensor]]:
        """Every rank must exhaust it. `names` are those that any rank may want, alike on all."""
        places = {
            _piece_of(key, place): place
            for file in self.files
            for key, place in places_of(file).items()
        }
        mine = (places.keys() >= set(wanted), any(one.name.endswith(COPY) for one in places))
        suffice, copies = zip(*everyones(mine, self.rank), strict=True)

        def stored_as(piece: Piece) -> Piece:
            name = piece.name.removesuffix(SPARE)
            return piece._replace(name=name if any(copies) else name.removesuffix(COPY))

        def read(own: Piece, part: Piece) -> Tensor:
            rows, columns = (range(one.start, one.stop) for one in part.within(own))
            return reader.read(places[own], Piece(own.name, rows, columns))

        with TensorReader() as reader:
            if all(suffice):
                yield from ((piece, read(piece, piece)) for piece in wanted)
                return
            turns = {name: turn for turn, name in enumerate(names)}
            asked = {stored_as(piece): piece for piece in wanted}
            held = [piece for piece in places if piece.name in turns]
            try:
                for piece, tensor in exchange(self.rank, held, read, [*asked], turns):
                    yield asked[piece], tensor
                    del tensor  # before the next arrives
            except Incomplete as error:
                raise BadInput(
                    "The checkpoint of step {} is another model's: it has no {} of this one's "
                    "size. Move it away, or give that model.",
                    self.manifest.step,
                    error,
                ) from None
