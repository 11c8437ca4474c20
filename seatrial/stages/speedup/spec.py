from typing import Annotated

from pydantic import Field

from seatrial.core.spec import Count, OneOrMany, Spec


class SpeedupSpec(Spec):
    dp: Annotated[tuple[Count, ...], Field(min_length=2), OneOrMany] = (1, 2)
    """The data-parallel sizes that `seatrial speedup` compares. The smallest is the baseline."""
    steps: Annotated[Count, Field(ge=4)] = 20
    """The length of each of its runs."""
