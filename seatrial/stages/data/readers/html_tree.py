"""Parses a page into a tree that is never too deep, however many of its tags are left open."""

import re
from collections.abc import Mapping

from lxml import etree
from lxml.html import HtmlElement, HTMLParser

_BLOCK_TAGS = (
    "address article aside blockquote body caption center dd details dialog div dl dt fieldset "
    "figcaption figure footer form h1 h2 h3 h4 h5 h6 header hr html legend li main menu nav ol "
    "option p pre section summary table tbody td tfoot th thead tr ul"
)
BLOCKS = frozenset(_BLOCK_TAGS.split())
# Old pages open these before each paragraph, and never close them.
_IGNORED = ("html", "head", "body", "font", "basefont", "big", "nobr")
# The parser takes what follows these for their content.
_VOID = ("wbr", "embed", "source", "track")
# Deeper elements are moved up: at a block if one comes in time, so that no sentence is split.
_SHALLOW, _DEEP, _DEEPEST = 40, 90, 150

_NAME = re.compile(r"[a-z][a-z0-9_-]*")
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
# As in `$a<b$`, which would otherwise open a tag and swallow the text up to the next `>`.
_LESS_THAN = re.compile(r"<(?=[A-Za-z][A-Za-z0-9_^{}+<-]{0,20}[$\\])")


def tree_of(html: str) -> HtmlElement:
    """The page's `body`, which has the elements of its head too."""
    # A comment that is never closed would hide the rest of the page.
    closed, end, rest = html.rpartition("-->")
    html = closed + end + rest.replace("<!--", "") if "<!--" in rest else html
    parser = etree.HTMLParser(target=_Builder(), huge_tree=True)
    parser.feed(_LESS_THAN.sub("&lt;", _NOT_XML.sub("", html)) or " ")
    return parser.close()


def classes_of(element: HtmlElement) -> set[str]:
    return {*element.get("class", "").split()}


class _Builder:
    """lxml's own stops at 255 levels, and drops the rest of the page in silence."""

    def __init__(self) -> None:
        self._tree = etree.TreeBuilder(parser=HTMLParser())
        self._tree.start("html", {})
        self._body = self._tree.start("body", {})
        self._depth = 0
        """The parser's."""
        self._open: list[tuple[str, int]] = []
        """Our open elements, each with the parser's depth inside it."""

    def start(self, tag: str, attributes: Mapping[str, str]) -> None:
        self._depth += 1
        if (tag := tag.rpartition(":")[2] if tag != "o:p" else "span") in _IGNORED + _VOID:
            return
        if len(self._open) >= (_DEEP if tag in BLOCKS else _DEEPEST):
            self._close_to(_SHALLOW)
        if tag in BLOCKS and self._open and self._open[-1][0] == "p":
            self._close_to(len(self._open) - 1)
        tag = tag if _NAME.fullmatch(tag) else "span"
        named = (pair for pair in attributes.items() if _NAME.fullmatch(pair[0]))
        self._tree.start(tag, {name: _NOT_XML.sub("", value) for name, value in named})
        self._open.append((tag, self._depth))

    def end(self, _: str) -> None:
        if self._open and self._open[-1][1] == self._depth:
            self._close_to(len(self._open) - 1)
        self._depth -= 1

    def data(self, text: str) -> None:
        self._tree.data(_NOT_XML.sub("", text))

    def close(self) -> HtmlElement:
        self._close_to(0)
        self._tree.end("body")
        self._tree.end("html")
        return self._body

    def _close_to(self, depth: int) -> None:
        while len(self._open) > depth:
            self._tree.end(self._open.pop()[0])
