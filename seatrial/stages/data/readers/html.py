"""A page's main text, as Markdown with its code, tables and formulas.

trafilatura only chooses the blocks. Its own output escapes TeX, and runs a short page's lines
together.
"""

import codecs
import re
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from functools import cache

import trafilatura
from lxml.etree import strip_attributes
from lxml.html import HtmlElement

from seatrial.core.text import decoded
from seatrial.stages.data.documents import CorpusFile, Document, Note
from seatrial.stages.data.readers.html_formulas import replace_formulas
from seatrial.stages.data.readers.html_markdown import PageBlock, blocks_in
from seatrial.stages.data.readers.html_tree import tree_of
from seatrial.stages.data.streams import Opener

_CHARSET = re.compile(rb"charset\s*=\s*[\"']?([\w-]{1,30})", re.IGNORECASE)
# Pages that say they are in one of these are often in another.
_DETECTED = ("utf", "gb", "big5", "cp950", "ascii", "iso8859-1", "cp1252")

_FURNITURE_TAGS = ("nav", "aside", "header", "footer", "menu", "dialog", "button", "select")
_NEVER_TEXT = ("noscript", "iframe", "noframes", "textarea")
_FURNITURE = re.compile(
    r"(?<![a-z])(?:nav|menu|side|foot(?!note)|bread|crumb|share|social|relate|recommend|comment"
    r"|cookie|banner|advert|ads?\b|copyright|login|toolbar|pagina|popup|modal|widget|hidden)"
    r"|display: ?none",
    re.IGNORECASE,
)
_LEAST_PARAGRAPH_BYTES = 90
# trafilatura's time grows faster than the page, and a larger one is a book.
_MOST_JUDGED_CHARS = 2**20
# A block's number, in Braille: trafilatura keeps it, and takes it for no word.
_MARK_SIGN, _BRAILLE = "\u27d0", 0x2801
_MARK = re.compile(f"{_MARK_SIGN}[\u2801-\u2880]{{3}}")


def documents(file: CorpusFile, opener: Opener) -> Iterator[Document]:
    yield page_document(file.source, file.domain, page_text(opener.whole(file), file.encoding))


def page_text(content: bytes, encoding: str | None, content_type: str = "") -> str:
    """A declared encoding counts if it is not a Chinese one, and the page is not valid UTF-8."""
    declared = _CHARSET.search(content_type.encode() + b" " + content[:2048])
    if declared and not encoding:
        with suppress(UnicodeError):
            return content.decode("utf-8-sig")
        with suppress(LookupError, UnicodeError):
            if not (name := codecs.lookup(declared[1].decode()).name).startswith(_DETECTED):
                return content.decode(name, "replace")
    return decoded(content, encoding=encoding)


def page_document(source: str, domain: str, html: str) -> Document:
    body = tree_of(html)
    flattened = replace_formulas(body)
    blocks = blocks_in(body)
    chosen = _chosen(body, blocks) if len(html) <= _MOST_JUDGED_CHARS else set()
    kept = _with_neighbours(blocks, chosen)
    notes = [Note("html_flat_formulas", flattened[0], len(flattened))] if flattened else []
    if lost := [block for number, block in enumerate(blocks) if number not in kept]:
        longest = max(lost, key=lambda block: block.chars)
        notes.append(Note("html_outside", longest.text, sum(block.chars for block in lost)))
    parts, last = list[str](), None
    for block in (blocks[number] for number in sorted(kept)):
        parts += "\n" if last is not None and block.list_of is last else "\n\n", block.text
        last = block.list_of
    return Document(source, domain, "".join(parts[1:]), notes=tuple(notes))


def main_text(html: str) -> str:
    return page_document("", "", html).text


def _chosen(body: HtmlElement, blocks: list[PageBlock]) -> set[int]:
    """Each block gets a mark, and those whose marks come through are the main text."""
    numbers = {}
    for number, block in enumerate(blocks):
        if block.longest:
            _, element, side = block.longest
            digits = (chr(_BRAILLE + (number >> shift & 127)) for shift in (14, 7, 0))
            numbers[mark := _MARK_SIGN + "".join(digits)] = number
            setattr(element, side, mark + (getattr(element, side) or "").lstrip())
    # trafilatura would fill in every spanned cell, which a page can make millions.
    strip_attributes(page := deepcopy(body.getparent()), "colspan", "rowspan")
    text = trafilatura.extract(page, favor_recall=True) or ""
    found = {numbers[mark] for mark in _MARK.findall(text) if mark in numbers}
    return {number for number in found if not _is_menu(blocks[number])}


def _is_menu(block: PageBlock) -> bool:
    """On a short page trafilatura falls back on all its text."""
    return 2 * block.link_chars > block.chars and bool(block.holder.xpath("ancestor-or-self::nav"))


def _with_neighbours(blocks: list[PageBlock], chosen: set[int]) -> set[int]:
    """Adds what trafilatura tends to miss: listings, tables, headings and a second article."""
    main = {one for number in chosen for one in blocks[number].holder.iterancestors()}
    main |= {blocks[number].holder for number in chosen}
    parents = {blocks[number].holder.getparent() for number in chosen}

    @cache
    def is_furniture(element: HtmlElement | None) -> bool:
        if element is None or element in main:
            return False
        names = " ".join(element.get(name, "") for name in ("class", "id", "role", "style"))
        is_own = element.tag in _FURNITURE_TAGS or element.get("hidden") is not None
        is_own = is_own or element.tag in _NEVER_TEXT or bool(_FURNITURE.search(names))
        return is_own or is_furniture(element.getparent())

    first, last = min(chosen, default=0), max(chosen, default=len(blocks))
    return chosen | {
        number
        for number, block in enumerate(blocks)
        if 2 * block.link_chars < block.chars
        and not is_furniture(block.holder)
        and (
            first <= number <= last
            or not block.is_prose
            or block.holder.tag == "h1"
            or len(block.text.encode()) >= _LEAST_PARAGRAPH_BYTES
            or (block.holder.tag != "div" and block.holder.getparent() in parents)
        )
    }
