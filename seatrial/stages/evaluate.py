"""The eval stage: finds the model and the exam, has the ranks score it, and gives the metrics."""

import json
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from pydantic import TypeAdapter

from seatrial.checkpoint.manifest import MANIFEST_FILE, name_of, steps_among, steps_in
from seatrial.core.errors import BadInput
from seatrial.core.events import Event, Scored
from seatrial.core.messages import tr
from seatrial.core.results import RESULT_FILE, Findings, Result
from seatrial.core.store import Store, code_version, key_of
from seatrial.core.updates import Notice, Progress, Sink, Update, ignore
from seatrial.core.writing import sha256_of, write_atomically
from seatrial.evaluation.caveats import caveats_of
from seatrial.evaluation.graph import grounded
from seatrial.evaluation.job import (
    CheckpointOrigin,
    Prediction,
    ScoreJob,
    Subject,
    Task,
    TaskPrediction,
)
from seatrial.evaluation.metrics import (
    SubjectScore,
    exam_metrics,
    marked,
    subject_scores,
    task_metrics,
)
from seatrial.evaluation.multiple_choice import known_subjects, read_exam
from seatrial.evaluation.served_exam import sit_served
from seatrial.evaluation.sources import local_copy
from seatrial.evaluation.spec import EvalSpec
from seatrial.evaluation.tasks import read_task
from seatrial.files.audit import Audit
from seatrial.files.locations import locate
from seatrial.launch.spec import Cluster
from seatrial.launch.supervisor import run_jobs
from seatrial.model.weight_audit import check_model_folder
from seatrial.stages.demo import demo_folder
from seatrial.stages.emulation import labelled

Exam = list[Subject] | Task

_LITTLE_LETTER_MASS = 0.1

_FILES = ["*.json", "*.safetensors", "*.txt", "*.model", "*.tiktoken", "*.jinja"]


def load_exam(spec: EvalSpec, store: Store, demo_seed: int = 0, audit: Audit | None = None) -> Exam:
    """`audit` is filled with what was left out, changed or guessed. Pass it on to `evaluate`."""
    if spec.name == "demo":
        if spec.path:
            raise BadInput("eval.path cannot be combined with eval=demo. Set eval=ceval.")
        return read_exam(demo_folder(store, demo_seed) / "exam", spec, audit)
    if spec.path is None:
        raise BadInput("eval.path is not set. Give the exam's folder, or set eval.enabled=false.")
    return (read_task if spec.template else read_exam)(local_copy(spec.path, store), spec, audit)


def exam_hash(exam: Exam) -> str:
    if isinstance(exam, Task):
        return key_of(exam.model_dump(exclude={"name"}))
    return key_of([subject.model_dump(exclude_defaults=True) for subject in exam])


def exam_identity(spec: EvalSpec, exam: Exam) -> dict[str, str]:
    """Scores are compared only where this is the same."""
    return {
        "exam": exam.name if isinstance(exam, Task) else spec.name,
        "exam_hash": exam_hash(exam),
        "exam_protocol": spec.describe_protocol(),
    }


def score_job(spec: EvalSpec, exam: Exam, model: Path, answers: Path) -> ScoreJob:
    return ScoreJob(
        name="eval",
        model=model.absolute(),
        subjects=[] if isinstance(exam, Task) else exam,
        task=exam if isinstance(exam, Task) else None,
        prompting=spec.prompting,
        precision=spec.precision,
        shard=spec.shard,
        batch_tokens=spec.batch_tokens,
        answers=answers.absolute(),
    )


def evaluate(
    spec: EvalSpec,
    exam: Exam,
    model: Path,
    cluster: Cluster,
    out: Path,
    sink: Sink = ignore,
    ranks: int = 1,
    audit: Audit | None = None,
) -> Findings:
    """Answers that an earlier attempt left in `out` are kept, if nothing has changed since."""
    findings = (audit or Audit()).report("eval", out, sink)
    findings |= _sit(spec, exam, model, cluster, out, sink, ranks)
    if not spec.graph:
        return findings

    def as_the_graphs(update: Update) -> None:
        sink(
            Notice(tr("With the graph: {}", tr(update.text)))
            if isinstance(update, Notice)
            else update
        )

    sink(Progress("searching the graph", 0, 0))
    exam, count = grounded(exam, spec)
    again = _sit(spec, exam, model, cluster, out / "graph", as_the_graphs, ranks)
    again = again.within("eval/", "eval/graph/")
    return findings | again | labelled(Findings({"eval/graph/grounded_questions": count}), cluster)


