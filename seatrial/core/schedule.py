"""The optimizer's settings, and its learning rate at each step."""

import math
from typing import Annotated, Literal

from pydantic import Field

from seatrial.core.spec import Positive, Share, Spec


class OptimizerSpec(Spec):
    """AdamW and its schedule."""

    schedule: Literal["cosine", "wsd"] = "wsd"
    """`cosine`, or `wsd`: warm-up, a stable rate, then a linear decay."""
    warmup: Share = 0.05
    """The share of the steps over which the rate rises to its peak."""
    decay: Share = 0.3
    """The share of the steps over which `wsd` decays."""
    final_lr: Share = 0.02
    """The last step's rate, as a share of the peak."""
    beta1: Annotated[Share, Field(lt=1)] = 0.9
    """The decay of Adam's mean."""
    beta2: Annotated[Share, Field(lt=1)] = 0.95
    """The decay of Adam's variance."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.1
    """It applies to matrices, not to norms."""
    clip: Positive = 1.0
    """Gradients are scaled down to this global norm."""


def last_stable_step(steps: int, spec: OptimizerSpec) -> int:
    """Under `wsd`, runs with equally many steps of warm-up are the same up to here."""
    return max(steps - round(spec.decay * steps), round(spec.warmup * steps))


def lr_at(step: int, steps: int, peak: float, spec: OptimizerSpec) -> float:
    """The rate of a step, counted from 1."""
    warmup = round(spec.warmup * steps)
    if step <= warmup:
        return peak * step / warmup
    if spec.schedule == "cosine":
        height = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
    else:
        decay = steps - last_stable_step(steps, spec)
        height = min(1.0, (steps - step) / decay) if decay else 1.0
    return peak * (spec.final_lr + (1 - spec.final_lr) * height)
