"""Tries the links: each node's, each rack's uplink, and then growing groups all together."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from statistics import median, median_low

from seatrial.core.events import Interrupted
from seatrial.core.messages import tr
from seatrial.stages.screen.alone import shown
from seatrial.stages.screen.fleet import Fleet, Group
from seatrial.stages.screen.readings import Collectives, Echoes
from seatrial.stages.screen.record import Finding, Groups, Outcome, Pair, Standard
from seatrial.stages.screen.rounds import Blame, Ends, Rounds, Trial
from seatrial.stages.screen.standards import standard_of

MOST_ROUNDS, _MOST_UPLINK_ROUNDS = 12, 5
LONGEST_SECOND_LOOK_SECONDS = 600
NO_PARTNER = tr("It met no sound partner.")
_STALL_SECONDS, _MOST_RESENT = 1.0, 0.005
_GROWTH = 4
# Traffic that shares links is less even than a pair's.
_SHARED_TOLERANCES = 4
_RAIL = "link/"
_MOST_NAMED = 4


class Fabric:
    def __init__(
        self,
        fleet: Fleet,
        names: Mapping[int, str],
        racks: Mapping[int, str],
        tolerance: float,
        floor: float,
        earlier: Mapping[str, Standard],
    ) -> None:
        self._fleet, self._names, self._racks = fleet, names, racks
        self._tolerance, self._floor = tolerance, floor
        self._earlier = {
            int(name.removeprefix(_RAIL)): one
            for name, one in earlier.items()
            if name.startswith(_RAIL)
        }
        self._rounds = Rounds([], tolerance)
        self._round, self._smaller_gb_per_s = 0, 0.0
        self._strays: list[Trial] = []
        """Pairs that broke between racks whose other pairs did not."""
        self.pairs: list[Pair] = []
        self.groups: list[Groups] = []
        self.findings: list[Finding] = []
        self.standards: dict[str, Standard] = {}
        self.cut_off: set[str] = set()
        """The racks whose uplinks have failed."""

    def try_nodes(self, nodes: Group, seconds: float) -> None:
        racks = self._by_rack(nodes).values()
        lonely = [node for rack in racks if len(rack) == 1 for node in rack]
        pools = [*(rack for rack in racks if len(rack) > 1), lonely]
        self._rounds = Rounds(pools, self._tolerance, self._floor, self._earlier)
        self._rounds.play(
            lambda pairs, is_retry: self._measure(pairs, seconds, is_retry, False),
            MOST_ROUNDS - _MOST_UPLINK_ROUNDS,
            self._fleet.lost,
        )
        rails = self._rounds.standards
        self.standards |= {f"{_RAIL}{rail}": one for rail, one in rails.items()}
        if rails:
            all_ = standard_of([one.usual for one in rails.values()], self._shared_tolerance)
            all_ = all_.model_copy(update={"limit": max(all_.limit, self._floor)})
            for rail in (rail for rail, one in rails.items() if one.usual < all_.limit):
                words = tr("Rail {} is slow on most nodes", rail)
                self._add("fail", "rail", words, rails[rail].usual, all_, f"rail {rail}")

    def of_nodes(self, known_bad: Collection[int]) -> dict[int, Finding]:
        blames = self._rounds.blames(known_bad)
        across = defaultdict(list)
        for trial in (one for one in self._strays if set(known_bad).isdisjoint(one.ends)):
            for end in trial.ends:
                across[end].append(trial)
        culprits = {end for end, own in across.items() if len(own) > 1}
        for end, own in across.items():
            if end in culprits or own[0].partner(end) not in culprits:
                blames[end] = Blame(
                    "fail" if end in culprits else "suspect", "cut", 0, own, len(own)
                )
        return {n: _finding(one, n, self._rounds, self._names, "link") for n, one in blames.items()}

    def garbled(self, failed: Collection[str]) -> list[Finding]:
        """Changed data must fail something, even if neither end can be blamed."""
        pairs = {one.hosts: None for one in self.pairs if one.is_garbled}
        return [
            Finding(
                outcome="suspect" if set(failed) & set(hosts) else "fail",
                check="garbled",
                message=tr("Data was changed on its way between {} and {}.", *hosts),
            )
            for hosts in pairs
        ]

    def rate_of(self, node: int) -> float | None:
        return self._rounds.rate_of(node)

    def try_uplinks(self, nodes: Group, seconds: float) -> None:
        """Two racks meet node by node, all at once, and their median pair stands for them."""
        racks = {name: own for name, own in self._by_rack(nodes).items() if name}
        if len(racks) < 2:
            return
        members, width = [*racks.values()], median_low(map(len, racks.values()))

        def measure(pairs: Sequence[Ends], is_retry: bool) -> list[Trial]:
            each = [[*zip(members[a], members[b], strict=False)][:width] for a, b in pairs]
            trials = iter(self._measure([p for own in each for p in own], seconds, is_retry, True))
            found = []
            for ends, own in zip(pairs, each, strict=True):
                found.append(_of_racks(ends, theirs := [next(trials) for _ in own]))
                self._strays += [one for one in theirs if found[-1].rates and not one.rates]
            return found

        rounds = Rounds([range(len(racks))], min(0.5, 2 * self._tolerance))
        rounds.play(measure, _MOST_UPLINK_ROUNDS)
        names = dict(enumerate(racks))
        for rack, blame in sorted(rounds.blames().items()):
            found = _finding(blame, rack, rounds, names, "uplink")
            message = tr("The uplink of {}: {}", names[rack], found.message)
            self.findings.append(found.model_copy(update={"message": message, "port": names[rack]}))
            self.cut_off |= {names[rack]} if blame.outcome == "fail" else set()
        if rounds.standards and self._rounds.standards:
            across, inside = (
                min(one.standards.values(), key=lambda s: s.usual) for one in (rounds, self._rounds)
            )
            self.standards["uplink"] = across
            if across.usual < inside.usual / 2:
                words = tr("Pairs across racks are slow, as in an oversubscribed fabric")
                half = inside.model_copy(update={"limit": inside.usual / 2})
                self._add("suspect", "uplink", words, across.usual, half)

    def try_groups(self, nodes: Group, seconds: float) -> None:
        racks = self._by_rack(nodes).items()
        nodes = [node for name, rack in racks if name not in self.cut_off for node in rack]
        sizes = [size for power in range(1, 12) if (size := _GROWTH**power) < len(nodes)]
        for size in (sizes := [*sizes, len(nodes)] if len(nodes) > 1 else []):
            lost = self._fleet.lost()
            left = [node for node in nodes if node not in lost]
            if (size := min(size, len(left))) > 1:
                groups = [left[at : at + size] for at in range(0, len(left) - size + 1, size)]
                self._try_size(groups, seconds / len(sizes))

    def _try_size(self, groups: Sequence[Group], seconds: float) -> None:
        label = tr("collectives over {} nodes", len(groups[0]))
        looks = self._fleet.collect(groups, seconds, label)
        rates = [one.all_reduce_gb_per_s for one in looks if isinstance(one, Collectives)]
        standard = standard_of(rates or [0.0], self._shared_tolerance)
        # The whole cluster has no peer, so each size is also held to the one before.
        of_smaller = self._smaller_gb_per_s * max(0.1, 0.5 - self._tolerance)
        standard = standard.model_copy(
            update={"limit": max(standard.limit, self._floor, of_smaller)}
        )
        self._smaller_gb_per_s = standard.usual

        def is_bad(look: Collectives | Interrupted) -> bool:
            if isinstance(look, Interrupted) or look.is_garbled:
                return True
            return look.all_reduce_gb_per_s < standard.limit

        # A node that has died has a finding of its own.
        lost = self._fleet.lost().keys()
        doubted = [n for n, one in enumerate(looks) if is_bad(one) and lost.isdisjoint(groups[n])]
        label = tr("{}, again", label)
        again = self._fleet.collect([groups[n] for n in doubted], seconds, label) if doubted else []
        for number, look in zip(doubted, again, strict=True):
            first, hosts = looks[number], _listed([self._names[n] for n in groups[number]])
            words = tr("Collectives over {}", hosts)
            if any(isinstance(one, Collectives) and one.is_garbled for one in (first, look)):
                self._add("fail", "group", tr("{} gave a wrong sum.", words))
            elif broken := [one for one in (first, look) if isinstance(one, Interrupted)]:
                words = tr("{} did not finish: {}", words, broken[-1].message)
                self._add("fail" if len(broken) > 1 else "suspect", "group", words)
            elif isinstance(look, Collectives) and is_bad(look):
                outcome: Outcome = "fail" if look.all_reduce_gb_per_s < self._floor else "suspect"
                words = tr("{} are slow", words)
                self._add(outcome, "group", words, look.all_reduce_gb_per_s, standard)
            looks[number] = look if isinstance(look, Collectives) else first
        if done := [look for look in looks if isinstance(look, Collectives)]:
            slowest = min(done, key=lambda one: one.all_reduce_gb_per_s)
            self.groups.append(
                Groups(nodes=len(groups[0]), groups=len(done), timings=slowest.timings)
            )

    def _measure(
        self, pairs: Sequence[Ends], seconds: float, is_retry: bool, is_across: bool
    ) -> list[Trial]:
        self._round += 1
        seconds = min(seconds, LONGEST_SECOND_LOOK_SECONDS) if is_retry else seconds
        looks = self._fleet.echo(pairs, seconds, tr("round {} of pairs", self._round))
        trials = []
        for ends, look in zip(pairs, looks, strict=True):
            if isinstance(look, Interrupted) or look.is_garbled:
                look = Echoes(gb_per_s=[], is_garbled=isinstance(look, Echoes))
            stall = look.stall_seconds * (look.stall_seconds > _STALL_SECONDS)
            trials.append(
                Trial(ends, look.gb_per_s, stall, look.resent * (look.resent > _MOST_RESENT))
            )
            hosts = self._names[ends[0]], self._names[ends[1]]
            found = look.model_dump()
            found["is_cut"] = trials[-1].is_cut
            self.pairs.append(Pair(round=self._round, hosts=hosts, is_across=is_across, **found))
        return trials

    @property
    def _shared_tolerance(self) -> float:
        return _SHARED_TOLERANCES * self._tolerance

    def _by_rack(self, nodes: Group) -> dict[str, list[int]]:
        racks = defaultdict(list)
        for node in nodes:
            racks[self._racks.get(node, "")].append(node)
        return racks

    def _add(
        self,
        outcome: Outcome,
        check: str,
        words: str,
        figure: float | None = None,
        standard: Standard | None = None,
        port: str = "",
    ) -> None:
        found = Finding(outcome=outcome, check=check, message=words, port=port)
        if figure is not None and standard:
            message = tr(
                "{}: {} GB/s. The limit is {}.", words, shown(figure), shown(standard.limit)
            )
            numbers = {"figure": figure, "limit": standard.limit, "usual": standard.usual}
            found = found.model_copy(update={"message": message, "unit": "GB/s", **numbers})
        self.findings.append(found)


def _of_racks(ends: Ends, trials: Sequence[Trial]) -> Trial:
    rates = [trial.rates for trial in trials if trial.rates]
    if len(rates) <= len(trials) / 2:
        return Trial(ends, [])
    stall = median_low(trial.stall_seconds for trial in trials)
    # Lost packets are left out: a full uplink drops them by design.
    return Trial(ends, [*map(median, zip(*rates, strict=True))], stall)


def _finding(
    blame: Blame, end: int, rounds: Rounds, names: Mapping[int, str], check: str
) -> Finding:
    found = Finding(outcome=blame.outcome, check=check, message=NO_PARTNER)
    partners = _listed([*dict.fromkeys(names[trial.partner(end)] for trial in blame.bad)])
    tries = tr("in {} of {} tries, with {}", len(blame.bad), blame.trials, partners)
    if blame.kind == "cut":
        resent = max(trial.resent for trial in blame.bad)
        stall = max(trial.stall_seconds for trial in blame.bad)
        update: dict[str, object] = {"message": tr("Its traffic did not get through {}.", tries)}
        if resent:
            update = {"message": tr("Up to {:.1%} of packets were sent again {}.", resent, tries)}
            update |= {"figure": resent, "limit": _MOST_RESENT}
        elif stall:
            update = {"message": tr("Its traffic stood still for up to {:.1f} s {}.", stall, tries)}
            update |= {"figure": stall, "limit": _STALL_SECONDS, "unit": "s"}
        return found.model_copy(update=update)
    if blame.kind == "slow":
        rate, limit = median(one.rates[blame.rail] for one in blame.bad), rounds.limit(blame.rail)
        usual = rounds.standards[blame.rail].usual
        message = tr(
            "Rail {} gave {} GB/s {}. The limit is {}, and the fleet's median {}.",
            *(blame.rail, shown(rate), tries, shown(limit), shown(usual)),
        )
        numbers = {"figure": rate, "limit": limit, "usual": usual, "unit": "GB/s"}
        return found.model_copy(
            update={"message": message, "port": f"rail {blame.rail}", **numbers}
        )
    return found


def _listed(hosts: Sequence[str]) -> str:
    if len(hosts) <= _MOST_NAMED:
        return ", ".join(hosts)
    return tr("{} nodes from {} to {}", len(hosts), hosts[0], hosts[-1])
