"""Refuses a trial that could not be compared with `compare.baseline`, as soon as that is known.

Settings and the exam are known before any work, the tokens after the data stage, derived values
after the pilots, and the initial weights before the first step.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from seatrial.core.errors import BadInput
from seatrial.core.messages import tr
from seatrial.core.results import Choice
from seatrial.core.shape import Shape
from seatrial.model.weight_files import sampled_hash
from seatrial.stages.data.spec import HOW_IT_RUNS
from seatrial.stages.data.tokenizer import load_tokenizer
from seatrial.stages.evaluate import exam_identity, find_model, load_exam, weights_hash
from seatrial.stages.importing.record import Workload
from seatrial.stages.importing.workload import sizes_of
from seatrial.stages.posttrain.stage import posttraining_hash
from seatrial.stages.verdict.comparable import (
    ONLY_ONE_TRAINS,
    input_differences,
    setting_differences,
)
from seatrial.stages.verdict.evidence import (
    answers_gap,
    fingerprint_gap,
    flaw_of,
    lacking,
    steps_gap,
    timing_conflict,
    validation_conflict,
)
from seatrial.stages.verdict.imported_terms import lacks_times, unknown_of_speed, work_differences
from seatrial.stages.verdict.numerics import other_weights
from seatrial.stages.verdict.reference import is_reference
from seatrial.stages.verdict.runs import ImportedRun, Run, runs_in
from seatrial.training.records import Fingerprint
from seatrial.trial.inputs import possible_shapes
from seatrial.trial.preflight import check_request
from seatrial.trial.spec import Request

# Other values of these may still give the same tokens, which only the data stage can tell.
_DATA_PLACES = (
    *("source", "path", "extra", "exclude", "text_key", "encoding"),
    *("tokenizer", "sensitive_words", "classifier"),
)
_ADVISED_KEY = re.compile(r"Set (train\.(?:global_batch|seq_len)|model[.\w]*)=")


def check_against_baseline(request: Request) -> None:
    """`check_request`, and all that the settings alone can tell."""
    if not (baseline := _baseline_of(request)):
        check_request(request)
        return _check_against_log(request)
    try:
        check_request(request)
    except BadInput as error:
        if not (advised := _ADVISED_KEY.search(str(error))):
            raise
        raise BadInput(
            "{} But compare.baseline must have the same {}: train a new baseline with it first, "
            "or choose a layout that fits this one.",
            error,
            advised[1],
        ) from None
    trains = "train" in request.stages
    _refuse(baseline, [ONLY_ONE_TRAINS] * (trains != baseline.has_trained))
    found = [*input_differences(baseline, _inputs_of(request))]
    _refuse(baseline, [*(_recipe_differences(request, baseline) if trains else ()), *found])
    gaps = [steps_gap, fingerprint_gap, lacking("train/val_loss"), validation_conflict]
    gaps += [timing_conflict] * bool(request.spec.compare.judge)
    gaps *= trains and request.spec.train.steps != 0
    gaps += [answers_gap] * (
        "eval" in request.stages and "eval/predictions" in baseline.result.files
    )
    if gap := flaw_of("baseline", [baseline], *gaps):
        raise BadInput("No run could pass against {}. {}", baseline.folder, gap)
    return None


def check_tokens(request: Request, environment: Mapping[str, str]) -> None:
    if baseline := _baseline_of(request):
        fix = tr(
            "Give the baseline's own corpus and exam, whose questions are removed from the data."
        )
        _refuse(baseline, input_differences(baseline, environment), fix)


def check_recipe(request: Request, choices: Mapping[str, Choice], shape: Shape) -> None:
    if baseline := _baseline_of(request):
        chosen = {key: choice.value for key, choice in choices.items()} | _as_settings(shape)
        _refuse(baseline, setting_differences(baseline, chosen))


def check_initial_weights(request: Request, file: Path | None) -> None:
    """A shipped reference's torch is not the user's to choose, so its verdict tells instead."""
    baseline = _baseline_of(request)
    if baseline and not is_reference(baseline) and baseline.fingerprint and file and file.exists():
        ours = Fingerprint.model_validate_json(file.read_bytes())
        if layer := other_weights(baseline.fingerprint, ours):
            torch = baseline.result.environment.get("torch", "unknown")
            fix = tr("Use one version of torch: the baseline's is {}.", torch)
            _refuse(baseline, [tr("initial weights ({})", layer)], fix)


def _baseline_of(request: Request) -> Run | None:
    """None for a log, which has neither our data nor our weights."""
    run = runs_in(request.baseline_folder)[0] if request.baseline_folder else None
    return None if isinstance(run, ImportedRun) else run


def _check_against_log(request: Request) -> None:
    """Only speed is judged, so it must be known, and be of the same work."""
    spec, folder = request.spec, request.baseline_folder
    if not (folder and isinstance(log := runs_in(folder)[0], ImportedRun)):
        return
    if log.record.collectives and "doctor" in request.stages:
        return
    if not (log.has_trained and "train" in request.stages):
        _refuse(log, [ONLY_ONE_TRAINS])
    if gap := flaw_of("baseline", [log], steps_gap, lacks_times, unknown_of_speed):
        raise BadInput("No run could pass against {}. {}", spec.compare.baseline, gap)
    for shape in possible_shapes(spec):
        own = Workload(seq_len=spec.train.seq_len, sizes=sizes_of(shape), shape=shape)
        _refuse(log, work_differences(log.record.workload, own))


def _inputs_of(request: Request) -> dict[str, str]:
    spec = request.spec
    inputs: dict[str, str] = {}
    if "eval" in request.stages:
        inputs |= exam_identity(spec.eval, load_exam(spec.eval, spec.store, spec.data.seed))
    if "eval" in request.stages and spec.eval.model and not spec.eval.endpoint:
        inputs["model_hash"] = weights_hash(find_model(spec.eval.model, spec.eval.step))
    if "train" in request.stages and spec.train.init:
        inputs["init_hash"] = sampled_hash(find_model(spec.train.init, key="train.init"))
    if "posttrain" in request.stages:
        inputs["posttrain_hash"] = posttraining_hash(spec.posttrain)
    return inputs


def _recipe_differences(request: Request, baseline: Run) -> Iterator[str]:
    spec, theirs = request.spec, baseline.settings
    known = {key: value for key, value in spec.settings.items() if value is not None}
    if "pilot" not in request.stages:
        known["train.mix"] = spec.train.mix
    if spec.model.hidden:
        known |= _as_settings(possible_shapes(spec)[0])
    if not (spec.model.vocab or spec.data.tokenizer):
        known.pop("model.vocab", None)  # a tokenizer may learn fewer tokens than it is allowed
    yield from setting_differences(baseline, known)
    for key in ("seed", "train.val_sequences"):
        if known[key] != theirs.get(key):
            yield tr("{} ({}, then {})", key, theirs.get(key), known[key])
    for name, value in spec.data.model_dump(
        mode="json", exclude={*HOW_IT_RUNS, *_DATA_PLACES}
    ).items():
        is_moot = name == "vocab" and spec.data.tokenizer
        if theirs.get(f"data.{name}", value) != value and not is_moot:
            yield tr("data (data.{}={}, then {})", name, theirs[f"data.{name}"], value)
    if spec.data.tokenizer and (own := baseline.folder / "data/tokenizer").exists():
        ours, given = (load_tokenizer(str(one)).tokenizer for one in (own, spec.data.tokenizer))
        if ours.get_vocab() != given.get_vocab():
            yield tr("tokenizer (data.tokenizer={})", spec.data.tokenizer)


def _as_settings(shape: Shape) -> dict[str, object]:
    return {f"model.{key}": value for key, value in shape.model_dump(mode="json").items()}


def _refuse(
    baseline: Run,
    differences: Iterable[str],
    fix: str = tr("Drop the overrides that change it, or train a new baseline with them."),
) -> None:
    if named := tr("; ").join(differences):
        raise BadInput(
            "This run could not be compared with compare.baseline={}. They would differ in {}. {}",
            baseline.folder,
            named,
            fix,
        )
