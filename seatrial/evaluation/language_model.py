"""A language model as an exam uses it, on rows that pack texts as a tree of shared prefixes."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from os.path import commonprefix
from pathlib import Path

import torch
from safetensors import SafetensorError
from tokenizers import Tokenizer
from torch import Tensor

from seatrial.backends.kernels.plain import DTYPES
from seatrial.checkpoint.finding import in_shared_folder
from seatrial.checkpoint.manifest import steps_among
from seatrial.core.errors import BadInput, first_line
from seatrial.core.installed import require
from seatrial.core.messages import tr
from seatrial.core.shape import Shape
from seatrial.distributed.pieces import Piece
from seatrial.distributed.rank import Rank
from seatrial.evaluation.job import CheckpointOrigin, ScoreJob
from seatrial.model.attending import Keys, Visibility
from seatrial.model.config import read_config, shape_in
from seatrial.model.decoder import Decoder
from seatrial.model.families import config_of
from seatrial.model.huggingface import is_our_model
from seatrial.model.parameters import bias_names, tensor_sizes
from seatrial.model.serving import Source, files_source, is_worth_sharding, loaded

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Row:
    tokens: Tensor
    positions: Tensor
    mask: Tensor | None
    """Which of the past's and the row's tokens each sees. None: a plain text with no past."""
    past: Keys
    reads: Tensor
    """The tokens whose logits are wanted."""


class Pack:
    """A prefix tree of texts as one row. They must be added in sorted order."""

    def __init__(self, prefix: Tokens = (), past: Keys | None = None) -> None:
        self._past, self._known = past or [], len(prefix)
        self.last, self.last_path = prefix, list(range(len(prefix)))
        """The latest text, and the column of each of its tokens."""
        self._tokens: list[int] = []
        self._positions: list[int] = []
        self._branches: list[tuple[list[int], int]] = []

    def __len__(self) -> int:
        return len(self._tokens)

    def shared_with(self, text: Tokens, first_read: int) -> int:
        """How many tokens it can reuse. The KV cache has no logits, so a scored one is not."""
        shared = len(commonprefix([self.last, text]))
        is_in_past = first_read < shared and self.last_path[first_read] < self._known
        return first_read if is_in_past else shared

    def add(self, text: Tokens, first_read: int) -> list[int]:
        """Returns the column of each of its tokens."""
        shared, start = self.shared_with(text, first_read), self._known + len(self)
        if shared < len(text):
            self._branches.append((self.last_path[:shared], len(text) - shared))
        self._tokens += text[shared:]
        self._positions += range(shared, len(text))
        self.last = text
        self.last_path = [*self.last_path[:shared], *range(start, start + len(text) - shared)]
        return self.last_path

    def row(self, read_columns: Sequence[int], device: torch.device) -> Row:
        return Row(
            tokens=torch.tensor(self._tokens, device=device),
            positions=torch.tensor(self._positions, device=device),
            mask=self._mask().to(device) if self._known or len(self._branches) > 1 else None,
            past=self._past,
            reads=torch.tensor(read_columns, device=device) - self._known,
        )

    def following(self, text: Tokens, first_read: int, present: Keys) -> "Pack":
        """The next pack, whose past is what `text` shares with this one's last."""
        shared = min(len(commonprefix([self.last, text])), first_read)
        if not shared:
            return Pack()
        columns = torch.tensor(self.last_path[:shared], device=present[0][0].device)
        return Pack(text[:shared], [(k[:, :, columns], v[:, :, columns]) for k, v in present])

    def _mask(self) -> Tensor:
        mask, start = torch.zeros(len(self), self._known + len(self), dtype=torch.bool), 0
        for stem, length in self._branches:
            rows, own = slice(start, start + length), self._known + start
            mask[rows, stem] = True
            mask[rows, own : own + length] = torch.ones(length, length, dtype=torch.bool).tril()
            start += length
        return mask


