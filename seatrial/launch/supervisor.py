"""Runs jobs as attempts. For the full run it restarts after a failure, and isolates bad devices."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import count
from pathlib import Path

from seatrial.core.events import (
    Committed,
    Copied,
    Event,
    Finished,
    Interrupted,
    Isolated,
    Peak,
    Ready,
    Saved,
    Step,
    attempt_folder,
    attempts_in,
)
from seatrial.core.messages import ngettext, tr
from seatrial.core.secrets import scrub
from seatrial.distributed.layout import Place, largest_divisor
from seatrial.health.faults import FaultSpec
from seatrial.launch.attempt import Attempt, Listener
from seatrial.launch.job_file import Job, JobFile
from seatrial.launch.nodes import Nodes, nodes_of, require_all
from seatrial.launch.spec import Cluster
from seatrial.training.job import TrainJob

# These may be the device's fault. An error in Python, or a broken link, has no one culprit.
_STRIKES = ("dead_rank", "hung_rank", "silent_corruption", "lost_device")
_MAY_LAST = ("error", "silent_corruption", "lost_device")
_MOST_ALIKE = 3
_CHECKPOINT_BYTES_A_PARAMETER = 12
# Until a save has been timed: that of one modest NFS server.
_ASSUMED_BYTES_PER_S = 5e8


def supervise(
    job: TrainJob,
    cluster: Cluster,
    folder: Path,
    listen: Listener,
    prepare: Callable[[Listener], bool] = lambda _: False,
    steady_seconds: Callable[[], float] = lambda: 0.0,
) -> None:
    """Returns when the ranks have ended in order.

    `prepare` runs at the start of each attempt, and says whether it wrote files for the ranks.
    `steady_seconds` gives those that the run has had so far.
    """
    with scrubbed(folder, 1), ExitStack() as stack:
        _Supervisor(job, cluster, folder.absolute(), listen, stack, steady_seconds).run(prepare)


class _Supervisor:
    def __init__(
        self,
        job: TrainJob,
        cluster: Cluster,
        folder: Path,
        listen: Listener,
        stack: ExitStack,
        steady_seconds: Callable[[], float],
    ) -> None:
        self._job, self._cluster, self._folder = job, cluster, folder
        self._spec, self._devices = job.faults or FaultSpec(), DevicePool(job, cluster)
        self._pass_on, self._stack, self._steady_seconds = listen, stack, steady_seconds
        self._failures: list[Interrupted] = []
        self._was_ready = self._was_stopped = False
        self._ranks = self._ranks_of_peak = self._saved = self._failures_at_save = 0
        self._save_time = SaveTime(job, cluster)
        self._nodes = self._start_nodes()

    def run(self, prepare: Callable[[Listener], bool]) -> None:
        self._nodes.show_files()
        self._run_attempts(prepare)
        self._nodes.see_files(self._folder)

    def _run_attempts(self, prepare: Callable[[Listener], bool]) -> None:
        queued_seconds = 0.0
        while True:
            attempt = Attempt(self._folder, self._hear, bool(self._failures), queued_seconds)
            with closing(attempt):
                work = self._work_for(attempt)
                if prepare(attempt.note):
                    self._nodes.show_files()
                failure = attempt.run(
                    work, self._nodes, self._cluster, self._spec, self._save_time.seconds
                )
                if attempt.was_asked_to_stop:  # a restart would have no time either
                    if failure:
                        attempt.note(failure)
                    return
                if failure or self._was_stopped:
                    self._nodes.agents.check_not_cancelled()
                if failure is None and self._was_stopped:
                    message = tr(
                        "A rank was sent SIGTERM. All stopped, with step {} saved.", self._saved
                    )
                    failure = Interrupted(cause="preemption", message=message)
                if failure is None:
                    return
                attempt.note(failure)
                self._failures.append(failure)
                if reason := self._why_give_up(failure):
                    raise attempt.failure(failure, reason)
                self._blame(failure, work, attempt)
            queued_seconds = self._replace_lost_nodes()

    def _hear(self, event: Event) -> None:
        self._was_ready |= isinstance(event, Ready)
        self._was_stopped |= isinstance(event, Finished) and event.status == "interrupted"
        if isinstance(event, Committed):
            self._saved, self._failures_at_save = event.step, len(self._failures)
        if isinstance(event, Peak):
            self._ranks_of_peak = self._ranks
        self._save_time.hear(event)
        self._pass_on(event)

    def _start_nodes(self) -> Nodes:
        self._stack.close()
        nodes = nodes_of(self._cluster, self._devices.nodes, self._folder, self._spec.start_seconds)
        return self._stack.enter_context(nodes)

    def _work_for(self, attempt: "Attempt") -> JobFile:
        hosts = self._nodes.hosts(self._spec.start_seconds)
        assigned = self._devices.assign(hosts)
        if not self._failures or assigned is None:
            require_all(self._nodes, hosts)
        assert assigned is not None  # no device is isolated that the run cannot do without
        job, places = assigned
        if self._ranks and job.ranks != self._ranks:
            message = tr(
                "The run goes on with parallel.dp={} and the same global batch.", job.layout.dp
            )
            attempt.note(Isolated(message=message))
        self._ranks, self._was_stopped = job.ranks, False
        if self._ranks_of_peak == job.ranks:
            job = job.model_copy(update={"measure_peak": False})
        if job.steady_seconds:
            left = job.steady_seconds - self._steady_seconds()
            job = job.model_copy(update={"steady_seconds": left})
        return attempt.job_file([job], self._cluster, places, hosts)

    def _why_give_up(self, failure: Interrupted) -> str | None:
        if failure.cause == "out_of_memory":
            return tr("It was not tried again, since it would run out again.")
        if failure.cause in ("error", "lost_node", "lost_device") and not self._was_ready:
            return tr("It was not tried again, since training had not begun.")
        latest = [
            (one.cause, one.message)
            for one in self._failures[self._failures_at_save :][-_MOST_ALIKE:]
        ]
        if failure.cause in _MAY_LAST and latest == latest[:1] * _MOST_ALIKE:
            return tr(
                "That happened {} times in a row, so a restart will not mend it.", _MOST_ALIKE
            )
        if len(self._failures) > self._spec.max_restarts:
            return tr(
                "faults.max_restarts={} is used up. The same command with the same out carries on.",
                self._spec.max_restarts,
            )
        return None

    def _blame(self, failure: Interrupted, work: JobFile, attempt: "Attempt") -> None:
        if failure.cause not in _STRIKES or failure.rank is None or not self._spec.isolate_after:
            return
        place = work.places[failure.rank]
        self._devices.strikes[place] += 1
        strikes = self._devices.strikes[place]
        is_out = strikes >= self._spec.isolate_after or failure.cause == "lost_device"
        if is_out and self._devices.can_do_without(place, work.hosts):
            self._devices.isolate(place)
            where = tr("Device {} of {}", place.slot, work.hosts[place.node])
            message = ngettext(
                "{} has failed {} time, and is left out from now on.",
                "{} has failed {} times, and is left out from now on.",
                strikes,
                where,
                strikes,
            )
            attempt.note(Isolated(rank=failure.rank, message=message))

    def _replace_lost_nodes(self) -> float:
        """Uses spare nodes, or starts every agent afresh. Returns the seconds queued."""
        alive = self._nodes.hosts(0)
        assigned = self._devices.assign(alive)
        is_lost = self._failures[-1].cause in ("lost_node", "preemption") and self._nodes.gone
        if not assigned or (is_lost and assigned[0].ranks < self._ranks):
            self._nodes = self._start_nodes()
            return self._nodes.agents.queued_seconds
        return 0.0


def run_jobs(
    jobs: Sequence[Job], cluster: Cluster, folder: Path, listen: Listener, slots: int | None = None
) -> None:
    """Runs jobs of equally many ranks as a new attempt. `listen` hears the launcher and rank 0."""
    (ranks,) = {job.ranks for job in jobs}
    _run([jobs], ranks // cluster.nodes_for(ranks), cluster, folder, listen, slots)


def run_lanes(
    lanes: Sequence[Sequence[Job]], cluster: Cluster, folder: Path, listen: Listener, a_node: int
) -> None:
    """Runs the lanes side by side, `a_node` on each node. `listen` hears each one's first rank."""
    (ranks,) = {job.ranks for lane in lanes for job in lane}
    _run(lanes, a_node * ranks, cluster, folder, listen, None)


