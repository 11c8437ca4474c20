"""The domains' shares of training: as users write them, their limits, and whose turn it is."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import BeforeValidator

from seatrial.core.spec import Count, Spec

MAX_DOMAINS = 128


def mix_text(weights: Mapping[str, float]) -> str:
    """One value, so that it stays one key of the config whatever domains it names."""
    return json.dumps(dict(sorted(weights.items())), ensure_ascii=False)


def _as_mix_text(given: object) -> str:
    if isinstance(text := given, str):
        pairs = (pair.rpartition(":") for pair in text.strip("{} ").split(","))
        given = {domain.strip(" '\""): weight for domain, _, weight in pairs}
        with suppress(ValueError):
            given = json.loads(text)
    with suppress(ValueError, TypeError, AttributeError):
        weights = {str(name): float(weight) for name, weight in given.items()}  # type: ignore[attr-defined]
        if all(weights) and min(weights.values()) >= 0 < sum(weights.values()) < math.inf:
            return mix_text(weights)
    raise ValueError("it should give domains weights of 0 or more, as in {law:3,web:1}")


Mix = Annotated[str, BeforeValidator(_as_mix_text)]


class MixLimits(Spec):
    """By domain, in the order of the job's mix."""

    floors: list[float]
    caps: list[float]
    rounds: Count

    def within(self, wishes: Sequence[float]) -> list[float]:
        """Shares that sum to 1, in proportion to the wishes where no limit holds them."""
        wanted, low, high = np.maximum(wishes, 1e-9 * max(wishes)), 0.0, 1e10 / max(wishes)
        for _ in range(100):
            scale = (low + high) / 2
            shares = np.clip(scale * wanted, self.floors, self.caps)
            low, high = (scale, high) if shares.sum() < 1 else (low, scale)
        return (shares / shares.sum()).tolist()


@dataclass(frozen=True)
class Rota:
    """Any sample's domain follows from its number, so a resumed run needs no state."""

    shares: Sequence[float]
    first: int = 0
    taken: Sequence[int] = ()
    """By domain, before the sample `first`."""

    def turn(self, sample: int) -> tuple[int, int]:
        """Its domain, and how many samples that domain has had before."""
        before, after = self.counts(sample), self.counts(sample + 1)
        return next((n, count) for n, count in enumerate(before) if after[n] > count)

    def counts(self, samples: int) -> list[int]:
        """Each takes its part of what the earlier ones left, so one more sample adds to one."""
        left, rest = samples - self.first, np.cumsum(self.shares[::-1])[::-1].tolist()
        counts = list(self.taken or [0] * len(rest))
        for domain, share in enumerate(self.shares):
            own = math.floor(left * (share / rest[domain]) + 0.5) if share else 0
            counts[domain], left = counts[domain] + own, left - own
        return counts

    def changed(self, sample: int, shares: Sequence[float]) -> "Rota":
        return Rota(shares, sample, self.counts(sample))
