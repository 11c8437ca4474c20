"""Prepared data in a folder of its own, which any install can train on without the corpus."""

import shutil
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, Literal

from seatrial.core.digests import digests_of
from seatrial.core.errors import BadInput
from seatrial.core.spec import Record
from seatrial.core.store import Store, key_of
from seatrial.core.writing import folder_in_one_piece, read_record
from seatrial.stages.data.account import ACCOUNT_FILE
from seatrial.stages.data.spec import HOW_IT_RUNS, DataSpec
from seatrial.training.dataset import INDEX_FILE

PORTABLE_FILE = "prepared.json"

_PLACES = ("source", "path", "tokenizer")
# Their files stay where the data was prepared, so only whether they were given is kept.
_FILES = ("extra", "sensitive_words", "classifier")


class Portable(Record):
    format: Literal[1] = 1
    settings: dict[str, Any]
    exam_hash: str
    """Of the questions that the corpus was searched for."""
    sha256: dict[str, str]


def is_portable(place: object) -> bool:
    """Either file marks it, so that a copy which lost one is not read as a corpus."""
    if not isinstance(place, Path):
        return False
    marks = (place / PORTABLE_FILE, place / "tokens" / INDEX_FILE)
    return (place / "tokenizer").is_dir() and any(mark.exists() for mark in marks)


def write_portable(entry: Path, spec: DataSpec, exam: Sequence[object], folder: Path) -> None:
    """Copies a store entry's tokens, tokenizer and account. The documents stay behind."""
    with folder_in_one_piece(folder) as draft:
        for name in ("tokens", "tokenizer"):
            shutil.copytree(entry / name, draft / name)
        shutil.copyfile(entry / ACCOUNT_FILE, draft / ACCOUNT_FILE)
        names = sorted(str(one.relative_to(draft)) for one in draft.rglob("*") if one.is_file())
        record = Portable(
            settings=_settings(spec), exam_hash=key_of(exam), sha256=digests_of(entry, names)
        )
        (draft / PORTABLE_FILE).write_text(record.model_dump_json(indent=1), "utf-8")


def read_portable(folder: Path) -> Portable:
    if not (record := read_record(folder / PORTABLE_FILE, Portable)):
        raise damaged(folder, PORTABLE_FILE)
    return record


def check_settings(folder: Path, spec: DataSpec) -> None:
    """Refuses settings that the data was not prepared with, since the run would record them."""
    made, asked = read_portable(folder).settings, _settings(spec)
    if spec.tokenizer:
        del asked["vocab"]
    for key in (key for key in _FILES if asked.pop(key) and not made.get(key)):
        raise BadInput("The data in {} was prepared without data.{}. Drop that.", folder, key)
    if fixes := [
        _override(key, made[key]) for key in asked if made.get(key, asked[key]) != asked[key]
    ]:
        raise BadInput(
            "The data in {} was prepared with other settings. Add {}, or prepare it again on a "
            "full install.",
            folder,
            " ".join(fixes),
        )


def verify(folder: Path, names: Collection[str], store: Store | None = None) -> None:
    stated = read_portable(folder).sha256
    for name in names:
        if not (name in stated and (folder / name).is_file()):
            raise damaged(folder, name)
    for name, found in (store.checked_digests if store else digests_of)(folder, names).items():
        if found != stated[name]:
            raise damaged(folder, name)


def damaged(folder: Path, name: str) -> BadInput:
    return BadInput(
        "The prepared data in {} is damaged: {} is missing or has changed. Copy the folder again.",
        folder,
        name,
    )


def _settings(spec: DataSpec) -> dict[str, Any]:
    values = spec.model_dump(mode="json", exclude={*HOW_IT_RUNS, *_PLACES})
    return values | {key: bool(values[key]) for key in _FILES}


def _override(key: str, value: object) -> str:
    if isinstance(value, list):
        return f"'data.{key}=[{','.join(map(str, value))}]'"
    plain = {None: "null", True: "true", False: "false"}
    return f"data.{key}={plain[value] if value is None or isinstance(value, bool) else value}"
