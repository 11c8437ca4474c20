"""Finds the model that the user names, and refuses one that cannot be loaded safely."""

import json
from pathlib import Path

from seatrial.core.checkpoints import MANIFEST_FILE, name_of, steps_among, steps_in
from seatrial.core.errors import BadInput
from seatrial.core.files import sha256_of
from seatrial.core.jobs import CheckpointOrigin
from seatrial.core.results import RESULT_FILE, Result
from seatrial.core.store import key_of
from seatrial.stages.hub import locate

_FILES = ["*.json", "*.safetensors", "*.txt", "*.model", "*.tiktoken", "*.jinja"]


def find_model(given: str, step: int | None = None, key: str = "eval.model") -> Path:
    """A Hugging Face folder, or a checkpoint's."""
    folder = locate(given, key, _FILES)
    if (folder / RESULT_FILE).exists():
        folder = _of_run(folder, step) or folder
    elif step:
        raise BadInput(f"eval.step={step} needs a run's folder as eval.model. Drop one of them.")
    if (folder / MANIFEST_FILE).exists() and steps_among([folder.name]):
        return folder
    if not (folder / "config.json").exists():
        raise BadInput(
            f"{key}={given} has no config.json. "
            "Give a Hugging Face folder, or the folder of a run that trained a model."
        )
    if not any(folder.glob("*.safetensors")):
        raise BadInput(
            f"{key}={given} has no .safetensors weights. Other formats are pickles, which "
            "can run code when they are loaded. Convert the model to safetensors."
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
            Path(job["export"]["tokenizer"] or run),
        )
        for tokenizer in (place for place in places if (place / "tokenizer.json").exists()):
            return CheckpointOrigin(shape=job["shape"], context=job["seq_len"], tokenizer=tokenizer)
    raise BadInput(
        f"The checkpoint {model} needs its run's shape and tokenizer. Give the run's folder as "
        f"eval.model, with eval.step={steps_among([model.name])[0]}."
    )


def weights_hash(folder: Path) -> str:
    return key_of([sha256_of(file) for file in sorted(folder.glob("*.safetensors"))])


def _of_run(run: Path, step: int | None) -> Path | None:
    """Its exported model, else its newest checkpoint."""
    files = Result.read(run).files
    if (model := files.get("posttrain/model") or files.get("train/model")) and not step:
        return run / model
    folder = run / files.get("train/checkpoints", "train/checkpoints")
    steps = steps_in(folder)
    if step and step not in steps:
        kept = ", ".join(map(str, steps)) or "none"
        raise BadInput(
            f"eval.step={step} is not among the run's checkpoints: {kept}. Raise checkpoint.keep."
        )
    return folder / name_of(step or steps[0]) if steps else None
