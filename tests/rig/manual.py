"""The manual's pages, and their code blocks."""

import re
from dataclasses import dataclass

from rig.data import REPOSITORY

PAGES = sorted([*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/**/*.md")])
_BLOCK = re.compile(r"^```(.*)\n((?s:.*?))^```\n(?:\n```text\n((?s:.*?))^```\n)?", re.MULTILINE)


@dataclass(frozen=True)
class Block:
    words: list[str]
    """After the opening fence: the language, then marks that a rendered page does not show."""
    code: str
    shown: str
    """The `text` block right after it. It is what the code prints, with `...` for anything."""

    @property
    def status(self):
        return next((int(word[7:]) for word in self.words if word.startswith("status=")), 0)

    def missing_from(self, output):
        lines = [" ".join(line.split()) for line in output.splitlines()]
        patterns = {
            wanted: ".*".join(map(re.escape, " ".join(wanted.split()).split("...")))
            for wanted in self.shown.splitlines()
        }
        return [one for one in patterns if not any(re.search(patterns[one], x) for x in lines)]


def blocks_of(page):
    found = _BLOCK.findall(page.read_text("utf-8"))
    return [Block(words.split(), code, shown) for words, code, shown in found]


def prose_of(page):
    return _BLOCK.sub("", page.read_text("utf-8"))
