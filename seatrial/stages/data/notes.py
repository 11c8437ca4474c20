"""What the readers and the tokenizer left out, changed or guessed, as notices."""

import re
from collections.abc import Iterator

from seatrial.core.messages import tr
from seatrial.files.audit import Action, Audit
from seatrial.stages.data.account import Account, Tally
from seatrial.stages.data.documents import Document, Note

_EXAMPLE_CHARS = 120
_PERSONAL = re.compile(r"[!-~]*@[!-~]*|\d[\d -]{6,}[\dXx]")


def described() -> dict[str, tuple[Action, str]]:
    return {
        "other_fields": ("left_out", tr("fields with text (data.text_key=A+B joins two)")),
        "text_field": ("guessed", tr("files whose text field was told by its length")),
        "other_text_field": ("guessed", tr("records whose text is under another field")),
        "conversations": ("changed", tr("conversations, joined without their roles")),
        "backslash_quotes": ("guessed", tr("rows whose quotes are escaped by a backslash")),
        "plain_quotes": ("guessed", tr("rows whose quotes are part of the text")),
        "archived_files": ("left_out", tr("files of other kinds in an archive")),
        "unknown_characters": ("left_out", tr("characters that could not be decoded")),
        "running_heads": ("left_out", tr("running heads, footers and page numbers")),
        "slanted_text": ("left_out", tr("watermarks and other text at an angle")),
        "scanned_pages": ("left_out", tr("pages with a picture and no text")),
        "hyphens": ("changed", tr("words that a hyphen had split over two lines")),
        "comments": ("left_out", tr("comments, and deleted or hidden text, in Word files")),
        "embedded_objects": ("left_out", tr("embedded objects, such as MathType's formulas")),
        "html_outside": ("left_out", tr("characters outside a page's main text")),
        "html_flat_formulas": ("changed", tr("formulas with no TeX or MathML in their page")),
        "warc_replies": ("left_out", tr("archived replies that are no page, such as errors")),
        "warc_truncated": ("left_out", tr("ends of pages that the crawler cut short")),
        "unknown_tokens": ("left_out", tr("pieces of text that the tokenizer has no token for")),
    }


def count_note(tally: Tally, doc: Document, note: Note) -> None:
    tally.counts["notes"][note.kind] += note.count
    # The report is passed around, and an example has too little context to judge a number by.
    example = _PERSONAL.sub("…", " ".join(note.example[:_EXAMPLE_CHARS].split()))
    tally.show(note.kind, Document(doc.source, doc.domain, example))


def notices_of(account: Account) -> Iterator[str]:
    audit, kinds = Audit(), described()
    for kind, count in account.notes.items():
        (action, what), first = kinds[kind], account.samples[kind][0]
        audit.note(action, kind, what, f"{first.source}: {first.text}", count)
    yield from audit.notices
