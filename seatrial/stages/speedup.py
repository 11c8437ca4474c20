"""The speedup stage: strong and weak scaling efficiency, over data-parallel sizes."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from seatrial.core.errors import BadInput, Diverged
from seatrial.core.events import Event, Joined, Step
from seatrial.core.results import Findings
from seatrial.core.shape import Shape
from seatrial.core.spec import Count, OneOrMany, Spec
from seatrial.core.updates import PointEnded, PointStarted, Progress, Sink, ignore
from seatrial.core.writing import write_atomically, write_csv
from seatrial.distributed.layout import Layout
from seatrial.launch.supervisor import run_jobs
from seatrial.stages.train.history import RunHistory
from seatrial.stages.train.setup import Setup
from seatrial.stages.train.spec import TrainSpec
from seatrial.training.job import TrainJob

Scaling = Literal["strong", "weak"]
KINDS: tuple[Scaling, ...] = ("strong", "weak")


class SpeedupSpec(Spec):
    dp: Annotated[tuple[Count, ...], Field(min_length=2), OneOrMany] = (1, 2)
    """The data-parallel sizes that `seatrial speedup` compares. The smallest is the baseline."""
    kinds: Annotated[tuple[Scaling, ...], Field(min_length=1), OneOrMany] = KINDS
    """`strong` keeps the global batch, and `weak` each rank's share of it."""
    steps: Annotated[Count, Field(ge=4)] = 20
    """The length of each of its runs."""


def variants(
    spec: SpeedupSpec, train: TrainSpec, layout: Layout
) -> Iterator[tuple[str, TrainSpec, Layout]]:
    if any(dp % layout.ep for dp in spec.dp):
        raise BadInput(
            "parallel.ep={} must divide every size in speedup.dp. Set speedup.dp=[{},{}].",
            layout.ep,
            layout.ep,
            2 * layout.ep,
        )
    train = train.model_copy(update={"compile": bool(train.compile)})
    for dp in sorted(set(spec.dp)):
        # Like compiling, the default ZeRO stage would change between the runs.
        wider = layout.model_copy(
            update={"dp": dp, "zero": 1 if layout.zero is None else layout.zero}
        )
        batches = {"strong": train.global_batch, "weak": train.global_batch * dp // min(spec.dp)}
        for kind in (one for one in KINDS if one in spec.kinds):
            yield kind, train.model_copy(update={"global_batch": batches[kind]}), wider


def measure_speedup(
    spec: SpeedupSpec, setup: Setup, shape: Shape, lr: float, out: Path, sink: Sink = ignore
) -> Findings:
    jobs: dict[tuple[int, str], TrainJob] = {}
    for kind, train, layout in variants(spec, setup.train, setup.layout):
        name = f"{layout.ranks} ranks, batch {train.global_batch}"
        jobs[layout.ranks, kind] = replace(setup, train=train, layout=layout).job(
            name, shape, spec.steps, lr
        )
    sizes = sorted({ranks for ranks, _ in jobs})
    histories: dict[str, RunHistory] = defaultdict(RunHistory)
    joined: list[Joined] = []
    total = spec.steps * len({job.name for job in jobs.values()})

    def listen(event: Event) -> None:
        histories[event.job].add(event)
        if isinstance(event, Joined):
            joined.append(event)
        if isinstance(event, Step):
            sink(
                Progress(
                    "timing each size", sum(len(one.steps) for one in histories.values()), total
                )
            )

    # A rank gets as much of a shared device as in the largest run, or no run would add any.
    slots = sizes[-1] // setup.cluster.nodes_for(sizes[-1])
    speeds = {}
    for ranks in sizes:
        distinct = {job.name: job for (size, _), job in jobs.items() if size == ranks}
        run_jobs(list(distinct.values()), setup.cluster, out, listen, slots)
        for name, job in distinct.items():
            if histories[name].status != "ok":
                raise Diverged("The run of {} diverged. Lower train.lr from {:g}.", name, lr)
            speeds[name] = job.tokens_per_step / statistics.median(
                histories[name].warm_step_seconds
            )
            sink(PointStarted(name, {"ranks": ranks, "train.global_batch": job.global_batch}))
            sink(PointEnded(name, "ok", False, {"train/tokens_per_s": speeds[name]}))
    steps = (
        (kind, ranks, step.step, job.tokens_per_step, step.seconds)
        for (ranks, kind), job in jobs.items()
        for step in histories[job.name].warm_steps
    )
    table = write_csv(out / "steps.csv", ["kind", "ranks", "step", "tokens", "seconds"], steps)
    widest, precision = joined[-1], next(iter(jobs.values())).precision
    facts = {"device": widest.device, "devices": str(widest.devices), "precision": precision}
    facts |= {"ranks": str(widest.ranks), "nodes": str(widest.nodes)}
    facts["hosts"] = ", ".join(widest.hosts)
    write_atomically(out / "shape.json", shape.model_dump_json(indent=1))
    files = {"speedup/steps": table, "speedup/shape": out / "shape.json"}
    found = _findings({key: speeds[job.name] for key, job in jobs.items()}, out)
    return found | Findings(files=files, environment=facts)


def _findings(speeds: dict[tuple[int, str], float], out: Path) -> Findings:
    """Efficiency is the throughput of a rank, over that of a rank in the smallest run."""
    sizes, kinds = (sorted(set(column)) for column in zip(*speeds, strict=True))
    efficiency = {
        (ranks, kind): speed / ranks / (speeds[sizes[0], kind] / sizes[0])
        for (ranks, kind), speed in speeds.items()
    }
    header = [
        "ranks",
        *(f"{kind}_{what}" for what in ("tokens_per_s", "efficiency") for kind in kinds),
    ]
    rows = [
        [ranks, *(table[ranks, kind] for table in (speeds, efficiency) for kind in kinds)]
        for ranks in sizes
    ]
    measured = {f"speedup/{kind}_efficiency": efficiency[sizes[-1], kind] for kind in kinds}
    measured |= {"speedup/fewest_ranks": sizes[0], "speedup/most_ranks": sizes[-1]}
    return Findings(
        measured=measured, files={"speedup/runs": write_csv(out / "runs.csv", header, rows)}
    )
