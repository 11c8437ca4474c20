"""The commands' names, arguments and help."""

import argparse
from collections.abc import Sequence

from seatrial.cli.examples import epilog_of

SHELLS = ("bash", "zsh", "fish")
_SWITCHES = ("-m", "--multirun", "--json", "--follow", "--dry-run")
TRIAL_COMMANDS = {
    "run": "the whole trial: doctor, data, scaling, pilot, plan, train, eval and the report",
    "screen": "burn nodes and links in, and name the bad ones",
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
  seatrial accept contracts/this-machine.yaml     judge a cluster by its contract
  seatrial verify PACK                            check the pack that a vendor sent
  seatrial run                                    the demo, a few minutes on two cores
  seatrial run preset=small data.path=CORPUS eval.path=CEVAL
  seatrial run -m train.lr=1e-3,3e-3              two runs, side by side in MLflow
  seatrial run -m backend=cpu,ascend_sim          two backends, and a verdict
  seatrial compare BASELINE_DIR CANDIDATE_DIR     does this cluster train as well as that one?
  seatrial import megatron.log out=last-year      make a run of another trainer's log
  seatrial plan model=telechat2_115b device=h100 plan.devices=1024
  seatrial scaling scaling.table=runs.csv         fit a law to your own runs
  seatrial train parallel.dp=2 out=my-run         the same command resumes it
  seatrial config preset=small                    every key and its value

exit status: 0 success, 1 the run or the verdict failed, 2 bad input, 3 inconclusive,
             130 or 143 interrupted"""


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser, _ = build_parsers()
    argv, wrapped = list(argv), list[str]()
    if "import" in argv and "--" in argv:  # what follows is another program's to parse
        argv, wrapped = argv[: argv.index("--")], argv[argv.index("--") + 1 :]
    # As in Hydra, these may stand anywhere.
    hydras, argv = _with_hydras(
        argparse.ArgumentParser("seatrial", add_help=False, allow_abbrev=False)
    ).parse_known_args(argv)
    # argparse cannot take positionals on both sides of an option, so these are moved to the end.
    arguments = parser.parse_args(sorted(argv, key=lambda word: word in _SWITCHES))
    vars(arguments).update(vars(hydras), wrapped=wrapped)
    if arguments.version:
        arguments.command = "version"
    elif arguments.command is None:
        parser.error("give a command; `seatrial run` runs the demo")
    return arguments


def build_parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """The program's parser, and each command's by name."""
    parser = argparse.ArgumentParser(
        prog="seatrial",
        description="The sea trial for an LLM training cluster.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=epilog_of(name),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )

    accept = _with_hydras(add("accept", "run what a contract needs, and give a certificate"))
    accept.usage = "seatrial accept [CONTRACT] [KEY=VALUE ...] [--dry-run] [--json]"
    accept.add_argument(
        "words", nargs="*", metavar="CONTRACT", help="its YAML file, then any KEY=VALUE"
    )
    accept.add_argument("--dry-run", action="store_true", help="only check it, and list the runs")
    accept.add_argument("--json", action="store_true", help="print the verdict as a JSON line")
    verify = add("verify", "check that a pack is unaltered, and judge it again")
    verify.add_argument("pack", metavar="PACK", help="its folder or zip file")
    verify.add_argument(
        "--signer",
        action="append",
        default=[],
        metavar="KEY",
        help="a public key that must have signed",
    )
    verify.add_argument("--contract", metavar="FILE", help="the contract that it must be of")
    verify.add_argument("--sign", metavar="KEY", help="add your signature, if it is intact")
    verify.add_argument("--json", action="store_true", help="print the outcome as a JSON line")
    for name, summary in TRIAL_COMMANDS.items():
        trial = _with_overrides(add(name, summary))
        trial.add_argument(
            "-m", "--multirun", action="store_true", help="run every combination of KEY=A,B"
        )
        trial.add_argument("--json", action="store_true", help="print each result as a JSON line")
    report = add("report", "redraw a run's page and summary")
    report.add_argument("folder", metavar="DIR")
    _with_overrides(report)
    compare = _with_runs(add("compare", "judge candidates against the first run, the baseline"))
    compare.add_argument("--json", action="store_true", help="print each verdict as a JSON line")
    _with_runs(add("rank", "put any number of runs in order"))
    importing = _with_hydras(add("import", "make a run of other tools' logs, or watch a live job"))
    importing.usage = "seatrial import [--follow] [FILE ...] [KEY=VALUE ...] [-- COMMAND ...]"
    importing.add_argument(
        "words", nargs="*", metavar="FILE", help="one run's logs or MLflow id, then any KEY=VALUE"
    )
    importing.add_argument("--follow", action="store_true", help="keep reading as the files grow")
    importing.add_argument("--json", action="store_true", help="print the result as a JSON line")
    add("sync", "send finished runs to MLflow").add_argument(
        "words", nargs="*", metavar="RUN", help="folders, then any KEY=VALUE; none: all in home"
    )
    train_classifier = add("classifier", "train a spam or quality classifier for data.classifier")
    train_classifier.add_argument(
        "examples", metavar="EXAMPLES", help="a table with `text` and `label`"
    )
    train_classifier.add_argument(
        "out", metavar="OUT", help="the file to write, such as spam.safetensors"
    )
    train_classifier.add_argument(
        "--drop", action="append", default=[], metavar="LABEL", help="a label of bad texts"
    )
    train_classifier.add_argument(
        "--strict", action="store_true", help="stop at a bad row, instead of counting it"
    )
    _with_overrides(add("serve", "serve the nightly trial and the weekly sweep through Prefect"))
    _with_overrides(add("ui", "open the runs in MLflow"))
    model = _with_overrides(
        add("model", "count a model's parameters and FLOPs, without allocating it")
    )
    model.add_argument("--json", action="store_true", help="print each shape as a JSON line")
    _with_overrides(add("config", "show the config that the overrides give"))
    _with_overrides(add("bundle", "pack an offline install for a site with no network"))
    add("completion", "print a shell's completion script").add_argument("shell", choices=SHELLS)
    return parser, dict(commands.choices)


def _with_overrides(command: argparse.ArgumentParser) -> argparse.ArgumentParser:
    command.add_argument(
        "overrides", nargs="*", metavar="KEY=VALUE", help="`seatrial config` lists the keys"
    )
    return _with_hydras(command)


def _with_hydras(command: argparse.ArgumentParser) -> argparse.ArgumentParser:
    add = command.add_argument
    add("--config-dir", "-cd", "--config-path", metavar="DIR", help="the folder of a site's YAML")
    add("--config-name", "-cn", metavar="NAME", help="its file, which is laid over the defaults")
    add("--cfg", nargs="?", const="job", choices=("job", "all"), help="only show the config")
    add("--resolve", action="store_true", help="as in Hydra; what is shown is always resolved")
    return command


def _with_runs(command: argparse.ArgumentParser) -> argparse.ArgumentParser:
    command.add_argument(
        "words", nargs="+", metavar="RUN", help="folders, logs or MLflow ids, then any KEY=VALUE"
    )
    return _with_hydras(command)
