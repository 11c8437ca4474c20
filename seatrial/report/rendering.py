"""The pages' templates. They escape everything, and write our own words in both languages."""

import html
import re
import shlex
from collections.abc import Mapping
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from seatrial.core.installed import is_installed
from seatrial.core.messages import chinese, ngettext, tr
from seatrial.report.formatting import with_range
from seatrial.report.terminal import duration, number

_CHART_TEXT = re.compile(r"<text ([^>]*)>([^<]*)</text>")


def can_draw() -> bool:
    """The node form's pages have no charts."""
    return is_installed("matplotlib")


def render(template: str, **values: Any) -> Markup:
    templates = Environment(
        loader=PackageLoader("seatrial.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(tr=tr, ngettext=ngettext, can_draw=can_draw)
    templates.filters.update(
        t=_in_both,
        chart=_chart_in_both,
        words=lambda name: name.replace("_", " "),
        percent="{:.1%}".format,
        command=shlex.join,
        number=number,
        with_range=with_range,
        duration=duration,
    )
    return Markup(templates.get_template(template).render(**values))


def _in_both(text: str) -> Markup:
    """The style sheet shows one of the two."""
    clauses = chinese(text)
    if _is_neutral(text, clauses):
        return Markup.escape(text)
    ours = Markup().join(
        clause if is_known else Markup('<span lang="en">{}</span>').format(clause)
        for clause, is_known in clauses
    )
    return Markup(
        '<span class="en" lang="en">{}</span><span class="zh" lang="zh">{}</span>'
    ).format(text, ours)


def _is_neutral(text: str, clauses: list[tuple[str, bool]]) -> bool:
    """Whether it reads the same in both, as a number does."""
    return all(known for _, known in clauses) and "".join(one for one, _ in clauses) == text


def _chart_in_both(svg: str, labels: Mapping[str, str]) -> Markup:
    """A label is anchored, so the Chinese takes the English's place and a chart is drawn once."""

    def both(label: re.Match[str]) -> str:
        english = html.unescape(label[2])
        if _is_neutral(english, clauses := chinese(labels.get(english, english))):
            return label[0]
        language = "zh" if all(is_known for _, is_known in clauses) else "en"
        ours = html.escape("".join(clause for clause, _ in clauses))
        return (
            f'<text class="en" lang="en" {label[1]}>{label[2]}</text>'
            f'<text class="zh" lang="{language}" {label[1]}>{ours}</text>'
        )

    return Markup(_CHART_TEXT.sub(both, svg))
