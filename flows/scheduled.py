"""The flows that deployments run. Each takes Hydra overrides."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from prefect import flow
from prefect.artifacts import create_markdown_artifact

from seatrial.compose import compose, requests_for
from seatrial.core.errors import RunFailed, SeatrialError
from seatrial.core.results import RESULT_FILE, Result
from seatrial.core.secrets import redact
from seatrial.core.writing import write_atomically
from seatrial.flows import NO_TELEMETRY
from seatrial.flows.orchestration import tell_prefect
from seatrial.flows.session import run_requests
from seatrial.flows.webhook import notify
from seatrial.report.screen import screen_headline
from seatrial.report.verdict import markdown_summary
from seatrial.stages.screen.record import Screen, outcome_in
from seatrial.stages.verdict.evidence import busy, flaw_of
from seatrial.stages.verdict.record import Verdict
from seatrial.stages.verdict.reliability import unsound_devices
from seatrial.stages.verdict.runs import runs_in
from seatrial.trial.spec import Request

_PIN_FILE, _LAST_SCREEN_FILE = "nightly-baseline", "last-screen"


@flow(name="seatrial-nightly", persist_result=False)
def nightly(overrides: list[str] | None = None) -> None:
    """A trial, judged against `compare.baseline`, or else against the first night's."""
    overrides = list(overrides or [])
    with _failures_told("nightly"):
        spec = compose(overrides)
        pin = spec.home / _PIN_FILE
        if not spec.compare.baseline and pin.exists():
            overrides.append(f"compare.baseline={pin.read_text('utf-8').strip()}")
        (request,) = requests_for("run", overrides)
        status = run_requests([request])
    _report("nightly", [request], status)
    # Every later night would be inconclusive against such a run.
    if not request.baseline and not flaw_of("night", runs_in(request.out), busy, unsound_devices):
        write_atomically(pin, f"{request.out}\n")


@flow(name="seatrial-weekly", persist_result=False)
def weekly(overrides: list[str] | None = None) -> None:
    """A multirun."""
    with _failures_told("weekly"):
        requests = requests_for("run", overrides or [], multirun=True)
        status = run_requests(requests)
    _report("weekly", requests, status)


@flow(name="seatrial-screen", persist_result=False)
def screen(overrides: list[str] | None = None) -> None:
    """A screen, which shows what has changed since the last one."""
    overrides = list(overrides or [])
    with _failures_told("screen"):
        spec = compose(overrides)
        pin = spec.home / _LAST_SCREEN_FILE
        last = pin.read_text("utf-8").strip() if pin.exists() else None
        if last and not spec.screen.previous and Path(last, RESULT_FILE).exists():
            overrides.append(f"screen.previous={last}")
        (request,) = requests_for("screen", overrides)
        status = run_requests([request])
    if (request.out / RESULT_FILE).exists() and outcome_in(Result.read(request.out)):
        write_atomically(pin, f"{request.out}\n")
    _report("screen", [request], status)


@contextmanager
def _failures_told(name: str) -> Iterator[None]:
    """Sends the webhook any failure that leaves no result to report."""
    for variable, value in NO_TELEMETRY.items():  # a work pool's job has not been through our CLI
        os.environ.setdefault(variable, value)
    try:
        yield
    except Exception as error:
        status = error.exit_status if isinstance(error, SeatrialError) else RunFailed.exit_status
        notify(redact(f"seatrial {name}: {error}"), status, [], [])
        raise


def _report(name: str, requests: Sequence[Request], status: int) -> None:
    """An inconclusive verdict is reported, and fails nothing."""
    results = {
        one.out: Result.read(one.out) for one in requests if (one.out / RESULT_FILE).exists()
    }
    verdicts = {out: verdict for out in results if (verdict := Verdict.of_run(out))}
    problems = [verdict.headline for verdict in verdicts.values() if verdict.verdict != "pass"]
    problems += [
        screen_headline(Screen.of_run(out))
        for out, result in results.items()
        if outcome_in(result) in ("fail", "suspect")
    ]
    problems += [result.error for result in results.values() if result.error]
    if status and not problems:
        problems.append("The trial could not be compared with its baseline. See the flow's output.")
    passes = [verdict.headline for verdict in verdicts.values()]
    headline = f"seatrial {name}: {next(iter(problems + passes), 'ok')}"
    summary = markdown_summary(headline, results, verdicts)
    tell_prefect(lambda: create_markdown_artifact(summary, key=f"seatrial-{name}"))
    if status or requests[0].spec.schedule.notify == "always":
        notify(headline, status, [str(out) for out in results], list(verdicts.values()))
    if status not in (0, 3):
        raise RunFailed(headline)
