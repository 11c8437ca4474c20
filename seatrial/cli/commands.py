"""The command line's entry: whatever ends a command becomes one message and an exit status."""

import argparse
import io
import json
import os
import re
import signal
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from functools import partial
from typing import TYPE_CHECKING

from seatrial.cli.grammar import TRIAL_COMMANDS, parse
from seatrial.core.errors import BadInput, SeatrialError
from seatrial.core.lifeline import REQUEST_VARIABLE, collect_seldom
from seatrial.core.messages import localized, set_language
from seatrial.core.secrets import redact
from seatrial.flows import NO_TELEMETRY

if TYPE_CHECKING:
    from seatrial.trial.spec import Request

_OVERRIDE = re.compile(r".*=|~[a-z_.]+$", re.DOTALL)


class _Terminated(KeyboardInterrupt):
    """SIGTERM or SIGHUP, which unwinds as Ctrl-C does. Its argument is the signal."""


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(words := sys.argv[1:] if argv is None else argv)
    _speak_as_typed(words)
    if argv is None:  # this process is the command's own
        collect_seldom()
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
        print(localized("seatrial: {}", error), file=sys.stderr)
        return error.exit_status
    except OSError as error:
        print(f"seatrial: {redact(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as interruption:
        with suppress(OSError):  # the terminal may be gone
            print(localized("seatrial: interrupted."), file=sys.stderr)
        return 128 + (
            interruption.args[0] if isinstance(interruption, _Terminated) else signal.SIGINT
        )


def _speak_as_typed(words: Sequence[str]) -> None:
    typed = {key.lstrip("+"): value for key, _, value in (one.partition("=") for one in words)}
    set_language(typed.get("report.language"))


def _terminate(number: int, _: object) -> None:
    raise _Terminated(number)


def execute(arguments: argparse.Namespace) -> int:
    """Returns the exit status."""
    handlers = dict.fromkeys(TRIAL_COMMANDS, _trial) | {
        "accept": _accept,
        "verify": _verify,
        "report": _report,
        "compare": _compare,
        "rank": _rank,
        "import": _import,
        "sync": _sync,
        "classifier": _classifier,
        "serve": _serve,
        "ui": _ui,
        "model": _model,
        "config": _config,
        "completion": _completion,
        "bundle": _bundle,
        "version": _version,
    }
    if arguments.config_dir or arguments.config_name:
        _add_site(arguments)
    return (_config if arguments.cfg else handlers[arguments.command])(arguments)


def _add_site(arguments: argparse.Namespace) -> None:
    from seatrial.compose.site import with_site

    names, typed = _runs_and_overrides(getattr(arguments, "words", ()))
    typed = getattr(arguments, "overrides", typed)
    arguments.overrides = with_site(typed, arguments.config_dir, arguments.config_name)
    arguments.words = [*names, *arguments.overrides]
    _speak_as_typed(arguments.overrides)


def _trial(arguments: argparse.Namespace) -> int:
    from seatrial.compose import requests_for
    from seatrial.core.results import RESULT_FILE, Result
    from seatrial.stages.verdict.record import Verdict
    from seatrial.trial.spec import Request

    if request := os.environ.pop(REQUEST_VARIABLE, None):
        from seatrial.flows.session import run_one

        job = Request.model_validate_json(request)
        set_language(job.spec.report.language if job.user_set("report.language") else None)
        return run_one(job)
    requests = requests_for(arguments.command, arguments.overrides, multirun=arguments.multirun)
    launcher = requests[0].spec.launcher.name if arguments.command != "plan" else None
    if launcher in ("external", "kubernetes"):
        from seatrial.flows import pods

        if launcher == "kubernetes":
            flags = ["-m"] * arguments.multirun + ["--json"] * arguments.json
            return pods.submit(requests, [*arguments.overrides, *flags])
        if (status := pods.follow(requests[0])) is not None:
            return status
    with redirect_stdout(io.StringIO() if arguments.json else sys.stdout):
        work = partial(_carry_out, arguments.command, requests)
        status = pods.lead(requests[0], work) if launcher == "external" else work()
    for out in (one.out for one in requests if arguments.json):
        if (out / RESULT_FILE).exists():
            line = {"out": str(out), **json.loads(Result.read(out).model_dump_json())}
            print(json.dumps(line | {"verdict": (one := Verdict.of_run(out)) and one.verdict}))
    return status


def _carry_out(command: str, requests: Sequence["Request"]) -> int:
    """Plans, and fits of a table, need no server."""
    if command == "plan":
        from seatrial.flows.dry_run import run_plans

        return run_plans(requests)
    if command == "scaling" and all(one.spec.scaling.table for one in requests):
        from seatrial.flows.dry_run import run_fit

        return max(map(run_fit, requests))
    from seatrial.flows.session import run_requests

    return run_requests(requests)


def _accept(arguments: argparse.Namespace) -> int:
    from seatrial.flows.accepting import accept_anywhere

    names, overrides = _runs_and_overrides(arguments.words)
    if names[1:]:
        raise BadInput("Give one contract, then any KEY=VALUE. {} is neither.", names[1])
    return accept_anywhere(next(iter(names), None), overrides, arguments.dry_run, arguments.json)


def _verify(arguments: argparse.Namespace) -> int:
    from seatrial.flows.verifying import verify

    given = (arguments.signer, arguments.contract, arguments.sign, arguments.json)
    return verify(arguments.pack, *given)


def _compare(arguments: argparse.Namespace) -> int:
    from seatrial.compose import compose
    from seatrial.flows.comparison import compare

    names, overrides = _runs_and_overrides(arguments.words)
    return compare(names, compose(overrides), arguments.json, overrides)


def _rank(arguments: argparse.Namespace) -> int:
    from seatrial.compose import compose
    from seatrial.flows.comparison import find_runs, name_of, rank
    from seatrial.flows.importing import Importer

    names, overrides = _runs_and_overrides(arguments.words)
    spec = compose(overrides)
    if not names:
        raise BadInput("Give the runs to rank: seatrial rank RUN RUN...")
    runs = (run for name in names for run in find_runs(name, spec.home, Importer(spec, overrides)))
    rank({name_of(run, spec.home): run for run in runs}, spec.compare)
    return 0


def _import(arguments: argparse.Namespace) -> int:
    from seatrial.compose import compose
    from seatrial.core.results import RESULT_FILE, Result
    from seatrial.core.writing import fresh_name
    from seatrial.flows.importing import Importer
    from seatrial.report.summary import print_summary

    names, overrides = _runs_and_overrides(arguments.words)
    importer = Importer(spec := compose(overrides), overrides)
    out, status = spec.out or spec.home / "runs" / fresh_name("import"), 0
    if not (names or arguments.wrapped):
        raise BadInput("Give the logs, or a command: seatrial import FILE... or -- COMMAND...")
    with redirect_stdout(io.StringIO() if arguments.json else sys.stdout):
        if arguments.follow or arguments.wrapped:
            from seatrial.flows.following import follow

            status = follow(importer, names, arguments.wrapped, out)
        else:
            print_summary(importer.run(names, out, with_page=True), out)
    if arguments.json and (out / RESULT_FILE).exists():
        print(json.dumps({"out": str(out), **json.loads(Result.read(out).model_dump_json())}))
    return status


def _sync(arguments: argparse.Namespace) -> int:
    from seatrial.compose import compose
    from seatrial.flows.sync import sync_runs

    names, overrides = _runs_and_overrides(arguments.words)
    return sync_runs(names, compose(overrides), overrides)


def _runs_and_overrides(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """A folder's name may hold an equals sign too."""
    overrides = [word for word in words if _OVERRIDE.match(word) and not os.path.lexists(word)]
    return [word for word in words if word not in overrides], overrides


def _classifier(arguments: argparse.Namespace) -> int:
    from seatrial.core.spec import users_path
    from seatrial.files.audit import Audit
    from seatrial.stages.data.classifier import train_classifier

    audit, out = Audit(arguments.strict), users_path(arguments.out)
    found = train_classifier(users_path(arguments.examples), out, arguments.drop, audit)
    for notice in audit.notices:
        print(localized("{}", notice))
    print(
        localized(
            "Of {} held-out examples, it dropped {:.1%} of the bad and {:.1%} of the good. It was "
            "then trained on all {}.\nUse it with data.classifier={}",
            found.held_out,
            found.bad_dropped,
            found.good_dropped,
            found.examples,
            out,
        )
    )
    return 0


def _serve(arguments: argparse.Namespace) -> int:
    from seatrial.flows.serve import serve_schedules

    serve_schedules(arguments.overrides)
    return 0


def _report(arguments: argparse.Namespace) -> int:
    from seatrial.compose import compose
    from seatrial.core.results import Result
    from seatrial.core.spec import users_path
    from seatrial.report.page import write_page
    from seatrial.report.summary import print_summary
    from seatrial.report.verdict import print_verdict, write_verdict_page
    from seatrial.stages.acceptance.record import AGENDA_FILE
    from seatrial.stages.verdict.record import VERDICT_FILE, Verdict

    folder, language = users_path(arguments.folder), compose(arguments.overrides).report.language
    if (folder / AGENDA_FILE).exists():
        raise BadInput("{} is a pack, which a new page would alter. Use `seatrial verify`.", folder)
    if (folder / VERDICT_FILE).exists():
        write_verdict_page(verdict := Verdict.read(folder), folder, language)
        print_verdict(verdict, folder)
    else:
        write_page(result := Result.read(folder), folder, language)
        print_summary(result, folder)
    return 0


def _ui(arguments: argparse.Namespace) -> int:
    from seatrial.compose import compose
    from seatrial.flows.servers import serve_ui

    serve_ui(compose(arguments.overrides))
    return 0


def _config(arguments: argparse.Namespace) -> int:
    from seatrial.compose import requests_for
    from seatrial.trial.recipe import with_recipe

    command = arguments.command if arguments.command in TRIAL_COMMANDS else "run"
    typed = _runs_and_overrides(getattr(arguments, "words", ()))[1]
    (request,) = requests_for(command, getattr(arguments, "overrides", typed))
    typed_out = request.out if request.user_set("out") else None
    print(with_recipe(request).with_spec(out=typed_out).spec.to_yaml(), end="")
    return 0


def _model(arguments: argparse.Namespace) -> int:
    from seatrial.compose import compose
    from seatrial.report.summary import print_shape
    from seatrial.trial.inputs import possible_shapes

    spec = compose(arguments.overrides)
    for shape in possible_shapes(spec):
        if not arguments.json:
            print_shape(shape, spec.parallel, spec.train.seq_len)
            continue
        counts = {
            name: getattr(shape, name) for name in ("params", "active_params", "matmul_params")
        }
        counts |= {"flops_per_token": shape.flops_per_token(spec.train.seq_len)}
        rest = {"seq_len": spec.train.seq_len, "shape": shape.model_dump(mode="json")}
        print(json.dumps(counts | rest))
    return 0


def _completion(arguments: argparse.Namespace) -> int:
    from seatrial.cli.completion import completion_script

    print(completion_script(arguments.shell))
    return 0


def _bundle(arguments: argparse.Namespace) -> int:
    from seatrial.compose import compose
    from seatrial.flows.bundle import pack

    pack(compose(arguments.overrides))
    return 0


def _version(_: argparse.Namespace) -> int:
    from importlib.metadata import version

    print(f"seatrial {version('seatrial')}")
    return 0
