"""One command: checks every request, then runs each under a shared Prefect server."""

import importlib
import logging
import os
import subprocess
import tempfile
import time
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import get_args

from seatrial.core.errors import BadInput, RunFailed, SeatrialError
from seatrial.core.installed import is_installed
from seatrial.core.lifeline import REQUEST_VARIABLE, start_tethered, stop_tethered, tethered
from seatrial.core.messages import tr
from seatrial.core.results import RESULT_FILE, Result
from seatrial.flows.comparison import baselines_of, judge_trial, rank, worst_status
from seatrial.flows.disks import logging_to, naming_full_disk
from seatrial.flows.orchestration import has_prefect, orchestrated, without_prefect
from seatrial.flows.servers import prefect_server, users_prefect_url
from seatrial.flows.workloads import with_departures
from seatrial.launch.nodes import kept_warm
from seatrial.report.summary import REPORT_FILE, print_summary
from seatrial.report.terminal import say
from seatrial.stages.screen.record import outcome_in
from seatrial.stages.verdict.comparable import check_baselines
from seatrial.stages.verdict.evidence import busy, flaw_of
from seatrial.stages.verdict.reference import is_reference
from seatrial.stages.verdict.reliability import unsound_devices
from seatrial.stages.verdict.runs import ImportedRun, runs_in
from seatrial.trial.baseline import check_against_baseline
from seatrial.trial.folder import LOG_FILE, finished_result, open_run_folder
from seatrial.trial.recipe import with_leaders_recipe, with_recipe, with_workload_of
from seatrial.trial.sizing import sized
from seatrial.trial.spec import Request, Stage

_CLOSING_SECONDS = 30


def run_requests(requests: Sequence[Request]) -> int:
    """Returns the worst exit status. A job of a multirun that fails does not stop the others."""
    with _launchers_heard(), naming_full_disk(requests[0].out, requests[0].spec.home):
        return _run_and_judge(requests)


def _run_and_judge(requests: Sequence[Request]) -> int:
    leaders = check_requests(requests)
    followers = [request for request in requests if request.follows]
    with ExitStack() as stack:
        session = _Session(stack, len(requests))
        statuses = session.run(leaders)
        statuses += session.run([checked(with_leaders_recipe(request)) for request in followers])
    ended = [request for request in requests if (request.out / RESULT_FILE).exists()]
    if len(ended) > 1:
        try:
            runs = {" ".join(one.varied): runs_in(one.out)[0] for one in ended}
            rank(runs, ended[0].spec.compare)
        except SeatrialError as error:  # the verdicts must still be given
            say("seatrial: {}", error)
            statuses.append(error.exit_status)
    for one in (one for one in ended if one.baseline and one.out not in session.refused):
        statuses.append(judge_trial(one, one.out / LOG_FILE if one.out in session.ran else None))
    return worst_status(statuses)


def check_requests(requests: Sequence[Request]) -> list[tuple[Request, Result | None]]:
    """Checks every request. Returns those that do not wait for another job's recipe."""
    pairs = [checked(request, may_have_ended=not request.follows) for request in requests]
    return [pair for pair in pairs if not pair[0].follows]


def run_one(request: Request) -> int:
    """A job of a parallel multirun, which its parent has checked and will show."""
    with _launchers_heard(), naming_full_disk(request.out, request.spec.home), ExitStack() as stack:
        if not users_prefect_url():  # the parent's server, if it has one
            stack.enter_context(without_prefect())
        _keep_warm(request, stack, with_agent=True)
        return run_trial(request)


@contextmanager
def services_for(request: Request) -> Iterator[None]:
    """What `run_trial` needs, for a flow that runs several trials of its own."""
    with _launchers_heard(), ExitStack() as stack:
        _start_services(request, stack, with_agent=True)
        yield


