"""Masks phone numbers, identity numbers and e-mail addresses.

Much else has their form: constants, decimals, timestamps, matrix products and logins. So each
match is judged by the words beside it, and by whether it stands in prose, code or a table.
"""

import re
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from seatrial.stages.data.edits import Edits
from seatrial.stages.data.protected import CODE, Block, blocks_of

_CHARS_AROUND, _HEADER_CHARS = 200, 4000

# A quick first look, since few texts have any.
_DIGITS = re.compile(r"[0-9][0-9 )）-]{9,}")
# Not a part of a longer number, a name or a hash.
_ALONE = r"(?<![0-9_])(?<![0-9][A-Za-z-])"
_ENDS = r"(?![0-9A-Za-z_]|\.[0-9]|-[0-9a-f]{4}[0-9a-f-])"
_ID_NUMBER = (
    r"(?:1[1-5]|2[1-3]|3[1-7]|4[1-6]|5[0-4]|6[1-5]|71|8[1-3])[0-9]{4}[ -]?(?:19|20)[0-9]{2}[ -]?"
    r"(?:0[1-9]|1[0-2])(?:0[1-9]|[12][0-9]|3[01])[ -]?[0-9]{3}[0-9Xx]"
)
_PHONE = (
    r"(?:(?:\+|00)?86[ -]?)?1(?:[35-9][0-9]|4[5-9])(?:[0-9]{8}|[ -][0-9]{4}[ -][0-9]{4})"
    r"|(?:0[1-9][0-9]{1,2}-|[(（]0[1-9][0-9]{1,2}[)）] ?)[2-9][0-9]{2,3}[ -]?[0-9]{4}"
)
_NUMBER = re.compile(
    rf"(?=[0-9+(（]){_ALONE}(?:(?P<id_number>{_ID_NUMBER})|(?P<phone>{_PHONE})){_ENDS}"
)
_EMAIL = re.compile(
    r"(?:(?<![A-Za-z0-9\\])|(?<=\\[nrt]))(?P<email>[A-Za-z0-9][A-Za-z0-9._%+-]{0,63}@"
    r"(?:[A-Za-z0-9-]{1,63}\.){1,8}[A-Za-z]{2,24})(?![A-Za-z_]|\.[A-Za-z])"
)

