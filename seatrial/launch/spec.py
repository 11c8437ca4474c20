"""Where workers run."""

import math
import os
import re
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from seatrial.backends.protocol import Capabilities
from seatrial.backends.registry import load_backend
from seatrial.core.errors import BadInput
from seatrial.core.messages import ngettext, tr
from seatrial.core.spec import Count, CountOrZero, OneOrMany, Positive, Spec, UserPath

# A leading dash would be an option to ssh, and a line end would be a command in Slurm's script.
Word = Annotated[str, Field(pattern=r"^[^\s-]\S*$")]
Words = Annotated[tuple[Word, ...], OneOrMany]

COLLECTIVE_VARIABLE = re.compile(r"(TORCH_)?(NCCL|RCCL|HCCL|GLOO)_")
OF_ONE_NODE = re.compile(r"_SOCKET_IFNAME$|^HCCL_IF_IP$|^NCCL_(HOSTID|COMM_ID|VERSION)$")
"""Those that may rightly differ between hosts."""

_MOST_HOSTS = 100_000
_HOST = re.compile(r"(?:[^,\[\]]|\[[^\[\]]*\])+")
_RANGE = re.compile(r"(\d{1,9})(?:-(\d{1,9}))?")


def names_this_host(variable: str) -> bool:
    """Such a one is not passed on. An interface's name usually suits every node."""
    return bool(OF_ONE_NODE.search(variable)) and not variable.endswith("IFNAME")


def expand_hosts(patterns: tuple[str, ...]) -> tuple[str, ...]:
    """Slurm's notation: `gpu[01-03,07],rack[1-2]-a`."""
    hosts: list[str] = []
    for pattern in patterns:
        if _HOST.sub("", pattern).strip(","):
            raise ValueError(tr("its brackets do not match"))
        for host in _HOST.findall(pattern):
            parts = re.split(r"\[(.*?)\]", host)
            axes = [_numbers(part) if n % 2 else [part] for n, part in enumerate(parts)]
            if len(hosts) + math.prod(map(len, axes)) > _MOST_HOSTS:
                raise ValueError(tr("it names more than {} hosts", _MOST_HOSTS))
            hosts += map("".join, product(*axes))
    if any(host.startswith("-") for host in hosts):
        raise ValueError(tr("a host cannot begin with a dash"))
    return tuple(hosts)


def host_name(host: str) -> str:
    """Without ssh's user."""
    return host.rpartition("@")[2]


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for one in ranges.split(","):
        match = _RANGE.fullmatch(one)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise ValueError(tr("[{}] should hold ranges such as 01-32", ranges))
        span = range(int(match[1]), int(match[2] or match[1]) + 1)
        if len(numbers) + len(span) > _MOST_HOSTS:
            raise ValueError(tr("it names more than {} hosts", _MOST_HOSTS))
        numbers += (str(number).zfill(len(match[1])) for number in span)
    return numbers


