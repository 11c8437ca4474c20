"""Checks arithmetic exactly. Text is parsed and walked, and never run."""

import ast
import operator
import re
import unicodedata
from collections.abc import Callable, Mapping
from contextlib import suppress
from fractions import Fraction
from itertools import pairwise

_MOST_CHARS, _MOST_BITS, _HIGHEST_POWER = 200, 400, 64
_OPERATORS: dict[type, Callable[[Fraction, Fraction], Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
}
_SIGNS = {"×": "*", "÷": "/", "−": "-", "^": "**", r"\times": "*", r"\div": "/", r"\cdot": "*"}
_NUMBER = re.compile(r"(?:(?<![\d)])-)?\d{1,60}(?:\.\d{1,60})?(?:/[1-9]\d{0,60})?")
_SUMS = re.compile(r"[\dA-Za-z_.+\-*/()=%!√|\\{}又余 ]+")
_PLAIN = re.compile(r"[\d.+\-*/() ]+")
_IS_A_SUM = re.compile(r"[\d)] *[-+*/]")
_REWRITES = (
    (r"(?m)^ *(?:[-*+]|\d+[.)]|\(\d+\)) +(?![-+*/×÷=])", ""),  # a list's markers
    (r"\\[()]", "\n"),  # TeX's delimiters
    (r"(?<![\d)])\*\*|\*\*(?![\d(])", ""),  # bold type
    (r"(?<=\d),(?=\d{3}(?!\d))", ""),
    (r"\\d?frac\{(\d+)\}\{(\d+)\}", r"\1/\2"),
    (r"(÷|\\div) *(\d+/\d+)", r"\1(\2)"),
)


def value_of(expression: str, numbers: Mapping[str, int] | None = None) -> Fraction:
    """Raises ValueError for all but numbers, `numbers`, brackets and + - * / // % **."""

    def walk(node: ast.expr) -> Fraction:
        match node:
            case ast.Constant(value=int() | float() as number):
                return Fraction(str(number))
            case ast.Name(id=name) if numbers and name in numbers:
                return Fraction(numbers[name])
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -walk(operand)
            case ast.BinOp(left=left, op=sign, right=right) if type(sign) in _OPERATORS:
                a, b = walk(left), walk(right)
                if isinstance(sign, ast.Pow) and (b.denominator != 1 or abs(b) > _HIGHEST_POWER):
                    raise ValueError("a power must be a whole number up to 64")
                result = Fraction(_OPERATORS[type(sign)](a, b))
                if max(abs(result.numerator), result.denominator).bit_length() > _MOST_BITS:
                    raise ValueError("it is too large")
                return result
        raise ValueError(f"{ast.unparse(node)} is neither a number nor arithmetic")

    if len(expression) > _MOST_CHARS:
        raise ValueError(f"it is longer than {_MOST_CHARS} characters")
    try:
        return walk(ast.parse(expression.strip(), mode="eval").body)
    except (SyntaxError, ZeroDivisionError, RecursionError) as error:
        raise ValueError(str(error)) from None


def ends_with(reply: str, answer: Fraction) -> bool:
    """Whether the last number in it is the answer."""
    numbers = _NUMBER.findall(_plain(reply))
    return bool(numbers) and _agrees(numbers[-1], answer)


def checked_equations(reply: str) -> list[bool]:
    """Whether each equation of plain numbers holds. One that may mean more is passed over."""
    found = []
    for stretch in _SUMS.findall(_plain(reply)):
        for left, right in pairwise(side[: 2 * _MOST_CHARS] for side in stretch.split("=")):
            left = re.sub(r"^.*(?<![A-Za-z])(?!of )[A-Za-z]{2,} ", "", left).strip()
            right = re.split(r"\.(?![\d.])| \(?(?!rem)[A-Za-z]{2}", right)[0].strip()
            if _PLAIN.fullmatch(left) and _PLAIN.fullmatch(right):
                sum_, result = (left, right) if _IS_A_SUM.search(left) else (right, left)
                with suppress(ValueError):
                    found += [_agrees(result, value_of(sum_))] * bool(_IS_A_SUM.search(sum_))
    return found


def _agrees(written: str, exact: Fraction) -> bool:
    """A number with decimals may have been rounded."""
    decimals = re.fullmatch(r"-?\d+\.(\d+)", written)
    stated = (
        Fraction(written)
        if _NUMBER.fullmatch(written) and not ("." in written and "/" in written)
        else value_of(written)
    )
    return abs(stated - exact) <= (Fraction(1, 2 * 10 ** len(decimals[1])) if decimals else 0)


def _plain(text: str) -> str:
    text = re.sub("[⁰¹²³⁴-⁹]+", r"^\g<0>", text)
    text = unicodedata.normalize("NFKC", text).replace("[", "(").replace("]", ")")
    for pattern, plain in _REWRITES:
        text = re.sub(pattern, plain, text)
    for sign, ours in _SIGNS.items():
        text = text.replace(sign, ours)
    return text
