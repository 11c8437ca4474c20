"""A decoder without torch: its Hugging Face `config.json`, and the settings of its noise."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from seatrial.core.errors import BadInput, first_line, reason_of
from seatrial.core.messages import tr
from seatrial.core.shape import Shape
from seatrial.core.spec import Share, Spec
from seatrial.core.text import NotText, read_text
from seatrial.model.families import (
    FAMILIES,
    SCORER,
    config_of,
    context_of,
    differences,
    rope_keys,
    shape_of_config,
    unsupported_keys,
)
from seatrial.model.weight_files import has_own_head

CONFIG_FILE = "config.json"
MARK = "seatrial"
"""Our key in it, which holds the version of our format and our own record of the shape."""
PICTURE_MARK = "<image>"
"""The token that stands for a patch in the text that LLaVA is given."""
_MOST_BYTES = 2**22
_EDITABLE = ("rope_base", "rope_scaling", "norm_eps", "window", "top_k", "layers")


def read_config(place: Path) -> dict[str, Any]:
    """`place` is the file, or its folder."""
    file = place / CONFIG_FILE if place.is_dir() else place
    if file.stat().st_size > _MOST_BYTES:
        raise ValueError(tr("it is larger than {} MiB", _MOST_BYTES // 2**20))
    if not isinstance(config := json.loads(read_text(file)), dict):
        raise ValueError(tr("it lacks {}", "model_type"))
    return config


def is_ours(config: Mapping[str, Any]) -> bool:
    """False for a model that other tools saved again: they keep the mark but change the rest."""
    return config.get(MARK, {}).get("format") == 1 and "transformers_version" not in config


def shape_in(folder: Path) -> tuple[Shape, int]:
    """The shape of a Hugging Face folder's weights, and its context length."""
    with _refusing(folder):
        shape = _shape(config := read_config(folder))
        if config.get("quantization_config"):
            raise BadInput(
                "The model in {} has a quantization_config, and only unquantised weights can be "
                "trained. Convert them to bf16.",
                folder,
            )
        if shape.tied and not is_ours(config) and has_own_head(folder):
            shape = shape.model_copy(update={"tied": False})
        return shape, context_of(config)


def shape_to_pretrain(place: Path, has_weights: bool) -> tuple[Shape, int]:
    """Unlike an exam or a fine-tuning, it would be another run without its dropout and the like."""
    with _refusing(place):
        shape = _shape(config := read_config(place))
        for key in unsupported_keys(config):
            raise BadInput(
                "The config in {} sets {}, which seatrial's decoder lacks. Delete the key to train "
                "without it.",
                place,
                key,
            )
        if shape.is_scorer:
            raise ValueError(tr("its {} is {}", "architectures", SCORER))
        return shape_in(place) if has_weights else (shape, context_of(config))


def _shape(config: Mapping[str, Any]) -> Shape:
    if not is_ours(config):
        return shape_of_config(config)
    shape = Shape.model_validate(config[MARK]["shape"])
    if config.get("model_type") not in FAMILIES:
        return shape
    # transformers would obey a key that was edited since, such as a longer context's rope_scaling.
    stated = shape_of_config(config)
    edited = {key: getattr(stated, key) for key in differences(stated, shape) if key in _EDITABLE}
    if "window" in edited:
        edited["window_layers"] = stated.window_layers
    return shape.model_copy(update=edited)


@contextmanager
def _refusing(place: Path) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        reason = " ".join([*map(str, first["loc"][:1]), reason_of(first).rstrip(".")])
    except KeyError as error:
        reason = tr("it lacks {}", error)
    except (OSError, NotText, ValueError, TypeError, AttributeError) as error:
        reason = first_line(error)
    except (ArithmeticError, IndexError, RecursionError):
        reason = tr("its sizes do not go together")
    else:
        return
    raise BadInput(
        "The model in {} cannot be trained here: {}. Give a trial's model, or one whose "
        "model_type is {}.",
        place,
        reason,
        ", ".join(FAMILIES),
    )


def exported_config(
    shape: Shape, context: int, base: Path | None, marks: Mapping[str, int | None]
) -> dict[str, Any]:
    """It keeps the config of the `base` that it came from. `marks` are special tokens' ids."""
    if base:
        return _config_after(read_config(base), shape, context)
    ours = {
        MARK: {"format": 1, "shape": shape.model_dump()},
        "max_position_embeddings": context,
        "dtype": "float32",
    }
    ends = dict.fromkeys(("bos_token_id", "eos_token_id"), marks.get("end"))
    if not (text := config_of(shape, context)):
        return ours | ends | {"model_type": "seatrial_pangu" if shape.is_pangu else "seatrial"}
    return ours | ends | (_llava(shape, text | ends, marks) if shape.patches else text)


def _config_after(before: Mapping[str, Any], shape: Shape, context: int) -> dict[str, Any]:
    """It may now be a reward model, or have been trained at a greater length."""
    config = {k: v for k, v in before.items() if k != "torch_dtype"} | {"dtype": "float32"}
    if before.get("tie_word_embeddings"):
        config["tie_word_embeddings"] = shape.tied
    if "num_nextn_predict_layers" in before:  # their weights are not carried over
        config["num_nextn_predict_layers"] = 0
    if context > context_of(before):
        config["max_position_embeddings"] = context
    if rope_keys(shape) != rope_keys(_shape(before)):
        config = {k: v for k, v in config.items() if k not in ("rope_parameters", "rope_scaling")}
        config |= rope_keys(shape)
    if is_ours(before):
        config[MARK] = {"format": 1, "shape": shape.model_dump()}
    if shape.is_scorer:
        names = [name.replace("ForCausalLM", SCORER) for name in before.get("architectures", ())]
        config |= {"id2label": {"0": "reward"}, "architectures": names or [SCORER]}
    return config


def _llava(shape: Shape, text: dict[str, Any], marks: Mapping[str, int | None]) -> dict[str, Any]:
    placeholders = (marks.get("picture"), marks.get("end"), shape.vocab - 1)
    return {
        "architectures": ["LlavaForConditionalGeneration"],
        "model_type": "llava",
        "text_config": text,
        "tie_word_embeddings": shape.tied,
        "image_token_index": next(one for one in placeholders if one is not None),
        "image_seq_length": shape.patches,
        "vision_feature_layer": -1,
        "vision_feature_select_strategy": "full",
        "projector_hidden_act": "gelu_pytorch_tanh",
        "vision_config": {
            "model_type": "siglip_vision_model",
            "image_size": shape.image_size,
            "patch_size": shape.patch_size,
            "num_hidden_layers": shape.vision_layers,
            "hidden_size": shape.vision_hidden,
            "num_attention_heads": shape.vision_heads,
            "intermediate_size": shape.vision_ffn,
            "vision_use_head": False,
        },
    }


class NoiseSpec(Spec):
    """Gaussian noise in training steps, as a share of each token's root mean square."""

    embeddings: Share = 0.0
    """The strength of the noise that training adds to the embeddings."""
    hidden: Share = 0.0
    """The strength of the noise that training adds to each block's output."""

    @property
    def is_on(self) -> bool:
        return bool(self.embeddings or self.hidden)
