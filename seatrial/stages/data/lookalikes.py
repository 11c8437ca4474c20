"""Characters that look or read alike, and the one form in which texts are compared."""

import re
import unicodedata
from functools import cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray

# U+2E80 to U+2EF3 in order. Unicode's normal forms map only two of them.
_SUPPLEMENT = (
    "冫厂乛乚乙亻冂几刀刂卜㔾小小兀尣尢尣巳幺彑彐忄心扌攵\u2e9a旡日月歺母"
    "民氵氺灬爫爫丬牛犭王疋目示礻竹糹纟罓罒㓁㓁网羊羊羊耂肀聿肉臼艹艹"
    "艹虎衤覀西见角角讠贝足车辶辶辶阝钅長镸长门阜阝雨青韦页风飞食食飠"
    "饣首马骨鬼鱼鸟卤麦黄黾斉齐歯齿竜龙龜亀龟"
)
RADICALS = {
    **{chr(0x2E80 + place): usual for place, usual in enumerate(_SUPPLEMENT)},
    **{chr(code): unicodedata.normalize("NFKC", chr(code)) for code in range(0x2F00, 0x2FD6)},
    # Their normal forms are old shapes, which no PDF of today's Chinese means.
    "\u2f3e": "户",
    "\u2fad": "青",
}
"""The character that each radical stands for, since PDFs' fonts give both one glyph."""

_HOMOGLYPHS = dict(
    zip(
        "аеорсухіјѕԁһԛԝӏвкмнт" + "αβεικνορτυχϲϳΖΗΜΝΥ" + "ıɡɑ" + "著妳祂牠〇",
        "aeopcyxijsdhqwlbkmht" + "abeikvoptuxcjzhmny" + "iga" + "着你他它零",
        strict=True,
    )
)
# Variation selectors, fillers and the blank of Braille, which Unicode does not class as formats.
_BLANKS = re.compile("[\u034f\u115f\u1160\u180b-\u180d\u2800\u3164\ufe00-\ufe0f\uffa0]")
_MARKS = re.compile(r"([^\w\s]{128})")
_ALPHABETS = (
    *((0x41, 0x5B), (0x80, 0x3400), (0xF900, 0x10000)),
    *((0x1D400, 0x1D800), (0x1F100, 0x1F200), (0x2F800, 0x2FA1E)),
)
_HAN = range(0x3400, 0xA000)
_TAGS = range(0xE0000, 0xE01F0)
# In the table, for a character that does not become exactly one other.
_IRREGULAR = 0xFFFF
_CHARS_AT_ONCE = 2**16


def folded(text: str) -> str:
    """In lower case and simplified script, with look-alikes made one and nothing invisible.

    It is only for comparing. Superscripts and fractions stay, since 10³ is not 103.
    """
    if text.isascii():
        return text.lower()
    starts = range(0, len(text), _CHARS_AT_ONCE)
    return "".join([_folded(text[start : start + _CHARS_AT_ONCE]) for start in starts])


def _folded(text: str) -> str:
    table, forms = _tables()
    codes = table.take(np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4"))
    if chr(_IRREGULAR) not in (result := codes.tobytes().decode("utf-32-le")):
        return result
    return normal_form("NFC", text).translate(forms)


@cache
def _tables() -> tuple[NDArray[np.uint32], dict[int, str]]:
    """What each character becomes: as an array, which is fast, and in full."""
    from opencc import OpenCC

    han = [*map(chr, _HAN)]
    # One at a time, so that a character's form does not depend on its neighbours.
    simple = dict(zip(han, OpenCC("t2s").convert("\n".join(han)).split("\n"), strict=True))

    def form_of(char: str) -> str:
        if unicodedata.category(char) == "Cf" or _BLANKS.match(char):
            return ""
        if not unicodedata.decomposition(char).startswith(("<super>", "<sub>", "<fraction>")):
            char = unicodedata.normalize("NFKC", RADICALS.get(char, char))
        lower = "".join(_HOMOGLYPHS.get(one, one) for one in char).lower()
        plain = (simple.get(one := simple.get(part, part), one) for part in lower)
        return "".join(_HOMOGLYPHS.get(one, one) for one in plain)

    chars = [chr(code) for bounds in _ALPHABETS for code in range(*bounds)]
    chars += [*_HOMOGLYPHS, *(char for char in han if simple[char] != char)]
    forms = {ord(char): form for char in chars if (form := form_of(char)) != char}
    forms |= dict.fromkeys([*_TAGS, *range(0xD800, 0xE000)], "")
    table = np.arange(0x110000, dtype="<u4")
    table[[*forms]] = [ord(form) if len(form) == 1 else _IRREGULAR for form in forms.values()]
    table[0x300:0x370] = _IRREGULAR  # accents, which must be joined to their letters first
    # Chinese prose is full of ellipses, which would send it the slow way.
    table[ord("…")], forms[ord("…")] = ord("."), "."
    return table, forms


def normal_form(form: Literal["NFC", "NFKC"], text: str) -> str:
    """Python sorts a run of accents in quadratic time, so one that no language has is cut."""
    if unicodedata.is_normalized(form, text):
        return text
    return "".join([unicodedata.normalize(form, part) for part in _MARKS.split(text)])