def _run(
    lanes: Sequence[Sequence[Job]],
    ranks_a_node: int,
    cluster: Cluster,
    folder: Path,
    listen: Listener,
    slots: int | None,
) -> None:
    jobs, numbers, folder = [job for lane in lanes for job in lane], count(), folder.absolute()
    ranks = range(len(lanes) * jobs[0].ranks)
    places = [Place(node=rank // ranks_a_node, slot=rank % ranks_a_node) for rank in ranks]
    shared_out = {"lanes": [[next(numbers) for _ in lane] for lane in lanes]}
    patience = FaultSpec()
    with (
        scrubbed(folder, max(attempts_in(folder), default=0) + 1),
        nodes_of(cluster, places[-1].node + 1, folder, patience.start_seconds) as nodes,
    ):
        nodes.show_files()
        with closing(Attempt(folder, listen)) as attempt:
            require_all(nodes, hosts := nodes.hosts(patience.start_seconds))
            work = attempt.job_file(jobs, cluster, places, hosts, slots)
            if failure := attempt.run(work.model_copy(update=shared_out), nodes, cluster, patience):
                nodes.agents.check_not_cancelled()
                raise attempt.failure(failure)
        nodes.see_files(folder)


@contextmanager
def scrubbed(folder: Path, first_attempt: int) -> Iterator[None]:
    """Redacts the ranks' logs in the end. Reading them all would hold up a restart."""
    try:
        yield
    finally:
        for number in (number for number in attempts_in(folder) if number >= first_attempt):
            for log in attempt_folder(folder, number).glob("*.log"):
                scrub(log)


class SaveTime:
    """How long before a time limit the last save must begin."""

    def __init__(self, job: TrainJob, cluster: Cluster) -> None:
        measured = job.profiled_device and job.profiled_device.checkpoint_gb_per_s
        # Of one writer, since the file system may not take more from many.
        rate = measured * 1e9 if measured else _ASSUMED_BYTES_PER_S
        self._assumed = job.shape.params * _CHECKPOINT_BYTES_A_PARAMETER / rate
        self._launcher, self._saves = cluster.launcher, job.checkpointing is not None
        self._stall = self._write = self._step = self._copy = 0.0
        # The nodes' own disks are lost with the allocation.
        self._must_copy = bool(job.checkpointing and job.checkpointing.per_node)

    def hear(self, event: Event) -> None:
        match event:
            case Saved(what="checkpoint"):
                self._stall = max(self._stall, event.seconds)
            case Committed():
                self._write = max(self._write, event.seconds)
            case Copied():
                self._copy = max(self._copy, event.seconds)
            case Step():
                self._step = event.seconds

    def seconds(self) -> float:
        """Twice a save's time, since one may be under way. Half of the limit is left to train."""
        save = self._stall + self._write if self._write else self._assumed
        save += (self._copy or self._assumed) * self._must_copy
        wanted = 2 * (max(save, self._launcher.stop_seconds) + self._step)
        return min(wanted, self._launcher.minutes * 30) if self._saves else float("-inf")


class DevicePool:
    def __init__(self, job: TrainJob, cluster: Cluster) -> None:
        self._job = job
        working = cluster.nodes_for(job.ranks)
        self._each = job.ranks // working
        self.nodes = working + cluster.spare_nodes
        slots = self._each + cluster.launcher.spares - cluster.spare_nodes
        self._free = {node: list(range(slots)) for node in range(self.nodes)}
        self.strikes: Counter[Place] = Counter()

    def isolate(self, place: Place) -> None:
        self._free[place.node] = [slot for slot in self._free[place.node] if slot != place.slot]

    def can_do_without(self, place: Place, nodes: Collection[int]) -> bool:
        """Whether some layout would be left."""
        slots = self._free[place.node]
        self.isolate(place)
        try:
            return self.assign(nodes) is not None
        finally:
            self._free[place.node] = slots

    def assign(self, nodes: Collection[int]) -> tuple[TrainJob, list[Place]] | None:
        """The job as it was, on spares if need be. Else with fewer data ranks, or None."""
        job, tensor = self._job, self._job.layout.tp
        usable = {n: self._free[n][: self._each] for n in sorted(nodes)}
        places = [
            Place(node=node, slot=slot)
            for node in sorted(usable, key=lambda node: -len(usable[node]))
            for slot in usable[node][: len(usable[node]) // tensor * tensor]  # whole tensor groups
        ]
        for dp in range(job.layout.dp, 0, -1):
            layout = job.layout.model_copy(update={"dp": dp})
            if layout.ranks <= len(places) and not (job.global_batch % dp or dp % layout.ep):
                micro = largest_divisor(job.global_batch // dp, up_to=job.micro_batch)
                changed = job.model_copy(update={"layout": layout, "micro_batch": micro})
                return changed, places[: layout.ranks]
        return None