def _check_assignments(lines: tuple[str, ...]) -> tuple[str, ...]:
    if not all(re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*=[^\0]*", line) for line in lines):
        raise ValueError(tr("each should be NAME=VALUE"))
    return lines


class BackendSpec(Spec):
    name: str = "cpu"
    """An installed backend, or `auto` for what is here. Set it as `backend=NAME`."""


class LauncherSpec(Spec):
    name: Literal["local", "torchrun", "slurm", "external", "kubernetes"] = "local"
    """How ranks are started. Set it as `launcher=NAME`."""
    stop_seconds: Positive = 30
    """How long an interrupted worker has to write a checkpoint before it is killed."""
    ranks_per_node: Count | None = None
    """Nodes are filled up to this many ranks. Unset: the ranks are spread over all nodes."""
    spares: CountOrZero = 0
    """Of the nodes, those held back to replace one that fails. On one node: spare devices."""
    setup: Annotated[tuple[str, ...], OneOrMany] = ()
    """Shell lines that each remote node runs first, such as one that sources a vendor's paths."""
    python: str | None = None
    """The nodes' Python, with seatrial installed. Unset: the same path as here."""
    port: Annotated[Count, Field(le=65535)] = 29500
    """Where the ranks of several nodes meet, on the first."""
    interface: Word | None = None
    """The network interface on which collectives are set up. Unset: that toward the other nodes."""
    env: Annotated[tuple[str, ...], OneOrMany, AfterValidator(_check_assignments)] = ()
    """Variables for every rank, as `['NAME=VALUE']`. This shell's NCCL and HCCL ones go too."""
    timeout_seconds: Positive | None = None
    """Of a collective. Unset: a minute more than `faults.start_seconds`."""
    hosts: Annotated[Words, AfterValidator(expand_hosts)] = ()
    """torchrun's nodes, such as `node[01-32]` or ssh aliases. Unset: this machine alone."""
    exclude: Annotated[tuple[str, ...], OneOrMany] = ()
    """Hosts to leave out, or a file of them, such as a screen's `exclude.txt`."""
    shell: Annotated[tuple[str, ...], Field(min_length=1), OneOrMany] = ("ssh", "-oBatchMode=yes")
    """The command that reaches a host. It is given the host and one line for a shell."""
    nodes: Count = 1
    """The most nodes to ask Slurm for, or the pods of a Kubernetes Job."""
    minutes: Count = 60
    """The time limit of each Slurm job."""
    partition: Word | None = None
    """Slurm's partition."""
    gres: Word | None = None
    """A node's devices: `gpu:8` for Slurm, `nvidia.com/gpu:8` or `amd.com/gpu:8` for Kubernetes."""
    sbatch: Words = ("exclusive",)
    """More options for sbatch, without their dashes, such as `['account=lab']`."""
    srun: Words = ()
    """The same for srun, which starts the agents in the job."""
    image: Word | None = None
    """The container image: of Kubernetes' pods, or for Slurm's pyxis."""
    mounts: Words = ()
    """Its folders, each `PATH` or `SOURCE:PATH`. In Kubernetes, a source may be a claim's name."""
    namespace: Word | None = None
    """Kubernetes' namespace. Unset: that of kubectl's context."""
    pod: UserPath | None = None
    """A YAML file that patches Kubernetes' pod template, as with tolerations or RDMA devices."""

    def variables(self) -> dict[str, str]:
        """What every rank is given, whatever its node's shell has."""
        names = filter(COLLECTIVE_VARIABLE.match, os.environ)
        own = {n: os.environ[n] for n in names if not names_this_host(n)}
        return own | dict(line.partition("=")[::2] for line in self.env)


@dataclass(frozen=True)
class Cluster:
    backend: BackendSpec = field(default_factory=BackendSpec)
    launcher: LauncherSpec = field(default_factory=LauncherSpec)

    @property
    def is_this_machine(self) -> bool:
        launcher = self.launcher
        alone = {"local": True, "torchrun": not launcher.hosts, "external": launcher.nodes == 1}
        return alone.get(launcher.name, False)

    @cached_property
    def hosts(self) -> tuple[str, ...]:
        """Those that are reached by `launcher.shell`."""
        launcher, excluded = self.launcher, {*map(host_name, self.launcher.exclude)}
        given = launcher.hosts * (launcher.name == "torchrun")
        left = tuple(host for host in given if host_name(host) not in excluded)
        if given and not left:
            raise BadInput("launcher.exclude leaves none of launcher.hosts. Add hosts, or drop it.")
        return left

    @cached_property
    def capabilities(self) -> Capabilities:
        return load_backend(self.backend.name).capabilities

    @property
    def offered_nodes(self) -> int:
        """The number of nodes, without the spares."""
        return self._all_nodes - self.spare_nodes

    @property
    def spare_nodes(self) -> int:
        spares = self.launcher.spares if self._all_nodes > 1 else 0
        if spares >= self._all_nodes:
            raise BadInput("launcher.spares={} leaves no node to train on. Lower it.", spares)
        return spares

    @property
    def _all_nodes(self) -> int:
        launcher = self.launcher
        offered = {"local": 1, "torchrun": len(self.hosts) or 1}
        return offered.get(launcher.name, launcher.nodes)

    def nodes_for(self, ranks: int, tensor_ranks: int = 1) -> int:
        """Each node gets equally many ranks, and whole tensor groups."""
        launcher = self.launcher
        key = "launcher.hosts" if launcher.name in ("local", "torchrun") else "launcher.nodes"
        most, each = self.offered_nodes, launcher.ranks_per_node
        nodes = math.ceil(ranks / each) if each else min(ranks, most)
        if nodes > most:
            raise BadInput(
                ngettext(
                    "{} ranks at launcher.ranks_per_node={} need {} nodes, and there is {}. Add "
                    "to {}, or lower parallel.dp.",
                    "{} ranks at launcher.ranks_per_node={} need {} nodes, and there are {}. Add "
                    "to {}, or lower parallel.dp.",
                    most,
                    ranks,
                    each,
                    nodes,
                    most,
                    key,
                )
            )
        if ranks % nodes:
            raise BadInput(
                "{} ranks cannot be spread evenly over {} nodes. Change parallel.dp or {}.",
                ranks,
                nodes,
                key,
            )
        if ranks // nodes % tensor_ranks:
            raise BadInput(
                ngettext(
                    "parallel.tp={} does not divide the {} rank of a node, and a tensor group "
                    "must stay inside one. Set parallel.tp={}, or launcher.ranks_per_node={}.",
                    "parallel.tp={} does not divide the {} ranks of a node, and a tensor group "
                    "must stay inside one. Set parallel.tp={}, or launcher.ranks_per_node={}.",
                    ranks // nodes,
                    tensor_ranks,
                    ranks // nodes,
                    math.gcd(tensor_ranks, ranks // nodes),
                    tensor_ranks,
                )
            )
        return nodes
