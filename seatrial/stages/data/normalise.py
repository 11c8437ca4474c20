"""Makes equal texts equal, and changes no meaning.

NFKC is not used: it turns 10³ into 103, and Chinese punctuation into ASCII.
"""

import re
import unicodedata

_FULL_WIDTH_OFFSET = ord("Ａ") - ord("A")
_FULL_WIDTH_ALPHANUMERIC = re.compile("[０-９Ａ-Ｚａ-ｚ]")
_LINE_END = re.compile("\r\n?|[\f\v\x85\u2028\u2029]")
# Controls, the soft hyphen, zero-width spaces, byte-order marks and halves of surrogate pairs.
_INVISIBLE = re.compile("[\x00-\x08\x0e-\x1f\x7f-\x9f\xad\u200b\u2060\ufeff\ud800-\udfff]")
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")
_BLANK_LINES = re.compile(r"\n{3,}")


def normalise(text: str) -> str:
    text = _INVISIBLE.sub("", _LINE_END.sub("\n", _COLOUR_CODE.sub("", text))).replace("\xa0", " ")
    text = _FULL_WIDTH_ALPHANUMERIC.sub(lambda wide: chr(ord(wide[0]) - _FULL_WIDTH_OFFSET), text)
    text = "\n".join(line.rstrip() for line in text.split("\n"))
    return unicodedata.normalize("NFC", _BLANK_LINES.sub("\n\n", text).strip("\n"))
