"""One metric as it is shown: rounded, with its basis and its interval."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from seatrial.core.messages import edited, tr
from seatrial.core.results import Result

KNOWN = "known"
"""The form that rounds a figure to what its interval supports."""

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
        return tr("; ").join(map(tr, filter(None, (self.spread, self.note))))

    @property
    def uncertainty(self) -> str:
        """A figure without an interval must not pass for an exact one."""
        if self.spread:
            return self.spread
        if self.basis == "modelled":
            return "an estimate, with no interval"
        return tr("an exact count") if self.is_count else tr("one run, so no interval")


def figure(
    result: Result, name: str, label: str, form: str, note: str = "", spread: str = ""
) -> Iterator[Figure]:
    """A metric's figure, if the run has it. `note` and `spread` may name metrics in braces."""
    if name in result.metrics:
        yield Figure(
            metric=name,
            label=label,
            value=shown(result, name, form),
            basis=result.basis.get(name, ""),
            note=filled(note, result),
            spread=filled(spread, result) or interval(result, name, form),
            is_count=form == ",",
        )


def abbreviated(count: float) -> str:
    """Such as 300B, as an override takes it."""
    count = float(f"{count:.3g}")
    power = min(4, int(math.log10(max(1, count))) // 3)
    return f"{count / 1000**power:g}{' KMBT'[power]}".strip()


def shown(result: Result, name: str, form: str) -> str:
    if form == KNOWN:
        return known(result.metrics[name], _ends(result, name))[0]
    return format(result.metrics[name], form)


def interval(result: Result, name: str, form: str) -> str:
    if not (ends := _ends(result, name)):
        return ""
    level = 90 if name.startswith(("scaling/", "plan/")) else 95
    texts = (
        known(result.metrics[name], ends)[1:] if form == KNOWN else [format(x, form) for x in ends]
    )
    return tr("{}% interval {} to {}", level, *texts)


def _ends(result: Result, name: str) -> tuple[float, float] | None:
    low, high = (result.metrics.get(f"{name}_{end}") for end in ("low", "high"))
    return None if low is None or high is None else (low, high)


def known(value: float, ends: tuple[float, float] | None = None) -> list[str]:
    """The value and its interval's ends, to the first digit in doubt, and to two at least."""
    if not 0 < value < math.inf:
        return [f"{x:g}" for x in (value, *(ends or ()))]
    half = (ends[1] - ends[0]) / 2 if ends else 0.0
    doubt = half if 0 < half < value / 10 else value / 10
    decimals = -math.floor(math.log10(doubt))
    return [f"{round(x, decimals):,.{max(0, decimals)}f}" for x in (value, *(ends or ()))]


def with_range(value: float, ends: tuple[float, float] | None) -> str:
    return tr("{} ({} to {})", *known(value, ends)) if ends else known(value)[0]


def filled(text: str, result: Result) -> str:
    """With the metrics that its arguments name. Empty, if the run lacks one of them."""
    try:
        return edited(text, partial(_SLOT.sub, lambda s: format(result.metrics[s[1]], s[2] or "")))
    except KeyError:
        return ""
