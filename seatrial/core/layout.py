"""How training is spread over ranks."""

import re
from collections.abc import Iterable
from itertools import accumulate, groupby, pairwise
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from seatrial.core.shape import Shape
from seatrial.core.spec import Count, CountOrZero, Positive, Precision, Spec

Recompute = Literal["none", "selective", "full"]


class Layout(Spec):
    dp: Count = 1
    """Data-parallel ranks. Unset: as many as `parallel.ep`."""
    tp: Count = 1
    """Tensor-parallel ranks, which split each matrix. They stay inside a node."""
    pp: Count = 1
    """Pipeline stages."""
    sp: Count = 1
    """Sequence-parallel ranks (Ulysses), which split each sequence."""
    ep: Count = 1
    """How many of the data-parallel ranks share out the experts. It adds no ranks."""
    zero: Annotated[CountOrZero, Field(le=3)] | None = None
    """ZeRO stage, 0 to 3. Unset: 0 for fp32 on one rank without offload, else 1."""
    offload: bool = False
    """Keep the optimizer's state and step on the host."""
    recompute: Recompute | tuple[CountOrZero, ...] = "none"
    """`none`, `selective`, `full`, or the layers to recompute in full, such as `[0,4-7]`."""
    overlap: bool = False
    """Reduce ZeRO's gradient buckets while the backward pass goes on."""
    bucket_mib: Positive = 256
    """The size of ZeRO's buckets for reducing gradients and gathering weights."""
    tp_overlap: bool = False
    """Split each micro-batch in two, so that one half computes while the other communicates."""

    @model_validator(mode="before")
    @classmethod
    def _dp_follows_ep(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("dp") is None:
            ep = values.get("ep")
            return values | {"dp": ep if type(ep) is int and ep > 0 else 1}
        return values

    @field_validator("recompute", mode="wrap")
    @classmethod
    def _one_message(cls, value: Any, validate: Any) -> Any:
        try:
            value = [value] if type(value) is int else value
            is_list = isinstance(value, list | tuple)
            return validate([n for one in value for n in _expanded(one)] if is_list else value)
        except ValueError:
            raise ValueError("it should be none, selective, full or a list of layers") from None

    @property
    def ranks(self) -> int:
        return self.pp * self.dp * self.sp * self.tp

    @property
    def can_compile(self) -> bool:
        """ZeRO-3's hooks gather weights in the middle of a block, which no graph can hold."""
        return self.zero != 3

    def zero_stage(self, precision: Precision) -> int:
        if self.zero is not None:
            return self.zero
        return 0 if precision == "fp32" and self.ranks == 1 and not self.offload else 1

    def recompute_of(self, layer: int) -> Recompute:
        if isinstance(self.recompute, str):
            return self.recompute
        return "full" if layer in self.recompute else "none"

    def recomputed_flops(self, shape: Shape, seq_len: int) -> int:
        """A token's FLOPs beyond the model's. A forward pass is a third of a training pass."""
        again = {
            "none": 0,
            "selective": shape.attention_flops(seq_len),
            "full": shape.block_flops(seq_len),
        }
        return sum(again[self.recompute_of(layer)] for layer in range(shape.layers)) // 3

    def stages(self, shape: Shape, seq_len: int) -> list[range]:
        """Each stage's layers, so that the slowest has as few FLOPs as can be.

        The last stage also has the output head, which can outweigh several layers. Odd layers
        go to the later stages, since the earlier ones hold more activations. Each has a layer,
        because ZeRO needs the same groups of weights on every stage.
        """
        if self.pp == 1:
            return [range(shape.layers)]
        head = 6 * shape.hidden * shape.vocab / shape.block_flops(seq_len)

        def counts(last: int) -> list[int]:
            even, odd = divmod(shape.layers - last, self.pp - 1)
            return [*[even] * (self.pp - 1 - odd), *[even + 1] * odd, last]

        options = map(counts, range(1, shape.layers - self.pp + 2))
        best = min(options, key=lambda option: max(option[-2], option[-1] + head))
        return [range(*bounds) for bounds in pairwise([0, *accumulate(best)])]

    @property
    def typed_recompute(self) -> str:
        """As an override would give it."""
        if isinstance(self.recompute, str):
            return self.recompute
        numbered = enumerate(sorted(set(self.recompute)))
        runs = [[n for _, n in run] for _, run in groupby(numbered, lambda pair: pair[1] - pair[0])]
        return f"[{','.join(f'{run[0]}-{run[-1]}' if run[1:] else str(run[0]) for run in runs)}]"

    def describe(self) -> str:
        changed = self.model_dump(exclude_defaults=True)
        changed |= {"recompute": self.typed_recompute} if "recompute" in changed else {}
        return " ".join(f"{key}={value}" for key, value in changed.items()) or "one rank"


def _expanded(entry: Any) -> Iterable[Any]:
    ends = re.fullmatch(r"(\d{1,4})-(\d{1,4})", entry) if isinstance(entry, str) else None
    return (ends and range(int(ends[1]), int(ends[2]) + 1)) or [entry]
