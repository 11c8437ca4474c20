"""A decoder's weights by name: which pieces of them a rank holds, and their initial values."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor, nn

from seatrial.core.shape import Shape
from seatrial.distributed.mesh import Shard
from seatrial.distributed.pieces import Piece
from seatrial.model.decoder import Decoder
from seatrial.model.layers import GroupedLinear, Sharded


@dataclass(frozen=True)
class LocalParameter:
    """A parameter, or the shard of one, that this rank holds."""

    name: str
    """The same in every layout."""
    parameter: nn.Parameter
    shard: Shard | None
    is_copy: bool
    """The last stage's copy of a tied embedding."""
    experts: range | None = None
    """The experts whose weights it stacks."""

    @property
    def is_expert(self) -> bool:
        return self.experts is not None

    @property
    def size(self) -> torch.Size:
        """Under ZeRO-3 a parameter has no shape of its own."""
        return getattr(self.parameter, "ds_shape", self.parameter.shape)

    @property
    def names(self) -> list[str]:
        """Of the tensors in it. Each expert has its own, so that any rank can take any."""
        numbered = [self.name.replace(".experts.", f".experts.{n}.") for n in self.experts or ()]
        return numbered or [self.name]

    def pieces(self, flat: Tensor, start: int = 0) -> Iterator[tuple[Piece, Tensor]]:
        """Views of `flat`, which stands for the parameter's elements from `start` on."""
        whole, shard = Piece.whole("", self.size[self.is_expert :]), self.shard
        is_by_rows = shard and shard.dim == self.is_expert
        sections = shard.slices if shard and is_by_rows else [whole.rows]
        columns = shard.slices[0] if shard and not is_by_rows else whole.columns
        done, before = 0, -start
        for name in self.names:
            for rows in sections:
                count = len(rows) * len(columns)
                ends = max(0, -before), min(count, len(flat) - before)
                for piece in Piece(name, rows, columns).cut(*ends):
                    yield (
                        piece,
                        flat[done : (done := done + math.prod(piece.size))].view(piece.size),
                    )
                before += count


def local_parameters(model: Decoder) -> Iterator[LocalParameter]:
    for name, parameter in model.named_parameters():
        owner, _, attribute = name.rpartition(".")
        module = model.get_submodule(owner)
        is_split = isinstance(module, Sharded) and module.axis.size > 1
        shard = module.shards.get(attribute) if is_split else None  # type: ignore[operator, union-attr]
        is_copy = model.shape.is_tied and name == "head.weight"
        experts = module.experts if isinstance(module, GroupedLinear) else None
        name = "embed.weight" if is_copy else name
        yield LocalParameter(name, parameter, shard, is_copy, experts)


@lru_cache(2)
def tensor_sizes(shape: Shape) -> dict[str, tuple[int, ...]]:
    """Of the whole model's weights, from the embedding up."""
    with torch.device("meta"):
        model = Decoder(shape)
    return {
        name: tuple(local.size[local.is_expert :])
        for local in local_parameters(model)
        for name in local.names
    }


def bias_names(shape: Shape) -> dict[str, int]:
    """The routers' balancing biases, which no optimizer trains, each with its layer."""
    layers = () if shape.bias_rate is None else filter(shape.has_experts, range(shape.layers))
    return {f"blocks.{layer}.ffn.router.bias": layer for layer in layers}


def initial_weight(name: str, size: Sequence[int], shape: Shape, seed: int) -> Tensor:
    if len(size) == 1:
        return torch.zeros(size) if name.endswith("bias") else torch.ones(size)
    digest = hashlib.sha256(f"{seed}/{name}".encode()).digest()
    # Drawn on the host: accelerators' generators give other numbers from the same seed.
    generator = torch.Generator().manual_seed(int.from_bytes(digest[:7], "big"))
    is_vision = name.startswith("vision.")
    # Nguyen and Salazar's "small init" suits every width on a ladder; a fixed 0.02 suits 1,000.
    deviation = math.sqrt(2 / (5 * (size[1] if is_vision else shape.hidden)))
    if name.endswith(("out.weight", "down.weight")):  # these all add into the residual stream
        deviation /= math.sqrt(2 * (shape.vision_layers if is_vision else shape.layers))
    return torch.randn(size, generator=generator).mul_(deviation)
