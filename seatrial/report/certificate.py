"""The certificate: one A4 sheet to sign, and the detail behind it.

`verify` renders it again and compares bytes, so it depends on nothing but its arguments.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timezone

from seatrial.core.messages import ngettext
from seatrial.core.results import Language
from seatrial.report.answers import TONES
from seatrial.report.clauses import answer_sentence, departures, row_of
from seatrial.report.first_sheet import first_sheet
from seatrial.report.rendering import render
from seatrial.stages.acceptance.record import Acceptance, Host

_MARKS = {"pass": "✓", "fail": "✗", "inconclusive": "?"}
_CHART_WIDTH, _CHART_HEIGHT = 280, 56


@dataclass(frozen=True)
class Curve:
    path: str
    """SVG path data, within the chart's width and height."""
    bottom: str
    top: str


def certificate_html(acceptance: Acceptance, digest: str, language: Language) -> str:
    """`digest` is the SHA-256 of the pack's evidence, which ties the signed sheet to the files."""
    rows = [row_of(clause) for clause in acceptance.clauses]
    page = render(
        "certificate.html.jinja",
        language=language,
        acceptance=acceptance,
        digest=digest,
        sentence=answer_sentence(acceptance),
        rows=rows,
        sheet=first_sheet(rows, acceptance.remarks, acceptance.not_shown),
        departures=departures(acceptance),
        builds=_builds(acceptance.hosts),
        curve=_curve,
        moment=_moment,
        tones=TONES,
        marks=_MARKS,
    )
    return str(page)


def _builds(hosts: Sequence[Host]) -> list[tuple[str, list[Host]]]:
    """Hosts with equal devices and versions, the commonest first. Faulty ones lead a group."""
    groups: dict[object, list[Host]] = {}
    for host in sorted(hosts, key=lambda host: host.screened not in ("fail", "suspect")):
        key = (host.device, host.devices, *sorted(host.versions.items()))
        groups.setdefault(key, []).append(host)
    ordered = sorted(groups.values(), key=len, reverse=True)
    return [(ngettext("{:,} host", "{:,} hosts", len(group)), group) for group in ordered]


def _moment(stamp: str) -> str:
    """In UTC if its zone is known, and never in the zone of the machine that renders it."""
    try:
        moment = datetime.fromisoformat(stamp.replace("Z", "+00:00"))
        if moment.tzinfo is None:
            return stamp[:16].replace("T", " ")
        return f"{moment.astimezone(timezone.utc):%Y-%m-%d %H:%M} UTC"
    except (ValueError, OverflowError):
        return stamp


def _curve(values: Sequence[float], from_zero: bool = False) -> Curve | None:
    """A value that is not finite leaves a gap."""
    finite = [one for one in values if math.isfinite(one)]
    if not finite:
        return None
    bottom, top = 0.0 if from_zero else min(finite), max(finite)
    moves, is_drawing = [], False
    for place, value in enumerate(values):
        if math.isfinite(value):
            x = _CHART_WIDTH * place / max(1, len(values) - 1)
            y = _CHART_HEIGHT * ((top - value) / (top - bottom) if top > bottom else 0.5)
            # `h0` draws a dot, should the point stand alone.
            moves.append(f"L{x:.1f} {y:.1f}" if is_drawing else f"M{x:.1f} {y:.1f}h0")
        is_drawing = math.isfinite(value)
    return Curve("".join(moves), f"{bottom:.4g}", f"{top:.4g}")
