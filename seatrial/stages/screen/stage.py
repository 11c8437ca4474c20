"""The screen stage: starts an agent on each node, screens them, and joins an earlier screen."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from seatrial.backends.counters.record import Counters
from seatrial.backends.profiles import DeviceProfile
from seatrial.core.errors import BadInput, RunFailed
from seatrial.core.messages import tr
from seatrial.core.results import Findings
from seatrial.core.spec import Precision
from seatrial.core.updates import Notice, Progress, Sink, ignore
from seatrial.launch.hosts import hosts_named
from seatrial.launch.nodes import Nodes, nodes_of
from seatrial.launch.spec import Cluster, host_name
from seatrial.launch.supervisor import scrubbed
from seatrial.stages.screen.findings import findings_of
from seatrial.stages.screen.fleet import RealFleet
from seatrial.stages.screen.procedure import Brief, screen_fleet
from seatrial.stages.screen.record import Screen
from seatrial.stages.screen.spec import FAULTY, ScreenSpec
from seatrial.stages.screen.topology import read_racks

_PARTNERS = 2


@dataclass(frozen=True)
class Scope:
    """What a screen covers."""

    cluster: Cluster
    racks: Mapping[str, str]
    previous: Screen | None

    def rack_of(self, host: str) -> str:
        return self.racks.get(host.lower()) or self.racks.get(host.lower().partition(".")[0], "")


def scope_of(spec: ScreenSpec, cluster: Cluster, precision: Precision) -> Scope:
    """Reads the files that the settings name, and refuses what cannot be screened."""
    if cluster.capabilities.emulates:
        raise BadInput("backend={} has no speed of its own. Set backend=cpu.", cluster.backend.name)
    previous = Screen.of_run(spec.previous) if spec.previous else None
    if spec.only:
        if previous and previous.precision != precision:
            raise BadInput(
                "The previous screen had train.precision={}. Set it.", previous.precision
            )
        cluster = _narrowed(cluster, _chosen(spec, previous))
    scope = Scope(cluster, read_racks(spec.topology) if spec.topology else {}, previous)
    hosts = map(host_name, cluster.hosts if scope.racks else ())
    if unplaced := [host for host in hosts if not scope.rack_of(host)]:
        raise BadInput("screen.topology has no rack for {}. Add it.", ", ".join(unplaced[:8]))
    return scope


def screen_cluster(
    spec: ScreenSpec,
    cluster: Cluster,
    precision: Precision,
    out: Path,
    sink: Sink = ignore,
    profile: DeviceProfile | None = None,
    start_seconds: float = 300,
) -> tuple[Screen, Findings]:
    """Spare nodes are screened too. Without `profile`, each device has its own datasheet."""
    scope = scope_of(spec, cluster, precision)
    cluster, previous = scope.cluster, scope.previous
    count = cluster.offered_nodes + cluster.spare_nodes
    sink(Progress("starting the workers", 0, 0))
    with scrubbed(out, 1), nodes_of(cluster, count, out, start_seconds, needs_all=False) as nodes:
        if not nodes.hosts(start_seconds):
            nodes.agents.check_not_cancelled()
            raise RunFailed(nodes.describe_exit(0))

        brief = Brief(
            spec=spec,
            nodes=count,
            precision=precision,
            is_host=cluster.capabilities.ranks_share_device,
            name=partial(_name_of, nodes),
            rack=scope.rack_of,
            profile=profile,
            earlier=previous if spec.only else None,
        )
        fleet = RealFleet(nodes, spec, precision, out, sink, start_seconds)
        screen = screen_fleet(fleet, brief)
    if fleet.at_once < count:
        sink(Notice(tr("The nodes took turns, {} at a time.", fleet.at_once)))
    for notice in screen.unjudged:
        sink(Notice(notice))
    screen = after(previous, screen, keeps_the_rest=bool(spec.only)) if previous else screen
    return screen, findings_of(screen, spec, out)


def read_counters(cluster: Cluster, out: Path, start_seconds: float = 300) -> dict[str, Counters]:
    """Of each node that answers, spares too. It puts no load on them."""
    count = cluster.offered_nodes + cluster.spare_nodes
    with scrubbed(out, 1), nodes_of(cluster, count, out, start_seconds, needs_all=False) as nodes:
        alive = [*nodes.hosts(start_seconds)]
        fleet = RealFleet(nodes, ScreenSpec(), "fp32", out, ignore, start_seconds)
        return {
            _name_of(nodes, node, look) or f"#{node}": look
            for node, look in zip(alive, fleet.counters(alive) if alive else (), strict=True)
            if isinstance(look, Counters)
        }


def _name_of(nodes: Nodes, node: int, counters: Counters | None) -> str | None:
    is_launchers = nodes.cluster.hosts or nodes.cluster.launcher.name == "slurm"
    own = nodes.names().get(node) if is_launchers else counters and counters.host
    return own or nodes.agents.host(node)


def after(previous: Screen, screen: Screen, keeps_the_rest: bool) -> Screen:
    """Each node beside its earlier self. A screen of some nodes clears none of the others."""
    before = {node.host: node for node in previous.nodes}
    nodes = {
        host: node.model_copy(update={"is_earlier": True, "was": node.outcome})
        for host, node in before.items()
        if keeps_the_rest
    }
    for node in screen.nodes:
        old = before.get(node.host)
        changes = {"was": old.outcome, "figures_before": old.figures} if old else {}
        nodes[node.host] = node.model_copy(update=changes)
    is_part = any(node.is_earlier for node in nodes.values())
    fabric = [
        *screen.fabric,
        *(one for one in previous.fabric * is_part if one not in screen.fabric),
    ]
    return screen.model_copy(update={"nodes": [*nodes.values()], "fabric": fabric})


def _chosen(spec: ScreenSpec, previous: Screen | None) -> list[str]:
    """The hosts that were asked for, and some that did not fail, to try their links with."""
    if spec.only != (FAULTY,):
        hosts = [*hosts_named("screen.only", spec.only)]
    elif previous:
        hosts = [node.host for node in previous.nodes if node.outcome != "pass" and node.is_named]
    else:
        raise BadInput("screen.only=faulty needs an earlier screen. Set screen.previous.")
    if not hosts:
        raise BadInput("screen.only={} names no host. Leave it out.", ",".join(spec.only))
    sound = (
        [n.host for n in previous.having("pass") + previous.having("suspect")] if previous else []
    )
    return [*hosts, *[host for host in sound if host not in hosts][:_PARTNERS]]


def _narrowed(cluster: Cluster, hosts: list[str]) -> Cluster:
    launcher = cluster.launcher
    if excluded := [host for host in hosts if host in launcher.exclude]:
        raise BadInput(
            "launcher.exclude leaves out {}, which is to be screened. Drop it.", excluded[0]
        )
    if launcher.name == "slurm":
        changes = {"nodes": len(hosts), "sbatch": (*launcher.sbatch, f"nodelist={','.join(hosts)}")}
    elif cluster.hosts:
        reached = {host_name(host): host for host in cluster.hosts}
        if unknown := [host for host in hosts if host_name(host) not in reached]:
            raise BadInput("{} is not in launcher.hosts. Add it.", unknown[0])
        changes = {"hosts": tuple(reached[host_name(host)] for host in hosts)}
    else:
        raise BadInput(
            "screen.only needs launcher=slurm, or launcher=torchrun with launcher.hosts."
        )
    return replace(cluster, launcher=launcher.model_copy(update={**changes, "spares": 0}))
