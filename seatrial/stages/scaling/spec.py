from typing import Annotated, Literal

from pydantic import Field

from seatrial.core.spec import Count, OneOrMany, Positive, Spec

Widths = Annotated[tuple[Count, ...], Field(min_length=1), OneOrMany]


class ScalingSpec(Spec):
    enabled: bool = True
    """Whether `run` trains the ladder."""
    widths: Widths = (32, 48, 64)
    """The ladder's sizes, as values of `model.hidden`."""
    tokens: Annotated[tuple[Positive, ...], Field(min_length=1), OneOrMany] = (2.5e5, 5e5, 1e6)
    """Each size is trained once on each of these numbers of tokens."""
    candidates: Widths = (96, 128)
    """The widths among which the full model's is chosen, when `model.hidden` is unset."""
    form: Literal["auto", "chinchilla", "tied"] = "auto"
    """`chinchilla` has two exponents and `tied` one. `auto` takes the better extrapolator."""
