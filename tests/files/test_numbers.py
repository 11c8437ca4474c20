import random
from contextlib import suppress

import pytest

from seatrial.core.errors import BadInput
from seatrial.files.numbers import MAGNITUDE, parse_number

TYPED = {
    **dict.fromkeys(["10⁹", "10^9", "10**9", "$10^{9}$", "1 billion", "1bn", "10亿", "１Ｂ"], 1e9),
    **dict.fromkeys(["1.5×10^9", "1.5 x 10⁹", "1.5*10**9", r"$1.5 \times 10^{9}$"], 1.5e9),
    **dict.fromkeys(["51,200.0", "51 200", "51\u202f200", "51'200", "51_200", "5.12万"], 51200),
    **dict.fromkeys(["−2.5", "–2.5", "-2½", "-25×10⁻¹"], -2.5),
    "1.4万亿": 1.4e12,
    "3千万": 3e7,
    "2百亿": 2e10,
    "7億": 7e8,
    "300B tokens": 3e11,
    "2^20": 1048576,
    "2¹⁰": 1024,
    "½": 0.5,
    "1 ¾": 1.75,
}


def test_a_number_is_read_as_its_writer_meant():
    assert {typed: parse_number(typed, "x", ".") for typed in TYPED} == TYPED


@pytest.mark.parametrize(
    "typed",
    [
        "7 13",
        "2.31¹",
        "2①",
        "1/2",
        "2 1/2",
        "45%",
        "1.5×109",
        "8x7B",
        "1万5",
        "3兆",
        "7-8B",
        "$5",
        "万",
    ],
)
def test_what_could_be_misread_is_refused(typed):
    with pytest.raises(BadInput, match="Give a number"):
        parse_number(typed, "x", ".")


def test_a_headers_unit_applies_unless_the_cell_has_its_own():
    for unit in ("b", "billions", "十亿", "×10^9", "1e9"):
        assert MAGNITUDE.fullmatch(unit)
        assert [parse_number(x, "x", ".", unit) for x in ("1.3", "350M")] == [1.3e9, 3.5e8]
    assert not any(map(MAGNITUDE.fullmatch, ("", "gb", "s", "val")))


def test_any_text_gives_a_number_or_a_message():
    chance, read = random.Random(0), []
    for _ in range(1500):
        typed = "".join(chance.choices([*"0129.,-e^×x ⁹⁻½万亿kb$", "10"], k=chance.randint(1, 6)))
        with suppress(BadInput):
            read.append(parse_number(typed, "x", None))
    assert len(read) > 50
    assert all(isinstance(one, float) for one in read)
