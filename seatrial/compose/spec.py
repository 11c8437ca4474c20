"""Typed overrides, laid over the config groups and the defaults, give one validated spec."""

import os
import re
from collections.abc import Sequence
from copy import deepcopy
from functools import cache, reduce
from importlib import resources
from itertools import islice
from operator import getitem
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationKeyError, OmegaConfBaseException
from pydantic import ValidationError

from seatrial.backends.registry import detect_backend
from seatrial.compose.counts import validated
from seatrial.compose.models import SHIPPED, settings_of_config, settings_of_weights
from seatrial.core.errors import BadInput, first_line, reason_of, suggest
from seatrial.core.messages import tr
from seatrial.core.spec import WHOLE_KEYS, changed, users_path
from seatrial.files.locations import is_hub_name
from seatrial.launch.hosts import hosts_named
from seatrial.launch.spec import BackendSpec
from seatrial.trial.spec import TrialSpec

MAX_JOBS = 1000
DEFAULTS = TrialSpec()
CONF = Path(str(resources.files("seatrial.conf")))
GROUPS = {
    folder.name: options
    for folder in CONF.iterdir()
    if (options := [file.stem for file in folder.glob("*.yaml")]) and folder.name != "ablation"
}
# Taken as typed. Hydra would reject 语料/法律 or a bracket, and read 007 as a number.
_TEXT_KEYS = {
    *("home", "out", "experiment", "ui.host", "launcher.python"),
    *("data.path", "data.text_key", "data.encoding", "data.tokenizer"),
    *("data.sensitive_words", "data.classifier", "data.scheduler"),
    *("recipe", "compare.baseline", "compare.rank_by", "device", "device.name", "accept.sign"),
    *("schedule.timezone", "schedule.nightly.cron", "schedule.weekly.cron"),
    *("scaling.table", "scaling.predict", "scaling.exclude", "train.mix"),
    *(
        "posttrain.model",
        "posttrain.sft",
        "posttrain.preferences",
        "posttrain.template",
        "eval.graph",
    ),
    *(f"posttrain.synthesis.{name}" for name in ("tree", "generator", "endpoint")),
    *(f"posttrain.labeller.{name}" for name in ("model", "endpoint", "categories", "labels")),
    *("posttrain.golden.questions", "posttrain.golden.templates", "posttrain.abilities.held_out"),
    *("launcher.image", "launcher.pod", "launcher.namespace", "launcher.interface"),
    *("launcher.exclude", "screen.topology", "screen.previous", "screen.only"),
    *("schedule.screen.cron", "plan.runs", "checkpoint.local", "checkpoint.durable"),
    *("eval.template", "eval.path", "eval.model", "eval.endpoint", "eval.split", "train.init"),
    *("projection.failures", "calibration.runs"),
    *("log.step_column", "log.loss_column", "log.time_column"),
}
_LISTS = ("calibration.runs", "compare.baseline", "launcher.exclude", "screen.only")
MAPPING_KEYS = ("train.mix", "data.text_key")
_CONFIG = "model_config"
_PAIR = re.compile(r"[^{},]+:[^{},]+")
_HOST_RANGES = re.compile(r"\+*launcher\.hosts=(.*[^\s,\['\"]\[\d.*)")
_UNQUOTED_WIDE_WORD = re.compile(r"""'[^']*'|"[^"]*"|([^\s,\[\]'"]*[^\x00-\x7f][^\s,\[\]'"]*)""")

_IMPLIED = (
    ("data.path", "data=folder"),
    ("eval.path", "eval=ceval"),
    ("eval.template", "eval=task"),
    ("scaling.budget_flops", "scaling.widths=null"),
    ("scaling.budget_flops", "scaling.tokens=null"),
)


def rejoined(overrides: Sequence[str]) -> Sequence[str]:
    """Joins the pieces of a mapping into one override.

    A shell makes `KEY=a:3 KEY=b:1` of `KEY={a:3,b:1}`, and a user may write `KEY.a=3 KEY.b=1`.
    Hydra's grammar has no `node[01-32]` either, so that is quoted.
    """
    overrides = [*map(_with_quoted_hosts, overrides)]
    for key in MAPPING_KEYS:
        form = re.compile(rf"\+*{re.escape(key)}(?:\.(?P<name>[^=]+))?=(?P<value>.*)")
        pieces = {one: match for one in overrides if (match := form.fullmatch(one))}
        is_cut = len(pieces) > 1 and all(_PAIR.fullmatch(m["value"]) for m in pieces.values())
        is_named = any(match["name"] for match in pieces.values())
        if is_cut or is_named:
            pairs = ",".join(filter(None, (_pairs(m["name"], m["value"]) for m in pieces.values())))
            overrides = [*(one for one in overrides if one not in pieces), f"{key}={{{pairs}}}"]
    return overrides


def _with_quoted_hosts(override: str) -> str:
    if not (match := _HOST_RANGES.fullmatch(override)):
        return override
    hosts = re.sub(r"""['"\s]""", "", match[1])
    return f"launcher.hosts={quoted(hosts[1:-1] if hosts.startswith('[') else hosts)}"


