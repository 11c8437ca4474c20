"""Kernels without torch: their kinds, what a job asks of them, and the names of those that run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, get_args

from seatrial.core.spec import Precision, Spec

Kind = Literal[
    "linear",
    "fp8",
    "norm",
    "rope",
    "swiglu",
    "attention",
    "masked_attention",
    "loss",
    "grouped_matmul",
    "optimizer",
]
KINDS: tuple[Kind, ...] = get_args(Kind)
PLAIN = "plain"


@dataclass(frozen=True)
class Kernel:
    """One way to compute a kind. `plain.py` has each kind's signature."""

    kind: Kind
    name: str
    function: Callable[..., Any]


@dataclass(frozen=True)
class Need:
    """What a rank will give its kernels. The defaults stand for a usual small model."""

    precision: Precision
    seq_len: int = 256
    hidden: int = 256
    ffn: int = 512
    vocab: int = 1024
    heads: int = 4
    kv_heads: int = 2
    head_size: int = 64
    experts: int = 4
    is_compiled: bool = False
    """The compiler fuses the plain elementwise forms, better than they can be fused by hand."""
    is_ragged: bool = False
    """The sequence length changes from batch to batch."""


class KernelSpec(Spec):
    linear: str | None = None
    """A kernel's name, such as `plain`. Unset: the backend's best. So too for the keys below."""
    fp8: str | None = None
    """The blocks' linear layers under `train.precision=fp8`. It has no plain form."""
    norm: str | None = None
    """RMSNorm."""
    rope: str | None = None
    """The rotation of queries and keys."""
    swiglu: str | None = None
    """The feed-forward layer's gate."""
    attention: str | None = None
    """Causal attention."""
    masked_attention: str | None = None
    """Attention in a sliding window, in a document, or of a context rank's queries."""
    loss: str | None = None
    """Cross-entropy and its gradient."""
    grouped_matmul: str | None = None
    """All the experts' products at once."""
    optimizer: str | None = None
    """AdamW."""

    def describe(self) -> str:
        return " ".join(f"{kind}={name}" for kind, name in self if name)
