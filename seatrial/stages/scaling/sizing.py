"""The full run's size: the best use of its compute budget."""

import math
from collections.abc import Sequence

from seatrial.core.shape import Shape
from seatrial.stages.scaling.law import Law
from seatrial.stages.train.setup import Setup

TOKENS_A_PARAM = 20
"""Hoffmann et al.'s rule of thumb, for a trial without a sweep."""


def best_shape(candidates: Sequence[int], setup: Setup, law: Law | None) -> Shape:
    def badness(shape: Shape) -> float:
        tokens = setup.budget_tokens(shape)
        if law:
            return law.loss(shape.matmul_params, tokens, setup.data.index.count("train"))
        return abs(math.log(tokens / shape.matmul_params / TOKENS_A_PARAM))

    return min(map(setup.shape, candidates), key=badness)
