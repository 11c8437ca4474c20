"""The goodput tracker. Each moment of a run has one item, so the items sum to the wall time."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import dropwhile, takewhile

from seatrial.core.events import (
    Event,
    Examined,
    Exited,
    Finished,
    Interrupted,
    Launched,
    Peak,
    Ready,
    RolledBack,
    Saved,
    Step,
    Validated,
)
from seatrial.core.messages import tr

KEPT, DATA_WAIT = "kept", "data_wait"
WARM_UP_STEPS = 3
NOT_STEADY = ("start_up", "peak_probe", "validation", "exam", "export")
"""The items that steady goodput leaves out."""


@dataclass
class Span:
    item: str
    start: float
    """On a clock that runs only while a command does."""
    seconds: float
    step: int = 0
    is_steady: bool = True
    """Not in a planned stop, in the start and warm-up after one, or under the profiler."""


@dataclass
class Outage:
    failure: Interrupted
    began: float
    """When training last got further."""
    noticed: float
    recovered: float | None = None
    """When the next step could start."""
    resumed: bool | None = None
    """Whether the next attempt got as far as that. None if there has been none."""


class GoodputTracker:
    def __init__(self) -> None:
        self.wall_seconds = 0.0
        self.spans: list[Span] = []
        self.outages: list[Outage] = []
        self.planned_stops = 0
        self._outages_at_launch: int | None = None
        self._steps_to_warm = 0
        self._totals: dict[str, float] = defaultdict(float)
        self._clock = 0.0
        self._phase = "other"
        self._is_open = False

    def add(self, event: Event) -> None:
        match event:
            case Launched():
                self._launch(event)
            case Peak():
                self._book(event, "peak_probe", event.seconds)
            case Ready():
                self._book(event)
                self._phase = "other"
                self._rewind(event.step)
                self._recover()
            case Step():
                self._step(event)
            case RolledBack():
                self._book(event, "rollback", event.time - self._clock)
                self._rewind(event.step)
            case Validated():
                self._book(event, "validation", event.seconds)
            case Examined():
                self._book(event, "exam", event.seconds)
            case Saved():
                self._book(event, event.what.removeprefix("last_"), event.seconds)
            case Interrupted():
                began, self._steps_to_warm = self.wall_seconds, 0
                self._phase = "detection" if self._phase == "other" else self._phase
                self._book(event)
                self.outages.append(Outage(event, began, self.wall_seconds))
                self._phase, self._is_open = "restart", False
            case Finished() | Exited():
                self._book(event)
                self._is_open = False

    def at(self, time: float) -> float:
        """A moment of the latest attempt, on the spans' clock."""
        return self.wall_seconds + time - self._clock

    @property
    def kept_seconds(self) -> float:
        return self._totals.get(KEPT, 0.0)

    @property
    def goodput(self) -> float:
        return self.kept_seconds / self.wall_seconds if self.wall_seconds else 0.0

    @property
    def lost_seconds(self) -> dict[str, float]:
        return {item: max(0.0, seconds) for item, seconds in self._totals.items() if item != KEPT}

    @property
    def steady_seconds(self) -> dict[str, float]:
        """Seconds by item, from the first step after warm-up to the last."""
        steps = [n for n, span in enumerate(self.spans) if span.step and span.is_steady]
        totals: dict[str, float] = defaultdict(float)
        for span in self.spans[steps[0] : steps[-1] + 1] if steps else ():
            if span.is_steady and span.item not in NOT_STEADY:
                totals[span.item] += span.seconds
        return dict(totals)

    def steady_seconds_after(self, step: int) -> float:
        """Those since that step, which a planned stop with no later checkpoint gives up."""
        later = [*takewhile(lambda span: not 0 < span.step <= step, reversed(self.spans))]
        since = dropwhile(lambda span: not span.step, later)
        return sum(one.seconds for one in since if one.is_steady and one.item not in NOT_STEADY)

    def _step(self, event: Step) -> None:
        first = len(self.spans)
        self._append(self._phase, event.time - self._clock - event.seconds)
        if event.data_seconds:
            self._append(DATA_WAIT, event.data_seconds, event.step)
        item = "skipped_steps" if event.trouble else KEPT
        self._append(item, event.seconds - event.data_seconds, event.step)
        self._clock, self._steps_to_warm = event.time, max(0, self._steps_to_warm - 1)
        for span in self.spans[first:] if event.profiled else ():
            span.is_steady = False

    def _launch(self, event: Launched) -> None:
        is_recovery = event.is_restart or self._is_open or self._phase == "restart"
        if self._is_open:  # the attempt before never said how it ended
            failure = Interrupted(cause="trial_killed", message=tr("The whole trial was killed."))
            self.outages.append(Outage(failure, self.wall_seconds, self.wall_seconds))
        # The pause between two commands is the user's: a run stopped overnight lost no goodput.
        if event.is_restart:
            self._clock += event.queued_seconds
            self._book(event)
        if not is_recovery:
            self._steps_to_warm = WARM_UP_STEPS
            for span in takewhile(lambda span: not span.step, reversed(self.spans)):
                span.is_steady = False
        self.planned_stops += self._outages_at_launch == len(self.outages)
        self._outages_at_launch = len(self.outages)
        if self.outages and self.outages[-1].resumed is None:
            self.outages[-1].resumed = False
        self._clock, self._is_open = event.time, True
        self._phase = "restart" if is_recovery else "start_up"

    def _recover(self) -> None:
        if self.outages and self.outages[-1].recovered is None:
            self.outages[-1].resumed = True
        for outage in self.outages:
            if outage.recovered is None:
                outage.recovered = self.wall_seconds

    def _book(self, event: Event, item: str | None = None, seconds: float = 0.0) -> None:
        """The event's own seconds go to its item, and the time before them to the phase."""
        self._append(self._phase, event.time - self._clock - seconds)
        if item:
            self._append(item, seconds)
        self._clock = event.time

    def _append(self, item: str, seconds: float, step: int = 0) -> None:
        self.spans.append(Span(item, self.wall_seconds, seconds, step, not self._steps_to_warm))
        self._totals[item] += seconds
        self.wall_seconds += seconds

    def _rewind(self, step: int) -> None:
        self._totals["repeated_steps"] += 0.0
        for span in self.spans:
            if span.item == KEPT and span.step > step:
                span.item = "repeated_steps"
                span.is_steady &= not self._steps_to_warm  # a planned stop did not wait to save
                self._totals[KEPT] -= span.seconds
                self._totals[span.item] += span.seconds
