"""Errors that are shown to the user as one message, each with its exit status."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any

from seatrial.core.messages import message_of, tr
from seatrial.core.secrets import redact


class SeatrialError(Exception):
    exit_status = 1

    def __init__(self, message: str, *values: object) -> None:
        """The arguments are those of `tr`."""
        super().__init__(redact(tr(message, *values)))


class BadInput(SeatrialError):
    """The command or one of its files is wrong. The message names the cause and the fix."""

    exit_status = 2


class NewerFormat(BadInput):
    """A later release wrote the file, which may be quite sound."""


class RunFailed(SeatrialError):
    """The input was acceptable, but the work could not be finished."""


class DeviceLost(RunFailed):
    """A rank's node no longer has a working device for it."""


class Diverged(RunFailed):
    """Training stopped learning: its numbers became NaN, zero or worse than at the start."""


def suggest(typed: str, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name, or else lists them all."""
    names = sorted(valid)
    by_lower_case = {name.lower(): name for name in names}
    if nearest := difflib.get_close_matches(typed.lower(), by_lower_case, n=1):
        return tr("Did you mean {}?", by_lower_case[nearest[0]])
    return tr("Choose from: {}.", ", ".join(names))


def first_line(error: BaseException) -> str:
    """The first line of a library's error, or its type if it has no text."""
    line = next(iter(str(error).strip().splitlines()), type(error).__name__)
    return message_of(error) if line == str(error) else line


def refuse_newer_format(error: Exception, file: object) -> None:
    """Raises if reading a stored record failed on its `format`."""
    from pydantic import ValidationError  # `--help` imports this module, and must be quick

    if isinstance(error, ValidationError) and error.errors()[0]["loc"] == ("format",):
        raise NewerFormat("{} has a newer format. Upgrade seatrial.", file) from None


def reason_of(problem: Mapping[str, Any]) -> str:
    """Of one of pydantic's errors. Our validators' messages keep their ids."""
    is_ours = problem["type"] == "value_error"
    return message_of(problem["ctx"]["error"]) if is_ours else problem["msg"]
