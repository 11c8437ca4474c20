"""RoPE's angles, with linear, Llama 3's or YaRN's scaling."""

import math

import torch
from torch import Tensor

from seatrial.core.shape import RopeScaling, Shape


def rotations(index: Tensor, shape: Shape, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Cosines and sines: tokens, 1, half the rotated size.

    They are no buffers: DeepSpeed would cast those to half precision, which blurs late positions.
    """
    pairs = torch.arange(shape.rotated_size // 2, device=index.device).float()
    speeds, scaling = 1.0 / shape.rope_base ** (2 * pairs / shape.rotated_size), shape.rope_scaling
    if scaling:
        speeds = torch.lerp(speeds / scaling.factor, speeds, _kept(scaling, pairs, speeds, shape))
    angles = torch.outer(index.float(), speeds)[:, None]
    cos, sin = angles.cos(), angles.sin()
    if scaling and scaling.amplitude != 1:
        cos, sin = cos * scaling.amplitude, sin * scaling.amplitude
    return cos.to(dtype), sin.to(dtype)


def _kept(scaling: RopeScaling, pairs: Tensor, speeds: Tensor, shape: Shape) -> Tensor:
    """How much of its own speed each pair keeps. The fast ones tell neighbours apart."""
    if not (context := scaling.original_context):
        low, high = scaling.ramp or (math.inf, math.inf)
        return ((speeds / math.tau - low) / (high - low)).nan_to_num().clamp(0, 1)
    # The pairs that turn so many times over the original context.
    first, last = (
        len(pairs) * math.log(context / (turns * math.tau), shape.rope_base)
        for turns in (scaling.beta_fast, scaling.beta_slow)
    )
    if scaling.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, shape.rotated_size - 1)
    return 1 - ((pairs - first) / (last - first or 1e-3)).clamp(0, 1)
