"""Where a Hugging Face folder's tensors are, found as transformers finds them, without torch."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from safetensors import SafetensorError, safe_open

from seatrial.core.errors import BadInput, first_line
from seatrial.core.messages import tr

WHOLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
QUANTISED = re.compile(r"\.(weight_scale(_inv)?|scale_weight|qweight|qzeros|scales|absmax|SCB)$")
"""The tensors that go with quantised weights."""
_NUMBERED = re.compile(r"-(\d+)-of-(\d+)\.safetensors$")
_TELECHATS = "transformer.word_embeddings.weight"
_BYTES_A_READ, _SAMPLED_BYTES = 2**20, 2**14


@dataclass(frozen=True)
class Place:
    file: Path
    start: int
    end: int
    dtype: str
    size: tuple[int, ...]


def places_in(folder: Path) -> dict[str, Place]:
    """By tensor. Shards of earlier saves may lie beside those that the index names."""
    try:
        if (folder / WHOLE_FILE).exists():
            return places_of(folder / WHOLE_FILE)
        return _indexed(folder) if (folder / INDEX_FILE).exists() else _unindexed(folder)
    except (OSError, SafetensorError, ValueError, KeyError, TypeError, AttributeError) as error:
        reason = tr("it lacks {}", error) if isinstance(error, KeyError) else first_line(error)
        raise BadInput(
            "The weights in {} cannot be loaded: {}. Fetch them again.", folder, reason
        ) from None


def has_own_head(folder: Path) -> bool:
    """Whether the files hold a head that is not the embedding, whatever the config says."""
    places = places_in(folder)
    embedding, head = places.get(EMBEDDING) or places.get(_TELECHATS), places.get(HEAD)
    return bool(embedding and head and _differ(embedding, head))


def _differ(one: Place, other: Place) -> bool:
    if one.end - one.start != other.end - other.start:
        return True
    return any(a != b for a, b in zip(_pieces(one), _pieces(other), strict=True))


def sampled_hash(folder: Path) -> str:
    """Of each tensor's beginning. Any training changes that, and all of 70B would take minutes."""
    digest = hashlib.sha256()
    for name, place in sorted(places_in(folder).items()):
        start = replace(place, end=min(place.end, place.start + _SAMPLED_BYTES))
        digest.update(b"".join([name.encode(), *_pieces(start)]))
    return digest.hexdigest()[:24]


def _indexed(folder: Path) -> dict[str, Place]:
    named = json.loads((folder / INDEX_FILE).read_bytes())["weight_map"]
    for name in named.values():
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise ValueError(tr("its index names {}, which is outside it", name))
    files = {name: places_of(folder / name) for name in sorted({*named.values()})}
    places = {tensor: files[name][tensor] for tensor, name in named.items()}
    # transformers takes only the files' names from the index, and loads all that they hold.
    for tensor, place in (pair for own in files.values() for pair in own.items()):
        if places.setdefault(tensor, place) != place and _differ(places[tensor], place):
            both = (places[tensor].file.name, place.file.name, tensor)
            raise ValueError(tr("{} and {} hold different values of {}", *both))
    return places


def _unindexed(folder: Path) -> dict[str, Place]:
    places: dict[str, Place] = {}
    for file in sorted(folder.glob("model*.safetensors")):
        if twice := places.keys() & (own := places_of(file)).keys():
            raise ValueError(tr("two files hold {}, and no index says which counts", min(twice)))
        places |= own
    shards = [found for file in folder.glob("model*") if (found := _NUMBERED.search(file.name))]
    if any(int(found[2]) != len(shards) for found in shards):
        raise ValueError(tr("its shards are not those of one whole save, and it has no index"))
    return places


def places_of(file: Path) -> dict[str, Place]:
    with safe_open(file, "numpy") as checked, file.open("rb") as opened:
        length = int.from_bytes(opened.read(8), "little")
        header, data = json.loads(opened.read(length)), 8 + length
        places = {}
        for name in checked.keys():  # noqa: SIM118
            entry = header[name]
            start, end = (data + offset for offset in entry["data_offsets"])
            places[name] = Place(file, start, end, entry["dtype"], tuple(entry["shape"]))
        return places


def _pieces(place: Place) -> Iterator[bytes]:
    with place.file.open("rb") as file:
        file.seek(place.start)
        for start in range(place.start, place.end, _BYTES_A_READ):
            yield file.read(min(_BYTES_A_READ, place.end - start))
