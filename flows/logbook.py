"""Joins the stages' findings into one result, and passes updates to MLflow and the terminal."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

from seatrial.core.errors import Diverged, SeatrialError
from seatrial.core.messages import message_of, tr
from seatrial.core.results import RESULT_FILE, Basis, Choice, Findings, Result, Status
from seatrial.core.secrets import redact, redacted
from seatrial.core.updates import Measured, Notice, PointEnded, PointStarted, Progress, Update
from seatrial.flows.disks import naming_full_disk
from seatrial.flows.tracked import (
    ChildRun,
    artifacts_of,
    digest_of,
    environment_tags,
    params_of,
    untracked_notice,
)
from seatrial.launch.timing_lock import turn
from seatrial.report.page import write_page
from seatrial.report.terminal import ProgressDisplay, say
from seatrial.tracking.store import ExperimentDeleted, RunPath
from seatrial.tracking.tracker import Tracker
from seatrial.trial.inputs import describe_environment
from seatrial.trial.spec import Request, Stage

_TIMED = ("screen", "doctor", "plan", "train", "posttrain", "speedup")
_HURRIED_SECONDS, _SETTLING_SECONDS = 10, 2


class Logbook:
    def __init__(self, request: Request, tracker: Tracker, display: ProgressDisplay) -> None:
        self.request, self.spec = request, request.spec
        self._tracker, self._display = tracker, display
        self._path: RunPath = ()
        self._children: dict[RunPath, ChildRun] = {}
        # Until it is closed it reads as interrupted, which is the truth after a kill.
        self._result = Result(
            status="interrupted",
            command=request.command_line,
            environment={"preset": self.spec.preset_name} | describe_environment(self.spec.cluster),
        )

    def open(self) -> None:
        request = self.request
        if {"backend=auto", "backend.name=auto"} & set(request.overrides):
            device = self._result.environment["device"]
            say(found := tr("backend=auto chose {}: {}.", self.spec.backend.name, device))
            self.sink(Notice(found))
        if request.why_no_exam:
            self.sink(Notice(request.why_no_exam))
        self._result.write(request.out)
        name = redact(" ".join(request.varied) or f"{self.spec.preset_name} {request.out.name}")
        ChildRun(path=(), began=time.time(), tags={"mlflow.runName": name}).append_to(request.out)
        self._tracker.open(name)
        if isinstance(self._tracker.problem, ExperimentDeleted):
            say(untracked_notice(self._tracker.problem))
        tags = environment_tags(self._result.environment)
        planned = ("parallel.", "train.micro_batch") if self.spec.plan.choose else ()
        settings = {k: v for k, v in self._settings(None).items() if not k.startswith(planned)}
        self._tracker.describe((), settings, {"seatrial.command": self._result.command, **tags})

    @contextmanager
    def stage(self, name: Stage) -> Iterator[Path]:
        """Gives the stage's folder. Meanwhile, updates and findings belong to its MLflow run."""
        self._path = (name,)
        self._mark_running(name)
        self._start(self._path)
        self._tracker.describe(self._path, self._settings(name), {})
        if name == "train" and self.spec.plan.choose:  # the layout is settled only now
            self._tracker.describe((), self._settings(None), {})
        if name in _TIMED and self.spec.cluster.is_this_machine:
            # A sweep leaves MLflow seconds of work, which would take a core from what is timed.
            self._tracker.flush(_SETTLING_SECONDS)
        with self._turn(name), self._display.stage(name):
            began = time.perf_counter()
            yield self.request.out / name
        seconds = time.perf_counter() - began
        self._mark_running(None)
        self.record(Findings(measured={f"{name}/stage_seconds": seconds}))
        self._end(self._path, "ok")
        self._path = ()

    def _mark_running(self, stage: Stage | None) -> None:
        """Records the running stage in advance, since a kill leaves no chance to."""
        self._result = self._result.model_copy(update={"stopped_in": stage})
        self._result.write(self.request.out)

    def _turn(self, name: Stage) -> AbstractContextManager[None]:
        if not self.spec.cluster.is_this_machine and name != "data":
            return nullcontext()
        return turn(
            name in _TIMED, lambda: say("{:<8} waits for another trial on this machine", name)
        )

    def sink(self, update: Update) -> None:
        match update:
            case Progress():
                self._display.show(update)
            case Notice() if update.text not in self._result.notices:
                self._result.notices.append(update.text)
                if update.is_urgent:
                    say("{:<8} {}", "/".join(self._path), tr(update.text))
            case PointStarted():
                self._start((*self._path, update.name))
                self._describe((*self._path, update.name), update.params, {})
            case Measured(point=str(point)):
                self._tracker.log_step((*self._path, point), update.step, update.metrics)
                if child := self._children.get((*self._path, point)):
                    child.curve.append((update.step, time.time(), dict(update.metrics)))
            case Measured():
                for path in self._open_runs:
                    self._tracker.log_step(path, update.step, update.metrics)
            case PointEnded():
                path = (*self._path, update.name)
                basis: Basis = "emulated" if "emulates" in self._result.environment else "measured"
                self._log_figures(path, update.metrics, dict.fromkeys(update.metrics, basis))
                self._describe(path, {}, {"seatrial.reused": str(update.reused).lower()})
                self._end(path, update.status)

    def record(self, findings: Findings) -> None:
        result, out = self._result, self.request.out
        metrics = {name: value for name, value in findings.metrics.items() if math.isfinite(value)}
        basis = {name: findings.basis[name] for name in metrics}
        result.metrics.update(metrics)
        result.basis.update(basis)
        result.environment.update(findings.environment)
        for name, file in findings.files.items():
            ours = file.is_relative_to(out) and not file.is_relative_to(self.spec.store.root)
            result.files[name] = str(file.relative_to(out) if ours else file)
        result.write(out)
        for path in self._open_runs:
            self._log_figures(path, metrics, basis)
            self._describe(path, {}, environment_tags(findings.environment))

    def record_settings(self, settings: Mapping[str, object]) -> None:
        """Logs settings that the open stage derived, and the request left unset."""
        self._describe(self._path, {k: v for k, v in settings.items() if v is not None}, {})

    def record_choices(self, choices: Mapping[str, Choice]) -> None:
        self._result.choices.update(choices)
        origins = {f"origin.{key}": choice.origin for key, choice in choices.items()}
        self._tracker.describe((), {key: choice.value for key, choice in choices.items()}, origins)

    def close(self, status: Status, error: str | None) -> None:
        out, tracker = self.request.out, self._tracker
        result = self._result.model_copy(update={"status": status, "error": error})
        digest = ""
        try:
            result.write(out)
            for path in sorted(self._children, reverse=True):
                self._end(path, "interrupted" if status == "ok" else status)
            if self.spec.report.enabled:
                write_page(result.without_secrets(), out, self.spec.report.language)
            for name in artifacts_of(result, out):
                if (out / name).is_file():
                    tracker.log_file((), out / name, name.parent)
            digest = digest_of(out / RESULT_FILE, out)
        finally:
            tracker.end((), status)
            tracker.seal(digest)
            is_whole = (
                tracker.close(_HURRIED_SECONDS) if status == "interrupted" else tracker.close()
            )
        if not is_whole:  # the page is without it, and so stays true once the run is sent
            result.notices.append(untracked_notice(tracker.problem))
            with suppress(OSError):  # the run has ended all the same
                result.write(out)

    # These tell the tracker, and keep for `seatrial sync` what only a child run would hold.

    def _start(self, path: RunPath) -> None:
        self._children.setdefault(path, ChildRun(path=path, began=time.time()))
        self._tracker.start(path)

    def _describe(self, path: RunPath, params: Mapping[str, object], tags: dict[str, str]) -> None:
        if child := self._children.get(path):
            child.params.update({key: str(value) for key, value in redacted(dict(params)).items()})
            child.tags.update(redacted(tags))
        self._tracker.describe(path, params, tags)

    def _log_figures(
        self, path: RunPath, metrics: Mapping[str, float], basis: Mapping[str, Basis]
    ) -> None:
        if child := self._children.get(path):
            child.metrics.update(metrics)
            child.basis.update(basis)
        self._tracker.log_figures(path, metrics, basis)

    def _end(self, path: RunPath, status: Status) -> None:
        self._tracker.end(path, status)
        if child := self._children.pop(path, None):
            child.status, child.ended = status, time.time()
            child.append_to(self.request.out)

    @property
    def _open_runs(self) -> set[RunPath]:
        """The trial's run has every figure too, so that trials compare side by side."""
        return {(), self._path}

    def _settings(self, stage: Stage | None) -> dict[str, object]:
        chosen = {key: choice.value for key, choice in self._result.choices.items()}
        undecided = {"train.global_batch": None} if self.request.pilots_choose_batch else {}
        return params_of(stage, self.spec.settings | undecided | chosen)


@contextmanager
def open_logbook(request: Request, trial_id: str) -> Iterator[Logbook]:
    tracker = Tracker(request.spec.home, request.spec.experiment, trial_id)
    log = Logbook(request, tracker, ProgressDisplay())
    try:
        with naming_full_disk(request.out, request.spec.home):
            log.open()
            yield log
    except Diverged as error:
        log.close("diverged", message_of(error))
        raise
    except Exception as error:
        known = isinstance(error, SeatrialError | OSError)
        log.close("failed", message_of(error) if known else f"{type(error).__name__}: {error}")
        raise
    except BaseException:
        log.close("interrupted", None)
        raise
    log.close("ok", None)
