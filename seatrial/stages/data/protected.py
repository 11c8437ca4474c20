"""Finds code, formulas and tables in a text. Rules made for prose must leave them whole."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

Kind = Literal["source", "code", "formula", "table"]


class Block(NamedTuple):
    """Whole lines, without the last one's end. A `source` is a whole file of code."""

    start: int
    stop: int
    kind: Kind


_SOURCE_NAME = re.compile(
    r"\.(?:py[ix]?|[ch](?:pp|xx|c)?|cuh?|java|kts?|scala|go|rs|[cm]?[jt]sx?|vue|s?css|rb|php|pl"
    r"|lua|r|jl|swift|cs|sql|(?:ba|z)?sh|ps1|bat|hs|f90|cmake|ya?ml|toml|ini|xml|proto|tex)"
    r"(?:\.(?:gz|zst|bz2|xz))?$",
    re.IGNORECASE,
)
_NAME = r"[A-Za-z_$@][A-Za-z0-9_.$:>-]{0,80}"
# How a line of code starts, in the usual languages. No sentence starts so.
_STATEMENT = (
    r"from [\w.]+ import |import (?:[\w.]+(?:$|;|,| as | +#)|[({\"'*]|static |\w+ from )"
    r"|(?:async |export |default |pub |local )*(?:def|fn|func|fun|function|sub) [\w.:]* ?[(<{]"
    r"|(?:export )?(?:class|struct|enum|interface|trait|impl|module|namespace|object|type) "
    r"[\w:]+ ?(?:$|[:({<=]|extends |implements |struct |where$)"
    r"|(?:export )?(?:const|let|var|val|local|my|set) (?:mut )?[\w$@{\[][^=\n]{0,80}="
    r"|package [\w.]+;?$|(?:using|use) (?:namespace )?[\w.:\\]+(?:;|::)|require(?:_relative)? ['\"]"
    r"|#(?:include ?[<\"]|define |ifn?def |pragma |endif|!/|!?\[)|<\?(?:php|xml)|<!DOCTYPE "
    r"|(?:public|private|protected|static|extern|typedef|template|void|int) [^\n(]{0,80}[(<{;]"
    r"|(?:if|elif|for|while|with|try|else|except|finally)\b[ -~]{0,200}(?::|\{|; then|; do)$"
    r"|(?:SELECT|INSERT INTO|UPDATE|DELETE FROM|CREATE|ALTER|DROP|FROM|WHERE|GROUP BY|ORDER BY"
    r"|VALUES|(?:LEFT |INNER )?JOIN|RUN|COPY|ENV|WORKDIR) [\w*(\"`/]"
    r"|(?:sudo|pip3?|npm|apt-get|apt|yum|conda|git|docker|curl|wget|chmod|mkdir|python3?|cd|echo"
    r"|export|source|set) (?:-|install |clone |run |https?:|[\"'$/.~]|\w+[=/]|\w+\.(?:py|sh))"
    rf"|{_NAME}(?:\[[^\n\]]{{0,80}}\])?(?:(?:, \w+){{0,9}}|: [\w.\[\], |]{{1,80}}?) ?(?:[-+*/:|]?=|<-)"
    rf"|{_NAME}\((?:[ -~]*$|[\"'])|@[A-Za-z_][\w.]*$|>>> |[)\]}}][)\]}};,]*$|[{{\[] ?(?:$|[\"{{\[])"
    r"|</?[a-z][\w:.-]*(?:>| [\w:-]+=)|\"[^\"\n]{1,80}\": |[a-z_][\w.-]*:(?:$| [!-~]+$)"
)
_BLOCK = re.compile(
    r"\n(?:(?=[\t -~])(?:"
    r"(?P<fence>[ \t>]{0,12}(?:(?:[-*]|\d\.) +)?(?:`{3,}(?=[^`\n]*$)|~{3,}(?=[ \w+-]*$)))"
    r"|(?P<table> {0,3}(?:\||\+[-=]{2}|<table|:?-{3,}:? ?\|))"
    r"|(?P<formula> {0,3}(?:\$(?! )|\\[\[(A-Za-z]))"
    r"|(?P<comment>[rub]?(?:\"\"\"|''')|/\*|<!--)"
    r"|(?P<remark>#|//|-- |% )"
    rf"|(?P<statement> {{0,3}}(?:{_STATEMENT}|\$ ))"
    r"|(?P<indented>(?: {4}|\t)[ \t]*[!-~]))"
    r"|(?<=[ -~][;{\\]\n)(?P<ending>))",
    re.MULTILINE | re.ASCII,
)
_CLOSERS = {'"""': '"""', "'''": "'''", "/*": "*/", "<!--": "-->"}
_DISPLAY = re.compile(
    r"\$\$(?:(?!\n\n)[^$]){1,4000}\$\$|\\\[(?:(?!\\\[|\n\n).){1,4000}?\\\]"
    r"|\\begin\{([A-Za-z]{1,20}\*?)\}(?:(?!\\begin\{\1\}).){1,8000}?\\end\{\1\}",
    re.DOTALL,
)

