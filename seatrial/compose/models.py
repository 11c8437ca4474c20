"""The settings that `model=PATH`, `model=ORG/NAME` and `train.init` stand for."""

from typing import Any

from seatrial.core.shape import Shape
from seatrial.files.locations import locate
from seatrial.model.config import CONFIG_FILE, shape_to_pretrain
from seatrial.stages.data.spec import DataSpec
from seatrial.stages.evaluate import find_model
from seatrial.stages.train.spec import ModelSpec

# So that a site with no network can name them as the hub does.
SHIPPED = {
    "meta-llama/llama-3.1-8b": "llama3_1_8b",
    "meta-llama/llama-3.1-70b": "llama3_1_70b",
    "qwen/qwen2.5-72b": "qwen2_5_72b",
    "qwen/qwen3-30b-a3b": "qwen3_30b_a3b",
    "deepseek-ai/deepseek-v3": "deepseek_v3",
}
# A config states the longest that a model can read. Most of its training is at about this length.
_USUAL_CONTEXT = 4096


def settings_of_config(given: str) -> dict[str, Any]:
    return _settings(*shape_to_pretrain(locate(given, "model", [CONFIG_FILE]), has_weights=False))


def settings_of_weights(given: str, with_shape: bool) -> dict[str, Any]:
    """Small runs from random weights say nothing of how a trained model should go on."""
    folder = find_model(given, key="train.init")
    shape = _settings(*shape_to_pretrain(folder, has_weights=True))
    tokenizer = {"data.tokenizer": str(folder)} if (folder / "tokenizer.json").exists() else {}
    no_ladder = {"scaling.enabled": False, "pilot.enabled": False}
    return (shape if with_shape else {}) | tokenizer | no_ladder


def _settings(shape: Shape, context: int) -> dict[str, Any]:
    values = shape.model_dump(mode="json", include={*ModelSpec.model_fields})
    values |= {"positions": shape.positions or None, "context": min(context, _USUAL_CONTEXT)}
    small = {"data.vocab": shape.vocab} if shape.vocab < DataSpec().vocab else {}
    return {f"model.{key}": value for key, value in values.items()} | small
