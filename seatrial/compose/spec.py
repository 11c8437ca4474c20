"""Overrides, laid over the config groups and the defaults, give one validated spec."""

from collections.abc import Sequence
from copy import deepcopy
from functools import cache
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from seatrial.backends.registry import detect_backend
from seatrial.compose.overrides import CONF, DEFAULTS, GROUPS, for_hydra, rejoined, split, value_of
from seatrial.core.errors import BadInput, first_line
from seatrial.launch.spec import BackendSpec
from seatrial.stages.trial.spec import TrialSpec

_IMPLIED = (
    ("data.path", "data=folder"),
    ("eval.path", "eval=ceval"),
    ("eval.template", "eval=task"),
    ("scaling.budget_flops", "scaling.widths=null"),
    ("scaling.budget_flops", "scaling.tokens=null"),
)


def compose(overrides: Sequence[str]) -> TrialSpec:
    overrides = rejoined(overrides)
    keys = [split(override)[0] for override in overrides]
    implied = {
        split(choice)[0]: choice
        for key, choice in _IMPLIED
        if key in keys and split(choice)[0] not in keys and f"{key}=null" not in overrides
    }
    typed = [*implied.values(), *map(for_hydra, overrides)]
    groups = tuple(one for one in typed if one.partition("=")[0] in GROUPS)
    try:
        config = deepcopy(_layered(groups))
        for one in (one for one in typed if one not in groups):
            OmegaConf.update(config, one.partition("=")[0], value_of(one), merge=True)
        return _detected(TrialSpec.model_validate(OmegaConf.to_container(config, resolve=True)))
    except (HydraException, OmegaConfBaseException, RecursionError) as error:
        reason = first_line(error.__cause__ or error)
        raise BadInput(f"The overrides cannot be applied: {reason}") from None
    except ValidationError as error:
        raise BadInput(_explain(error.errors()[0])) from None


@cache
def _layered(groups: tuple[str, ...]) -> DictConfig:
    """Hydra takes a fifth of a second, and most of a multirun's jobs and arms share their files."""
    ConfigStore.instance().store(name="spec_defaults", node=DEFAULTS.model_dump(mode="json"))
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        return hydra.compose("config", list(groups))


def _detected(spec: TrialSpec) -> TrialSpec:
    if spec.backend.name != "auto":
        return spec
    if not spec.cluster.is_this_machine:
        raise BadInput("backend=auto cannot see the devices of other nodes. Name their backend.")
    return spec.model_copy(update={"backend": BackendSpec(name=detect_backend())})


def _explain(error: Any) -> str:
    key = ".".join(part for part in error["loc"] if isinstance(part, str))
    reason = error["msg"].removeprefix("Value error, ")
    if isinstance(error["input"], dict) and error["type"] == "value_error":
        return reason
    value = "null" if error["input"] is None else error["input"]
    return f"{key}={value} is not valid: {reason.replace('Input', 'it', 1)}."