def _sit(
    spec: EvalSpec, exam: Exam, model: Path, cluster: Cluster, out: Path, sink: Sink, ranks: int
) -> Findings:
    if spec.endpoint:
        return _sit_served(spec, exam, out, sink)
    weights, origin = weights_hash(model), origin_of(model, spec.model or str(model))
    same = [weights, [sha256_of(file) for file in sorted(model.glob("*.json"))], exam_hash(exam)]
    same += [spec.prompting.model_dump_json(), spec.precision, cluster.backend.name]
    key = key_of(same, code_version(("seatrial.evaluation",)))
    job = score_job(spec, exam, model, out / "answers" / key)
    job = job.model_copy(update={"origin": origin, "ranks": spec.ranks or ranks})

    def listen(event: Event) -> None:
        if isinstance(event, Scored):
            sink(Progress("answering", event.done, event.total))

    kept = sum(len(part.places) for part in job.parts if part.file.exists())
    if kept < job.size:
        sink(Progress("loading the model", 0, 0))
        run_jobs([job], cluster, out, listen)
    predictions = predictions_of(job)
    metrics = metrics_of(job, predictions) | {"eval/resumed_questions": kept}
    _warn(metrics, job, predictions, spec, sink)
    environment = _environment(spec, exam) | ({"model_hash": weights} if spec.model else {})
    return labelled(Findings(metrics, {}, _write(job, predictions, out), environment), cluster)


def _sit_served(spec: EvalSpec, exam: Exam, out: Path, sink: Sink) -> Findings:
    """No ranks start, so nothing is emulated, whatever the backend."""
    job, audit = score_job(spec, exam, Path(), out / "answers" / "endpoint"), Audit()
    served = sit_served(job, spec, audit, sink)
    metrics = metrics_of(job, served.predictions) | served.metrics
    _warn(metrics, job, served.predictions, spec, sink)
    environment = _environment(spec, exam) | {"exam_served": served.method}
    findings = Findings(metrics, {}, _write(job, served.predictions, out), environment)
    return findings | audit.report("eval/served", out, sink)


def _environment(spec: EvalSpec, exam: Exam) -> dict[str, str]:
    environment = exam_identity(spec, exam)
    if not isinstance(exam, Task) and (known := known_subjects(spec.name)):
        is_own = known.keys().isdisjoint(subject.handle for subject in exam)
        environment |= {"exam_subjects": "own"} if is_own else {}
    return environment


def predictions_of(job: ScoreJob) -> list[Prediction] | list[TaskPrediction]:
    lines = [line for part in job.parts for line in part.file.read_bytes().splitlines()]
    if job.task:
        return [marked(job.task, TaskPrediction.model_validate_json(line)) for line in lines]
    return [Prediction.model_validate_json(line) for line in lines]


def metrics_of(
    job: ScoreJob, predictions: Sequence[Prediction | TaskPrediction]
) -> dict[str, float]:
    if job.task:
        scores = task_metrics(job.task, [p for p in predictions if isinstance(p, TaskPrediction)])
    else:
        scores = exam_metrics(
            job.subjects, [p for p in predictions if isinstance(p, Prediction)], job.prompting
        )
    return scores | {
        "eval/questions": len(predictions),
        "eval/mean_shots": fmean(prediction.shots for prediction in predictions),
        **{f"eval/{one.name}": len(one.places) for one in caveats_of(job, predictions)},
    }


def brief_scores(job: ScoreJob) -> dict[str, float]:
    """The scores of an exam during training. There are none if the model gave NaN."""
    if len(predictions := predictions_of(job)) < job.size:
        return {}
    metrics = metrics_of(job, predictions)
    names = ("accuracy", "cloze_accuracy", "bits_per_byte", "exact_match", "f1")
    return {f"eval/{name}": metrics[f"eval/{name}"] for name in names if f"eval/{name}" in metrics}


