"""A spike is a run of steps whose loss is far above that of the steps before it.

Brief ones that keep coming back at about one height are the data's: batches from a hard domain.
No batch is harder than the first was for the untrained model.
"""

import math
import statistics
from bisect import bisect_right, insort
from collections import deque
from collections.abc import Iterable


class SpikeCounter:
    WINDOW = 32
    DEVIATIONS = 6
    MIN_RISE = 0.1
    BRIEF_STEPS = 3
    RECURRING = 8
    TIMES_THE_USUAL_RISE = 4

    def __init__(self, recent: Iterable[float] = ()) -> None:
        self._lasting = self._length = 0
        self._first = self._latest = 0.0
        self._rises: list[float] = []
        """Of the brief ones, in order of size."""
        self.recent: deque[float] = deque(recent, maxlen=self.WINDOW)

    @property
    def count(self) -> int:
        return self._lasting + len(self._rises) - self.hard_batches

    @property
    def hard_batches(self) -> int:
        if len(rises := self._rises) < self.RECURRING:
            return 0
        return bisect_right(rises, self.TIMES_THE_USUAL_RISE * rises[len(rises) // 2])

    def is_high(self, loss: float) -> bool:
        if len(self.recent) < self.WINDOW // 2:
            return False
        middle = statistics.median(self.recent)
        # The median deviation, scaled to a normal's, which an earlier spike cannot inflate.
        spread = 1.4826 * statistics.median(abs(x - middle) for x in self.recent)
        return loss > middle + max(self.DEVIATIONS * spread, self.MIN_RISE * middle)

    def add(self, loss: float) -> None:
        if not 0 < loss < math.inf:
            return
        self._length = self._length + 1 if self.is_high(loss) else 0
        self._first = self._first or loss
        if self._length == 1:
            self._latest = loss - statistics.median(self.recent)
            insort(self._rises, self._latest)
        if (
            self._length
            and self._latest
            and (self._length > self.BRIEF_STEPS or loss > self._first)
        ):
            self._rises.remove(self._latest)
            self._lasting, self._latest = self._lasting + 1, 0.0
        self.recent.append(loss)
