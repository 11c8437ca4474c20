"""Judges the nodes' counters: what rose during the screen, and what differs from the rest."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import median, median_high

from seatrial.backends.counters.record import Counters, Part
from seatrial.core.messages import tr
from seatrial.stages.screen.record import Finding, Norms, Outcome

_FEWEST_FOR_A_FLEET = 3
_SLACK = 0.97  # like hosts differ by some MiB of memory
_USUAL_ERRORS = 10
# Since the last boot these are usual, as a port goes down when its driver is loaded.
_OF_LINKS = ("link_downs", "link_ups", "nvlink_recoveries")


class Inventory:
    def __init__(self, readings: Mapping[int, Sequence[Counters]], earlier: Norms) -> None:
        """Each node's readings, in order. A larger earlier fleet outvotes them."""
        self._readings = readings
        self._merged = {node: _merged(own) for node, own in readings.items()}
        voters = [own[0] for own in readings.values()]
        if earlier.counters and earlier.nodes > len(voters):
            voters += [earlier.counters] * (len(voters) + 1)
        self._voters = len(voters)
        self._settings: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        capacities, rises = defaultdict(list), defaultdict(list)
        self._parts: Counter[tuple[str, str]] = Counter()
        for part in (part for one in voters for part in one.parts):
            self._parts[part.kind, part.name] += 1
            for key, value in part.settings.items():
                self._settings[part.name, key][value] += 1
            for key, amount in part.capacity.items():
                capacities[part.name, key].append(amount)
        for part, before in (pair for own in self._merged.values() for pair in own):
            for key, count in part.errors.items():
                rises[key].append(count - before.errors.get(key, 0))
        self._capacities = {key: median_high(values) for key, values in capacities.items()}
        self._rises = {key: median(values) for key, values in rises.items()}
        self.devices = median_high([one.devices for one in voters] or [0])

    def findings(self, node: int) -> list[Finding]:
        if not (own := self._readings.get(node)):
            return []
        merged = self._merged[node]
        found = [*self._faults(own), *self._risen(merged)]
        found += self._missing(min(one.devices for one in own), [part for part, _ in merged])
        return [*found, *(one for part, _ in merged for one in self._odd(part))]

    def shared_lacks(self) -> Iterator[str]:
        """What is down or narrow on most nodes may be so by design."""
        if self._voters < _FEWEST_FOR_A_FLEET:
            return
        lacks = Counter(
            (part.name, key, value)
            for own in self._readings.values()
            for part in own[-1].parts
            for key, value in part.capacity.items()
            if _is_lacking(part, key) and value >= self._capacities.get((part.name, key), 0)
        )
        for (name, key, value), nodes in lacks.items():
            yield tr(
                "On {} nodes, {} has {}={:g}. Check that this is meant.", nodes, name, key, value
            )

    def _faults(self, own: Sequence[Counters]) -> Iterator[Finding]:
        seen = Counter((p.name, fault) for one in own for p in one.parts for fault in p.faults)
        parts = {part.name: part for one in own for part in one.parts}
        for (name, fault), times in seen.items():
            outcome: Outcome = "fail" if times > 1 else "suspect"
            yield _finding(parts[name], outcome, "fault", tr("It reports {}.", fault))
        for part in parts.values():
            for doubt in part.doubts:
                yield _finding(part, "suspect", "fault", tr("It reports {}.", doubt))

    def _risen(self, merged: Sequence[tuple[Part, Part]]) -> Iterator[Finding]:
        for part, before in merged:
            for key, count in part.failures.items():
                if (rise := count - before.failures.get(key, 0)) > 0:
                    words = tr("{} rose by {:,} during the screen.", key, rise)
                    yield _finding(part, "fail", key, words, rise, 0)
                elif count and key not in _OF_LINKS:
                    words = tr("{} stood at {:,} before the screen.", key, count)
                    yield _finding(part, "suspect", key, words, count, 0)
            for key, count in part.errors.items():
                limit = _USUAL_ERRORS * max(1, self._rises.get(key, 0))
                if (rise := count - before.errors.get(key, 0)) > limit:
                    words = tr("{} rose by {:,} during the screen.", key, rise)
                    yield _finding(part, "suspect", key, words, rise, limit)

    def _missing(self, devices: int, parts: Sequence[Part]) -> Iterator[Finding]:
        if devices < self.devices:
            words = tr("It has {} devices, and the others have {}.", devices, self.devices)
            yield _finding(Part(kind="host"), "fail", "devices", words, devices, self.devices)
        present = {(part.kind, part.name) for part in parts}
        for (kind, name), nodes in self._parts.items():
            if kind == "port" and (kind, name) not in present and nodes > self._voters / 2:
                words = tr("It lacks this port, which {} other nodes have.", nodes)
                yield _finding(Part(kind="port", name=name), "suspect", "port", words)

    def _odd(self, part: Part) -> Iterator[Finding]:
        for key, value in part.settings.items():
            votes = self._settings[part.name, key]
            others = [(theirs, n) for theirs, n in votes.most_common() if theirs != value]
            if others and others[0][1] >= votes[value]:
                words = tr("Its {} is {}, against {} on {} of the nodes.", key, value, *others[0])
                yield _finding(part, "suspect", key, words)
        for key, amount in part.capacity.items():
            usual = self._capacities.get((part.name, key), 0)
            if amount < _SLACK * usual:
                words = tr("Its {} is {:.4g}, against {:.4g} on the others.", key, amount, usual)
                outcome: Outcome = "suspect" if part.kind == "host" else "fail"
                yield _finding(part, outcome, key, words, amount, usual)
            elif _is_lacking(part, key) and self._voters < _FEWEST_FOR_A_FLEET:
                full = part.full.get(key)
                words = tr("Its {} is {:.4g} of {:.4g}.", key, amount, full) if full else _DOWN
                yield _finding(part, "suspect", key, words, amount, full)


_DOWN = tr("It is down.")


def _is_lacking(part: Part, key: str) -> bool:
    return part.capacity[key] < part.full.get(key, 1e-9)


def _merged(own: Sequence[Counters]) -> list[tuple[Part, Part]]:
    """Each part at its worst, and its counts as they first stood.

    A count that shows late starts from zero, unless a tool failed only at first.
    """
    was_read = all(reason in one.unread for reason in own[0].unread for one in own)
    merged: dict[str, tuple[Part, Part]] = {}
    for number, reading in enumerate(own):
        for part in reading.parts:
            worst, first = merged.get(part.name, (part, Part(kind=part.kind)))
            worst = part.model_copy(
                update={
                    "failures": _each(max, worst.failures, part.failures),
                    "errors": _each(max, worst.errors, part.errors),
                    "capacity": _each(min, worst.capacity, part.capacity),
                }
            )
            if not (number and was_read):
                counts = {"failures": part.failures | first.failures}
                first = first.model_copy(update=counts | {"errors": part.errors | first.errors})
            merged[part.name] = worst, first
    return [*merged.values()]


def _each(
    pick: Callable[[float, float], float], old: Mapping[str, float], new: Mapping[str, float]
) -> Mapping[str, float]:
    return {**old, **{key: pick(value, old.get(key, value)) for key, value in new.items()}}


def _finding(
    part: Part,
    outcome: Outcome,
    check: str,
    message: str,
    figure: float | None = None,
    limit: float | None = None,
) -> Finding:
    return Finding(
        outcome=outcome,
        check=check,
        message=message,
        device=part.name * (part.kind != "port"),
        port=part.name * (part.kind == "port"),
        serial=part.serial,
        figure=figure,
        limit=limit,
    )
