"""Finds an exam's questions in documents, despite punctuation, look-alikes and small edits."""

import html
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from seatrial.evaluation.job import Question, Subject, Task
from seatrial.stages.data.edits import chunks_of
from seatrial.stages.data.lookalikes import folded, normal_form

Probe = tuple[str, str]
"""A question's name, and a text that gives it away."""

# In UTF-8, so 8 Chinese characters weigh as much as 24 letters.
_PIECE_BYTES, _LEAST_BARE_QUESTION_BYTES = 24, 60
_LEAST_SHARE = 0.7
# The letters that label options go too, wherever they are.
_IGNORED = re.compile(r"[\W_a-d]+")
_TAG = re.compile(r"</?(?:su[bp]|[biup]|br|em|strong|span|font|div|li|td|tr)(?: \w+=[^<>]*| ?/)?>")
_BLANK = re.compile(r"_{2,}|[(（]\s*[)）]")


def probes_of(exam: Sequence[Subject] | Task) -> tuple[Probe, ...]:
    if isinstance(exam, Task):
        return tuple((f"{exam.name} {i.id}", text) for i in exam.items for text in i.texts.values())
    return tuple(
        (f"{subject.handle} {question.id}", text)
        for subject in exam
        for question in subject.questions
        for text in _giveaways(question)
    )


def _giveaways(question: Question) -> Iterator[str]:
    """A short question alone is no giveaway: many ask which of the following is true."""
    # Unfolded, since probes are part of the store's key, which the node form must work out too.
    if len(_IGNORED.sub("", question.text.lower()).encode()) >= _LEAST_BARE_QUESTION_BYTES:
        yield question.text
    yield question.text + "".join(question.options)
    if question.passage:
        yield question.with_passage
    if right := "".join(question.right_options):
        before, *after = _BLANK.split(question.text, 1)
        yield "".join([before, right, *after])


class Contamination:
    def __init__(self, probes: Sequence[Probe]) -> None:
        from ahocorasick_rs import AhoCorasick

        holders = defaultdict(list)
        self._names, self._sizes = [name for name, _ in probes], []
        for number, (_, text) in enumerate(probes):
            self._sizes.append(len(pieces := _pieces(_bare(text))))
            for piece in pieces:
                holders[piece].append(number)
        self._holders, self._finder = list(holders.values()), AhoCorasick(list(holders))

    def questions_in(self, text: str) -> list[str]:
        pieces, bare = set[int](), ""
        for chunk in chunks_of(text):
            bare = bare[-_PIECE_BYTES:] + _bare(chunk)
            pieces |= {m[0] for m in self._finder.find_matches_as_indexes(bare, overlapping=True)}
        found = Counter(probe for piece in pieces for probe in self._holders[piece])
        return sorted({self._names[n] for n in found if found[n] >= _LEAST_SHARE * self._sizes[n]})


def _bare(text: str) -> str:
    """NFKC does no harm here: x², x^2 and x<sup>2</sup> should all be one."""
    text = folded(html.unescape(_TAG.sub("", text)))
    return _IGNORED.sub("", normal_form("NFKC", text))


def _pieces(text: str) -> set[str]:
    """Each overlaps the one before by half, and the last ends with the text."""
    if (size := len(text.encode())) < _PIECE_BYTES:
        return set()
    length = -(-_PIECE_BYTES * len(text) // size)
    starts = [*range(0, len(text) - length, length // 2), len(text) - length]
    return {text[start : start + length] for start in starts}
