"""The train stage: the full run, supervised, and resumed from its checkpoints if it has any."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from seatrial.checkpoint.manifest import Checkpointing, CheckpointSpec, Export, steps_in
from seatrial.checkpoint.tiers import DurableTier, settled_tiers
from seatrial.core.errors import Diverged, RunFailed
from seatrial.core.events import (
    Committed,
    Event,
    Examined,
    Interrupted,
    Isolated,
    Ready,
    Step,
    Validated,
    Warned,
    read_events,
)
from seatrial.core.messages import tr
from seatrial.core.results import Findings
from seatrial.core.shape import Shape
from seatrial.core.store import key_of
from seatrial.core.updates import Measured, Notice, Progress, Sink, ignore
from seatrial.health.faults import FaultSpec
from seatrial.health.goodput import NOT_STEADY
from seatrial.launch.spec import Cluster
from seatrial.launch.supervisor import supervise
from seatrial.model.weight_files import sampled_hash
from seatrial.stages.emulation import for_backend, labelled
from seatrial.stages.train.history import RunHistory
from seatrial.stages.train.metrics import (
    await_exam,
    check_peak,
    energy_findings,
    exam_scores,
    final_findings,
    live_metrics,
)
from seatrial.stages.train.projection import projection_metrics
from seatrial.stages.train.setup import Setup
from seatrial.stages.train.spec import EnergySpec, ProjectionSpec
from seatrial.training.job import KERNELS_FILE, TrainJob

_MOST_FAULTS_TOLD = 12
_WHAT_IS_TRAINED = {
    "seed",
    "steps",
    "seq_len",
    "global_batch",
    "lr",
    "optimizer",
    "precision",
    "mix",
    "noise",
}
_IF_IT_IS_SET = {"start", "document_end"}


def full_job(
    setup: Setup,
    shape: Shape,
    steps: int,
    lr: float,
    checkpoint: CheckpointSpec,
    out: Path,
    faults: FaultSpec | None = None,
) -> TrainJob:
    out, tokenizer, job = out.absolute(), setup.data.tokenizer, setup.job("train", shape, steps, lr)
    # Outside `out`, a run's checkpoints must be told from those of every other run.
    trained = job.model_dump(mode="json", include=_WHAT_IS_TRAINED) | {"shape": shape.identity()}
    trained |= job.model_dump(mode="json", include=_IF_IT_IS_SET, exclude_defaults=True)
    name = f"run-{key_of(str(out), trained, setup.data.account.tokens_hash)}"
    if job.start and (job.start / "tokenizer.json").exists():
        tokenizer = None  # its own goes with it, chat template and all
    export = Export(folder=out / "model", tokenizer=tokenizer and tokenizer.absolute())
    extras = {
        "steady_seconds": setup.train.hours and setup.train.hours * 3600,
        "val_every": math.ceil(steps / setup.train.validations),
        "profile": out / "profile" if setup.train.profile else None,
        "measure_peak": not setup.cluster.capabilities.emulates,
        "profiled_device": setup.profile,
        "fingerprint": out / "fingerprint.json",
        "exam": setup.exam.held_in(out / "exams") if setup.exam and setup.exam.every else None,
        "faults": faults or FaultSpec(),
        "checkpointing": settled_tiers(checkpoint, name, out),
        "kernels_file": out / KERNELS_FILE,
        "export": export if setup.train.export else None,
    }
    return job.model_copy(update=extras)


def train_model(
    job: TrainJob,
    cluster: Cluster,
    out: Path,
    sink: Sink = ignore,
    energy: EnergySpec | None = None,
    projection: ProjectionSpec | None = None,
    when_ready: Callable[[], None] = lambda: None,
) -> Findings:
    """`when_ready` is called before each attempt's first step, and may raise to stop the run."""
    reporter = _Reporter(job, cluster, sink, when_ready)
    # Earlier attempts are told again: a killed one may not have reached the tracker.
    for event in read_events(out):
        reporter.record(event)
    history = reporter.history
    if history.status != "ok" or (job.export and not job.export.folder.exists()):
        sink(Progress("starting the workers", 0, 0))
        _supervise(job, cluster, out, reporter, sink)
    if history.status == "diverged":
        raise Diverged(
            "Training diverged: {}. Lower {} from {:g}.", _symptom(history), "train.lr", job.lr
        )
    if history.status != "ok":
        raise RunFailed(
            "A time limit stopped the workers. The same command with the same out carries on."
        )
    check_peak(findings := final_findings(job, history, out))
    if not cluster.capabilities.ranks_share_device:  # an accelerator's peak is its tensors'
        findings |= Findings({"train/tensor_memory_gib": findings.measured["train/memory_gib"]})
    findings |= energy_findings(history.warm_steps, job.tokens_per_step, energy or EnergySpec())
    findings |= Findings(modelled=projection_metrics(history, projection or ProjectionSpec(), sink))
    if job.start and not job.tuning:
        findings |= Findings(environment={"init_hash": sampled_hash(job.start)})
    return labelled(findings, cluster)


def findings_so_far(job: TrainJob, out: Path) -> Findings:
    """What a run found before it failed, diverged or was interrupted."""
    return final_findings(job, RunHistory(read_events(out)), out)


