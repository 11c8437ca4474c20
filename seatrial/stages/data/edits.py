"""What cleaning changed within documents: counted by kind, with the first few as examples."""

from collections import Counter
from collections.abc import Iterator
from string import ascii_letters, digits

_EXAMPLES_A_KIND, _CHARS_AROUND = 3, 60
_IN_A_WORD = f"{ascii_letters}{digits}０１２３４５６７８９@._-+ "
_CHARS_AT_ONCE = 2**18


class Edits:
    def __init__(self) -> None:
        self.counts = Counter[str]()
        self.shown = Counter[str]()
        self.latest: dict[str, str] = {}
        """Of each kind that still needs examples, the first in the document at hand."""

    def note(self, kind: str, text: str, place: int = 0, count: int = 1) -> None:
        """The example is the text around `place`."""
        self.counts[kind] += count
        if self._needs_example(kind):
            self.latest[kind] = _around(text, place)

    def note_change(self, kind: str, before: str, after: str) -> None:
        self.note(
            kind, before, _first_difference(before, after) if self._needs_example(kind) else 0
        )

    def _needs_example(self, kind: str) -> bool:
        return self.shown[kind] < _EXAMPLES_A_KIND and kind not in self.latest


def _around(text: str, place: int) -> str:
    """A word that the cut goes through is left out: half of a phone number would get no mask."""
    start, stop = max(0, place - _CHARS_AROUND), place + _CHARS_AROUND
    shown = text[start:stop].lstrip(_IN_A_WORD if start else "")
    return shown.rstrip(_IN_A_WORD if stop < len(text) else "")


def _first_difference(one: str, other: str) -> int:
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if one[low:middle] == other[low:middle] else (low, middle - 1)
    return low


def visible(example: str) -> str:
    """With what cannot be seen spelt out, as `\\u200b`."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in example)


def chunks_of(text: str) -> Iterator[str]:
    """Parts that end with a line where they can, so that no step holds a list of a whole book."""
    start = 0
    while len(text) - start > _CHARS_AT_ONCE:
        stop = start + _CHARS_AT_ONCE
        stop = text.rfind("\n", start, stop) + 1 or stop
        yield text[start:stop]
        start = stop
    yield text[start:]
