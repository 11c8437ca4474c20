"""The full run's recipe: the user's values, another run's, or what the earlier stages found."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from seatrial.backends.kernels.spec import KINDS
from seatrial.core.errors import BadInput, reason_of
from seatrial.core.messages import tr
from seatrial.core.results import RECIPE_FILE, Choice, Findings, Origin, Result
from seatrial.core.shape import Shape
from seatrial.core.spec import Record, changed
from seatrial.core.updates import Notice, Sink, ignore
from seatrial.core.writing import write_atomically
from seatrial.stages.data.account import ACCOUNT_FILE, Account
from seatrial.stages.data.corpus import find_corpora
from seatrial.stages.pilot.stage import Pilots
from seatrial.stages.scaling.law import MAX_FRESH_EPOCHS, Law, forecast_of
from seatrial.stages.scaling.stage import best_shape
from seatrial.stages.train.setup import Setup, as_piloted, precision_for, usual_lr
from seatrial.stages.train.spec import ModelSpec
from seatrial.stages.verdict.runs import ImportedRun, Run
from seatrial.training.captions import PictureIndex
from seatrial.training.shuffle import Shuffle
from seatrial.trial.baseline import check_recipe
from seatrial.trial.spec import Request, TrialSpec

_BATCH = "train.global_batch"
# Of the rate that suits random weights: about where a trained model's schedule ended.
_OF_A_TRAINED_MODEL = 0.1
_STEPS_AGAINST_A_LOG = 100  # only speed is judged
_FORECASTS = (
    ("scaling/predicted_loss", "train/val_loss", "scaling/prediction_error"),
    ("scaling/predicted_bits_per_byte", "eval/bits_per_byte", "scaling/bits_per_byte_error"),
)

_TAKEN = ("seed", "data.", "model.", "train.", "posttrain.", "eval.")
_OF_A_WORKLOAD = ("model.", "train.seq_len", "train.global_batch", "train.mask_documents")
_CORPUS = ("data.source", "data.path", "data.extra", "data.exclude")
# How fast it trains is the new trial's own affair.
_LEFT = (
    *("train.precision", "train.compile", "train.micro_batch", "train.profile", "train.enabled"),
    *("train.export", *(f"train.kernels.{kind}" for kind in KINDS)),
    *(
        "data.enabled",
        "data.tokenizer",
        "data.workers",
        "data.scheduler",
        "eval.enabled",
        "eval.model",
        *("eval.endpoint", "eval.requests", "eval.timeout_seconds"),
        "eval.batch_tokens",
        "eval.ranks",
        "eval.shard",
        "eval.step",
        "posttrain.micro_batch",
        "posttrain.synthesis.endpoint",  # a key goes only to a host that its owner names
        "posttrain.labeller.endpoint",
    ),
)


class Recipe(Record):
    format: Literal[1] = 1
    data_hash: str
    shape: Shape
    steps: int
    lr: float
    choices: dict[str, Choice]
    forecast: Findings
    global_batch: int | None = None
    mix: str | None = None
    """These two, where the pilots chose them."""
    shuffle: Shuffle = "table"

    def applied_to(self, setup: Setup) -> Setup:
        setup = replace(setup, train=setup.train.model_copy(update={"shuffle": self.shuffle}))
        return _piloted(setup, self.global_batch, self.mix)


def _piloted(setup: Setup, batch: int | None, mix: str | None) -> Setup:
    return replace(setup, train=as_piloted(setup.train, setup.layout, batch, mix))


def full_shape(request: Request, setup: Setup, law: Law | None) -> Shape:
    if setup.model.hidden:
        return setup.shape(setup.model.hidden)
    return best_shape(request.spec.scaling.candidates, setup, law)


def settle(
    request: Request, setup: Setup, law: Law | None, pilots: Pilots | None, sink: Sink
) -> tuple[Recipe, Findings]:
    """The recipe and its forecast, frozen if a full run is to follow."""
    recipe, files = decide(request, setup, law, pilots, sink), {}
    if "train" in request.stages:
        check_recipe(request, recipe.choices, recipe.shape)
        files["train/recipe"] = request.out / RECIPE_FILE
        recipe = freeze(recipe, files["train/recipe"])
    if "speedup" in request.stages:  # its runs have lengths and layouts of their own
        recipe = recipe.model_copy(update={"choices": {}})
    return recipe, Findings(files=files) | recipe.forecast


def decide(
    request: Request, setup: Setup, law: Law | None, pilots: Pilots | None, sink: Sink = ignore
) -> Recipe:
    shape = full_shape(request, setup, law)
    batch, mix = (pilots.global_batch, pilots.mix) if pilots else (None, None)
    setup = _piloted(setup, batch, mix)
    train, steps = setup.train, setup.full_steps(shape)
    lr = pilots.lr if pilots else usual_lr(shape.hidden)
    lr = train.lr or (float(f"{lr * _OF_A_TRAINED_MODEL:.2g}") if train.init else lr)
    precision = precision_for(train, setup.cluster)

    def choice(key: str, value: int | float | str, otherwise: Origin) -> tuple[str, Choice]:
        if request.spec.settings[key] is not None and (key, otherwise) != (_BATCH, "pilot"):
            given: Origin = "recipe" if key in request.reused else "preset"
            otherwise = "user" if request.user_set(key) else given
        return key, Choice(value=value, origin=otherwise)

    choices = [
        choice("model.hidden", shape.hidden, "sweep" if law else "default"),
        choice(
            "model.layers", shape.layers, "sweep" if law and not setup.model.hidden else "default"
        ),
        choice("train.steps", steps, "budget"),
        choice("train.lr", lr, "pilot" if pilots else "default"),
        choice(_BATCH, train.global_batch, "pilot" if batch else "default"),
        *([choice("train.mix", train.mix, "pilot")] if train.mix else []),
        *([choice("train.shuffle", setup.shuffle, "default")] if setup.shuffle != "table" else []),
        choice("train.precision", precision, "default"),
        choice("parallel.zero", setup.layout.zero_stage(precision), "default"),
    ]
    if shape.patches:
        needed = shape.patches + PictureIndex.read(setup.data.tokens).longest_caption - 1
        if needed > train.seq_len:
            room = train.seq_len - shape.patches + 1
            text = tr(
                "Captions are cut to {} tokens. train.seq_len={} would hold all.", room, needed
            )
            sink(Notice(text))
    tokens = steps * train.tokens_per_step
    forecast = Findings()
    if law and tokens:
        unique = setup.data.index.count("train")
        forecast = forecast_of(
            law, pilots.best if pilots else None, shape.matmul_params, tokens, unique
        )
        if (epochs := tokens / unique) > MAX_FRESH_EPOCHS and law.form != "repeated":
            sink(
                Notice(
                    tr(
                        "The full run reads its data {:.1f} times; the law assumes fresh data.",
                        epochs,
                    )
                )
            )
    return Recipe(
        data_hash=setup.data.account.tokens_hash,
        shape=shape,
        steps=steps,
        lr=lr,
        choices=dict(choices),
        forecast=forecast,
        global_batch=batch,
        mix=mix,
        shuffle=setup.shuffle,
    )


def freeze(recipe: Recipe, file: Path) -> Recipe:
    """Stores the recipe, or keeps the stored one but for its layout: a new sweep might differ."""
    if not file.exists():
        write_atomically(file, recipe.model_dump_json(indent=1))
        return recipe
    first = Recipe.model_validate_json(file.read_bytes())
    if first.data_hash != recipe.data_hash:
        raise BadInput(
            "This run began on other tokens than this installation makes of the same files. "
            "Resume it with the versions in its result.json, or choose another out."
        )
    return first.model_copy(update={"choices": first.choices | _layout_choices(recipe)})


def _layout_choices(recipe: Recipe) -> dict[str, Choice]:
    return {key: choice for key, choice in recipe.choices.items() if key.startswith("parallel.")}


def forecast_errors(recipe: Recipe, found: Findings) -> Findings:
    """How far each forecast was from what was then measured, as a share of that."""
    errors = {
        error: recipe.forecast.modelled[predicted] / found.metrics[measured] - 1
        for predicted, measured, error in _FORECASTS
        if predicted in recipe.forecast.modelled and found.metrics.get(measured)
    }
    return Findings(emulated=errors) if found.emulated else Findings(measured=errors)


def with_recipe(request: Request) -> Request:
    """Applies `recipe=RUN`. Typed overrides win over the recipe, and the recipe over the preset."""
    if request.spec.recipe is None:
        return request
    run = Run(request.spec.recipe, Result.read(request.spec.recipe))
    if not (run.folder / RECIPE_FILE).exists():
        raise BadInput(
            "recipe={} has no {}. Give the folder of a run that trained.", run.folder, RECIPE_FILE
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
    if "workload" in typed:
        _check_workload(known, taken)
    spec = _changed(request.spec, taken)
    if "data.image_size" not in typed:
        spec = _changed(spec, {"data.image_size": spec.model.image_size})
    may_lose_mix = taken.get("train.mix") and "train.mix" in run.result.choices
    if may_lose_mix and {"data", *_CORPUS} & typed and _has_other_domains(spec, run):
        spec = _changed(spec, {"train.mix": None})
    return request.model_copy(update={"spec": spec, "reused": tuple(taken)})


def with_workload_of(request: Request, log: ImportedRun) -> Request:
    """Applies `compare.baseline=LOG`: its model, sequence and batch, unless they were typed."""
    workload, typed = log.record.workload, request.typed_keys
    if not (request.trains and workload.shape and workload.seq_len) or request.spec.recipe:
        return request
    model = workload.shape.model_dump(mode="json", include={*ModelSpec.model_fields})
    values = {f"model.{key}": value for key, value in model.items() if key != "positions"}
    values |= {"train.seq_len": workload.seq_len, _BATCH: workload.global_batch}
    values |= {"scaling.enabled": False, "pilot.enabled": False}
    if workload.shape.vocab < request.spec.data.vocab:
        values["data.vocab"] = workload.shape.vocab
    if not (request.spec.train.steps or "train.budget_flops" in typed):
        values["train.steps"] = _STEPS_AGAINST_A_LOG
    taken = {
        key: value
        for key, value in values.items()
        if not {key, key.partition(".")[0]} & typed - {"data"}
        and not (key == _BATCH and value is None)
        and not ("workload" in typed and key.startswith(_OF_A_WORKLOAD))
    }
    return request.model_copy(
        update={"spec": _changed(request.spec, taken), "reused": tuple(taken)}
    )


def _check_workload(own: dict[str, Any], taken: dict[str, Any]) -> None:
    for key, value in taken.items():
        if key.startswith(_OF_A_WORKLOAD) and own[key] is not None and own[key] != value:
            raise BadInput(
                "The workload has {}={}, and the recipe {}. Drop one of the two.",
                key,
                own[key],
                value,
            )


def _has_other_domains(spec: TrialSpec, run: Run) -> bool:
    """Whether the corpus has other domains than the run's. A moved copy has the same."""
    data, account = spec.data, run.folder / "data"
    if not data.path:  # the corpus is not there to list until it is generated
        return any(spec.settings[key] != run.settings.get(key) for key in _CORPUS)
    own = {file.domain for file in find_corpora([data.path, *data.extra], data.exclude).files}
    if (account / ACCOUNT_FILE).exists():
        return own != {one.domain for one in Account.read(account).domains}
    return not own >= json.loads(run.settings["train.mix"]).keys()


