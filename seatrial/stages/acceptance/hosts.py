"""An acceptance's hosts, from its inventory, its screen and its runs."""

from collections.abc import Iterable, Sequence

from seatrial.backends.counters.record import Counters
from seatrial.stages.acceptance.figures import Evidence
from seatrial.stages.acceptance.record import Host, Inventory
from seatrial.stages.screen.record import Screen

_MOST_NAMED = 5


def hosts_of(inventory: Inventory | None, runs: Sequence[Evidence]) -> list[Host]:
    hosts = {name: _host(name, own) for name, own in inventory.nodes.items()} if inventory else {}
    for node in (node for one in runs if one.screen for node in one.screen.nodes):
        host = hosts.get(node.host, Host(name=node.host, serials=node.serials))
        findings = [finding.message for finding in node.findings]
        hosts[node.host] = host.model_copy(update={"screened": node.outcome, "findings": findings})
    known = _all_names(hosts, inventory)
    named = (
        name for one in runs for name in one.run.result.environment.get("hosts", "").split(", ")
    )
    others = {name: Host(name=name) for name in named if name and _short(name) not in known}
    return [*hosts.values(), *others.values()]


def unscreened(screen: Screen, runs: Sequence[Evidence], inventory: Inventory | None) -> list[str]:
    """Those that trained. A scheduler may give each job other nodes."""
    known = _all_names([node.host for node in screen.nodes], inventory)
    trained = [one.run.result.environment for one in runs if one.run.has_trained]
    hosts = {host for facts in trained for host in facts.get("hosts", "").split(", ") if host}
    return sorted(host for host in hosts if _short(host) not in known)


def some_of(hosts: Sequence[str]) -> str:
    return ", ".join(hosts[:_MOST_NAMED]) + ", …" * (len(hosts) > _MOST_NAMED)


def _host(name: str, counters: Counters) -> Host:
    versions: dict[str, dict[str, None]] = {}
    for part in counters.parts:
        for key, value in part.settings.items():
            versions.setdefault(key if part.kind == "host" else f"{part.kind} {key}", {})[value] = (
                None
            )
    return Host(
        name=name,
        device=counters.device,
        devices=counters.devices,
        serials={part.name or "host": part.serial for part in counters.parts if part.serial},
        versions={key: ", ".join(own) for key, own in versions.items() if key != "device"},
    )


def _all_names(hosts: Iterable[str], inventory: Inventory | None) -> set[str]:
    """A host may call itself otherwise than its launcher does."""
    nodes = inventory.nodes if inventory else {}
    return {
        _short(x) for host in hosts for x in (host, nodes[host].host if host in nodes else host)
    }


def _short(host: str) -> str:
    name = host.rpartition("@")[2].lower()
    return name if name[:1].isdigit() else name.partition(".")[0]
