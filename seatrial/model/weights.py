"""Initial weights. Each depends only on the seed and its name, so no layout changes it."""

import hashlib
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from seatrial.core.shape import Shape


def initial_weight(name: str, size: Sequence[int], shape: Shape, seed: int) -> Tensor:
    if len(size) == 1:
        return torch.zeros(size) if name.endswith("bias") else torch.ones(size)
    digest = hashlib.sha256(f"{seed}/{name}".encode()).digest()
    # Drawn on the host: accelerators' generators give other numbers from the same seed.
    generator = torch.Generator().manual_seed(int.from_bytes(digest[:7]))
    # Nguyen and Salazar's "small init" suits every width on a ladder; a fixed 0.02 suits 1,000.
    deviation = math.sqrt(2 / (5 * shape.hidden))
    if name.endswith(("out.weight", "down.weight")):
        deviation /= math.sqrt(2 * shape.layers)  # these all add into the residual stream
    return torch.randn(size, generator=generator) * deviation