_PHONE_WORDS = (
    "电话|電話|手机|手機|联系|聯[繫系絡]|联络|热线|熱線|致电|拨打|撥打|座机|传真|傳真|微信|号码|號碼"
    "|phone|mobile|contact|whatsapp|(?<![a-z])(?:tel|fax|cell|call|vx|wx|sms)(?![a-z])"
    "|(?:user(?:name)?|account|login|[账帐]号|用户名)(?=.?[=:：])"
)
_ID_WORDS = "身份[证證]|身分證|证件|證件|id.?(?:card|no|num)|identity|sfz"
_WORDS = {"phone": _PHONE_WORDS, "id_number": _ID_WORDS, "email": "mail|author|contact|maintainer"}
_NAMED = {kind: re.compile(words, re.IGNORECASE) for kind, words in _WORDS.items()}
_OF_A_PERSON = re.compile(
    r"备注|[账帐]号|用户名|^\W*(?:号|user|login|notes?|remarks?)\W*$", re.IGNORECASE
)
_BETWEEN = r"(?:.?(?:number|num|no|me at|us at)|[^a-z0-9，。,;；]){0,8}$"
_CUES = {
    kind: re.compile(f"(?:{words}){_BETWEEN}", re.IGNORECASE) for kind, words in _WORDS.items()
}
_POINT = re.compile(r"(?<![0-9.])[1-9]\.$")
_QUANTITY_BEFORE = re.compile(
    r"(?:(?:时间戳|编号|单号|序列号|流水号|条码|种子|常[数量]|[质素整]数|等于|大约|约为|共计?|[合总]计|达到|[高多]达"
    r"|人口|金额|总[额数量值]|结果|[和积商差]是|isbn|issn|doi|timestamp|epoch|seed|prime|constant|total"
    r"|population|size|\bcount|order|equals|\bint|(?:big|parse)int|integer|long|decimal|float)"
    r"(?:[^\w，。,]|[是为]|is|of){0,4}"
    r"|(?:收入|营收|利润|资产|负债|成本|余额|市值|revenue|profit|assets)(?:[ :：是为]|[0-9.]+ )*"
    r"|[=×÷^≈≤≥¥￥$€£] ?|[0-9a-z)] ?\*\*? ?|[0-9a-z)] (?:[-+/<>%]|//) |[0-9][+.])$",
    re.IGNORECASE,
)
_QUANTITY_AFTER = re.compile(
    r" ?(?:[=×÷^≈≤≥%]|[+*] ?[0-9]|[-/] [0-9]|[万亿美欧日]元|[亿吨]|字节"
    r"|[毫微纳]秒|[千公][米里克斤]|[平立]方|是[质素偶奇]数"
    # A unit, unless it starts a longer word.
    r"|(?!人[事工员才力民]|年[龄级薪]|元[旦宵件]|米[粉线业]|个[人体]|次[日卧]|股[东份]|秒[回杀]|万[达科分一])"
    r"[元万个米次股秒人年]"
    r"|(?:[kmgt]?(?:b|hz|m|g|w)|[mnµ]s|bytes|bits|tokens|parameters"
    r"|years|seconds|people|dollars|usd|rmb|flops)(?![a-z]))",
    re.IGNORECASE,
)
_IN_A_LINK = re.compile(r"://[!-~]*$")
# Not the end of a date or a time.
_NUMBER_BEFORE = re.compile(r"(?<![0-9][-/:])\b[0-9]{1,9} $")
_NUMBER_AFTER = re.compile(r" [0-9]{1,9}\b")
_PHONE_BEFORE = re.compile(rf"(?<![0-9])(?:{_PHONE})(?: | / )$")
_PHONE_AFTER = re.compile(rf"(?: | / )(?:{_PHONE})(?![0-9])")
_NAME_BEFORE = re.compile(r"\s*(?:[A-Z][a-z]+,?\s+){1,3}")

_DOMAIN = re.compile(
    r"\.(?:(?!js|ts|py|sh|rb|md|so|gz)[a-z]{2}|[A-Z]{2}|(?i:com|org|net|edu|gov|mil|int|info|biz|name"
    r"|pro|dev|app|xyz|top|vip|club|site|online|tech|cloud|email|mobi|asia|wang|shop|store|ltd|group"
    r"|link|live|work|team|space|blog|ninja|fun|ren|xin|icu|studio|global|company|eus|cat"
    r"|agency|health|media|museum|law|consulting|solutions|services|systems|network|digital|world"
    r"|academy|school|university|institute|center|design|news|coop|aero|travel|capital|software))$"
)
_SURE_DOMAIN = re.compile(r"\.(?:com|org|edu|gov|cn)$")
_NO_MAILBOX = re.compile(r"^(?:git|hg|svn)@|@(?:self|this|np|torch|tf|[0-9]x)\.")
_LOGIN_BEFORE = re.compile(
    r"://[^\s/?]*$|\b(?:ssh|scp|sftp|rsync|mosh|ssh-copy-id) (?!(?:[a-z]+,? ){2})[ -~]*$"
)
_CALL = re.compile(r"\([ -~]")
_LOGIN_AFTER = re.compile(r":[~/\w.]", re.ASCII)

# Python divides by `//`, and C defines by `#`, so neither always starts a comment.
_STRING_OR_COMMENT = re.compile(
    r"""(\"{3}|'{3}).*?(?:\1|\Z)|/\*[\s*!].*?(?:\*/|\Z)|<!--.*?(?:-->|\Z)"""
    r"""|(?:#(?![a-z\[{])|(?:^|[;{},])[ \t]{0,80}//|^[ \t]{0,80}(?:--|%|\*) )[^\n]*"""
    r"""|(?<!\\)(?:"(?:[^"\\\n]|\\.){0,2000}"|'(?:[^'\\\n]|\\.){0,2000}')""",
    re.DOTALL | re.MULTILINE,
)
_MARKUP = re.compile(r"</\w+>|<\w+ [\w:-]+=|/>|^\s*<\w+>")
_SETTING = re.compile(r"(?:- )?[\w -]+: +")
_HAN = re.compile("[\u3400-\u9fff]")
# Where a mark would be a syntax error, a detail gives way to one of its own form that is nobody's.
_STAND_INS = {"phone": "1" + "0" * 10, "id_number": "1" + "0" * 17, "email": "name@example.com"}


