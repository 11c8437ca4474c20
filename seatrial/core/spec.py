"""The base of every spec and record, and the specs that several stages share."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

Precision = Literal["fp32", "bf16", "fp16"]


def users_path(typed: str | Path) -> Path:
    # pathlib's own `expanduser` raises for an unknown user.
    return Path(os.path.expanduser(typed)).absolute()  # noqa: PTH111


def _refuse_truth_value(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


_Number = BeforeValidator(_refuse_truth_value)
Count = Annotated[int, Field(ge=1), _Number]
CountOrZero = Annotated[int, Field(ge=0), _Number]
Positive = Annotated[float, Field(gt=0), _Number]
Share = Annotated[float, Field(ge=0, le=1), _Number]
Seed = Annotated[int, Field(ge=0, lt=2**32), _Number]
OneOrMany = BeforeValidator(lambda v: v if v is None or isinstance(v, list | tuple) else [v])
UserPath = Annotated[Path, AfterValidator(users_path)]


class Spec(BaseModel):
    """What the user asks for. It is frozen and rejects unknown fields."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )


class Record(BaseModel):
    """What a run found. Unknown fields are passed over, and NaN is written as valid JSON."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings")


def flattened(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every value, under its dotted key."""
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


_Spec = TypeVar("_Spec", bound=Spec)


def changed(spec: _Spec, values: Mapping[str, Any]) -> _Spec:
    """With new values under dotted keys, validated again."""
    tree = spec.model_dump(mode="json")
    for key, value in values.items():
        *sections, name = key.split(".")
        branch = tree
        for section in sections:
            branch = branch[section]
        branch[name] = value
    return spec.model_validate(tree)
