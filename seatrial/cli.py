"""The commands. Imports are late, so that help and refusals answer at once."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress

from seatrial.core.errors import SeatrialError

_TRIAL_COMMANDS = {
    "run": "the whole trial: data, scaling, pilot, train, eval and the report",
    "data": "clean, deduplicate and tokenise a corpus",
    "scaling": "train a ladder of small models and fit a scaling law",
    "pilot": "choose the learning rate with short runs",
    "train": "train one model and export it",
    "speedup": "measure strong and weak scaling over numbers of devices",
    "eval": "score a model on C-Eval, by letter and by cloze",
}
_EXAMPLES = """\
examples:
  seatrial run                                    the demo, a few minutes on two cores
  seatrial run preset=small data.path=CORPUS eval.path=CEVAL
  seatrial run -m train.lr=1e-3,3e-3              two runs, side by side in MLflow
  seatrial train parallel.dp=2 out=my-run         the same command resumes it
  seatrial config preset=small                    every key and its value

exit status: 0 success, 1 the run failed, 2 bad input, 130 or 143 interrupted"""
# Nothing phones home, unless the user has asked for it.
NO_TELEMETRY = {
    "DO_NOT_TRACK": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
}


class _Terminated(KeyboardInterrupt):
    """SIGTERM or SIGHUP, which unwinds as Ctrl-C does. Its argument is the signal."""


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(sys.argv[1:] if argv is None else argv)
    for name, value in NO_TELEMETRY.items():
        os.environ.setdefault(name, value)
    if isinstance(sys.stdout, io.TextIOWrapper):  # the terminal's encoding may have no Chinese
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, _terminate)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # under nohup it stays ignored
        signal.signal(signal.SIGHUP, _terminate)
    try:
        return arguments.handler(arguments)
    except SeatrialError as error:
        print(f"seatrial: {error}", file=sys.stderr)
        return error.exit_status
    except OSError as error:
        print(f"seatrial: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as interruption:
        with suppress(OSError):  # the terminal may be gone
            print("seatrial: interrupted.", file=sys.stderr)
        return 128 + (
            interruption.args[0] if isinstance(interruption, _Terminated) else signal.SIGINT
        )


def _terminate(number: int, _: object) -> None:
    raise _Terminated(number)


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="seatrial",
        description="The sea trial for an LLM training cluster.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def add(name: str, summary: str, handler: object) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(handler=handler)
        if name != "report":
            command.add_argument(
                "overrides", nargs="*", metavar="KEY=VALUE", help="`seatrial config` lists the keys"
            )
        return command

    for name, summary in _TRIAL_COMMANDS.items():
        add(name, summary, _trial).add_argument(
            "-m", "--multirun", action="store_true", help="run every combination of KEY=A,B"
        )
    add("report", "redraw a run's page and summary", _report).add_argument("folder", metavar="DIR")
    add("ui", "open the runs in MLflow", _ui)
    add("model", "count a model's parameters and FLOPs, without allocating it", _model)
    add("config", "show the config that the overrides give", _config)

    # argparse cannot take positionals on both sides of an option, so -m is moved to the end.
    arguments = parser.parse_args(sorted(argv, key=lambda word: word in ("-m", "--multirun")))
    if arguments.version:
        arguments.handler = _version
    elif arguments.command is None:
        parser.error("give a command; `seatrial run` runs the demo")
    return arguments


def _trial(arguments: argparse.Namespace) -> int:
    from seatrial.compose import requests_for
    from seatrial.flows.session import run_requests

    return run_requests(
        requests_for(arguments.command, arguments.overrides, multirun=arguments.multirun)
    )


def _report(arguments: argparse.Namespace) -> int:
    from seatrial.core.results import Result
    from seatrial.core.spec import users_path
    from seatrial.report.page import write_page
    from seatrial.report.summary import print_summary

    folder = users_path(arguments.folder)
    result = Result.read(folder)
    write_page(result, folder)
    print_summary(result, folder)
    return 0


def _ui(arguments: argparse.Namespace) -> int:
    from seatrial.compose import compose
    from seatrial.flows.ui import serve_ui

    serve_ui(compose(arguments.overrides))
    return 0


def _config(arguments: argparse.Namespace) -> int:
    from seatrial.compose import compose

    print(compose(arguments.overrides).to_yaml(), end="")
    return 0


def _model(arguments: argparse.Namespace) -> int:
    from seatrial.compose import compose
    from seatrial.report.shapes import print_shape
    from seatrial.stages.trial.preflight import possible_shapes

    spec = compose(arguments.overrides)
    for shape in possible_shapes(spec):
        print_shape(shape, spec.parallel, spec.train.seq_len)
    return 0


def _version(_: argparse.Namespace) -> int:
    from importlib.metadata import version

    print(f"seatrial {version('seatrial')}")
    return 0