@dataclass(frozen=True)
class _Match:
    kind: str
    text: str
    start: int
    before: str
    after: str
    """The rest of its line, as far as it matters."""

    @property
    def mark(self) -> str:
        return f"<{self.kind.upper()}>"

    @property
    def is_named(self) -> bool:
        """An identity number's check digit says as much as a word before it."""
        return _has_check_digit(self.text) or bool(_CUES[self.kind].search(self.before[-40:]))


def masked(text: str, kinds: Collection[str], edits: Edits, source: str = "") -> str:
    if "email" in kinds and "@" in text:
        text = _masked(text, _addresses(text), kinds, edits, source)
    return _masked(text, _numbers(text), kinds, edits, source) if kinds else text


def masked_excerpt(text: str, kinds: Collection[str]) -> str:
    """It may lack the heading or word that a number is judged by, so none is spared."""

    def mark(found: re.Match[str]) -> str:
        return f"<{found.lastgroup}>".upper() if found.lastgroup in kinds else found[0]

    return _NUMBER.sub(mark, masked(text, kinds, Edits()))


def _numbers(text: str) -> Iterator[re.Match[str]]:
    for run in _DIGITS.finditer(text):
        # With a bracket before it, and enough after it to see how it ends.
        near = _NUMBER.finditer(text, max(0, run.start() - 1), run.end() + 8)
        yield from (found for found in near if found.start() < run.end())


def _addresses(text: str) -> Iterator[re.Match[str]]:
    """The pattern is tried only near an `@`, since it would start at every word."""
    place, at = 0, text.find("@")
    while at >= 0:
        if match := _EMAIL.search(text, max(place, at - 64), at + 300):
            yield match
        place = match.end() if match else at + 1
        at = text.find("@", place)


def _masked(
    text: str, matches: Iterable[re.Match[str]], kinds: Collection[str], edits: Edits, source: str
) -> str:
    judge, parts, place = None, list[str](), 0
    for found in (one for one in matches if one.lastgroup in kinds):
        judge = judge or _Judge(text, source)
        start, stop = found.span()
        before = text[max(0, start - _CHARS_AROUND) : start].rpartition("\n")[2]
        after = text[stop : stop + _CHARS_AROUND].partition("\n")[0]
        match = _Match(str(found.lastgroup), found[0], start, before, after)
        if (mask := judge.mask_for(match)) not in (None, match.text):
            # Only what is on its left, which has its own masks by now.
            left = text[max(place, start - len(before)) : start]
            edits.note(match.kind, f"{left}{mask}", len(left))
            parts += text[place:start], str(mask)
            place = stop
    return "".join([*parts, text[place:]])


