"""Picks from a request what each stage needs, since no stage sees the request."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from seatrial.backends.profiles import DeviceProfile, find_profile, profile_reported_as
from seatrial.backends.registry import find_hardware
from seatrial.core.errors import BadInput, RunFailed
from seatrial.core.events import attempts_in
from seatrial.core.messages import tr
from seatrial.core.results import RECIPE_FILE, Findings, Result
from seatrial.core.updates import Notice, Sink
from seatrial.core.writing import folder_in_one_piece
from seatrial.files.audit import Audit
from seatrial.launch.timing_lock import turn
from seatrial.model.weight_audit import audit_model_folder
from seatrial.stages.data.stage import PreparedData, prepare_data, prepared_before
from seatrial.stages.doctor.profile import chosen_profile, home_profile_file
from seatrial.stages.doctor.stage import DoctorReport, every_device, examine
from seatrial.stages.drill import drill_findings, under_drill
from seatrial.stages.emulation import labelled
from seatrial.stages.evaluate import evaluate, find_model, load_exam
from seatrial.stages.pilot.selection import objection, stop
from seatrial.stages.pilot.stage import Brief, Pilots, run_pilots
from seatrial.stages.plan.stage import Planned, as_training, plan_errors
from seatrial.stages.posttrain.stage import posttrain, starting_model
from seatrial.stages.scaling.law import Law
from seatrial.stages.screen.stage import screen_cluster
from seatrial.stages.train.setup import Setup, precision_for
from seatrial.stages.train.stage import findings_so_far, full_job
from seatrial.training.job import TrainJob
from seatrial.trial.baseline import check_tokens
from seatrial.trial.inputs import doctor_ranks, exam_probes, posttrain_setup
from seatrial.trial.planning import as_planned, emulated_estimate
from seatrial.trial.recipe import Recipe, full_shape
from seatrial.trial.spec import Request, TrialSpec

_ANSWERS = "answers"


def trial_screen(request: Request, out: Path, sink: Sink) -> Findings:
    spec = request.spec
    profile = find_profile(spec.device.name) if spec.device.name else None
    how = (precision_for(spec.train, spec.cluster), out, sink, profile, spec.faults.start_seconds)
    return screen_cluster(spec.screen, spec.cluster, *how)[1]


def pass_screen(request: Request, found: Findings) -> None:
    """Raises if the screen was a gate before other stages, and has failed."""
    if request.command == "screen":
        return
    if found.measured["screen/nodes_failed"]:
        raise RunFailed(
            "Nodes failed the screen: {}. To go on without them, add launcher.exclude={}.",
            found.measured["screen/nodes_failed"],
            found.files["screen/exclude"],
        )
    if found.measured["screen/fabric_faults"]:
        raise RunFailed("The fabric failed the screen. Mend it, or set screen.enabled=false.")


def trial_doctor(request: Request, out: Path, sink: Sink) -> DoctorReport:
    """Runs the doctor. Within a trial it is brief, and leaves the home's profile alone."""
    spec, is_whole = request.spec, request.command == "doctor"
    precision = None if is_whole else precision_for(spec.train, spec.cluster)
    report = examine(spec.doctor, spec.cluster, doctor_ranks(request), out, sink, precision)
    if is_whole:
        report.profile.write(home_profile_file(spec.home, spec.backend.name))
    return report


def profile_to_plan_for(spec: TrialSpec, say: Callable[[str], None]) -> DeviceProfile:
    """The user's profile, the doctor's, or the datasheet's. With none, it measures now."""
    cluster = spec.cluster
    if profile := chosen_profile(spec.device, spec.home, spec.backend.name):
        return profile
    if emulated := cluster.capabilities.emulates:
        return find_profile(emulated)
    if not cluster.is_this_machine:
        raise BadInput("The plan needs a device. Set device=NAME, or run `seatrial doctor` first.")
    if profile := profile_reported_as(find_hardware(spec.backend.name).name):
        return profile
    say("No device is set, so this one is measured first. For another, set device=NAME.")
    with (
        turn(True, lambda: say("Waiting for another trial.")),
        tempfile.TemporaryDirectory() as out,
    ):
        profile = examine(spec.doctor, cluster, every_device(cluster), Path(out)).profile
    profile.write(home_profile_file(spec.home, spec.backend.name))
    return profile


def trial_data(request: Request, out: Path, sink: Sink) -> PreparedData:
    """Prepares the data. A run that has begun to train keeps the data that it began with."""
    spec, has_trained = request.spec, attempts_in(out.parent / "train")
    before = prepared_before(spec.data, spec.store, out, sink) if has_trained else None
    prepared = before or prepare_data(
        spec.data, spec.store, out, sink, exam_probes(spec), spec.launcher
    )
    check_tokens(request, prepared.findings.environment)
    theirs = spec.recipe and Result.read(spec.recipe).environment.get("data_hash")
    if theirs and theirs != prepared.account.tokens_hash:
        text = tr("The data is not the recipe's, so the two runs cannot be compared.")
        sink(Notice(text, is_urgent=True))
    return prepared


def pilot_trial(request: Request, setup: Setup, law: Law | None, out: Path, sink: Sink) -> Pilots:
    spec, shape = request.spec, full_shape(request, setup, law)
    corpus = (spec.data, exam_probes(spec) if request.arms else ())
    brief = Brief(law, request.pilots_choose_batch, request.arms, corpus)
    return run_pilots(spec.pilot, spec.scaling, setup, shape, spec.store, out, sink, brief)


