"""What is done to each document by itself: it is rewritten, and then kept or dropped."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache

from seatrial.stages.data.boilerplate import without_boilerplate
from seatrial.stages.data.classifier import chance_of_bad, load_classifier
from seatrial.stages.data.contamination import Contamination, Probe
from seatrial.stages.data.documents import Document
from seatrial.stages.data.filters import load_filters
from seatrial.stages.data.language import language_of
from seatrial.stages.data.masking import masked
from seatrial.stages.data.normalise import normalise
from seatrial.stages.data.spec import DataSpec
from seatrial.stages.data.word_list import WordList


@dataclass(frozen=True)
class Rules:
    spec: DataSpec
    words: tuple[str, ...] = ()
    probes: tuple[Probe, ...] = ()
    withheld: frozenset[str] = frozenset()
    """The sources of documents that another preparation validates on. Then none is held out."""


class Cleaner:
    def __init__(self, rules: Rules) -> None:
        self._spec = spec = rules.spec
        self._withheld = rules.withheld
        self._filters = load_filters(spec.filters)
        self._simplified, self._words, self._exam = _finders(
            spec.simplify, rules.words, rules.probes
        )
        self._weights = load_classifier(spec.classifier) if spec.classifier else None
        self.edits = Counter[str]()
        self.questions = Counter[str]()
        """The exam's, each with the documents that hold it."""
        self.contaminated = 0

    def clean(self, doc: Document) -> Document:
        if doc.dropped:
            return doc
        if doc.source in self._withheld:
            return doc.drop("withheld")
        text = whole = self._simplified(normalise(doc.text))
        if self._spec.boilerplate:
            text = without_boilerplate(whole)
            self.edits["boilerplate"] += text != whole
        doc = replace(doc, text=masked(text or whole, self._spec.mask, self.edits))
        if not text:
            return doc.drop("boilerplate" if whole else "empty")
        return doc.drop(*objection) if (objection := self._objection(doc.text)) else doc

    def _objection(self, text: str) -> tuple[str, str] | None:
        spec = self._spec
        for reason, rejects in self._filters.items():
            if rejects(text):
                return reason, ""
        if spec.languages and (language := language_of(text)) not in spec.languages:
            return "language", language
        if self._words and (word := self._words.first_in(text)):
            return "sensitive", word
        if (
            self._weights is not None
            and (bad := chance_of_bad(self._weights, text)) > spec.classifier_limit
        ):
            return "classifier", f"{bad:.2f}"
        if self._exam and (questions := self._exam.questions_in(text)):
            self.questions.update(questions)
            self.contaminated += 1
            if spec.decontaminate:
                return "contaminated", ", ".join(questions[:10])
        return None


@lru_cache(1)
def _finders(
    simplify: bool, words: tuple[str, ...], probes: tuple[Probe, ...]
) -> tuple[Callable[[str], str], WordList | None, Contamination | None]:
    """A worker builds them once."""
    convert: Callable[[str], str] = str
    if simplify:
        from opencc import OpenCC

        convert = OpenCC("t2s").convert  # `tw2sp` would also rewrite simplified words
    return (
        convert,
        WordList(tuple(map(convert, words))) if words else None,
        Contamination([(name, convert(normalise(text))) for name, text in probes])
        if probes
        else None,
    )
