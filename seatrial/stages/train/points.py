"""The small runs of sweeps and pilots. They run side by side, and the store keeps each."""

import math
import shutil
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Literal

from seatrial.backends.registry import find_hardware, load_backend
from seatrial.checkpoint.manifest import Trunk
from seatrial.core.errors import RunFailed
from seatrial.core.events import Event, Finished, Ready, Step
from seatrial.core.shape import Shape
from seatrial.core.spec import Record
from seatrial.core.store import Store, code_version, key_of
from seatrial.core.updates import Measured, PointEnded, PointStarted, Progress, Sink
from seatrial.core.writing import read_record, write_atomically
from seatrial.distributed.layout import Layout, divisors, largest_divisor
from seatrial.health.goodput import WARM_UP_STEPS
from seatrial.launch.spec import Cluster
from seatrial.launch.supervisor import run_lanes
from seatrial.stages.data.account import Account
from seatrial.stages.train.history import WORSE_THAN_AT_FIRST, RunHistory
from seatrial.stages.train.metrics import await_exam, curve_metrics, exam_scores
from seatrial.stages.train.setup import Setup
from seatrial.training.job import TrainJob, last_stable_step

_POINT_FILE, _TIMINGS = "point.json", "timings"
_FEWEST_TIMED_STEPS = 5
_STEPS_OF_A_CURVE = 100
_SAVES_A_TRUNK = 4
_HOW_IT_RUNS = {"name", "tokens", "val_tokens", "layout", "micro_batch", "exam", "trunk"}

# Twice the devices make a small model about 1.7 times as fast.
_SPEEDUP_EXPONENT = 0.75


class Point(Record):
    """A small run's cached outcome. It has no timing, which must never come from a cache."""

    format: Literal[2] = 2
    val_loss: float | None
    """None if the run diverged."""
    curve: dict[int, dict[str, float]]
    """Some of its steps. A branch has none from before its fork."""
    scores: dict[str, float] = {}
    """On the exam, if it was scored."""
    mixes: dict[int, dict[str, float]] = {}
    """By step, if it adjusted the domains' shares."""


class PointTiming(Record):
    """A small run's median step. It stays in the folder of the stage that trained it."""

    format: Literal[1] = 1
    shape: Shape
    seq_len: int
    global_batch: int
    micro_batch: int
    ranks: int
    compiled: bool
    sharers: int | None
    """On a CPU, the ranks of all lanes, among which its cores were split."""
    step_seconds: float


def timings_in(stage_folder: Path) -> list[PointTiming]:
    files = sorted(stage_folder.glob(f"{_TIMINGS}/*.json"))
    return [one for file in files if (one := read_record(file, PointTiming))]


