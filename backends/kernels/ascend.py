"""Ascend's fused operators, as Ascend/op-plugin declares them."""

from collections.abc import Iterator
from functools import cache

import torch
import torch_npu
from torch import Tensor

from seatrial.backends.kernels import portable
from seatrial.backends.kernels.products import grouped_matmul_of
from seatrial.backends.kernels.spec import Kernel, Need

# Under this `sparse_mode`, one mask of this size stands for the causal mask of any length.
_CAUSAL_MODE, _MASK_SIZE = 2, 2048
# These take the same mask, and align it with the last key.
_LAST_KEYS_MODE, _BAND_MODE = 3, 4
_BY_ROWS, _BY_INNER, _ONE_OUTPUT = 0, 2, 3


def ascend_kernels(need: Need, has_fused_operators: bool) -> Iterator[Kernel]:
    """The first 910 has few of them."""
    if has_fused_operators:
        yield Kernel("norm", "npu_rms_norm", _norm)
        yield Kernel("rope", "npu_rotary_mul", _rope)
        yield Kernel("swiglu", "npu_swiglu", _swiglu)
        yield Kernel("attention", "npu_fusion_attention", _attention)
        yield Kernel("masked_attention", "npu_fusion_attention", _masked_attention)
        yield Kernel("loss", "npu_cross_entropy_loss", _loss)
        yield Kernel("grouped_matmul", "npu_grouped_matmul", grouped_matmul_of(_grouped))
        # It takes a `grad_scale` and ignores it, so it would train without clipping.
        yield portable.fused_adamw(divides_gradients=False)
    if not need.is_compiled:
        yield portable.NORM_BY_HAND
    yield from portable.portable_kernels(need, fused_optimizer=False)


def _norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch_npu.npu_rms_norm(x, weight, epsilon=eps)[0]


def _rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return torch_npu.npu_rotary_mul(x, *(torch.cat([half, half], -1)[None] for half in (cos, sin)))


def _swiglu(gate_up: Tensor) -> Tensor:
    if not gate_up.numel():  # a rank whose experts got no tokens
        return gate_up.chunk(2, dim=-1)[0]
    return torch_npu.npu_swiglu(gate_up, dim=-1)


def _attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    mask, scale = _future(q.device), q.shape[-1] ** -0.5
    return torch_npu.npu_fusion_attention(
        q, k, v, q.shape[2], "BSND", atten_mask=mask, scale=scale, sparse_mode=_CAUSAL_MODE
    )[0]


def _masked_attention(q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
    mask, scale, how = _future(q.device), q.shape[-1] ** -0.5, {"sparse_mode": _LAST_KEYS_MODE}
    if window:
        how = {"sparse_mode": _BAND_MODE, "pre_tockens": window - 1, "next_tockens": 0}
    return torch_npu.npu_fusion_attention(
        q, k, v, q.shape[2], "BSND", atten_mask=mask, scale=scale, **how
    )[0]


@cache
def _future(device: torch.device) -> Tensor:
    return torch.ones(_MASK_SIZE, _MASK_SIZE, dtype=torch.bool, device=device).triu(1)


@torch.enable_grad()
def _loss(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    wide = logits.detach().float().requires_grad_()  # its losses have its input's precision
    losses = torch_npu.npu_cross_entropy_loss(wide, targets, reduction="none")[0]
    (gradient,) = torch.autograd.grad(losses, wide, torch.ones_like(losses))
    return losses.detach(), gradient.to(logits.dtype)


def _grouped(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    axis = _BY_ROWS if b.dim() == 3 else _BY_INNER
    (product,) = torch_npu.npu_grouped_matmul(
        [a], [b], group_list=ends.long(), split_item=_ONE_OUTPUT, group_type=axis
    )
    return product if axis == _BY_ROWS else product.view(len(ends), len(a), -1)
