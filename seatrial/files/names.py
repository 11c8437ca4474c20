"""Column names, for every reader. `conf/columns/` has what people call each, in both languages."""

import re
import unicodedata
from collections.abc import Iterable
from functools import cache
from pathlib import Path

_FOLDER = Path(__file__).parents[1] / "conf/columns"
_BETWEEN_WORDS = re.compile(r"[\s_\-*:\ufeff\u200b]+")


def column_name(typed: str) -> str:
    return unicodedata.normalize("NFKC", typed).strip().lower()


def spelling(typed: str) -> str:
    """The same for `Correct Answer`, `correct_answer`, `correctAnswer` and `*Correct answer:`."""
    return _BETWEEN_WORDS.sub("", column_name(typed))


class Columns(dict[str, str]):
    """Our name for each spelling that is known, in the order of preference."""

    def ours(self, typed: str) -> str | None:
        return self.get(spelling(typed))

    def renamed(self, header: Iterable[str]) -> list[str]:
        """Of several for one column the preferred takes our name, and the rest keep theirs."""
        names = [*map(column_name, header)]
        ranks = {known: rank for rank, known in enumerate(self)}
        known = [
            (ranks[spelling(name)], name != self.ours(name), place)
            for place, name in enumerate(names)
            if self.ours(name)
        ]
        taken = set()
        for *_, place in sorted(known):
            if (ours := self[spelling(names[place])]) not in taken:
                taken.add(ours)
                names[place] = ours
        return names


@cache
def columns_of(kind: str) -> Columns:
    """From `conf/columns/KIND.yaml`, which lists the other names under each of ours."""
    import yaml

    listed = yaml.safe_load((_FOLDER / f"{kind}.yaml").read_text("utf-8"))
    pairs = ((name, ours) for ours, others in listed.items() for name in (ours, *others))
    return Columns((spelling(name), ours) for name, ours in pairs)
