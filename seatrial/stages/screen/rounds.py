"""Rounds of disjoint pairs that tell a bad end of a link from its innocent partner.

The ends are nodes, or racks. A pair is as slow as its slower end, so an end is at fault when it is
slow with several partners that are fast with others.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median, median_high
from typing import Literal, NamedTuple

from seatrial.stages.screen.record import Outcome, Standard
from seatrial.stages.screen.standards import Dips, is_deep, standard_of

Ends = tuple[int, int]
FIRST_ROUNDS = 3
_FEWEST_TRIALS, _CUT_WEIGHT = 2, 2


@dataclass(frozen=True)
class Trial:
    ends: Ends
    rates: Sequence[float]
    """By rail. Empty, if the two could not talk."""
    stall_seconds: float = 0
    """0, unless the traffic stood still."""
    resent: float = 0
    """0, unless many packets were lost."""

    def partner(self, end: int) -> int:
        return sum(self.ends) - end

    @property
    def is_cut(self) -> bool:
        return not self.rates or bool(self.stall_seconds or self.resent)


class Blame(NamedTuple):
    outcome: Outcome
    kind: Literal["slow", "cut", "untried"]
    rail: int = 0
    bad: Sequence[Trial] = ()
    trials: int = 0


class Rounds:
    def __init__(
        self,
        pools: Sequence[Sequence[int]],
        tolerance: float,
        floor: float = 0,
        earlier: Mapping[int, Standard] | None = None,
    ) -> None:
        """Ends meet within their pool where they can. No sound rail is below `floor`."""
        lots = random.Random(0)  # neighbours often share a fault
        self._pools = [lots.sample(pool, len(pool)) for pool in pools]
        self._pool_of = {end: pool for pool in self._pools for end in pool}
        self._tolerance, self._least, self._earlier = tolerance, floor, earlier or {}
        self._trials: dict[int, list[Trial]] = {end: [] for end in self._pool_of}
        self._dips = Dips([], 1)
        self.standards: dict[int, Standard] = {}
        """By rail."""

    def play(
        self,
        measure: Callable[[Sequence[Ends], bool], Sequence[Trial]],
        most: int,
        lost: Callable[[], Collection[int]] = set,
    ) -> None:
        """`measure` is also told whether the round is a second look."""
        for number in range(most):
            is_retry, out = number >= FIRST_ROUNDS, set(lost())
            pairs = [*(self._retried(out) if is_retry else self._scheduled(number))]
            pairs = [pair for pair in pairs if out.isdisjoint(pair)]
            if not pairs and is_retry:
                return
            for trial in measure(pairs, is_retry) if pairs else ():
                for end in trial.ends:
                    self._trials[end].append(trial)
            if number < FIRST_ROUNDS:
                self._set_standards()
            self._count_dips()

    def rate_of(self, end: int) -> float | None:
        """Its worst rail's best rate, which no bad partner lowers."""
        rates = [trial.rates for trial in self._trials.get(end, ()) if trial.rates]
        return min(map(max, zip(*rates, strict=True))) if rates else None

    def limit(self, rail: int) -> float:
        return max(self._floor(rail), self.standards[rail].limit)

    def _floor(self, rail: int) -> float:
        """Where most ends are below it, that is no one end's fault."""
        return self._least * (self.standards[rail].usual >= self._least)

    def blames(self, known_bad: Collection[int] = ()) -> dict[int, Blame]:
        """The trials of the `known_bad` count against nobody else."""
        found = self._convicted(known_bad)
        out = {*known_bad, *found}
        for end in self._trials.keys() - out:
            if blame := self._doubt(end, self._left(end, out)):
                found[end] = blame
        return found

    def _scheduled(self, number: int) -> Iterator[Ends]:
        """A round robin, in which each round's pairs have one sum of places."""
        for pool in (pool for pool in self._pools if len(pool) > 1):
            circle = len(pool) - 1 + len(pool) % 2
            for place in range(circle):
                other = (number - place) % circle
                if place < other or (place == other and circle < len(pool)):
                    yield pool[place], pool[other if place < other else -1]

    def _retried(self, lost: set[int]) -> Iterator[Ends]:
        out = {*lost, *self._convicted(lost)}
        left = {end: self._left(end, out) for end in self._pool_of if end not in out}
        against = {end: self._share_against(own) for end, own in left.items()}
        doubted = [end for end, share in against.items() if share >= 0.5]
        free = dict.fromkeys(left)
        # Those with the most against them choose first, while sound partners last.
        for end in sorted(doubted, key=lambda end: -against[end]):
            if end not in free or len(free) < 2:
                continue
            del free[end]
            met, pool = [trial.partner(end) for trial in self._trials[end]], self._pool_of[end]
            near = [one for one in pool if one in free] if len(pool) > 2 else []
            partner = min(near or free, key=lambda one: (met.count(one), against[one]))
            del free[partner]
            yield end, partner

    def _share_against(self, own: Sequence[Trial]) -> float:
        """Of its trials, those that were low on one rail. A cut counts for several."""
        if len(own) < _FEWEST_TRIALS:
            return 0.5
        lows = Counter(rail for trial in own for rail in self._lows(trial))
        cuts = _CUT_WEIGHT * sum(trial.is_cut for trial in own)
        return max([cuts, *lows.values()]) / len(own)

    def _count_dips(self) -> None:
        """Those of the pairs whose two ends are mostly sound."""
        shares, measurements = [], 0
        for rail, standard in self.standards.items():
            rates = {
                end: [t.rates[rail] for t in own if t.rates] for end, own in self._trials.items()
            }
            sound = {
                end for end, own in rates.items() if own and median_high(own) >= standard.doubt
            }
            for end in sound:
                own = [t for t in self._trials[end] if not t.is_cut and t.partner(end) in sound]
                shares += [
                    t.rates[rail] / standard.usual for t in own if t.rates[rail] < standard.doubt
                ]
                measurements += len(own)
        self._dips = Dips(shares, measurements)

    def _set_standards(self) -> None:
        """Most pairs may have a bad end, so the fastest ends say which pairs count."""
        talking = [[one.rates for one in own if one.rates] for own in self._trials.values()]
        talking = [own for own in talking if own]
        for rail in range(len(talking[0][0]) if talking else 0):
            each = [[rates[rail] for rates in own] for own in talking]
            rates = sorted(map(max, each))
            best, among_the_best = standard_of(rates, self._tolerance), rates[len(rates) * 6 // 7]
            least = among_the_best * (1 - 1.5 * (1 - best.limit / best.usual))
            sound = ([rate for rate in own if rate >= least] for own in each)
            now = standard_of([median(own) for own in sound if own], self._tolerance)
            self.standards[rail] = max(now, self._earlier.get(rail, now), key=lambda s: s.count)

    def _lows(self, trial: Trial) -> list[int]:
        """The rails on which it is to be doubted."""
        return [
            rail
            for rail, standard in self.standards.items()
            if trial.is_cut or trial.rates[rail] < max(self._floor(rail), standard.doubt)
        ] or [0] * trial.is_cut

    def _left(self, end: int, out: Collection[int]) -> list[Trial]:
        return [trial for trial in self._trials[end] if trial.partner(end) not in out]

    def _convicted(self, known_bad: Collection[int]) -> dict[int, Blame]:
        """The plainest case goes first, and its trials then clear its partners."""
        out, found = set(known_bad), {}
        doubted = {end for end, own in self._trials.items() if any(map(self._lows, own))} - out
        while cases := {end: case for end in sorted(doubted) if (case := self._case(end, out))}:
            end = max(
                cases, key=lambda one: (len(cases[one].bad) / cases[one].trials, cases[one].trials)
            )
            found[end] = cases[end]
            out.add(end)
            doubted = set(cases) - out
        return found

    def _case(self, end: int, out: Collection[int]) -> Blame | None:
        own = self._left(end, out)
        lows = defaultdict(list)
        for trial in own:
            for rail in self._lows(trial):
                if self._is_cleared(trial.partner(end), rail):
                    lows[rail].append(trial)
        cases = []
        for rail, bad in lows.items():
            cut = [trial for trial in bad if trial.is_cut]
            slow = [trial for trial in bad if trial.rates]
            is_whole = any(not trial.is_cut for trial in slow)
            if is_whole and _partners(slow, end) > 1 and self._is_behind(rail, own):
                rate = median(trial.rates[rail] for trial in slow)
                cases.append((rate, Blame("fail", "slow", rail, slow, len(own))))
            elif _partners(cut, end) > 1:
                cases.append((0, Blame("fail", "cut", rail, cut, len(own))))
        return min(cases, key=lambda case: case[0])[1] if cases else None

    def _is_behind(self, rail: int, own: Sequence[Trial]) -> bool:
        standard = self.standards[rail]
        floored = {"limit": self.limit(rail), "doubt": max(self._floor(rail), standard.doubt)}
        rates = [trial.rates[rail] for trial in own if trial.rates]
        return self._dips.is_behind(rates, standard.model_copy(update=floored), len(self.standards))

    def _is_cleared(self, end: int, rail: int) -> bool:
        return any(rail not in self._lows(trial) for trial in self._trials[end])

    def _doubt(self, end: int, own: Sequence[Trial]) -> Blame | None:
        if not own:
            return Blame("suspect", "untried") if len(self._trials) > 1 else None
        if cut := [trial for trial in own if trial.is_cut]:
            is_hopeless = len(own) > 1 and not any(trial.rates for trial in own)
            return Blame("fail" if is_hopeless else "suspect", "cut", 0, cut, len(own))
        found = None
        for rail in self.standards:
            slow = [trial for trial in own if trial.rates[rail] < self.limit(rail)]
            if len(own) > 1 and all(trial.rates[rail] < self._floor(rail) for trial in own):
                return Blame("fail", "slow", rail, slow, len(own))
            deep = sum(is_deep(trial.rates[rail], self.standards[rail]) for trial in slow)
            if len(slow) > len(own) / 2 or deep > 1:  # one dip may be the partner's
                found = found or Blame("suspect", "slow", rail, slow, len(own))
        return found


def _partners(trials: Sequence[Trial], end: int) -> int:
    return len({trial.partner(end) for trial in trials})
