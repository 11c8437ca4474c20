"""Holds a kernel, forward and backward, to its plain form on the host in fp64."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from seatrial.backends.kernels import plain
from seatrial.backends.kernels.spec import Kernel, Kind, Need
from seatrial.core.spec import Precision

TOLERANCES = {"fp32": 2e-5, "fp16": 2e-3, "bf16": 1.5e-2, "fp8": 0.1}
"""Of a tensor's relative error. Rounding alone takes at most about half of each."""
# Rounding errs here and there, and to both sides. A fault may be in one place, or in the scale.
_IN_ONE_PLACE, _IN_SCALE = 4.0, 0.25
_CLIPPED_BY, _ADAM_STEPS = 4.0, 3


def error_of(kernel: Kernel, need: Need, device: torch.device) -> float:
    """The worst error in an output or a gradient, as a multiple of the tolerance. It may be NaN."""
    dtype, host = plain.DTYPES[need.precision], torch.device("cpu")
    precision = "bf16" if need.precision == "fp8" and kernel.kind != "fp8" else need.precision
    if kernel.kind == "optimizer":
        run, dtype, precision = _optimized, torch.float32, "fp32"
    else:
        run = _with_gradients
    reference = getattr(plain, "linear" if kernel.kind == "fp8" else kernel.kind)
    errors = []
    for arguments in _cases(kernel.kind, need, dtype):
        found = run(kernel.function, arguments, device, dtype)
        wanted = run(reference, arguments, host, torch.float64)
        errors += [_distance(*pair) for pair in zip(found, wanted, strict=True)]
    return torch.stack(errors).max().item() / TOLERANCES[precision]


def needs_of_conformance(precision: Precision) -> Iterator[Need]:
    """The long form of the check: usual sizes, odd ones, and ones that take several tiles."""
    for is_compiled in (False, True):
        yield Need(precision, seq_len=64, is_compiled=is_compiled)
    yield Need(precision, seq_len=37, hidden=72, ffn=45, vocab=67, heads=3, kv_heads=3, head_size=8)
    yield Need(
        precision, 520, hidden=512, ffn=344, vocab=4099, kv_heads=1, head_size=128, experts=8
    )


def shortened(need: Need) -> Need:
    """For a check of milliseconds. Each size keeps its alignment, which kernels depend on."""

    def short(size: int) -> int:
        return min(size, 128 + size % 128)

    sizes = {name: short(getattr(need, name)) for name in ("seq_len", "hidden", "ffn", "vocab")}
    kv_heads = min(need.kv_heads, 2)
    heads = need.heads // need.kv_heads * kv_heads
    return replace(need, **sizes, heads=heads, kv_heads=kv_heads, experts=min(need.experts, 4))  # type: ignore[arg-type]


def _cases(kind: Kind, need: Need, dtype: torch.dtype) -> list[list[Any]]:
    arguments = _arguments(kind, need, dtype)
    if kind != "masked_attention":
        return [arguments]
    q, *rest = arguments
    last = q.detach()[:, need.seq_len // 3 :].requires_grad_()
    return [[one, *rest, window] for one in (q, last) for window in (None, need.seq_len // 4 + 2)]


def _arguments(kind: Kind, need: Need, dtype: torch.dtype) -> list[Any]:
    """Those that need a gradient get one. A list of counts stands for `Groups`."""
    generator, tokens = torch.Generator().manual_seed(0), need.seq_len

    def drawn(*size: int, deviation: float = 1.0) -> Tensor:
        return (torch.randn(size, generator=generator) * deviation).to(dtype).requires_grad_()

    def weight(*size: int) -> Tensor:
        return drawn(*size, 2 * need.ffn, need.hidden, deviation=need.hidden**-0.5)

    match kind:
        case "linear" | "fp8":
            return [drawn(2, tokens, need.hidden), weight(), drawn(2 * need.ffn, deviation=0.1)]
        case "norm":  # so small that eps counts
            return [drawn(2, tokens, need.hidden, deviation=0.05), drawn(need.hidden), 1e-3]
        case "rope":
            angles = drawn(tokens, 1, need.head_size // 2, deviation=2).detach().float()
            x = drawn(2, tokens, need.heads + need.kv_heads, need.head_size)
            return [x, angles.cos().to(dtype), angles.sin().to(dtype)]
        case "swiglu":
            return [drawn(2, tokens, 2 * need.ffn, deviation=2)]
        case "attention" | "masked_attention":
            heads = (need.heads, need.kv_heads, need.kv_heads)
            return [drawn(2, tokens, count, need.head_size) for count in heads]
        case "loss":
            targets = torch.randint(need.vocab, (2 * tokens,), generator=generator)
            return [drawn(2 * tokens, need.vocab, deviation=4).detach(), targets]
        case "grouped_matmul":  # uneven, and the second expert has no rows
            counts = [(tokens // 2 + 3 * n + 1) * (n != 1) for n in range(need.experts)]
            return [drawn(sum(counts), need.hidden), weight(need.experts), counts]
        case "optimizer":
            return [weight(1 + _ADAM_STEPS), drawn(1 + _ADAM_STEPS, need.hidden, deviation=0.1)]


@torch.enable_grad()
def _with_gradients(
    function: Callable[..., Any], arguments: Sequence[Any], device: torch.device, dtype: torch.dtype
) -> list[Tensor]:
    def placed(one: Any) -> Any:
        if isinstance(one, list):
            return plain.Groups(torch.tensor(one, device=device))
        if not isinstance(one, Tensor):
            return one
        moved = one.detach().to(device, dtype if one.is_floating_point() else None, copy=True)
        return moved.requires_grad_(one.requires_grad)

    given = [*map(placed, arguments)]
    if isinstance(output := function(*given), tuple):
        return [*output]
    inputs = [one for one in given if isinstance(one, Tensor) and one.requires_grad]
    # In sixteenths, which every precision holds.
    upstream = torch.randint(-32, 33, output.shape, generator=torch.Generator().manual_seed(1)) / 16
    return [output, *torch.autograd.grad(output, inputs, upstream.to(device, dtype))]


def _optimized(
    function: Callable[..., Any], arguments: Sequence[Any], device: torch.device, dtype: torch.dtype
) -> list[Tensor]:
    """Each argument is a weight, then its gradients. Only the moments show a missed clipping."""
    stacks = [one.detach().to(device, dtype, copy=True) for one in arguments]
    weights = [stack[0].clone().requires_grad_() for stack in stacks]
    groups = [{"params": [one], "weight_decay": 0.1 * (one.dim() > 1)} for one in weights]
    adam = function(groups, lr=0.1, betas=(0.9, 0.95))
    for step in range(1, _ADAM_STEPS + 1):
        for weight, stack in zip(weights, stacks, strict=True):
            weight.grad = stack[step].clone()
        plain.clip_by(adam, torch.full((), _CLIPPED_BY, device=device, dtype=dtype))
        adam.step()
    moments = [adam.state[one][name] for one in weights for name in ("exp_avg", "exp_avg_sq")]
    return [*weights, *moments]


def _distance(found: Tensor, wanted: Tensor) -> Tensor:
    if found.shape != wanted.shape:
        return torch.tensor(torch.inf, dtype=torch.float64)
    wanted = wanted.detach().double()
    error, square = found.detach().cpu().double() - wanted, wanted.square().sum() + 1e-30
    overall = (error.square().sum() / square).sqrt()
    in_one_place = error.abs().max() / (wanted.abs().max() + 1e-15) / _IN_ONE_PLACE
    in_scale = (error * wanted).sum().abs() / square / _IN_SCALE
    return torch.stack([overall, in_one_place, in_scale]).max()
