"""A site's own YAML files, in Hydra's layout, as overrides that come before the typed ones.

As overrides they count as the user's choice, so no pilot or plan changes them, and a run's stored
command needs no file to be repeated.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import yaml

from seatrial.compose.spec import CONF, GROUPS, MAPPING_KEYS, key_of_override, quoted, split
from seatrial.core.errors import BadInput, first_line, suggest
from seatrial.core.messages import tr
from seatrial.core.spec import WHOLE_KEYS, users_path
from seatrial.core.text import NotText, read_text

_MOST_BYTES, _MOST_VALUES, _MOST_NESTING = 2**20, 20_000, 10
_PLAIN = re.compile(r"[\w.+-]+", re.ASCII)
_GLOBAL = re.compile(r"^#\s*@package\s+_global_", re.MULTILINE)
_OURS = ("_self_", "config", "spec_defaults")


def with_site(overrides: Sequence[str], folder: str | None, name: str | None) -> list[str]:
    """`name` is the site's main file. Its folder may hold options too, as `launcher/hall2.yaml`."""
    if not (folder or name):
        return list(overrides)
    site = _Site(users_path(folder or "."))
    if not site.folder.is_dir():
        raise BadInput(
            "--config-dir {} is not a folder. Give the one with the site's YAML.", folder
        )
    layers = site.main(name) if name else []
    for override in overrides:
        key, _, value = override.lstrip("+").partition("=")
        chosen = site.option(key, value, 0) if key in GROUPS and value else [override]
        layers = _over(layers, chosen)
    return layers


def _over(below: list[str], above: list[str]) -> list[str]:
    """A later choice of a group also wins over earlier values of the keys that it sets."""
    keys = {key_of_override(one) for one in above}
    for group, _, option in (one.partition("=") for one in above):
        if option in GROUPS.get(group, ()) and group != "device":
            keys.update(map(key_of_override, _Site(CONF).option(group, option, 0)))
    # Pieces of a mapping are joined later.
    kept = (one for one in below if key_of_override(one) not in keys or _is_piece(one))
    return [*kept, *above]


def _is_piece(override: str) -> bool:
    key, _, value = override.lstrip("+").partition("=")
    return key in MAPPING_KEYS and not value.startswith("'")


