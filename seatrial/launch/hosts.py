"""Lists of hosts, as typed or in a file."""

import re
from collections.abc import Iterable
from pathlib import Path

from seatrial.core.errors import BadInput
from seatrial.core.messages import message_of, tr
from seatrial.core.spec import users_path
from seatrial.core.text import NotText, read_text
from seatrial.launch.spec import expand_hosts

MAX_LIST_MIB = 4
_NAME = re.compile(r"[\w.:@-]+")


def hosts_named(key: str, given: Iterable[str]) -> tuple[str, ...]:
    """Each is in Slurm's notation, or a file of such, in which `#` begins a comment."""
    hosts: list[str] = []
    for one in given:
        is_file = "/" in one or one.endswith(".txt") or users_path(one).is_file()
        text = list_in(key, users_path(one)) if is_file else re.sub(r"^\[(.*)\]$", r"\1", one)
        hosts += expanded(text, f"{key}={one}")
    return tuple(dict.fromkeys(hosts))


def expanded(text: str, where: str) -> tuple[str, ...]:
    try:
        hosts = expand_hosts(tuple(re.sub("[;，、]", " ", re.sub("[\"']", "", text)).split()))
        if odd := next((host for host in hosts if not _NAME.fullmatch(host)), None):
            raise ValueError(tr("{} is no host's name", odd[:80]))
    except ValueError as error:
        raise BadInput("{} is not a list of hosts: {}.", where, message_of(error)) from None
    return hosts


def list_in(key: str, file: Path) -> str:
    """The file's text, without comments."""
    try:
        if not file.is_file() or file.stat().st_size > MAX_LIST_MIB * 2**20:
            raise BadInput("{}={} is no file of up to {} MiB.", key, file, MAX_LIST_MIB)
        return re.sub("#.*", "", read_text(file)) if file.stat().st_size else ""
    except (OSError, NotText) as error:
        raise BadInput("{} cannot be read: {}.", file, message_of(error)) from None
