"""Checkpoints: safetensors and a JSON manifest, so that loading one runs no code.

The data position and the learning rate follow from the step, and training draws no random
numbers, so neither needs saving.
"""

import os
import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import Literal

import torch.distributed as dist
from pydantic import ValidationError
from safetensors import safe_open
from safetensors.torch import save_file

from seatrial.core.errors import BadInput
from seatrial.core.events import Warned
from seatrial.core.files import draft_of, sha256_of
from seatrial.core.jobs import Checkpointing
from seatrial.core.spec import Record
from seatrial.worker import state
from seatrial.worker.engine import Engine
from seatrial.worker.rank import Rank

MANIFEST_FILE = "checkpoint.json"


class Manifest(Record):
    format: Literal[1] = 1
    step: int
    counters: state.Counters
    sha256: dict[str, str]


def save(engine: Engine, rank: Rank, spec: Checkpointing, step: int) -> None:
    folder = spec.folder / f"step-{step:08d}"
    draft = draft_of(folder)
    if rank.index == 0:
        for stale in spec.folder.glob(draft_of(Path("step-*")).name):
            shutil.rmtree(stale)
        draft.mkdir(parents=True)
    rank.barrier()

    # The ranks take turns to keep a tensor, so each holds and writes only its share.
    mine = {
        f"{part}/{name}": tensor
        for part in state.PARTS
        for turn, (name, tensor) in enumerate(state.tensors_of(engine, part))
        if turn % rank.world == rank.index
    }
    file = draft / f"part-{rank.index:05d}.safetensors"
    save_file(mine, file)
    _flush(file)
    checksums: list[tuple[str, str]] = [("", "")] * rank.world
    dist.all_gather_object(checksums, (file.name, sha256_of(file)))

    if rank.index == 0:
        manifest = Manifest(step=step, counters=state.counters_of(engine), sha256=dict(checksums))
        (draft / MANIFEST_FILE).write_text(manifest.model_dump_json(indent=2), "utf-8")
        _flush(draft / MANIFEST_FILE)
        shutil.rmtree(folder, ignore_errors=True)
        draft.rename(folder)
        for old in [path for path in _newest_first(spec) if path <= folder][spec.keep :]:
            shutil.rmtree(old)


def resume(engine: Engine, rank: Rank, spec: Checkpointing) -> int:
    """Loads the newest whole checkpoint and returns its step, or 0 if there is none."""
    for folder in _newest_first(spec):
        manifest = _verified(folder, rank)
        if manifest is None:
            rank.emit(
                Warned(message=f"The checkpoint {folder.name} is damaged and was passed over.")
            )
            continue
        with ExitStack() as stack:
            files = [
                stack.enter_context(safe_open(folder / name, "pt")) for name in manifest.sha256
            ]
            holder = {key: file for file in files for key in file.keys()}  # noqa: SIM118
            state.restore(
                engine,
                manifest.counters,
                lambda name, part: holder[f"{part}/{name}"].get_tensor(f"{part}/{name}"),  # noqa: B023
            )
        return manifest.step
    return 0


def _newest_first(spec: Checkpointing) -> list[Path]:
    return sorted(spec.folder.glob("step-*"), reverse=True)


def _verified(folder: Path, rank: Rank) -> Manifest | None:
    """The ranks share the hashing, and agree on the answer."""
    manifest = None
    try:
        manifest = Manifest.model_validate_json((folder / MANIFEST_FILE).read_bytes())
        mine = list(manifest.sha256.items())[rank.index :: rank.world]
        whole = all(sha256_of(folder / name) == checksum for name, checksum in mine)
    except OSError:
        whole = False
    except ValidationError as error:
        if error.errors()[0]["loc"] == ("format",):
            raise BadInput(f"{folder} has a newer checkpoint format. Upgrade seatrial.") from None
        whole = False
    return manifest if rank.total([float(whole)]) == [rank.world] else None


def _flush(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
