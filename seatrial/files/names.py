"""Column names, for every reader. `conf/columns/` has what people call each, in both languages."""

import re
import unicodedata
from collections.abc import Iterable
from functools import cache, cached_property
from pathlib import Path

_FOLDER = Path(__file__).parents[1] / "conf/columns"
_BETWEEN_WORDS = re.compile(r"[\s_\-*:\ufeff\u200b]+")
_LONGEST_NAME = 120
_NOTED = (
    re.compile(r"([^(\[【]+)[(\[【]([^()\[\]【】]+)[)\]】][\s*:]*"),
    re.compile(r"(.+?)(?: in |[/,])([^/,]+)"),
    re.compile(r"(.+)[\s_-]([^\s_-]+)"),
)
# What a form tells those who fill it in.
_ADVICE = re.compile(
    r"填|可选|可空|请|例如|[单多]选|required|optional|mandatory|e\.g\.|^a[-~/,、]\w"
)


def column_name(typed: str) -> str:
    return unicodedata.normalize("NFKC", typed).strip().lower()


def spelling(typed: str) -> str:
    """The same for `Correct Answer`, `correct_answer`, `correctAnswer` and `*Correct answer:`."""
    return _BETWEEN_WORDS.sub("", column_name(typed))


class Columns(dict[str, str]):
    """Our name for each spelling that is known, in the order of preference.

    `答案（必填）` and `答案 (answer)` are `答案`. `Tokens (B)` is unknown, but to `with_units`.
    """

    _units: re.Pattern[str] | None = None

    def with_units(self, units: re.Pattern[str]) -> "Columns":
        """For a reader that applies them, by `unit_of(row.typed[name])`."""
        found = Columns(self)
        found._units = units
        return found

    def ours(self, typed: str) -> str | None:
        return self.get(self._parts(typed)[0])

    def unit_of(self, typed: str) -> str:
        """Such as `b`, of `Tokens (B)`, `tokens/B` or `tokens_b`."""
        return self._parts(typed)[1]

    def _parts(self, typed: str) -> tuple[str, str]:
        """The known spelling, and the unit."""
        if len(typed) > _LONGEST_NAME:
            return "", ""
        if (whole := spelling(typed)) in self:
            return whole, ""
        text = column_name(re.sub("[⁰¹²³⁴-⁹]+", r"^\g<0>", typed))
        for form in _NOTED:
            if (found := form.fullmatch(text)) and (name := spelling(found[1])) in self:
                note = re.sub(r"^(in |单位:?)", "", found[2].strip()).strip()
                if self._units and self._units.fullmatch(note):
                    return name, note
                is_harmless = _ADVICE.search(note) or self.get(spelling(note)) == self[name]
                if form is _NOTED[0] and is_harmless:
                    return name, ""
        return "", ""

    @cached_property
    def _ranks(self) -> dict[str, int]:
        """So no spelling may be added after the first header is renamed."""
        return {known: n for n, known in enumerate(self)}

    def renamed(self, header: Iterable[str]) -> list[str]:
        """Of several for one column the preferred takes our name, and the rest keep theirs."""
        typed = [*header]
        names = [*map(column_name, typed)]
        known = [
            (self._ranks[found], names[place] != self[found], place, self[found])
            for place, one in enumerate(typed)
            if (found := self._parts(one)[0]) in self
        ]
        taken = set()
        for *_, place, ours in sorted(known):
            if ours not in taken:
                taken.add(ours)
                names[place] = ours
        return names


@cache
def columns_of(kind: str) -> Columns:
    """From `conf/columns/KIND.yaml`, which lists the other names under each of ours."""
    import yaml

    listed = yaml.load((_FOLDER / f"{kind}.yaml").read_text("utf-8"), yaml.BaseLoader)
    pairs = ((name, ours) for ours, others in listed.items() for name in (ours, *others))
    return Columns((spelling(name), ours) for name, ours in pairs)
