"""The trial's flow, and each stage as a Prefect task that enters its findings in the logbook."""

from functools import partial
from pathlib import Path

from seatrial.backends.profiles import DeviceProfile
from seatrial.core.updates import Notice
from seatrial.flows.logbook import Logbook, open_logbook
from seatrial.flows.orchestration import flow, task
from seatrial.stages.data.stage import PreparedData
from seatrial.stages.pilot.stage import Pilots
from seatrial.stages.plan.stage import Planned
from seatrial.stages.scaling.law import Law
from seatrial.stages.scaling.stage import run_sweep
from seatrial.stages.speedup import measure_speedup
from seatrial.stages.train.setup import Setup
from seatrial.stages.train.stage import train_model
from seatrial.trial.baseline import check_initial_weights
from seatrial.trial.inputs import training_setup
from seatrial.trial.planning import layout_choices, plan_trial, why_no_plan
from seatrial.trial.recipe import Recipe, forecast_errors, settle
from seatrial.trial.spec import Request
from seatrial.trial.standard import beside_published, workload_findings
from seatrial.trial.steps import (
    against_plan,
    final_exam,
    keeping_findings,
    model_audit,
    pass_gate,
    pass_screen,
    pilot_trial,
    posttrain_trial,
    training_exam_audit,
    trial_data,
    trial_doctor,
    trial_job,
    trial_screen,
)


@flow(name="seatrial", run_name="{request.out.name}")
def trial(request: Request, trial_id: str) -> None:
    """The logbook writes the result and the report, however the trial ends."""
    stages = request.stages
    with open_logbook(request, trial_id) as log:
        model = recipe = None
        log.record(workload_findings(request, log.sink))
        if "screen" in stages:
            screen_task(log)
        device = doctor_task(log) if "doctor" in stages else None
        data = data_task(log) if "data" in stages else None
        if data and request.trains:
            setup = training_setup(request.spec, data, device)
            law = scaling_task(log, setup) if "scaling" in stages else None
            pilots = pilot_task(log, setup, law) if "pilot" in stages else None
            recipe = forecast_task(log, setup, law, pilots)
            setup = recipe.applied_to(setup)
            plan = plan_task(log, setup, recipe) if "plan" in stages else None
            model = train_task(log, setup, recipe, plan) if "train" in stages else None
            if "speedup" in stages:
                speedup_task(log, setup, recipe)
        if "posttrain" in stages:
            model, recipe = posttrain_task(log, model, device), None
        if "eval" in stages:
            evaluate_task(log, model, recipe)


@task(name="screen")
def screen_task(log: Logbook) -> None:
    with log.stage("screen") as out:
        log.record(found := trial_screen(log.request, out, log.sink))
        pass_screen(log.request, found)


@task(name="doctor")
def doctor_task(log: Logbook) -> DeviceProfile:
    with log.stage("doctor") as out:
        report = trial_doctor(log.request, out, log.sink)
        log.record(report.findings)
    return report.profile


@task(name="data")
def data_task(log: Logbook) -> PreparedData:
    with log.stage("data") as out:
        prepared = trial_data(log.request, out, log.sink)
        log.record(prepared.findings)
    return prepared


@task(name="scaling")
def scaling_task(log: Logbook, setup: Setup) -> Law:
    with log.stage("scaling") as out:
        sweep = run_sweep(log.spec.scaling, setup, log.spec.store, out, log.sink)
        log.record(sweep.findings)
    return sweep.law


@task(name="pilot")
def pilot_task(log: Logbook, setup: Setup, law: Law | None) -> Pilots:
    with log.stage("pilot") as out:
        pilots = pilot_trial(log.request, setup, law, out, log.sink)
        log.record(pilots.findings)
        pass_gate(log.request, pilots, log.sink)
    return pilots


@task(name="forecast")
def forecast_task(log: Logbook, setup: Setup, law: Law | None, pilots: Pilots | None) -> Recipe:
    recipe, findings = settle(log.request, setup, law, pilots, log.sink)
    log.record_choices(recipe.choices)
    log.record(findings)
    return recipe


@task(name="plan")
def plan_task(log: Logbook, setup: Setup, recipe: Recipe) -> Planned | None:
    if reason := why_no_plan(log.spec, setup):
        log.sink(Notice(reason))
        return None
    with log.stage("plan") as out:
        planned = plan_trial(log.request, setup, recipe.shape, recipe.steps, out, log.sink)
        log.record(planned.findings)
    log.record_choices(layout_choices(log.request, planned.best))
    return planned


@task(name="train")
def train_task(log: Logbook, setup: Setup, recipe: Recipe, planned: Planned | None) -> Path | None:
    with log.stage("train") as out:
        log.record(model_audit("train.init", log.spec.train.init, out, log.sink))
        log.record(training_exam_audit(log.request, out, log.sink))
        log.record_settings({"train.micro_batch": setup.train.micro_batch})
        job = trial_job(log.request, setup, recipe, planned, out)
        spec, ready = log.spec, partial(check_initial_weights, log.request, job.fingerprint)
        with keeping_findings(log.request, job, out, log.sink, log.record):
            findings = train_model(
                job, spec.cluster, out, log.sink, spec.energy, spec.projection, ready
            )
        log.record(findings)
    log.record(forecast_errors(recipe, findings))
    log.record(against_plan(log.spec, job, planned, findings))
    device = findings.environment.get("device", "")
    log.record(beside_published(log.request, device, job.precision, job.layout.ranks, log.sink))
    return findings.files.get("train/model")


@task(name="posttrain")
def posttrain_task(log: Logbook, trained: Path | None, device: DeviceProfile | None) -> Path:
    with log.stage("posttrain") as out:
        log.record(model_audit("posttrain.model", log.spec.posttrain.model, out, log.sink))
        return posttrain_trial(log.request, trained, device, out, log.sink, log.record)


@task(name="speedup")
def speedup_task(log: Logbook, setup: Setup, recipe: Recipe) -> None:
    with log.stage("speedup") as out:
        log.record(measure_speedup(log.spec.speedup, setup, recipe.shape, recipe.lr, out, log.sink))


@task(name="evaluate")
def evaluate_task(log: Logbook, trained: Path | None, recipe: Recipe | None) -> None:
    with log.stage("eval") as out:
        if not log.spec.eval.endpoint:
            log.record(model_audit("eval.model", log.spec.eval.model, out, log.sink))
        findings = final_exam(log.request, trained, out, log.sink)
        log.record(findings)
    if recipe and not log.spec.eval.model:  # the forecast was of the trial's own model
        log.record(forecast_errors(recipe, findings))