_SAMPLE_CHARS = 2**13
_SOURCE_SHARE = 0.6


def protected_spans(text: str, source: str = "") -> list[tuple[int, int]]:
    """Sorted and apart. Each is of whole lines, without the last one's end."""
    return [(block.start, block.stop) for block in blocks_of(text, source)]


def blocks_of(text: str, source: str = "") -> list[Block]:
    if _SOURCE_NAME.search(source[-20:]) and "://" not in source:
        return [Block(0, len(text), "source")]
    found = [*_lines(text[:_SAMPLE_CHARS])]
    if found and _is_source(found, text[:_SAMPLE_CHARS]):
        return [Block(0, len(text), "source")]
    blocks = list[Block]()
    for start, stop, name in found if len(text) <= _SAMPLE_CHARS else _lines(text):
        if name != "remark":
            _add(blocks, Block(start, stop, _KINDS.get(name, "code")))
    if others := [*_formulas(text), *_rows(text)]:
        found_too, blocks = sorted(blocks + others), []
        for block in found_too:
            _add(blocks, block)
    return blocks


_KINDS: dict[str, Kind] = {"table": "table", "formula": "formula"}


def _add(blocks: list[Block], block: Block) -> None:
    last = blocks[-1] if blocks else None
    if last and block.start <= last.stop + (2 if last.kind == block.kind else 0):
        blocks[-1] = Block(last.start, max(last.stop, block.stop), last.kind)
    else:
        blocks.append(block)


def _lines(text: str) -> Iterator[tuple[int, int, str]]:
    """Each line or run of lines that is no prose, with the name of the pattern that found it."""
    # With a line end before it, a match's start is that of its line in the text.
    padded, place, unclosed = f"\n{text}\n", 0, set[str]()
    while found := _BLOCK.search(padded, place):
        start, name = found.start(), str(found.lastgroup)
        if name == "ending":
            if start > place:
                yield text.rfind("\n", 0, start - 1) + 1, start - 1, "statement"
            place = start + 1
            continue
        end = found.end()
        if name == "fence":
            mark = found[name].lstrip(" \t>-*.0123456789")
            closer = re.compile(rf"\n[ \t>]*{mark}+[ \t\r]*(?=\n)").search(padded, end)
            end = closer.end() if closer else len(text)
        elif name == "comment" and (mark := _CLOSERS[found[name].lstrip("rub")]) not in unclosed:
            if (closed := padded.find(mark, end)) < 0:
                unclosed.add(mark)
            end = max(end, closed)
        place = padded.find("\n", end)
        yield start, place - 1, name


def _is_source(found: list[tuple[int, int, str]], sample: str) -> bool:
    """Whether most of it is code or comments. Fences mean Markdown, and `#` alone a heading."""
    names = {name for *_, name in found}
    size = sum(stop - start + 1 for start, stop, name in found if name not in (*_KINDS, "fence"))
    has_code = "statement" in names or found[0][::2] == (0, "comment")
    return has_code and "fence" not in names and size > _SOURCE_SHARE * len(sample)


def _whole_lines(text: str, start: int, stop: int) -> tuple[int, int]:
    end = text.find("\n", stop)
    return text.rfind("\n", 0, start) + 1, len(text) if end < 0 else end


def _formulas(text: str) -> Iterator[Block]:
    if "$$" in text or "\\" in text:
        stop = -1
        for found in _DISPLAY.finditer(text):
            if found.end() > stop:
                start, stop = _whole_lines(text, *found.span())
                yield Block(start, stop, "formula")


def _rows(text: str) -> Iterator[Block]:
    """Tables without a rule at their side: neighbouring lines with as many tabs, or bars."""
    for mark in ("\t", "|"):
        place, last = 0, (-2, -2, 0)
        while (at := text.find(mark, place)) >= 0:
            start, place = _whole_lines(text, at, at)
            cells = text[start:place].strip(" \t|").count(mark)
            if cells and last[1:] == (start - 1, cells):
                yield Block(last[0], place, "table")
            last = (start, place, cells)
