"""The kernels of GPUs that torch drives as `cuda`: NVIDIA's, and AMD's under ROCm.

The plain linear and norm are the vendor's own kernels already, and the compiler fuses the rest.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from seatrial.backends.kernels import plain, portable
from seatrial.backends.kernels.fp8 import fp8_kernel
from seatrial.backends.kernels.products import grouped_matmul_of
from seatrial.backends.kernels.spec import Kernel, Need

_AMPERE, _HOPPER, _BLACKWELL = 8, 9, 10


def cuda_kernels(need: Need, generation: int | None) -> Iterator[Kernel]:
    """`generation` is the major compute capability of an NVIDIA GPU."""
    dtype = plain.DTYPES[need.precision]
    if need.precision == "fp8":
        yield fp8_kernel(is_emulated=False)
    is_large = generation in (_HOPPER, _BLACKWELL)
    # cuDNN's uses Hopper's own instructions, but builds a graph for each new length.
    if dtype != torch.float32 and is_large and not need.is_ragged:
        yield _attention("cudnn", SDPBackend.CUDNN_ATTENTION)
    if dtype != torch.float32 and (generation or _AMPERE) >= _AMPERE:
        yield _attention("flash", SDPBackend.FLASH_ATTENTION)
        yield Kernel("masked_attention", "flash", _masked_flash_attention)
    yield Kernel("attention", "efficient", _efficient_attention)
    yield Kernel("masked_attention", "efficient", _masked_efficient_attention)
    # Elsewhere torch loops over the groups, and waits for the device at each of its six calls.
    if dtype == torch.bfloat16 and is_large and portable.has_grouped_mm(need, dtype.itemsize):
        yield Kernel("grouped_matmul", "grouped_mm", grouped_matmul_of(portable.grouped_mm))
    yield from portable.portable_kernels(need, fused_optimizer=True)


def _attention(name: str, backend: SDPBackend) -> Kernel:
    """With that one alone allowed, so that the name in the result is what ran."""

    def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return plain.attention(q, k, v)

    return Kernel("attention", name, attention)


def _efficient_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """It takes no grouped heads, which leaves fp32 and old GPUs to the quadratic kernel."""
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        return plain.attention(q, k, v)


def _masked_flash_attention(q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
    """Only torch's inner operator takes a window. Its causal mask ends at the last key."""
    band = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    lengths, dropout, is_causal = (q.shape[1], k.shape[1]), 0.0, True
    return torch.ops.aten._flash_attention_forward(
        q, k, v, None, None, *lengths, dropout, is_causal, False, **band
    )[0]


def _masked_efficient_attention(q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
    from torch.nn.attention.bias import causal_lower_right  # it imports the compiler

    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        if window:
            return plain.masked_attention(q, k, v, window)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        mask = causal_lower_right(q.shape[2], k.shape[2])
        return F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2)
