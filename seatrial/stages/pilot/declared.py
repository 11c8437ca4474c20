"""Ablations as they are written: YAML that names arms and lists each one's overrides."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

import yaml

from seatrial.core.errors import BadInput, suggest
from seatrial.core.spec import users_path
from seatrial.core.text import NotText, read_text

MAX_ARMS = 100
_MAX_BYTES = 2**16
_NAME = re.compile(r"\w[\w.-]{0,59}")
_OUR_NAMES = re.compile(r"baseline|mix|final|(lr|batch)_x.*")
_EXAMPLE = "Write each arm as `gelu: [model.activation=gelu]`."


@dataclass(frozen=True)
class Declared:
    name: str
    overrides: list[str]
    file: Path
    is_shipped: bool


def declared_arms(given: Sequence[str]) -> Iterator[Declared]:
    folder = Path(str(resources.files("seatrial.conf"))) / "ablation"
    shipped = {file.stem: file for file in sorted(folder.glob("*.yaml"))}
    names = [one for name in given for one in (shipped if name == "all" else [name])]
    for name in dict.fromkeys(names):
        if not (file := shipped.get(name) or users_path(name)).is_file():
            raise BadInput(
                f"pilot.ablations has {name}, which is neither a file nor a shipped ablation. "
                + suggest(name, [*shipped, "all"])
            )
        for arm, overrides in _arms_in(file):
            yield Declared(arm, overrides, file, name in shipped)


def _arms_in(file: Path) -> Iterator[tuple[str, list[str]]]:
    try:
        if file.stat().st_size > _MAX_BYTES:
            raise ValueError(f"it is larger than {_MAX_BYTES // 1024} KiB")
        # Nodes keep each value as typed, and show a name that is used twice.
        root = yaml.compose(read_text(file), yaml.BaseLoader)
    except (OSError, NotText, yaml.YAMLError, RecursionError, ValueError) as error:
        raise BadInput(
            f"{file} cannot be read: {' '.join(str(error).split())}. {_EXAMPLE}"
        ) from None
    if not (isinstance(root, yaml.MappingNode) and root.value):
        raise BadInput(f"{file} names no arms. {_EXAMPLE}")
    for key, arm in root.value:
        where = f"{file}, line {key.start_mark.line + 1}"
        if not (isinstance(name := key.value, str) and _NAME.fullmatch(name)) or ".." in name:
            raise BadInput(f"{where}: an arm's name may hold only letters, digits and `_.-`.")
        if _OUR_NAMES.fullmatch(name):
            raise BadInput(f"{where}: {name} is the name of one of seatrial's pilots. Rename it.")
        yield name, _overrides_of(arm, where)


def _overrides_of(arm: yaml.Node, where: str) -> list[str]:
    items = [arm] if isinstance(arm, yaml.ScalarNode) else arm.value
    groups = [item if isinstance(item, tuple) else (item,) for item in items]
    if not groups or not all(isinstance(node, yaml.ScalarNode) for one in groups for node in one):
        raise BadInput(f"{where} is no list of overrides. {_EXAMPLE} Quote one that has brackets.")
    overrides: list[str] = []
    for text in ("=".join(node.value for node in group) for group in groups):
        if overrides and "=" not in text:  # YAML has cut `[key=1,2]` at its comma
            overrides[-1] += f",{text}"
        else:
            overrides.append(text)
    return overrides
