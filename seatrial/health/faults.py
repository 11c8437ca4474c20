"""The settings of fault tolerance, and the faults that a drill can inject."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from seatrial.core.spec import Count, CountOrZero, Positive, Record, Spec

FaultKind = Literal[
    "kill",
    "hang",
    "slow",
    "nan",
    "bitflip",
    "miscompute",
    "corrupt_checkpoint",
    "kill_during_save",
    "disk_full",
    "preempt",
]

# What a drill expects each to be reported as.
DETECTED_AS: dict[FaultKind, str] = {
    "kill": "dead_rank",
    "hang": "hung_rank",
    "slow": "straggler",
    "nan": "nan",
    "bitflip": "silent_corruption",
    "miscompute": "silent_corruption",
    "corrupt_checkpoint": "damaged_checkpoint",
    "kill_during_save": "dead_rank",
    "disk_full": "failed_checkpoint",
    "preempt": "preemption",
}


class FaultSpec(Spec):
    max_restarts: CountOrZero = 10
    """How often one command restarts the full run before it gives up."""
    isolate_after: Count | None = 3
    """A device is left out once this many failures were its own. `null` keeps it."""
    hang_seconds: Positive = 30
    """A rank that is silent or idle for this long, and for ten steps' time, has hung."""
    start_seconds: Positive = 1800
    """The same for work of no usual length: starting, compiling, saving, exporting."""
    on_nan: Literal["skip", "rollback", "stop"] = "skip"
    """For a NaN or a zero loss: `skip` the update, `rollback` past the batch, or `stop`."""
    on_spike: Literal["report", "skip", "rollback"] = "report"
    """The same for a loss spike, which `report` only counts."""
    max_rollbacks: CountOrZero = 3
    """With more than this many in a hundred steps, the run has diverged."""
    check_every: CountOrZero = 1
    """Steps between checks of the weights for corruption. With 0 nothing is checked."""
    check_share: Annotated[Positive, Field(le=100)] = 0.005
    """About this share of the time goes to testing arithmetic and the optimizer's state."""
    straggler_ratio: Annotated[Positive, Field(gt=1)] = 1.35
    """A rank that keeps computing this much longer than its peers is named."""


class Fault(Spec):
    """A fault to inject. It strikes once, when both its step and its time have come."""

    kind: FaultKind
    rank: int
    step: int = 0
    time: float = 0.0
    variant: int = 0
    """It decides the details, such as which bit flips."""
    slowdown: float = 1.5
    receipt: Path
    """Where it is recorded just before it strikes."""


class Receipt(Record):
    format: Literal[1] = 1
    kind: FaultKind
    rank: int
    step: int
    time: float
