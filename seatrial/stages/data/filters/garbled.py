"""Text that went through the wrong encoding before it reached us.

Private-use characters do not count: old books use them for rare glyphs.
"""

import re

from seatrial.stages.data.edits import chunks_of
from seatrial.stages.data.protected import CODE, prose_of

MAX_SHARE = 0.02
_DAMAGE = re.compile(
    "\ufffd"  # a decoder gave up
    "|锟斤拷|烫烫烫|屯屯屯"  # the replacement character, and unset memory, read as GBK
    "|[\xe4-\xe9][\xa1-\xbf\u0152-\u0192\u02c6\u02dc\u2013-\u2122]{2}"  # UTF-8 read as Windows-1252
    # GBK read as Windows-1252, but not a row of dots or dashes
    r"|([\xa1-\xfe])(?!\1{3})[\xa1-\xfe]{7,}"
)
_SIGNS = re.compile("[\ufffd锟烫屯\xa1-\xfe]")
_SAMPLE_CHARS, _LEAST_RECOVERED = 200, 8
_HAN = re.compile("[\u4e00-\u9fff]")


def rejects(text: str) -> bool:
    """Code that mends or tests encodings is full of such debris."""
    return _is_garbled(text) and _is_garbled(prose_of(text, (*CODE, "formula")))


def _is_garbled(text: str) -> bool:
    limit = MAX_SHARE * len(text)
    # A third of any debris is such signs, and they are quick to count.
    signs = sum(len(_SIGNS.findall(chunk)) for chunk in chunks_of(text))
    if 3 * signs > limit and sum(len(found[0]) for found in _DAMAGE.finditer(text)) > limit:
        return True
    return _is_utf8_read_as_gbk(text[:_SAMPLE_CHARS])


def _is_utf8_read_as_gbk(sample: str) -> bool:
    """Then the way back gives Chinese, where honest text gives almost none."""
    raw = sample.encode("gb18030", "ignore")
    recovered = len(_HAN.findall(raw.decode("utf-8", "ignore")))
    wide_bytes = len(raw) - len(sample.encode("ascii", "ignore"))
    return recovered >= _LEAST_RECOVERED and 3 * recovered > 0.7 * wide_bytes
