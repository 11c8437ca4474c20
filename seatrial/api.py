"""seatrial from Python. Overrides are strings, as on the command line.

Each command runs in a child process. Prefect reads its settings once a process, and a trial takes
over signals, standard error and the environment: none of that may reach the caller.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from seatrial.cli.grammar import TRIAL_COMMANDS
from seatrial.core.errors import BadInput, RunFailed, suggest
from seatrial.core.lifeline import stop_tethered, tethered
from seatrial.core.messages import LANGUAGE_VARIABLE, tr
from seatrial.core.results import Result
from seatrial.core.spec import users_path
from seatrial.stages.acceptance.record import Acceptance
from seatrial.stages.verdict.record import Verdict

_ERROR_MARK = "seatrial: "
_OVERRIDE = re.compile(r"(?:--config-(?:dir|name)=|~|(?!-)[^=\0]*=)[^\0]*")


class Run(NamedTuple):
    folder: Path
    result: Result

    @property
    def verdict(self) -> Verdict | None:
        """If the run was judged, under `compare.baseline`."""
        return Verdict.of_run(self.folder)


class Pack(NamedTuple):
    folder: Path
    acceptance: Acceptance


Log = str | os.PathLike[str]
Folder = Log | Run


def run(*overrides: str, command: str = "run") -> Run:
    """A whole trial, or with `command`, one of its stages. Raises `RunFailed` if it fails."""
    if command not in TRIAL_COMMANDS:
        raise BadInput("command={} is no stage. {}", command, suggest(command, TRIAL_COMMANDS))
    done = load(json.loads(_call(command, *_checked(overrides), "--json"))["out"])
    if done.result.status != "ok":  # it had ended so before, and was only shown
        raise RunFailed(
            "The run in {} is {}: {}", done.folder, done.result.status, done.result.error
        )
    return done


def plan(*overrides: str) -> Run:
    """Predicts speed, memory and cost, and trains nothing. Raises `RunFailed` if nothing fits."""
    return run(*overrides, command="plan")


def compare(baseline: Folder, candidate: Folder, *overrides: str) -> Verdict:
    """Each side may also be a log or an MLflow id. A verdict that fails is returned, not raised."""
    sides = (_side(baseline), _side(candidate))
    return Verdict.model_validate_json(_call("compare", *sides, *_checked(overrides), "--json"))


def accept(contract: Log | None = None, *overrides: str) -> Pack:
    """Runs what the contract needs. A verdict that fails is returned, not raised."""
    files = [str(_path(contract))] if contract else []
    folder = Path(json.loads(_call("accept", *files, *_checked(overrides), "--json"))["out"])
    return Pack(folder, Acceptance.read(folder))


def import_logs(files: Log | Iterable[Log], *overrides: str) -> Run:
    """Makes one run of other tools' logs. A job that failed is returned, not raised."""
    names = [files] if isinstance(files, str | os.PathLike) else files
    return load(
        json.loads(_call("import", *map(_side, names), *_checked(overrides), "--json"))["out"]
    )


def load(folder: Folder) -> Run:
    """Reads a run's folder, however the run ended."""
    return Run(path := _path(folder), Result.read(path))


def redraw(folder: Folder, *overrides: str) -> Path:
    """Draws a run's or a verdict's page again, and returns its file."""
    from seatrial.core.results import REPORT_FILE

    _call("report", str(path := _path(folder)), *_checked(overrides))
    return path / REPORT_FILE


def _path(folder: Folder) -> Path:
    return folder.folder if isinstance(folder, Run) else users_path(os.fspath(folder))


def _side(side: Folder) -> str:
    """Text may be an id or a list, so it stays as typed unless it would be read as no run."""
    if isinstance(side, str) and "=" not in side and not side.startswith("-"):
        return side
    return str(_path(side))


def _checked(overrides: Iterable[str]) -> Iterable[str]:
    for one in overrides:
        if not isinstance(one, str) or not _OVERRIDE.fullmatch(one):
            raise BadInput("{!r} is not an override. Give strings such as 'train.lr=3e-3'.", one)
    return overrides


def _call(*words: str) -> str:
    """Returns the command's output, and raises its error. An interruption lets it save first."""
    with tempfile.TemporaryFile("w+", encoding="utf-8") as output:
        child = subprocess.Popen(
            tethered("seatrial", *words),
            env=os.environ | {"PYTHONIOENCODING": "utf-8", LANGUAGE_VARIABLE: "en"},
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        assert child.stderr
        try:
            error = _show_progress(child.stderr)
            child.wait()
        except BaseException:
            child.terminate()
            _show_progress(child.stderr)
            raise
        finally:
            stop_tethered([child], grace_seconds=0, ask=False)
            child.stderr.close()
        output.seek(0)
        printed = output.read()
    if child.returncode == BadInput.exit_status:
        raise BadInput(error)
    # With no error and something printed, 1 and 3 are a verdict's answer.
    if child.returncode and (error or not printed):
        raise RunFailed(
            error or tr("`seatrial {}` ended with status {}.", words[0], child.returncode)
        )
    return printed


def _show_progress(lines: Iterable[bytes]) -> str:
    """Returns the error's message, which is not shown. `sys.stderr` may be a notebook's."""
    error = ""
    for line in (one.decode(errors="replace") for one in lines):
        if error or line.startswith(_ERROR_MARK):
            error += line
        else:
            print(line, end="", file=sys.stderr, flush=True)
    return error.removeprefix(_ERROR_MARK).strip()
