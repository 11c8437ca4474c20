"""Copies a run to results/reference/NAME, without weights, logs, local paths or others' text.

If the run was judged against a baseline, that must be kept first and named with --baseline.
"""

import argparse
import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import yaml

from seatrial.core.results import CONFIG_FILE, Result
from seatrial.stages.data.account import Account
from seatrial.stages.verdict.record import VERDICT_FILE, VERDICT_FOLDER, Verdict

REPOSITORY = Path(__file__).parents[1]
REFERENCE = Path("results/reference")
PLACEHOLDERS = {"data": "CORPUS", "eval": "EXAM"}
OF_THE_CORPUS = ("data/tokenizer", "eval/predictions")
LOCAL_PATH = re.compile(rb"""[\s"'=](/|\.\./|~/)[a-z]+/""")
MARKS = ("subject", "id", "prediction", "cloze_prediction", "answer")


def keep(run: Path, name: str, baseline: str | None) -> None:
    result, kept = Result.read(run), REPOSITORY / REFERENCE / name
    if not name.isidentifier() or kept.exists():
        sys.exit(f"{kept} exists, or its name is not a plain word. Choose another name.")
    is_ours = result.environment.get("corpus") == "demo" and result.is_demo_exam
    files = {
        key: file
        for key, file in result.files.items()
        if not Path(file).is_absolute()
        and ((run / file).is_file() or key == "data/tokenizer")
        and (is_ours or key not in OF_THE_CORPUS)
    }
    for file in files.values():
        (kept / file).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copy if (run / file).is_file() else shutil.copytree)(run / file, kept / file)
    if "eval/predictions" in files:
        keep_only_marks(kept / files["eval/predictions"])
    if not is_ours and "data/account" in files:
        drop_samples(kept / files["data/account"])
    paths = placeholders(yaml.safe_load((run / CONFIG_FILE).read_bytes()), name, baseline)
    words = (word for word in shlex.split(result.command) if not word.startswith(("home=", "out=")))
    command = replaced(shlex.join(words), paths)
    result.model_copy(update={"files": files, "command": command}).write(kept)
    (kept / CONFIG_FILE).write_text(
        replaced((run / CONFIG_FILE).read_text("utf-8"), paths), "utf-8"
    )
    if baseline:
        verdict = Verdict.read(run / VERDICT_FOLDER).model_dump_json()
        (kept / VERDICT_FOLDER).mkdir()
        (kept / VERDICT_FOLDER / VERDICT_FILE).write_text(replaced(verdict, paths), "utf-8")
    if left := [file.name for file in kept.rglob("*.*") if LOCAL_PATH.search(file.read_bytes())]:
        shutil.rmtree(kept)
        sys.exit(f"{left} hold local paths. Only data.path and eval.path, in full, are replaced.")


def placeholders(config: dict, name: str, baseline: str | None) -> dict[str, str]:
    paths = {config[section]["path"]: word for section, word in PLACEHOLDERS.items()}
    paths |= {config["home"]: "results", config["out"]: str(REFERENCE / name)}
    paths |= {config["recipe"]: str(REFERENCE / (baseline or "RECIPE"))}
    return {path: word for path, word in paths.items() if path}


def replaced(text: str, paths: dict[str, str]) -> str:
    for path in sorted(paths, key=len, reverse=True):
        text = text.replace(path, paths[path])
    return text


def keep_only_marks(file: Path) -> None:
    rows = map(json.loads, file.read_bytes().splitlines())
    file.write_text("".join(json.dumps({k: row[k] for k in MARKS}) + "\n" for row in rows), "utf-8")


def drop_samples(file: Path) -> None:
    account = Account.read(file.parent).model_copy(update={"samples": {}, "first_unreadable": None})
    file.write_text(account.model_dump_json(indent=1), "utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("name")
    parser.add_argument("--baseline", help="the name that its baseline is kept under")
    keep(**vars(parser.parse_args()))