class _Judge:
    """It is asked in the text's order, so code is scanned once."""

    def __init__(self, text: str, source: str) -> None:
        self._text, self._blocks = text, blocks_of(text, source)
        self._starts = [block.start for block in self._blocks]
        self._quoted = (0, 0)

    def mask_for(self, match: _Match) -> str | None:
        if match.kind == "email" and not _is_address(match):
            return None
        at = bisect_right(self._starts, match.start)
        block = self._blocks[at - 1] if at and match.start < self._blocks[at - 1].stop else None
        if block and block.kind in CODE:
            return _in_code(match, self._is_quoted(match.start, block))
        if match.before.count("`") % 2 and "`" in match.after:
            inline = match.before.rpartition("`")[2]
            if inline or not match.after.startswith("`"):
                return _in_code(match, inline.count('"') % 2 + inline.count("'") % 2 > 0)
        if match.kind == "email" or match.is_named:
            return match.mark
        near = self._text[max(0, match.start - 80) : match.start + 40]
        if _POINT.search(match.before[-3:]) and _NAMED[match.kind].search(near):
            return match.mark  # an item of a numbered list, and no decimal
        if _is_in_formula(match, block):
            return None
        if (
            block
            and block.kind == "table"
            and (verdict := self._by_column(match, block)) is not None
        ):
            return match.mark if verdict else None
        return None if _is_quantity(match) else match.mark

    def _is_quoted(self, place: int, block: Block) -> bool:
        while self._quoted[1] <= place:
            found = _STRING_OR_COMMENT.search(
                self._text, max(self._quoted[1], block.start), block.stop
            )
            self._quoted = found.span() if found else (block.stop, block.stop)
        return self._quoted[0] <= place

    def _by_column(self, match: _Match, block: Block) -> bool | None:
        """A number that fills its cell is what its column's heading says. None: it is not so."""
        line = match.before + match.text + match.after
        separator = next((mark for mark in "|\t," if mark in line), None)
        cells = line.split(separator)
        column = len(f"{match.before}0".split(separator)) - 1
        is_all_numbers = not any(map(str.isalpha, line)) and match.text.replace(" ", "").isdigit()
        fallback = False if is_all_numbers else None
        if separator is None or not match.text.isdigit():
            return fallback
        if cells[column].strip(' *"-') != match.text:
            return None
        top = self._text[block.start : min(block.stop, block.start + _HEADER_CHARS)]
        header = next((row for row in top.split("\n") if separator in row), "").split(separator)
        if column >= len(header) or len(match.before) == _CHARS_AROUND:
            return bool(_NAMED[match.kind].search("".join(header)))
        heading = header[column]
        if _NAMED[match.kind].search(heading) or _OF_A_PERSON.search(heading):
            return True
        return False if any(map(str.isalpha, heading)) else fallback


def _is_in_formula(match: _Match, block: Block | None) -> bool:
    if match.after.partition("$")[2][:1].isdigit():  # between two prices
        return False
    is_inline = any(
        match.before.count(opener) % 2 and closer in match.after
        for opener, closer in (("$", "$"), ("\\(", "\\)"))
    )
    return is_inline or bool(
        block and block.kind == "formula" and not _HAN.search(match.before[-2:])
    )


def _in_code(match: _Match, is_quoted: bool) -> str | None:
    line = match.before + match.after
    is_sentence = _HAN.search(match.before[-8:]) and not match.before.rstrip().endswith(("=", "("))
    is_setting = _SETTING.fullmatch(match.before) and not match.after
    is_listed = _NAME_BEFORE.fullmatch(match.before)  # an indented list of people
    if is_quoted or is_sentence or is_listed or _MARKUP.search(line):
        if match.kind != "email" and not match.is_named and _is_quantity(match):
            return None
        return _STAND_INS[match.kind] if _MARKUP.search(line) else match.mark
    if match.is_named or (match.kind == "email" and _SURE_DOMAIN.search(match.text)):
        return match.mark if is_setting else _STAND_INS[match.kind]
    return None


def _is_quantity(match: _Match) -> bool:
    is_listed = _PHONE_BEFORE.search(match.before[-24:]) or _PHONE_AFTER.match(match.after)
    if is_listed and "=" not in match.before + match.after:
        return bool(_QUANTITY_BEFORE.search(match.before[-40:].rstrip("/ ") + " "))
    if match.text.replace(" ", "").isdigit() and " " in match.text:
        return bool(_NUMBER_BEFORE.search(match.before) or _NUMBER_AFTER.match(match.after))
    return match.text.isdigit() and bool(
        _QUANTITY_BEFORE.search(match.before[-24:])
        or _QUANTITY_AFTER.match(match.after)
        or _IN_A_LINK.search(match.before)
    )


def _is_address(match: _Match) -> bool:
    return bool(_DOMAIN.search(match.text)) and not (
        _NO_MAILBOX.search(match.text)
        or _LOGIN_BEFORE.search(match.before)
        or _LOGIN_AFTER.match(match.after)
        or (_CALL.match(match.after) and not _SURE_DOMAIN.search(match.text))
    )


def _has_check_digit(number: str) -> bool:
    """Whether it is an identity number by ISO 7064's MOD 11-2."""
    if len(number) != 18 or not number[:17].isdigit():
        return False
    digits = ("0123456789X".find(digit) for digit in reversed(number.upper()))
    return sum(digit << power for power, digit in enumerate(digits)) % 11 == 1
