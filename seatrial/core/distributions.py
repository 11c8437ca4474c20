"""The distributions behind verdicts and intervals. scipy has them, but the node form has no scipy.

Both forms use these, so that they give one verdict.
"""

import math
from collections.abc import Sequence
from itertools import count

_PRECISION = 1e-15
_TINY = 1e-300


def t_quantile(freedom: float, probability: float) -> float:
    """Of Student's t, for a probability above a half. NaN without degrees of freedom."""
    if not freedom > 0:
        return math.nan

    def is_below(t: float) -> bool:
        both_tails = _incomplete_beta(freedom / (freedom + t * t), freedom / 2, 0.5)
        return both_tails > 2 * (1 - probability)

    low, high = 0.0, 1.0
    while is_below(high):
        low, high = high, 2 * high
    while low < (middle := (low + high) / 2) < high:
        low, high = (middle, high) if is_below(middle) else (low, middle)
    return high


def binomial_at_least(successes: int, trials: int, chance: float) -> float:
    if not 0 < successes <= trials:
        return float(successes <= 0)
    return _incomplete_beta(chance, successes, trials - successes + 1)


def median_interval(samples: Sequence[float]) -> list[float]:
    """The two samples between which the median lies, at 95% or more. Fewer than six give none."""
    n, ordered = len(samples), sorted(samples)
    cuts = [k for k in range(n // 2) if binomial_at_least(n - k, n, 0.5) <= 0.025]
    return [ordered[cuts[-1]], ordered[-1 - cuts[-1]]] if cuts else []


def poisson_at_least(events: int, mean: float) -> float:
    if events <= 0 or mean in (0, math.inf):
        return float(events <= 0 or mean > 0)
    fewer = (math.exp(k * math.log(mean) - mean - math.lgamma(k + 1)) for k in range(events))
    return max(1 - math.fsum(fewer), 0.0)


def _incomplete_beta(x: float, a: float, b: float) -> float:
    """The regularised one, as a continued fraction that Lentz's method evaluates."""
    if not 0 < x < 1:
        return x if x in (0, 1) else math.nan
    is_mirrored = x > (a + 1) / (a + b + 2)  # the fraction converges quickly only below this
    if is_mirrored:
        x, a, b = 1 - x, b, a
    fraction, c, d = 1.0, 1.0, 0.0
    for j in count(1):
        m = j // 2
        top = -(a + m) * (a + b + m) if j % 2 else m * (b - m)
        term = top * x / ((a + j - 1) * (a + j))
        c, d = (1 + term / c) or _TINY, 1 / ((1 + term * d) or _TINY)
        fraction *= c * d
        if not abs(c * d - 1) > _PRECISION:
            break
    log_beta = math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
    tail = math.exp(a * math.log(x) + b * math.log1p(-x) - log_beta) / (a * fraction)
    return 1 - tail if is_mirrored else tail
