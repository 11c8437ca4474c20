"""One launch of the ranks: the job file, their events and heartbeats, and why they ended."""

import math
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from seatrial.core.errors import RunFailed
from seatrial.core.events import (
    Event,
    EventWriter,
    Exited,
    Failed,
    Interrupted,
    Launched,
    attempt_folder,
    attempts_in,
    event_file,
    heard_file,
    parse_event,
)
from seatrial.core.messages import tr
from seatrial.core.secrets import redact
from seatrial.core.writing import write_atomically
from seatrial.distributed.layout import Place
from seatrial.health.faults import FaultSpec
from seatrial.health.watchdog import Ending, Watchdog, first_cause
from seatrial.launch.job_file import Job, JobFile
from seatrial.launch.nodes import Nodes
from seatrial.launch.spec import Cluster
from seatrial.training.job import TrainJob

Listener = Callable[[Event], None]

# The first failure that is reported may not be the first that happened.
_SETTLE_SECONDS = 0.2
# A dying rank's peers get their errors at once, and its exit shows when its memory has been freed.
_DYING_SECONDS = 3
# Reports are taken in batches, since this process may share its cores with the ranks.
_PAUSE_SECONDS = 0.05
# The watchdog must speak before a collective times out: only it can name the rank at fault.
_TIMEOUT_MARGIN_SECONDS = 60
_OUT_OF_MEMORY_FIX = tr(
    "Lower train.micro_batch, set parallel.recompute=full, or split the model further with "
    "parallel.zero, parallel.tp or parallel.pp."
)


