"""One dial, the width, sets a model's other sizes and its usual learning rate."""

import math

from pydantic import ValidationError

from seatrial.core.errors import BadInput
from seatrial.core.shape import Shape
from seatrial.stages.train.spec import ModelSpec, TrainSpec

_NOT_SIZES = {
    *("architecture", "activation", "tied", "rope_base"),
    *("experts", "top_k", "capacity", "aux_weight"),
}
# The best batch grows as about this power of the parameters (Porian et al. 2024).
_BATCH_EXPONENT = 2 / 3
FEWEST_TOKENS_A_STEP = 512
"""Below this, a step's fixed costs are most of its time."""


def shape_of(model: ModelSpec, hidden: int, vocab: int, seq_len: int) -> Shape:
    """The sizes that `model` sets win over those that follow from `hidden`."""
    if model.vocab and model.vocab < vocab:
        raise BadInput(
            f"model.vocab={model.vocab} is smaller than the data's vocabulary of {vocab}. "
            "Raise model.vocab, or lower data.vocab."
        )
    usual_head = 16 if hidden < 128 else 32 if hidden < 256 else 64 if hidden < 2048 else 128
    heads = model.heads or max(1, hidden // (model.head_size or usual_head))
    if model.architecture == "pangu":
        kv_heads, ffn, positions = heads, 4 * hidden, model.positions or seq_len
    else:
        # SwiGLU has three matrices, so 8/3 of the width costs what 4 times does with two.
        # A token's experts share that width between them.
        active = model.top_k if model.experts else 1
        kv_heads, ffn, positions = _usual_kv_heads(heads), math.ceil(hidden / 6 / active) * 16, 0
        ffn = ffn if model.activation == "swiglu" else ffn * 3 // 2
    try:
        return Shape(
            **model.model_dump(include=_NOT_SIZES),
            hidden=hidden,
            # Near the published shapes: 13 layers at width 1,024, 29 at 4,096.
            layers=model.layers or max(2, round(math.sqrt(hidden) / 2 - 3)),
            heads=heads,
            kv_heads=model.kv_heads or (kv_heads if model.gqa else heads),
            head_size=model.head_size or max(2, hidden // heads // 2 * 2),
            ffn=model.ffn or ffn,
            vocab=model.vocab or vocab,
            positions=positions,
        )
    except ValidationError as error:
        raise BadInput(str(error.errors()[0]["ctx"]["error"])) from None


def rung_of(model: ModelSpec, hidden: int, vocab: int, seq_len: int) -> Shape:
    """A small model of the same architecture, with none of the full model's sizes."""
    return shape_of(without_sizes(model), hidden, vocab, seq_len)


def without_sizes(model: ModelSpec) -> ModelSpec:
    return ModelSpec(**model.model_dump(include={*_NOT_SIZES, "gqa"}))


def usual_batch(rung: Shape, full: Shape, train: TrainSpec) -> int:
    """The full model's batch, halved or doubled as often as the rung's size suggests."""
    halvings = round(_BATCH_EXPONENT * math.log2(full.matmul_params / rung.matmul_params))
    batch = train.global_batch << max(0, -halvings)
    for _ in range(halvings):
        if batch // 2 * train.seq_len >= FEWEST_TOKENS_A_STEP:
            batch //= 2
    return batch


def usual_lr(hidden: int) -> float:
    """A rule of thumb for AdamW, which the pilots correct: 3e-3 at width 128, 2e-4 at 4,096."""
    return float(f"{3e-3 * (hidden / 128) ** -0.75:.2g}")


def _usual_kv_heads(heads: int) -> int:
    """A power of two, which ranks can share out, with at least two query heads to each."""
    return next((count for count in (8, 4, 2) if heads % count == 0 and heads >= 2 * count), 1)
