"""`recipe=RUN`: a trial trains what that run trained, so that the two can be compared."""

import json
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from seatrial.core.errors import BadInput
from seatrial.core.results import RECIPE_FILE, Result
from seatrial.core.spec import changed
from seatrial.stages.data.account import ACCOUNT_FILE, Account
from seatrial.stages.data.corpus import find_corpora
from seatrial.stages.trial.spec import Request, TrialSpec
from seatrial.stages.verdict.runs import Run

_TAKEN = ("seed", "data.", "model.", "train.", "posttrain.", "eval.")
_CORPUS = ("data.source", "data.path", "data.extra", "data.exclude")
# How fast it trains is the new trial's own affair.
_LEFT = (
    *("train.precision", "train.compile", "train.micro_batch", "train.profile", "train.enabled"),
    *(
        "data.enabled",
        "data.tokenizer",
        "data.workers",
        "data.scheduler",
        "eval.enabled",
        "eval.model",
        "eval.batch_tokens",
        "eval.ranks",
        "eval.step",
        "posttrain.micro_batch",
        "posttrain.synthesis.endpoint",  # a key goes only to a host that its owner names
    ),
)


def with_recipe(request: Request) -> Request:
    """The user's own overrides win over the recipe, and the recipe over the preset."""
    if request.spec.recipe is None:
        return request
    run = Run(request.spec.recipe, Result.read(request.spec.recipe))
    if not (run.folder / RECIPE_FILE).exists():
        raise BadInput(
            f"recipe={run.folder} has no {RECIPE_FILE}. Give the folder of a run that trained."
        )
    values = {k: v for k, v in run.settings.items() if k.startswith(_TAKEN) and k not in _LEFT}
    values |= {"model.positions": values.get("model.positions") or None}
    values |= {"scaling.enabled": False, "pilot.enabled": False}
    typed = request.typed_keys - _groups_that_agree(request, run)
    has_own_tokens = bool({"data", "data.vocab", "data.tokenizer"} & typed)
    if "tokenizer_hash" in run.result.environment and not has_own_tokens:
        values["data.tokenizer"] = str(_tokenizer_of(run))
    had_exam = "exam" in run.result.environment or "data/exam_overlap" in run.result.metrics
    if not had_exam or values.get("eval.name") != _exam_of(request, values):
        values = {key: value for key, value in values.items() if not key.startswith("eval.")}
        if not any(key.startswith("eval") for key in request.typed_keys):
            values["eval.enabled"] = False
    if "data.path" in typed:
        del values["data.source"]
    if has_own_tokens:
        del values["model.vocab"]
    known = request.spec.settings
    taken = {k: v for k, v in values.items() if k in known and not {k, k.partition(".")[0]} & typed}
    spec = _changed(request.spec, taken)
    may_lose_mix = taken.get("train.mix") and "train.mix" in run.result.choices
    if may_lose_mix and {"data", *_CORPUS} & typed and _has_other_domains(spec, run):
        spec = _changed(spec, {"train.mix": None})
    return request.model_copy(update={"spec": spec, "reused": tuple(taken)})


def _has_other_domains(spec: TrialSpec, run: Run) -> bool:
    """A copy of the corpus under another path has the same."""
    data, account = spec.data, run.folder / "data"
    if not data.path:  # the corpus is not there to list until it is generated
        return any(spec.settings[key] != run.settings.get(key) for key in _CORPUS)
    own = {file.domain for file in find_corpora([data.path, *data.extra], data.exclude).files}
    if (account / ACCOUNT_FILE).exists():
        return own != {one.domain for one in Account.read(account).domains}
    return not own >= json.loads(run.settings["train.mix"]).keys()


def with_leaders_recipe(request: Request) -> Request:
    """For a job of a multirun that follows another, if that one got as far as a recipe."""
    has_recipe = request.follows and (request.follows / RECIPE_FILE).exists()
    return request.with_spec(recipe=request.follows) if has_recipe else request


def _exam_of(request: Request, values: dict[str, Any]) -> object:
    is_chosen = request.user_set("eval") or bool({"eval.template"} & request.typed_keys)
    is_chosen |= request.user_set("eval.path") and values.get("eval.name") == "demo"
    return request.spec.eval.name if is_chosen else values.get("eval.name")


def _groups_that_agree(request: Request, run: Run) -> set[str]:
    """Typing the run's own `model=` or `data=` again leaves its derived values in force."""
    model = {f"model.{key}": value for key, value in request.spec.model if value is not None}
    groups = {"model": model, "data": {"data.source": request.spec.data.source}}
    return {name for name, values in groups.items() if values.items() <= run.settings.items()}


def _tokenizer_of(run: Run) -> Path:
    for folder in (run.folder / "data/tokenizer", run.folder / "train/model"):
        if (folder / "tokenizer.json").exists():
            return folder
    raise BadInput(f"recipe={run.folder} has no data/tokenizer. Copy that folder of the run too.")


def _changed(spec: TrialSpec, values: dict[str, Any]) -> TrialSpec:
    try:
        return changed(spec, values)
    except ValidationError as error:
        first = error.errors()[0]
        raise BadInput(
            f"recipe={spec.recipe} does not go with these overrides: "
            f"{'.'.join(map(str, first['loc']))}: {first['msg'].removeprefix('Value error, ')}"
        ) from None
