"""The tokenizer of a Hugging Face folder, with its chat template and its special tokens."""

from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models


def tokenizer_in(folder: Path) -> Any:
    """transformers' tokenizer, splitting text as tokenizer.json does, and so as a corpus is split.

    transformers 5 takes only the vocabulary from that file, and the steps from the class that the
    config names. SmolLM2 names GPT-2's, which does not set digits apart.
    """
    from transformers import AutoTokenizer  # seconds that a refusal need not wait for

    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if (file := folder / "tokenizer.json").exists() and hasattr(tokenizer, "backend_tokenizer"):
        own = Tokenizer.from_str(file.read_text("utf-8-sig"))
        if isinstance(own.model, models.BPE):
            own.model.dropout = None  # it would give other tokens each time
        for step in ("normalizer", "pre_tokenizer", "model", "decoder"):
            setattr(tokenizer.backend_tokenizer, step, getattr(own, step))
    return tokenizer
