"""Errors that are shown to the user as one message, each with its exit status."""

import difflib
from collections.abc import Iterable

from seatrial.core.secrets import redact


class SeatrialError(Exception):
    exit_status = 1

    def __init__(self, message: str) -> None:
        super().__init__(redact(message))


class BadInput(SeatrialError):
    """The command or one of its files is wrong. The message names the cause and the fix."""

    exit_status = 2


class RunFailed(SeatrialError):
    """The input was acceptable, but the work could not be finished."""


class Diverged(RunFailed):
    """Training stopped learning: its numbers became NaN, zero or worse than at the start."""


def suggest(typed: str, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name, or else lists them all."""
    names = sorted(valid)
    by_lower_case = {name.lower(): name for name in names}
    if nearest := difflib.get_close_matches(typed.lower(), by_lower_case, n=1):
        return f"Did you mean {by_lower_case[nearest[0]]}?"
    return f"Choose from: {', '.join(names)}."


def first_line(error: BaseException) -> str:
    """Of a library's error, which may have many lines or none."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
