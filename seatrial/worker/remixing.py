"""Adjusts the domains' shares while a pilot trains, toward those whose loss still falls.

A high loss alone would favour random text. What counts is the share of its loss that a domain has
shed since the run was half as long, which is the slope of its own scaling curve.
"""

import numpy as np

from seatrial.core.events import Remixed
from seatrial.core.mix import MixLimits
from seatrial.worker.batches import Feed
from seatrial.worker.engine.engine import Engine
from seatrial.worker.steps import mean_loss

_WINDOWS_A_DOMAIN = 4
_MOVE_A_ROUND = 0.5


class Remixer:
    def __init__(self, engine: Engine, feed: Feed, limits: MixLimits) -> None:
        self._engine, self._feed, self._limits = engine, feed, limits
        steps, mix = engine.job.steps, engine.job.mix or {}
        self._names, self._natural = list(mix), np.array([*mix.values()])
        self._shares = self._natural
        self._due = {steps * n // limits.rounds for n in range(1, limits.rounds)}
        # From the training split, so that validation has no say in the mix that it judges.
        self._probes = feed.last_to_be_read(_WINDOWS_A_DOMAIN)
        self._losses: list[list[float]] = []

    def after(self, step: int) -> Remixed | None:
        if step not in self._due:
            return None
        self._losses.append(now := [mean_loss(self._engine, probe) for probe in self._probes])
        gains = np.log(np.divide(self._losses[max(0, len(self._losses) // 2 - 1)], now)).clip(0)
        if gains.sum() > 0:
            aim = np.array(self._limits.within((self._natural * gains).tolist()))
            self._shares = self._shares + _MOVE_A_ROUND * (aim - self._shares)
            self._feed.remix(step, self._shares.tolist())
        return Remixed(
            job=self._engine.job.name,
            step=step,
            shares=dict(zip(self._names, self._shares.tolist(), strict=True)),
            losses=dict(zip(self._names, now, strict=True)),
        )
