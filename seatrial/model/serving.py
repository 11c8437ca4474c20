"""A decoder that only answers, as in an exam: whole on a rank, or shared out among all of them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from seatrial.backends.kernels.plain import Groups
from seatrial.core.shape import Shape
from seatrial.distributed.collectives import gather_in_place
from seatrial.distributed.pieces import Piece
from seatrial.distributed.rank import Rank
from seatrial.model.config import shape_in
from seatrial.model.decoder import Decoder
from seatrial.model.huggingface import open_weights
from seatrial.model.layers import Embedding, Head
from seatrial.model.parameters import LocalParameter, bias_names, local_parameters

Source = Callable[[Mapping[Piece, Tensor]], None]
"""Fills each tensor with its piece."""
_Chunk = tuple[Tensor, Tensor, Tensor]
"""Of a few rows of a weight: their room, this rank's slice, and themselves in that room."""

_HOST = torch.device("cpu")
# A smaller model weighs less than torch itself, and its gathers would be all latency.
_LEAST_BYTES_TO_SHARD = 2**27


def is_worth_sharding(shape: Shape, dtype: torch.dtype, rank: Rank, asked: bool | None) -> bool:
    is_large = shape.params * dtype.itemsize > _LEAST_BYTES_TO_SHARD
    return rank.world > 1 and (is_large if asked is None else asked)


def files_source(folder: Path, shape: Shape) -> Source:
    def source(views: Mapping[Piece, Tensor]) -> None:
        with open_weights(folder, shape) as read:
            for piece, view in views.items():
                read(piece, view)

    return source


def read_model(folder: Path) -> tuple[Decoder, int]:
    """The whole model on the host, ready to be evaluated, and the length of its context."""
    shape, context = shape_in(folder)
    return loaded(shape, files_source(folder, shape)), context


def loaded(
    shape: Shape,
    source: Source,
    device: torch.device = _HOST,
    dtype: torch.dtype = torch.float32,
    among: Rank | None = None,
) -> Decoder:
    """With `among`, it holds this rank's share of each weight, and must be used `in_step`."""
    with torch.device("meta"):
        model = Decoder(shape)
    views = _Shares(model, among, dtype, device).views
    bias = model.routing.start_bias(shape, device)
    for name, layer in bias_names(shape).items():
        views[Piece.whole(name, [shape.experts])] = bias[layer, :, None]
    source(views)
    if among:
        model.register_forward_pre_hook(lambda *_: _go_on(among))
    return model.eval()


class _Shares:
    """Gives a model that has no weights this rank's slices of them, and has it gather the rest."""

    def __init__(
        self, model: Decoder, among: Rank | None, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.views: dict[Piece, Tensor] = {}
        """What is to be filled."""
        self._index, self._world = (among.index, among.world) if among else (0, 1)
        self._zeros = partial(torch.zeros, dtype=dtype, device=device)
        locals_ = {id(local.parameter): local for local in local_parameters(model)}
        owners = {
            module: [(name, locals_[id(weight)]) for name, weight in weights]
            for module in model.modules()
            if (weights := [*module.named_parameters(recurse=False)])
        }
        # Modules run one at a time, so all gather into one room. The largest take it in chunks.
        sizes = [
            sum(
                local.size[bool(_by_chunks(module, local)) :].numel() + self._world
                for _, local in own
            )
            for module, own in owners.items()
        ]
        self._room = self._zeros(max(sizes) if among else 0)
        slices: dict[str, Tensor] = {}  # a tied weight has two owners
        chunks: dict[str, list[_Chunk]] = {}
        for module, own in owners.items():
            start = 0
            for name, local in own:
                if among and (forward := _by_chunks(module, local)):
                    if local.name not in chunks:
                        chunks[local.name] = [*self._chunks(local)]
                    module.forward = partial(forward, chunks[local.name])
                    continue
                count = local.size.numel()
                if local.name not in slices:
                    slices[local.name] = self._slice(local, 0, count)
                whole = share = slices[local.name]
                if among:
                    whole = self._room[start : (start := start + len(share) * self._world)]
                    module.register_forward_pre_hook(partial(_gather, whole, share))
                setattr(module, name, nn.Parameter(whole[:count].view(local.size), False))

    def _slice(self, local: LocalParameter, start: int, count: int) -> Tensor:
        share = self._zeros(each := math.ceil(count / self._world))
        before = self._index * each
        self.views |= local.pieces(share[: max(0, count - before)], start + before)
        return share

    def _chunks(self, local: LocalParameter) -> Iterator[_Chunk]:
        one, total = local.size[1:].numel(), local.size.numel()
        for start in range(0, total, most := (len(self._room) - self._world) // one * one):
            share = self._slice(local, start, count := min(most, total - start))
            weights = self._room[:count].view(-1, *local.size[1:])
            yield self._room[: len(share) * self._world], share, weights


def _by_chunks(module: nn.Module, local: LocalParameter) -> Callable[..., Tensor] | None:
    """Its forward pass, if that can take its weight a few experts or words at a time."""
    if local.is_expert:
        return _through_experts
    if isinstance(module, Embedding):
        return _embedded
    return _through_head if isinstance(module, Head) else None


def _in_turn(chunks: Sequence[_Chunk]) -> Iterator[Tensor]:
    for whole, share, weights in chunks:
        _gather(whole, share)
        yield weights


def _through_experts(chunks: Sequence[_Chunk], rows: Tensor, groups: Groups) -> Tensor:
    each = iter(rows.split(groups.counts))
    return torch.cat([next(each) @ weight.T for few in _in_turn(chunks) for weight in few])


def _embedded(chunks: Sequence[_Chunk], tokens: Tensor) -> Tensor:
    embedded = None
    for words in _in_turn(chunks):
        found = words[tokens.clamp(0, len(words) - 1)]
        embedded = found if embedded is None else found.where(tokens[..., None] >= 0, embedded)
        tokens = tokens - len(words)
    assert embedded is not None
    return embedded


def _through_head(chunks: Sequence[_Chunk], x: Tensor, targets: Tensor | None = None) -> Tensor:
    """The logits, or the mean loss on `targets`."""
    if targets is None:
        counts = [len(words) for *_, words in chunks]
        logits = x.new_empty(*x.shape[:-1], sum(counts))
        for some, words in zip(logits.split(counts, -1), _in_turn(chunks), strict=True):
            some.copy_(x @ words.T)
        return logits
    totals, picked, rows = [], [], targets.reshape(-1, 1)
    for words in _in_turn(chunks):
        logits, here = (x.flatten(0, 1) @ words.T).float(), rows.clamp(0, len(words) - 1)
        totals.append(logits.logsumexp(-1))
        picked.append(logits.gather(-1, here).where(here == rows, 0).flatten())
        rows = rows - len(words)
    return (torch.stack(totals).logsumexp(0) - torch.stack(picked).sum(0)).mean()


@contextmanager
def in_step(model: Decoder | None, rank: Rank) -> Iterator[None]:
    """Around a rank's use of a shared-out model, whose every pass ends with one use of its head.

    A rank that has finished goes on lending its share, by passes of one token, until all have.
    """
    yield
    if model is not None:
        with torch.no_grad():
            while rank.total([0.0]) != [0]:
                model.head(model.forward(torch.zeros(1, 1, dtype=torch.long, device=rank.device)))


@torch.inference_mode(False)  # gloo's own threads could not write into its tensors
def _go_on(rank: Rank) -> None:
    rank.total([1.0])


@torch.inference_mode(False)
def _gather(whole: Tensor, share: Tensor, *_: object) -> None:
    gather_in_place(whole, share)
