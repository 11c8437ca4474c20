"""Prepares real Python files with the default settings, and checks that each is the same code.

They are drawn from the installed packages, and given as JSON lines with no file name, as code
corpora come. The exit status is 1 if a kept file no longer parses, or has lost an import.
"""

import argparse
import ast
import json
import random
import sys
import sysconfig
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq

from seatrial.core.store import Store
from seatrial.stages.data.spec import DataSpec
from seatrial.stages.data.stage import prepare_data


def tree_of(code: str) -> ast.Module | None:
    try:
        return ast.parse(code)
    except (SyntaxError, ValueError):
        return None


def imports_of(tree: ast.Module) -> list[str]:
    return [ast.dump(x) for x in ast.walk(tree) if isinstance(x, ast.Import | ast.ImportFrom)]


def drawn(count: int, seed: int) -> list[str]:
    files = sorted(Path(sysconfig.get_path("purelib")).rglob("*.py"))
    random.Random(seed).shuffle(files)
    texts = []
    for file in files:
        if (tree := tree_of(text := file.read_text("utf-8", "replace"))) and tree.body:
            texts.append(text)
        if len(texts) == count:
            break
    return texts


def outcome(before: str, after: str) -> str:
    old, new = ast.parse(before), tree_of(after)
    if new is None:
        return "broken"
    if imports_of(old) != imports_of(new):
        return "lost an import"
    return "the same syntax tree" if ast.dump(old) == ast.dump(new) else "a string was masked"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")  # about the files' own escapes
    texts, counts = drawn(arguments.files, arguments.seed), Counter[str]()
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        lines = (json.dumps({"content": text}) + "\n" for text in texts)
        (corpus := home / "code.jsonl").write_text("".join(lines))
        spec = DataSpec(path=corpus, vocab=300, workers=1)
        files = prepare_data(spec, Store(home / "store"), home / "out").findings.files
        for row in pq.read_table(files["data/clean"]).to_pylist():
            before = texts[int(row["source"].rpartition(":")[2]) - 1]
            name = outcome(before, row["text"])
            has_mark = any(x in row["text"] for x in ("<EMAIL>", "<PHONE>", "<ID_NUMBER>"))
            counts["changed" if name == "a string was masked" and not has_mark else name] += 1
        if counts.total() < len(texts):
            reasons = pq.read_table(files["data/dropped"])["reason"].to_pylist()
            counts.update(f"dropped: {reason}" for reason in reasons)
    for name, count in counts.most_common():
        print(f"| {name} | {count} |")
    sys.exit(bool(counts["broken"] or counts["lost an import"]))


if __name__ == "__main__":
    main()
