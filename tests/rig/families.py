"""Each family's config, tiny and as published, and transformers' model of it."""

import json
import re

import torch
from safetensors.torch import load_file, save_file

_TINY = {
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 44,
    "vocab_size": 67,
    "max_position_embeddings": 64,
    "initializer_range": 0.1,
}
_YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 16}
_LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_WINDOW = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 2}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
_LATENT = {
    **_EXPERTS,
    "num_key_value_heads": 4,
    "kv_lora_rank": 12,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 4,
    "v_head_dim": 6,
    "n_routed_experts": 8,
    "first_k_dense_replace": 1,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
}
_OWN = {
    "llama": {
        "attention_bias": True,
        "mlp_bias": True,
        "rope_scaling": _LLAMA_3 | {"original_max_position_embeddings": 16},
    },
    "mistral": {"sliding_window": 5},
    "mixtral": {"num_local_experts": 4},
    "qwen2": _WINDOW | {"rope_scaling": _YARN, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 16},
    "qwen2_moe": _EXPERTS | _WINDOW | {"num_experts": 4, "shared_expert_intermediate_size": 36},
    "qwen3_moe": _EXPERTS | {"num_experts": 4, "norm_topk_prob": True, "mlp_only_layers": [1]},
    "deepseek_v2": _LATENT
    | {"q_lora_rank": None, "topk_method": "group_limited_greedy"}
    | {"rope_scaling": _YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}},
    "deepseek_v3": _LATENT
    | {"q_lora_rank": 20, "rope_scaling": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.8}},
}
TINY_FAMILIES = [*_OWN, "telechat"]


def _dense(kind, layers, hidden, ffn, heads, kv_heads, vocab, **more):
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": ffn}
    heads = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return {"model_type": kind, "vocab_size": vocab, **sizes, **heads, **more}


_OF_LLAMA_3 = {
    "rope_theta": 5e5,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131072,
    "rope_scaling": _LLAMA_3 | {"original_max_position_embeddings": 8192},
}
_OF_DEEPSEEK = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
# By the name of the shipped shape, where there is one.
PUBLISHED = {
    "llama3_1_8b": _dense("llama", 32, 4096, 14336, 32, 8, 128256, **_OF_LLAMA_3),
    "llama3_1_70b": _dense("llama", 80, 8192, 28672, 64, 8, 128256, **_OF_LLAMA_3),
    "Mistral-7B": _dense("mistral", 32, 4096, 14336, 32, 8, 32000),
    "Mixtral-8x7B": _dense("mixtral", 32, 4096, 14336, 32, 8, 32000),
    "qwen2_5_72b": _dense(
        "qwen2", 80, 8192, 29568, 64, 8, 152064, rope_theta=1e6, rms_norm_eps=1e-5
    ),
    "Qwen3-0.6B": _dense("qwen3", 28, 1024, 3072, 16, 8, 151936, tie_word_embeddings=True),
    "Qwen2-57B-A14B": _dense("qwen2_moe", 28, 3584, 18944, 28, 4, 151936)
    | {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 2560}
    | {"shared_expert_intermediate_size": 20480},
    "qwen3_30b_a3b": _dense("qwen3_moe", 48, 2048, 6144, 32, 4, 151936, rope_theta=1e6)
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    | {"head_dim": 128, "norm_topk_prob": True},
    "DeepSeek-V2": _dense("deepseek_v2", 60, 5120, 12288, 128, 128, 102400)
    | {"n_routed_experts": 160, "num_experts_per_tok": 6, "moe_intermediate_size": 1536}
    | {"first_k_dense_replace": 1, "topk_method": "group_limited_greedy"}
    | {"n_group": 8, "topk_group": 3, "routed_scaling_factor": 16.0},
    "deepseek_v3": _dense("deepseek_v3", 61, 7168, 18432, 128, 128, 129280)
    | {"n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048}
    | {"rope_scaling": _OF_DEEPSEEK | {"mscale": 1.0, "mscale_all_dim": 1.0}}
    | {"max_position_embeddings": 163840, "num_nextn_predict_layers": 1}
    | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}},
    "TeleChat2-115B": {"model_type": "telechat", "n_layer": 96, "hidden_size": 8192, "n_head": 64}
    | {"num_key_value_heads": 8, "ffn_hidden_size": 40960, "vocab_size": 131072},
}


def model_of(config):
    """transformers has no TeleChat2. It is Llama with a bias on two projections, as vLLM has it."""
    from transformers import AutoConfig, AutoModelForCausalLM

    keys = {key: value for key, value in config.items() if key != "quantization_config"}
    if (kind := keys.pop("model_type")) != "telechat":
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **keys))
    sizes = [config[key] for key in ("n_layer", "hidden_size", "ffn_hidden_size", "n_head")]
    llama = _dense("llama", *sizes, config["num_key_value_heads"], config["vocab_size"])
    model = model_of(llama | {"rms_norm_eps": 1e-5, "initializer_range": 0.1})
    for layer in model.model.layers:
        for projection in (layer.self_attn.o_proj, layer.mlp.down_proj):
            projection.bias = torch.nn.Parameter(torch.zeros(config["hidden_size"]))
    return model


def save_tiny(folder, kind, **changes):
    """No weight, norm or bias has a value that would hide a mix-up."""
    torch.manual_seed(0)
    config = {"model_type": kind, **_TINY, **_OWN.get(kind, {}), **changes}
    if kind == "telechat":
        sizes = {"n_layer": 3, "hidden_size": 32, "n_head": 4, "ffn_hidden_size": 44}
        config = sizes | {"model_type": kind, "num_key_value_heads": 2, "vocab_size": 67} | changes
    model = model_of(config)
    for name, tensor in model.state_dict().items():
        if tensor.dim() == 1:
            tensor.normal_("norm.weight" in name, 0.1)
    if kind != "telechat":
        model.save_pretrained(folder)
        return folder
    folder.mkdir(parents=True)
    weights = model.state_dict()
    for name in [name for name in weights if "k_proj" in name]:
        pair = [weights.pop(name.replace("k_proj", one)) for one in ("k_proj", "v_proj")]
        by_head = torch.cat([one.view(2, 8, 32) for one in pair], dim=1)
        weights[name.replace("k_proj", "key_value")] = by_head.flatten(0, 1)
    save_file(
        {_telechats(name): one for name, one in weights.items()}, folder / "model.safetensors"
    )
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def load_telechat(folder):
    model = model_of(json.loads((folder / "config.json").read_text()))
    stored = load_file(folder / "model.safetensors")
    for name, tensor in model.state_dict().items():
        found = stored[_telechats(fused := re.sub("[kv]_proj", "key_value", name))]
        tensor.copy_(
            found.view(2, 2, 8, 32)[:, int("v_proj" in name)].flatten(0, 1)
            if fused != name
            else found
        )
    return model


def _telechats(name):
    renamed = {"model.": "transformer.", ".layers.": ".h.", "self_attn": "self_attention"}
    renamed |= {"embed_tokens": "word_embeddings", "o_proj": "dense", "q_proj": "query"}
    for old, new in (renamed | {".norm.": ".ln_f."}).items():
        name = name.replace(old, new)
    return name