def with_leaders_recipe(request: Request) -> Request:
    """Gives a multirun's job the recipe of its baseline job, if that one has any."""
    has_recipe = request.follows and (request.follows / RECIPE_FILE).exists()
    return request.with_spec(recipe=request.follows) if has_recipe else request


def _exam_of(request: Request, values: dict[str, Any]) -> object:
    is_chosen = request.user_set("eval") or bool({"eval.template"} & request.typed_keys)
    is_chosen |= request.user_set("eval.path") and values.get("eval.name") == "demo"
    return request.spec.eval.name if is_chosen else values.get("eval.name")


def _groups_that_agree(request: Request, run: Run) -> set[str]:
    """Typing the run's own `model=` or `data=` again leaves its derived values in force."""
    own = request.spec.model.model_dump(mode="json")
    model = {f"model.{key}": value for key, value in own.items() if value is not None}
    groups = {"model": model, "data": {"data.source": request.spec.data.source}}
    return {name for name, values in groups.items() if values.items() <= run.settings.items()}


def _tokenizer_of(run: Run) -> Path:
    for folder in (run.folder / "data/tokenizer", run.folder / "train/model"):
        if (folder / "tokenizer.json").exists():
            return folder
    raise BadInput("recipe={} has no data/tokenizer. Copy that folder of the run too.", run.folder)


def _changed(spec: TrialSpec, values: dict[str, Any]) -> TrialSpec:
    try:
        return changed(spec, values)
    except ValidationError as error:
        first = error.errors()[0]
        raise BadInput(
            "recipe={} does not go with these overrides: {}: {}",
            spec.recipe,
            ".".join(map(str, first["loc"])),
            reason_of(first),
        ) from None
