"""Two runs can be judged only if they were asked to do the same thing."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from seatrial.core.errors import BadInput
from seatrial.core.messages import tr
from seatrial.stages.verdict.evidence import Sides
from seatrial.stages.verdict.record import Row
from seatrial.stages.verdict.runs import Run

_SAME_TRAINING = {
    "model": ("model.",),
    "batch": ("train.global_batch", "train.seq_len"),
    "data mix": ("train.mix",),
    "order of samples": ("train.shuffle",),
    "document masks": ("train.mask_documents",),
    "noise": ("train.noise.",),
    "post-training": ("posttrain.enabled",),
    "optimizer": ("train.lr", "train.steps", "train.optimizer."),
}
_SAME_INPUTS = {
    "tokenizer_hash": "tokenizer",
    "data_hash": "data",
    "model_hash": "model",
    "init_hash": "initial weights",
    "posttrain_hash": "post-training",
    "exam": "exam",
    "exam_protocol": "exam protocol",
    "exam_hash": "exam questions",
}
# Every other fact of the environment is printed where it differs, a later version's too.
_NO_TERMS = (*_SAME_INPUTS, "date", "hosts", "preset", "corpus", "scaling_", "plan_", "reference_")
_TERMS_IN_SETTINGS = (
    *("train.precision", "train.val_sequences", "eval.precision"),
    *("checkpoint.every", "faults.check_every"),
)
ONLY_ONE_TRAINS = tr("what they did (only one trained a model)")


def paired(baselines: Sequence[Run], candidates: Sequence[Run]) -> list[tuple[Run, Run]]:
    """Each candidate with the baseline of its seed. Refuses runs that differ in anything else."""
    first = baselines[0]
    check_baselines(baselines)
    found = [one for run in candidates for one in differences(first, run)]
    by_seed = {run.settings.get("seed"): run for run in reversed(baselines)}
    theirs = {run.settings.get("seed") for run in candidates}
    if first.has_trained and theirs != by_seed.keys():
        found.append(tr("seed ({}, then {})", _listed(set(by_seed)), _listed(theirs)))
    _refuse(found, tr("Run the candidate with recipe={}.", first.folder))
    return [(by_seed.get(run.settings.get("seed"), first), run) for run in candidates]


def check_baselines(baselines: Sequence[Run]) -> None:
    for run in baselines:
        if run.result.status != "ok":
            raise BadInput(
                "The baseline {} ended as {}. Give one that ended ok.",
                run.folder,
                run.result.status,
            )
    ours = [run for run in baselines if not run.result.is_imported]
    found = [one for run in ours[1:] for one in differences(ours[0], run)]
    _refuse(found, tr("Give only repeats of one recipe as the baseline."))


def differences(first: Run, other: Run) -> Iterator[str]:
    """How two runs differ, but for the seed and what a stopped run never reached."""
    yield from input_differences(first, other.result.environment)
    if first.has_trained != other.has_trained and other.result.status == "ok":
        yield ONLY_ONE_TRAINS
    if first.has_trained and other.has_trained:
        # Without its recipe file, a run's derived sizes are not known.
        has_shapes = first.shape and other.shape
        known = {
            key: value
            for key, value in other.settings.items()
            if has_shapes or not key.startswith("model.") or key in other.result.choices
        }
        yield from setting_differences(first, known)
        is_timed = any(run.settings.get("train.hours") for run in (first, other))
        if is_timed and first.last_step != other.last_step:
            yield tr(
                "the steps that train.hours left ({}, then {})", first.last_step, other.last_step
            )


def input_differences(first: Run, theirs: Mapping[str, str]) -> Iterator[str]:
    ours = first.result.environment
    # Another version of the library writes the same tokenizer in other bytes.
    has_same_tokens = "data_hash" in ours and ours["data_hash"] == theirs.get("data_hash")
    for key, what in _SAME_INPUTS.items():
        is_moot = key == "tokenizer_hash" and has_same_tokens
        if key in ours and key in theirs and ours[key] != theirs[key] and not is_moot:
            cut = 8 if key.endswith("_hash") else None
            yield tr("{} ({}, then {})", tr(what), ours[key][:cut], theirs[key][:cut])


def setting_differences(first: Run, theirs: Mapping[str, Any]) -> Iterator[str]:
    for what, prefixes in _SAME_TRAINING.items():
        changes = [
            tr("{}={}, then {}", key, value, theirs[key])
            for key, value in first.settings.items()
            if key.startswith(prefixes)
            and key != "model.gqa"  # model.kv_heads says it all
            and theirs.get(key, value) != value
        ]
        if changes:
            yield tr("{} ({})", tr(what), tr("; ").join(changes))


def unequal_terms(sides: Sides) -> list[Row]:
    """What may differ between runs that are compared, and does."""

    def terms(run: Run) -> dict[str, str]:
        facts = {k: v for k, v in run.result.environment.items() if not k.startswith(_NO_TERMS)}
        facts |= {"devices": str(run.devices)} if run.devices else {}
        return facts | {k: str(run.settings[k]) for k in _TERMS_IN_SETTINGS if k in run.settings}

    found = [[*map(terms, side)] for side in sides]
    rows = []
    for key in {key: None for side in found for one in side for key in one}:
        ours, theirs = (_listed({one.get(key, "-") for one in side}) for side in found)
        if ours != theirs:
            rows.append(Row(label=key, baseline=ours, candidate=theirs))
    return rows


def _refuse(found: Sequence[str], fix: str) -> None:
    if found:
        named = tr("; ").join(dict.fromkeys(found))
        raise BadInput("The runs cannot be compared. They differ in {}. {}", named, fix)


def _listed(values: set[Any]) -> str:
    return " and ".join(sorted(map(str, values)))
