"""Checkpoints: safetensors and a JSON manifest, so that loading one runs no code.

The data position and the learning rate follow from the step, and training draws no random
numbers, so neither needs saving.
"""

import shutil
from pathlib import Path
from typing import Literal

import torch.distributed as dist
from pydantic import ValidationError

from seatrial.core.errors import BadInput
from seatrial.core.events import Warned
from seatrial.core.files import draft_of, sha256_of
from seatrial.core.jobs import Checkpointing
from seatrial.core.spec import Record
from seatrial.worker.engine import state
from seatrial.worker.engine.engine import Engine
from seatrial.worker.rank import Rank
from seatrial.worker.tensor_files import flush, open_shares, write_shares

MANIFEST_FILE = "checkpoint.json"


class Manifest(Record):
    format: Literal[1] = 1
    step: int
    counters: state.Counters
    sha256: dict[str, str]


def save(engine: Engine, spec: Checkpointing, step: int) -> None:
    rank, folder = engine.rank, spec.folder / f"step-{step:08d}"
    draft = draft_of(spec.folder / "next")
    file = write_shares(engine, state.PARTS, draft)
    checksums: list[tuple[str, str]] = [("", "")] * rank.world
    dist.all_gather_object(checksums, (file.name, sha256_of(file)))

    if rank.index == 0:
        manifest = Manifest(step=step, counters=state.counters_of(engine), sha256=dict(checksums))
        (draft / MANIFEST_FILE).write_text(manifest.model_dump_json(indent=2), "utf-8")
        flush(draft / MANIFEST_FILE)
        shutil.rmtree(folder, ignore_errors=True)
        draft.rename(folder)
        for old in [path for path in _newest_first(spec) if path <= folder][spec.keep :]:
            shutil.rmtree(old)


def resume(engine: Engine, spec: Checkpointing) -> int:
    """Loads the newest whole checkpoint and returns its step, or 0 if there is none."""
    rank = engine.rank
    for folder in _newest_first(spec):
        manifest = _verified(folder, rank)
        if manifest is None:
            rank.emit(
                Warned(message=f"The checkpoint {folder.name} is damaged and was passed over.")
            )
            continue
        with open_shares(folder / name for name in manifest.sha256) as (keys, read):
            state.restore(engine, manifest.counters, keys, read)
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