def key_of_override(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def _pairs(name: str | None, value: str) -> str:
    if name:
        return f"{name}:{value}"
    if value.startswith("{") or _PAIR.fullmatch(value):
        return value.removeprefix("{").removesuffix("}")
    return f"*:{value}"


def split(override: str) -> tuple[str, str]:
    """The key, which must be a known one, and the value."""
    key, (_, equals, value) = key_of_override(override), override.partition("=")
    if override.startswith("~"):
        value = "{}"  # a whole section may be deleted too
    elif not equals:
        raise BadInput("{} is not an override. Write KEY=VALUE, as in train.lr=3e-3.", override)
    known = [*GROUPS, *DEFAULTS.settings]
    if key in known or (key in TrialSpec.model_fields and value.startswith("{")):
        return key, value
    # `lr` is nearer to `train.lr` than any spelling distance would say.
    endings = [name for name in known if name.endswith(f".{key.lower()}")]
    endings = [name for name in endings if name.count(".") == 1] or endings
    siblings = [name for name in known if name.startswith(f"{key.partition('.')[0]}.")]
    hint = suggest(key, known)
    if endings and key.lower() not in known:
        hint = tr("Did you mean {}?", tr(" or ").join(endings))
    if hint.startswith("Choose") or key in TrialSpec.model_fields:
        hint = tr(
            "Choose from: {}.", ", ".join(siblings or sorted({*GROUPS, *TrialSpec.model_fields}))
        )
    raise BadInput("{} is not a config key. {}", key, hint)


def sweep_values(override: str, multirun: bool) -> list[str]:
    """The overrides, of one value each, that a sweep stands for."""
    key, value = split(override)
    if override.startswith("~"):
        return [override]
    if key == "model" and _is_config(value):
        is_swept = multirun and not value.startswith(("'", '"'))
        return [f"{key}={one}" for one in (value.split(",") if is_swept else [value])]
    if key == "pilot.ablations" and value.endswith((".yaml", ".yml")) and not multirun:
        return [f"{key}={quoted(value)}"]
    if key in _TEXT_KEYS and not value.startswith(("'", '"')):
        is_swept = multirun and key not in _LISTS and not value.startswith("{")
        return [f"{key}={one}" for one in (value.split(",") if is_swept else [value])]
    try:
        parsed = OverridesParser.create().parse_override(f"{key}={_quote_wide_words(value)}")
    except (HydraException, RecursionError):
        raise BadInput(
            "{} cannot be parsed. Check its brackets, or quote it as \"{}='...'\".", override, key
        ) from None
    if not parsed.is_sweep_override():
        return [override]
    if not multirun:
        raise BadInput(
            "{} gives several values. Add -m to run each of them, or write a list as {}=[{}].",
            override,
            key,
            value,
        )
    try:
        values = list(islice(parsed.sweep_string_iterator(), MAX_JOBS + 1))
    except HydraException:
        values = []
    if not values:
        raise BadInput("{} gives no values to sweep. List them, as in {}=1,2.", override, key)
    return [f"{key}={one}" for one in values]


def for_hydra(override: str) -> str:
    key, value = split(override)
    key = "device.name" if key == "device" else key  # its files are profiles, not configs
    if override.startswith("~"):
        return f"~{key}"
    if key in _TEXT_KEYS and not value.startswith(("'", '"')) and value != "null":
        if not value:
            raise BadInput("{} is empty. Give it a value, or leave it out.", key)
        return f"{key}={quoted(value)}"
    if key in GROUPS and value not in GROUPS[key]:
        if key == "model" and _is_config(value):
            value = value if value.startswith(("'", '"')) else quoted(value)
            shipped = is_hub_name(name := value[1:-1]) and SHIPPED.get(name.lower())
            return f"model={shipped}" if shipped else f"{_CONFIG}={value}"
        if key == "backend":  # one from another package has no file here
            return f"backend.name={quoted(value)}"
        raise BadInput("{}={} is not known. {}", key, value, suggest(value, GROUPS[key]))
    return f"{key}={_quote_wide_words(value)}"


def _is_config(value: str) -> bool:
    """Whether `model=` names a file, a folder or a model on the hub."""
    name = value.strip("'\"")
    is_there = bool(name) and os.path.lexists(users_path(name))
    return value not in GROUPS["model"] and ("/" in name or name.endswith(".json") or is_there)


def value_of(override: str) -> object:
    """The value of an override that is already in Hydra's form."""
    (parsed,) = OverridesParser.create().parse_overrides([override])
    if parsed.is_sweep_override():
        raise BadInput("{} gives several values, and this command takes one.", override)
    return parsed.value()


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _quote_wide_words(value: str) -> str:
    return _UNQUOTED_WIDE_WORD.sub(lambda match: quoted(match[1]) if match[1] else match[0], value)


def compose(overrides: Sequence[str]) -> TrialSpec:
    overrides = ["~workload" if one == "workload=null" else one for one in rejoined(overrides)]
    for deleted in [one for one in overrides if one.startswith("~")]:  # and what came before it
        key, place = split(deleted)[0], overrides.index(deleted) if deleted in overrides else 0
        kept = [one for one in overrides[:place] if key_of_override(one) != key]
        overrides = [*kept, *overrides[place:]]
    overrides = [one for one in overrides if one != "~workload"]  # there is none by default
    keys = [split(override)[0] for override in overrides if not override.startswith("~")]
    implied = {
        split(choice)[0]: choice
        for key, choice in _IMPLIED
        if key in keys and split(choice)[0] not in keys and f"{key}=null" not in overrides
    }
    typed = [*implied.values(), *map(for_hydra, overrides)]
    try:
        typed, from_files = _with_model_files(typed)
        groups = tuple(one for one in typed if one.partition("=")[0] in GROUPS or one == "~preset")
        config = deepcopy(_layered(groups))
        for key, value in from_files.items():
            OmegaConf.update(config, key, value, merge=False)
        for one in (one for one in typed if one not in groups):
            if one.startswith("~"):
                default = reduce(getitem, one[1:].split("."), DEFAULTS.model_dump(mode="json"))
                OmegaConf.update(config, one[1:], default, merge=False)
            else:
                key = one.partition("=")[0]
                OmegaConf.update(config, key, value_of(one), merge=key not in WHOLE_KEYS)
        spec = validated(OmegaConf.to_container(config, resolve=True))
        workload = tuple(one for one in groups if one.startswith("workload="))[-1:]
        if workload and _layered(workload).model.image_size and not spec.model.image_size:
            raise BadInput(
                "{} needs a model that reads pictures. Drop model and train.init, or set "
                "model.image_size.",
                workload[0],
            )
        return _detected(_with_excluded(_for_pictures(spec, keys)))
    except InterpolationKeyError as error:
        raise BadInput(
            "{}: {}. Braces after a dollar name a config key. Write a shell's variable as $NAME.",
            error.full_key,
            first_line(error),
        ) from None
    except (HydraException, OmegaConfBaseException, RecursionError) as error:
        reason = first_line(error.__cause__ or error)
        raise BadInput("The overrides cannot be applied: {}", reason) from None
    except ValidationError as error:
        raise BadInput(_explain(error.errors()[0])) from None


def _with_model_files(typed: list[str]) -> tuple[list[str], dict[str, Any]]:
    """The other overrides, and the settings that a model's files lay under them."""
    models = [one for one in typed if key_of_override(one) in ("model", _CONFIG)]
    settings = {}
    if models and models[-1].startswith(_CONFIG):
        settings = settings_of_config(str(value_of(models[-1])))
    folder: object = None
    for one in typed:
        key, value = key_of_override(one), None if one.startswith("~") else one
        if key == "train.init":
            folder = value and value_of(value)
        elif key == "train" and isinstance(section := value and value_of(value), dict):
            folder = section.get("init", folder)
    if folder:
        settings |= settings_of_weights(str(folder), with_shape=not models)
    return [one for one in typed if not one.startswith(_CONFIG)], settings


def _for_pictures(spec: TrialSpec, keys: Sequence[str]) -> TrialSpec:
    """A model that reads pictures gets them, and no stage that is made for text."""
    if not spec.model.image_size:
        return spec
    values: dict[str, Any] = {"data.image_size": spec.model.image_size}
    values |= {f"{stage}.enabled": False for stage in ("scaling", "pilot", "eval")}
    is_examined = any(key.startswith("eval") for key in keys)
    left = {*keys, *["eval.enabled"] * is_examined}
    return changed(spec, {key: value for key, value in values.items() if key not in left})


def _with_excluded(spec: TrialSpec) -> TrialSpec:
    """The hosts themselves, so that a run's config still says who was left out."""
    hosts = hosts_named("launcher.exclude", spec.launcher.exclude)
    return spec.model_copy(update={"launcher": spec.launcher.model_copy(update={"exclude": hosts})})


@cache
def _layered(groups: tuple[str, ...]) -> DictConfig:
    """Hydra's composed groups. Cached, since composing takes a fifth of a second."""
    ConfigStore.instance().store(name="spec_defaults", node=DEFAULTS.model_dump(mode="json"))
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        return hydra.compose("config", list(groups))


def _detected(spec: TrialSpec) -> TrialSpec:
    if (spec.backend.name, spec.train.precision) == ("ascend_sim", "bf16"):  # the 910 has none
        return spec.model_copy(update={"backend": BackendSpec(name="ascend_sim_910b")})
    if spec.backend.name != "auto":
        return spec
    if not (spec.cluster.is_this_machine or spec.launcher.name == "external"):
        raise BadInput("backend=auto cannot see the devices of other nodes. Name their backend.")
    return spec.model_copy(update={"backend": BackendSpec(name=detect_backend())})


def _explain(error: Any) -> str:
    key = ".".join(part for part in error["loc"] if isinstance(part, str))
    reason = reason_of(error)
    if isinstance(error["input"], dict) and error["type"] == "value_error":
        return reason
    reason = reason.replace("Input", "it", 1) if "Input" in reason else reason
    value = "null" if error["input"] is None else error["input"]
    return tr("{}={} is not valid: {}.", key, value, reason)
