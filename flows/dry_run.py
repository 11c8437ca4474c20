"""`seatrial plan`, and `seatrial scaling` on a table. They train nothing and start no server."""

import sys
from collections.abc import Sequence

from seatrial.core.errors import BadInput
from seatrial.core.messages import localized, message_of
from seatrial.core.results import CONFIG_FILE, RESULT_FILE, Findings, Result, now
from seatrial.core.updates import Notice, Sink, Update
from seatrial.core.writing import check_writable, write_atomically
from seatrial.flows.disks import naming_full_disk
from seatrial.flows.workloads import with_departures
from seatrial.report.plans import print_comparison, print_plan
from seatrial.report.summary import print_summary
from seatrial.report.terminal import say
from seatrial.stages.plan.predictions import predict_table
from seatrial.stages.plan.stage import NothingFits
from seatrial.stages.scaling.stage import fit_table
from seatrial.stages.train.failures import check_failures
from seatrial.stages.verdict.runs import Run
from seatrial.trial.inputs import vocab_of
from seatrial.trial.planning import dry_run
from seatrial.trial.recipe import with_recipe
from seatrial.trial.sizing import sized
from seatrial.trial.spec import Request
from seatrial.trial.standard import workload_findings
from seatrial.trial.steps import profile_to_plan_for


def run_plans(requests: Sequence[Request]) -> int:
    """Several end with their comparison."""
    status = max(map(run_plan, requests))
    if len(requests) > 1:
        print_comparison([(Result.read(one.out), one.out) for one in requests])
    return status


def run_plan(request: Request) -> int:
    with naming_full_disk(request.out, request.spec.home):
        return _plan(request)


def _plan(request: Request) -> int:
    check_failures(request.spec.projection)
    profile, runs = None, _calibrating_runs(request)
    if request.spec.workload.name and not request.spec.plan.runs:
        request = sized(request, profile := profile_to_plan_for(request.spec, say))
    request = with_departures(with_recipe(request))
    spec, out = request.spec, request.out
    notices, sink = _begin(request, "plan")
    error = None
    try:
        if spec.plan.runs:
            findings = predict_table(
                spec.plan.runs, spec.plan.usable_memory, out / "plan", sink, spec.plan.strict
            )
        else:
            hidden = spec.model.hidden or spec.scaling.candidates[0]
            vocab, profile = vocab_of(spec), profile or profile_to_plan_for(spec, say)
            findings = dry_run(request, hidden, vocab, profile, out / "plan", sink, runs)
            findings |= workload_findings(request, sink)
    except NothingFits as failure:
        findings, error = failure.findings, message_of(failure)
    device = findings.environment.get("plan_device")
    device = f"{device}, planned" if device else "no device"
    result = _publish(request, findings, device, notices, error)
    if error:
        print(localized("seatrial: {}", error), file=sys.stderr)
        return NothingFits.exit_status
    print_plan(result, out)
    print_summary(result, out)
    return 0


def _calibrating_runs(request: Request) -> list[Run]:
    """A plan's own model and batch say nothing of a log's, so only `log` keys fill its gaps."""
    if not (names := request.spec.calibration.runs):
        return []
    from seatrial.flows.comparison import find_runs
    from seatrial.flows.importing import Importer

    spec = request.spec
    return find_runs(names, spec.home, Importer(spec))


def run_fit(request: Request) -> int:
    spec, (notices, sink) = request.spec, _begin(request, "fit")
    budget = spec.train.budget_flops if request.user_set("train.budget_flops") else None
    with naming_full_disk(request.out):
        fit = fit_table(spec.scaling, budget, request.out / "scaling", sink, is_alone=True)
        result = _publish(request, fit.findings, "a table of runs", notices, None)
    print_summary(result, request.out)
    return 0


def _begin(request: Request, what: str) -> tuple[list[str], Sink]:
    """Gives a sink, and the list that its notices go to."""
    out, notices = request.out, []
    check_writable(out, "out")
    if (out / RESULT_FILE).exists():
        before = Result.read(out)
        if (
            not before.command.startswith(f"seatrial {request.command}")
            or "corpus" in before.environment
        ):
            raise BadInput(
                "out={} holds a run that a {} would overwrite. Choose another out.", out, what
            )

    def sink(update: Update) -> None:
        if isinstance(update, Notice):
            notices.append(update.text)

    return notices, sink


def _publish(
    request: Request, findings: Findings, device: str, notices: list[str], error: str | None
) -> Result:
    result = Result(
        status="failed" if error else "ok",
        error=error,
        stopped_in=request.command if error else None,
        command=request.command_line,
        environment={"date": now(), "device": device, **findings.environment},
        metrics=findings.metrics,
        basis=findings.basis,
        files={name: str(file.relative_to(request.out)) for name, file in findings.files.items()},
        notices=notices,
    )
    result.write(request.out)
    write_atomically(request.out / CONFIG_FILE, request.spec.to_yaml())
    if request.spec.report.enabled:
        from seatrial.report.page import write_page

        write_page(result, request.out, request.spec.report.language)
    return result
