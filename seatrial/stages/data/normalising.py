"""Unicode normalisation, white space and boilerplate. Code keeps its characters and its layout.

NFKC is not used: it turns 10³ into 103, and Chinese punctuation into ASCII.
"""

import re
import unicodedata
from bisect import bisect_right
from collections.abc import Iterator

from ahocorasick_rs import AhoCorasick

from seatrial.stages.data.edits import Edits, chunks_of
from seatrial.stages.data.lookalikes import RADICALS, folded, normal_form
from seatrial.stages.data.protected import CODE, blocks_of, rewritten


def _compatible(*ranges: str) -> dict[str, str]:
    chars = (chr(code) for ends in ranges for code in range(ord(ends[0]), ord(ends[1]) + 1))
    return {char: unicodedata.normalize("NFKC", char) for char in chars}


_CHARACTERS = {
    "full_width": _compatible("０９", "ＡＺ", "ａｚ"),
    "radicals": RADICALS,
    "ligatures": _compatible("ﬀﬆ"),
    "odd_spaces": {**dict.fromkeys("\f\v\x85\u2028\u2029", "\n"), "\xa0": " "},
}
_REPLACEMENTS = {
    char: (kind, usual) for kind, chars in _CHARACTERS.items() for char, usual in chars.items()
}
# No compiler takes these, and no file can hold half of a surrogate pair.
_BROKEN = "\x00\ud800-\udfff"
# Controls, the soft hyphen, zero-width spaces and byte-order marks.
_INVISIBLE = f"{_BROKEN}\x01-\x08\x0e-\x1f\x7f-\x84\x86-\x9f\xad\u200b\u2060\ufeff"
_COLOUR = r"(?:(?<=\x1b)\[[0-9;]*m)?"
_IN_PROSE = re.compile(f"[{_INVISIBLE}{''.join(_REPLACEMENTS)}]{_COLOUR}")
# Code that was copied from a page or a PDF has these by accident.
_IN_CODE = re.compile(
    f"[{_BROKEN}\x1b\xa0\u200b\ufeff{''.join(RADICALS)}]{_COLOUR}(?<![\"'].(?=[\"']))|[{_BROKEN}]"
)
_IN_SOURCE = re.compile(f"[{_BROKEN}]")
_BLANK_LINES = re.compile(r"\n\n\n+")

_LONGEST_LINE = 100
_LABELS = (
    "责任编辑|责编|上一篇|下一篇|分享到|当前位置|您的位置|您现在的位置|相关阅读|猜你喜欢|免责声明"
    "|友情链接|浏览次数|原标题"
)
_BUTTONS = (
    "返回首页|返回顶部|设为首页|加入收藏|打印本页|关闭窗口|网站地图|关于我们|联系我们|点击查看更多"
    "|阅读全文|阅读原文|扫码关注|上一页|下一页"
)
_NOTICES = "ICP备|ICP证|公网安备|ights Reserved|ights reserved|版权所有|转载请注明"
_TRADITIONAL = (
    "責任編輯|責編|當前位置|您現在的位置|相關閱讀|猜你喜歡|免責聲明|友情鏈接|瀏覽次數|原標題|返回首頁"
    "|返回頂部|設為首頁|打印本頁|關閉窗口|網站地圖|關於我們|聯繫我們|閱讀全文|閱讀原文|上一頁|下一頁"
    "|版權所有|轉載請註明"
)
_ANY = AhoCorasick("|".join([_LABELS, _BUTTONS, _NOTICES, _TRADITIONAL]).split("|"))
# It is matched with a line's folded form.
_LINE = re.compile(
    rf"^\W{{0,3}}(?:{_LABELS})\W{{0,2}}(?::|$)"
    rf"|^\W{{0,3}}(?:{_BUTTONS})\W{{0,3}}$|(?:{_BUTTONS})\W{{0,2}}[|·]|[|·]\W{{0,2}}(?:{_BUTTONS})"
    r"|icp[备证]\s*\d|公网安备\s*\d|all rights reserved|转载请注明(?:出处|来源)"
    r"|(?<![“「])版权所有\W{0,3}(?:$|©|\d{4}|[翻侵违盗未])|©.*版权所有"
)


