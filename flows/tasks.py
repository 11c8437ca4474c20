"""Each stage as a Prefect task, which hands it a sink and enters its findings in the logbook."""

from pathlib import Path

from prefect import task
from prefect.cache_policies import NO_CACHE

from seatrial.core.devices import DeviceProfile
from seatrial.core.event_files import attempts_in
from seatrial.core.results import RECIPE_FILE, Findings, Result
from seatrial.core.updates import Notice
from seatrial.flows.logbook import Logbook
from seatrial.stages.data.stage import PreparedData, prepare_data, prepared_before
from seatrial.stages.doctor.profile import home_profile_file
from seatrial.stages.doctor.stage import examine
from seatrial.stages.drill.stage import drill_findings, under_drill
from seatrial.stages.emulation import labelled
from seatrial.stages.evaluate import stage as exam
from seatrial.stages.evaluate.models import find_model
from seatrial.stages.pilot.gate import objection, stop
from seatrial.stages.pilot.stage import Brief, Pilots, run_pilots
from seatrial.stages.plan.estimate import Estimate
from seatrial.stages.plan.stage import as_training, plan_errors
from seatrial.stages.posttrain import stage as post
from seatrial.stages.scaling.law import Law
from seatrial.stages.scaling.stage import run_sweep
from seatrial.stages.speedup.stage import measure_speedup
from seatrial.stages.train.setup import Setup, as_piloted, precision_for
from seatrial.stages.train.stage import findings_so_far, full_job, train_model
from seatrial.stages.trial.planning import (
    as_planned,
    emulated_estimate,
    layout_choices,
    plan_trial,
    trial_profile,
)
from seatrial.stages.trial.preflight import doctor_ranks
from seatrial.stages.trial.recipe import Recipe, decide, freeze, full_shape, hindsight

# Prefect's cache keys miss changed code and changed files. The store does the caching.
_task = task(cache_policy=NO_CACHE, persist_result=False)


@_task
def doctor(log: Logbook) -> DeviceProfile:
    spec, is_whole = log.spec, log.request.command == "doctor"
    with log.stage("doctor") as out:
        precision = None if is_whole else precision_for(spec.train, spec.cluster)
        ranks = doctor_ranks(log.request)
        checkup = examine(spec.doctor, spec.cluster, ranks, out, log.sink, precision)
        log.record(checkup.findings)
    if is_whole:  # a trial's brief one must not replace it
        checkup.profile.write(home_profile_file(spec.home, spec.backend.name))
    return checkup.profile


@_task
def data(log: Logbook) -> PreparedData:
    with log.stage("data") as out:
        spec, has_trained = log.spec, attempts_in(out.parent / "train")
        before = prepared_before(spec.data, spec.store, out, log.sink) if has_trained else None
        prepared = before or prepare_data(
            spec.data, spec.store, out, log.sink, spec.exam_probes(), spec.launcher
        )
        log.record(prepared.findings)
        theirs = spec.recipe and Result.read(spec.recipe).environment.get("data_hash")
        if theirs and theirs != prepared.account.tokens_hash:
            text = "The data is not the recipe's, so the two runs cannot be compared."
            log.sink(Notice(text, is_urgent=True))
    return prepared


@_task
def scaling(log: Logbook, setup: Setup) -> Law:
    with log.stage("scaling") as out:
        sweep = run_sweep(log.spec.scaling, setup, log.spec.store, out, log.sink)
        log.record(sweep.findings)
    return sweep.law


@_task
def pilot(log: Logbook, setup: Setup, law: Law | None) -> Pilots:
    request, spec = log.request, log.spec
    with log.stage("pilot") as out:
        shape = full_shape(log.request, setup, law)
        corpus = (spec.data, spec.exam_probes() if request.arms else ())
        brief = Brief(law, request.pilots_choose_batch, request.arms, corpus)
        pilots = run_pilots(
            spec.pilot, spec.scaling, setup, shape, spec.store, out, log.sink, brief
        )
        log.record(pilots.findings)
        if reason := objection(spec.pilot, pilots.best, pilots.checks):
            has_begun = (request.out / RECIPE_FILE).exists()
            is_anothers_law = spec.scaling.table and pilots.best
            if spec.pilot.gate and "train" in request.stages and not (has_begun or is_anothers_law):
                raise stop(reason, pilots.best)
            log.sink(Notice(reason, is_urgent=True))
    return pilots


