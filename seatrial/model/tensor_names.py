"""What each family calls our tensors, and which rows of theirs are which of ours."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from seatrial.core.shape import COLOURS, Shape

_ENDS = {"embed": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"}
_ATTENTION = {
    "out": "o_proj",
    "q_norm": "q_norm",
    "k_norm": "k_norm",
    "q_in": "q_a_proj",
    "q_in_norm": "q_a_layernorm",
    "kv_in": "kv_a_proj_with_mqa",
    "kv_in_norm": "kv_a_layernorm",
    "kv": "kv_b_proj",
}
_TELECHAT = {
    "model.embed_tokens": "transformer.word_embeddings",
    "model.norm": "transformer.ln_f",
    "model.layers": "transformer.h",
    "self_attn.o_proj": "self_attention.dense",
    "self_attn.q_proj": "self_attention.query",
}
VISION_TOWER = "vision_tower.vision_model"
_VISION = {
    "patches": f"{VISION_TOWER}.embeddings.patch_embedding",
    "positions": f"{VISION_TOWER}.embeddings.position_embedding",
    "projector.up": "multi_modal_projector.linear_1",
    "projector.down": "multi_modal_projector.linear_2",
}
_VISION_BLOCK = {
    "attention_norm": ["layer_norm1"],
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "out": ["self_attn.out_proj"],
    "ffn_norm": ["layer_norm2"],
    "ffn.up": ["mlp.fc1"],
    "ffn.down": ["mlp.fc2"],
}


class Theirs(NamedTuple):
    name: str
    size: tuple[int, ...]
    rows: list[range]
    """Ours, in their order."""


def their_tensors(
    name: str, size: tuple[int, ...], shape: Shape, config: Mapping[str, Any]
) -> list[Theirs]:
    """One of our tensors, as the family that the config names stores it."""
    kind = config.get("text_config", config)["model_type"]
    if kind.startswith("seatrial"):
        return [Theirs(name, size, [range(size[0])])]
    module, _, leaf = name.rpartition(".")
    if module.startswith("vision."):
        modules = _vision(module.removeprefix("vision."))
    else:
        modules = [
            f"{'language_model.' * bool(shape.patches)}{one}" for one in _text(module, shape, kind)
        ]
    if name.endswith("router.bias"):
        leaf = "e_score_correction_bias"
    if name == "vision.patches.weight":
        kernel = (size[0], COLOURS, shape.patch_size, shape.patch_size)
        return [Theirs(f"{modules[0]}.{leaf}", kernel, [range(size[0])])]
    each = size[0] // len(modules)
    rows = [[range(n * each, (n + 1) * each)] for n in range(len(modules))]
    if module.endswith("attention.qkv"):
        keys, values = shape.query_width, shape.query_width + shape.kv_width
        rows = [[range(keys)], [range(keys, values)], [range(values, size[0])]]
        if kind == "telechat":  # each head's key lies beside its value
            heads, head = range(0, shape.kv_width, shape.head_size), shape.head_size
            rows[1:] = [[range(at + n, at + n + head) for n in heads for at in (keys, values)]]
    return [
        Theirs(f"{one}.{leaf}", (sum(map(len, own)), *size[1:]), own)
        for one, own in zip(modules, rows, strict=True)
    ]


def their_names(shape: Shape, kind: str) -> set[str]:
    """All that a published family's text model may store, found without building the decoder."""
    ours = ["embed.weight", "norm.weight", "head.weight"]
    for layer in range(shape.layers):
        ours += [f"blocks.{layer}.{name}" for name in _tensors_of_block(shape, layer)]
    names = set()
    for module, _, leaf in (name.rpartition(".") for name in ours):
        is_routers = module.endswith("router") and leaf == "bias"
        stored = "e_score_correction_bias" if is_routers else leaf
        names |= {f"{one}.{stored}" for one in _text(module, shape, kind)}
    return names


def _tensors_of_block(shape: Shape, layer: int) -> Iterator[str]:
    latent = ["kv_in", *["q_in"] * bool(shape.q_rank)]
    inward = latent if shape.kv_rank else ["qkv"]
    others = ["q", "kv", *(f"{one}_norm" for one in latent)] if shape.kv_rank else []
    others += ["q_norm", "k_norm"] * shape.qk_norm
    biased = {f"attention.{one}": shape.has_bias("qkv") for one in inward}
    biased |= dict.fromkeys(
        ("attention_norm", "ffn_norm", *(f"attention.{x}" for x in others)), False
    )
    biased["attention.out"] = shape.has_bias("out")
    if shape.has_experts(layer):
        owners = [
            *(f"experts.{n}" for n in range(shape.experts)),
            *["shared"] * bool(shape.shared_ffn),
        ]
        biased |= {f"ffn.{one}.{matrix}": False for one in owners for matrix in ("gate_up", "down")}
        biased |= {"ffn.shared_gate": False} if shape.shared_gate else {}
        biased["ffn.router"] = shape.bias_rate is not None
    else:
        biased["ffn.gate_up" if shape.is_gated else "ffn.up"] = shape.has_bias("up")
        biased["ffn.down"] = shape.has_bias("down")
    for module, has_bias in biased.items():
        yield from (f"{module}.{leaf}" for leaf in ("weight", *["bias"] * has_bias))


def _text(module: str, shape: Shape, kind: str) -> list[str]:
    if not (place := re.fullmatch(r"blocks\.(\d+)\.(.+)", module)):
        names = ["score" if module == "head" and shape.is_scorer else _ENDS[module]]
    else:
        names = [f"model.layers.{place[1]}.{one}" for one in _in_block(place[2], shape, kind)]
    for usual, own in _TELECHAT.items() if kind == "telechat" else ():
        names = [name.replace(usual, own) for name in names]
    return names


def _in_block(module: str, shape: Shape, kind: str) -> list[str]:
    part, _, inner = module.partition(".")
    if not inner:
        return ["input_layernorm" if part == "attention_norm" else "post_attention_layernorm"]
    if inner == "qkv":
        is_fused = kind == "telechat"
        rest = (
            ["self_attention.key_value"] if is_fused else ["self_attn.k_proj", "self_attn.v_proj"]
        )
        return ["self_attn.q_proj", *rest]
    if part == "attention":
        return [f"self_attn.{_ATTENTION.get(inner) or ('q_b_proj' if shape.q_rank else 'q_proj')}"]
    owner, _, matrix = inner.rpartition(".")
    if kind == "mixtral":
        ends = {"router": ["gate"], "gate_up": [f"{owner}.w1", f"{owner}.w3"]}
        return [f"block_sparse_moe.{one}" for one in ends.get(matrix, [f"{owner}.w2"])]
    if owner == "shared":
        owner = "shared_expert" if kind == "qwen2_moe" else "shared_experts"
    ends = {"router": ["gate"], "shared_gate": ["shared_expert_gate"]}
    ends["gate_up"] = ["gate_proj", "up_proj"]
    return [
        ".".join(filter(None, ["mlp", owner, one])) for one in ends.get(matrix, [f"{matrix}_proj"])
    ]


def _vision(module: str) -> list[str]:
    if place := re.fullmatch(r"blocks\.(\d+)\.(.+)", module):
        return [
            f"{VISION_TOWER}.encoder.layers.{place[1]}.{one}" for one in _VISION_BLOCK[place[2]]
        ]
    return [_VISION[module]]
