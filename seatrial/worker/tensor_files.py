"""A folder with one safetensors file a rank, which between them hold each tensor once."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from seatrial.worker.engine.engine import Engine
from seatrial.worker.engine.state import Part, share_of


def file_of(folder: Path, rank: int) -> Path:
    return folder / f"part-{rank:05d}.safetensors"


def write_shares(engine: Engine, parts: Sequence[Part], folder: Path) -> Path:
    """Each rank writes its share into a new `folder`, and returns its own file."""
    rank = engine.rank
    if rank.index == 0:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
    rank.barrier()
    file = file_of(folder, rank.index)
    save_file(dict(share_of(engine, parts)), file)
    flush(file)
    return file


@contextmanager
def open_shares(files: Iterable[Path]) -> Iterator[tuple[list[str], Callable[[str], Tensor]]]:
    """The tensors' keys, and a function that reads one."""
    with ExitStack() as stack:
        opened = [stack.enter_context(safe_open(file, "pt")) for file in files]
        holder = {key: file for file in opened for key in file.keys()}  # noqa: SIM118
        yield sorted(holder), lambda key: holder[key].get_tensor(key)


def flush(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
