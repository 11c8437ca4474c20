"""The one loader of users' YAML. PyYAML alone keeps the last of a key that is given twice."""

from typing import Any

import yaml

from seatrial.core.messages import tr


def load_yaml(text: str, as_text: bool = False) -> Any:
    """With `as_text` every value stays as typed, so that 010 is no 8, and `no` no truth value."""
    loader = (yaml.BaseLoader if as_text else yaml.SafeLoader)(text)
    if (root := loader.get_single_node()) is None:
        return None
    check_keys(root)
    return loader.construct_document(root)


def check_keys(root: yaml.Node) -> None:
    """Raises `YAMLError` for a key twice in one mapping."""
    waiting, seen = [root], set()
    while waiting:
        if id(node := waiting.pop()) in seen:  # an alias
            continue
        seen.add(id(node))
        if isinstance(node, yaml.SequenceNode):
            waiting += node.value
        elif isinstance(node, yaml.MappingNode):
            lines: dict[str, int] = {}
            for key, value in node.value:
                waiting.append(value)
                if not isinstance(key, yaml.ScalarNode) or key.value == "<<":
                    continue
                line = key.start_mark.line + 1
                if key.value in lines:
                    both = (key.value, lines[key.value], line)
                    raise yaml.YAMLError(tr("{} comes twice, on lines {} and {}", *both))
                lines[key.value] = line
