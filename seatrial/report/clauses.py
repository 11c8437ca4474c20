"""A contract's clauses as text, for the certificate and the terminal alike."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import count

from seatrial.core.messages import ngettext, tr
from seatrial.stages.acceptance.record import Acceptance, Judged

BLANK = "-"
_DIGITS = 4
_MOST_NAMED = 8
_MOST_SETTINGS = 4
_OF_A_TEST = ("screen", "doctor", "drill", "faults", "checkpoint", "eval", "log.", "device")


@dataclass(frozen=True)
class ClauseRow:
    clause: Judged
    terms: str
    """The workload, devices and hours, and the reference that sets the limit."""
    limit: str
    value: str
    interval: str
    margin: str
    unit: str
    """Empty for `%`, which the numbers carry."""
    basis: str
    """Empty, if the figure was measured or there is none."""
    notes: list[str]
    """The likely cause, then the reason or the detail."""


def row_of(clause: Judged) -> ClauseRow:
    limit, value, low, high = _numbers(clause)
    sign = "≥" if clause.bound == "at_least" else "≤"
    notes = [tr("Likely cause: {}", tr(clause.cause))] if clause.cause else []
    if clause.detail:
        detail = tr(clause.detail)
        notes.append(tr("Reason: {}", detail) if clause.outcome == "inconclusive" else detail)
    return ClauseRow(
        clause,
        terms=_terms(clause),
        limit=f"{sign} {limit or '?'}",
        value=value or BLANK,
        interval=tr("{} to {}", low, high) if low and high else BLANK,
        margin=_margin(clause.margin),
        unit="" if clause.unit == "%" else tr(clause.unit),
        basis=_basis(clause),
        notes=notes,
    )


def answer_sentence(acceptance: Acceptance) -> str:
    """What follows PASS, FAIL or INCONCLUSIVE."""
    failed, unsure = acceptance.having("fail"), acceptance.having("inconclusive")
    passed, total, parts = acceptance.having("pass"), len(acceptance.clauses), []
    if failed:
        parts.append(
            ngettext("Clause {} is not met.", "Clauses {} are not met.", len(failed), _list(failed))
        )
    if unsure:
        parts.append(
            ngettext(
                "Clause {} could not be decided.",
                "Clauses {} could not be decided.",
                len(unsure),
                _list(unsure),
            )
        )
    if acceptance.verdict == "pass" and not parts:
        parts.append(
            ngettext("The contract's {} clause is met.", "All {} clauses are met.", len(passed))
        )
    else:
        parts.append(tr("Clauses met: {} of {}.", len(passed), total))
    if indirect := [one for one in passed if _basis(one)]:
        parts.append(
            ngettext(
                "Clause {} rests on a figure that seatrial did not measure on these devices.",
                "Clauses {} rest on figures that seatrial did not measure on these devices.",
                len(indirect),
                _list(indirect),
            )
        )
    return tr(" ").join(parts)


def departures(acceptance: Acceptance) -> list[str]:
    """How the test differed from the bare contract, which a signer must not have to look for."""
    found = []
    if hosts := len(acceptance.excluded):
        found.append(ngettext("{} host was left out.", "{} hosts were left out.", hosts))
    if settings := acceptance.overrides:
        # Those that loosen a test come first.
        first = sorted(settings, key=lambda one: not one.lstrip("+~").startswith(_OF_A_TEST))
        named = ", ".join(one[:39] + "…" if one[40:] else one for one in first[:_MOST_SETTINGS])
        more = tr(" And {:,} more.", len(first) - _MOST_SETTINGS) * (len(first) > _MOST_SETTINGS)
        found.append(tr("Set outside the contract: {}.", named) + more)
    return found


def _basis(clause: Judged) -> str:
    if clause.basis == "measured" or (clause.basis is None and clause.value is None):
        return ""
    return tr(clause.basis or "unknown origin")


def _list(clauses: Sequence[Judged]) -> str:
    *others, last = numbers = [str(one.number) for one in clauses]
    if len(numbers) > _MOST_NAMED + 1:
        named = tr(", ").join(numbers[:_MOST_NAMED])
        return tr("{} and {} further ones", named, len(numbers) - _MOST_NAMED)
    return tr(", ").join(others) + tr(" and ") + last if others else last


def _terms(clause: Judged) -> str:
    parts = []
    if clause.workload:
        parts.append(clause.workload)
    if clause.devices:
        parts.append(ngettext("{:,} device", "{:,} devices", clause.devices))
    if clause.hours:
        is_short = clause.hours < 1
        parts.append(tr("{:g} min", clause.hours * 60) if is_short else tr("{:g} h", clause.hours))
    if clause.share is not None:
        share = _written(Decimal(repr(clause.share)).scaleb(2).normalize())
        parts.append(tr("limit: {}% of {}", share, clause.reference))
    return tr(" · ").join(parts)


def _numbers(clause: Judged) -> list[str]:
    """The limit, value and interval, with the digits that keep each on its side of the limit."""
    is_share = clause.unit == "%"
    given = (clause.limit, clause.value, clause.low, clause.high)
    exact = {
        place: Decimal(repr(one)).scaleb(2 * is_share).normalize()
        for place, one in enumerate(given)
        if one is not None and math.isfinite(one)
    }
    for digits in count(_DIGITS):
        shown = {place: _rounded(one, digits) for place, one in exact.items()}
        if 0 in exact and clause.share is None:
            shown[0] = exact[0]  # the contract's own number
        marks = [(exact[0], shown[0])] if 0 in exact else []
        marks += [(Decimal(100), Decimal(100))] * is_share  # nearly all must not read as all
        if all(
            exact[place].compare(mark) == shown[place].compare(shown_mark)
            for place in exact
            for mark, shown_mark in marks
        ):
            break
    return [
        _written(shown[place]) + "%" * is_share if place in shown else _not_finite(one)
        for place, one in enumerate(given)
    ]


def _rounded(value: Decimal, digits: int) -> Decimal:
    """To significant digits, but a whole number keeps all of its own and gains none."""
    if value == value.to_integral_value():
        return value
    return round(value, max(0, digits - 1 - value.adjusted()))


def _written(value: Decimal) -> str:
    return f"{value:,f}" if -6 <= value.adjusted() < 15 else f"{value.normalize():e}"


def _not_finite(value: float | None) -> str:
    return "" if value is None else "NaN" if math.isnan(value) else "∞" if value > 0 else "-∞"


def _margin(margin: float | None) -> str:
    if margin is None or not math.isfinite(margin):
        return BLANK
    if margin == 0:
        return "0%"
    return f"{margin:+,.1%}" if abs(margin) >= 0.001 else f"{100 * margin:+.1g}%"
