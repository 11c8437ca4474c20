"""Times the real trainer on a planned model: whole if that is quick, or else a few layers of it."""

import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

from seatrial.backends.kernels.spec import KernelSpec
from seatrial.core.events import Event, Step, Warned
from seatrial.core.messages import tr
from seatrial.core.updates import Notice, Progress, Sink
from seatrial.distributed.layout import Layout, largest_divisor
from seatrial.health.faults import FaultSpec
from seatrial.health.goodput import WARM_UP_STEPS
from seatrial.launch.spec import Cluster
from seatrial.launch.supervisor import run_jobs
from seatrial.stages.data.walk import write_walk
from seatrial.stages.plan.calibration import Timed
from seatrial.stages.plan.estimate import estimate
from seatrial.stages.plan.machine import Machine
from seatrial.stages.plan.workload import Workload
from seatrial.training.job import OptimizerSpec, TrainJob

_FEWEST_STEPS, _MOST_STEPS = WARM_UP_STEPS + 5, 100
# Layers and passes. Their differences give a layer, the head with a pass's cost, and the update.
_CUTS = ((1, 1), (3, 1), (1, 3))
_USABLE_MEMORY = 0.8


@dataclass(frozen=True)
class Bench:
    """Where the probes run, and how."""

    cluster: Cluster
    ranks: int
    seconds: float
    kernels: KernelSpec
    faults: FaultSpec
    """Its checks cost a step some time."""


def probes_for(load: Workload, machine: Machine, bench: Bench) -> list[Workload]:
    """Those that fit a device and the time. They have equally many ranks."""
    is_at_hand = load.layout.ranks <= bench.ranks and not load.shape.patches
    if is_at_hand and _FEWEST_STEPS * estimate(load, machine).seconds <= bench.seconds:
        return [load]
    found = [estimate(one, machine) for one in dict.fromkeys(_cut(load, bench.ranks))]
    room = _USABLE_MEMORY * found[0].machine.memory_bytes / 2**30
    kept, seconds = [], 0.0
    for one in (one for one in found if one.memory_gib <= room):
        seconds += _FEWEST_STEPS * one.seconds
        kept += [one.load] * (seconds <= bench.seconds)
    return kept


def _cut(load: Workload, ranks: int) -> Iterator[Workload]:
    """A rank has the matrices and the tokens that it will have, as far as these ranks allow."""
    layout, shape = load.layout, load.shape
    tp = largest_divisor(layout.tp, up_to=ranks)
    dp = largest_divisor(ranks // tp, up_to=layout.data_ranks)
    ep = max(n for n in range(1, layout.ep + 1) if not (layout.ep % n or dp % n))
    recompute = layout.recompute
    if not isinstance(recompute, str):
        recompute = "full" if 2 * len(recompute) > shape.layers else "none"
    zero = layout.zero_stage(load.precision)
    own = layout.model_dump(include={"offload", "bucket_mib"})
    small = Layout(dp=dp, tp=tp, ep=ep, zero=zero, recompute=recompute, **own)
    small = small.model_copy(update={"overlap": layout.overlap if dp > 1 else None})
    fewer = layout.ep // ep
    sizes: dict[str, object] = {"dense_layers": (), "window_layers": None, "image_size": None}
    if shape.experts and fewer > 1:  # as many as these ranks will hold
        sizes["experts"] = max(shape.experts // fewer, -(-shape.top_k // ep) * ep, 2)
        sizes |= {"expert_groups": 1, "top_groups": 1}
    for layers, passes in _CUTS:
        yield replace(
            load,
            shape=shape.model_copy(update=sizes | {"layers": min(layers, shape.layers)}),
            seq_len=load.seq_len // layout.sequence_ranks,
            global_batch=passes * dp * load.micro_batch,
            layout=small,
        )


def time_probes(
    loads: Sequence[Workload], machine: Machine, bench: Bench, sharers: int, out: Path, sink: Sink
) -> list[Timed]:
    """On a CPU each rank gets the cores that it would have among `sharers`."""
    seconds: dict[str, list[float]] = defaultdict(list)
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out) as folder:
        tokens = write_walk(Path(folder).absolute() / "tokens", loads[0].shape.vocab)
        jobs = [
            _job(
                str(number), load, _steps(load, machine, bench.seconds / len(loads)), tokens, bench
            )
            for number, load in enumerate(loads)
        ]

        def listen(event: Event) -> None:
            if isinstance(event, Warned) and event.alarm == "busy_device":
                sink(
                    Notice(tr("The plan was calibrated on a busy machine, so it may be too slow."))
                )
            if isinstance(event, Step):
                seconds[event.job].append(event.seconds)
                done, total = sum(map(len, seconds.values())), sum(job.steps for job in jobs)
                sink(Progress(tr("timing the model"), done, total))

        is_host = bench.cluster.capabilities.ranks_share_device
        run_jobs(jobs, bench.cluster, out, listen, sharers if is_host else None)
    return [
        Timed(load, median(seconds[job.name][WARM_UP_STEPS:]), sharers)
        for load, job in zip(loads, jobs, strict=True)
        if len(seconds[job.name]) == job.steps
    ]


def _steps(load: Workload, machine: Machine, seconds: float) -> int:
    """A plan may be twice too fast, and more than a few seconds of steps add nothing."""
    fitting = int(min(seconds / 2, 2) / estimate(load, machine).seconds)
    return max(_FEWEST_STEPS, min(_MOST_STEPS, fitting))


def _job(name: str, load: Workload, steps: int, tokens: Path, bench: Bench) -> TrainJob:
    return TrainJob(
        name=name,
        tokens=tokens,
        shape=load.shape,
        seed=0,
        steps=steps,
        seq_len=load.seq_len,
        global_batch=load.global_batch,
        micro_batch=load.micro_batch,
        lr=1e-5,
        optimizer=OptimizerSpec(),
        precision=load.precision,
        layout=load.layout,
        val_sequences=1,
        compile=load.compiled,
        kernels=bench.kernels,
        faults=bench.faults,
        is_probe=True,
    )
