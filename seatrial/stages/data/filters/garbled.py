"""Text that went through the wrong encoding before it reached us.

Private-use characters do not count: old books use them for rare glyphs.
"""

import re

MAX_SHARE = 0.02
_DAMAGE = re.compile(
    "\ufffd"  # a decoder gave up
    "|锟斤拷|烫烫烫|屯屯屯"  # the replacement character, and unset memory, read as GBK
    "|[\xe4-\xe9][\xa1-\xbf\u0152-\u0192\u02c6\u02dc\u2013-\u2122]{2}"  # UTF-8 read as Windows-1252
)


def rejects(text: str) -> bool:
    return sum(map(len, _DAMAGE.findall(text))) > MAX_SHARE * len(text)
