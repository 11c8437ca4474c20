"""Checkpoint settings, and the format: safetensors and a JSON manifest, so loading runs no code."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, ValidationError

from seatrial.core.errors import BadInput
from seatrial.core.spec import Count, CountOrZero, Record, Spec, UserPath
from seatrial.core.store import key_of
from seatrial.core.writing import sha256_of
from seatrial.files.visibility import unseen

MANIFEST_FILE = "checkpoint.json"
COPY = ".copy"
"""Ends the keys of a pipeline's second tied embedding, whose last bits drift from the first's."""
_NAME = re.compile(r"step-(\d+)")

PICKED_FILE = "picked.json"


class CheckpointSpec(Spec):
    every: CountOrZero = 200
    """Steps between checkpoints. With 0, only an interruption and the last step write one."""
    final: bool = True
    """Whether the last step writes one. A run that only measures speed needs none."""
    keep: Count = 2
    """How many of the newest checkpoints are kept in the local tier."""
    local: UserPath | None = None
    """The local tier: a fast folder. Unset: `train/checkpoints` in `out`."""
    per_node: bool = False
    """Whether `checkpoint.local` is on each node's own disk. It needs `checkpoint.durable`."""
    durable: str | None = None
    """The durable tier: a folder, or any fsspec URL such as `s3://bucket/path`. Unset: none."""
    durable_every: Count = 1
    """A checkpoint is copied there if its step is a multiple of this. The last one always is."""
    durable_keep: Count = 2
    """How many of the newest copies are kept there."""


class Checkpointing(CheckpointSpec):
    folder: Path
    name: str = "run"
    """Of the run's folder in the durable tier."""
    mark: str | None = None
    """What the launcher has left in that folder, for the nodes to find."""
    has_saved: bool = False
    """In an earlier command."""


class Trunk(Checkpointing):
    """Checkpoints of a WSD schedule's stable phase, shared by runs of several lengths."""

    fork: CountOrZero
    """This run's last step at the stable rate. Nothing later is saved or loaded."""


class Export(Spec):
    folder: Path
    tokenizer: Path | None
    keeps_best: bool = False
    """It holds the weights of the lowest validation loss, and not the last."""


class Counters(Record):
    adam_steps: int
    """Fewer than the run's steps where some were skipped."""
    loss_scaler: dict[str, int | float]
    router_bias: list[list[float]] | None = None
    """By layer and expert."""


class Position(Record):
    """The data position. With the step, the seed fixes every sample and random number to come."""

    seed: int
    samples_seen: int
    lr: float
    passed_over: list[int]
    """Steps whose batches a rollback gave up."""
    recent_losses: list[float]
    shuffle: str = "table"


class Manifest(Record):
    format: Literal[1, 2] = 2
    """In format 1 the files hold whole tensors, and in 2 pieces."""
    step: int
    counters: Counters
    sha256: dict[Annotated[str, Field(pattern=r"^part-\d+\.safetensors$")], str]
    position: Position | None = None
    checksum: str | None = None
    """Of the rest of this manifest."""

    def sealed(self) -> "Manifest":
        rest = self.model_dump(mode="json", exclude={"checksum"})
        if self.format == 1:
            del rest["counters"]["router_bias"]
            (rest["position"] or {}).pop("shuffle", None)
        return self.model_copy(update={"checksum": key_of(rest)})

    def text(self) -> bytes:
        return self.model_dump_json(indent=2).encode()


def name_of(step: int) -> str:
    return f"step-{step:08d}"


def steps_among(names: Iterable[str]) -> list[int]:
    """The steps that these checkpoint names give, newest first."""
    return sorted(
        (int(found[1]) for name in names if (found := _NAME.fullmatch(name))), reverse=True
    )


def steps_in(folder: Path) -> list[int]:
    return steps_among(path.name for path in folder.glob("step-*"))


def parse_manifest(text: bytes, step: int) -> Manifest | None:
    """The manifest, or None if it is damaged."""
    try:
        manifest = Manifest.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        if first["loc"] == ("format",) and _is_really_newer(text, step):
            raise BadInput(
                "{} has a newer checkpoint format. Upgrade seatrial.", name_of(step)
            ) from None
        return None
    is_sealed = manifest.checksum in (None, manifest.sealed().checksum)
    return manifest if is_sealed and manifest.step == step else None


def _is_really_newer(text: bytes, step: int) -> bool:
    """False if the checksum shows that only the format's number was damaged."""
    fields = json.loads(text)
    as_ours = (parse_manifest(json.dumps(fields | {"format": n}).encode(), step) for n in (1, 2))
    return isinstance(fields["format"], int) and not any(one and one.checksum for one in as_ours)


def await_checkpoint(folder: Path, step: int, part: int = 0, parts: int = 1) -> None:
    """Waits for this part of its files, so that one that shows late is not taken for damaged."""
    if not unseen([file := folder / MANIFEST_FILE]):
        manifest = parse_manifest(file.read_bytes(), step)
        unseen(folder / name for name in [*(manifest.sha256 if manifest else ())][part::parts])


def verified(folder: Path, step: int, part: int = 0, parts: int = 1) -> Manifest | None:
    """The manifest, if it and this part of its files are whole."""
    try:
        manifest = parse_manifest((folder / MANIFEST_FILE).read_bytes(), step)
        files = list(manifest.sha256.items())[part::parts] if manifest else []
        return manifest if all(sha256_of(folder / name) == sha for name, sha in files) else None
    except FileNotFoundError:  # another error may be a mount's, and says nothing of the files
        return None


class Picked(Record):
    """Which step's weights an exported model has."""

    format: Literal[1] = 1
    step: int
    val_loss: float
