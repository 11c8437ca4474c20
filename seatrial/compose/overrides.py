"""One override as it is typed: its key, the values that it sweeps, and its form for Hydra."""

import re
from collections.abc import Sequence
from importlib import resources
from itertools import islice
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from seatrial.core.errors import BadInput, suggest
from seatrial.stages.trial.spec import TrialSpec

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
    *("data.path", "data.text_key", "data.tokenizer"),
    *("data.sensitive_words", "data.classifier", "data.scheduler"),
    *("recipe", "compare.baseline", "compare.rank_by", "device", "device.name"),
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
    *("plan.runs", "checkpoint.local", "checkpoint.durable"),
    *("eval.template", "eval.path", "eval.model", "eval.split"),
}
_MAPPING_KEYS = ("train.mix", "data.text_key")
_PAIR = re.compile(r"[^{},]+:[^{},]+")
_UNQUOTED_WIDE_WORD = re.compile(r"""'[^']*'|"[^"]*"|([^\s,\[\]'"]*[^\x00-\x7f][^\s,\[\]'"]*)""")


def rejoined(overrides: Sequence[str]) -> Sequence[str]:
    """With one override for each mapping that came in pieces.

    A shell makes `KEY=a:3 KEY=b:1` of `KEY={a:3,b:1}`, and a user may write `KEY.a=3 KEY.b=1`.
    """
    for key in _MAPPING_KEYS:
        form = re.compile(rf"\+*{re.escape(key)}(?:\.(?P<name>[^=]+))?=(?P<value>.*)")
        pieces = {one: match for one in overrides if (match := form.fullmatch(one))}
        is_cut = len(pieces) > 1 and all(_PAIR.fullmatch(m["value"]) for m in pieces.values())
        is_named = any(match["name"] for match in pieces.values())
        if is_cut or is_named:
            pairs = ",".join(filter(None, (_pairs(m["name"], m["value"]) for m in pieces.values())))
            overrides = [*(one for one in overrides if one not in pieces), f"{key}={{{pairs}}}"]
    return overrides


def _pairs(name: str | None, value: str) -> str:
    if name:
        return f"{name}:{value}"
    if value.startswith("{") or _PAIR.fullmatch(value):
        return value.removeprefix("{").removesuffix("}")
    return f"*:{value}"


def split(override: str) -> tuple[str, str]:
    """The key, which must be a known one, and the value."""
    key, equals, value = override.partition("=")
    key = key.lstrip("+")
    if not equals:
        raise BadInput(f"{override} is not an override. Write KEY=VALUE, as in train.lr=3e-3.")
    known = [*GROUPS, *DEFAULTS.settings]
    if key in known or (key in TrialSpec.model_fields and value.startswith("{")):
        return key, value
    # `lr` is nearer to `train.lr` than any spelling distance would say.
    endings = [name for name in known if name.endswith(f".{key.lower()}")]
    endings = [name for name in endings if name.count(".") == 1] or endings
    siblings = [name for name in known if name.startswith(f"{key.partition('.')[0]}.")]
    hint = suggest(key, known)
    if endings and key.lower() not in known:
        hint = f"Did you mean {' or '.join(endings)}?"
    if hint.startswith("Choose") or key in TrialSpec.model_fields:
        hint = f"Choose from: {', '.join(siblings or sorted({*GROUPS, *TrialSpec.model_fields}))}."
    raise BadInput(f"{key} is not a config key. {hint}")


def sweep_values(override: str, multirun: bool) -> list[str]:
    """The overrides, of one value each, that a sweep stands for."""
    key, value = split(override)
    if key == "pilot.ablations" and value.endswith((".yaml", ".yml")) and not multirun:
        return [f"{key}={_quoted(value)}"]
    if key in _TEXT_KEYS and not value.startswith(("'", '"')):
        is_swept = multirun and key != "compare.baseline" and not value.startswith("{")
        return [f"{key}={one}" for one in (value.split(",") if is_swept else [value])]
    try:
        parsed = OverridesParser.create().parse_override(f"{key}={_quote_wide_words(value)}")
    except (HydraException, RecursionError):
        raise BadInput(
            f"{override} cannot be parsed. Check its brackets, or quote it as \"{key}='...'\"."
        ) from None
    if not parsed.is_sweep_override():
        return [override]
    if not multirun:
        raise BadInput(
            f"{override} gives several values. Add -m to run each of them, or write a list as "
            f"{key}=[{value}]."
        )
    try:
        values = list(islice(parsed.sweep_string_iterator(), MAX_JOBS + 1))
    except HydraException:
        values = []
    if not values:
        raise BadInput(f"{override} gives no values to sweep. List them, as in {key}=1,2.")
    return [f"{key}={one}" for one in values]


def for_hydra(override: str) -> str:
    key, value = split(override)
    key = "device.name" if key == "device" else key  # its files are profiles, not configs
    if key in _TEXT_KEYS and not value.startswith(("'", '"')) and value != "null":
        if not value:
            raise BadInput(f"{key} is empty. Give it a value, or leave it out.")
        return f"{key}={_quoted(value)}"
    if key in GROUPS and value not in GROUPS[key]:
        if key == "backend":  # one from another package has no file here
            return f"backend.name={_quoted(value)}"
        raise BadInput(f"{key}={value} is not known. {suggest(value, GROUPS[key])}")
    return f"{key}={_quote_wide_words(value)}"


def value_of(override: str) -> object:
    """Of one that is in its form for Hydra."""
    (parsed,) = OverridesParser.create().parse_overrides([override])
    if parsed.is_sweep_override():
        raise BadInput(f"{override} gives several values, and this command takes one.")
    return parsed.value()


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _quote_wide_words(value: str) -> str:
    return _UNQUOTED_WIDE_WORD.sub(lambda match: _quoted(match[1]) if match[1] else match[0], value)
