"""Any Hugging Face causal model, for an exam. None of the code that comes with it is run."""

import inspect
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, DynamicCache

from seatrial.core.messages import ngettext, tr
from seatrial.evaluation.language_model import LanguageModel, Pack, Row
from seatrial.evaluation.prompts import encode, written_out
from seatrial.evaluation.replies import has_block
from seatrial.model.attending import Keys
from seatrial.model.config import read_config
from seatrial.model.tokenizer import tokenizer_in
from seatrial.model.weight_files import QUANTISED

_CONTEXT_IF_UNSTATED = 2048


def load_huggingface(folder: Path, device: torch.device, dtype: torch.dtype) -> LanguageModel:
    model, loading = AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, use_safetensors=True, trust_remote_code=False, output_loading_info=True
    )
    # transformers makes up both of these with only a warning, and the score would be noise.
    if missing := sorted(loading["missing_keys"]):
        raise ValueError(
            ngettext(
                "its files lack {} weight, {}",
                "its files lack {} weights, such as {}",
                len(missing),
                len(missing),
                missing[0],
            )
        )
    # It passes over a quantisation that it does not know, and would use the weights unscaled.
    for name in sorted(filter(QUANTISED.search, loading["unexpected_keys"])):
        raise ValueError(tr("its weights are quantised, and {} would not be applied", name))
    model.to(device).eval()
    config = model.config.get_text_config()
    context = getattr(config, "max_position_embeddings", None) or _CONTEXT_IF_UNSTATED
    read = _read_packed if _can_pack(model, device, context) else _read_one_by_one
    return with_its_tokenizer(folder, partial(read, model), context, device)


def with_its_tokenizer(
    folder: Path, read: Callable[[Row], tuple[Tensor, Keys]], context: int, device: torch.device
) -> LanguageModel:
    tokenizer = tokenizer_in(folder)
    if not (plain := tokenizer.encode("答案A", add_special_tokens=False)):
        raise ValueError(tr("it has no tokenizer files"))
    first, generation = tokenizer.encode("答案A")[0], folder / "generation_config.json"
    ends = read_config(generation if generation.exists() else folder).get("eos_token_id")
    added = tokenizer.added_tokens_decoder.items()
    unseen = {n for n, token in added if token.special and not has_block(token.content)}
    return LanguageModel(
        context=context,
        device=device,
        encode=partial(encode, tokenizer),
        decode=lambda tokens: tokenizer.decode([one for one in tokens if one not in unseen]),
        opening=[first] if first == tokenizer.bos_token_id != plain[0] else [],
        ends=frozenset([tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])]),
        read=read,
        chat=partial(written_out, tokenizer, tr("Set eval.chat=false."))
        if tokenizer.chat_template
        else None,
    )


def _read_packed(model: Any, row: Row) -> tuple[Tensor, Keys]:
    cache, mask = DynamicCache(), None
    for layer, (keys, values) in enumerate(row.past):
        cache.update(keys, values, layer)
    if row.mask is not None:
        mask = torch.zeros(1, 1, *row.mask.shape, dtype=model.dtype, device=row.mask.device)
        mask.masked_fill_(~row.mask, torch.finfo(model.dtype).min)
    cache_name = "cache" if _takes(model, "cache") else "past_key_values"  # by the version
    inputs = {"attention_mask": mask, "position_ids": row.positions[None], cache_name: cache}
    logits = _logits(model, row.tokens, row.reads, use_cache=True, **inputs)
    return logits, [(layer.keys, layer.values) for layer in cache.layers]


def _read_one_by_one(model: Any, row: Row) -> tuple[Tensor, Keys]:
    """Logits without packing, for a model that takes no mask of ours. It has no KV cache."""
    tokens = torch.cat([*(past.flatten() for past, _ in row.past), row.tokens])
    known, logits = len(tokens) - len(row.tokens), dict[int, Tensor]()
    reads = row.reads.tolist()
    for read in sorted(reads, reverse=True):
        if read not in logits:
            path = (
                list(range(read + 1))
                if row.mask is None
                else row.mask[read].nonzero()[:, 0].tolist()
            )
            on_path = {
                column - known: at for at, column in enumerate(path) if column - known in reads
            }
            places = torch.tensor(list(on_path.values()), device=tokens.device)
            logits |= zip(
                on_path, _logits(model, tokens[path], places, use_cache=False), strict=True
            )
    kept = tokens.view(1, 1, -1, 1)
    return torch.stack([logits[read] for read in reads]), [(kept, kept)]


def _logits(model: Any, tokens: Tensor, places: Tensor, **inputs: Any) -> Tensor:
    if _takes(model, "logits_to_keep"):
        return model(tokens[None], logits_to_keep=places, **inputs).logits[0]
    return model(tokens[None], **inputs).logits[0, places]


def _takes(model: Any, argument: str) -> bool:
    return argument in inspect.signature(model.forward).parameters


@torch.inference_mode()
def _can_pack(model: Any, device: torch.device, context: int) -> bool:
    """Tries a packed row. ALiBi and recurrent layers ignore a mask or positions, or raise."""
    config = model.config.get_text_config()
    # Our mask would take the place of a window, which a short trial cannot show.
    windows = ("sliding_window", "window_size", "attention_chunk_size")
    if any((getattr(config, name, None) or context) < context for name in windows):
        return False
    if "longrope" in str(getattr(config, "rope_parameters", "")):  # it changes with a row's length
        return False
    texts = [(1, 2, 3), (1, 2, 4, 5, 6), (1, 2, 7, 3)]
    answers = []
    for read in (_read_packed, _read_one_by_one):
        try:
            pack = Pack()
            _, present = read(model, pack.row(pack.add(texts[0], 2)[-1:], device))
            pack = pack.following(texts[1], 4, present)
            ends = [pack.add(text, len(text) - 1)[-1] for text in texts[1:]]
            answers.append(read(model, pack.row(ends, device))[0].float())
        except Exception:
            return False
    limit = 1e-4 if model.dtype == torch.float32 else 5e-2
    return bool(
        (answers[0] - answers[1]).norm() <= limit * answers[1].std() * answers[1].numel() ** 0.5
    )
