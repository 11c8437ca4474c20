"""Where a user's files are: a path, a name on the Hugging Face hub, or an entry of a zip."""

import re
import zipfile
from pathlib import Path
from typing import Any

from seatrial.core.errors import BadInput
from seatrial.core.installed import require
from seatrial.core.spec import users_path

_HUB_NAME = re.compile(r"[A-Za-z0-9][\w.-]*/[\w.-]+", re.ASCII)
_QUIET_SECONDS = 2

_NAME_IS_UTF8 = 0x800


def is_hub_name(given: str) -> bool:
    return bool(_HUB_NAME.fullmatch(given)) and not users_path(given).parent.exists()


def path_or_name(given: object) -> object:
    """For a spec's value: a path is made absolute."""
    is_path = isinstance(given, Path) or (isinstance(given, str) and not is_hub_name(given))
    return str(users_path(str(given))) if is_path else given


def locate(given: str, key: str, files: list[str], kind: str = "model") -> Path:
    """`files` are patterns of what to download. Only `owner/name` is ever sent to the hub."""
    path = users_path(given)
    if path.exists():
        return path
    if not is_hub_name(given):
        raise BadInput(
            "{}={} does not exist. Give a path, or a Hugging Face name as owner/name.", key, given
        )

    require(f"{key}={given}", "huggingface_hub")
    from huggingface_hub import snapshot_download

    try:
        return Path(
            snapshot_download(
                given,
                repo_type=kind,
                allow_patterns=files,
                ignore_patterns=["*/*"] if kind == "model" else None,
                tqdm_class=_late_bar(),
            )
        )
    except Exception as error:  # the hub's, its HTTP client's, or the disk's
        raise BadInput(
            "{}={} is no path here, and could not be fetched from the Hugging Face hub ({}). "
            "Check the name, or download it and give the folder.",
            key,
            given,
            type(error).__name__,
        ) from None


def _late_bar() -> Any:
    """A progress bar that only a real download lasts long enough to show."""
    from huggingface_hub.utils.tqdm import tqdm

    class LateBar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": _QUIET_SECONDS})

        def display(self, *args: Any, **options: Any) -> Any:
            """The hub also redraws its bars by hand, which tqdm's own delay does not stop."""
            is_due = self.format_dict["elapsed"] >= _QUIET_SECONDS
            return is_due and super().display(*args, **options)

    return LateBar


def name_in_zip(entry: zipfile.ZipInfo) -> str:
    """Windows writes names in GBK, and other tools in UTF-8, without saying so."""
    name = entry.filename
    if not entry.flag_bits & _NAME_IS_UTF8:
        raw = name.encode("cp437", "replace")
        try:
            name = raw.decode()
        except UnicodeDecodeError:
            name = raw.decode("gb18030", "replace")
    return name.replace("\\", "/")


def is_visible(name: str) -> bool:
    """Neither hidden, nor what macOS or an open Office document leaves beside a file."""
    return not name.startswith((".", "__MACOSX", "~$"))
