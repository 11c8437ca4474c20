"""The commands. Imports are late, so that help and refusals answer at once."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress

from seatrial.core.errors import BadInput, SeatrialError
from seatrial.core.secrets import redact
from seatrial.core.telemetry import NO_TELEMETRY

_TRIAL_COMMANDS = {
    "run": "the whole trial: doctor, data, scaling, pilot, plan, train, eval and the report",
    "doctor": "check the installation, and measure the devices and their links",
    "data": "clean, deduplicate and tokenise a corpus",
    "scaling": "fit a scaling law to a ladder of small models, or to your own table",
    "pilot": "choose the rate, batch and data mix with short runs, and run ablations",
    "plan": "predict memory, speed and cost, and find the best layout; it trains nothing",
    "train": "train one model and export it",
    "posttrain": "synthesis, SFT, a reward model and DPO, on your model or as a small demo",
    "drill": "train under injected faults, and measure what they cost",
    "speedup": "measure strong and weak scaling over numbers of devices",
    "eval": "score a model on C-Eval, CMMLU, MMLU or your own exam",
}
_EXAMPLES = """\
examples:
  seatrial run                                    the demo, a few minutes on two cores
  seatrial run preset=small data.path=CORPUS eval.path=CEVAL
  seatrial run -m train.lr=1e-3,3e-3              two runs, side by side in MLflow
  seatrial run -m backend=cpu,ascend_sim          two backends, and a verdict
  seatrial compare BASELINE_DIR CANDIDATE_DIR     does this cluster train as well as that one?
  seatrial plan model=telechat2_115b device=h100 plan.devices=1024
  seatrial scaling scaling.table=runs.csv         fit a law to your own runs
  seatrial train parallel.dp=2 out=my-run         the same command resumes it
  seatrial config preset=small                    every key and its value

exit status: 0 success, 1 the run or the verdict failed, 2 bad input, 3 inconclusive,
             130 or 143 interrupted"""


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
        if name not in ("report", "compare", "rank", "classifier"):
            command.add_argument(
                "overrides", nargs="*", metavar="KEY=VALUE", help="`seatrial config` lists the keys"
            )
        return command

    for name, summary in _TRIAL_COMMANDS.items():
        add(name, summary, _plan if name == "plan" else _trial).add_argument(
            "-m", "--multirun", action="store_true", help="run every combination of KEY=A,B"
        )
    add("report", "redraw a run's page and summary", _report).add_argument("folder", metavar="DIR")
    runs = {"nargs": "+", "metavar": "RUN", "help": "folders or MLflow ids, then any KEY=VALUE"}
    compare = add("compare", "judge candidates against the first run, the baseline", _compare)
    compare.add_argument("words", **runs)  # type: ignore[arg-type]
    compare.add_argument("--json", action="store_true", help="print each verdict as a JSON line")
    add("rank", "put any number of runs in order", _rank).add_argument("words", **runs)  # type: ignore[arg-type]
    teach = add("classifier", "train a spam or quality classifier for data.classifier", _classifier)
    teach.add_argument("examples", metavar="EXAMPLES", help="a table with `text` and `label`")
    teach.add_argument("out", metavar="OUT", help="the file to write, such as spam.safetensors")
    teach.add_argument(
        "--drop", action="append", default=[], metavar="LABEL", help="a label of bad texts"
    )
    add("serve", "serve the nightly trial and the weekly sweep through Prefect", _serve)
    add("ui", "open the runs in MLflow", _ui)
    add("model", "count a model's parameters and FLOPs, without allocating it", _model)
    add("config", "show the config that the overrides give", _config)

    # argparse cannot take positionals on both sides of an option, so these are moved to the end.
    arguments = parser.parse_args(
        sorted(argv, key=lambda word: word in ("-m", "--multirun", "--json"))
    )
    if arguments.version:
        arguments.handler = _version
    elif arguments.command is None:
        parser.error("give a command; `seatrial run` runs the demo")
    return arguments


def _trial(arguments: argparse.Namespace) -> int:
    from seatrial.compose import requests_for
    from seatrial.core.lifeline import REQUEST_VARIABLE
    from seatrial.stages.trial.spec import Request

    if request := os.environ.pop(REQUEST_VARIABLE, None):
        from seatrial.flows.session import run_one

        return run_one(Request.model_validate_json(request))
    requests = requests_for(arguments.command, arguments.overrides, multirun=arguments.multirun)
    if arguments.command == "scaling" and all(one.spec.scaling.table for one in requests):
        from seatrial.flows.dry_run import run_fit

        return max(map(run_fit, requests))
    from seatrial.flows.session import run_requests

    return run_requests(requests)


def _plan(arguments: argparse.Namespace) -> int:
    from seatrial.compose import requests_for
    from seatrial.flows.dry_run import run_plan

    return max(
        map(run_plan, requests_for("plan", arguments.overrides, multirun=arguments.multirun))
    )


def _compare(arguments: argparse.Namespace) -> int:
    from seatrial.compose import compose
    from seatrial.flows.comparison import compare

    names, overrides = _runs_and_overrides(arguments.words)
    return compare(names, compose(overrides), arguments.json)


def _rank(arguments: argparse.Namespace) -> int:
    from seatrial.compose import compose
    from seatrial.flows.comparison import find_runs, rank

    names, overrides = _runs_and_overrides(arguments.words)
    spec = compose(overrides)
    if not names:
        raise BadInput("Give the runs to rank: seatrial rank RUN RUN...")
    runs = (run for name in names for run in find_runs(name, spec.home))
    rank({os.path.relpath(run.folder): run for run in runs}, spec.compare)
    return 0


def _runs_and_overrides(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """A folder's name may hold an equals sign too."""
    overrides = [word for word in words if "=" in word and not os.path.lexists(word)]
    return [word for word in words if word not in overrides], overrides


