"""The CPU's kernels. Which library multiplies fastest depends on the processor, so it is timed."""

import time
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from seatrial.backends.kernels import plain, portable
from seatrial.backends.kernels.fp8 import fp8_kernel
from seatrial.backends.kernels.products import Linear, Product, grouped_matmul_of
from seatrial.backends.kernels.spec import PLAIN, Kernel, Need
from seatrial.backends.protocol import Capabilities

# A kernel must beat the one before it by this much, so that noise does not change a run's bits.
_MARGIN = 1.2
_TIMED_SHAPE, _ROUNDS = (512, 256, 512), 5
# Below this many multiplications, calling oneDNN costs more than it can save.
_LEAST_FOR_ONEDNN = 2**22


def cpu_kernels(need: Need, capabilities: Capabilities) -> Iterator[Kernel]:
    if not capabilities.emulates:  # they would multiply without the emulation's roundings
        yield from _multiplying_kernels(need)
    if not need.is_compiled:
        yield portable.NORM_BY_HAND
    yield from portable.portable_kernels(need, capabilities.fused_optimizer)
    if need.is_compiled:  # the compiled loss takes each exponential twice, which a CPU feels
        yield portable.LOSS_BY_HAND


def _multiplying_kernels(need: Need) -> Iterator[Kernel]:
    dtype = plain.DTYPES[need.precision]
    yield from (linears := _linears_by_speed(dtype))
    if need.precision == "fp8":
        yield fp8_kernel(is_emulated=True)
    is_widened = dtype != torch.float32 and linears[0].name != PLAIN
    grouped = grouped_matmul_of(portable.grouped_mm)
    has_grouped = portable.has_grouped_mm(need, dtype.itemsize)
    if has_grouped and not is_widened:
        yield Kernel("grouped_matmul", "grouped_mm", grouped)
    if dtype != torch.float32:
        for wide in (
            Kernel("attention", "widened", _widened(plain.attention)),
            Kernel("masked_attention", "widened", _widened(plain.masked_attention)),
            Kernel("grouped_matmul", "widened", _widened(plain.grouped_matmul)),
        ):
            native = Kernel(wide.kind, PLAIN, getattr(plain, wide.kind))
            yield from (wide, native) if is_widened else (native, wide)


@cache
def _linears_by_speed(dtype: torch.dtype) -> list[Kernel]:
    """In half precision, the plain form is the native one. The others multiply in fp32."""
    kernels = [Kernel("linear", PLAIN, plain.linear)]
    if is_half := dtype != torch.float32:
        kernels.append(Kernel("linear", "widened", Linear(_widened(_mm))))
    if torch.backends.mkldnn.is_available():
        product: Product = _widened(_onednn) if is_half else _onednn
        kernels.append(Kernel("linear", "widened_onednn" if is_half else "onednn", Linear(product)))
    seconds = dict.fromkeys(kernels, float("inf"))
    for _ in range(_ROUNDS):  # by turns, and the best of each, since other work comes and goes
        hopeless = 5 * min(seconds.values())
        for kernel in (one for one in kernels if seconds[one] <= hopeless):
            seconds[kernel] = min(seconds[kernel], _pass_seconds(kernel, dtype))
    return sorted(kernels, key=lambda one: seconds[one] * _MARGIN ** kernels.index(one))


@torch.enable_grad()
def _pass_seconds(kernel: Kernel, dtype: torch.dtype) -> float:
    """Forward and backward: oneDNN must copy a factor of the weight's gradient."""
    rows, inner, columns = _TIMED_SHAPE
    x, weight, gradient = (
        torch.full(size, 0.5, dtype=dtype, requires_grad=True)
        for size in ((rows, inner), (columns, inner), (rows, columns))
    )
    began = time.perf_counter()
    torch.autograd.grad(kernel.function(x, weight), (x, weight), gradient)
    return time.perf_counter() - began


def _widened(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For a processor that is many times slower in half precision than in fp32."""

    def widened(*arguments: Any) -> Tensor:
        wide = [one.float() if isinstance(one, Tensor) else one for one in arguments]
        return function(*wide).to(arguments[0].dtype)

    return widened


def _mm(a: Tensor, b: Tensor) -> Tensor:
    return torch.mm(a, b.T)


def _onednn(a: Tensor, b: Tensor) -> Tensor:
    if a.numel() * len(b) < _LEAST_FOR_ONEDNN:
        return _mm(a, b)
    return (_onednn_operator if torch.compiler.is_compiling() else _onednn_product)(a, b)


def _onednn_product(a: Tensor, b: Tensor) -> Tensor:
    # It wants its first factor in rows, and transposing is slow: so the least is transposed.
    is_swapped = not a.is_contiguous() and b.numel() + len(a) * len(b) < a.numel()
    first, second = (b, a) if is_swapped else (a, b)
    second = second if second.T.is_contiguous() else second.contiguous()
    product = torch.ops.mkldnn._linear_pointwise(first.contiguous(), second, None, "none", [], "")
    return product.T.contiguous() if is_swapped else product


# The compiler would take oneDNN's own operator for one of inference, with packed weights.
_onednn_operator = torch.library.custom_op("seatrial::onednn", _onednn_product, mutates_args=())
_onednn_operator.register_fake(lambda a, b: a.new_empty(len(a), len(b)))
