"""What a Hugging Face folder holds beside the model that is loaded from it. It needs no torch."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from seatrial.core.errors import BadInput
from seatrial.core.messages import tr
from seatrial.core.shape import Shape
from seatrial.core.text import NotText
from seatrial.files.audit import Audit
from seatrial.model.config import read_config, shape_in
from seatrial.model.families import unsupported_keys
from seatrial.model.tensor_names import their_names
from seatrial.model.weight_files import INDEX_FILE, QUANTISED, WHOLE_FILE, places_in

_ADAPTER_FILE = "adapter_config.json"
_ADAPTED = re.compile(r"\.(lora_(embedding_)?[AB]|base_layer)\b")
_COMPUTED = re.compile(r"\.(inv_freq|masked_bias|position_ids|(cos|sin)_cached|_extra_state)$")
_LAYER = re.compile(r"(?:model|transformer|gpt_neox)\.(?:decoder\.)?(?:layers|h)\.(\d{1,6})\.")


def check_model_folder(folder: Path) -> None:
    """Refuses one from which transformers would load other weights than were meant, unasked."""
    if (folder / _ADAPTER_FILE).exists():
        raise BadInput(
            "{} has a LoRA adapter, which would not be applied. Merge it into the weights, or if "
            "they have it already, remove {}.",
            folder,
            _ADAPTER_FILE,
        )
    config = _config_of(folder)
    if (named := config.get("transformers_weights")) not in (None, WHOLE_FILE, INDEX_FILE):
        raise BadInput("The weights in {} are in {}. Rename it to {}.", folder, named, WHOLE_FILE)
    names: list[str] = []
    with suppress(BadInput):  # whatever loads them says why
        names = [*places_in(folder)]
    for name in filter(_ADAPTED.search, names):
        raise BadInput(
            "The weights in {} have an adapter's {}. Merge it into them, and save them again.",
            folder,
            name,
        )
    is_declared = any("quantization_config" in one for one in (config, _text_part(config)))
    for name in filter(QUANTISED.search, () if is_declared else names):
        raise BadInput(
            "The weights in {} are quantised, as {} shows, and their config does not say how. "
            "Convert them to bf16.",
            folder,
            name,
        )


def audit_model_folder(folder: Path, audit: Audit) -> None:
    config, places, shape = _config_of(folder), {}, None
    with suppress(BadInput):  # only transformers may know the family
        places = places_in(folder)
        shape = shape_in(folder)[0]
    used = {place.file for place in places.values()}
    for file in sorted(folder.glob("*.safetensors")) if used else ():
        # Mistral publishes its weights a second time, under its own names.
        if file not in used and not file.name.startswith("consolidated"):
            example = tr("{}, beside {}, which is read", file, min(used).name)
            audit.note("left_out", "files", tr("files of weights that are not read"), example)
    for name in _unused([*places], shape, config):
        what = tr("tensors for which the config has no place")
        audit.note("left_out", "tensors", what, tr("{}: {}", places[name].file, name))
    if shape is None:
        return
    if config.get("tie_word_embeddings") and not shape.tied:
        what = tr("heads that are read from the files, though the config ties them")
        audit.note("changed", "tied_heads", what, folder)
    has_code = config.get("auto_map") and config.get("model_type") != "telechat"  # ours is its own
    for key in (*unsupported_keys(config), *["auto_map"] * bool(has_code)):
        if not re.search("dropout|pdrop", key):
            example = tr("{}: {} is {!r}", folder / "config.json", key, config[key])
            audit.note("left_out", "keys", tr("keys of the config that are not applied"), example)


def _unused(names: list[str], shape: Shape | None, config: Mapping[str, Any]) -> Iterator[str]:
    if shape and not shape.patches and not config["model_type"].startswith("seatrial"):
        known = their_names(shape, config["model_type"])
        yield from (name for name in names if name not in known and not _COMPUTED.search(name))
    elif isinstance(layers := config.get("num_hidden_layers") or config.get("n_layer"), int):
        yield from (x for x in names if (found := _LAYER.match(x)) and int(found[1]) >= layers)


def _config_of(folder: Path) -> dict[str, Any]:
    try:
        return read_config(folder)
    except (OSError, NotText, ValueError, RecursionError):  # whatever loads it says why
        return {}


def _text_part(config: Mapping[str, Any]) -> Mapping[str, Any]:
    return text if isinstance(text := config.get("text_config"), dict) else {}
