from typing import Annotated, Literal

from pydantic import Field, model_validator
from typing_extensions import Self

from seatrial.core.messages import tr
from seatrial.core.spec import Count, OneOrMany, Positive, Spec, UserPath

Widths = Annotated[tuple[Count, ...], Field(min_length=1, max_length=64), OneOrMany]
Lengths = Annotated[tuple[Positive, ...], Field(min_length=1, max_length=64), OneOrMany]


class ScalingSpec(Spec):
    enabled: bool = True
    """Whether `run` trains the ladder."""
    design: Literal["grid", "isoflop"] = "grid"
    """`grid` gives each size the same tokens, and `isoflop` the same FLOPs as the largest."""
    budget_flops: Positive | None = None
    """The sweep's compute. Typing it unsets the two below. Unset: half the full run's."""
    widths: Widths | None = (32, 48, 64)
    """The ladder's sizes, as values of `model.hidden`. Unset: four that suit the budget."""
    tokens: Lengths | None = (2.5e5, 5e5, 1e6)
    """The lengths of the largest size's runs. Unset: three that the budget pays for."""
    candidates: Widths = (96, 128)
    """The widths among which the full model's is chosen, when `model.hidden` is unset."""
    devices: Count | None = None
    """The most devices, or CPU cores, that points and pilots take. Unset: all at hand."""
    exam: bool = True
    """Whether the points are scored on the exam, so that its bits per byte can be predicted."""
    form: Literal["auto", "chinchilla", "tied", "repeated", "coupled"] = "auto"
    """Two exponents, one, or one with repeated data or coupled terms. `auto` asks the runs."""
    table: UserPath | None = None
    """A table with `params`, `tokens` and `loss`, or a folder of runs. It replaces the sweep."""
    exclude: str | None = None
    """A column of the table. The rows where it is 1, true or yes are left out."""
    predict: UserPath | None = None
    """A table with `params` and `tokens`, whose losses are predicted."""
    strict: bool = False
    """Stop at a row of those tables that cannot be read, instead of counting it."""

    @model_validator(mode="after")
    def _has_one_size(self) -> Self:
        if self.budget_flops and self.tokens:
            raise ValueError(
                tr("scaling.budget_flops and scaling.tokens both set the sweep's length. Drop one.")
            )
        return self
