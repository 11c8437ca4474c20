"""A model that sits an exam: one of ours, or any Hugging Face causal model."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from tokenizers import Tokenizer
from torch import Tensor

from seatrial.core.errors import BadInput
from seatrial.model.huggingface import is_our_model, read_model

_CONTEXT_IF_UNSTATED = 2048


@dataclass(frozen=True)
class Examinee:
    context: int
    encode: Callable[[str], list[int]]
    """A text's tokens, with nothing added. A special token's name in the text stays text."""
    opening: list[int]
    """What the model expects before any text."""
    logits: Callable[[Tensor, Tensor, Tensor], Tensor]
    """From a right-padded batch, rows and positions: the logits at those places."""


def load_examinee(folder: Path, device: torch.device) -> Examinee:
    try:
        return _ours(folder, device) if is_our_model(folder) else _outside(folder, device)
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        reason = str(error).strip().splitlines()[0]
        raise BadInput(
            f"eval.model={folder} cannot be loaded as a causal model: {reason}"
        ) from error


def _ours(folder: Path, device: torch.device) -> Examinee:
    model, context = read_model(folder)
    model.to(device)
    tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8"))
    tokenizer.encode_special_tokens = True
    return Examinee(
        context=context,
        encode=lambda text: tokenizer.encode(text, add_special_tokens=False).ids,
        opening=[],
        logits=lambda tokens, rows, positions: model.head(model(tokens)[rows, positions]),
    )


def _outside(folder: Path, device: torch.device) -> Examinee:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    model, loading = AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.float32 if device.type == "cpu" else "auto",
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
    )
    # transformers makes up both of these with only a warning, and the score would be noise.
    if missing := sorted(loading["missing_keys"]):
        raise ValueError(f"its files lack {len(missing)} weights, such as {missing[0]}")
    if not (plain := tokenizer.encode("答案A", add_special_tokens=False)):
        raise ValueError("it has no tokenizer files")
    model.to(device).eval()
    can_choose = "logits_to_keep" in inspect.signature(model.forward).parameters

    def logits(tokens: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
        if not can_choose:
            return model(tokens, use_cache=False).logits[rows, positions]
        kept, index = positions.unique(return_inverse=True)
        return model(tokens, use_cache=False, logits_to_keep=kept).logits[rows, index]

    first = tokenizer.encode("答案A")[0]
    config = model.config.get_text_config()
    return Examinee(
        context=getattr(config, "max_position_embeddings", None) or _CONTEXT_IF_UNSTATED,
        encode=lambda text: tokenizer.encode(
            text, add_special_tokens=False, split_special_tokens=True, verbose=False
        ),
        opening=[first] if first == tokenizer.bos_token_id != plain[0] else [],
        logits=logits,
    )
