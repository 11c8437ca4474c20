"""Why a generated reply is dropped: wrong sums, broken code, or a likeness to an earlier one."""

import ast
import re
import textwrap
import warnings
from collections.abc import Sequence

from seatrial.stages.data.minhash import keys_of, marks_of
from seatrial.stages.posttrain.arithmetic import checked_equations, ends_with
from seatrial.stages.posttrain.knowledge import Instruction

_NEAR = 0.8
_FENCED = re.compile(r"^ *```([^\n`]*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)


def judged(instructions: Sequence[Instruction], replies: Sequence[str | None]) -> list[str | None]:
    """Why each is dropped, or None."""
    reasons = [_objection(*pair) for pair in zip(instructions, replies, strict=True)]
    first_with: dict[object, int] = {}
    marks = marks_of(
        [f"{one.text}\n{reply}" for one, reply in zip(instructions, replies, strict=True)]
    )
    for place, keys in enumerate(keys_of(marks, _NEAR).tolist()):
        if reasons[place]:
            continue
        # Two sums in one wording are no duplicates if their numbers differ.
        numbers = tuple(re.findall(r"\d+", instructions[place].text))
        earlier = {first_with.setdefault((numbers, key), place) for key in keys} - {place}
        likeness = [(marks[n]["signature"] == marks[place]["signature"]).mean() for n in earlier]
        is_solved = instructions[place].answer is not None
        is_asked_again = (
            is_solved and first_with.setdefault(instructions[place].text, place) != place
        )
        if is_asked_again or max(likeness, default=0) >= _NEAR:
            reasons[place] = "duplicate"
    return reasons


def _objection(instruction: Instruction, reply: str | None) -> str | None:
    if reply is None or not reply.strip():
        return "unfinished" if reply is None else "empty"
    if instruction.subject == "code":
        blocks = _FENCED.findall(reply)
        is_broken = any(
            kind.strip().lower() in ("python", "python3", "py") and not _parses(x)
            for kind, x in blocks
        )
        return "no_code" if not blocks else "syntax_error" if is_broken else None
    equations, answer = checked_equations(reply), instruction.answer
    if not all(equations) or (answer is not None and not ends_with(reply, answer)):
        return "wrong_arithmetic"
    return None if equations or answer is not None else "nothing_to_check"


def _parses(code: str) -> bool:
    """Parsing runs none of it."""
    try:
        with warnings.catch_warnings(action="ignore"):
            ast.parse(textwrap.dedent(code))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True
