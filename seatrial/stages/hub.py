"""A model or tokenizer that the user names: a path here, or else a name on the Hugging Face hub."""

import re
from pathlib import Path

from seatrial.core.errors import BadInput
from seatrial.core.spec import users_path

_HUB_NAME = re.compile(r"[A-Za-z0-9][\w.-]*/[\w.-]+", re.ASCII)


def locate(given: str, key: str, files: list[str]) -> Path:
    """`files` are patterns of what to download. Only `owner/name` is ever sent to the hub."""
    path = users_path(given)
    if path.exists():
        return path
    if not _HUB_NAME.fullmatch(given) or path.parent.exists():
        raise BadInput(
            f"{key}={given} does not exist. Give a path, or a Hugging Face name as owner/name."
        )

    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(given, allow_patterns=files, ignore_patterns=["*/*"]))
    except Exception as error:  # the hub's, its HTTP client's, or the disk's
        raise BadInput(
            f"{key}={given} is no path here, and could not be fetched from the Hugging Face hub "
            f"({type(error).__name__}). Check the name, or download it and give the folder."
        ) from None
