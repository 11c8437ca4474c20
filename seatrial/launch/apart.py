"""Runs lanes of whole nodes side by side, where one lane's failure ends no other."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

from seatrial.core.errors import BadInput, RunFailed
from seatrial.core.events import (
    Event,
    Failed,
    Interrupted,
    attempt_folder,
    attempts_in,
    parse_event,
)
from seatrial.core.messages import message_of, tr
from seatrial.distributed.layout import Place
from seatrial.health.faults import FaultSpec
from seatrial.health.watchdog import Beat, Ending, Watchdog, first_cause
from seatrial.launch.job_file import Job, JobFile
from seatrial.launch.nodes import Nodes

_SETTLE_SECONDS = 0.5  # the first failure that is reported may not be the first that happened
_PAUSE_SECONDS = 0.1
# A lane that crawls is never silent, so it also has this many times its planned length.
_MOST_OVERRUN = 3
_FIRST_BEAT = Beat(idle_seconds=0, waiting=False, step_seconds=0, is_unhurried=False)


@dataclass
class Lane:
    """Its ranks are counted from 0."""

    nodes: Sequence[int]
    ranks: int
    watchdog: Watchdog
    events: list[Event] = field(default_factory=list)
    """Its first rank's."""
    failure: Interrupted | None = None
    refusal: BadInput | RunFailed | None = None
    """Its failure, if that may be the command's fault, as a full disk may."""
    reported: list[tuple[int, Failed]] = field(default_factory=list)
    endings: dict[int, Ending] = field(default_factory=dict)
    failed_at: float | None = None

    @property
    def has_ended(self) -> bool:
        return bool(self.failure) or (len(self.endings) == self.ranks and self.failed_at is None)

    def look(self, nodes: Nodes, now: float) -> None:
        if lost := [node for node in self.nodes if node in nodes.gone]:
            self.failure = Interrupted(cause="lost_node", message=nodes.describe_exit(lost[0]))
        elif self.failed_at is None:
            self.failure = self.watchdog.hang(self.endings.keys(), now)
        elif now - self.failed_at > _SETTLE_SECONDS:
            try:
                self.failure = first_cause(self.reported, self.endings)
            except (BadInput, RunFailed) as error:
                self.failure = Interrupted(cause="error", message=message_of(error))
                self.refusal = error


def run_apart(
    nodes: Nodes,
    groups: Sequence[Sequence[int]],
    jobs: Sequence[Job],
    folder: Path,
    planned_seconds: float,
    patience: FaultSpec,
    tick: Callable[[float], None],
) -> list[Lane]:
    """Each group, of equally many nodes, takes the jobs. `tick` is told the seconds so far."""
    size, cluster = jobs[0].ranks, nodes.cluster
    slots = size // len(groups[0])
    limit = _MOST_OVERRUN * (planned_seconds + patience.hang_seconds) + patience.start_seconds
    attempt = max(attempts_in(folder), default=0) + 1
    attempt_folder(folder, attempt).mkdir(parents=True)
    work = JobFile(
        backend=cluster.backend.name,
        folder=folder,
        attempt=attempt,
        places=[Place(node=n, slot=slot) for one in groups for n in one for slot in range(slots)],
        hosts=nodes.names(),
        port=cluster.launcher.port,
        slots=slots,
        jobs=list(jobs),
        lanes=[list(range(len(jobs)))] * len(groups),
        addresses=nodes.addresses(),
        variables=cluster.launcher.variables(),
        interface=cluster.launcher.interface,
        timeout_seconds=limit,  # the watchdog must speak first
    )
    began = nodes.listen(0)
    lanes = running = [Lane(group, size, Watchdog(size, patience, began)) for group in groups]
    for lane, rank in product(lanes, range(size)):
        lane.watchdog.hear(rank, _FIRST_BEAT, began)
    try:
        nodes.run(work)
        while running:
            time.sleep(_PAUSE_SECONDS)
            now = nodes.listen()
            _take_reports(nodes, lanes)
            for lane in (lane for lane in running if not lane.has_ended):
                lane.look(nodes, now)
                if now - began > limit and not lane.failure:
                    message = tr("It had not finished after {:.0f} s.", limit)
                    lane.failure = Interrupted(cause="hung_rank", message=message)
            running = [lane for lane in running if not lane.has_ended]
            tick(now - began)
    finally:
        nodes.recall(patience.hang_seconds)
    if any(lane.failure for lane in lanes):
        nodes.agents.check_not_cancelled()
    return lanes


def _take_reports(nodes: Nodes, lanes: Sequence[Lane]) -> None:
    size = lanes[0].ranks
    while nodes.reports:
        report, at = nodes.reports.popleft()
        for rank, line in report.events:
            lane, event = lanes[rank // size], parse_event(line)
            if isinstance(event, Failed):
                lane.reported.append((rank % size, event))
            elif event:
                lane.events.append(event)
        for rank, beat in report.beats.items():
            # All is held to a step's patience, but for what a rank says has no usual length.
            is_open = beat.is_unhurried or beat.step_seconds
            held = beat if is_open else beat.model_copy(update={"step_seconds": 0})
            lanes[rank // size].watchdog.hear(rank % size, held, at)
        for rank, status in report.statuses.items():
            lane = lanes[rank // size]
            lane.endings.setdefault(rank % size, Ending(status, report.out_of_memory))
            if status and lane.failed_at is None:
                lane.failed_at = at
