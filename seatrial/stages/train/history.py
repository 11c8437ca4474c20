"""A run's history: its kept steps, validations and faults, from the events of all its attempts."""

from collections import Counter
from collections.abc import Iterable
from statistics import median

from seatrial.core.events import (
    Committed,
    Copied,
    Event,
    Examined,
    Finished,
    Isolated,
    Joined,
    Launched,
    Peak,
    Ready,
    Remixed,
    RolledBack,
    Saved,
    Step,
    Validated,
    Warned,
)
from seatrial.core.results import Status
from seatrial.health.goodput import WARM_UP_STEPS, GoodputTracker
from seatrial.health.guard import SpikeCounter

WORSE_THAN_AT_FIRST = 1.1
_TIMES_ITS_OWN_START, _LAST_STEPS = 5, 3
_HOW_IT_RUNS = ("layout", "compiled", "kernels")


class RunHistory:
    def __init__(self, events: Iterable[Event] = ()) -> None:
        self.steps: list[Step] = []
        """Those that were kept."""
        self.validations: dict[int, float] = {}
        self.exams: set[int] = set()
        """The steps at which it was scored on the exam."""
        self.remixes: list[Remixed] = []
        self.spikes = SpikeCounter()
        self.time = GoodputTracker()
        self.peak: Peak | None = None
        self.finished: Finished | None = None
        self.joined: Joined | None = None
        self.ready: Ready | None = None
        self.fewest_devices: int | None = None
        """On which it took a step."""
        self.committed_step = 0
        self.tensor_gib: float | None = None
        self.attempts = self.resumed_from_step = self.rollbacks = self.isolations = 0
        self.alarms: list[Warned] = []
        self.stalls: list[float] = []
        """For each checkpoint, how long training stood still."""
        self.writes: list[float] = []
        """And how much later it could be loaded."""
        self.copies: list[float] = []
        """For each durable copy that the nodes made, how long that took."""
        self.mismatched_loss: float | None = None
        self._cold_steps: set[int] = set()
        for event in events:
            self.add(event)

    def add(self, event: Event) -> None:
        self.time.add(event)
        match event:
            case Launched():
                self.attempts += 1
                self.finished = None
            case Joined():
                before = self.joined or event
                if (before.device, before.ranks) != (event.device, event.ranks):
                    self.peak = None
                    self._cold_steps.update(old.step for old in self.steps)
                self.joined = event
            case Peak() if not self.peak or event.flops_per_s > self.peak.flops_per_s:
                self.peak = event
            case Ready():
                self.resumed_from_step = event.step
                self._rewind(event.step)
                earlier = self.ready or event
                if any(getattr(earlier, name) != getattr(event, name) for name in _HOW_IT_RUNS):
                    self._cold_steps.update(old.step for old in self.steps)
                    self.tensor_gib = None
                self.ready, self.tensor_gib = event, event.tensor_gib or self.tensor_gib
            case RolledBack():
                self.rollbacks += 1
                self._rewind(event.step)
            case Step():
                self.steps.append(event)
                self.spikes.add(event.loss)
                if devices := self.joined and self.joined.devices:
                    self.fewest_devices = min(devices, self.fewest_devices or devices)
            case Validated():
                self.validations[event.step] = event.loss
                self.mismatched_loss = event.mismatched_loss
            case Copied():
                self.copies.append(event.seconds)
            case Remixed():
                self.remixes.append(event)
            case Examined():
                self.exams.add(event.step)
            case Saved(what="checkpoint"):
                self.stalls.append(event.seconds)
            case Committed():
                self.writes.append(event.seconds)
                self.committed_step = event.step
            case Warned() if event.alarm:
                self.alarms.append(event)
            case Isolated() if event.rank is not None:
                self.isolations += 1
            case Finished():
                self.finished = event

    @property
    def goodput(self) -> float:
        return self.time.goodput

    @property
    def wall_seconds(self) -> float:
        return self.time.wall_seconds

    @property
    def kept_seconds(self) -> float:
        return self.time.kept_seconds

    @property
    def lost_seconds(self) -> dict[str, float]:
        return self.time.lost_seconds

    @property
    def alarm_counts(self) -> Counter[str | None]:
        return Counter(warning.alarm for warning in self.alarms)

    @property
    def warm_step_seconds(self) -> list[float]:
        return [step.seconds for step in self.warm_steps]

    @property
    def warm_steps(self) -> list[Step]:
        """The timed steps: not an attempt's first, profiled ones, or an earlier layout's.

        A run that has only such steps gives its last.
        """
        trained = [step for step in self.steps if not step.skipped]
        warm = [step for step in trained if not (step.step in self._cold_steps or step.profiled)]
        return warm or trained[-1:]

    @property
    def val_loss(self) -> float | None:
        """The final validation loss. A run that did not end well has none."""
        return self.validations[max(self.validations)] if self.status == "ok" else None

    @property
    def status(self) -> Status:
        if self.finished is None:
            return "failed"
        if self.finished.status == "ok" and self.steps and self.steps[0].step == 1:
            final = self.validations[max(self.validations)]
            if self.finished.is_by_the_clock:  # in days, it may have learnt its data by heart
                final = min(final, median(step.loss for step in self.steps[-_LAST_STEPS:]))
            # A trained model's first batch says little, and it may overfit without diverging.
            limit = _TIMES_ITS_OWN_START * self.validations.get(0, 0)
            if final > (limit or WORSE_THAN_AT_FIRST * self.steps[0].loss):
                return "diverged"
        return self.finished.status

    def _rewind(self, step: int) -> None:
        self.steps = [old for old in self.steps if old.step <= step]
        self.validations = {at: loss for at, loss in self.validations.items() if at <= step}
        self.exams = {at for at in self.exams if at <= step}
        self._cold_steps = {cold for cold in self._cold_steps if cold <= step}
        self._cold_steps.update(range(step + 1, step + 1 + WARM_UP_STEPS))
        self.spikes = SpikeCounter()
        for old in self.steps:
            self.spikes.add(old.loss)
