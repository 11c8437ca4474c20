"""How training is spread over ranks, and the rules that a layout must keep."""

from typing import Annotated

from pydantic import Field

from seatrial.core.errors import BadInput
from seatrial.core.spec import Count, CountOrZero, Precision, Spec


class Layout(Spec):
    dp: Count = 1
    """Data-parallel ranks."""
    zero: Annotated[CountOrZero, Field(le=3)] | None = None
    """ZeRO stage, 0 to 3. Unset: 0 for fp32 on one rank, else 1."""

    @property
    def ranks(self) -> int:
        return self.dp

    def zero_stage(self, precision: Precision) -> int:
        if self.zero is not None:
            return self.zero
        return 0 if precision == "fp32" and self.dp == 1 else 1


def check_precision(layout: Layout, precision: Precision) -> None:
    if precision != "fp32" and layout.zero == 0:
        raise BadInput(
            f"train.precision={precision} cannot be combined with parallel.zero=0: DeepSpeed "
            "keeps fp32 master weights and scales the loss only under ZeRO. Set parallel.zero=1."
        )


def micro_batch_for(layout: Layout, global_batch: int, micro_batch: int | None) -> int:
    """The sequences that a rank takes in one pass: the user's, else its whole share."""
    if global_batch % layout.dp:
        nearest = max(1, round(global_batch / layout.dp)) * layout.dp
        raise BadInput(
            f"train.global_batch={global_batch} cannot be shared among parallel.dp={layout.dp} "
            f"ranks. Set train.global_batch={nearest}."
        )
    share = global_batch // layout.dp
    if micro_batch is None:
        return share
    if share % micro_batch:
        nearest = next(size for size in range(min(micro_batch, share), 0, -1) if share % size == 0)
        raise BadInput(
            f"train.micro_batch={micro_batch} does not divide the {share} sequences that each "
            f"rank gets of train.global_batch={global_batch} with parallel.dp={layout.dp}. "
            f"Set train.micro_batch={nearest}."
        )
    return micro_batch
