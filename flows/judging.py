"""The verdict that ends a trial which has a baseline."""

from pathlib import Path

from seatrial.core.errors import RunFailed, SeatrialError
from seatrial.core.results import Status
from seatrial.flows.comparison import find_runs, publish
from seatrial.report.summary import REPORT_FILE
from seatrial.report.terminal import noise_to, say
from seatrial.report.verdict import print_verdict
from seatrial.stages.trial.claim import CLAIM_FILE, Claim
from seatrial.stages.trial.spec import Request
from seatrial.stages.verdict.record import VERDICT_FILE, VERDICT_FOLDER, Verdict
from seatrial.stages.verdict.runs import runs_in
from seatrial.stages.verdict.stage import judge


def judge_trial(request: Request, log: Path | None) -> int:
    """Returns the exit status. A trial that has just run has a `log`, and MLflow is told."""
    spec = request.spec
    try:
        baselines, (run,) = find_runs(str(request.baseline), spec.home), runs_in(request.out)
        # Of a baseline's repeats with several seeds, this run has one.
        same_seed = [one for one in baselines if one.settings["seed"] == run.settings["seed"]]
        verdict = judge(same_seed or baselines, [run], spec.compare)
    except SeatrialError as error:
        say(f"seatrial: {error}")
        return RunFailed.exit_status if request.follows else error.exit_status
    print_verdict(verdict, publish(verdict, request.out / VERDICT_FOLDER, spec.report.language))
    if spec.report.enabled:  # its first answer rests on the verdict
        from seatrial.report.page import write_page

        write_page(run.result, request.out, spec.report.language)
    if log:
        with noise_to(log):
            _track(request, verdict, run.result.status)
    return verdict.exit_status


def _track(request: Request, verdict: Verdict, status: Status) -> None:
    from seatrial.tracking.tracker import Tracker

    out, claim = request.out, Claim.model_validate_json((request.out / CLAIM_FILE).read_bytes())
    tracker = Tracker(request.spec.home, request.spec.experiment, claim.id)
    tracker.open(out.name)
    tracker.describe((), {}, {"seatrial.verdict": verdict.verdict})
    for name in (REPORT_FILE, *(f"{VERDICT_FOLDER}/{one}" for one in (REPORT_FILE, VERDICT_FILE))):
        if (out / name).exists():
            tracker.log_file((), out / name, Path(name).parent)
    tracker.end((), status)
    tracker.close(0)
