"""Trains variants at the pilots' sizes, and remembers how each did."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from seatrial.core.store import Store
from seatrial.core.updates import Sink
from seatrial.stages.pilot.effects import Losses, Noise, effect_of, noise_of, with_saving
from seatrial.stages.pilot.record import Effect
from seatrial.stages.pilot.variants import Variant, jobs_of
from seatrial.stages.scaling.design import Rung
from seatrial.stages.train.points import Point, run_points
from seatrial.stages.train.setup import Setup

BASELINE = "baseline"
_HALF = ", half"


class Bench:
    def __init__(
        self, rungs: list[Rung], setup: Setup, store: Store, out: Path, sink: Sink
    ) -> None:
        self.rungs, self.setup = rungs, setup
        self._store, self._out, self._sink = store, out, sink
        self._points: dict[str, dict[int, list[Point]]] = defaultdict(lambda: defaultdict(list))

    def train(self, variants: Sequence[Variant], label: str) -> None:
        owned = [
            (name, job)
            for name, variant in {one.name: one for one in variants}.items()
            for job in jobs_of(variant, self.rungs, self.setup, self._out)
        ]
        jobs = [job for _, job in owned]
        points = run_points(jobs, self.setup, self._store, self._out, label, self._sink)
        for (name, job), point in zip(owned, points, strict=True):
            self._points[name + _HALF * job.name.endswith(_HALF)][job.shape.hidden].append(point)

    def firsts(self, variant: Variant) -> list[Point]:
        """Its first seed at each size."""
        return [points[0] for points in self._points[variant.name].values()]

    def losses(self, name: str) -> Losses:
        return {width: [p.val_loss for p in points] for width, points in self._points[name].items()}

    @property
    def noise(self) -> Noise | None:
        return noise_of(self.losses(BASELINE))

    def badness(self, variant: Variant) -> float:
        """Infinite if it diverged at any size."""
        losses = [loss for seeds in self.losses(variant.name).values() for loss in seeds]
        return fmean(math.log(loss) if loss else math.inf for loss in losses)

    def effect(self, variant: Variant, reference: Variant) -> Effect:
        own, other = self.losses(variant.name), self.losses(reference.name)
        effect = effect_of(variant.name, variant.about, own, other, self.noise)
        half = self.losses(reference.name + _HALF)
        return with_saving(effect, other, half) if variant.data else effect
