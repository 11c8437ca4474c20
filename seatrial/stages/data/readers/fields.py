"""Finds the field of a file's records that holds the text, and notes the text that it leaves."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain, islice
from typing import Any

from seatrial.core.errors import BadInput
from seatrial.core.messages import tr
from seatrial.files.names import columns_of
from seatrial.stages.data.documents import (
    MAX_NESTING,
    CorpusFile,
    Document,
    Note,
    Span,
    Unreadable,
    check_document_size,
)

Records = Iterator[tuple[int, Any]]
"""Each with its line or number. One that cannot be read is an `Unreadable`."""
Texts = list[tuple[str, str]]
"""A record's strings, each after its dotted path."""

_RECORDS_TO_JUDGE_BY, _CHARS_TO_JUDGE_BY = 100, 2**22
_DWARFS = 5
_LABEL_BYTES, _METADATA_CHARS = 40, 300
# A link, or a picture in base 64.
_NOT_PROSE = re.compile(r"(https?://|data:)[!-~]+|[A-Za-z0-9+/=]{200,}")
_MARKUP = re.compile(r"\s*<(!doctype|html|div|p\b|body|\?xml|article)", re.IGNORECASE)


class Piece(dict[str, Any]):
    """A part of one large record, which need have no text of its own."""


class Noted(dict[str, Any]):
    """A record that was read by a guess."""

    note: Note


@dataclass(frozen=True)
class _Choice:
    keys: tuple[str, ...]
    """The text's path, or several whose texts are joined."""
    tail: str | None
    """`train.text` and `test.text` are one field, unless the user has named one of them."""
    is_given: bool


@lru_cache(4096)
def role_of(path: str) -> str | None:
    """What a field holds, by its last name."""
    return columns_of("corpus").ours(path.rpartition(".")[2])


def is_usual_name(name: str) -> bool:
    return role_of(name) in ("text", "passage")


def documents_of(
    file: CorpusFile, records_of: Callable[[CorpusFile], Records], text_key: str | None
) -> Iterator[Document]:
    # One record cannot say: the first may be a header, or lack its text.
    span = file.span
    head = Span(0, file.size, 1, span.encoding) if span and span.encoding else None
    records = _ending_in_its_error(records_of(replace(file, span=head)))
    first, sizes, prose = [], Counter[str](), Counter[str]()
    for number, record in islice(records, _RECORDS_TO_JUDGE_BY * 10):
        first.append((number, record))
        _measure(_texts_or_none(record) or [], sizes, prose)
        is_enough = len(first) >= _RECORDS_TO_JUDGE_BY and not isinstance(record, Piece)
        if is_enough or sizes.total() > _CHARS_TO_JUDGE_BY:
            break
    keys = _keys(file, sizes, +prose, text_key)
    tail = keys[0].partition(".")[2] if not text_key or keys[0].startswith("*.") else None
    choice, notes = _Choice(keys, tail, bool(text_key)), Counter[tuple[str, str]]()
    is_named = is_usual_name(keys[0]) or role_of(keys[0]) in ("body", "value")
    is_alone = len(+prose) < 2 and role_of(keys[0]) != "title"
    if not (text_key or is_named or is_alone or (span and span.first_record > 1)):
        notes["text_field", keys[0]] = 1
    if span:
        first.clear()
    # A JSON file's last piece may have only notes, and the document before it takes them.
    held: list[Document] = []
    for number, record in records_of(file) if span else chain(_emptied(first), records):
        blank = Document(f"{file.source}:{number}", file.domain, "", field="+".join(keys))
        for found in _documents_in(record, choice, blank):
            if isinstance(found, Note):
                notes[found.kind, found.example] += found.count
                continue
            yield from held
            held = [_with(found, notes) if notes else found]
            if not isinstance(record, Piece):
                yield held.pop()
    yield from (_with(doc, notes) for doc in held)


def _with(doc: Document, notes: Counter[tuple[str, str]]) -> Document:
    """Hands the notes over to the document."""
    more = [Note(kind, example, count) for (kind, example), count in notes.items()]
    notes.clear()
    return replace(doc, notes=(*doc.notes, *more))