class _Reporter:
    """Enters events in the history, and passes on what the user and the tracker should hear."""

    def __init__(
        self, job: TrainJob, cluster: Cluster, sink: Sink, when_ready: Callable[[], None]
    ) -> None:
        self._job, self._cluster, self._sink, self._when_ready = job, cluster, sink, when_ready
        self.history, self._faults = RunHistory(), 0

    def record(self, event: Event) -> None:
        self.history.add(event)
        match event:
            case Step():
                metrics = live_metrics(self._job, self.history, event)
                self._sink(Measured(event.step, for_backend(metrics, self._cluster)))
            case Validated():
                self._sink(Measured(event.step, {"train/val_loss": event.loss}))
            case Examined():
                self._sink(Measured(event.step, exam_scores(self._job, event.step)))
            case Warned(alarm=None | "device_alarm") | Isolated():
                self._sink(Notice(event.message, is_urgent=True))
            case Warned() | Interrupted():
                self._faults += 1
                is_told = self._faults <= _MOST_FAULTS_TOLD
                text = event.message if is_told else tr("There were more faults: see the timeline.")
                self._sink(Notice(text, is_urgent=True))

    def listen(self, event: Event) -> None:
        if isinstance(event, Examined) and not self._cluster.is_this_machine:
            await_exam(self._job, event.step)
        self.record(event)
        if isinstance(event, Ready):
            self._when_ready()
        if isinstance(event, Ready | Step):
            self._sink(self._progress(event.step))

    def _progress(self, step: int) -> Progress:
        if not (total := self._job.steady_seconds):
            return Progress("training", step, self._job.steps)
        # Totals, since adding up the steady spans at every step would take ever longer.
        time = self.history.time
        done = time.wall_seconds - sum(time.lost_seconds.get(item, 0) for item in NOT_STEADY)
        return Progress("training", min(total, done), total)


def _supervise(job: TrainJob, cluster: Cluster, out: Path, reporter: _Reporter, sink: Sink) -> None:
    saving, history = job.checkpointing, reporter.history

    def steady_seconds() -> float:
        """Those that no rewinding can take back."""
        unsaved = history.time.steady_seconds_after(history.committed_step)
        return max(0.0, sum(history.time.steady_seconds.values()) - unsaved)

    if not (saving and saving.durable):
        supervise(job, cluster, out, reporter.listen, steady_seconds=steady_seconds)
        return
    is_remote = not cluster.is_this_machine
    tier = DurableTier(saving.durable, saving.name, saving.folder, saving.durable_keep, is_remote)
    saving = saving.model_copy(update={"has_saved": bool(history.writes)})

    def restore(note: Callable[[Event], None]) -> bool:
        if saving.per_node:  # the nodes fetch what they lack
            return tier.restore(note, bool(history.copies), may_fetch=False)
        return tier.restore(note, saving.has_saved or bool(history.copies))

    def listen(event: Event) -> None:
        reporter.listen(event)
        while tier.problems:
            reporter.record(Warned(message=tier.problems.pop(0), alarm="failed_checkpoint"))
        match event:
            case Committed(nodes_copy=False) if event.step % saving.durable_every == 0:
                tier.offer(event.step)
            case Ready(step=0) if history.writes:
                message = tr("No checkpoint was left, so the run begins again at step 0.")
                reporter.record(Warned(message=message))

    with (
        _for_the_ranks(saving, tier, is_remote) as theirs,
        _copied_in_the_end(tier, saving.folder, cluster.launcher.stop_seconds, sink),
    ):
        job = job.model_copy(update={"checkpointing": theirs})
        supervise(job, cluster, out, listen, restore, steady_seconds)


@contextmanager
def _for_the_ranks(
    saving: Checkpointing, tier: DurableTier, is_remote: bool
) -> Iterator[Checkpointing]:
    """On other hosts they are given the durable tier, to copy to it themselves."""
    mark = None
    if saving.per_node or is_remote:
        # If the tier is away, the launcher says so when it copies.
        with suppress(*[Exception] * (not saving.per_node)):
            mark = tier.folder.leave_mark()
    try:
        yield saving.model_copy(update={"mark": mark} if mark else {"durable": None})
    finally:
        if mark:
            with suppress(Exception):  # each file system has errors of its own
                tier.folder.remove_mark(mark)


@contextmanager
def _copied_in_the_end(tier: DurableTier, local: Path, hurry: float, sink: Sink) -> Iterator[None]:
    seconds = None
    try:
        yield
    except BaseException as error:
        seconds = None if isinstance(error, Exception) else hurry  # Ctrl-C or SIGTERM
        raise
    finally:
        sink(Progress("copying the last checkpoint", 0, 0))
        for newest in steps_in(local)[:1]:
            tier.offer(newest)
        tier.finish(seconds)
        for problem in tier.problems[-3:]:
            sink(Notice(problem))


def _symptom(history: RunHistory) -> str:
    if not history.steps:
        return tr("its validation loss is not finite")
    first, last = history.steps[0], history.steps[-1]
    if last.step in history.validations and not last.trouble:
        final = history.validations[last.step]
        return tr("the loss began at {:.3g} and ended at {:.3g}", first.loss, final)
    return tr(
        "step {} had loss {:.3g} and gradient norm {:.3g}", last.step, last.loss, last.grad_norm
    )
