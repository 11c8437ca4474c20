"""A shard's tasks: clean and sign its documents, then drop the repeats that were found."""

import hashlib
from array import array
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from io import BytesIO
from itertools import islice
from pathlib import Path

import numpy as np

from seatrial.stages.data.account import Tally
from seatrial.stages.data.cleaning import Cleaner, Rules
from seatrial.stages.data.deduplication import relations_of, repeats_of
from seatrial.stages.data.documents import CorpusFile, Document, refuse_unreadable
from seatrial.stages.data.exchange import pairs_of
from seatrial.stages.data.filters import too_short
from seatrial.stages.data.notes import count_note
from seatrial.stages.data.paragraphs import paragraphs_of, without_paragraphs
from seatrial.stages.data.parts import DROPPED, KEPT, PartWriter, Work, batches_of, read_part
from seatrial.stages.data.readers import read_documents
from seatrial.stages.data.signatures import EXACT, KIN, NEAR, SIGNATURES, signatures_of

_CHARS_A_BATCH = 2**18

_REASONS = {EXACT: "exact_duplicate", NEAR: "near_duplicate"}


@dataclass(frozen=True)
class Place:
    """Where a shard is in the exchange."""

    shard: int
    group: int
    ids: range


class _Screened:
    """Writes a shard's documents, and what the exchange needs of those that are not dropped."""

    def __init__(self, out: Path, tally: Tally) -> None:
        self._kept = PartWriter(out / "kept.parquet", KEPT, "none")
        self._dropped = PartWriter(out / "dropped.parquet", DROPPED)
        self.signatures = (out / "signatures.bin").open("wb")
        self.paragraphs = (out / "paragraphs.bin").open("wb")
        self._sources = (out / "sources.bin").open("wb")
        self._counts = tally.counts["signed"]

    def add(self, doc: Document) -> int:
        """Returns the row of one that is not dropped."""
        row = self._counts["documents"]
        if doc.dropped:
            self._dropped.add(doc)
        else:
            self._kept.add(doc)
            self._sources.write(doc.source.replace("\0", " ").encode() + b"\0")
            self._counts["documents"] = row + 1
        return row

    def close(self) -> None:
        for file in (self._kept, self._dropped, self.signatures, self.paragraphs, self._sources):
            file.close()


def clean_shard(rules: Rules, files: list[CorpusFile], out: Path) -> None:
    spec, tally = rules.spec, Tally()
    with closing(_Screened(out, tally)) as screened:
        for batch in batches_of(_cleaned(rules, files, tally), _CHARS_A_BATCH):
            keys, rows = array("Q"), array("Q")
            for doc in batch:
                row = screened.add(doc)
                if spec.repeated_paragraph and spec.deduplicate and not doc.dropped:
                    keys.extend(own := {key for key, _, _ in paragraphs_of(doc.text, doc.source)})
                    rows.extend([row] * len(own))
            screened.paragraphs.write(pairs_of(keys, rows).tobytes())
            screened.signatures.write(_signed([doc for doc in batch if not doc.dropped]))
    tally.write(out)


def _signed(documents: list[Document]) -> bytes:
    return signatures_of([doc.text for doc in documents]).tobytes()


def _cleaned(rules: Rules, files: list[CorpusFile], tally: Tally) -> Iterator[Document]:
    cleaner, raw = Cleaner(rules), read_documents(files, rules.spec.text_keys)
    while taken := [*islice(raw, 1)]:
        doc = cleaner.clean(taken.pop())  # no name holds the raw text, which may be 256 MB
        for note in doc.notes:
            count_note(tally, doc, note)
        if doc.dropped == "unreadable" and rules.spec.strict:
            raise refuse_unreadable(doc.source, doc.detail)
        if doc.dropped:
            tally.drop(doc)
        elif doc.field:
            tally.fields[doc.domain].add(doc.field)
        yield doc
    tally.counts["edits"], tally.counts["questions"] = cleaner.edits, cleaner.questions
    tally.counts["exam"]["contaminated"] = cleaner.contaminated
    for kind, example in cleaner.examples:
        tally.show(f"edits/{kind}", example)


def trim_shard(work: Work, place: Place, out: Path) -> None:
    """Removes repeated paragraphs, and signs again: more documents may now be duplicates."""
    tally, repeats = Tally(), repeats_of(work, place.group, place.ids)
    signatures = deque[bytes]()  # of the documents that are under way, or empty for a changed one

    def trimmed() -> Iterator[Document]:
        with (work.folder("screened", place.shard) / "signatures.bin").open("rb") as before:
            for doc, row, _ in _judged(work, place, tally):
                signature = before.read(SIGNATURES.itemsize) if row >= 0 else b""
                signatures.append(b"" if row in repeats else signature)
                yield _without(doc, repeats[row], tally) if row in repeats else doc

    with closing(_Screened(out, tally)) as screened:
        for batch in batches_of(trimmed(), _CHARS_A_BATCH):
            paired = [(doc, signatures.popleft()) for doc in batch]
            kept = [(doc, old) for doc, old in paired if not doc.dropped]
            new = BytesIO(_signed([doc for doc, old in kept if not old]))
            screened.signatures.writelines(old or new.read(SIGNATURES.itemsize) for _, old in kept)
            for doc in batch:
                screened.add(doc)
    tally.write(out)


def deduplicate_shard(work: Work, seed: int, place: Place, out: Path) -> None:
    tally, lots, domains, codes = Tally(), array("Q"), array("Q"), dict[str, int]()
    counts, chars = tally.counts["kept"], tally.counts["chars"]
    with (
        closing(PartWriter(out / "clean.parquet", KEPT)) as kept,
        closing(PartWriter(out / "dropped.parquet", DROPPED)) as dropped,
    ):
        for doc, _, is_kin in _judged(work, place, tally):
            if doc.dropped:
                dropped.add(doc)
                continue
            counts[doc.domain] += 1
            chars[doc.domain] += len(doc.text)
            lots.append(_lot_of(kept.add(doc), seed) | is_kin << 63)
            domains.append(codes.setdefault(doc.domain, len(codes)))
    np.save(out / "lots.npy", np.array([lots, domains], np.uint64))
    tally.write(out)


def _judged(work: Work, place: Place, tally: Tally) -> Iterator[tuple[Document, int, bool]]:
    """Each with its row among those that were signed, and whether another is much like it."""
    screened = work.folder("screened", place.shard)
    kinds, originals = relations_of(work, place.group, place.shard)
    names = iter(originals)
    yield from ((doc, -1, False) for doc in read_part(screened / "dropped.parquet"))
    documents = read_part(screened / "kept.parquet")
    for row, (doc, kind) in enumerate(zip(documents, kinds, strict=True)):
        if kind < KIN:
            tally.drop(doc := doc.drop(_REASONS[kind], f"of {next(names)}"))
        yield doc, row, kind == KIN


def _lot_of(text: bytes, seed: int) -> int:
    """A random number that belongs to the text, so that moving a file does not change the split."""
    (digest := hashlib.sha256(f"{seed}/".encode())).update(text)
    return int.from_bytes(digest.digest()[:8], "big") >> 1


def _without(doc: Document, keys: set[int], tally: Tally) -> Document:
    text, count, first = without_paragraphs(doc.text, doc.source, keys)
    if too_short.rejects(text):
        tally.drop(doc := doc.drop("repeated_paragraphs"))
        return doc
    tally.show("repeated_paragraph", replace(doc, text=first))
    tally.counts["edits"]["repeated_paragraph"] += count
    return replace(doc, text=text)
