"""Each kind of kernel in plain torch: its definition, and what runs if nothing better does."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

DTYPES = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp8": torch.bfloat16,
}
"""Of a precision's weights and activations."""

_QUERIES_A_BLOCK = 512


class Groups:
    """How many of the sorted rows each expert has."""

    def __init__(self, counts: Tensor, on_host: list[int] | None = None) -> None:
        self.ends = counts.cumsum(0).int()
        """On the device: where each expert's rows end."""
        self._counts, self._on_host = counts, on_host

    @property
    def counts(self) -> list[int]:
        """The first use waits for the device."""
        if self._on_host is None:
            self._on_host = self._counts.int().tolist()
        return self._on_host


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`. The loss also gives it transposed views."""
    return F.linear(x, weight, bias)  # looked up at each call, since ZeRO-3 replaces it


def norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, eps)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`x` is batch, tokens, heads, head size. The angles are tokens, 1, half the head size."""
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate) * up


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal, with grouped KV heads. All are batch, tokens, heads, head size."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)


def masked_attention(q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
    """The queries are those of the last keys. Each sees `window` keys, or all, up to its own."""
    known = k.shape[1] - q.shape[1]
    if not known and (window or k.shape[1]) >= k.shape[1]:
        return attention(q, k, v)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    mixed = []
    for queries in q.split(_QUERIES_A_BLOCK, dim=2):
        seen = slice(max(0, known - window + 1) if window else 0, known := known + queries.shape[2])
        width = seen.stop - seen.start
        mask = _band(1 << width.bit_length(), window, q.dtype, q.device)[
            -queries.shape[2] :, -width:
        ]
        mask = mask if mask.is_cpu else mask.clone()  # an accelerator's kernel wants it aligned
        keys, values = k[:, :, seen], v[:, :, seen]
        mixed.append(F.scaled_dot_product_attention(queries, keys, values, mask, enable_gqa=True))
    return torch.cat(mixed, dim=2).transpose(1, 2)


@lru_cache(16)
@torch.inference_mode(False)
def _band(keys: int, window: int | None, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Every block's mask is a corner of one of these, so that a backward pass keeps no more."""
    rows = min(keys, _QUERIES_A_BLOCK)
    hidden = torch.full((rows, keys), -torch.inf, dtype=dtype, device=device)
    future = hidden.triu(keys - rows + 1)
    return future + hidden.tril(keys - rows - window) if window else future


def loss(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's cross-entropy in fp32, and its gradient. It may overwrite the logits."""
    total = logits.float().logsumexp(-1, keepdim=True)
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    gradient = (logits - total).exp() - is_target.float()
    return (total - logits.gather(1, targets[:, None]))[:, 0], gradient.to(logits.dtype)


def grouped_matmul(rows: Tensor, weights: Tensor, groups: Groups) -> Tensor:
    """Each expert's rows times its own weight. `weights` is experts, outputs, inputs."""
    pairs = zip(rows.split(groups.counts), weights.unbind(), strict=True)
    return torch.cat([own @ weight.T for own, weight in pairs])


def optimizer(groups: Iterable[dict[str, Any]], **settings: Any) -> torch.optim.AdamW:
    """An AdamW that keeps torch's state.

    One that divides the gradients by its `grad_scale` says so, with `divides_gradients = True`.
    """
    return torch.optim.AdamW(groups, **settings)


def clip_by(adam: torch.optim.Optimizer, excess: Tensor) -> None:
    """Divides the gradients before a step, or has the step do that, which saves a pass."""
    if getattr(adam, "divides_gradients", False):
        adam.grad_scale = excess  # type: ignore[attr-defined]
        return
    weights = (weight for group in adam.param_groups for weight in group["params"])
    torch._foreach_div_([weight.grad for weight in weights if weight.grad is not None], excess)


@dataclass(eq=False)
class Kernels:
    """The functions that a model calls. All its layers share one of these."""

    linear: Callable[..., Tensor] = linear
    fp8: Callable[..., Tensor] | None = None
    norm: Callable[[Tensor, Tensor, float], Tensor] = norm
    rope: Callable[[Tensor, Tensor, Tensor], Tensor] = rope
    swiglu: Callable[[Tensor], Tensor] = swiglu
    attention: Callable[[Tensor, Tensor, Tensor], Tensor] = attention
    masked_attention: Callable[[Tensor, Tensor, Tensor, int | None], Tensor] = masked_attention
    loss: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] = loss
    grouped_matmul: Callable[[Tensor, Tensor, Groups], Tensor] = grouped_matmul
    optimizer: Callable[..., torch.optim.AdamW] = optimizer
