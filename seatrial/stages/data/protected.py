"""Finds code, formulas and tables in a text. Rules made for prose must leave them whole."""

import re
from collections.abc import Callable, Container, Iterator
from typing import Literal, NamedTuple

Kind = Literal["source", "code", "formula", "table"]
CODE: tuple[Kind, ...] = ("source", "code")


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
    rf"|{_NAME}(?:\[[^\n\]]{{0,80}}\])?"
    r"(?:(?:, \w+){0,9}|: [\w.\[\], |]{1,80}?) ?(?:[-+*/:|]?=|<-)"
    rf"|{_NAME}\((?:[ -~]*$|[\"'])|@[A-Za-z_][\w.]*$|>>> |[)\]}}][)\]}};,]*$|[{{\[] ?(?:$|[\"{{\[])"
    r"|</?(?!(?:[abipu]|br|em|strong|span|font|su[bp])\b)[a-z][\w:.-]*(?:>| [\w:-]+=)"
    r"|\"[^\"\n]{1,80}\": |(?:- )?[a-z_][\w.-]*:(?:$| [!-~]+$| [\"\'\[{])"
)
_OPENING = (
    r"(?P<fence>[ \t>]{0,12}(?:(?:[-*]|\d\.) +)?(?:`{3,12}(?=[^`\n]*$)|~{3,4}(?=[ \w+-]*$)))"
    r"|(?P<table> {0,3}(?:\||\+[-=]{2}|<table|:?-{3,}:? ?\|)"
    r"|[ \t]*[-\d.]+[ \t,;]+\d[-\d.eE+ \t,;]*$)"
    r"|(?P<formula> {0,3}(?:\$(?! )|\\[\[(A-Za-z]))"
    r"|(?P<comment>/\*|<!--)|(?P<quote>[rub]?(?:\"\"\"|\'\'\'))|(?P<remark>//|-- |% )"
    rf"|(?P<statement> {{0,3}}(?:{_STATEMENT}|\$ ))|(?P<hash>#)"
    r"|(?P<indented>(?: {4}|\t)[ \t]*(?![^\n=(){}\[\]\"]{160}|[-*] [^ -~]|!\[)[!-~])"
)
# Most lines of English are settled by this, without trying all of the above.
_SENTENCE = r"[A-Z][a-z]+,? [a-z]+ |(?:the|of|and|to|in|an?|that|is|as|by|it|or|on|not) [a-z]"
_BLOCK = re.compile(
    r"\n(?:(?<=[ -~][;{\\]\n)(?P<ending>)|(?=[\t -~])(?!" + _SENTENCE + ")(?:" + _OPENING + "))",
    re.MULTILINE | re.ASCII,
)
_START = re.compile(rf"\n(?:{_OPENING})", re.MULTILINE | re.ASCII)
# A statute's clauses end in semicolons too.
_ENDS_AS_CODE = re.compile(r"[{\\]$|\w\(|=|::|->|[\]}];$|^\s*\S+(?: \S+){0,2};$", re.ASCII)
# Such as `a=3，求b。`: Chinese punctuation, before any string or comment.
_CHINESE_SENTENCE = re.compile(
    r"""(?:<[^!<>\n]{1,200}>|[^"'`#/<%\n，。；？！]){0,400}[，。；？！]"""
)
_BODY = re.compile(r"(?:\n{1,3}  +[!-~][^\n]*){1,1000}")
_TRIPLE_QUOTE = re.compile(r"""\"{3}|'{3}""")
_CLOSERS = {"/*": "*/", "<!--": "-->"}
_KINDS: dict[str, Kind] = {"table": "table", "formula": "formula"}

_DISPLAY = re.compile(
    r"\$\$(?:(?!\n\n)[^$]){1,4000}\$\$|\\\[(?:(?!\\\[|\n\n).){1,4000}?\\\]"
    r"|\\begin\{([A-Za-z]{1,20}\*?)\}(?:(?!\\begin\{\1\}).){1,8000}?\\end\{\1\}",
    re.DOTALL,
)
_SEPARATORS = {"\t": re.compile("\t"), "|": re.compile(r"\|"), ",": re.compile(r",-?[0-9.]+[,\n]")}

_SAMPLE_CHARS, _MINIFIED_CHARS = 2**13, 400
_SOURCE_SHARE = 0.6


def protected_spans(text: str, source: str = "") -> list[tuple[int, int]]:
    """Sorted and apart. Each is of whole lines, without the last one's end."""
    return [(block.start, block.stop) for block in blocks_of(text, source)]


def blocks_of(text: str, source: str = "") -> list[Block]:
    whole = [Block(0, len(text), "source")]
    if _is_plainly_source(text, source):
        return whole
    blocks, names, code_chars, end, is_early = list[Block](), set[str](), 0, -1, True
    for start, stop, name in _lines(text):
        if name != "hash":  # outside a source file, it is a heading
            _add(blocks, Block(start, stop, _KINDS.get(name, "code")))
        names.add("header" if start == 0 and name in ("comment", "quote") else name)
        if name not in (*_KINDS, "fence"):
            code_chars += stop - (end if start - end <= 3 else start)
        end = stop
        if is_early and start > _SAMPLE_CHARS:
            if "statement" in names and _is_source(names, code_chars / stop):
                return whole
            is_early = False
    if names and _is_source(names, code_chars / len(text)):
        return whole
    if others := [*_formulas(text), *_rows(text)]:
        unjoined, blocks = sorted(blocks + others, key=lambda x: (x.start, -x.stop)), []
        for block in unjoined:
            _add(blocks, block)
    return blocks


def is_source(text: str, source: str = "") -> bool:
    return any(block.kind == "source" for block in blocks_of(text, source))