def _write(
    job: ScoreJob, predictions: Sequence[Prediction | TaskPrediction], out: Path
) -> dict[str, Path]:
    texts = {"predictions.jsonl": "".join(one.model_dump_json() + "\n" for one in predictions)}
    lettered = [one for one in predictions if isinstance(one, Prediction)]
    if lettered and lettered[0].answer:
        scores = subject_scores(job.subjects, lettered)
        texts["subjects.json"] = (
            TypeAdapter(list[SubjectScore]).dump_json(scores, indent=1).decode()
        )
    elif lettered:
        submission: dict[str, dict[str, str]] = {subject.handle: {} for subject in job.subjects}
        for one in lettered:
            submission[one.subject][one.id] = one.prediction
        texts["submission.json"] = json.dumps(submission, ensure_ascii=False, indent=1)
    for name, text in texts.items():
        write_atomically(out / name, text)
    return {f"eval/{Path(name).stem}": out / name for name in texts}


def _warn(
    metrics: dict[str, float],
    job: ScoreJob,
    predictions: Sequence[Prediction | TaskPrediction],
    spec: EvalSpec,
    sink: Sink,
) -> None:
    if not {"eval/accuracy", "eval/f1"} & metrics.keys():
        sink(
            Notice(
                tr(
                    "The {} split has no answers, so there are predictions but no score.",
                    spec.split,
                )
            )
        )
    is_by_letter = not spec.cot or spec.guess_unstated
    if is_by_letter and (mass := metrics.get("eval/letter_mass", 1)) < _LITTLE_LETTER_MASS:
        sink(
            Notice(
                tr(
                    "The model gives the options' letters only {:.1%} of its probability: it does "
                    "not follow the exam's format, so its score by letter says little.",
                    mass,
                )
            )
        )
    for caveat in caveats_of(job, predictions):
        if caveat.places and caveat.is_shown:
            sink(Notice(caveat.notice(len(predictions))))


def find_model(given: str, step: int | None = None, key: str = "eval.model") -> Path:
    """A Hugging Face folder, or a checkpoint's."""
    folder = locate(given, key, _FILES)
    if (folder / RESULT_FILE).exists():
        folder = _of_run(folder, step) or folder
    elif step:
        raise BadInput("eval.step={} needs a run's folder as eval.model. Drop one of them.", step)
    if (folder / MANIFEST_FILE).exists() and steps_among([folder.name]):
        return folder
    check_model_folder(folder)
    if not (folder / "config.json").exists():
        raise BadInput(
            "{}={} has no config.json. Give a Hugging Face folder, or the folder of a run that "
            "trained a model.",
            key,
            given,
        )
    if not any(folder.glob("*.safetensors")):
        raise BadInput(
            "{}={} has no .safetensors weights. Other formats are pickles, which can run code "
            "when they are loaded. Convert the model to safetensors.",
            key,
            given,
        )
    return folder


def origin_of(model: Path, given: str) -> CheckpointOrigin | None:
    """What a checkpoint does not hold itself, from the folder of its run."""
    if not (model / MANIFEST_FILE).exists():
        return None
    for run in (Path(given).expanduser().absolute(), *model.parents[2:3]):
        try:
            jobs = max(
                run.glob("train/attempts/*/jobs.json"), key=lambda file: int(file.parent.name)
            )
            (job,) = json.loads(jobs.read_bytes())["jobs"]
        except (OSError, ValueError):
            continue
        places = (
            run / "data/tokenizer",
            run / "train/model",
            Path((job["export"] or {}).get("tokenizer") or run),
        )
        for tokenizer in (place for place in places if (place / "tokenizer.json").exists()):
            return CheckpointOrigin(shape=job["shape"], context=job["seq_len"], tokenizer=tokenizer)
    raise BadInput(
        "The checkpoint {} needs its run's shape and tokenizer. Give the run's folder as "
        "eval.model, with eval.step={}.",
        model,
        steps_among([model.name])[0],
    )


def weights_hash(folder: Path) -> str:
    return key_of([sha256_of(file) for file in sorted(folder.glob("*.safetensors"))])


def _of_run(run: Path, step: int | None) -> Path | None:
    """A run's exported model, else its newest checkpoint."""
    files = (result := Result.read(run)).files
    if (model := files.get("posttrain/model") or files.get("train/model")) and not step:
        return run / model
    folder = run / files.get("train/checkpoints", "train/checkpoints")
    steps = steps_in(folder)
    if step and step not in steps:
        kept = ", ".join(map(str, steps)) or "none"
        raise BadInput(
            "eval.step={} is not among the run's checkpoints: {}. Raise checkpoint.keep.",
            step,
            kept,
        )
    if not steps and result.status == "ok" and "train/steps" in files:
        raise BadInput("The run {} kept no weights. Train it with train.export=true.", run)
    return folder / name_of(step or steps[0]) if steps else None
