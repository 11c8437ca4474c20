"""Layouts by name, such as `moe dp=2 ep=2 zero=1`, and how far their runs are from the oracle's."""

import json

from rig.families import TINY_FAMILIES, save_tiny
from rig.jobs import DENSE, MOE, PANGU, run, tiny_job
from seatrial.checkpoint.manifest import Export
from seatrial.distributed.layout import Layout
from seatrial.model.config import shape_in

TIED_GELU = DENSE.model_copy(update={"tied": True, "activation": "gelu"})
SHAPES = {"dense": DENSE, "moe": MOE, "pangu": PANGU, "tied_gelu": TIED_GELU}
_DOCUMENT_END = 7
_LATENT = {"kv_heads": 4, "kv_rank": 16, "q_rank": 16, "rope_size": 4, "window": 5}
_ROUTING = {"scoring": "sigmoid", "expert_groups": 2, "bias_rate": 0.01, "shared_ffn": 16}
DEEPSEEK = MOE.model_copy(update=_LATENT | _ROUTING | {"dense_layers": (0,)})


def job_named(case, tokens, folder, **changes):
    model, *settings = case.split()
    values = {
        key: json.loads(value) if value[0] in "[t0123456789" else value
        for key, value in (s.split("=") for s in settings)
    }
    fields = {
        key: values.pop(key) for key in ("micro_batch", "precision", "compile") if key in values
    }
    if values.pop("mask_documents", False):
        fields["document_end"] = _DOCUMENT_END
    if model in TINY_FAMILIES:  # it goes on from transformers' own weights
        start = folder / f"{model} at first"
        fields["start"] = start if start.exists() else save_tiny(start, model)
    shape = shape_in(start)[0] if "start" in fields else (SHAPES | {"deepseek": DEEPSEEK})[model]
    export = Export(folder=folder / case, tokenizer=None)
    fields |= {"shape": shape, "layout": Layout(**values), "export": export}
    return tiny_job(tokens, case, **fields | changes)


def model_of(case):
    """What of a case decides the numbers: its layout does not."""
    return " ".join(word for word in case.split() if "=" not in word or "mask_" in word)


def run_by_size(jobs, folder):
    histories = {}
    for ranks in sorted({job.layout.ranks for job in jobs}):
        histories |= run([job for job in jobs if job.layout.ranks == ranks], folder)
    return histories


def worst_errors(history, reference):
    """The largest relative error of any step's loss, and of any step's gradient norm."""
    pairs = list(zip(history.steps, reference.losses, reference.norms, strict=True))
    return (
        max(abs(step.loss / loss - 1) for step, loss, _ in pairs),
        max(abs(step.grad_norm / norm - 1) for step, _, norm in pairs),
    )
