"""Tiny chat models from outside, and conversations for them."""

import json

from rig.data import prose
from seatrial.stages.data.tokenizer import train_tokenizer

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{{ '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)
_SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 48,
    "vocab_size": 304,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,
}


def save_chat_tokenizer(folder):
    import transformers

    train_tokenizer([prose(0, 2000), "ab\n" * 200], 300).save(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    marks = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    tokenizer.add_special_tokens(marks | {"extra_special_tokens": ["<|im_start|>"]})
    tokenizer.chat_template = CHATML
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_chat_model(folder, kind="llama", seed=0, head="CausalLM", **changes):
    import torch
    import transformers

    tokenizer = save_chat_tokenizer(folder)
    torch.manual_seed(seed)
    ids = {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": None}
    config = transformers.AutoConfig.for_model(kind, **_SIZES | ids | changes)
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config)
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            weight.data.normal_(0, 0.3)
    model.save_pretrained(folder)
    return folder


def turn(role, content, **more):
    return {"role": role, "content": content} | more


_DAYS = {"type": "integer", "description": "How many", "maximum": 7}
TOOL = {
    "type": "function",
    "function": {
        "name": "forecast",
        "description": "Tells the weather",
        "parameters": {"type": "object", "properties": {"days": _DAYS}, "required": ["days"]},
    },
}
CALL = {"type": "function", "function": {"name": "forecast", "arguments": {"days": 3}}}
TOOL_TURNS = [
    turn("user", "下雨吗"),
    turn("assistant", "", tool_calls=json.dumps([CALL])),
    turn("tool", "晴"),
]
