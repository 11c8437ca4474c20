"""The paragraphs of a text that may be removed when other documents have them too."""

import hashlib
import re
from collections.abc import Collection, Iterator

from seatrial.stages.data.lookalikes import folded
from seatrial.stages.data.protected import protected_spans

# A line of verse or a step of a recipe is shorter.
LEAST_CHARS = 30
_LONG_LINE = re.compile(rf"^[^\n]{{{LEAST_CHARS},}}", re.MULTILINE)
# Headings, markup and indented lines, where they are not protected already.
_STRUCTURE = ("|", "    ", "\t", "$", "\\", "<", "#")
_LONGEST_CHARS = 2**16
_LINE_ENDS = re.compile(r"\n*")


def paragraphs_of(text: str, source: str) -> Iterator[tuple[int, int, int]]:
    """The hash, start and end of each long line of prose. Code, formulas and tables have none."""
    if not _LONG_LINE.search(text):
        return
    start = 0
    for stop, resume in [*protected_spans(text, source), (len(text), 0)]:
        for found in _LONG_LINE.finditer(text, start, stop):
            if found.end() - found.start() > _LONGEST_CHARS or found[0].startswith(_STRUCTURE):
                continue
            if len(line := found[0].lstrip()) >= LEAST_CHARS:
                digest = hashlib.blake2b(folded(line).encode(), digest_size=8).digest()
                yield int.from_bytes(digest, "big"), *found.span()
        start = resume


def without_paragraphs(text: str, source: str, keys: Collection[int]) -> tuple[str, int, str]:
    """What is left, how many went, and the first of them. Only the gaps that they leave close."""
    left, place, count, first, gap = list[str](), 0, 0, "", 0
    gone = (span for key, *span in paragraphs_of(text, source) if key in keys)
    for start, stop in (*gone, (len(text), len(text))):
        if part := text[place:start].rstrip("\n"):
            left += ["\n" * gap * bool(left), part]
            gap = 0
        after = _LINE_ENDS.match(text, stop)
        assert after  # it matches nothing too
        gap, place = max(gap, start - place - len(part), len(after[0])), after.end()
        count, first = count + (stop > start), first or text[start:stop]
    return "".join(left), count, first
