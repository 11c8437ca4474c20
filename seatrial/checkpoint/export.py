"""Exports the trained model, with its tokenizer, as one Hugging Face folder."""

import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor

from seatrial.checkpoint.checkpointer import fresh_draft
from seatrial.checkpoint.manifest import PICKED_FILE, Export, Picked
from seatrial.core.errors import RunFailed, first_line
from seatrial.core.shape import Shape
from seatrial.distributed.pieces import Piece, everyones, exchange
from seatrial.distributed.rank import Rank
from seatrial.files.visibility import refresh
from seatrial.model.config import PICTURE_MARK, exported_config
from seatrial.model.huggingface import ModelWriter

_NONE_YET = 1e30  # the ranks sum it, which an infinity would not survive
_TOKENIZERS_FILES = (
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt"),
    *("chat_template.*", "generation_config.json"),
)


class ExportFailed(RunFailed):
    """The weights could not be written. Training them again would not help."""


def best_exported(spec: Export) -> float:
    """The exported model's validation loss, read from the disk so that it outlives a restart."""
    refresh([spec.folder.parent])
    file = spec.folder / PICKED_FILE
    return Picked.model_validate_json(file.read_bytes()).val_loss if file.exists() else _NONE_YET


def export(
    spec: Export,
    rank: Rank,
    share: Mapping[Piece, Tensor],
    shape: Shape,
    context: int,
    start: Path | None,
    picked: Picked | None = None,
) -> None:
    """Each file is written by one rank, to which the others send its tensors one at a time."""
    draft = fresh_draft(spec.folder.with_name(f".{spec.folder.name}.draft"), rank)
    # Only rank 0 reads the files that the config comes from.
    with _together(spec, rank, draft) as attempt:
        config: dict[str, object] = {}
        if rank.index == 0:
            attempt(
                lambda: config.update(
                    exported_config(shape, context, start, _begin(spec, draft, start))
                )
            )
    writer = ModelWriter(shape, everyones(config, rank)[0])
    files = [*writer.files]
    # Spread over the nodes. A rank's files follow one another, and all ranks' are side by side.
    stride = max(1, rank.world // len(files))
    most = max(map(len, writer.files.values()))
    turns = {
        name: number // rank.world * most + place
        for number, file in enumerate(files)
        for place, name in enumerate(writer.files[file])
    }
    own = [file for number, file in enumerate(files) if number * stride % rank.world == rank.index]
    wanted = [Piece.whole(name, writer.sizes[name]) for file in own for name in writer.files[file]]

    def read(piece: Piece, part: Piece) -> Tensor:
        return share[piece][part.within(piece)].cpu()

    arriving = exchange(rank, [*share], read, wanted, turns)
    with _together(spec, rank, draft) as attempt:
        for file in own:
            attempt(lambda: draft.mkdir(parents=True, exist_ok=True))
            attempt(lambda: writer.write_file(draft / file, lambda: next(arriving)[1]))  # noqa: B023
        for _ in arriving:  # the others still need this rank's pieces
            pass
    with _together(spec, rank, draft) as attempt:
        if rank.index == 0:
            attempt(lambda: _commit(spec, draft, writer, picked))


@contextmanager
def _together(
    spec: Export, rank: Rank, draft: Path
) -> Iterator[Callable[[Callable[[], object]], None]]:
    """Gives what runs a step, unless one has failed. A disk error on one rank raises on all."""
    problems: list[str] = []

    def attempt(work: Callable[[], object]) -> None:
        try:
            if not problems:
                work()
        except OSError as error:
            problems.append(error.strerror or first_line(error))

    yield attempt
    if found := [problem for some in everyones(problems, rank) for problem in some]:
        shutil.rmtree(draft, ignore_errors=True)
        raise ExportFailed(
            "The model could not be written to {}: {}. Mend that. The same command with the same "
            "out then exports it from the last checkpoint.",
            spec.folder,
            found[0],
        )


def _begin(spec: Export, draft: Path, start: Path | None) -> dict[str, int | None]:
    """Copies what goes with the weights, and returns the special tokens' ids."""
    draft.mkdir(parents=True)
    patterns = ["*.py", *(() if spec.tokenizer else _TOKENIZERS_FILES)]
    for file in (file for pattern in patterns for file in (start.glob(pattern) if start else ())):
        if file.is_file():
            shutil.copyfile(file, draft / file.name)
    if not spec.tokenizer:
        return {}
    shutil.copytree(spec.tokenizer, draft, copy_function=shutil.copyfile, dirs_exist_ok=True)
    settings = json.loads((file := draft / "tokenizer_config.json").read_bytes())
    # transformers 4 would add token types, which `generate` refuses.
    settings.setdefault("model_input_names", ["input_ids", "attention_mask"])
    file.write_text(json.dumps(settings, indent=2), "utf-8")
    added = json.loads((draft / "tokenizer.json").read_bytes())["added_tokens"]
    ids = {token["content"]: token["id"] for token in added}
    return {"end": ids.get(settings["eos_token"]), "picture": ids.get(PICTURE_MARK)}


def _commit(spec: Export, draft: Path, writer: ModelWriter, picked: Picked | None) -> None:
    writer.describe(draft)
    if picked:
        (draft / PICKED_FILE).write_text(picked.model_dump_json(), "utf-8")
    shutil.rmtree(spec.folder, ignore_errors=True)
    draft.rename(spec.folder)
