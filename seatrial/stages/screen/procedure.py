"""The order of a screen: counters, each node alone, the links, and the counters again."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median_high, mode

from seatrial.backends.counters.record import Counters
from seatrial.backends.profiles import DeviceProfile, profile_reported_as
from seatrial.core.events import Interrupted
from seatrial.core.messages import tr
from seatrial.core.results import now
from seatrial.core.spec import Precision
from seatrial.stages.screen.alone import MOST_LOOKS, Burns, check_of, worst_figures
from seatrial.stages.screen.fabric import LONGEST_SECOND_LOOK_SECONDS, NO_PARTNER, Fabric
from seatrial.stages.screen.fleet import Fleet
from seatrial.stages.screen.inventory import Inventory
from seatrial.stages.screen.readings import Burn
from seatrial.stages.screen.record import Finding, Node, Norms, Screen, gravest
from seatrial.stages.screen.rounds import FIRST_ROUNDS
from seatrial.stages.screen.spec import ScreenSpec
from seatrial.stages.screen.standards import HOSTS_TOLERANCE, OF_A_LINK, TOLERANCE, floors_of

# Shares of `screen.minutes`. A node with no other spends them all on its burn.
_BURN, _PAIRS, _GROUPS = 0.6, 0.3, 0.1


@dataclass(frozen=True)
class Brief:
    spec: ScreenSpec
    nodes: int
    precision: Precision
    is_host: bool
    name: Callable[[int, Counters | None], str | None]
    """A node's name, as its launcher would exclude it."""
    rack: Callable[[str], str] = lambda _: ""
    profile: DeviceProfile | None = None
    """Unset: the datasheet of each node's device."""
    earlier: Screen | None = None
    """If these nodes are only some of its fleet."""


def screen_fleet(fleet: Fleet, brief: Brief) -> Screen:
    return _Screening(fleet, brief).run()


