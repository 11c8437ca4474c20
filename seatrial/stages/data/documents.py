"""Finds a corpus's files and reads the documents in them."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from seatrial.core.errors import BadInput
from seatrial.core.text import LENIENT, NotText, encoding_of, read_text

MAX_DOCUMENT_MIB = 64
PLAIN = (".txt", ".text", ".md", ".markdown")
HTML = (".html", ".htm", ".xhtml")
JSON_LINES = (".jsonl", ".ndjson")
_RECORDS_TO_JUDGE_BY = 100
_USUAL_TEXT_KEYS = ("text", "content")


@dataclass(frozen=True)
class CorpusFile:
    path: Path
    source: str
    """Its path inside the corpus."""
    domain: str
    size: int


@dataclass(frozen=True)
class Corpus:
    files: list[CorpusFile]
    passed_over: list[str]
    """Files of other kinds."""


@dataclass(frozen=True)
class Document:
    source: str
    domain: str
    text: str
    offset: int = 0
    """About how many bytes of its file have been read."""
    dropped: str | None = None
    """The reason, once there is one."""
    detail: str = ""

    def drop(self, reason: str, detail: str = "") -> "Document":
        return replace(self, dropped=reason, detail=detail)


def find_corpus(root: Path) -> Corpus:
    if not root.exists():
        raise BadInput(f"data.path={root} does not exist. Give a folder of documents.")
    top = root if root.is_dir() else root.parent
    files, passed_over = [], []
    for path in _walk(root) if root.is_dir() else [root]:
        parts = [_printable(part) for part in path.relative_to(top).parts]
        if path.suffix.lower() in PLAIN + HTML + JSON_LINES and path.is_file():
            domain = parts[0] if len(parts) > 1 else _printable(top.resolve().name)
            files.append(file := CorpusFile(path, "/".join(parts), domain, path.stat().st_size))
            if file.size > MAX_DOCUMENT_MIB * 2**20 and path.suffix.lower() not in JSON_LINES:
                raise _too_large(file.source)
        else:
            passed_over.append("/".join(parts))
    if not any(file.size for file in files):
        others = f" It has other files, such as {passed_over[0]}." if passed_over else ""
        raise BadInput(
            f"data.path={root} holds no documents.{others} "
            "Add .txt, .md, .html or .jsonl files, in one subfolder a domain."
        )
    return Corpus(files, passed_over)


def read_documents(file: CorpusFile, text_key: str | None) -> Iterator[Document]:
    """What cannot be read comes back as a dropped document, so that it is counted."""
    blank = Document(file.source, file.domain, "")
    suffix = file.path.suffix.lower()
    try:
        if suffix in JSON_LINES:
            yield from _json_lines(file, text_key)
        else:
            text = read_text(file.path)
            yield replace(blank, text=_main_text(text) if suffix in HTML else text)
    except (NotText, UnicodeError, OSError) as error:
        yield blank.drop("unreadable", getattr(error, "strerror", None) or str(error))


def _walk(root: Path) -> Iterator[Path]:
    """In a fixed order, through links but not round in circles, leaving out hidden files."""

    def refuse(error: OSError) -> None:
        raise BadInput(f"{error.filename} cannot be listed: {error.strerror}.")

    seen = set()
    for folder, subfolders, names in os.walk(root, onerror=refuse, followlinks=True):
        if (real := Path(folder).resolve()) in seen:
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(
            name for name in subfolders if not name.startswith((".", "__MACOSX"))
        )
        yield from (Path(folder, name) for name in sorted(names) if not name.startswith("."))


def _printable(name: str) -> str:
    """A zip made on Chinese Windows unpacks to names in GBK."""
    try:
        return os.fsencode(name).decode()
    except UnicodeDecodeError:
        return os.fsencode(name).decode("gb18030", "backslashreplace")


def _too_large(source: str) -> BadInput:
    return BadInput(
        f"{source} is one document of more than {MAX_DOCUMENT_MIB} MiB. "
        "Split it into files, or into JSON lines."
    )


def _main_text(html: str) -> str:
    import trafilatura  # it takes most of a second, and many corpora have no HTML

    tree = trafilatura.load_html(f"<html>{html}</html>" if "<html" not in html.lower() else html)
    if tree is None:
        return ""
    # trafilatura would drop MathJax's formulas with the other scripts.
    for script in tree.xpath("//script[starts-with(@type, 'math/tex')]"):
        script.tag, script.text = "span", f"${script.text or ''}$"
    return trafilatura.extract(tree, output_format="markdown", favor_recall=True) or ""


def _json_lines(file: CorpusFile, text_key: str | None) -> Iterator[Document]:
    records = _records(file)
    # One record cannot say: the first may be a header, or lack its text.
    first = list(islice(records, _RECORDS_TO_JUDGE_BY))
    samples = [record for _, record in first if isinstance(record, dict)]
    fields = list(dict.fromkeys(key for record in samples for key in record))
    key = text_key or _plain_text_key(samples, fields)
    if fields and not any(_text_at(record, key) is not None for record in samples):
        problem = f"has no text under data.text_key={key}" if key else "has no plain text field"
        raise BadInput(
            f"{file.source} {problem}. Its fields are {', '.join(fields)}. "
            "Set data.text_key to one of them."
        )
    for blank, record in chain(first, records):
        if blank.dropped:
            yield blank
        elif (text := _text_at(record, key)) is None:
            yield blank.drop("unreadable", f"it has no text under {key}")
        else:
            yield replace(blank, text=text)


def _records(file: CorpusFile) -> Iterator[tuple[Document, Any]]:
    limit = MAX_DOCUMENT_MIB * 2**20
    with file.path.open(encoding=encoding_of(file.path), errors=LENIENT) as lines:
        for number, line in enumerate(iter(lambda: lines.readline(limit + 1), ""), 1):
            blank = Document(
                f"{file.source}:{number}", file.domain, "", os.lseek(lines.fileno(), 0, os.SEEK_CUR)
            )
            if len(line) > limit:
                raise _too_large(blank.source)
            if line := line.strip().lstrip("\ufeff").removesuffix(","):
                try:
                    yield blank, json.loads(line, strict=False)
                except (ValueError, RecursionError):
                    yield blank.drop("unreadable", "the line is not valid JSON"), None


def _plain_text_key(records: list[dict[str, Any]], fields: list[str]) -> str | None:
    for usual in _USUAL_TEXT_KEYS:
        if named := [key for key in fields if key.strip().lower() == usual]:
            return named[0]
    texts = {key for record in records for key in record if _text_at(record, key) is not None}
    return texts.pop() if len(texts) == 1 else None


def _text_at(record: Any, key: str | None) -> str | None:
    value = record
    if isinstance(record, dict) and key:
        for name in [key] if key in record else key.split("."):
            value = value.get(name) if isinstance(value, dict) else None
    if isinstance(value, list) and value and all(isinstance(line, str) for line in value):
        return "\n".join(value)
    return value if isinstance(value, str) else None