class _Site:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._values = 0

    def main(self, name: str) -> list[str]:
        if not (file := self._find(name)):
            there = [one.stem for one in self.folder.glob("*.y*ml")]
            hint = suggest(name, there) if there else tr("Set --config-dir.")
            raise BadInput("--config-name {}: {} has no such file. {}", name, self.folder, hint)
        if not (layers := self._read(file, "", 0)):
            raise BadInput("{} sets nothing. Check that it was copied whole.", file)
        return layers

    def option(self, group: str, name: str, depth: int) -> list[str]:
        """The overrides of the site's own option, or else the choice of one of ours."""
        if not (file := self._find(f"{group}/{name}")):
            return [f"{group}={name}"]
        return (
            [f"device={quoted(str(file))}"] if group == "device" else self._read(file, group, depth)
        )

    def _find(self, name: str) -> Path | None:
        files = (self.folder / f"{name}{ending}" for ending in (".yaml", ".yml", ""))
        return next((file for file in files if file.suffix and file.is_file()), None)

    def _read(self, file: Path, group: str, depth: int) -> list[str]:
        self._values += 100
        try:
            if (
                depth > _MOST_NESTING
                or self._values > _MOST_VALUES
                or file.stat().st_size > _MOST_BYTES
            ):
                raise ValueError(tr("it includes itself, or is too large"))
            root = yaml.compose(text := read_text(file), yaml.SafeLoader)
            entries = _entries(root) if root else {}
            layers: list[str] = []
            for one in _items(entries.pop("defaults", None)):
                layers = _over(layers, self._included(one, file, group, depth + 1))
            entries.pop("hydra", None)
            prefix = f"{group}." if group and not _GLOBAL.search(text) else ""
            _refuse_two_spellings(entries)
            for key, node in entries.items():
                layers = _over(layers, [*self._overrides(prefix + key, node, depth + 1)])
            return layers
        except (OSError, NotText, yaml.YAMLError, RecursionError, ValueError) as error:
            reason = " ".join(str(error).split()) if isinstance(error, yaml.YAMLError) else None
            raise BadInput("{} cannot be read: {}", file, reason or first_line(error)) from None

    def _included(self, entry: yaml.Node, file: Path, group: str, depth: int) -> list[str]:
        """One entry of a `defaults` list."""
        if isinstance(entry, yaml.ScalarNode):
            name = entry.value.lstrip("/").removesuffix(".yaml")
            own = self._find(f"{group}/{name}" if group else name)
            if name == "_self_" or (name in _OURS and own in (None, file)):
                return []
            if group:
                return self.option(group, name, depth)
            if not own:
                raise ValueError(tr("its defaults name {}, which is not there", name))
            return self._read(own, "", depth)
        chosen: list[str] = []
        for key, node in _entries(entry).items():
            other = key.split()[-1].lstrip("/")
            is_none = node.tag.endswith(":null")
            chosen += [f"~{other}"] if is_none else self._overrides(other, node, depth)
        return chosen

    def _overrides(self, key: str, node: yaml.Node, depth: int) -> Iterator[str]:
        if isinstance(node, yaml.MappingNode) and key in WHOLE_KEYS:
            pairs = (f"{name}:{self._text(one)}" for name, one in _entries(node).items())
            yield f"{key}={{{','.join(pairs)}}}"
            return
        if isinstance(node, yaml.MappingNode) and key not in MAPPING_KEYS and key.count(".") < 3:
            for name, inner in _entries(node).items():
                yield from self._overrides(f"{key}.{name}", inner, depth)
            return
        if key in GROUPS and isinstance(node, yaml.ScalarNode):
            if not node.tag.endswith(":null"):
                is_path = key == "device" and not _PLAIN.fullmatch(node.value)
                yield from self.option(key, quoted(node.value) if is_path else node.value, depth)
            return
        try:
            split(override := f"{key}={self._text(node, key in MAPPING_KEYS)}")
        except BadInput as error:
            raise ValueError(tr("line {}: {}", node.start_mark.line + 1, error)) from None
        yield override

    def _text(self, node: yaml.Node, is_quoted: bool = False) -> str:
        """The value, as it would be typed."""
        self._values += 1
        if self._values > _MOST_VALUES:  # aliases can make a small file large
            raise ValueError(tr("it includes itself, or is too large"))
        if isinstance(node, yaml.SequenceNode):
            return f"[{','.join(map(self._text, node.value))}]"
        if isinstance(node, yaml.MappingNode):
            pairs = ",".join(f"{name}:{one.value}" for name, one in _entries(node).items())
            return quoted(f"{{{pairs}}}")
        if node.tag.endswith(":null"):
            return "null"
        is_plain = not (is_quoted or getattr(node, "style", None)) and _PLAIN.fullmatch(node.value)
        return node.value if is_plain else quoted(node.value)


def _entries(node: yaml.Node) -> dict[str, yaml.Node]:
    line = node.start_mark.line + 1
    if not isinstance(node, yaml.MappingNode):
        raise ValueError(
            tr("line {}: {}", line, tr("write KEY: VALUE, with a space after the colon"))
        )
    entries = {}
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode) or key.value in entries:
            raise ValueError(tr("line {}: {}", key.start_mark.line + 1, tr("give each key once")))
        entries[key.value] = value
    return entries


def _refuse_two_spellings(entries: dict[str, yaml.Node]) -> None:
    """`train.steps: 1` beside `train: {steps: 2}`."""
    for key, node in entries.items():
        parts = key.split(".")
        for cut in range(1, len(parts)):
            inner = entries.get(".".join(parts[:cut]))
            for part in parts[cut:]:
                inner = _entries(inner).get(part) if isinstance(inner, yaml.MappingNode) else None
            if inner and not isinstance(inner, yaml.MappingNode):
                line = max(node.start_mark.line, inner.start_mark.line) + 1
                raise ValueError(tr("line {}: {}", line, tr("give each key once")))


def _items(node: yaml.Node | None) -> list[yaml.Node]:
    if node is None or node.tag.endswith(":null"):
        return []
    return node.value if isinstance(node, yaml.SequenceNode) else [node]