class _Saying(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say("{}", record.getMessage() if record.args else record.msg)


@contextmanager
def _launchers_heard() -> Iterator[None]:
    """What `launch` logs is meant for the user, such as why a job is pending."""
    logger, handler = logging.getLogger("seatrial.launch"), _Saying(logging.WARNING)
    propagates, logger.propagate = logger.propagate, False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = propagates


class _Session:
    """Starts the servers when the first job needs them."""

    def __init__(self, stack: ExitStack, jobs: int) -> None:
        self._stack, self._jobs = stack, jobs
        self._begun, self._is_served = 0, False
        self.ran: set[Path] = set()
        self.refused: set[Path] = set()

    def run(self, pairs: Sequence[tuple[Request, Result | None]]) -> list[int]:
        pending = [request for request, result in pairs if result is None]
        self.ran |= {request.out for request in pending}
        is_parallel = len(pending) > 1 and pending[0].spec.multirun.parallel > 1
        if pending and not self._is_served:
            _start_services(pending[0], self._stack, with_agent=not is_parallel)
            self._is_served = True
        done = run_in_children(pending) if is_parallel else {}
        statuses = []
        for request, result in pairs:
            self._begun += 1
            if request.varied:
                say("Job {} of {}: {}", self._begun, self._jobs, " ".join(request.varied))
            if result:
                say("The run in {} has already ended. For a new one, change out.", request.out)
                _draw_missing_page(request, result)
                statuses.append(int(result.status != "ok"))
            else:
                statuses.append(done[request.out] if is_parallel else run_trial(request))
            if statuses[-1] == BadInput.exit_status:
                self.refused.add(request.out)
            elif (request.out / RESULT_FILE).exists():
                print_summary(result := Result.read(request.out), request.out)
                statuses[-1] = statuses[-1] or int(outcome_in(result) == "fail")
        return statuses


def checked(request: Request, may_have_ended: bool = True) -> tuple[Request, Result | None]:
    """The request with its recipe, and its result if it has ended before."""
    spec = request.spec
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # there is no log file for them yet
        request = sized(request)
        baselines = baselines_of(request) if spec.compare.baseline else []
        if baselines:
            check_baselines(baselines)
            if isinstance(log := baselines[0], ImportedRun):
                request = with_workload_of(request, log)
            elif is_reference(baselines[0]):  # the twin is its recipe
                request = request.with_spec(compare=spec.compare.model_copy(update={"judge": ()}))
            elif request.trains and not spec.recipe:
                request = request.with_spec(recipe=baselines[0].folder)
        request = with_departures(with_recipe(request))
        if baselines:
            seed = request.spec.seed
            own = next((run for run in baselines if run.settings.get("seed") == seed), baselines[0])
            request = request.model_copy(update={"baseline_folder": own.folder})
        check_against_baseline(request)
        is_timed = request.spec.compare.judge
        if doubt := is_timed and flaw_of("baseline", baselines, busy, unsound_devices):
            say("This run's speed cannot pass. {}", doubt)
        return request, finished_result(request) if may_have_ended else None


def _draw_missing_page(request: Request, result: Result) -> None:
    """A full disk may have taken the result, and then not the page."""
    if request.spec.report.enabled and not (request.out / REPORT_FILE).exists():
        from seatrial.report.page import write_page

        write_page(result, request.out, request.spec.report.language)


def _start_services(request: Request, stack: ExitStack, with_agent: bool) -> None:
    # A temporary server would take longer to start than one stage often takes to run.
    if request.command in get_args(Stage) and not users_prefect_url():
        stack.enter_context(without_prefect())
    services = {"Prefect": has_prefect(), "MLflow": is_installed("mlflow")}
    if names := [name for name, is_here in services.items() if is_here]:
        say("Starting {}.", tr(" and ").join(names))
    if not services["MLflow"]:
        say("MLflow is not installed. To track a run, use `seatrial sync` where it is.")
    _keep_warm(request, stack, with_agent)
    if services["Prefect"]:
        stack.enter_context(prefect_server(request.spec.home, meanwhile=_import_flow))


def _import_flow() -> None:
    for module in ("seatrial.flows.trial", "prefect.flow_engine", "prefect.task_engine"):
        importlib.import_module(module)


def _keep_warm(request: Request, stack: ExitStack, with_agent: bool) -> None:
    spec = request.spec
    stack.enter_context(logging_to(spec.home / LOG_FILE))
    stack.enter_context(kept_warm(*[spec.cluster] * (with_agent and request.stages != ("data",))))


def run_trial(request: Request) -> int:
    from seatrial.flows.trial import trial

    with open_run_folder(request) as trial_id, logging_to(request.out / LOG_FILE):
        say("Writing to {}", request.out)
        try:
            with naming_full_disk(request.out, request.spec.home), orchestrated(trial_id):
                trial(request, trial_id)
        except SeatrialError as error:
            say("seatrial: {}", error)
            return error.exit_status
        except Exception as error:
            with suppress(OSError):
                traceback.print_exc()
            say("seatrial: {}: {}\nSee {}.", type(error).__name__, error, request.out / LOG_FILE)
            return RunFailed.exit_status
        except KeyboardInterrupt:
            say("To carry on: {}", request.resume_command)
            raise
    return 0


def run_in_children(requests: Sequence[Request]) -> dict[Path, int]:
    """Each job's exit status, by its folder."""
    spec, waiting = requests[0].spec, list(requests)
    running: dict[subprocess.Popen[bytes], tuple[Request, Path]] = {}
    statuses = {}
    with tempfile.TemporaryDirectory(prefix="seatrial-") as logs:
        try:
            while waiting or running:
                while waiting and len(running) < spec.multirun.parallel:
                    request, log = waiting.pop(0), Path(logs, str(len(waiting)))
                    say("Starting {} in {}", " ".join(request.varied), request.out)
                    # Not as arguments, where a password would show in `ps`.
                    environment = os.environ | {REQUEST_VARIABLE: request.model_dump_json()}
                    child = start_tethered(tethered("seatrial", "run"), environment, log)
                    running[child] = request, log
                time.sleep(0.2)
                for child in [child for child in running if child.poll() is not None]:
                    request, log = running.pop(child)
                    stop_tethered([child], grace_seconds=0)
                    statuses[request.out] = child.returncode if child.returncode >= 0 else 1
                    error = log.read_text(errors="replace").partition("seatrial: ")[2].strip()
                    say("{} has ended. {}", " ".join(request.varied), error)
        except KeyboardInterrupt:
            say("To carry on: {}", requests[0].resume_command)
            raise
        finally:
            stop_tethered(list(running), spec.launcher.stop_seconds + _CLOSING_SECONDS)
    return statuses
