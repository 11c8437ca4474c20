"""Overrides in Hydra's syntax become validated specs. Hydra's config goes no further."""

import math
import re
import shlex
from collections.abc import Iterator, Sequence
from importlib import resources
from itertools import islice, product
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from seatrial.backends.registry import detect_backend
from seatrial.core.errors import BadInput, suggest
from seatrial.core.files import fresh_name
from seatrial.core.secrets import redact
from seatrial.launch.spec import BackendSpec
from seatrial.stages.pilot.declared import MAX_ARMS, Declared, declared_arms
from seatrial.stages.pilot.spec import Arm
from seatrial.stages.pilot.variants import check_arm_key
from seatrial.stages.trial.spec import Request, TrialSpec

MAX_JOBS = 1000
_DEFAULTS = TrialSpec()
_CONF = Path(str(resources.files("seatrial.conf")))
GROUPS = {
    folder.name: options
    for folder in _CONF.iterdir()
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
_COMMAND_DEFAULTS = {
    # The small model that its demo starts from.
    "posttrain": ("model.hidden=64", "train.budget_flops=5e11"),
    "pilot": ("pilot.ablations=all",),
    # None changes what is trained, so a drill ends with the weights of a plain run.
    "drill": ("checkpoint.every=10", "faults.hang_seconds=5", "faults.isolate_after=null"),
}
_IMPLIED = (
    ("data.path", "data=folder"),
    ("eval.path", "eval=ceval"),
    ("eval.template", "eval=task"),
    ("scaling.budget_flops", "scaling.widths=null"),
    ("scaling.budget_flops", "scaling.tokens=null"),
)
_TEXT_KEY = re.compile(r"\+*data\.text_key(?:\.([^=]+))?=(.*)")
_UNQUOTED_WIDE_WORD = re.compile(r"""'[^']*'|"[^"]*"|([^\s,\[\]'"]*[^\x00-\x7f][^\s,\[\]'"]*)""")


def requests_for(
    command: str, overrides: Sequence[str], *, multirun: bool = False
) -> list[Request]:
    """One request, or one for each combination of a multirun. Each has its own `out`."""
    axes = [
        _values(override, multirun) for override in _with_one_text_key(_with_one_mix(overrides))
    ]
    if math.prod(map(len, axes)) > MAX_JOBS:
        raise BadInput(f"The multirun has more than {MAX_JOBS} jobs. Sweep fewer values.")
    jobs = []
    for chosen in product(*axes):
        varied = [one for one, axis in zip(chosen, axes, strict=True) if len(axis) > 1]
        jobs.append((compose([*_COMMAND_DEFAULTS.get(command, ()), *chosen]), chosen, varied))

    fresh = fresh_name(command)
    outs = [spec.out or spec.home / "runs" / fresh for spec, _, _ in jobs]
    fixed_out = [] if jobs[0][0].out else [f"out={outs[0]}"]
    again = shlex.join(
        ["seatrial", command, *["-m"] * multirun, *map(redact, overrides), *fixed_out]
    )
    if multirun and (len(outs) == 1 or len(set(outs)) < len(outs)):
        outs = [out / str(number) for number, out in enumerate(outs)]
    requests = [
        Request.model_validate(
            {
                "command": command,
                "spec": spec.model_copy(update={"out": out}),
                "overrides": chosen,
                "varied": varied,
                "resume_command": again,
            }
        )
        for (spec, chosen, varied), out in zip(jobs, outs, strict=True)
    ]
    return _with_leaders([*map(_with_arms, requests)])


def _with_arms(request: Request) -> Request:
    arms: list[Arm] = []
    for declared in declared_arms(request.spec.pilot.ablations * ("pilot" in request.stages)):
        try:
            arms += _expanded(declared, MAX_ARMS - len(arms))
        except BadInput as error:
            raise BadInput(f"{declared.file}, arm {declared.name}: {error}") from None
    if twice := [arm.name for n, arm in enumerate(arms) if arm.name in [a.name for a in arms[:n]]]:
        raise BadInput(f"pilot.ablations has two arms named {twice[0]}. Rename one.")
    return request.model_copy(update={"arms": tuple(arms)})


def _expanded(declared: Declared, room: int) -> Iterator[Arm]:
    """An override with several values makes an arm of each."""
    axes = [_values(one, multirun=True) for one in _with_one_text_key(declared.overrides)]
    if math.prod(map(len, axes)) > room:
        raise BadInput(f"there are more than {MAX_ARMS} arms. Declare fewer.")
    for key in (keys := [_split(axis[0])[0] for axis in axes]):
        check_arm_key(key)
    for chosen in product(*axes):
        settings = compose(chosen).settings
        changes = {key: settings[key] for key in keys}
        varied = [_split(one)[1] for one, axis in zip(chosen, axes, strict=True) if len(axis) > 1]
        name = re.sub(r"[^\w.-]+", "_", "_".join([declared.name, *varied]))
        yield Arm(name=name, changes=changes, is_shipped=declared.is_shipped)


def _with_leaders(requests: Sequence[Request]) -> list[Request]:
    """Of the jobs that differ only in their backend, the first is the others' baseline."""
    leaders: dict[tuple[str, ...], Path] = {}
    led = []
    for request in requests:
        others = tuple(one for one in request.varied if not one.startswith(("backend", "out=")))
        is_comparable = {"train", "eval"} & set(request.stages) and not request.baseline
        is_varied = any(one.startswith("backend") for one in request.varied)
        leader = leaders.setdefault(others, request.out)
        follows = leader if is_comparable and is_varied and leader != request.out else None
        led.append(request.model_copy(update={"follows": follows}))
    return led


def compose(overrides: Sequence[str]) -> TrialSpec:
    overrides = _with_one_text_key(_with_one_mix(overrides))
    keys = [_split(override)[0] for override in overrides]
    implied = {
        _split(choice)[0]: choice
        for key, choice in _IMPLIED
        if key in keys and _split(choice)[0] not in keys and f"{key}=null" not in overrides
    }
    ConfigStore.instance().store(name="spec_defaults", node=_DEFAULTS.model_dump(mode="json"))
    try:
        with hydra.initialize_config_dir(str(_CONF), version_base="1.3"):
            config = hydra.compose("config", [*implied.values(), *map(_for_hydra, overrides)])
        return _detected(TrialSpec.model_validate(OmegaConf.to_container(config, resolve=True)))
    except (HydraException, OmegaConfBaseException, RecursionError) as error:
        reason = str(error.__cause__ or error).strip().splitlines()[0]
        raise BadInput(f"The overrides cannot be applied: {reason}") from None
    except ValidationError as error:
        raise BadInput(_explain(error.errors()[0])) from None


def _with_one_text_key(overrides: Sequence[str]) -> Sequence[str]:
    """`data.text_key.law=body` is `data.text_key={law:body}`."""
    found = {one: _TEXT_KEY.fullmatch(one) for one in overrides}
    if not any(match and match[1] for match in found.values()):
        return overrides
    pairs = ",".join(f"{m[1] or '*'}:{m[2]}" for m in found.values() if m)
    return [*(one for one in overrides if not found[one]), f"data.text_key={{{pairs}}}"]


def _with_one_mix(overrides: Sequence[str]) -> Sequence[str]:
    """A shell makes `train.mix=a:3 train.mix=b:1` of `train.mix={a:3,b:1}`."""
    pieces = [one for one in overrides if re.fullmatch(r"train\.mix=[^{},]+:[^{},]+", one)]
    whole = ",".join(one.partition("=")[2] for one in pieces)
    return [
        *(one for one in overrides if one not in pieces),
        *[f"train.mix={{{whole}}}"] * bool(pieces),
    ]


def _detected(spec: TrialSpec) -> TrialSpec:
    if spec.backend.name != "auto":
        return spec
    if not spec.cluster.is_this_machine:
        raise BadInput("backend=auto cannot see the devices of other nodes. Name their backend.")
    return spec.model_copy(update={"backend": BackendSpec(name=detect_backend())})


def _split(override: str) -> tuple[str, str]:
    """The key, which must be a known one, and the value."""
    key, equals, value = override.partition("=")
    key = key.lstrip("+")
    if not equals:
        raise BadInput(f"{override} is not an override. Write KEY=VALUE, as in train.lr=3e-3.")
    known = [*GROUPS, *_DEFAULTS.settings]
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


def _values(override: str, multirun: bool) -> list[str]:
    """The overrides, of one value each, that a sweep stands for."""
    key, value = _split(override)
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


def _for_hydra(override: str) -> str:
    key, value = _split(override)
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


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _quote_wide_words(value: str) -> str:
    return _UNQUOTED_WIDE_WORD.sub(lambda match: _quoted(match[1]) if match[1] else match[0], value)


def _explain(error: Any) -> str:
    key = ".".join(part for part in error["loc"] if isinstance(part, str))
    reason = error["msg"].removeprefix("Value error, ")
    if isinstance(error["input"], dict) and error["type"] == "value_error":
        return reason
    value = "null" if error["input"] is None else error["input"]
    return f"{key}={value} is not valid: {reason.replace('Input', 'it', 1)}."