class Attempt:
    def __init__(
        self, folder: Path, listen: Listener, is_restart: bool = False, queued_seconds: float = 0.0
    ) -> None:
        self._folder, self._listen, self._is_restart = folder, listen, is_restart
        self._number = max(attempts_in(folder), default=0) + 1
        self._own_folder = attempt_folder(folder, self._number)
        self._own_folder.mkdir(parents=True)
        self._record = EventWriter(event_file(folder, self._number, None))
        self._lines: dict[int, list[str]] = {}
        """What each lane's first rank has said."""
        self._untold: deque[Event] = deque()
        self._failures: list[tuple[int, Failed]] = []
        self._endings: dict[int, Ending] = {}
        self._has_failed = False
        self.was_asked_to_stop = False
        self.note(Launched(is_restart=is_restart, queued_seconds=queued_seconds))

    def note(self, event: Event) -> None:
        self._record(event)
        self._listen(event)

    def job_file(
        self,
        jobs: Sequence[Job],
        cluster: Cluster,
        places: Sequence[Place],
        hosts: Mapping[int, str],
        slots: int | None = None,
    ) -> JobFile:
        return JobFile(
            backend=cluster.backend.name,
            folder=self._folder,
            attempt=self._number,
            is_restart=self._is_restart,
            places=list(places),
            hosts=dict(hosts),
            port=cluster.launcher.port,
            slots=slots or sum(place.node == places[0].node for place in places),
            jobs=list(jobs),
            variables=cluster.launcher.variables(),
            interface=cluster.launcher.interface,
        )

    def run(
        self,
        work: JobFile,
        nodes: Nodes,
        cluster: Cluster,
        patience: FaultSpec,
        save_seconds: Callable[[], float] = lambda: -math.inf,
    ) -> Interrupted | None:
        """What went wrong, or None if the ranks ended in order. No rank is left running.

        They are asked to stop `save_seconds` before the nodes' time limit.
        """
        longest = max(patience.start_seconds, patience.hang_seconds) + _TIMEOUT_MARGIN_SECONDS
        timeout = cluster.launcher.timeout_seconds or longest
        work = work.model_copy(update={"addresses": nodes.addresses(), "timeout_seconds": timeout})
        shown = {n: redact(f"{n}={value}").partition("=")[2] for n, value in work.variables.items()}
        stored = work.model_copy(update={"variables": shown, "jobs": [*map(_stored, work.jobs)]})
        write_atomically(work.path, stored.model_dump_json(indent=1))
        self._lines = {rank: [] for rank in range(0, len(work.places), work.lane_size)}
        watchdog = Watchdog(len(work.places), patience, nodes.listen(0))
        try:
            nodes.run(work)
            failure = self._follow(work, nodes, watchdog, math.inf, save_seconds)
        except BaseException:  # inside a flow, SIGTERM is Prefect's own exception
            if work.saves_when_stopped:
                self._ask_to_stop(nodes)
                deadline = time.monotonic() + cluster.launcher.stop_seconds
                self._follow(work, nodes, watchdog, deadline, save_seconds)
            raise
        finally:
            silent = nodes.recall(patience.hang_seconds)
            self._take_reports(nodes, watchdog)
            self._reconcile()
            self._pass_on()
        return _loss_of(silent[0], work, nodes) if failure and silent else failure

    def failure(self, interruption: Interrupted, then: str = "") -> RunFailed:
        if interruption.cause == "out_of_memory":
            then = tr(" ").join(filter(None, [then, _OUT_OF_MEMORY_FIX]))
        lines = [tr(interruption.message), then, tr("Every log is in {}.", self._own_folder)]
        return RunFailed(tr("\n").join(filter(None, lines)))

    def close(self) -> None:
        self.note(Exited())
        self._record.close()

    def _ask_to_stop(self, nodes: Nodes) -> None:
        self.was_asked_to_stop = True
        nodes.ask_to_stop()

    def _follow(
        self,
        work: JobFile,
        nodes: Nodes,
        watchdog: Watchdog,
        deadline: float,
        save_seconds: Callable[[], float],
    ) -> Interrupted | None:
        used, failed_at = {place.node for place in work.places}, math.inf
        while time.monotonic() < deadline:
            now = nodes.listen(_PAUSE_SECONDS if self._has_failed else 0.5)
            self._take_reports(nodes, watchdog)
            self._pass_on()
            if len(self._endings) == len(work.places) and not self._has_failed:
                return None
            if lost := self._lost(used & nodes.gone.keys(), work):
                return _loss_of(lost[0], work, nodes)
            if self._has_failed:
                if (waited := time.monotonic() - failed_at) > _SETTLE_SECONDS:
                    cause = first_cause(self._failures, self._endings)
                    is_open = cause.cause == "error" and len(self._endings) < len(work.places)
                    if not is_open or waited > _DYING_SECONDS:
                        return cause
                failed_at = min(failed_at, time.monotonic())
            elif hang := watchdog.hang(self._endings.keys(), now):
                return hang
            if not self.was_asked_to_stop and nodes.agents.seconds_left() < save_seconds():
                self._ask_to_stop(nodes)
            time.sleep(_PAUSE_SECONDS)
        return None

    def _lost(self, gone: set[int], work: JobFile) -> list[int]:
        """An agent that was told to leave may go once its ranks have ended."""
        places = enumerate(work.places) if gone else ()
        return sorted(
            {p.node for rank, p in places if p.node in gone and rank not in self._endings}
        )

    def _take_reports(self, nodes: Nodes, watchdog: Watchdog) -> None:
        while nodes.reports:
            report, at = nodes.reports.popleft()
            for rank, line in report.events:
                self._take_event(rank, line)
            for rank, beat in report.beats.items():
                watchdog.hear(rank, beat, at)
            for rank, status in report.statuses.items():
                self._endings.setdefault(rank, Ending(status, report.out_of_memory))
                self._has_failed |= status != 0

    def _take_event(self, rank: int, line: str) -> None:
        event = parse_event(line)
        if isinstance(event, Failed):
            self._failures.append((rank, event))
        if rank in self._lines:
            self._lines[rank].append(line)
            self._untold.extend([event] if event else [])

    def _pass_on(self) -> None:
        while self._untold:
            self._listen(self._untold.popleft())

    def _reconcile(self) -> None:
        """A lost node may have written more than it sent, or sent more than its file shows."""
        for rank, lines in self._lines.items():
            written: list[bytes] = []
            with suppress(OSError):
                written = (
                    event_file(self._folder, self._number, rank).read_bytes().split(b"\n")[:-1]
                )
            if len(written) < len(lines):
                with suppress(OSError):
                    text = "".join(f"{line}\n" for line in lines)
                    write_atomically(heard_file(self._folder, self._number, rank), text)
            self._untold.extend(filter(None, map(parse_event, written[len(lines) :])))


def _loss_of(node: int, work: JobFile, nodes: Nodes) -> Interrupted:
    rank = next((rank for rank, place in enumerate(work.places) if place.node == node), None)
    return Interrupted(cause="lost_node", rank=rank, message=nodes.describe_exit(node))


def _stored(job: Job) -> Job:
    """Without the durable tier's URL, which may hold a password."""
    if not (isinstance(job, TrainJob) and job.checkpointing):
        return job
    local_only = job.checkpointing.model_copy(update={"durable": None})
    return job.model_copy(update={"checkpointing": local_only})
