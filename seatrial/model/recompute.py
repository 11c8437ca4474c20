"""Trades memory for FLOPs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint


def recomputed(
    wanted: bool, function: Callable[..., Tensor], *arguments: Any, nested: bool = False
) -> Tensor:
    """If wanted, keeps only the arguments, and runs the function again in the backward pass."""
    if not (wanted and torch.is_grad_enabled()):
        return function(*arguments)
    if nested:  # a backward pass of its own, which begins once the whole function has run again
        return checkpoint(function, *arguments, use_reentrant=True, preserve_rng_state=False)
    # An early stop could leave a collective half done, and HFU would count what never ran.
    return checkpoint(
        function, *arguments, use_reentrant=False, early_stop=False, preserve_rng_state=False
    )
