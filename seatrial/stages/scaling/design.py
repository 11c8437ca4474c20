"""The ladder: its sizes, each one's rate and batch, and the lengths that it is trained for."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from seatrial.core.errors import BadInput
from seatrial.core.shape import Shape
from seatrial.stages.scaling.law import why_unfittable
from seatrial.stages.scaling.spec import ScalingSpec
from seatrial.stages.train.ladder import rung_of, shape_of, usual_batch, usual_lr
from seatrial.stages.train.spec import ModelSpec, TrainSpec

_LENGTHS = (0.25, 0.5, 1.0)
_SIZES = 4
_WIDTHS = sorted(size << power for size in (16, 24) for power in range(10) if size << power != 24)
# An IsoFLOP curve needs sizes on both sides of its minimum, which is near 20.
_TOKENS_A_PARAM_AT_THE_TOP = {"grid": 20, "isoflop": 5}


@dataclass(frozen=True)
class Rung:
    shape: Shape
    lr: float
    batch: int
    tokens: tuple[int, ...]
    """Of each run, shortest first, in whole steps."""


def design_ladder(spec: ScalingSpec, model: ModelSpec, train: TrainSpec, vocab: int) -> list[Rung]:
    """Smallest first."""
    shape_at = partial(rung_of, model, vocab=vocab, seq_len=train.seq_len)
    budget = spec.budget_flops or train.budget_flops / 2
    widths = sorted(set(spec.widths or ()))
    if not widths:
        ladders = [_WIDTHS[max(0, top - _SIZES) : top] for top in range(3, len(_WIDTHS) + 1)]
        widths = ladders[0]
        for ladder in ladders:
            shapes = [*map(shape_at, ladder)]
            longest = max(spec.tokens or _affordable(budget, shapes, spec, train))
            if longest >= _TOKENS_A_PARAM_AT_THE_TOP[spec.design] * shapes[-1].matmul_params:
                widths = ladder
    shapes = [*map(shape_at, widths)]
    lengths = spec.tokens or _affordable(budget, shapes, spec, train)
    return [
        rung_for(shape.hidden, [stretch * length for length in lengths], spec, model, train, vocab)
        for shape, stretch in zip(shapes, _stretches(shapes, spec, train), strict=True)
    ]


def rung_for(
    width: int,
    lengths: Sequence[float],
    spec: ScalingSpec,
    model: ModelSpec,
    train: TrainSpec,
    vocab: int,
) -> Rung:
    shape = rung_of(model, width, vocab, train.seq_len)
    full = shape_of(model, model.hidden or max(spec.candidates), vocab, train.seq_len)
    batch = usual_batch(shape, full, train)
    a_step = batch * train.seq_len
    tokens = sorted({max(1, round(length / a_step)) * a_step for length in lengths})
    return Rung(shape, usual_lr(width), batch, tuple(tokens))


def check_ladder(ladder: Sequence[Rung], train: TrainSpec) -> None:
    # Rounding to whole steps must not pass for a second length.
    lengths = max(len(rung.tokens) for rung in ladder)
    points = [(n, d if lengths > 1 else 0) for n, rung in enumerate(ladder) for d in rung.tokens]
    if reason := why_unfittable(points):
        raise BadInput(
            f"The sweep cannot be fitted: {reason}. Add to scaling.widths or scaling.tokens "
            f"(a step is up to {train.tokens_per_step} tokens), raise scaling.budget_flops, or "
            "set scaling.enabled=false."
        )


def _stretches(shapes: Sequence[Shape], spec: ScalingSpec, train: TrainSpec) -> list[float]:
    """Each size's tokens, over the largest's."""
    flops = [shape.flops_per_token(train.seq_len) for shape in shapes]
    return [flops[-1] / own if spec.design == "isoflop" else 1.0 for own in flops]


def _affordable(
    budget: float, shapes: Sequence[Shape], spec: ScalingSpec, train: TrainSpec
) -> list[float]:
    """The largest size's lengths."""
    own_share = train.optimizer.decay if train.optimizer.schedule == "wsd" else 1.0
    passes = _LENGTHS[-1] + own_share * sum(_LENGTHS[:-1])
    pairs = zip(shapes, _stretches(shapes, spec, train), strict=True)
    a_token = sum(shape.flops_per_token(train.seq_len) * stretch for shape, stretch in pairs)
    return [length * budget / (passes * a_token) for length in _LENGTHS]
