"""Published families of decoders: a `config.json` as a shape, and a shape as a `config.json`.

A key that is left out has the value that transformers gives it.
"""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from seatrial.core.messages import tr
from seatrial.core.shape import RopeScaling, Shape, Traits

Config = Mapping[str, Any]

SCORER = "ForSequenceClassification"
MAX_LAYERS = 10_000
_QWEN = {"sliding_window": 4096, "max_window_layers": 28, "num_key_value_heads": 32}
_DEEPSEEK = {"q_lora_rank": 1536, "kv_lora_rank": 512, "v_head_dim": 128}
_DEEPSEEK |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
# Each with its class's name and its defaults. An export takes the first that computes its model.
FAMILIES: dict[str, tuple[str, Config]] = {
    "llama": ("Llama", {}),
    "arcee": ("Arcee", {"hidden_act": "relu2", "rms_norm_eps": 1e-5}),
    "mistral": ("Mistral", {"sliding_window": 4096, "num_key_value_heads": 8}),
    "mixtral": (
        "Mixtral",
        {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_key_value_heads": 8}
        | {"num_local_experts": 8, "num_experts_per_tok": 2},
    ),
    "qwen2": ("Qwen2", _QWEN),
    "qwen3": ("Qwen3", _QWEN | {"head_dim": 128}),
    "qwen2_moe": ("Qwen2Moe", _QWEN | {"num_key_value_heads": 16, "qkv_bias": True}),
    "qwen3_moe": ("Qwen3Moe", _QWEN | {"num_key_value_heads": 4}),
    "deepseek_v2": ("DeepseekV2", _DEEPSEEK | {"n_shared_experts": 2, "topk_method": "greedy"}),
    "deepseek_v3": (
        "DeepseekV3",
        _DEEPSEEK
        | {"n_shared_experts": 1, "first_k_dense_replace": 3, "routed_scaling_factor": 2.5}
        | {"n_group": 8, "topk_group": 4, "norm_topk_prob": True},
    ),
    "telechat": ("Telechat2", {"layer_norm_epsilon": 1e-5}),
}
_TELECHAT_NAMES = {
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "ffn_hidden_size": "intermediate_size",
    "layer_norm_epsilon": "rms_norm_eps",
}
# These are from DeepSeek-V3's report. Its config has neither.
_V3_BIAS_RATE, _V3_AUX_WEIGHT = 1e-3, 1e-4
_YARN = ("beta_fast", "beta_slow", "truncate", "attention_factor", "mscale", "mscale_all_dim")
# Other families' keys, which a model's own code may act on.
_CHANGES_THE_MODEL = re.compile(
    "dropout|pdrop|jitter|softcap|multiplier|clip|alibi|chunk_attention|attention_chunk|sink"
    "|logit_scale|scale_emb|scale_depth|no_rope|rotary_pct|use_logn|dynamic_ntk|^index_"
    "|^rope_interleaved$|^use_qk_norm$|^qk_layernorm$|parallel_(attn|residual)"
)
_LEFT_FROM_BLOOM = ("bias_dropout_fusion", "offset_alibi")  # TeleChat's code reads neither


def shape_of_config(given: Config) -> Shape:
    """Raises `KeyError` for a size that it lacks, and `ValueError` for what we cannot compute."""
    if (kind := given.get("model_type")) not in FAMILIES:
        raise ValueError(tr("its model_type is {}", kind))
    config = {**FAMILIES[kind][1], **given}
    if kind == "telechat":
        config |= {ours: config[theirs] for theirs, ours in _TELECHAT_NAMES.items()}
    rope = {**config, **(config.get("rope_scaling") or config.get("rope_parameters") or {})}
    for key, allowed in _fixed(kind).items():
        if (value := rope.get(key)) not in (None, *allowed):
            raise ValueError(tr("its {} is {}", key, value))
    heads, hidden = config["num_attention_heads"], config["hidden_size"]
    layers = range(config["num_hidden_layers"])
    if len(layers) > MAX_LAYERS:
        raise ValueError(tr("its {} is {}", "num_hidden_layers", len(layers)))
    fields = {
        "layers": len(layers),
        "hidden": hidden,
        "heads": heads,
        "kv_heads": config.get("num_key_value_heads") or heads,
        "head_size": config.get("head_dim") or hidden // heads,
        "ffn": config["intermediate_size"],
        "vocab": config["vocab_size"],
        "rope_base": rope.get("rope_theta", 1e4),
        "rope_scaling": _rope_scaling(rope),
        "norm_eps": config.get("rms_norm_eps", 1e-6),
        "activation": "gelu" if kind == "arcee" else "swiglu",
        "tied": config.get("tie_word_embeddings", False),
        "is_scorer": any(name.endswith(SCORER) for name in config.get("architectures") or ()),
        "qk_norm": kind.startswith("qwen3"),
        **_biases(kind, config),
        **_window(kind, config, layers),
        **(_latent(config) if kind.startswith("deepseek") else {}),
        **_experts(kind, config, layers),
    }
    if kind == "telechat":
        fields["rope_base"] *= _ntk_gain(config, fields["head_size"])
    return Shape(**fields)


def context_of(config: Config) -> int:
    """TeleChat2 rotates in another way beyond the length that it was trained at."""
    is_telechat = config.get("model_type") == "telechat"
    length = config.get("training_seqlen", 8192) if is_telechat else None
    return int(length or config.get("max_position_embeddings", 2048))


def unsupported_keys(config: Config) -> Iterator[str]:
    """Those that are set, and would change what is trained."""
    keys = (key for key, value in config.items() if value and key not in _LEFT_FROM_BLOOM)
    return filter(_CHANGES_THE_MODEL.search, keys)


def _fixed(kind: str) -> dict[str, tuple[object, ...]]:
    """Keys that we support with these values alone."""
    fixed: dict[str, tuple[object, ...]] = {
        "hidden_act": ("gelu_pytorch_tanh",) if kind == "arcee" else ("silu", "swish"),
        "partial_rotary_factor": (1,),
        "is_causal": (True,),
        "moe_layer_freq": (1,),
        "embed_layernorm": (False,),
        "apply_residual_connection_post_layernorm": (False,),
    }
    if kind not in ("llama", "arcee"):
        fixed["mlp_bias"] = (False,)
    if kind in ("mistral", "mixtral", "telechat"):
        fixed["attention_bias"] = (False,)
    if kind == "deepseek_v2":  # transformers and the model's own code disagree on the last
        fixed |= {"topk_method": ("greedy", "group_limited_greedy"), "scoring_func": ("softmax",)}
        fixed["norm_topk_prob"] = (False,)
    if kind == "deepseek_v3":
        fixed |= {"topk_method": ("noaux_tc",), "scoring_func": ("sigmoid",)}
    return fixed


def _biases(kind: str, config: Config) -> dict[str, bool]:
    if kind == "telechat":
        return {"out_bias": True, "down_bias": True}
    if kind.startswith("qwen2"):
        return {"qkv_bias": kind == "qwen2" or config["qkv_bias"]}
    attention, dense = bool(config.get("attention_bias")), bool(config.get("mlp_bias"))
    return {"qkv_bias": attention, "out_bias": attention, "up_bias": dense, "down_bias": dense}


def _window(kind: str, config: Config, layers: range) -> dict[str, Any]:
    is_qwen, types = kind.startswith("qwen"), config.get("layer_types") or ()
    if others := set(types) - {"full_attention", *["sliding_attention"] * is_qwen}:
        raise ValueError(tr("its {} is {}", "layer_types", min(others)))
    has_one = config.get("use_sliding_window") if is_qwen else kind in ("mistral", "mixtral")
    if not (has_one and (window := config.get("sliding_window"))):
        return {}
    if not is_qwen or kind == "qwen3_moe":
        return {"window": window}
    if types:
        chosen = [n for n in layers if types[n] == "sliding_attention"]
    elif kind == "qwen2_moe":
        chosen = [*layers[: config["max_window_layers"] : 2]]
    else:
        chosen = [*layers[config["max_window_layers"] :]]
    some = chosen if len(chosen) < len(layers) else None
    return {"window": window, "window_layers": some} if chosen else {}


def _latent(config: Config) -> dict[str, Any]:
    is_v2 = config["model_type"] == "deepseek_v2"
    return {
        "head_size": config["qk_nope_head_dim"] + config["qk_rope_head_dim"],
        "kv_rank": config["kv_lora_rank"],
        "q_rank": config["q_lora_rank"] or None,
        "rope_size": config["qk_rope_head_dim"],
        "value_size": config["v_head_dim"],
        "rope_interleaved": is_v2 or bool(config.get("rope_interleave", True)),
    }


def _experts(kind: str, config: Config, layers: range) -> dict[str, Any]:
    if kind != "mixtral" and not kind.endswith(("_moe", "_v2", "_v3")):
        return {}
    top_k = config["num_experts_per_tok"]
    # transformers' balancing loss is `top_k` at an even load, and ours is 1.
    fields = {"aux_weight": min(1, config.get("router_aux_loss_coef", 1e-3) * (top_k or 1))}
    if kind == "mixtral":
        return fields | {"experts": config["num_local_experts"], "top_k": top_k}
    ffn = config["moe_intermediate_size"]
    if kind.startswith("qwen"):
        experts = config.get("num_local_experts") or config["num_experts"]
        every, only = config.get("decoder_sparse_step", 1), config.get("mlp_only_layers") or ()
        dense = [n for n in layers if n in only or (n + 1) % every]
        if kind == "qwen2_moe":
            fields |= {"shared_ffn": config["shared_expert_intermediate_size"], "shared_gate": True}
    else:
        experts, is_v3 = config["n_routed_experts"], kind == "deepseek_v3"
        dense = [*layers[: config.get("first_k_dense_replace") or 0]]
        fields = {
            "aux_weight": _V3_AUX_WEIGHT if is_v3 else config.get("aux_loss_alpha", 1e-3),
            "shared_ffn": ffn * (config["n_shared_experts"] or 0),
            "gate_scale": config.get("routed_scaling_factor", 1.0),
            **({"scoring": "sigmoid", "bias_rate": _V3_BIAS_RATE} if is_v3 else {}),
        }
        if is_v3 or config["topk_method"] != "greedy":
            fields |= {"expert_groups": config["n_group"], "top_groups": config["topk_group"]}
    if not experts or len(dense) == len(layers):
        return {}
    if dense:
        fields |= {"dense_layers": dense, "dense_ffn": config["intermediate_size"]}
    normalizes = bool(config.get("norm_topk_prob"))
    return fields | {"experts": experts, "top_k": top_k, "ffn": ffn, "normalize_gates": normalizes}


def _rope_scaling(rope: Config) -> RopeScaling | None:
    match rope.get("rope_type") or rope.get("type") or "default":
        case "default":
            return None
        case "linear":
            return RopeScaling(factor=rope["factor"])
        case "llama3":
            context = rope["original_max_position_embeddings"]
            turns = (rope["low_freq_factor"] / context, rope["high_freq_factor"] / context)
            return RopeScaling(factor=rope["factor"], ramp=turns)
        case "yarn":
            context = rope.get("original_max_position_embeddings") or context_of(rope)
            return RopeScaling(
                factor=rope.get("factor") or context_of(rope) / context,
                original_context=context,
                **{key: rope[key] for key in _YARN if rope.get(key) or rope.get(key) is False},
            )
        case other:
            raise ValueError(tr("its {} is {}", "rope_scaling", other))


def _ntk_gain(config: Config, head_size: int) -> float:
    """TeleChat2's dynamic NTK, at every length up to the one that it was trained at."""
    doublings = math.ceil(math.log2(context_of(config) / config.get("base_seqlen", 8192)))
    return max(1, 2 ** (doublings + 1) - 1) ** (head_size / (head_size - 2))


def config_of(shape: Shape, context: int) -> dict[str, Any] | None:
    """None if no family computes this decoder."""
    for kind in () if shape.is_pangu else FAMILIES:
        with suppress(ValueError, KeyError):
            if not differences(shape_of_config(config := _written(shape, kind, context)), shape):
                return config
    return None


def differences(first: Shape, second: Shape) -> list[str]:
    """The keys by which two decoders compute other logits."""
    ours, theirs = _computed(first), _computed(second)
    return [key for key in ours | theirs if ours.get(key) != theirs.get(key)]


def _computed(shape: Shape) -> dict[str, Any]:
    names = ["architecture", "layers", "hidden", "heads", "kv_heads", "head_size", "ffn", "vocab"]
    names += ["positions", "rope_base", "activation", "tied", "experts", "kv_rank", "q_rank"]
    names += [name for name in Traits.model_fields if name.endswith(("_bias", "_norm", "_eps"))]
    layers = range(shape.layers)
    found: dict[str, Any] = {"window": [*map(shape.window_of, layers)]}
    if shape.kv_rank:
        names += ["rope_interleaved"]
        found |= {"rope_size": shape.rotated_size, "value_size": shape.head_value_size}
    if shape.experts:
        names += ["top_k", "shared_ffn", "shared_gate", "scoring", "normalize_gates", "gate_scale"]
        names += ["expert_groups", "top_groups"]
        found["dense_layers"] = dense = [n for n in layers if not shape.has_experts(n)]
        found |= {"dense_ffn": dense and shape.dense_width, "bias_rate": shape.bias_rate is None}
    return {name: getattr(shape, name) for name in (*names, "rope_scaling")} | found


def rope_keys(shape: Shape) -> dict[str, Any]:
    """In the form that transformers 4 and 5 both read."""
    if not (scaling := shape.rope_scaling):
        return {"rope_theta": shape.rope_base}
    keys: dict[str, Any] = {"rope_type": "linear", "factor": scaling.factor}
    if context := scaling.original_context:
        keys |= {"rope_type": "yarn", "original_max_position_embeddings": context}
        keys |= scaling.model_dump(include={*_YARN}, exclude_defaults=True)
    elif ramp := scaling.ramp:
        context = 2 ** max(0, round(-math.log2(ramp[0])))  # so that dividing by it is exact
        keys |= {"rope_type": "llama3", "original_max_position_embeddings": context}
        keys |= {"low_freq_factor": ramp[0] * context, "high_freq_factor": ramp[1] * context}
    return {"rope_theta": shape.rope_base, "rope_scaling": keys}


def _written(shape: Shape, kind: str, context: int) -> dict[str, Any]:
    """As near to the shape as the family can come."""
    layers = range(shape.layers)
    config = {
        "architectures": [f"{FAMILIES[kind][0]}ForCausalLM"],
        "model_type": kind,
        "hidden_act": "silu" if shape.is_gated else "gelu_pytorch_tanh",
        "tie_word_embeddings": shape.tied,
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.hidden,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "intermediate_size": shape.ffn if kind == "mixtral" else shape.dense_width,
        "vocab_size": shape.vocab,
        "rms_norm_eps": shape.norm_eps,
        "max_position_embeddings": context,
        **rope_keys(shape),
    }
    if kind == "telechat":
        config |= {theirs: config.pop(ours) for theirs, ours in _TELECHAT_NAMES.items()}
        return config | {"training_seqlen": context, "base_seqlen": context}
    config |= {"qkv_bias": shape.qkv_bias} if kind == "qwen2_moe" else {}
    config |= {"attention_bias": True} if shape.out_bias else {}
    config |= {"mlp_bias": True} if shape.up_bias else {}
    config |= {} if kind.startswith("deepseek") else {"head_dim": shape.head_size}
    if kind.startswith(("mi", "qwen")):
        config["sliding_window"] = shape.window
    if kind.startswith("qwen") and shape.window:
        types = [f"{'sliding' if shape.window_of(n) else 'full'}_attention" for n in layers]
        config |= {"use_sliding_window": True, "layer_types": types}
    if kind == "mixtral":
        return config | {"num_local_experts": shape.experts, "num_experts_per_tok": shape.top_k}
    dense = [n for n in layers if not shape.has_experts(n)]
    routing = {
        "num_experts_per_tok": shape.top_k,
        "moe_intermediate_size": shape.ffn,
        "norm_topk_prob": shape.normalize_gates,
    }
    if kind.endswith("_moe"):
        config |= routing | {"num_experts": shape.experts, "mlp_only_layers": dense}
        config |= {"shared_expert_intermediate_size": shape.shared_ffn} if shape.shared_ffn else {}
    if kind.startswith("deepseek"):
        config |= routing | _deepseek_keys(shape, kind) | {"first_k_dense_replace": len(dense)}
    return config


def _deepseek_keys(shape: Shape, kind: str) -> dict[str, Any]:
    method = "group_limited_greedy" if shape.expert_groups > 1 else "greedy"
    return {
        "kv_lora_rank": shape.kv_rank,
        "q_lora_rank": shape.q_rank,
        "qk_rope_head_dim": shape.rotated_size,
        "qk_nope_head_dim": shape.head_size - shape.rotated_size,
        "v_head_dim": shape.head_value_size,
        "rope_interleave": shape.rope_interleaved,
        "n_routed_experts": shape.experts,
        "n_shared_experts": shape.shared_ffn // shape.ffn,
        "routed_scaling_factor": shape.gate_scale,
        "n_group": shape.expert_groups,
        "topk_group": shape.top_groups,
        "topk_method": method if kind == "deepseek_v2" else "noaux_tc",
        "num_nextn_predict_layers": 0,
    }