@dataclass(frozen=True)
class LanguageModel:
    context: int
    device: torch.device
    encode: Callable[[Sequence[str], bool], list[list[int]]]
    """Texts' tokens, with nothing added. Special tokens are read only in a chat's own marks."""
    decode: Callable[[list[int]], str]
    opening: list[int]
    """What the model expects before any plain text."""
    ends: frozenset[int]
    read: Callable[[Row], tuple[Tensor, Keys]]
    """The logits of the row's reads, and the past with the row added."""
    chat: Callable[..., str] | None = None
    """Writes a conversation out, up to the start of the reply. Keywords go to the template."""
    sharded: Decoder | None = None
    """The decoder, if each rank holds a share of it."""


def load_language_model(job: ScoreJob, rank: Rank) -> LanguageModel:
    """Every rank must call it."""
    folder, dtype, device = job.model, DTYPES[job.precision], rank.device
    try:
        origin = job.origin
        shape, context = (origin.shape, origin.context) if origin else _known_shape(folder)
        is_sharded = shape is not None and is_worth_sharding(shape, dtype, rank, job.shard)
        # Only transformers' tokenizers read a chat template, and it has no class for some shapes.
        is_plain = not job.prompting.chat or (shape and not config_of(shape, context))
        has_our_tokenizer = origin or (shape and is_our_model(folder) and is_plain)
        has_our_tokenizer = has_our_tokenizer or (shape and _has_own_code(folder))
        if not has_our_tokenizer:
            require(f"eval.model={folder}", "transformers")
            from seatrial.evaluation import huggingface
        if not (shape and (has_our_tokenizer or is_sharded)):
            return huggingface.load_huggingface(folder, device, dtype)
        source = _checkpoint(folder, origin, rank) if origin else files_source(folder, shape)
        model = loaded(shape, source, device, dtype, rank if is_sharded else None)
        if has_our_tokenizer:
            lm = _ours(model, context, origin.tokenizer if origin else folder, device)
        else:
            lm = huggingface.with_its_tokenizer(folder, reader_of(model), context, device)
        return replace(lm, sharded=model if is_sharded else None)
    except (OSError, ValueError, KeyError, ImportError, SafetensorError) as error:
        reason = first_line(error)
        raise BadInput(
            "eval.model={} cannot be loaded as a causal model: {}", folder, reason
        ) from error


def _has_own_code(folder: Path) -> bool:
    return read_config(folder)["model_type"] == "telechat"


def _known_shape(folder: Path) -> tuple[Shape | None, int]:
    """None for a model that only transformers can run."""
    try:
        return shape_in(folder)
    except BadInput:
        if is_our_model(folder):
            raise
        return None, 0


def _checkpoint(folder: Path, origin: CheckpointOrigin, rank: Rank) -> Source:
    if not (found := in_shared_folder(folder, steps_among([folder.name])[0], rank)):
        raise ValueError(tr("the checkpoint is damaged"))
    biases, table = bias_names(origin.shape), found.manifest.counters.router_bias or []

    def source(views: Mapping[Piece, Tensor]) -> None:
        asked = {
            one._replace(name=f"weight/{one.name}"): view
            for one, view in views.items()
            if one.name not in biases
        }
        names = [f"weight/{name}" for name in tensor_sizes(origin.shape)]
        for piece, tensor in found.read([*asked], names):
            asked[piece].copy_(tensor)
            del tensor  # before the next is read
        for piece in (one for one in views if one.name in biases):
            views[piece].copy_(torch.tensor(table[biases[piece.name]])[:, None])

    return source


def reader_of(model: Decoder) -> Callable[[Row], tuple[Tensor, Keys]]:
    def read(row: Row) -> tuple[Tensor, Keys]:
        visibility = Visibility(row.positions, row.mask, row.past)
        features = model(row.tokens[None], visibility=visibility)[0]
        return model.head(features[row.reads]), visibility.present

    return read


def _ours(model: Decoder, context: int, folder: Path, device: torch.device) -> LanguageModel:
    tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8"))
    tokenizer.encode_special_tokens = True
    settings = json.loads((folder / "tokenizer_config.json").read_bytes())
    end = tokenizer.token_to_id(settings.get("eos_token") or "")

    return LanguageModel(
        context=context,
        device=device,
        encode=lambda texts, _: [tokenizer.encode(t, add_special_tokens=False).ids for t in texts],
        decode=tokenizer.decode,
        opening=[],
        ends=frozenset([] if end is None else [end]),
        read=reader_of(model),
    )
