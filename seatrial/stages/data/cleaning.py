"""What is done to each document by itself: it is rewritten, and then kept or dropped."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from ahocorasick_rs import AhoCorasick

from seatrial.core.errors import BadInput
from seatrial.core.text import NotText, read_text
from seatrial.stages.data.classifier import chance_of_bad, load_classifier
from seatrial.stages.data.contamination import Contamination, Probe
from seatrial.stages.data.documents import Document
from seatrial.stages.data.edits import Edits, chunks_of, visible
from seatrial.stages.data.filters import load_filters
from seatrial.stages.data.lookalikes import folded
from seatrial.stages.data.masks import masked, masked_excerpt
from seatrial.stages.data.normalising import normalise, without_boilerplate
from seatrial.stages.data.protected import CODE, blocks_of, is_source, rewritten
from seatrial.stages.data.spec import DataSpec

_SAMPLE_CHARS = 1000
_HAN = re.compile("[\u3400-\u9fff\U00020000-\U0003ffff]")
_KANA, _HANGUL = re.compile("[\u3041-\u3096\u30a1-\u30fa]"), re.compile("[\uac00-\ud7a3]")
_WORD = re.compile("[^\\W\\d_\u3041-\ud7a3\U00020000-\U0003ffff]{2,}")
_NOT_PROSE = re.compile(r"```.*?(?:```|\Z)|\$\$.*?\$\$|https?://\S+", re.DOTALL)
# Chinese about code or mathematics has many more Latin words than characters.
_WORDS_A_HAN = 4
_JAPANESE_SHARE = 0.1

MAX_LIST_MIB = 16
_CHARS_AT_ONCE = 2**18
_SEPARATOR = re.compile("[\n\t,;|，；、]")


class WordList:
    def __init__(self, words: tuple[str, ...]) -> None:
        self._words = [word for word in words if folded(word)]
        forms = [*map(folded, self._words)]
        self._finder, self._longest = AhoCorasick(forms), max(map(len, forms), default=0)

    def first_in(self, text: str) -> str | None:
        """A Latin word counts only whole: `ass` is not in `class`."""
        text, step = folded(text), _CHARS_AT_ONCE
        for place in range(0, len(text), step):
            part = text[place : place + step + self._longest]
            for number, start, end in self._finder.find_matches_as_indexes(part, overlapping=True):
                start, end = start + place, end + place
                joins = (text[max(0, start - 1) : start + 1], text[end - 1 : end + 1])
                if not any(len(pair) == 2 and pair.isascii() and pair.isalnum() for pair in joins):
                    return self._words[number]
        return None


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
        self._words, self._exam = _finders(rules.words, rules.probes)
        self._weights = load_classifier(spec.classifier) if spec.classifier else None
        self._edits = Edits()
        self.edits = self._edits.counts
        self.examples: list[tuple[str, Document]] = []
        """The first few edits of each kind, each as a document of only the words around it."""
        self.questions = Counter[str]()
        """The exam's, each with the documents that hold it."""
        self.contaminated = 0

    def clean(self, doc: Document) -> Document:
        if doc.notes:  # what a reader left out, such as a footer, may hold a phone number too
            notes = (replace(note, example=self._harmless(note.example)) for note in doc.notes)
            doc = replace(doc, notes=tuple(notes))
        if doc.dropped:
            return doc
        if doc.source in self._withheld:
            text = masked(normalise(doc.text, doc.source), self._spec.mask, Edits(), doc.source)
            return replace(doc, text=text).drop("withheld")
        spec, edits, source = self._spec, self._edits, doc.source
        doc = replace(doc, text=(text := normalise(doc.text, source, edits)))  # frees the raw one
        text = whole = simplified(text, source, edits) if spec.simplify else text
        if spec.boilerplate:
            text = without_boilerplate(whole, source, edits)
        if (hidden := masked(text or whole, spec.mask, edits, source)) is not doc.text:
            doc = replace(doc, text=hidden)
        if not text:
            doc = doc.drop("boilerplate" if whole else "empty")
        elif objection := self._objection(doc.text):
            doc = doc.drop(*objection)
        if edits.latest:
            self._keep_examples(doc)
        return doc

    def _keep_examples(self, doc: Document) -> None:
        for kind, example in self._edits.latest.items():
            if doc.dropped != "sensitive" and (shown := self._harmless(example)):
                self.examples.append((kind, Document(doc.source, doc.domain, visible(shown))))
                self._edits.shown[kind] += 1
        self._edits.latest.clear()

    def _harmless(self, example: str) -> str:
        """The report is passed around, so no example holds a personal detail or a listed word."""
        plain = normalise(example[:_SAMPLE_CHARS])
        if self._words and self._words.first_in(plain):
            return ""
        return example if (hidden := masked_excerpt(plain, self._spec.mask)) == plain else hidden

    def _objection(self, text: str) -> tuple[str, str] | None:
        spec = self._spec
        for reason, rejects in self._filters.items():
            if rejects(text):
                return reason, ""
        # Code is in no human language, though a detector would name one.
        has_language = spec.languages and not is_source(text)
        if has_language and (language := language_of(text)) not in (spec.languages or ()):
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
    words: tuple[str, ...], probes: tuple[Probe, ...]
) -> tuple[WordList | None, Contamination | None]:
    """A worker builds them once."""
    return WordList(words) if words else None, Contamination(probes) if probes else None