@_task
def forecast(log: Logbook, setup: Setup, law: Law | None, pilots: Pilots | None) -> Recipe:
    recipe = decide(log.request, setup, law, pilots, log.sink)
    if "train" in log.request.stages:
        recipe = freeze(recipe, log.request.out / RECIPE_FILE)
        log.record(Findings(files={"train/recipe": log.request.out / RECIPE_FILE}))
    if "speedup" not in log.request.stages:  # its runs have lengths and layouts of their own
        log.record_choices(recipe.choices)
    log.record(recipe.forecast)
    log.adopt(as_piloted(setup.train, setup.layout, recipe.global_batch, recipe.mix))
    return recipe


@_task
def plan(log: Logbook, setup: Setup, recipe: Recipe) -> Estimate | None:
    if not (log.spec.plan.choose or trial_profile(setup)):
        log.sink(Notice("There was no plan, since this device has no profile. Run the doctor."))
        return None
    with log.stage("plan") as out:
        planned = plan_trial(log.request, setup, recipe.shape, recipe.steps, out, log.sink)
        log.record(planned.findings)
    if log.spec.plan.choose:
        log.record_choices(layout_choices(log.request, planned.best))
    return planned.best


@_task
def train(log: Logbook, setup: Setup, recipe: Recipe, planned: Estimate | None) -> Path:
    spec, is_drill = log.spec, log.request.command == "drill"
    setup = as_planned(setup, planned) if planned and spec.plan.choose else setup
    with log.stage("train") as out:
        job = full_job(
            setup, recipe.shape, recipe.steps, recipe.lr, spec.checkpoint, out, spec.faults
        )
        job = under_drill(job, spec.drill, out) if is_drill else job
        try:
            findings = train_model(job, setup.cluster, out, log.sink, spec.energy, spec.projection)
        except BaseException:
            log.record(labelled(findings_so_far(job, out), setup.cluster))
            raise
        finally:
            if is_drill:
                log.record(labelled(drill_findings(job, spec.drill, out, log.sink), setup.cluster))
        log.record(findings)
    log.record(hindsight(recipe, findings))
    if setup.cluster.capabilities.emulates:
        log.record(as_training(emulated_estimate(spec, job.shape, job.layout, job.micro_batch)))
    elif planned:
        log.record(plan_errors(planned, findings))
    return findings.files["train/model"]


@_task
def posttrain(log: Logbook, trained: Path | None, device: DeviceProfile | None) -> Path:
    spec, own = log.spec, log.spec.posttrain
    with log.stage("posttrain") as out:
        start = post.starting_model(own) if own.model or not trained else trained
        given = (spec.site(device), start, spec.store, out, log.sink, log.record, spec.data.seed)
        model = post.posttrain(own, *given).model
        if log.request.examines_posttraining and model != start:
            asked, ranks = (
                exam.load_exam(spec.eval, spec.store, spec.data.seed),
                spec.parallel.ranks,
            )
            for when, one in (("before", start), ("after", model)):
                # The model may have had no chat template before.
                plain = spec.eval.model_copy(update={"chat": False, "graph": None, "model": None})
                found = exam.evaluate(plain, asked, one, spec.cluster, out / when, log.sink, ranks)
                log.record(found.within("eval/", f"posttrain/{when}/"))
    return model


@_task
def speedup(log: Logbook, setup: Setup, recipe: Recipe) -> None:
    with log.stage("speedup") as out:
        log.record(measure_speedup(log.spec.speedup, setup, recipe.shape, recipe.lr, out, log.sink))


@_task
def evaluate(log: Logbook, trained: Path | None, recipe: Recipe | None) -> None:
    spec = log.spec
    with log.stage("eval") as out:
        asked = exam.load_exam(spec.eval, spec.store, spec.data.seed)
        model = find_model(spec.eval.model or str(trained), spec.eval.step)
        ranks = spec.parallel.ranks
        log.record(
            found := exam.evaluate(spec.eval, asked, model, spec.cluster, out, log.sink, ranks)
        )
    if recipe and not spec.eval.model:
        log.record(hindsight(recipe, found))
