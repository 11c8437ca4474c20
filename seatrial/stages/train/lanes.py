"""Shares small runs out among the devices at hand."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from seatrial.backends.registry import find_hardware, load_backend
from seatrial.core.jobs import TrainJob
from seatrial.core.layout import Layout
from seatrial.core.layout_rules import divisors, largest_divisor
from seatrial.launch.spec import Cluster

# Twice the devices make a small model about 1.7 times as fast.
_SPEEDUP_EXPONENT = 0.75


@dataclass(frozen=True)
class Devices:
    """On a CPU, each core is one."""

    a_node: int
    nodes: int = 1
    are_cores: bool = False


def devices_at_hand(cluster: Cluster, layout: Layout, most: int | None) -> Devices:
    """All of this machine's. Of other nodes', `most`, or those that the full run will take."""
    name, are_cores = cluster.backend.name, cluster.capabilities.ranks_share_device
    if cluster.is_this_machine:
        nodes = 1
        each = load_backend(name).host_threads() if are_cores else find_hardware(name).devices
    else:
        nodes = cluster.nodes_for(ranks := most or layout.ranks)
        each = ranks // nodes
    each = min(each, most or each)
    return Devices(each, min(nodes, most // each) if most else nodes, are_cores)


def effort_of(job: TrainJob) -> float:
    """Of a step, in no unit. Small models' time grows more slowly than their FLOPs."""
    return job.tokens_per_step * job.shape.matmul_params**0.75


def share_out(jobs: Sequence[TrainJob], devices: Devices) -> list[list[TrainJob]]:
    """The lanes that end soonest. Runs of one trunk stay together, in their order."""
    chains: dict[object, list[TrainJob]] = defaultdict(list)
    for job in jobs:
        chains[job.trunk.folder if job.trunk else job.name].append(job)
    options = []
    for ranks in [1] if devices.are_cores else divisors(devices.a_node):
        if not any(job.global_batch % ranks for job in jobs):
            count = min(len(chains), devices.a_node // ranks * devices.nodes)
            lanes, loads = [list[TrainJob]() for _ in range(count)], [0.0] * count
            for chain in sorted(chains.values(), key=_effort, reverse=True):
                lightest = loads.index(min(loads))
                lanes[lightest] += [_on(ranks, job) for job in chain]
                loads[lightest] += _effort(chain)
            options.append((max(loads) / ranks**_SPEEDUP_EXPONENT, ranks, lanes))
    return min(options)[-1]


def steps_taken(chain: Sequence[TrainJob]) -> list[int]:
    """By each, where each goes on from the one before."""
    forks = [0, *(job.trunk.fork if job.trunk else 0 for job in chain)]
    return [job.steps - fork for job, fork in zip(chain, forks, strict=False)]


def _effort(chain: Sequence[TrainJob]) -> float:
    return effort_of(chain[0]) * sum(steps_taken(chain))


def _on(ranks: int, job: TrainJob) -> TrainJob:
    micro_batch = largest_divisor(job.global_batch // ranks, up_to=job.micro_batch)
    return job.model_copy(update={"layout": Layout(dp=ranks), "micro_batch": micro_batch})
