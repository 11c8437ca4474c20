"""Too few letters to say anything. A five-character couplet passes."""

import re
from itertools import islice

MIN_LETTERS = 10
_LETTER = re.compile(r"[^\W_]")


def rejects(text: str) -> bool:
    return len(list(islice(_LETTER.finditer(text), MIN_LETTERS))) < MIN_LETTERS
