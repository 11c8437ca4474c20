"""All of a page's text as blocks of Markdown: paragraphs, headings, lists, code and tables."""

import re
from dataclasses import dataclass, field

from lxml.html import HtmlElement

from seatrial.stages.data.readers.html_tree import BLOCKS, classes_of
from seatrial.stages.data.readers.markdown import markdown_table

_UNSEEN = ("script", "style", "title", "template", "defs", "rp")
_HEADINGS = {f"h{level}": "#" * level + " " for level in range(1, 7)}
_AROUND = {"sup": ("<sup>", "</sup>"), "sub": ("<sub>", "</sub>"), "rt": ("(", ")")}
# Numbers in a listing's margin, and the anchors of headings.
_ORNAMENTS = {
    *("linenos", "lineno", "gutter", "pre-numbering", "line-numbers-rows", "hljs-ln-numbers"),
    *("headerlink", "permalink"),
}
_SIDES = ("text", "tail")
_LANGUAGE = re.compile(r"\b(?:language|lang|highlight|brush)[-:] ?([\w+#]+)")
_SPACES = re.compile(r"[ \t\r\n]+")
# Chinese that is wrapped in the page's source has no space there.
_WRAPPED = re.compile(
    r"(?<=[\u3001-\u9fff\uff01-\uff1f])\r?\n[ \t]*(?=[\u3001-\u9fff\uff01-\uff1f])"
)
_LINE_BREAK = re.compile(" ?\0 ?")
# A table with longer cells lays the page out. One with more empty or spanned ones is a trap.
_LONGEST_CELL, _MOST_CELLS_A_CELL = 1500, 50


@dataclass
class PageBlock:
    holder: HtmlElement
    text: str = ""
    is_prose: bool = True
    list_of: HtmlElement | None = None
    """The outermost list that it is an item of."""
    chars: int = 0
    link_chars: int = 0
    longest: tuple[int, HtmlElement, str] | None = None
    """Its longest run of text: the length, the element, and `text` or `tail`."""
    parts: list[str] = field(default_factory=list)


def blocks_in(element: HtmlElement) -> list[PageBlock]:
    writer = _Writer(element)
    writer.children(element)
    writer.end_block()
    return writer.blocks


class _Writer:
    def __init__(self, root: HtmlElement) -> None:
        self.blocks: list[PageBlock] = []
        self._block = PageBlock(root)
        self._prefix, self._links = "", 0
        self._lists: list[HtmlElement] = []
        self._numbers: dict[HtmlElement, int] = {}

    def children(self, element: HtmlElement) -> None:
        self._text(element, "text")
        for child in element:
            if child.tag not in _UNSEEN and not _is_ornament(child):
                self._element(child)
            self._text(child, "tail")

    def end_block(self) -> None:
        block = self._block
        self._block = PageBlock(block.holder)
        if block.chars:
            text = _LINE_BREAK.sub("\n", _SPACES.sub(" ", _WRAPPED.sub("", "".join(block.parts))))
            block.text, block.parts = self._prefix + text.strip(), []
            block.list_of, self._prefix = next(iter(self._lists), None), ""
            block.is_prose = not block.holder.get("data-tex")
            self.blocks.append(block)

    def _text(self, element: HtmlElement, side: str) -> None:
        if text := getattr(element, side):
            block, size = self._block, len(text.strip())
            block.parts.append(text)
            block.chars += size
            block.link_chars += size if self._links else 0
            if size > (block.longest[0] if block.longest else 0):
                block.longest = (size, element, side)

    def _element(self, element: HtmlElement) -> None:
        tag = element.tag
        if tag in BLOCKS:
            self._as_block(element)
        elif tag == "br":
            self._block.parts.append("\0")
        elif tag == "code" and _is_listing(element):
            self.end_block()
            self._listing(element)
        else:
            block, first, chars = self._block, len(self._block.parts), self._block.chars
            self._links += (is_link := tag == "a" and element.get("href") is not None)
            self.children(element)
            self._links -= is_link
            marks = ("`", "`") if tag == "code" else _AROUND.get(tag)
            if marks and block is self._block and block.chars > chars:
                inner = "".join(block.parts[first:])
                block.parts[first:] = [inner.replace(bare := inner.strip(), bare.join(marks), 1)]

    def _as_block(self, element: HtmlElement) -> None:
        self.end_block()
        if element.tag == "pre":
            self._listing(element)
            return
        if element.tag == "table" and self._table(element):
            return
        outer, self._block = self._block, PageBlock(element)
        if element.tag == "li":
            self._prefix = "  " * max(0, len(self._lists) - 1) + self._bullet(element)
        self._prefix = {**_HEADINGS, "blockquote": "> "}.get(element.tag, self._prefix)
        self._lists += [element] * (is_list := element.tag in ("ul", "ol"))
        self.children(element)
        self.end_block()
        del self._lists[len(self._lists) - is_list :]
        self._block = outer
        if element.tag in (*_HEADINGS, "li", "blockquote"):
            self._prefix = ""

    def _bullet(self, item: HtmlElement) -> str:
        if not self._lists or (own := self._lists[-1]).tag != "ol":
            return "- "
        usual = self._numbers.get(own, _number(own, "start") - 1) + 1
        self._numbers[own] = _number(item, "value", usual)
        return f"{self._numbers[own]}. "

    def _listing(self, element: HtmlElement) -> None:
        if not (code := _verbatim(element).strip("\n").rstrip()):
            return
        near = [*element[:1], element, *[*element.iterancestors()][:2]]
        language = _LANGUAGE.search(" ".join(one.get("class", "") for one in near))
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
        text = f"{fence}{language[1] if language else ''}\n{code}\n{fence}"
        runs = [(len(getattr(x, side) or ""), x, side) for x in element.iter() for side in _SIDES]
        longest = max(runs[:1] + runs[2:], key=lambda run: run[0])
        self.blocks.append(PageBlock(element, text, False, chars=len(code), longest=longest))

    def _table(self, table: HtmlElement) -> bool:
        """Whether it is one of data, and was written."""
        rows = [[x for x in row if x.tag in ("td", "th")] for row in table.iter("tr")]
        if max(map(len, rows), default=0) < 2 or _lays_out(table, rows):
            return False
        cells = {cell: blocks_in(cell) for row in rows for cell in row}
        captions = [block for one in table.iterchildren("caption") for block in blocks_in(one)]
        inner = [block for blocks in cells.values() for block in blocks]
        # Text outside any cell would be lost.
        if not inner or _letters(table) > sum(map(_letters, [*cells, *table.findall("caption")])):
            return False
        texts = {cell: " ".join(x.text for x in blocks) for cell, blocks in cells.items()}
        if not (grid := _grid(rows, texts)):
            return False
        block = PageBlock(table, markdown_table(grid), False)
        block.chars, block.link_chars = (
            sum(x.chars for x in inner),
            sum(x.link_chars for x in inner),
        )
        block.longest = max(inner, key=lambda one: one.chars).longest
        self.blocks += *captions, block
        return True


