from fractions import Fraction

import pytest

from seatrial.core.errors import BadInput
from seatrial.stages.posttrain.knowledge import (
    checked_equations,
    ends_with,
    instructions_of,
    value_of,
)


@pytest.mark.parametrize(
    ("reply", "checks"),
    [
        ("所以 ３ × (4 + 1) = 15，再算 15 ÷ 2 = 7.5。", [True, True]),
        ("Then we get 12 - 5 = 8.", [False]),
        (r"\frac{1}{3} + \frac{1}{6} = 2/6 + 1/6 = 1/2", [True, True]),
        ("1/3 = 0.33 and 2² = 4 and 1,000 + 1 = 1,001", [True, True, True]),
        ("2x + 3 = 7, x = 2, 5! = 120, 50% * 4 = 2", []),
        ("9**9**9**9 = 1, 1/0 = 3", []),
        ("2**3 = **8**", [True]),
        ("- 3 + 4 = 7\n1. 1/2 ÷ 1/4 = 2\n(2) 2×[3+4]-1=13\n* 2⁴ + 1 = 17", [True] * 4),
        (r"\(3 + 4 = 9\), \[ 3 + 4 = 9 \], 10 = 3 + 4, 3 + 4 = 9 (wrong)", [False] * 4),
        ("17 ÷ 5 = 3 余 2，15% of 200 + 1 = 31，1又1/2 + 1/2 = 2，7/2 = 3 remainder 1", []),
    ],
)
def test_equations_of_plain_numbers_are_checked(reply, checks):
    assert checked_equations(reply) == checks


def test_the_last_number_is_the_answer():
    assert ends_with("3-10 得 -7。", Fraction(-7))
    assert not ends_with("不是 12，是 13", Fraction(12))


@pytest.mark.parametrize("text", ["__import__('os')", "9**9**9", "a.b", "1/0", "(" * 150, "'1'"])
def test_nothing_but_arithmetic_is_worked_out(text):
    with pytest.raises(ValueError, match=r"neither|power|0|closed"):
        value_of(text)


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ("history: [Tang]", "history is no subject"),
        ("math: {x: {ask: a, answer: 'b+1'}}", "math/x: b is neither"),
        ("math: {x: {ask: a, numbers: {a: 3}}}", "math/x, numbers"),
        ("math: &a [*a]", "cannot be used"),
        ("math: []", "no knowledge points"),
        ("math: {x: {ask: '{c}?'}}", "gives no range for c"),
        ("math: {x: {aks: a, numbers: {a: [1, 2]}}}", "math/x, ask"),
        ("", "no knowledge points"),
    ],
)
def test_a_bad_tree_is_refused_with_its_place(tmp_path, tree, message):
    (file := tmp_path / "tree.yaml").write_text(tree)
    with pytest.raises(BadInput, match=message):
        instructions_of(str(file), 2, 0)
