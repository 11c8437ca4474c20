"""The nodes as the screen drives them: each kind of probe, on whichever nodes it names."""

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, median
from typing import Protocol, TypeVar

from seatrial.backends.counters.record import Counters
from seatrial.core.errors import RunFailed
from seatrial.core.events import Finished, Interrupted, Screened, Step
from seatrial.core.messages import tr
from seatrial.core.shape import Shape
from seatrial.core.spec import Precision, Record
from seatrial.core.updates import Progress, Sink
from seatrial.distributed.layout import Layout
from seatrial.health.faults import FaultSpec
from seatrial.launch.apart import Lane, run_apart
from seatrial.launch.job_file import Job, Probe, ScreenJob
from seatrial.launch.nodes import Nodes
from seatrial.stages.data.walk import write_walk
from seatrial.stages.screen.readings import Burn, Collectives, Echoes
from seatrial.stages.screen.spec import ScreenSpec
from seatrial.training.job import OptimizerSpec, TrainJob

_Reading = TypeVar("_Reading", bound=Record)
Group = Sequence[int]

_SHAPE = Shape(layers=4, hidden=2048, heads=16, kv_heads=4, head_size=128, ffn=5632, vocab=4096)
_HOSTS_SHAPE = Shape(layers=2, hidden=128, heads=4, kv_heads=2, head_size=32, ffn=384, vocab=256)
_SEQ_LEN, _HOSTS_SEQ_LEN = 2048, 128
_STEPS, _COLD_STEPS, _SEQUENCES_A_RANK = 20, 5, 4


class Fleet(Protocol):
    """Nodes are known by their numbers. A probe that did not finish gives the reason."""

    def lost(self) -> dict[int, str]:
        """The nodes that no longer answer, and what became of each."""

    def counters(self, nodes: Group) -> list[Counters | Interrupted]: ...

    def settle(self, counters: Sequence[Counters], devices: int) -> int:
        """Decides how the nodes are driven. Returns the ranks of each."""

    def burn(self, nodes: Group, seconds: float, label: str) -> list[Burn | Interrupted]: ...

    def echo(
        self, pairs: Sequence[Group], seconds: float, label: str
    ) -> list[Echoes | Interrupted]: ...

    def collect(
        self, groups: Sequence[Group], seconds: float, label: str
    ) -> list[Collectives | Interrupted]: ...