def branched(jobs: Sequence[TrainJob], out: Path, setup: Setup) -> list[TrainJob]:
    """Runs that differ only in length, shortest first, made to share their stable phase."""
    spec, lengths = jobs[0].optimizer, [job.steps for job in jobs]
    if spec.schedule != "wsd":
        return list(jobs)
    longest_warmup = round(spec.warmup * lengths[-1])
    warmup = min(longest_warmup, max(round(spec.warmup * lengths[0]), lengths[0] // 2))
    name = key_of(jobs[-1].name, _key(jobs[-1], setup.cluster.backend.name), warmup)
    folder = out.absolute() / "trunks" / name
    every = math.ceil(lengths[-1] / _SAVES_A_TRUNK)

    def branch(job: TrainJob) -> TrainJob:
        is_plain = warmup == round(spec.warmup * job.steps)
        own = spec if is_plain else spec.model_copy(update={"warmup": warmup / job.steps})
        trunk = Trunk(folder=folder, every=every, fork=last_stable_step(job.steps, own))
        return job.model_copy(update={"optimizer": own, "trunk": trunk})

    return [*map(branch, jobs)]


def run_points(
    jobs: Sequence[TrainJob], setup: Setup, store: Store, out: Path, label: str, sink: Sink
) -> list[Point]:
    if exam := setup.points_exam:
        exams = (exam.held_in(out / "exams" / key_of(job.name)) for job in jobs)
        jobs = [job.model_copy(update={"exam": one}) for job, one in zip(jobs, exams, strict=True)]
    recorder = _PointRecorder(jobs, setup.cluster, store, label, sink)
    if pending := [job for job in jobs if not recorder.reuse(job)]:
        sink(Progress("starting the workers", 0, 0))
        devices = devices_at_hand(setup.cluster, setup.layout, setup.points_devices)
        lanes = share_out(pending, devices)
        sharers = devices.a_node if devices.are_cores else None
        recorder.expect([job for lane in lanes for job in lane], out / _TIMINGS, sharers)
        run_lanes(lanes, setup.cluster, out, recorder.listen, devices.a_node // lanes[0][0].ranks)
    if missing := {job.name for job in jobs} - recorder.points.keys():
        raise RunFailed("The worker ended without finishing {}. See {}.", min(missing), out)
    for scratch in ("trunks", "exams"):
        shutil.rmtree(out / scratch, ignore_errors=True)
    return [recorder.points[job.name] for job in jobs]


def score_columns(points: Sequence[Point]) -> dict[str, list[float | None]]:
    """The points' exam scores, as columns of a table."""
    names = {name: None for point in points for name in point.scores}
    return {
        name.removeprefix("eval/"): [point.scores.get(name) for point in points] for name in names
    }


def all_steps_taken(jobs: Sequence[TrainJob]) -> dict[str, int]:
    """The steps that each job trains, by name. A branch skips those before its fork."""
    taken = {job.name: job.steps for job in jobs}
    for folder in {job.trunk.folder for job in jobs if job.trunk}:
        chain = [job for job in jobs if job.trunk and job.trunk.folder == folder]
        taken |= zip((job.name for job in chain), steps_taken(chain), strict=True)
    return taken


class _PointRecorder:
    """Turns the workers' events into points, and tells the sink of each."""

    def __init__(
        self, jobs: Sequence[TrainJob], cluster: Cluster, store: Store, label: str, sink: Sink
    ) -> None:
        self._jobs, self._store = {job.name: job for job in jobs}, store
        self._keys = {job.name: _key(job, cluster.backend.name) for job in jobs}
        self._is_remote = not cluster.is_this_machine
        self._label, self._sink = label, sink
        self._histories = {job.name: RunHistory() for job in jobs}
        self._done = self._total = 0.0
        self.points: dict[str, Point] = {}

    def reuse(self, job: TrainJob) -> bool:
        if folder := self._store.find("points", self._keys[job.name]):
            point = Point.model_validate_json((folder / _POINT_FILE).read_bytes())
            self._sink(_started(job))
            for step, metrics in point.curve.items():
                self._sink(Measured(step, metrics, job.name))
            self._end(job, point, reused=True)
        return bool(folder)

    def expect(self, jobs: Sequence[TrainJob], timings: Path, sharers: int | None) -> None:
        """`jobs` are as their lanes will run them."""
        self._timings, self._sharers = timings, sharers
        self._placed, taken = {job.name: job for job in jobs}, all_steps_taken(jobs)
        self._total = sum(effort_of(job) * taken[job.name] for job in jobs)

    def listen(self, event: Event) -> None:
        if not (job := self._jobs.get(event.job)):
            return
        self._histories[job.name].add(event)
        match event:
            case Ready():
                self._sink(_started(job))
            case Step():
                self._done = min(self._total, self._done + effort_of(job))
                if _is_on_curve(event, job):
                    self._sink(Measured(event.step, curve_metrics(event), job.name))
                    self._sink(Progress(self._label, self._done, self._total))
            case Finished():
                if self._is_remote and event.status == "ok":
                    await_exam(job, job.steps)  # or the point would be kept without its scores
                point = _point_of(job, history := self._histories.pop(job.name))
                self._keep_timing(self._placed[job.name], history)
                self._store.obtain("points", self._keys[job.name], lambda at: _write(point, at))
                self._end(job, point, reused=False)

    def _keep_timing(self, job: TrainJob, history: RunHistory) -> None:
        seconds = [step.seconds for step in history.steps[WARM_UP_STEPS:] if not step.skipped]
        if len(seconds) >= _FEWEST_TIMED_STEPS and history.ready:
            timing = PointTiming(
                shape=job.shape,
                seq_len=job.seq_len,
                global_batch=job.global_batch,
                micro_batch=job.micro_batch,
                ranks=job.ranks,
                compiled=history.ready.compiled,
                sharers=self._sharers,
                step_seconds=median(seconds),
            )
            write_atomically(self._timings / f"{key_of(job.name)}.json", timing.model_dump_json())

    def _end(self, job: TrainJob, point: Point, *, reused: bool) -> None:
        self.points[job.name] = point
        if point.val_loss is None:
            self._sink(PointEnded(job.name, "diverged", reused))
        else:
            figures = {"train/val_loss": point.val_loss, **point.scores}
            self._sink(PointEnded(job.name, "ok", reused, figures))


def _point_of(job: TrainJob, history: RunHistory) -> Point:
    loss = history.val_loss
    # A branch has no first step of its own to be held against.
    if (
        loss
        and history.resumed_from_step
        and loss > WORSE_THAN_AT_FIRST * math.log(job.shape.vocab)
    ):
        loss = None
    return Point(
        val_loss=loss,
        curve={s.step: curve_metrics(s) for s in history.steps if _is_on_curve(s, job)},
        scores=exam_scores(job, job.steps) if loss else {},
        mixes={event.step: event.shares for event in history.remixes},
    )


def _is_on_curve(step: Step, job: TrainJob) -> bool:
    every = math.ceil(job.steps / _STEPS_OF_A_CURVE)
    return bool((job.steps - step.step) % every == 0 or step.trouble)


def _key(job: TrainJob, backend: str) -> str:
    return key_of(
        job.model_dump(mode="json", exclude=_HOW_IT_RUNS),
        job.exam
        and job.exam.job.model_dump(mode="json", include={"subjects", "task", "prompting"}),
        [Account.read(one.parent).tokens_hash for one in (job.tokens, job.val_tokens) if one],
        backend,
        code_version(
            ("seatrial.worker", "seatrial.backends", __name__),
            ("torch", "deepspeed", "numpy"),
        ),
    )


def _write(point: Point, folder: Path) -> None:
    (folder / _POINT_FILE).write_text(point.model_dump_json(), "utf-8")


def _started(job: TrainJob) -> PointStarted:
    shape = {f"model.{name}": value for name, value in job.shape.model_dump().items()}
    sizes = {"params": job.shape.matmul_params, "tokens": job.total_tokens, "seed": job.seed}
    train = {f"train.{name}": getattr(job, name) for name in ("steps", "lr", "global_batch")}
    return PointStarted(job.name, {**shape, **sizes, **train})


@dataclass(frozen=True)
class Devices:
    """The devices that small runs may use. On a CPU, each core is one."""

    a_node: int
    nodes: int = 1
    are_cores: bool = False


def devices_at_hand(cluster: Cluster, layout: Layout, most: int | None) -> Devices:
    """All of this machine's devices, or of other nodes `most`, or as many as the full run."""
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
    """A step's relative cost. Small models' time grows more slowly than their FLOPs."""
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
    """The steps that each job trains, where each resumes from the one before."""
    forks = [0, *(job.trunk.fork if job.trunk else 0 for job in chain)]
    return [job.steps - fork for job, fork in zip(chain, forks, strict=False)]


def _effort(chain: Sequence[TrainJob]) -> float:
    return effort_of(chain[0]) * sum(steps_taken(chain))


def _on(ranks: int, job: TrainJob) -> TrainJob:
    micro_batch = largest_divisor(job.global_batch // ranks, up_to=job.micro_batch)
    return job.model_copy(update={"layout": Layout(dp=ranks), "micro_batch": micro_batch})
