"""The pilots' settings, and ablations as they are declared in YAML."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import Field

from seatrial.core.errors import BadInput, suggest
from seatrial.core.messages import edited, message_of, tr
from seatrial.core.spec import Count, OneOrMany, Positive, Share, Spec, users_path
from seatrial.core.text import NotText, read_text
from seatrial.core.yaml_text import check_keys
from seatrial.stages.scaling.spec import Widths

Factors = Annotated[tuple[Positive, ...], Field(min_length=1, max_length=64), OneOrMany]

MAX_ARMS = 100
_MAX_BYTES = 2**16
_NAME = re.compile(r"\w[\w.-]{0,59}")
_OUR_NAMES = re.compile(r"baseline|mix|final|(lr|batch)_x.*")
_EXAMPLE = tr("Write each arm as `gelu: [model.activation=gelu]`.")


class MixSpec(Spec):
    enabled: bool = True
    """Whether the pilots look for the domains' weights, where `train.mix` is unset."""
    floor: Annotated[Share, Field(gt=0)] = 0.125
    """Each domain keeps at least this part of its share of the corpus."""
    max_epochs: Positive = 4.0
    """No domain is raised so far that the full run would read it more often than this."""


class PilotSpec(Spec):
    enabled: bool = True
    """Whether `run` trains the pilots."""
    widths: Widths | None = None
    """The pilots' sizes. Unset: the ladder's two smallest."""
    width: Count | None = None
    """One size, in place of those."""
    tokens: Positive | None = None
    """Each pilot's length. Unset: the shortest run of the ladder's largest size."""
    seeds: Annotated[Count, Field(ge=2, le=100)] = 3
    """The baseline is trained with so many seeds at each size, which gives the noise."""
    lr_factors: Factors = (0.5, 1.0, 2.0)
    """The rates to try, as multiples of the usual rate for a width."""
    batch_factors: Factors = (0.5, 1.0, 2.0)
    """The batches to try, as multiples of the usual batch for a size."""
    rank_by: Literal["loss", "bits_per_byte", "cloze_accuracy"] = "loss"
    """What picks the rate. With a score, every pilot is scored on the exam."""
    mix: MixSpec = MixSpec()
    ablations: Annotated[tuple[str, ...], OneOrMany] = ()
    """YAML files of arms, shipped ones by name, or `all`, the default of `seatrial pilot`."""
    gate: bool = True
    """Stop the trial if the final recipe's pilot diverges, or misses its prediction badly."""
    max_miss: Positive = 0.2
    """The share of its predicted loss by which that pilot may miss."""


class Arm(Spec):
    """An ablation: the baseline with some keys changed."""

    name: str
    changes: dict[str, Any]
    is_shipped: bool = False
    """Then it is passed over, and not refused, where it does not suit the model."""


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
                tr("pilot.ablations has {}, which is neither a file nor a shipped ablation. ", name)
                + suggest(name, [*shipped, "all"])
            )
        for arm, overrides in _arms_in(file):
            yield Declared(arm, overrides, file, name in shipped)


def _arms_in(file: Path) -> Iterator[tuple[str, list[str]]]:
    try:
        if file.stat().st_size > _MAX_BYTES:
            raise ValueError(tr("it is larger than {} KiB", _MAX_BYTES // 1024))
        # Nodes keep each value as typed, and show a name that is used twice.
        root = yaml.compose(read_text(file), yaml.BaseLoader)
        for _, arm in root.value if isinstance(root, yaml.MappingNode) else ():
            check_keys(arm)
    except (OSError, NotText, yaml.YAMLError, RecursionError, ValueError) as error:
        reason = edited(message_of(error), lambda text: " ".join(text.split()))
        raise BadInput("{} cannot be read: {}. {}", file, reason, _EXAMPLE) from None
    if not (isinstance(root, yaml.MappingNode) and root.value):
        raise BadInput("{} names no arms. {}", file, _EXAMPLE)
    for key, arm in root.value:
        where = tr("{}, line {}", file, key.start_mark.line + 1)
        if not (isinstance(name := key.value, str) and _NAME.fullmatch(name)) or ".." in name:
            raise BadInput("{}: an arm's name may hold only letters, digits and `_.-`.", where)
        if _OUR_NAMES.fullmatch(name):
            raise BadInput(
                "{}: {} is the name of one of seatrial's pilots. Rename it.", where, name
            )
        yield name, _overrides_of(arm, where)


def _overrides_of(arm: yaml.Node, where: str) -> list[str]:
    items = [arm] if isinstance(arm, yaml.ScalarNode) else arm.value
    groups = [item if isinstance(item, tuple) else (item,) for item in items]
    if not groups or not all(isinstance(node, yaml.ScalarNode) for one in groups for node in one):
        raise BadInput(
            "{} is no list of overrides. {} Quote one that has brackets.", where, _EXAMPLE
        )
    overrides: list[str] = []
    for text in ("=".join(node.value for node in group) for group in groups):
        if overrides and "=" not in text:  # YAML has cut `[key=1,2]` at its comma
            overrides[-1] += f",{text}"
        else:
            overrides.append(text)
    return overrides
