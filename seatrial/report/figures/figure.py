"""One figure, with its basis and its uncertainty."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from seatrial.core.results import Result

# Not `str.format`, which would take the dot in an arm's name for an attribute.
_SLOT = re.compile(r"\{([^{}:]+)(?::([^{}]*))?\}")


@dataclass(frozen=True)
class Figure:
    metric: str
    label: str
    value: str
    basis: str
    note: str = ""
    spread: str = ""
    """Its interval or quartiles, if it has any."""
    is_count: bool = False

    @property
    def remarks(self) -> str:
        return "; ".join(filter(None, (self.spread, self.note)))

    @property
    def uncertainty(self) -> str:
        """A figure without an interval must not pass for an exact one."""
        if self.spread:
            return self.spread
        if self.basis == "modelled":
            return "an estimate, with no interval"
        return "an exact count" if self.is_count else "one run, so no interval"


def figure(
    result: Result, name: str, label: str, form: str, note: str = "", spread: str = ""
) -> Iterator[Figure]:
    """Nothing, if the run lacks the metric. `note` and `spread` may name metrics in braces."""
    if name in result.metrics:
        yield Figure(
            metric=name,
            label=label,
            value=format(result.metrics[name], form),
            basis=result.basis.get(name, ""),
            note=filled(note, result),
            spread=filled(spread, result) or interval(result, name, form),
            is_count=form == ",",
        )


def interval(result: Result, name: str, form: str) -> str:
    level = 90 if name.startswith("scaling/") else 95
    return filled(f"{level}% interval {{{name}_low:{form}}} to {{{name}_high:{form}}}", result)


def filled(text: str, result: Result) -> str:
    """With the metrics that it names. Empty, if the run lacks one of them."""
    try:
        return _SLOT.sub(lambda slot: format(result.metrics[slot[1]], slot[2] or ""), text)
    except KeyError:
        return ""
