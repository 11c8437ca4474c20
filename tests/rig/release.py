"""What a release offers to programs, and its stored files, moved to another folder."""

import inspect
import json
import re
import sqlite3
import tarfile
from contextlib import closing
from importlib import import_module, resources
from pathlib import Path

from rig.data import REPOSITORY
from seatrial.cli.grammar import build_parsers
from seatrial.compose import compose

PINNED_ROOT = "/pinned-release"
RELEASES = sorted(file.parent for file in REPOSITORY.glob("tests/release/*/offered.json"))
_OFFERED = {
    "seatrial": "run plan compare load redraw Run BadInput RunFailed",
    "seatrial.compose": "compose requests_for",
    "seatrial.stages.data.stage": "prepare_data PreparedData",
    "seatrial.backends.protocol": "Backend Capabilities Hardware Health",
    "seatrial.backends.cpu": "CpuBackend",
    "seatrial.backends.nvidia": "NvidiaBackend",
    "seatrial.backends.ascend": "AscendBackend",
    "seatrial.core.readings": "Health",
    "seatrial.core.results": "Result Findings",
    "seatrial.core.store": "Store",
    "seatrial.stages.data.spec": "DataSpec",
    "seatrial.stages.verdict.record": "Verdict Check",
}
_MLFLOW_PATHS = {
    "experiments": "artifact_location",
    "runs": "artifact_uri",
    "params": "value",
    "tags": "value",
}


def interface():
    """Lists of names, to which a later release may only add."""
    _, commands = build_parsers()
    conf = Path(str(resources.files("seatrial.conf")))
    return {
        "config_keys": sorted(compose([]).settings),
        "config_groups": sorted(f"{one.parent.name}={one.stem}" for one in conf.glob("*/*.yaml")),
        "commands": sorted(
            f"{name} {flag}"
            for name, parser in commands.items()
            for flag in re.findall(r"(?<![\w-])--?[a-z]+", parser.format_help())
        ),
        "python_names": sorted(
            f"{module}:{name}{part}"
            for module, names in _OFFERED.items()
            for name in names.split()
            for part in ["", *_parts_of(getattr(import_module(module), name))]
        ),
    }


def _parts_of(thing):
    """A function's arguments with their places, or a class's members."""
    if not inspect.isclass(thing):
        return [f"({n}: {name})" for n, name in enumerate(inspect.signature(thing).parameters)]
    own = [base for base in thing.__mro__ if base.__module__.startswith("seatrial")]
    names = {name for base in own for name in [*vars(base), *inspect.get_annotations(base)]}
    return [f".{name}" for name in names if not name.startswith(("_", "model_"))]


def offered_by(release):
    return json.loads((release / "offered.json").read_bytes())


def unpacked(release, root):
    with tarfile.open(release / "stored.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # new in 3.11.4
        archive.extractall(root)
    move_root(root, PINNED_ROOT, str(root))
    return root


def move_root(root, old, new):
    """Runs and MLflow record absolute paths. Nothing else in their files is changed."""
    for file in root.rglob("*"):
        if file.suffix in (".json", ".yaml") and old.encode() in (content := file.read_bytes()):
            file.write_bytes(content.replace(old.encode(), new.encode()))
    with closing(sqlite3.connect(root / "home/mlflow.db", isolation_level=None)) as database:
        for table, column in _MLFLOW_PATHS.items():
            database.execute(f"update {table} set {column} = replace({column}, ?, ?)", (old, new))
        database.execute("vacuum")
