"""Judges each node by its burn. One that looks bad is measured again, beside two that do not."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean, median, median_high, median_low

from seatrial.backends.counters.record import Counters
from seatrial.core.events import Interrupted
from seatrial.core.messages import tr
from seatrial.stages.screen.readings import Burn, DeviceBurn
from seatrial.stages.screen.record import Finding, Screen, Standard, gravest
from seatrial.stages.screen.standards import QUANTITIES, Dips, is_deep, standard_of

Look = Burn | Interrupted
Key = tuple[str, int | None]
"""A check, and the slot of its device."""

MOST_LOOKS = 5
_CONTROLS = 2
_LOSS_TOLERANCE = 0.05
_FEWEST_TO_VOTE = 3
# These cannot happen by chance, so once is enough.
_PROOFS = ("arithmetic", "bits", "memory_pattern", "garbled")
# These leave open who is at fault.
_NEVER_FAIL = ("busy", "disagreement")


class Burns:
    def __init__(
        self,
        first: Mapping[int, Look],
        counters: Mapping[int, Counters],
        floors: Callable[[int], Mapping[str, float]],
        tolerance: float,
        earlier: Screen | None = None,
        is_host: bool = False,
    ) -> None:
        """The fleet of `earlier` counts if it was larger."""
        self.looks = {node: [look] for node, look in first.items()}
        self._counters, self._floors, self._tolerance = counters, floors, tolerance
        self._earlier, self._is_host = earlier, is_host
        self.standards: dict[str, Standard] = {}
        self.loss: float | None = None
        self.is_repeatable = True
        """If most devices vary from one product to the next, the kernel is the cause."""
        self._digests: dict[str, Counter[str]] = {}
        self._controls: list[int] = []
        self._drifts: list[dict[str, float]] = [{}]
        """For each look, what the sound nodes then kept of each figure."""
        self._dips, self._measurements = Dips([], 1), 0
        self._survey()

    @property
    def digests(self) -> dict[str, str]:
        return {
            kernel: votes.most_common(1)[0][0] for kernel, votes in self._digests.items() if votes
        }

    def _survey(self) -> None:
        """Learns what is usual, from each node's first burn that finished."""
        finished = ([one for one in own if isinstance(one, Burn)] for own in self.looks.values())
        burns, values = [own[0] for own in finished if own], defaultdict(list)
        for (name, _), value in (one for burn in burns for one in figures_of(burn).items()):
            values[name].append(value)
        before = self._earlier.standards if self._earlier else {}
        for name, own in values.items():
            now = standard_of(own, self._tolerance * QUANTITIES[name].tolerances)
            self.standards[name] = max(now, before.get(name, now), key=lambda one: one.count)
        self._measurements = sum(map(len, values.values()))
        devices = [device for burn in burns for device in burn.devices]
        varying = sum(bool(device.odd_products) for device in devices)
        self.is_repeatable = len(devices) < _FEWEST_TO_VOTE or varying <= len(devices) / 2
        self._digests = defaultdict(Counter)
        for device in devices:
            self._digests[device.kernel][device.digest] += 1
        losses = [burn.loss for burn in burns if burn.loss and math.isfinite(burn.loss)]
        self.loss = median(losses) if len(losses) >= _FEWEST_TO_VOTE else None
        if self._earlier and (norms := self._earlier.norms).nodes > len(burns):
            self.loss = norms.loss or self.loss
            for kernel, digest in norms.digests.items():
                self._digests[kernel][digest] += len(devices) + 1

    def to_repeat(self) -> list[int]:
        """The nodes whose looks leave them open, with the sound ones that go with them."""
        looks = len(self._drifts)
        if looks == 1:
            open_ = {node for node, own in self.looks.items() if self._is_doubted(node, own[0])}
            self._controls = [node for node in self.looks if node not in open_][:_CONTROLS]
        else:
            latest = (node for node, own in self.looks.items() if len(own) == looks < MOST_LOOKS)
            open_ = {n for n in latest if self._is_undecided(n)}
        return sorted({*open_, *self._controls}) if open_ else []

    def add(self, again: Mapping[int, Look]) -> None:
        for node, look in again.items():
            self.looks[node].append(look)
        self._survey()
        self._drifts.append({name: self._drift(name) for name in self.standards})
        # By the first look alone, which measured every node.
        dips = [
            levels[0] / standard.usual
            for node in self.looks
            for (name, _), levels in self._levels(node)
            if levels[0] < (standard := self.standards[name]).doubt <= median_high(levels)
        ]
        self._dips = Dips(dips, self._measurements)

    def findings(self, node: int) -> list[Finding]:
        looks = self.looks[node]
        symptoms = [dict(self._symptoms(node, look)) for look in looks]
        found = [*self._shortfalls(node)]
        # Another job's work is no fault of a device. On a CPU it is how a node is starved.
        if not self._is_host and any(check == "busy" for some in symptoms for check, _ in some):
            found = [one.model_copy(update={"outcome": "suspect"}) for one in found]
        for key, finding in {k: one for some in symptoms for k, one in some.items()}.items():
            is_lasting = sum(key in some for some in symptoms) > max(1, len(looks) / 2)
            is_sure = key[0] in _PROOFS or (is_lasting and key[0] not in _NEVER_FAIL)
            if is_sure or is_lasting or key[0] != "busy":
                found.append(finding.model_copy(update={"outcome": "fail"}) if is_sure else finding)
        return found

    def _is_undecided(self, node: int) -> bool:
        floors = self._floors(node)
        return gravest(self.findings(node)) != "fail" and any(
            self._is_open(key, levels) or (len(levels) == 1 and levels[0] < floors.get(key[0], 0))
            for key, levels in self._levels(node)
        )

    def _is_doubted(self, node: int, look: Look) -> bool:
        if not isinstance(look, Burn) or any(self._symptoms(node, look)):
            return True
        floors = self._floors(node)
        return any(
            value < max(self.standards[name].doubt, floors.get(name, 0))
            for (name, _), value in figures_of(look).items()
        )

    def _seen(self, node: int) -> dict[Key, list[tuple[float, float]]]:
        """Each figure's values, each with the drift at its time."""
        seen = defaultdict(list)
        for look, drifts in zip(self.looks[node], self._drifts, strict=False):
            for key, value in figures_of(look).items() if isinstance(look, Burn) else ():
                if key[0] in self.standards:
                    seen[key].append((value, drifts.get(key[0], 1.0)))
        return seen

    def _levels(self, node: int) -> list[tuple[Key, list[float]]]:
        return [(key, [x / drift for x, drift in own]) for key, own in self._seen(node).items()]

    def _is_behind(self, key: Key, levels: Sequence[float]) -> bool:
        figures = self._measurements // len(self.looks)
        standard = self.standards[key[0]]
        return self._is_comparable(key, levels) and self._dips.is_behind(levels, standard, figures)

    def _is_comparable(self, key: Key, levels: Sequence[float]) -> bool:
        """With no sound node beside it, a later look cannot be held to the first one's fleet."""
        return bool(self._controls) or levels[0] < self.standards[key[0]].doubt

    def _is_open(self, key: Key, levels: Sequence[float]) -> bool:
        standard = self.standards[key[0]]
        is_low = median_low(levels) < standard.doubt and min(levels) < standard.limit
        return is_low and self._is_comparable(key, levels) and not self._is_behind(key, levels)

    def _shortfalls(self, node: int) -> Iterator[Finding]:
        seen, floors = self._seen(node), self._floors(node)
        for key, levels in self._levels(node):
            values, standard = [value for value, _ in seen[key]], self.standards[key[0]]
            floor, (label, unit, _) = floors.get(key[0], 0), QUANTITIES[key[0]]
            is_sure = self._is_behind(key, levels) or (len(values) > 1 and max(values) < floor)
            is_doubted = median_low(levels) < standard.limit or min(values) < floor
            # All the nodes write at once, and a file system is not fair to them.
            is_doubted |= is_deep(min(levels), standard) and key[0] != "storage"
            if is_sure or is_doubted:
                limit = max(standard.limit, floor)
                message = tr(
                    "Low in {}: {}. The limit is {}, and the fleet's median {}.",
                    label,
                    tr(", then ").join(map(shown, values)) + f" {unit}".rstrip(),
                    shown(limit),
                    shown(standard.usual),
                )
                yield self._finding(node, key, message).model_copy(
                    update={
                        "outcome": "fail" if is_sure else "suspect",
                        "figure": median(values) if is_sure else min(values),
                        "limit": limit,
                        "usual": standard.usual,
                        "unit": unit,
                    }
                )

    def _drift(self, name: str) -> float:
        """What the sound nodes now keep of their first figure, if even the better has lost much."""
        kept = []
        for first, *_, last in (self.looks[n] for n in self._controls if self.looks[n][1:]):
            own = [
                [value for key, value in figures_of(look).items() if key[0] == name]
                for look in (first, last)
                if isinstance(look, Burn)
            ]
            if len(own) == 2 and all(own):
                kept.append(median(own[1]) / median(own[0]))
        best = max(kept, default=1.0)
        return best if best < 1 - self._tolerance / 2 else 1.0

    def _symptoms(self, node: int, look: Look) -> Iterator[tuple[Key, Finding]]:
        found: list[tuple[Key, str]] = []
        if failure := look if isinstance(look, Interrupted) else look.interrupted:
            key = check_of(failure), failure.rank
            yield ("unfinished", None), self._finding(node, key, failure.message)
        if isinstance(look, Interrupted):
            return
        if look.is_garbled:
            found.append((("garbled", None), tr("An all-reduce gave a wrong sum.")))
        if look.loss is not None:
            usual = self.loss or look.loss
            if not abs(look.loss - usual) <= _LOSS_TOLERANCE * usual:  # NaN too
                words = tr("Training ended at a loss of {:.4g}, against {:.4g}.", look.loss, usual)
                found.append((("loss", None), words))
        for device in look.devices:
            found += [((check, device.slot), words) for check, words in self._of_device(device)]
        yield from ((key, self._finding(node, key, words)) for key, words in found)

    def _of_device(self, device: DeviceBurn) -> Iterator[tuple[str, str]]:
        votes = self._digests[device.kernel]
        digest, most = votes.most_common(1)[0] if votes else (device.digest, 0)
        if device.miscomputes:
            yield "arithmetic", device.miscomputes
        elif self.is_repeatable and device.odd_products:
            counts = device.odd_products, device.products
            yield "arithmetic", tr("{:,} of {:,} products differed from its own first.", *counts)
        elif self.is_repeatable and len(votes) > 1 and most <= votes.total() / 2:
            yield "disagreement", tr("The devices' products differ, and none is in a majority.")
        elif self.is_repeatable and device.digest != digest:
            yield "bits", tr("Its product differs from that of {:,} other devices.", most)
        if device.wrong_words:
            counts_ = device.wrong_words, device.tested_gib
            yield "memory_pattern", tr("{:,} words in {:.3g} GiB were read back wrong.", *counts_)
        if device.alarms:
            yield "alarm", tr("Under load it reported {}.", tr("; ").join(device.alarms))
        if device.other_use:
            yield "busy", tr("It is in use by {}.", device.other_use)

    def _finding(self, node: int, key: Key, message: str) -> Finding:
        check, slot = key
        part = None if slot is None else self._counters[node].device_in(slot)
        device = part.name if part else "" if slot is None else str(slot)
        named = {"device": device, "serial": part.serial if part else ""}
        return Finding.model_validate(
            {"outcome": "suspect", "check": check, "message": message, **named}
        )


def figures_of(burn: Burn) -> dict[Key, float]:
    """The devices' come first, since their findings name the part to replace."""
    own: dict[Key, float]
    own = {(name, one.slot): x for one in burn.devices for name, x in one.figures.items()}
    return own | {(name, None): value for name, value in burn.figures.items()}


def check_of(failure: Interrupted) -> str:
    return {"hung_rank": "hung", "link": "hung", "lost_node": "dead"}.get(failure.cause, "crashed")


def worst_figures(looks: Sequence[Look]) -> dict[str, float]:
    """Each figure of the worst device, as a mean over the looks."""
    seen = defaultdict(list)
    for burn in (look for look in looks if isinstance(look, Burn)):
        for key, value in figures_of(burn).items():
            seen[key].append(value)
    worst: dict[str, float] = {}
    for (name, _), values in seen.items():
        worst[name] = min(worst.get(name, math.inf), fmean(values))
    return worst


def shown(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"
