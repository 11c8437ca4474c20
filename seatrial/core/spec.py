"""The base of every spec and record, and the specs that several stages share."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    WrapValidator,
    computed_field,
    model_validator,
)

from seatrial.core.messages import Message, as_json, from_json, tr

Dtype = Literal["fp32", "bf16", "fp16"]
Precision = Literal["fp32", "bf16", "fp16", "fp8"]
"""In fp8, the blocks' linear layers multiply in it, and all else is as in bf16."""


def users_path(typed: str | Path) -> Path:
    # pathlib's own `expanduser` raises for an unknown user.
    return Path(os.path.expanduser(typed)).absolute()  # noqa: PTH111


def _refuse_truth_value(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(tr("it should be a number"))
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


Translatable = Annotated[
    str,
    WrapValidator(lambda value, check: value if isinstance(value, Message) else check(value)),
    PlainSerializer(str, return_type=str),
]
"""A record's field that keeps a message's id. pydantic would make it a plain string."""


class WithMessages(Record):
    """A record that stores the ids of the messages in it, at any depth, beside their English."""

    @computed_field(repr=False)  # type: ignore[prop-decorator]
    @property
    def messages(self) -> list[Any]:
        return [as_json(one) for one in dict.fromkeys(_messages_in(self))]

    @model_validator(mode="before")
    @classmethod
    def _restore_messages(cls, fields: Any) -> Any:
        """A message is taken only for a text that it spells, so the English is the authority."""
        if not isinstance(fields, dict) or "messages" not in fields:
            return fields
        stored = fields["messages"] if isinstance(fields["messages"], list) else []
        known = {one: one for one in map(from_json, stored) if one}
        return _with_messages(fields, known)


def _messages_in(tree: object) -> Iterator[Message]:
    if isinstance(tree, Message):
        yield tree
    elif isinstance(tree, BaseModel | list | tuple):
        for branch in vars(tree).values() if isinstance(tree, BaseModel) else tree:
            yield from _messages_in(branch)


def _with_messages(tree: Any, known: dict[str, str]) -> Any:
    if isinstance(tree, dict):
        return {key: _with_messages(value, known) for key, value in tree.items()}
    if isinstance(tree, list):
        return [_with_messages(value, known) for value in tree]
    return known.get(tree, tree) if isinstance(tree, str) else tree


WHOLE_KEYS = ("model.rope_scaling",)
"""Each has a mapping as its one value, or none."""


def flattened(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every value, under its dotted key."""
    for key, value in tree.items():
        if isinstance(value, Mapping) and f"{prefix}{key}" not in WHOLE_KEYS:
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


_Spec = TypeVar("_Spec", bound=Spec)


def changed(spec: _Spec, values: Mapping[str, Any]) -> _Spec:
    """A copy of the spec with new values under dotted keys, validated again."""
    tree = spec.model_dump(mode="json")
    for key, value in values.items():
        *sections, name = key.split(".")
        branch = tree
        for section in sections:
            branch = branch[section]
        branch[name] = value
    return spec.model_validate(tree)
