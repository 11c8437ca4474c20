"""Two runs can be judged only if they were asked to do the same thing."""

from collections.abc import Iterator, Sequence

from seatrial.core.errors import BadInput
from seatrial.stages.verdict.runs import Run

_SAME_TRAINING = {
    "model": ("model.",),
    "batch": ("train.global_batch", "train.seq_len"),
    "data mix": ("train.mix",),
    "noise": ("train.noise.",),
    "post-training": ("posttrain.enabled",),
    "optimizer": ("train.lr", "train.steps", "train.optimizer."),
}
_SAME_INPUTS = {
    "tokenizer": "tokenizer_hash",
    "data": "data_hash",
    "model": "model_hash",
    "post-training": "posttrain_hash",
}
_SAME_EXAM = {"exam": "exam", "exam protocol": "exam_protocol", "exam questions": "exam_hash"}


def paired(baselines: Sequence[Run], candidates: Sequence[Run]) -> list[tuple[Run, Run]]:
    """Each candidate with the baseline of its seed. Refuses runs that differ in anything else."""
    first = baselines[0]
    check_baselines(baselines)
    found = [one for run in [*baselines, *candidates] for one in differences(first, run)]
    by_seed = {run.settings.get("seed"): run for run in reversed(baselines)}
    theirs = {run.settings.get("seed") for run in candidates}
    if first.has_trained and theirs != by_seed.keys():
        found.append(f"seed ({_listed(set(by_seed))}, then {_listed(theirs)})")
    if found:
        raise BadInput(
            f"The runs cannot be compared. They differ in {'; '.join(dict.fromkeys(found))}. "
            f"Run the candidate with recipe={first.folder}."
        )
    return [(by_seed.get(run.settings.get("seed"), first), run) for run in candidates]


def check_baselines(baselines: Sequence[Run]) -> None:
    for run in baselines:
        if run.result.status != "ok":
            raise BadInput(
                f"The baseline {run.folder} ended as {run.result.status}. Give one that ended ok."
            )


def differences(first: Run, other: Run) -> Iterator[str]:
    """In all but the seed. A run that stopped early differs in nothing that it never reached."""
    ours, theirs = first.result.environment, other.result.environment
    for what, key in (_SAME_INPUTS | _SAME_EXAM).items():
        if key in ours and key in theirs and ours[key] != theirs[key]:
            cut = 8 if key.endswith("_hash") else None
            yield f"{what} ({ours[key][:cut]}, then {theirs[key][:cut]})"
    if first.has_trained != other.has_trained and other.result.status == "ok":
        yield "what they did (only one trained a model)"
    if not (first.has_trained and other.has_trained):
        return
    for what, prefixes in _SAME_TRAINING.items():
        changes = [
            f"{key}={value}, then {other.settings[key]}"
            for key, value in first.settings.items()
            if key.startswith(prefixes)
            and key != "model.gqa"  # model.kv_heads says it all
            and other.settings.get(key, value) != value
        ]
        if changes:
            yield f"{what} ({'; '.join(changes)})"


def _listed(seeds: set[object]) -> str:
    return " and ".join(sorted(map(str, seeds)))