class RealFleet:
    def __init__(
        self,
        nodes: Nodes,
        spec: ScreenSpec,
        precision: Precision,
        out: Path,
        sink: Sink,
        start_seconds: float,
    ) -> None:
        self._nodes, self._spec, self._precision = nodes, spec, precision
        self._out, self._sink = out.absolute(), sink
        self._is_host = nodes.cluster.capabilities.ranks_share_device
        self._ranks, self.at_once = 1, spec.at_once or nodes.count
        self._patience = FaultSpec(hang_seconds=spec.hang_seconds, start_seconds=start_seconds)
        self._tokens = self._out / "tokens"
        if not self._tokens.exists():
            write_walk(self._tokens, (_HOSTS_SHAPE if self._is_host else _SHAPE).vocab)

    def lost(self) -> dict[int, str]:
        self._nodes.listen(0)
        return {node: self._nodes.describe_exit(node) for node in self._nodes.gone}

    def counters(self, nodes: Group) -> list[Counters | Interrupted]:
        job, label = self._job("counters", 1, 0), tr("reading counters")
        lanes = self._run([[node] for node in nodes], [job], label, len(nodes))
        return [_reading(lane, Counters) for lane in lanes]

    def settle(self, counters: Sequence[Counters], devices: int) -> int:
        cluster = self._nodes.cluster
        # One shared device gets two ranks, so that it has collectives to measure.
        sharing = cluster.launcher.ranks_per_node or 1 + cluster.is_this_machine
        self._ranks = sharing if self._is_host else max(1, devices)
        machines = [one.machine for one in counters if one.machine]
        if self._is_host and len({*machines}) < len(machines) and not self._spec.at_once:
            self.at_once = 1
        return self._ranks

    def burn(self, nodes: Group, seconds: float, label: str) -> list[Burn | Interrupted]:
        training = self._training()
        jobs: list[Job] = [self._job("burn", self._ranks, seconds), training]
        lanes = self._run([[node] for node in nodes], jobs, label, self.at_once)
        return [_with_training(_reading(lane, Burn), lane, training) for lane in lanes]

    def echo(
        self, pairs: Sequence[Group], seconds: float, label: str
    ) -> list[Echoes | Interrupted]:
        lanes = self._run(pairs, [self._job("pair", 2 * self._ranks, seconds)], label, self.at_once)
        return [_reading(lane, Echoes) for lane in lanes]

    def collect(
        self, groups: Sequence[Group], seconds: float, label: str
    ) -> list[Collectives | Interrupted]:
        job = self._job("group", len(groups[0]) * self._ranks, seconds)
        return [
            _reading(lane, Collectives) for lane in self._run(groups, [job], label, self.at_once)
        ]

    def _run(
        self, groups: Sequence[Group], jobs: Sequence[Job], label: str, at_once: int
    ) -> list[Lane]:
        assert isinstance(jobs[0], ScreenJob)
        seconds, each = jobs[0].seconds, max(1, at_once // len(groups[0]))
        starts, lanes = range(0, len(groups), each), []
        for turn, start in enumerate(starts):

            def tick(taken: float, turn: int = turn) -> None:
                done = turn * seconds + min(taken, 0.99 * seconds)
                self._sink(Progress(label, done, len(starts) * seconds))

            some = groups[start : start + each]
            lanes += run_apart(self._nodes, some, jobs, self._out, seconds, self._patience, tick)
        if len(groups[0]) == 1 and len(lanes) > self._nodes.count / 2:
            _check_not_shared(lanes)
        return lanes

    def _job(self, probe: Probe, ranks: int, seconds: float) -> ScreenJob:
        return ScreenJob(
            probe=probe,
            ranks=ranks,
            seconds=seconds,
            precision=self._precision,
            memory_share=self._spec.memory_share,
            tokens=self._tokens,
        )

    def _training(self) -> TrainJob:
        return TrainJob(
            name="training",
            tokens=self._tokens,
            shape=_HOSTS_SHAPE if self._is_host else _SHAPE,
            seed=0,
            steps=_STEPS,
            seq_len=_HOSTS_SEQ_LEN if self._is_host else _SEQ_LEN,
            global_batch=_SEQUENCES_A_RANK * self._ranks,
            micro_batch=_SEQUENCES_A_RANK,
            lr=1e-4,  # so low that rounding does not part two nodes' losses
            optimizer=OptimizerSpec(),
            precision=self._precision,
            layout=Layout(dp=self._ranks),
            val_sequences=self._ranks,
        )


def _check_not_shared(lanes: Sequence[Lane]) -> None:
    """An error on every node at once is the command's or the image's, and no node's."""
    if (refusal := lanes[0].refusal) and all(lane.refusal for lane in lanes):
        raise refusal
    errors = [lane.failure for lane in lanes if lane.failure and lane.failure.cause == "error"]
    if len(errors) == len(lanes) > 1:
        raise RunFailed("Every node met an error, so none is blamed. {}", errors[0].message)


def _reading(lane: Lane, kind: type[_Reading]) -> _Reading | Interrupted:
    readings = [event.reading for event in lane.events if isinstance(event, Screened)]
    if not readings:
        return lane.failure or Interrupted(cause="error", message=tr("It sent no reading."))
    return kind.model_validate_json(readings[0])


def _with_training(burn: Burn | Interrupted, lane: Lane, job: TrainJob) -> Burn | Interrupted:
    if isinstance(burn, Interrupted):
        return burn
    if lane.failure:
        return burn.model_copy(update={"interrupted": lane.failure})
    steps = [event for event in lane.events if isinstance(event, Step)][_COLD_STEPS:]
    if not any(isinstance(event, Finished) and event.status == "ok" for event in lane.events):
        return burn.model_copy(update={"loss": math.nan})
    speed = {"training": job.tokens_per_step / median(step.seconds for step in steps)}
    loss = fmean(step.loss for step in steps[-_COLD_STEPS:])
    return burn.model_copy(update={"figures": burn.figures | speed, "loss": loss})
