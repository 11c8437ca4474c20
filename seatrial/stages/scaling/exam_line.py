"""The exam's bits per byte, as a straight line in the validation loss."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_FEWEST_POINTS = 4


@dataclass(frozen=True)
class ExamLine:
    mean_loss: float
    mean_bits: float
    slope: float
    noise: float
    count: int
    spread: float
    """The sum of the losses' squared distances from their mean."""

    def predict(self, loss: float, loss_margin: float) -> tuple[float, float]:
        """With half of a 90% interval, given the same of the loss."""
        from scipy.special import stdtrit

        gap = loss - self.mean_loss
        own = self.noise * math.sqrt(1 + 1 / self.count + gap**2 / self.spread)
        margin = math.hypot(stdtrit(self.count - 2, 0.95) * own, self.slope * loss_margin)
        return self.mean_bits + self.slope * gap, margin


def exam_line(losses_and_bits: Sequence[tuple[float, float]]) -> ExamLine | None:
    if len({loss for loss, _ in losses_and_bits}) < _FEWEST_POINTS:
        return None
    losses, bits = np.array(losses_and_bits).T
    gaps, count = losses - losses.mean(), len(losses)
    slope = gaps @ bits / (gaps @ gaps)
    misses = bits - bits.mean() - slope * gaps
    noise = math.sqrt(misses @ misses / (count - 2))
    return ExamLine(
        float(losses.mean()), float(bits.mean()), float(slope), noise, count, float(gaps @ gaps)
    )
