"""The decoder as a Hugging Face Llama folder, written and read without `transformers`."""

import json
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from seatrial.core.shape import Shape
from seatrial.model.decoder import Decoder

# Our mark in config.json, whose value is the version of this format.
_MARK = "seatrial_format"
_CONFIG_NAMES = {
    "layers": "num_hidden_layers",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "ffn": "intermediate_size",
    "vocab": "vocab_size",
    "rope_base": "rope_theta",
    "norm_eps": "rms_norm_eps",
}


def write_model(
    folder: Path, shape: Shape, context: int, weights: Iterable[tuple[str, Tensor]], eos: int | None
) -> None:
    tensors: dict[str, Tensor] = {}
    for name, weight in weights:
        parts = _llama_parts(name, shape)
        pieces = weight.split(list(parts.values())) if len(parts) > 1 else [weight]
        tensors |= {part: piece.clone() for part, piece in zip(parts, pieces, strict=True)}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config = {
        _MARK: 1,
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_act": "silu",
        "tie_word_embeddings": False,
        "max_position_embeddings": context,
        "dtype": "float32",
        "bos_token_id": eos,
        "eos_token_id": eos,
        **{theirs: getattr(shape, ours) for ours, theirs in _CONFIG_NAMES.items()},
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2), "utf-8")


def is_our_model(folder: Path) -> bool:
    """False for a model that other tools saved again: they keep the mark but change the rest."""
    config = json.loads((folder / "config.json").read_bytes())
    return config.get(_MARK) == 1 and "transformers_version" not in config


def read_model(folder: Path) -> tuple[Decoder, int]:
    """The model and the length of its context."""
    config = json.loads((folder / "config.json").read_bytes())
    shape = Shape(**{ours: config[theirs] for ours, theirs in _CONFIG_NAMES.items()})
    tensors = load_file(folder / "model.safetensors")
    with torch.device("meta"):
        model = Decoder(shape)
    weights = {
        name: torch.cat([tensors.pop(part) for part in _llama_parts(name, shape)])
        for name, _ in model.named_parameters()
    }
    model.load_state_dict(weights, assign=True)
    return model, config["max_position_embeddings"]


def _llama_parts(name: str, shape: Shape) -> dict[str, int]:
    """The Llama tensors that one of ours holds, each with its number of rows."""
    if not name.startswith("blocks."):
        return {
            "embed.weight": {"model.embed_tokens.weight": shape.vocab},
            "norm.weight": {"model.norm.weight": shape.hidden},
            "head.weight": {"lm_head.weight": shape.vocab},
        }[name]
    _, layer, module = name.removesuffix(".weight").split(".", 2)
    parts = {
        "attention_norm": {"input_layernorm": shape.hidden},
        "attention.qkv": {
            "self_attn.q_proj": shape.query_width,
            "self_attn.k_proj": shape.kv_width,
            "self_attn.v_proj": shape.kv_width,
        },
        "attention.out": {"self_attn.o_proj": shape.hidden},
        "ffn_norm": {"post_attention_layernorm": shape.hidden},
        "ffn.gate_up": {"mlp.gate_proj": shape.ffn, "mlp.up_proj": shape.ffn},
        "ffn.down": {"mlp.down_proj": shape.hidden},
    }[module]
    return {f"model.layers.{layer}.{part}.weight": rows for part, rows in parts.items()}