def pass_gate(request: Request, pilots: Pilots, sink: Sink) -> None:
    """Raises if the pilots object and the full run has not begun. Otherwise it only warns."""
    spec = request.spec
    if not (reason := objection(spec.pilot, pilots.best, pilots.checks)):
        return
    has_begun = (request.out / RECIPE_FILE).exists()
    missed_anothers_law = spec.scaling.table and pilots.best
    if spec.pilot.gate and "train" in request.stages and not (has_begun or missed_anothers_law):
        raise stop(reason, pilots.best)
    sink(Notice(reason, is_urgent=True))


def trial_job(
    request: Request, setup: Setup, recipe: Recipe, planned: Planned | None, out: Path
) -> TrainJob:
    spec = request.spec
    setup = as_planned(setup, planned.best) if planned and spec.plan.choose else setup
    job = full_job(setup, recipe.shape, recipe.steps, recipe.lr, spec.checkpoint, out, spec.faults)
    return under_drill(job, spec.drill, out) if request.command == "drill" else job


@contextmanager
def keeping_findings(
    request: Request, job: TrainJob, out: Path, sink: Sink, keep: Callable[[Findings], None]
) -> Iterator[None]:
    """Around the full run. `keep` is given what stands however the run ends."""
    spec, cluster = request.spec, request.spec.cluster
    try:
        yield
    except BaseException:
        keep(labelled(findings_so_far(job, out), cluster))
        raise
    finally:
        if request.command == "drill":
            keep(labelled(drill_findings(job, spec.drill, out, sink), cluster))


def against_plan(
    spec: TrialSpec, job: TrainJob, planned: Planned | None, trained: Findings
) -> Findings:
    """The plan's errors. An emulated device has no timings to err from, and takes the model's."""
    if spec.cluster.capabilities.emulates:
        train = spec.train.model_copy(
            update={"global_batch": job.global_batch, "micro_batch": job.micro_batch}
        )
        return as_training(emulated_estimate(spec, job.shape, job.layout, train))
    return plan_errors(planned, trained) if planned else Findings()


def posttrain_trial(
    request: Request,
    trained: Path | None,
    device: DeviceProfile | None,
    out: Path,
    sink: Sink,
    keep: Callable[[Findings], None],
) -> Path:
    """The final model. One that the user names wins over the trial's, as the start."""
    spec, own = request.spec, request.spec.posttrain
    start = starting_model(own) if own.model or not trained else trained
    setup = posttrain_setup(spec, device)
    model = posttrain(own, setup, start, spec.store, out, sink, keep, spec.data.seed).model
    for findings in exams_around_posttraining(request, start, model, out, sink):
        keep(findings)
    return model


def model_audit(key: str, given: object, out: Path, sink: Sink) -> Findings:
    """What is passed over in the folder of the model that `key` names, if it names one."""
    audit = Audit()
    if given:
        with suppress(BadInput):  # a run's checkpoint, which is ours
            audit_model_folder(find_model(str(given), key=key), audit)
    return audit.report(key.replace(".", "/"), out, sink)


def training_exam_audit(request: Request, out: Path, sink: Sink) -> Findings:
    """Of an exam that is sat during training, unless a final one will report the same."""
    spec, audit = request.spec, Audit(request.spec.eval.strict)
    if spec.eval.every and spec.has_exam and "eval" not in request.stages:
        load_exam(spec.eval, spec.store, spec.data.seed, audit)
    return audit.report("train/exam", out, sink)


def final_exam(request: Request, trained: Path | None, out: Path, sink: Sink) -> Findings:
    spec = request.spec
    exam = load_exam(spec.eval, spec.store, spec.data.seed, audit := Audit(spec.eval.strict))
    given = spec.eval.model or str(trained)
    model = Path() if spec.eval.endpoint else find_model(given, spec.eval.step)
    if not (spec.eval.model or spec.eval.chat):
        _take_answers(request.out / "posttrain" / "after", out)
    return evaluate(spec.eval, exam, model, spec.cluster, out, sink, spec.parallel.ranks, audit)


def exams_around_posttraining(
    request: Request, before: Path, after: Path, out: Path, sink: Sink
) -> Iterator[Findings]:
    """Each exam's findings, as it ends."""
    if not request.examines_posttraining or after == before:
        return
    spec = request.spec
    exam = load_exam(spec.eval, spec.store, spec.data.seed, audit := Audit(spec.eval.strict))
    if "eval" not in request.stages:  # which would report it
        yield audit.report("posttrain/exam", out, sink)
    # The model may have had no chat template before.
    unset = dict.fromkeys(["graph", "model", "endpoint"])
    plain = spec.eval.model_copy(update={"chat": False, **unset})
    for when, model in (("before", before), ("after", after)):
        found = evaluate(plain, exam, model, spec.cluster, out / when, sink, spec.parallel.ranks)
        yield found.within("eval/", f"posttrain/{when}/")


def _take_answers(earlier: Path, out: Path) -> None:
    """Reuses an earlier exam's answers. Their folder's hash ensures that they match."""
    for answers in earlier.glob(f"{_ANSWERS}/*"):
        if not (own := out / _ANSWERS / answers.name).exists():
            with folder_in_one_piece(own) as draft:
                shutil.copytree(answers, draft, dirs_exist_ok=True)