def rewritten(
    text: str, blocks: list[Block], outside: Callable[[str], str], inside: Callable[[str], str]
) -> str:
    """Each block goes through `inside`, and the text between them through `outside`."""
    parts, place = list[str](), 0
    for start, stop, _ in blocks:
        parts += outside(text[place:start]), inside(text[start:stop])
        place = stop
    return "".join([*parts, outside(text[place:])])


def prose_of(text: str, kinds: Container[Kind] = (*CODE, "formula", "table")) -> str:
    """What a filter may judge. One line over and over is not spared, whatever it looks like."""

    def unless_varied(block: str) -> str:
        lines = block[:_SAMPLE_CHARS].split("\n")[:-1]
        return block if len(lines) > 8 and len({*lines} - {""}) == 1 else ""

    return rewritten(text, [x for x in blocks_of(text) if x.kind in kinds], str, unless_varied)


def whole_lines(text: str, start: int, stop: int) -> tuple[int, int]:
    end = text.find("\n", stop)
    return text.rfind("\n", 0, start) + 1, len(text) if end < 0 else end


def _add(blocks: list[Block], block: Block) -> None:
    """Blocks that overlap become one, as do code's across two blank lines."""
    last = blocks[-1] if blocks else None
    gap = 0 if not last or last.kind != block.kind else 3 if last.kind == "code" else 1
    if last and block.start <= last.stop + gap:
        blocks[-1] = Block(last.start, max(last.stop, block.stop), last.kind)
    else:
        blocks.append(block)


def _lines(text: str) -> Iterator[tuple[int, int, str]]:
    """Each line or run of lines that is no prose, with the name of the pattern that found it."""
    # With a line end before it, a match's start is that of its line in the text.
    padded, place, done, unclosed = f"\n{text}\n", 0, -1, set[str]()
    while found := _BLOCK.search(padded, place):
        start = found.start()
        if found.lastgroup == "ending":
            line = text.rfind("\n", 0, start - 1) + 1
            if line > done and _ENDS_AS_CODE.search(text[max(line, start - 200) : start - 1]):
                yield line, start - 1, "statement"
            if not (found := _START.match(padded, start)):
                place = start + 1
                continue
        name, place = str(found.lastgroup), padded.find("\n", found.end())
        if name in ("statement", "indented") and _CHINESE_SENTENCE.match(padded, start + 1):
            continue
        if name == "fence":
            place = _fence_end(padded, found[name].lstrip(" \t>-*.0123456789"), place, unclosed)
            if "~" in found[name] and place == padded.find("\n", found.end()):
                continue
        elif name == "comment":
            place = _closed(padded, _CLOSERS[found[name]], found.end(), unclosed)
        elif name in ("statement", "indented", "quote"):
            if name != "indented" and (body := _BODY.match(padded, place)):
                place = body.end()
            while quote := _TRIPLE_QUOTE.search(padded, start, place):
                place = max(place, _closed(padded, quote[0], quote.end(), unclosed))
                start = padded.find(quote[0], quote.end(), place) + 3
                if start < quote.end():
                    break
        yield found.start(), (done := place - 1), name


def _closed(text: str, mark: str, start: int, unclosed: set[str]) -> int:
    """The end of the line with the mark, or else of this one. None is sought twice in vain."""
    if mark not in unclosed and (closed := text.find(mark, start)) >= 0:
        return text.find("\n", closed)
    unclosed.add(mark)
    return text.find("\n", start)


def _fence_end(text: str, mark: str, start: int, unclosed: set[str]) -> int:
    """Backticks run to the text's end, as in Markdown. Tildes that never close are an ornament."""
    closer = re.compile(rf"\n[ \t>]*{mark}+[ \t\r]*(?=\n)")
    if mark not in unclosed and (found := closer.search(text, start)):
        return found.end()
    unclosed.add(mark)
    return len(text) - 1 if "`" in mark else start


def _is_plainly_source(text: str, source: str) -> bool:
    """By its name, its first word, or one long line of braces, as a minifier leaves."""
    if _SOURCE_NAME.search(source[-20:]) and "://" not in source:
        return True
    line = text[:_MINIFIED_CHARS]
    is_long = len(line) == _MINIFIED_CHARS and line.isascii() and "\n" not in line
    is_minified = is_long and 3 * line.count(";") + line.count("{") > 5 + line.count(" ")
    return is_minified or text.startswith(("#!/", "<?php", "<?xml"))


def _is_source(names: set[str], share: float) -> bool:
    """Most of it is code or comments. A fence means Markdown, and `#` alone a heading."""
    return bool(names & {"statement", "header"}) and "fence" not in names and share > _SOURCE_SHARE


def _formulas(text: str) -> Iterator[Block]:
    if "$$" in text or "\\[" in text or "\\begin" in text:
        stop = -1
        for found in _DISPLAY.finditer(text):
            if found.end() > stop:
                start, stop = whole_lines(text, *found.span())
                yield Block(start, stop, "formula")


def _rows(text: str) -> Iterator[Block]:
    """Tables with no rule at their side: neighbouring lines with as many tabs, bars or commas."""
    for mark, separator in _SEPARATORS.items():
        first, place, cells = 0, -2, 0
        found = mark in text and separator.search(text)
        while found:
            start, stop = whole_lines(text, found.start(), found.start())
            own = text[start:stop].lstrip(" \t|").rstrip(" |").count(mark)
            if own and (own, start) == (cells, place + 1):
                above = text.rfind("\n", 0, max(0, first - 1)) + 1
                has_header = mark == "," and text.count(mark, above, first) == cells
                yield Block(above if has_header else first, stop, "table")
            first, place, cells = start, stop, own
            found = separator.search(text, stop)
