"""What became of every document: in = kept + dropped, by domain and reason."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from seatrial.core.spec import Record
from seatrial.stages.data.documents import Document

ACCOUNT_FILE = "account.json"
_SAMPLES_A_REASON, _SAMPLE_CHARS = 3, 160
_MOST_LISTED = 100
_TALLY_FILE = "tally.json"
_FIRST_REASONS = ("unreadable", "empty", "boilerplate")
_LAST_REASONS = (
    "language",
    "sensitive",
    "classifier",
    "contaminated",
    *("exact_duplicate", "near_duplicate", "repeated_paragraphs"),
)


class Sample(Record):
    source: str
    detail: str
    text: str


class DomainAccount(Record):
    domain: str
    kept: int
    held_out: int
    """Of the kept documents, those in the validation split."""
    dropped: dict[str, int]
    chars: int
    tokens: int
    fields: list[str] = []
    """Of its records, those that held the text."""

    @property
    def docs_in(self) -> int:
        return self.kept + sum(self.dropped.values())


class Account(Record):
    format: Literal[1] = 1
    domains: list[DomainAccount]
    tokens_hash: str
    tokenizer_hash: str | None = None
    first_unreadable: str | None = None
    samples: dict[str, list[Sample]] = {}
    """By reason, the first few that were dropped."""
    edits: dict[str, int] = {}
    notes: dict[str, int] = {}
    """By kind, what reading left out of documents, changed or guessed."""
    exam_questions: int = 0
    questions_found: list[str] = []
    contaminated: int = 0
    """Documents that hold a question of the exam, whether or not they were dropped."""

    @classmethod
    def read(cls, folder: Path) -> "Account":
        return cls.model_validate_json((folder / ACCOUNT_FILE).read_bytes())

    @property
    def dropped(self) -> Counter[str]:
        return sum((Counter(domain.dropped) for domain in self.domains), Counter())

    @property
    def funnel(self) -> list[tuple[str, int, int]]:
        """Each reason in its turn, with the documents that it dropped and those that it left."""
        order = [
            *_FIRST_REASONS,
            *sorted(self.dropped.keys() - {*_FIRST_REASONS, *_LAST_REASONS}),
            *_LAST_REASONS,
        ]
        left, dropped = sum(domain.docs_in for domain in self.domains), self.dropped
        return [(why, dropped[why], left := left - dropped[why]) for why in order if dropped[why]]


class Tally(BaseModel):
    """One task's counts. They are added up in the corpus's order."""

    counts: defaultdict[str, Counter[str]] = defaultdict(Counter[str])
    """Each is by domain, or by kind."""
    dropped: defaultdict[str, Counter[str]] = defaultdict(Counter[str])
    """By domain, then reason."""
    fields: defaultdict[str, set[str]] = defaultdict(set[str])
    samples: defaultdict[str, list[Sample]] = defaultdict(list[Sample])

    def drop(self, doc: Document) -> None:
        self.dropped[doc.domain][str(doc.dropped)] += 1
        self.show(str(doc.dropped), doc)

    def show(self, reason: str, doc: Document) -> None:
        if len(samples := self.samples[reason]) < _most_samples(reason):
            # The report is passed around, and such a text is the last thing that it should hold.
            text = "" if reason == "sensitive" else doc.text[:_SAMPLE_CHARS]
            samples.append(Sample(source=doc.source, detail=doc.detail, text=text))

    def write(self, folder: Path) -> None:
        (folder / _TALLY_FILE).write_text(self.model_dump_json(), "utf-8")

    def add(self, folder: Path) -> None:
        other = Tally.model_validate_json((folder / _TALLY_FILE).read_bytes())
        for own, more in ((self.counts, other.counts), (self.dropped, other.dropped)):
            for name, counter in more.items():
                own[name].update(counter)
        for domain, fields in other.fields.items():
            self.fields[domain] |= fields
        for reason, samples in other.samples.items():
            self.samples[reason] = [*self.samples[reason], *samples][: _most_samples(reason)]


def _most_samples(reason: str) -> int:
    return _MOST_LISTED if reason == "unreadable" else _SAMPLES_A_REASON
