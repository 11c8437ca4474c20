"""The command line's entry: whatever ends a command becomes one message and an exit status."""

import io
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress

from seatrial.cli.commands import execute
from seatrial.cli.grammar import parse
from seatrial.core.errors import SeatrialError
from seatrial.core.secrets import redact
from seatrial.core.telemetry import NO_TELEMETRY


class _Terminated(KeyboardInterrupt):
    """SIGTERM or SIGHUP, which unwinds as Ctrl-C does. Its argument is the signal."""


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(sys.argv[1:] if argv is None else argv)
    for name, value in NO_TELEMETRY.items():
        os.environ.setdefault(name, value)
    if isinstance(sys.stdout, io.TextIOWrapper):  # the terminal's encoding may have no Chinese
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, _terminate)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # under nohup it stays ignored
        signal.signal(signal.SIGHUP, _terminate)
    try:
        return execute(arguments)
    except SeatrialError as error:
        print(f"seatrial: {error}", file=sys.stderr)
        return error.exit_status
    except OSError as error:
        print(f"seatrial: {redact(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as interruption:
        with suppress(OSError):  # the terminal may be gone
            print("seatrial: interrupted.", file=sys.stderr)
        return 128 + (
            interruption.args[0] if isinstance(interruption, _Terminated) else signal.SIGINT
        )


def _terminate(number: int, _: object) -> None:
    raise _Terminated(number)
