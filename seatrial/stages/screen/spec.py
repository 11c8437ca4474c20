"""The screen's settings."""

from typing import Annotated

from pydantic import Field

from seatrial.core.spec import Count, OneOrMany, Positive, Share, Spec, UserPath

FAULTY = "faulty"


class ScreenSpec(Spec):
    enabled: bool = False
    """Whether `run`, `train` and `drill` begin with a screen, and stop if it fails."""
    minutes: Annotated[Positive, Field(le=7 * 24 * 60)] = 2
    """Under load. Start-up and second looks come on top. Or set `screen=hour` or `screen=night`."""
    at_once: Count | None = None
    """How many nodes work at a time. Unset: all, unless they share one machine's cores."""
    tolerance: Annotated[Positive, Field(le=0.5)] | None = None
    """The least shortfall from the fleet that fails a device. Unset: 0.05, and 0.3 on a CPU."""
    link_gb_per_s: Positive | None = None
    """What one device must send to another node. Unset: a third of its fastest port's rate."""
    memory_share: Annotated[Positive, Field(le=0.95)] | None = None
    """Of a device's memory, what takes the patterns. Unset: 0.85, and 256 MiB on a CPU."""
    hang_seconds: Positive = 120
    """A node that is silent, or gets no further, for this long has hung."""
    topology: str | None = None
    """Slurm's `topology.conf`, a table or list of racks, or `slurm` to ask `scontrol`."""
    previous: UserPath | None = None
    """An earlier screen's folder. This one shows what has changed since."""
    only: Annotated[tuple[str, ...], OneOrMany] = ()
    """Hosts, a file of them, or `faulty` for those that did not pass `screen.previous`."""
    run_days: Positive = 30
    """The full run's length on a sound cluster, for the estimate of what bad nodes cost."""
    link_share: Share = 0.2
    """In that estimate, the share of a sound step that waits for links between nodes."""
