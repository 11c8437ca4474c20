from typing import Annotated, Any, Literal

from pydantic import Field

from seatrial.core.spec import Count, OneOrMany, Positive, Share, Spec
from seatrial.stages.scaling.spec import Widths

Factors = Annotated[tuple[Positive, ...], Field(min_length=1, max_length=64), OneOrMany]


class MixSpec(Spec):
    enabled: bool = True
    """Whether the pilots look for the domains' weights, where `train.mix` is unset."""
    floor: Annotated[Share, Field(gt=0)] = 0.125
    """Each domain keeps at least this part of its share of the corpus."""
    max_epochs: Positive = 4.0
    """No domain is raised so far that the full run would read it more often than this."""


class PilotSpec(Spec):
    enabled: bool = True
    """Whether `run` trains the pilots."""
    widths: Widths | None = None
    """The pilots' sizes. Unset: the ladder's two smallest."""
    width: Count | None = None
    """One size, in place of those."""
    tokens: Positive | None = None
    """Each pilot's length. Unset: the shortest run of the ladder's largest size."""
    seeds: Annotated[Count, Field(ge=2, le=100)] = 3
    """The baseline is trained with so many seeds at each size, which gives the noise."""
    lr_factors: Factors = (0.5, 1.0, 2.0)
    """The rates to try, as multiples of the usual rate for a width."""
    batch_factors: Factors = (0.5, 1.0, 2.0)
    """The batches to try, as multiples of the usual batch for a size."""
    rank_by: Literal["loss", "bits_per_byte", "cloze_accuracy"] = "loss"
    """What picks the rate. With a score, every pilot sits the exam."""
    mix: MixSpec = MixSpec()
    ablations: Annotated[tuple[str, ...], OneOrMany] = ()
    """YAML files of arms, shipped ones by name, or `all`, the default of `seatrial pilot`."""
    gate: bool = True
    """Stop the trial if the final recipe's pilot diverges, or misses its prediction badly."""
    max_miss: Positive = 0.2
    """The share of its predicted loss by which that pilot may miss."""


class Arm(Spec):
    """An ablation: the baseline with some keys changed."""

    name: str
    changes: dict[str, Any]
    is_shipped: bool = False
    """Then it is passed over, and not refused, where it does not suit the model."""