def normalise(text: str, source: str = "", edits: Edits | None = None) -> str:
    edits = edits or Edits()
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    text = text.removeprefix("\ufeff")
    # Code is looked for only if something would change, which in most texts nothing would.
    if all(map(_is_normal, chunks_of(text))):
        return text.strip("\n")
    blocks = [block for block in blocks_of(text, source) if block.kind != "formula"]
    if blocks and blocks[0].kind == "source":
        return _replaced(text, _IN_SOURCE, edits).strip("\n")
    kinds = (block.kind for block in blocks)

    def in_block(block: str) -> str:
        if next(kinds) in CODE:
            return _replaced(block, _IN_CODE, edits)
        return _composed(_replaced(block, _IN_PROSE, edits), edits)  # its last cells may be empty

    return rewritten(text, blocks, lambda prose: _prose(prose, edits), in_block).strip("\n")


def _is_normal(text: str) -> bool:
    return (
        not _IN_PROSE.search(text)
        and _tidied(text) == text
        and unicodedata.is_normalized("NFC", text)
    )


def _prose(text: str, edits: Edits) -> str:
    if text in ("", "\n", "\n\n"):  # between two blocks
        return text
    text = _composed(_replaced(text, _IN_PROSE, edits), edits)
    # A very long line is cut anywhere, and a space at the cut is no trailing one.
    *parts, last = chunks_of(text)
    parts = [_tidied(part) if part.endswith("\n") else part for part in parts]
    tidy = "".join([*parts, _tidied(last)])
    if len(tidy := _BLANK_LINES.sub("\n\n", tidy) if parts else tidy) != len(text):
        edits.note_change("white_space", text, tidy)
    return tidy


def _tidied(text: str) -> str:
    text = "\n".join(map(str.rstrip, text.split("\n")))
    return _BLANK_LINES.sub("\n\n", text) if "\n\n\n" in text else text


def _composed(text: str, edits: Edits) -> str:
    if (composed := normal_form("NFC", text)) != text:
        edits.note_change("composed", text, composed)
    return composed


def _replaced(text: str, pattern: re.Pattern[str], edits: Edits) -> str:
    def usual(found: re.Match[str]) -> str:
        kind, char = _REPLACEMENTS.get(found[0], ("invisible", ""))
        edits.note(kind, found.string, found.start())
        return char

    if not pattern.search(text):
        return text
    return "".join([pattern.sub(usual, chunk) for chunk in chunks_of(text)])


def without_boilerplate(text: str, source: str = "", edits: Edits | None = None) -> str:
    """Drops navigation, credit and copyright lines. A sentence about such things stays."""
    if not _ANY.find_matches_as_strings(text) or not (lines := [*_boilerplate(text)]):
        return text
    blocks = blocks_of(text, source)
    starts, parts, place = [block.start for block in blocks], list[str](), 0
    for start, stop in lines:
        if (at := bisect_right(starts, start)) and start < blocks[at - 1].stop:
            continue
        if edits and not parts:
            edits.note("boilerplate", text[start:stop])
        parts.append(text[place:start])
        place = stop + 1
        if text.startswith("\n", place) and text.endswith("\n\n", 0, start):
            place += 1
    return "".join([*parts, text[place:]]).strip("\n")


def _boilerplate(text: str) -> Iterator[tuple[int, int]]:
    start = 0
    for chunk in chunks_of(text):
        is_hit = _ANY.find_matches_as_strings(chunk)
        for line in chunk.split("\n") if is_hit else [chunk]:
            bare = line.lstrip()
            is_likely = len(bare) <= _LONGEST_LINE and _ANY.find_matches_as_strings(bare)
            if is_likely and not bare.startswith("#") and _LINE.search(folded(bare)):
                yield start, start + len(line)
            start += len(line) + 1
        start -= 1