def simplified(text: str, source: str, edits: Edits) -> str:
    """Code stays, since its strings and names must match others, and so does Japanese."""

    def converted(prose: str) -> str:
        return "".join(map(_converter(), chunks_of(prose)))

    if text.isascii() or (_KANA.search(text) and language_of(text) == "ja"):
        return text
    code = [block for block in blocks_of(text, source) if block.kind in CODE]
    if (simple := rewritten(text, code, converted, str)) != text:
        edits.note_change("simplified", text, simple)
    return simple


@cache
def _converter() -> Callable[[str], str]:
    from opencc import OpenCC

    convert: Callable[[str], str] = OpenCC("t2s").convert  # `tw2sp` would rewrite words too
    return convert


def language_of(text: str) -> str:
    """An ISO 639-1 code, or `unknown`."""
    prose = _NOT_PROSE.sub(" ", text[: 100 * _SAMPLE_CHARS])
    middle = max(_SAMPLE_CHARS, len(prose) // 2)
    sample = prose[:_SAMPLE_CHARS] + prose[middle : middle + _SAMPLE_CHARS]
    han = _HAN.findall(sample)
    kana, hangul = len(_KANA.findall(sample)), len(_HANGUL.findall(sample))
    if _WORDS_A_HAN * (len(han) + kana + hangul) > len(_WORD.findall(sample)):
        if hangul > len(han) + kana:
            return "ko"
        japanese = [char for char in han if _is_only_japanese(char)]
        is_kanji = len(set(japanese)) > 2 and len(japanese) > _JAPANESE_SHARE * len(han)
        return "ja" if is_kanji or kana > _JAPANESE_SHARE * len(han) else "zh"
    found = _detector().detect_language_of(sample)
    return found.iso_code_639_1.name.lower() if found else "unknown"


def known_languages() -> list[str]:
    from lingua import Language

    return [*(language.iso_code_639_1.name.lower() for language in Language.all()), "unknown"]


@cache
def _is_only_japanese(char: str) -> bool:
    """Such as 県 and 駅, in neither the simplified nor the traditional character set."""
    has = [bool(char.encode(name, "ignore")) for name in ("shift_jis", "gb2312", "cp950")]
    return has == [True, False, False]


@cache
def _detector() -> Any:
    from lingua import Language, LanguageDetectorBuilder

    others = LanguageDetectorBuilder.from_all_languages_without(
        Language.CHINESE, Language.JAPANESE, Language.KOREAN
    )
    return others.with_low_accuracy_mode().build()  # the full models take a gigabyte


def read_words(path: Path) -> tuple[str, ...]:
    try:
        if path.stat().st_size > MAX_LIST_MIB * 2**20:
            raise BadInput(
                "data.sensitive_words={} is over {} MiB. Shorten it.", path, MAX_LIST_MIB
            )
        text = normalise(read_text(path))
    except (OSError, NotText) as error:
        reason = getattr(error, "strerror", error)
        raise BadInput("data.sensitive_words={} cannot be read: {}.", path, reason) from None
    listed = "\n".join(line for line in text.split("\n") if not line.startswith("#"))
    if not (words := {word.strip().strip('"').lower() for word in _SEPARATOR.split(listed)} - {""}):
        raise BadInput("data.sensitive_words={} has no words. Put one on each line.", path)
    return tuple(sorted(words))
