"""A decoder that only answers, as in an exam: whole on a rank, or shared out among all of them."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from seatrial.core.shape import Shape
from seatrial.distributed.collectives import gather_in_place
from seatrial.distributed.pieces import Piece
from seatrial.distributed.rank import Rank
from seatrial.model.config import shape_in
from seatrial.model.decoder import Decoder
from seatrial.model.huggingface import open_weights
from seatrial.model.parameters import bias_names, local_parameters

Source = Callable[[Sequence[Piece]], Iterable[tuple[Piece, Tensor]]]
"""Gives the pieces that it is asked for, in any order."""

_HOST = torch.device("cpu")
# A smaller model weighs less than torch itself, and its gathers would be all latency.
_LEAST_BYTES_TO_SHARD = 2**27


def is_worth_sharding(shape: Shape, dtype: torch.dtype, rank: Rank, asked: bool | None) -> bool:
    is_large = shape.params * dtype.itemsize > _LEAST_BYTES_TO_SHARD
    return rank.world > 1 and (is_large if asked is None else asked)


def files_source(folder: Path, shape: Shape) -> Source:
    def source(wanted: Sequence[Piece]) -> Iterator[tuple[Piece, Tensor]]:
        with open_weights(folder, shape) as read:
            yield from ((piece, read(piece)) for piece in wanted)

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
    index, world = (among.index, among.world) if among else (0, 1)
    shares: dict[int, Tensor] = {}
    views: dict[Piece, Tensor] = {}
    for local in local_parameters(model):
        each = math.ceil(local.size.numel() / world)
        shares[id(local.parameter)] = share = torch.zeros(each, dtype=dtype, device=device)
        views |= local.pieces(share, index * each)
    bias = model.routing.start_bias(shape, device)
    for name, layer in bias_names(shape).items():
        views[Piece.whole(name, [shape.experts])] = bias[layer, :, None]
    for piece, tensor in source([*views]):
        views[piece].copy_(tensor)
        del tensor
    owners = {
        module: own
        for module in model.modules()
        if (own := [(n, shares[id(w)], w.shape) for n, w in module.named_parameters(recurse=False)])
    }
    # Modules run one at a time, so each one's weights are gathered into the same room.
    most = max(sum(len(share) for _, share, _ in own) for own in owners.values())
    room = torch.empty(most * world if among else 0, dtype=dtype, device=device)
    for module, own in owners.items():
        start = 0
        for name, share, size in own:
            whole = room[start : (start := start + len(share) * world)] if among else share
            weight = nn.Parameter(whole[: size.numel()].view(size), requires_grad=False)
            setattr(module, name, weight)
            if among:
                module.register_forward_pre_hook(partial(_gather, whole, share))
    if among:
        model.register_forward_pre_hook(lambda *_: _go_on(among))
    return model.eval()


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
