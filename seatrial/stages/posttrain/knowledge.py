"""A YAML tree of knowledge points, the instructions built from it, and checks of arithmetic."""

import ast
import operator
import random
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from importlib import resources
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import Field, ValidationError

from seatrial.core.errors import BadInput
from seatrial.core.messages import edited, message_of, tr
from seatrial.core.spec import OneOrMany, Spec, users_path
from seatrial.core.text import NotText, read_text
from seatrial.core.yaml_text import load_yaml

MAX_DEPTH, MAX_NODES, MAX_INSTRUCTIONS = 12, 20_000, 200_000
_SUBJECTS = {
    **dict.fromkeys(("mathematics", "maths", "math", "数学"), "mathematics"),
    **dict.fromkeys(("code", "programming", "代码", "编程"), "code"),
}
_WORDINGS = {
    ("mathematics", True): (
        "出一道关于{}的计算题，并写出解答过程。",
        "用一个带具体数字的例子讲解{}。",
        "出一道考查{}的应用题，列出算式并给出答案。",
        "学习{}时常犯什么错误？请举例并给出正确的算式。",
    ),
    ("mathematics", False): (
        "Set an exercise on {} and work it out.",
        "Explain {} with an example that has real numbers.",
        "Set a word problem on {}, and show the sum and its answer.",
        "What is a common mistake in {}? Show the right calculation.",
    ),
    ("code", True): (
        "用 Python 写一个函数，演示{}。",
        "用 Python 代码讲解{}，并说明它的时间复杂度。",
        "写一段用到{}的 Python 代码，并为它写两个测试。",
        "用 Python 写{}时容易出什么错？请给出正确的代码。",
    ),
    ("code", False): (
        "Write a Python function that shows {}.",
        "Explain {} with Python code, and give its time complexity.",
        "Write Python code that uses {}, with two tests.",
        "What goes wrong easily with {} in Python? Give correct code.",
    ),
}
_SLOT = re.compile(r"(?<![}^_])(?<!\\frac)(?<!\\sqrt)\{([^\W\d]\w*)\}")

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


class _Exercise(Spec):
    ask: Annotated[tuple[str, ...], Field(min_length=1), OneOrMany]
    numbers: dict[str, tuple[int, int]] = {}
    answer: str | None = None


@dataclass(frozen=True)
class Instruction:
    point: tuple[str, ...]
    """Its path in the tree."""
    subject: str
    text: str
    answer: Fraction | None = None


def tree_file(given: str) -> Path:
    shipped = Path(str(resources.files("seatrial.stages.posttrain"))) / "starter.yaml"
    return shipped if given == "starter" else users_path(given)


def instructions_of(given: str, each: int, seed: int) -> list[Instruction]:
    file, found = tree_file(given), list[Instruction]()
    try:
        if file.stat().st_size > 2**20:
            raise ValueError(tr("it is larger than 1 MiB"))
        tree = load_yaml(read_text(file), as_text=True)
        if not (isinstance(tree, dict) and tree):
            raise ValueError(tr("it has no knowledge points under `mathematics:` or `code:`"))
        for nodes, (path, leaf) in enumerate(_walk(tree, (), 0)):
            if nodes > MAX_NODES or len(found) > MAX_INSTRUCTIONS:
                raise ValueError(
                    tr("it gives over {:,} nodes or {:,} instructions", MAX_NODES, MAX_INSTRUCTIONS)
                )
            if leaf is not None:
                found += _built(path, leaf, each, random.Random(f"{seed}/{path}/{leaf}"))
        if not found:
            raise ValueError(tr("it has no knowledge points"))
    except (OSError, NotText, yaml.YAMLError, RecursionError, ValueError) as error:
        reason = edited(message_of(error), lambda text: " ".join(text.split()))
        raise BadInput("posttrain.synthesis.tree={} cannot be used: {}.", given, reason) from None
    return found


def _walk(node: Any, path: tuple[str, ...], depth: int) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Every node, so that aliases count as often as they are used. Only leaves have a value."""
    if depth > MAX_DEPTH:
        raise ValueError(tr("it is nested more than {} deep", MAX_DEPTH))
    if isinstance(node, str):
        yield (*path, node) if node else path, ""
    elif isinstance(node, dict) and (
        "ask" in node or "answer" in node or isinstance(node.get("numbers"), dict)
    ):
        yield path, node
    else:
        yield path, None
        for name, child in node.items() if isinstance(node, dict) else [(None, x) for x in node]:
            yield from _walk(child, path if name is None else (*path, name), depth + 1)


def _built(path: tuple[str, ...], leaf: Any, each: int, draw: random.Random) -> list[Instruction]:
    if not (path and (subject := _SUBJECTS.get(path[0].lower()))):
        raise ValueError(
            tr("{} is no subject. Begin with `mathematics:` or `code:`", "/".join(path[:1]))
        )
    if not leaf:
        topic = path[-1] if len(path) < 3 else f"{path[-1]} ({path[-2]})"
        wordings = _WORDINGS[subject, not topic.isascii()]
        return [Instruction(path, subject, wordings[n % 4].format(topic)) for n in range(each)]
    try:
        exercise = _Exercise.model_validate(leaf)
        return [_drawn(path, subject, exercise, n, draw) for n in range(each)]
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{'/'.join(path)}, {first['loc'][0]}: {first['msg']}") from None
    except ValueError as error:
        raise ValueError(tr("{}: {}", "/".join(path), error)) from None


def _drawn(
    path: tuple[str, ...], subject: str, exercise: _Exercise, number: int, draw: random.Random
) -> Instruction:
    numbers = {name: draw.randint(*sorted(ends)) for name, ends in exercise.numbers.items()}
    wording = exercise.ask[number % len(exercise.ask)]
    if subject == "mathematics" and (unknown := {*_SLOT.findall(wording)} - numbers.keys()):
        raise ValueError(tr("`numbers` gives no range for {}", min(unknown)))
    text = _SLOT.sub(lambda slot: str(numbers.get(slot[1], slot[0])), wording)
    return Instruction(
        path, subject, text, value_of(exercise.answer, numbers) if exercise.answer else None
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
                    raise ValueError(tr("a power must be a whole number up to 64"))
                result = Fraction(_OPERATORS[type(sign)](a, b))
                if max(abs(result.numerator), result.denominator).bit_length() > _MOST_BITS:
                    raise ValueError(tr("it is too large"))
                return result
        raise ValueError(tr("{} is neither a number nor arithmetic", ast.unparse(node)))

    if len(expression) > _MOST_CHARS:
        raise ValueError(tr("it is longer than {} characters", _MOST_CHARS))
    try:
        return walk(ast.parse(expression.strip(), mode="eval").body)
    except (SyntaxError, ZeroDivisionError, RecursionError) as error:
        raise ValueError(message_of(error)) from None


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
