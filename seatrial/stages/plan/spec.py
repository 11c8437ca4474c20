from typing import Annotated, Literal

from pydantic import Field

from seatrial.core.spec import Count, OneOrMany, Positive, Spec, UserPath

MAX_DEVICES = 2**20


class PlanSpec(Spec):
    enabled: bool = True
    """Whether `run` predicts its full run's speed and memory."""
    choose: bool = False
    """Whether a trial trains in the plan's best layout. Set it as `parallel=auto`."""
    devices: Annotated[Count, Field(le=MAX_DEVICES)] | None = None
    """How many to plan for. Unset: the layout's ranks, or with none set, one node's."""
    trainer: Literal["seatrial", "megatron", "mindspeed", "fsdp"] = "seatrial"
    """Whose layouts `seatrial plan` searches: `seatrial`, `megatron`, `mindspeed` or `fsdp`."""
    layouts: Annotated[Count, Field(le=100)] = 5
    """How many of the best are listed."""
    usable_memory: Annotated[Positive, Field(le=1)] = 0.9
    """The share of a device that tensors may fill. Its runtime and fragmentation take the rest."""
    oversubscription: Annotated[Positive, Field(ge=1)] | None = None
    """Of the network between nodes. Unset: the profile's."""
    tokens: Positive | None = None
    """The run's length. With it, the plan gives days, energy and cost."""
    price_per_device_hour: Positive | None = None
    """In the currency of `energy.price_per_kwh`."""
    restart_minutes: Positive = 15
    """From a failure to the next step. The default is TeleChat2's."""
    storage_gb_per_s: Positive = 20
    """What the whole cluster can write checkpoints at, if the profile's rate a rank allows it."""
    what_if: Annotated[
        tuple[Annotated[Positive, Field(ge=1e-3, le=1e3)], ...], Field(max_length=100), OneOrMany
    ] = (0.25, 0.5, 1, 2, 4, 8)
    """Multiples of the peak, the memory's bandwidth and the links' speed to try."""
    runs: UserPath | None = None
    """A table of runs to predict, instead of a search."""
    strict: bool = False
    """Stop at a row of that table that cannot be read, instead of counting it."""