def _is_ornament(element: HtmlElement) -> bool:
    return not _ORNAMENTS.isdisjoint(classes_of(element)) and not any(
        map(str.isalpha, element.text_content())
    )


def _is_listing(code: HtmlElement) -> bool:
    """Several lines by themselves, which a style sheet lays out as `pre` would."""
    parent = code.getparent()
    is_alone = len(parent) == 1 and not f"{parent.text or ''}{code.tail or ''}".strip()
    return is_alone and "\n" in code.text_content().strip() and code.find(".//br") is None


def _letters(element: HtmlElement) -> int:
    return len("".join(element.text_content().split()))


def _number(element: HtmlElement, name: str, usual: int = 1) -> int:
    typed = element.get(name, "").strip()
    return int(typed) if typed.isdecimal() and len(typed) < 9 else usual


def _verbatim(element: HtmlElement) -> str:
    parts = [element.text or ""]
    for child in element:
        if child.tag not in (*_UNSEEN, "button") and not _is_ornament(child):
            inner = "\n" if child.tag == "br" else _verbatim(child)
            is_line = child.tag in ("div", "li", "p", "tr") and not inner.endswith("\n")
            parts.append(inner + "\n" * (is_line and not (child.tail or "").startswith("\n")))
        parts.append(child.tail or "")
    return "".join(parts)


def _lays_out(table: HtmlElement, rows: list[list[HtmlElement]]) -> bool:
    cells = [cell for row in rows for cell in row]
    return (
        next(table.iterdescendants("table", "pre", "h1", "h2", "h3"), None) is not None
        or table.get("role") == "presentation"
        or any(len(cell.text_content()) > _LONGEST_CELL or _is_ornament(cell) for cell in cells)
        or (len(rows) == 1 and any(len(cell.findall("p")) > 1 for cell in cells))
    )


def _grid(rows: list[list[HtmlElement]], texts: dict[HtmlElement, str]) -> list[list[str]]:
    """A cell that spans several is repeated in each, so that all stay in their row and column."""
    placed, limit = dict[tuple[int, int], str](), _MOST_CELLS_A_CELL * len(texts)
    for top, row in enumerate(rows):
        left = 0
        for cell in row:
            while (top, left) in placed:
                left += 1
            height = min(_number(cell, "rowspan") or len(rows), len(rows) - top)
            width = min(max(1, _number(cell, "colspan")), _MOST_CELLS_A_CELL)
            if len(placed) + height * width > limit:
                return []
            text = texts[cell]
            placed |= {(top + y, left + x): text for y in range(height) for x in range(width)}
    columns = range(1 + max(left for _, left in placed))
    if len(columns) * len(rows) > limit:
        return []
    return [[placed.get((top, x), "") for x in columns] for top, row in enumerate(rows) if row]