def _emptied(records: list[tuple[int, Any]]) -> Records:
    """Lets go of each, since one may be very large."""
    records.reverse()
    while records:
        yield records.pop()


def _measure(texts: Texts, sizes: Counter[str], prose: Counter[str]) -> None:
    for path, text in texts:
        sizes[path] += (size := len(text[:_CHARS_TO_JUDGE_BY].encode(errors="replace")))
        if not _is_metadata(path, text) and text.strip():
            # A page's source is many times as long as its text.
            prose[path] += max(1, size // 20) if _MARKUP.match(text) else size


def _is_metadata(path: str, text: str) -> bool:
    is_named = "metadata" in (role_of(path), role_of(path.partition(".")[0]))
    return (is_named and len(text) < _METADATA_CHARS) or bool(_NOT_PROSE.fullmatch(text))


def _ending_in_its_error(records: Records) -> Records:
    """Yields a reader's error as a last record, so that those before it are kept."""
    number = 0
    try:
        for number, record in records:
            yield number, record
    except Unreadable as error:
        yield number + 1, error


def _documents_in(record: Any, choice: _Choice, blank: Document) -> Iterator[Document | Note]:
    if isinstance(record, Unreadable):
        yield blank.drop("unreadable", str(record))
        return
    if (found := _texts_or_none(record)) is None:
        yield blank.drop("unreadable", f"it is nested over {MAX_NESTING} deep")
        return
    notes = [record.note] if isinstance(record, Noted) else []
    texts, others = _split(found, choice)
    is_blank = not any(text and not text.isspace() for text in texts)
    if is_blank and not choice.is_given and (key := _own_key(others)):
        choice = _Choice((key,), None, False)
        texts, others = _split(others, choice)
        blank = replace(blank, field=key)
        notes.append(Note("other_text_field", key))
    if texts and (_is_turn(choice.keys[0]) or len(choice.keys) > 1):
        notes += [Note("conversations", choice.keys[0])] * _is_turn(choice.keys[0])
        texts = ["\n".join(filter(None, texts))]
    if lost := {path: None for path, text in others if _is_worth_noting(path, text)}:
        notes.append(Note("other_fields", ", ".join(islice(lost, 8)), len(lost)))
    is_part = isinstance(record, Piece) and choice.keys[0].partition(".")[0] not in record
    if not texts and not is_part:
        yield blank.drop("unreadable", f"it has no text under {blank.field}")
    elif not texts:
        yield from notes
    for place, text in enumerate(texts, 1):
        check_document_size(source := blank.source + f".{place}" * (len(texts) > 1), len(text))
        yield Document(
            source, blank.domain, text, field=blank.field, notes=tuple(notes) if place == 1 else ()
        )


def _split(found: Texts, choice: _Choice) -> tuple[list[str], Texts]:
    """The chosen texts, and the rest."""
    key, own, others = choice.keys[0], [], []
    if len(choice.keys) > 1:
        ordered = [text for key in choice.keys for path, text in found if path == key]
        return ordered, [one for one in found if one[0] not in choice.keys]
    for path, text in found:
        top, _, tail = path.partition(".")
        is_own = path in (key, "") or (bool(tail) and tail == choice.tail and not _is_aside(top))
        if is_own or (tail and key.startswith(f"{top}.") and _is_turn(key) and _is_turn(path)):
            own.append(text)
        else:
            others.append((path, text))
    return own, others


def _is_aside(name: str) -> bool:
    return role_of(name) in ("title", "metadata")


@lru_cache(4096)
def _is_turn(path: str) -> bool:
    top, _, rest = path.partition(".")
    names = rest.split(".")
    return role_of(top) == "messages" and all(role_of(one) in ("text", "value") for one in names)


def _is_worth_noting(path: str, text: str) -> bool:
    is_long = len(text) > _LABEL_BYTES or len(text.encode(errors="replace")) > _LABEL_BYTES
    return bool(text and (is_long or role_of(path))) and not _is_metadata(path, text)


def _own_key(texts: Texts) -> str | None:
    """Of a record that lacks the file's field: one that has a text's name."""
    sizes, prose = Counter[str](), Counter[str]()
    _measure(texts, sizes, prose)
    key = _plain_key(prose, by_name_only=True) if prose else None
    return key if key and ("." not in key or _is_turn(key)) else None


def _texts_or_none(record: Any) -> Texts | None:
    found: Texts = []
    try:
        _add_texts(record, "", 0, found)
    except RecursionError:
        return None
    return found


def _add_texts(value: Any, path: str, depth: int, found: Texts) -> None:
    """A list of strings is the lines of one text."""
    if depth > MAX_NESTING:
        raise RecursionError
    if isinstance(value, str):
        found.append((path, value))
    elif isinstance(value, dict):
        for name, inner in value.items():
            # pandas numbers a column's rows.
            own = (path if name.isdecimal() else f"{path}.{name}") if path else name
            _add_texts(inner, own, depth + 1, found)
    elif isinstance(value, list | tuple):
        lines = [line for line in value if line is not None]
        if lines and all(isinstance(line, str) for line in lines):
            ends = "" if all(line.endswith("\n") for line in lines[:-1]) else "\n"
            found.append((path, ends.join(lines)))
        else:
            for inner in lines:
                _add_texts(inner, path, depth + 1, found)
    elif isinstance(value, bytes) and is_usual_name(path):  # Hive writes strings so
        found.append((path, value.decode(errors="replace")))


def _keys(
    file: CorpusFile, sizes: Counter[str], prose: Counter[str], given: str | None
) -> tuple[str, ...]:
    if not sizes.keys() - {""}:
        return (given or "text",)
    if given:
        names = [given] if given in sizes else given.split("+")
        keys = [_given_key(sizes, name.strip() if len(names) > 1 else name) for name in names]
    else:
        named = Counter({path: 1 for path in sizes if is_usual_name(path)})
        # A text that the first records lack is not replaced by their titles.
        own = named if named and all(role_of(path) == "title" for path in prose) else prose
        keys = [_plain_key(own, file.is_stray) if own else None]
    if None not in keys:
        return tuple(map(str, keys))
    problem = (
        tr("has no text under data.text_key={}", given) if given else tr("has no plain text field")
    )
    message = tr("{}. Its fields are {}. Set data.text_key", problem, ", ".join(list(sizes)[:40]))
    if file.is_stray:
        raise Unreadable(f"it {message}")
    raise BadInput(
        "{} {} to one of them, or for this domain alone, to {{{}:FIELD}}.",
        file.source,
        message,
        file.domain,
    )


def _given_key(sizes: Counter[str], given: str) -> str | None:
    spellings = (given, given.replace("[]", "").replace("[*]", ""))
    alike = (path for path in sizes if path.lower() == spellings[1].lower())
    if given.startswith("*.") and any(path.partition(".")[2] == given[2:] for path in sizes):
        return given
    return next(chain((one for one in spellings if one in sizes), alike), None)


def _plain_key(sizes: Counter[str], by_name_only: bool) -> str | None:
    by_size = [path for path, _ in sizes.most_common()]
    largest, *others = by_size
    # A `text` beside a far longer `content` or `article` is its title.
    is_whole = is_usual_name(largest) or role_of(largest) == "body"
    sure = [path for path in by_size if "." not in path and role_of(path) == "text"]
    for path in sorted(sure, key=lambda path: path.strip().lower() != "text"):
        if not is_whole or _DWARFS * sizes[path] >= sizes[largest]:
            return path
    if _is_turn(largest) or (role_of(largest) == "body" and _leads(sizes, largest, 2)):
        return largest
    for path in by_size:
        is_named = is_usual_name(path) and not _is_aside(path.partition(".")[0])
        if is_named and _DWARFS * sizes[path] >= sizes[largest]:
            return path
    roles = {role_of(path) for path in others}
    is_half = "question" in roles or (role_of(largest) == "answer" and bool(others))
    is_half |= role_of(largest) == "question" and "answer" in roles
    is_title = role_of(largest) == "title" and bool(roles & {"text", "passage", "body"})
    is_clear = _leads(sizes, largest, _DWARFS) and not (is_half or is_title or by_name_only)
    return largest if is_clear else None


def _leads(sizes: Counter[str], path: str, times: int) -> bool:
    return all(sizes[path] >= times * size for other, size in sizes.items() if other != path)
