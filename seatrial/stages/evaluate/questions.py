"""The rows of an exam's table become questions."""

import unicodedata
from collections.abc import Iterable

from seatrial.core.errors import BadInput
from seatrial.core.exam import LETTERS, Letter, Question
from seatrial.core.tables import Row


def questions_of(rows: list[Row], explained: bool = False) -> list[Question]:
    answered = any(row.cells.get("answer", "").strip() for row in rows)
    questions: dict[str, Question] = {}
    for number, row in enumerate(rows):
        cells = row.cells
        if not cells.get("question", "").strip():
            raise BadInput(f"{row.where} has no question. Fill it in, or remove the row.")
        if "answer" in row.nested:
            raise BadInput(f"{row.where} has a list as its answer. Give one letter.")
        if (key := cells.get("id", "").strip() or str(number)) in questions:
            raise BadInput(f"{row.where} repeats the id {key}. Give each question its own.")
        a, b, c, d = _options(row)
        questions[key] = Question(
            id=key,
            text=cells["question"],
            options=(a, b, c, d),
            answer=_answer(row) if answered else None,
            explanation=cells.get("explanation") if explained else None,
        )
    return list(questions.values())


def _options(row: Row) -> Iterable[str]:
    listed = row.nested.get("choices") or row.nested.get("options")
    options = listed if isinstance(listed, list) else [row.cells.get(x.lower()) for x in LETTERS]
    if len(options) != len(LETTERS) or None in options or row.cells.get("e", "").strip():
        raise BadInput(f"{row.where} does not have four options. Give A, B, C and D, or `choices`.")
    return map(str, options)


def _answer(row: Row) -> Letter:
    typed = row.cells.get("answer", "")
    answer = unicodedata.normalize("NFKC", typed).strip().upper()
    for number, letter in enumerate(LETTERS):
        if answer == letter or (answer == str(number) and "choices" in row.nested):  # as on the hub
            return letter
    raise BadInput(f"{row.where} has the answer {typed!r}. It must be A, B, C or D.")
