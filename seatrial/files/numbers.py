"""Numbers as people type them into tables: 51,200 and 51 200, 930,9, 1.3B, 1.4万亿 and 1.5×10⁹."""

import math
import re
import unicodedata
from collections.abc import Iterable

from seatrial.core.errors import BadInput

_WORDS = {
    **dict.fromkeys(("k", "thousand", "thousands"), 1e3),
    **dict.fromkeys(("m", "mn", "million", "millions"), 1e6),
    **dict.fromkeys(("b", "g", "bn", "billion", "billions"), 1e9),
    **dict.fromkeys(("t", "tn", "trillion", "trillions"), 1e12),
}
# 兆 is a million in some places and a million million in others, so it is refused.
_CHINESE = {"十": 10, "百": 1e2, "千": 1e3, "万": 1e4, "萬": 1e4, "亿": 1e8, "億": 1e8}
_MULTIPLE = rf"(?:{'|'.join(_WORDS)}|(?=\w)[十百千]?[万萬]?[亿億]?)"
_POWER = r"(?:10|2)\^[+-]?\d{1,3}"
MAGNITUDE = re.compile(rf"{_MULTIPLE}|[×x*]? ?(?:{_POWER}|1e\d\d?)")
"""What a header may say that its numbers count in, such as `B`, `亿` or `×10^9`."""

_NUMBER = re.compile(
    rf"([+-]?[\d.,]+)(e[+-]?\d{{1,3}}|[×x*·]{_POWER})?({_MULTIPLE})?(?:个?(?:tokens?|params|参数))?"
)
_GROUPED = {
    ".": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(,\d{3})+)(\.\d*)?"),
    ",": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?"),
}
_LONGEST = 400
_SIGNS = str.maketrans("−–﹣", "---", "${}\u200b\ufeff")
# NFKC makes plain digits of these: 10⁹ would be 109, 1½ would be 11⁄2, and 2① would be 21.
_RAISED, _FRACTION = re.compile("[⁺⁻]?[⁰¹²³⁴-⁹]+"), re.compile(r"([+-]?)(\d*) ?([¼-¾⅐-⅞])")
_GAP = re.compile(r"(?<=\d)[\s_'’]+(?=\d{3}(?!\d))|(?<!\d)[\s_'’]+|[\s_'’]+(?![\d\s_'’])")


def decimal_mark_of(cells: Iterable[str]) -> str | None:
    """The one mark under which all of a table's numbers can be read, if only one will do."""
    digits = {found[1] for cell in cells if (found := _NUMBER.fullmatch(_bare(cell)))}
    readings = [{mark for mark, form in _GROUPED.items() if form.fullmatch(one)} for one in digits]
    possible = set(_GROUPED).intersection(*filter(None, readings))
    return possible.pop() if len(possible) == 1 else None


def parse_number(typed: str, column: str, decimal_mark: str | None, unit: str = "") -> float:
    """Where the table leaves the mark open, a point is decimal, and `1,234` is refused.

    `unit` is the header's `MAGNITUDE`. It applies to a number that names none of its own.
    """
    if part := _FRACTION.fullmatch(typed.strip().translate(_SIGNS)):
        whole = float(part[2] or 0) + unicodedata.numeric(part[3])
        return (-whole if part[1] == "-" else whole) * _factor(unit)
    found = _NUMBER.fullmatch(_bare(typed))
    if found and decimal_mark is None and "," in found[1]:
        marks = [mark for mark, form in _GROUPED.items() if form.fullmatch(found[1])]
        if len(marks) > 1:
            raise BadInput(
                "{} is {!r}, whose comma may be a decimal mark or not. Leave it out, or write a "
                "point.",
                column,
                typed,
            )
        decimal_mark = next(iter(marks), None)
    mark = decimal_mark or "."
    if not (found and _GROUPED[mark].fullmatch(found[1]) and any(map(str.isdigit, found[1]))):
        raise BadInput("{} is {!r}. Give a number.", column, typed)
    plain = found[1].replace("," if mark == "." else ".", "").replace(",", ".")
    power, multiple = found[2] or "", found[3] or unit
    value = float(plain + power) if power.startswith("e") else float(plain) * _factor(power)
    return float(f"{value * _factor(multiple):.15g}")


def _factor(magnitude: str) -> float:
    text = magnitude.lstrip("×x*· ")
    if text.startswith("2^"):
        return 2.0 ** int(text[2:])
    if text[:1].isdigit():
        return float(text.replace("10^", "1e"))
    return _WORDS.get(text) or math.prod(_CHINESE[sign] for sign in text)


def _bare(typed: str) -> str:
    """Spaces go only where they group thousands, so that `7 13` is no number."""
    if len(typed) > _LONGEST:
        return ""
    if not typed.isascii():
        typed = _RAISED.sub(r"^\g<0>", typed)
        if any(unicodedata.category(x) == "No" and not _RAISED.match(x) for x in typed):
            return ""
        typed = unicodedata.normalize("NFKC", typed)
    if "^" not in typed and "$" in typed:  # money, and not TeX
        return ""
    text = typed.lower().translate(_SIGNS).replace("**", "^")
    text = _GAP.sub("", text.replace("\\times", "×").replace("\\cdot", "×"))
    return re.sub(rf"^([+-]?)(?={_POWER})", r"\g<1>1×", text) if "^" in text else text


def is_number(typed: str) -> bool:
    return bool(re.fullmatch(r"[\d\s.,+%-]*", typed))
