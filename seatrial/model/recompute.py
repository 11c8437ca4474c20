"""Trades memory for FLOPs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint


def recomputed(wanted: bool, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """If wanted, keeps only the arguments, and runs the function again in the backward pass."""
    if not (wanted and torch.is_grad_enabled()):
        return function(*arguments)
    # An early stop could leave a collective half done, and HFU would count what never ran.
    return checkpoint(
        function, *arguments, use_reentrant=False, early_stop=False, preserve_rng_state=False
    )
