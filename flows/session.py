"""One command: checks every request, then runs each under a shared Prefect server."""

import importlib
import logging
import traceback
import warnings
from collections.abc import Sequence
from contextlib import ExitStack

from seatrial.core.errors import RunFailed, SeatrialError
from seatrial.core.results import RESULT_FILE, Result
from seatrial.flows.prefect_server import prefect_server
from seatrial.report.summary import print_comparison, print_summary
from seatrial.report.terminal import noise_to, say
from seatrial.stages.trial.folder import claimed, finished_result
from seatrial.stages.trial.preflight import check_request
from seatrial.stages.trial.spec import Request

LOG_FILE = "seatrial.log"


def run_requests(requests: Sequence[Request]) -> int:
    """Returns the worst exit status. A job of a multirun that fails does not stop the others."""
    with warnings.catch_warnings(action="ignore"):  # there is no log file for them yet
        for request in requests:
            check_request(request)
        earlier = [finished_result(request) for request in requests]

    statuses = []
    with ExitStack() as stack:
        if None in earlier:
            home = requests[0].spec.home
            stack.enter_context(noise_to(home / LOG_FILE))
            say("Starting Prefect and MLflow.")
            stack.enter_context(prefect_server(home, meanwhile=_import_flow))
        for number, (request, result) in enumerate(zip(requests, earlier, strict=True), 1):
            if request.varied:
                say(f"Job {number} of {len(requests)}: {' '.join(request.varied)}")
            statuses.append(_show_again(request, result) if result else _run(request))
    ended = [request for request in requests if (request.out / RESULT_FILE).exists()]
    if len(ended) > 1:
        print_comparison(
            [(" ".join(request.varied), Result.read(request.out)) for request in ended]
        )
    return max(statuses)


def _import_flow() -> None:
    importlib.import_module("seatrial.flows.trial")


def _show_again(request: Request, result: Result) -> int:
    say(f"The run in {request.out} has already ended. To measure again, choose another out.")
    print_summary(result, request.out)
    return int(result.status != "ok")


def _run(request: Request) -> int:
    from prefect import tags

    from seatrial.flows.prefect_runs import settle, tag_of
    from seatrial.flows.trial import trial

    status = 0
    with claimed(request) as trial_id, noise_to(request.out / LOG_FILE):
        say(f"Writing to {request.out}")
        try:
            with tags(tag_of(trial_id)):
                trial(request, trial_id)
        except SeatrialError as error:
            say(f"seatrial: {error}")
            status = error.exit_status
        except Exception as error:
            traceback.print_exc()
            say(f"seatrial: {type(error).__name__}: {error}\nSee {request.out / LOG_FILE}.")
            status = RunFailed.exit_status
        except KeyboardInterrupt:
            say(f"To carry on: {request.resume_command}")
            raise
        finally:
            try:
                settle(trial_id)
            except Exception:  # the result stands, even if the user's Prefect server has gone
                logging.exception("Prefect's runs could not be settled")
    if status != 2 and (request.out / RESULT_FILE).exists():
        print_summary(Result.read(request.out), request.out)
    return status