def _classifier(arguments: argparse.Namespace) -> int:
    from seatrial.core.spec import users_path
    from seatrial.stages.data.teaching import teach

    taught = teach(users_path(arguments.examples), out := users_path(arguments.out), arguments.drop)
    print(
        f"Of {taught.held_out} held-out examples, it dropped {taught.bad_dropped:.1%} of the bad "
        f"and {taught.good_dropped:.1%} of the good. It was then trained on all {taught.examples}."
        f"\nUse it with data.classifier={out}"
    )
    return 0


def _serve(arguments: argparse.Namespace) -> int:
    from seatrial.flows.serve import serve_schedules

    serve_schedules(arguments.overrides)
    return 0


def _report(arguments: argparse.Namespace) -> int:
    from seatrial.core.results import Result
    from seatrial.core.spec import users_path
    from seatrial.report.page import write_page
    from seatrial.report.summary import print_summary
    from seatrial.report.verdict import print_verdict, write_verdict_page
    from seatrial.stages.verdict.record import VERDICT_FILE, Verdict

    folder = users_path(arguments.folder)
    if (folder / VERDICT_FILE).exists():
        write_verdict_page(verdict := Verdict.read(folder), folder)
        print_verdict(verdict, folder)
    else:
        write_page(result := Result.read(folder), folder)
        print_summary(result, folder)
    return 0


def _ui(arguments: argparse.Namespace) -> int:
    from seatrial.compose import compose
    from seatrial.flows.ui import serve_ui

    serve_ui(compose(arguments.overrides))
    return 0


def _config(arguments: argparse.Namespace) -> int:
    from seatrial.compose import requests_for
    from seatrial.stages.trial.reuse import with_recipe

    (request,) = requests_for("run", arguments.overrides)
    typed_out = request.out if request.user_set("out") else None
    print(with_recipe(request).with_spec(out=typed_out).spec.to_yaml(), end="")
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
