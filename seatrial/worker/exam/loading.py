"""Loads a model for an exam: our export or checkpoint, or any Hugging Face causal model."""

import json
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError
from tokenizers import Tokenizer
from torch import Tensor

from seatrial.core.checkpoints import steps_among, verified
from seatrial.core.errors import BadInput, first_line
from seatrial.core.jobs import CheckpointOrigin, ScoreJob
from seatrial.core.model_config import shape_in
from seatrial.model.decoder import Decoder
from seatrial.model.huggingface import is_our_model, read_model
from seatrial.model.visibility import Keys, Visibility
from seatrial.worker.engine.config import DTYPES
from seatrial.worker.exam.examinees import Examinee
from seatrial.worker.exam.packing import Row
from seatrial.worker.tensor_files import open_shares


def load_examinee(job: ScoreJob, device: torch.device) -> Examinee:
    folder, dtype = job.model, DTYPES[job.precision]
    try:
        if origin := job.origin:
            model = _from_checkpoint(folder, origin)
            return _ours(model.to(device, dtype), origin.context, origin.tokenizer, device)
        # Only transformers' tokenizers read a chat template, and it has no class for PanGu-α.
        if is_our_model(folder) and (not job.prompting.chat or shape_in(folder)[0].is_pangu):
            model, context = read_model(folder)
            return _ours(model.to(device, dtype), context, folder, device)
        from seatrial.worker.exam.outside import load_outside

        return load_outside(folder, device, dtype)
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        reason = first_line(error)
        raise BadInput(
            f"eval.model={folder} cannot be loaded as a causal model: {reason}"
        ) from error


def _from_checkpoint(folder: Path, origin: CheckpointOrigin) -> Decoder:
    if not (manifest := verified(folder, steps_among([folder.name])[0])):
        raise ValueError("the checkpoint is damaged")
    with open_shares(folder / name for name in manifest.sha256) as (_, read):
        return Decoder.loaded(origin.shape, lambda name, _: read(f"weight/{name}"))


def reader_of(model: Decoder) -> Callable[[Row], tuple[Tensor, Keys]]:
    def read(row: Row) -> tuple[Tensor, Keys]:
        visibility = Visibility(row.positions, row.mask, row.past)
        features = model(row.tokens[None], visibility=visibility)[0]
        return model.head(features[row.reads]), visibility.present

    return read


def _ours(model: Decoder, context: int, folder: Path, device: torch.device) -> Examinee:
    tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8"))
    tokenizer.encode_special_tokens = True
    settings = json.loads((folder / "tokenizer_config.json").read_bytes())
    end = tokenizer.token_to_id(settings.get("eos_token") or "")

    return Examinee(
        context=context,
        device=device,
        encode=lambda texts, _: [tokenizer.encode(t, add_special_tokens=False).ids for t in texts],
        decode=tokenizer.decode,
        opening=[],
        ends=frozenset([] if end is None else [end]),
        read=reader_of(model),
    )