class _Screening:
    def __init__(self, fleet: Fleet, brief: Brief) -> None:
        self._fleet, self._brief, self._everyone = fleet, brief, range(brief.nodes)
        self._tolerance = brief.spec.tolerance or (HOSTS_TOLERANCE if brief.is_host else TOLERANCE)
        self._readings: dict[int, list[Counters]] = {}
        self._unread: dict[int, list[Interrupted]] = {node: [] for node in self._everyone}
        self._norms = brief.earlier.norms if brief.earlier else Norms()
        self._inventory, self._ranks = Inventory({}, self._norms), 1
        self._burns = Burns({}, {}, self._floors, self._tolerance)
        self._of_burns: dict[int, list[Finding]] = {}

    def run(self) -> Screen:
        brief, fleet, seconds = self._brief, self._fleet, 60 * self._brief.spec.minutes
        self._read_counters(self._everyone)
        self._read_counters([node for node in self._everyone if node not in self._readings])
        first = {node: own[0] for node, own in self._readings.items()}
        given = {node: brief.name(node, first.get(node)) for node in self._everyone}
        names = {node: name or f"#{node}" for node, name in given.items()}
        racks = {node: brief.rack(name) for node, name in names.items()}
        self._ranks = fleet.settle([*first.values()], self._inventory.devices) if first else 1
        self._burn(first, seconds * (_BURN if len(first) > 1 else 1))
        before = brief.earlier.standards if brief.earlier else {}
        fabric = Fabric(fleet, names, racks, self._tolerance, self._link_floor(), before)
        self._read_counters(self._everyone)
        if len(standing := self._standing()) > 1:
            each = seconds * _PAIRS / FIRST_ROUNDS / (2 if len({*racks.values()}) > 1 else 1)
            fabric.try_nodes(standing, each)
            self._read_counters(self._everyone)
            fabric.try_uplinks(self._standing(fabric), each)
            fabric.try_groups(self._standing(fabric), seconds * _GROUPS)
            self._read_counters(self._everyone)
        self._read_counters([node for node in self._readings if self._has_new_fault(node)])
        findings = self._findings(fabric)
        failed = [names[node] for node, own in findings.items() if gravest(own) == "fail"]
        return Screen(
            date=now(),
            minutes=brief.spec.minutes,
            precision=brief.precision,
            device=mode([one.device for one in first.values()] or [""]),
            nodes=[
                self._node(n, findings[n], fabric).model_copy(
                    update={"host": names[n], "is_named": bool(given[n]), "rack": racks[n]}
                )
                for n in self._everyone
            ],
            fabric=[*fabric.findings, *fabric.garbled(failed)],
            norms=self._norms_of([node for node, own in findings.items() if not own]),
            standards=self._burns.standards | fabric.standards,
            pairs=fabric.pairs,
            groups=fabric.groups,
            unjudged=[*self._unjudged(first, fabric)],
        )

    def _norms_of(self, passed: Sequence[int]) -> Norms:
        if self._norms.nodes > self._brief.nodes:
            return self._norms
        counters = self._readings[passed[0]][0] if passed else None
        digests = self._burns.digests if passed and self._burns.is_repeatable else {}
        return Norms(
            nodes=self._brief.nodes, counters=counters, digests=digests, loss=self._burns.loss
        )

    def _read_counters(self, nodes: Sequence[int]) -> None:
        if not (nodes := self._alive(nodes)):
            return
        for node, look in zip(nodes, self._fleet.counters(nodes), strict=True):
            if isinstance(look, Counters):
                self._readings.setdefault(node, []).append(look)
            else:
                self._unread[node].append(look)
        self._inventory = Inventory(self._readings, self._norms)

    def _burn(self, counters: Mapping[int, Counters], seconds: float) -> None:
        fleet, needed = self._fleet, 1 if self._brief.is_host else self._ranks
        # With too few devices it could not start, and its counters already say so.
        least = min(needed, self._inventory.devices) or 1
        nodes = self._alive([node for node, own in counters.items() if own.devices >= least])
        if not nodes:
            return
        first = dict(zip(nodes, fleet.burn(nodes, seconds, tr("each node alone")), strict=True))
        self._burns = Burns(
            first, counters, self._floors, self._tolerance, self._brief.earlier, self._brief.is_host
        )
        for look in range(2, MOST_LOOKS + 1):
            if not (again := self._alive(self._burns.to_repeat())):
                break
            seconds = min(seconds, LONGEST_SECOND_LOOK_SECONDS)
            second = fleet.burn(again, seconds, tr("look {} at the doubted", look))
            self._burns.add(dict(zip(again, second, strict=True)))
        self._of_burns = {node: self._burns.findings(node) for node in nodes}

    def _alive(self, nodes: Sequence[int]) -> list[int]:
        lost = self._fleet.lost()
        return [node for node in nodes if node not in lost]

    def _standing(self, fabric: Fabric | None = None) -> list[int]:
        """Those that have not failed. The others would only slow their partners."""
        findings = self._findings(fabric)
        return [node for node in self._of_burns if gravest(findings[node]) != "fail"]

    def _has_new_fault(self, node: int) -> bool:
        found = self._inventory.findings(node)
        return any(one.check == "fault" and one.outcome == "suspect" for one in found)

    def _findings(self, fabric: Fabric | None) -> dict[int, list[Finding]]:
        lost, found = self._fleet.lost(), {}
        for node in self._everyone:
            own = [*self._of_burns.get(node, ()), *self._inventory.findings(node)]
            if node in lost:
                own = [one for one in own if one.check != "dead"]
                own.insert(0, Finding(outcome="fail", check="dead", message=lost[node]))
            elif unread := self._unread[node]:
                message = tr("Its counters could not be read: {}", unread[-1].message)
                finding = Finding(outcome="suspect", check=check_of(unread[-1]), message=message)
                own.append(
                    finding.model_copy(update={"outcome": "fail"}) if unread[1:] else finding
                )
            elif node not in self._of_burns and gravest(own) != "fail":
                own.append(
                    Finding(outcome="fail", check="devices", message=tr("It has no device."))
                )
            elif fabric and not fabric.pairs and self._brief.earlier and not own:
                own.append(Finding(outcome="suspect", check="link", message=NO_PARTNER))
            found[node] = own
        failed = {node for node, own in found.items() if gravest(own) == "fail"}
        for node, finding in fabric.of_nodes(failed).items() if fabric else ():
            slot = int(finding.port.split()[-1]) if finding.port else None
            if slot is not None and (part := self._readings[node][0].device_in(slot)):
                finding = finding.model_copy(update={"device": part.name, "serial": part.serial})
            found[node].append(finding)
        return {n: sorted(own, key=lambda one: one.outcome != "fail") for n, own in found.items()}

    def _node(self, node: int, findings: list[Finding], fabric: Fabric) -> Node:
        looks = self._burns.looks.get(node, [])
        devices = next((look.devices for look in looks if isinstance(look, Burn)), [])
        slowest = min(devices, key=lambda one: one.figures["matmul"], default=None)
        parts = self._readings[node][0].parts if node in self._readings else []
        link = fabric.rate_of(node)
        return Node(
            host="",
            findings=findings,
            figures=worst_figures(looks) | ({} if link is None else {"link": link}),
            serials={part.name or "host": part.serial for part in parts if part.serial},
            windows=slowest.windows if slowest else [],
        )

    def _profile(self, node: int) -> DeviceProfile | None:
        return self._brief.profile or profile_reported_as(self._readings[node][0].device)

    def _floors(self, node: int) -> dict[str, float]:
        return floors_of(self._profile(node), self._brief.precision, self._ranks, self._tolerance)

    def _link_floor(self) -> float:
        """On a CPU the collectives do not use those ports."""
        ports = [own[0].port_gb_per_s for own in self._readings.values()]
        of_ports = OF_A_LINK * median_high(ports or [0]) * (not self._brief.is_host)
        return self._brief.spec.link_gb_per_s or of_ports

    def _unjudged(self, first: Mapping[int, Counters], fabric: Fabric) -> Iterator[str]:
        if first and not all(map(self._profile, first)):
            yield tr(
                "No datasheet is known for this device, so a cluster that is slow throughout "
                "would pass. Set device=NAME or FILE."
            )
        if len(self._of_burns) == 1 and not self._brief.earlier:
            yield tr("One node was measured, so it had no fleet to be judged against.")
        if self._brief.nodes > 1 and not fabric.pairs:
            yield tr("No link was tried, since no two nodes were sound.")
        if fabric.pairs and not self._link_floor():
            yield tr("Links were judged only against each other. Set screen.link_gb_per_s.")
        if not self._burns.is_repeatable:
            yield tr("Most devices' products vary from call to call, so bits were not compared.")
        yield from self._inventory.shared_lacks()
        readings = (one for own in self._readings.values() for one in own)
        unread = {reason: None for one in readings for reason in one.unread}
        yield from (tr("Some counters were not read. {}", reason) for reason in [*unread][:3])
