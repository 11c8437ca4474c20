"""Reads an exam in C-Eval's layout: `SPLIT/SUBJECT_SPLIT.csv`, and `subject_mapping.json`."""

import json
import unicodedata
from pathlib import Path

from seatrial.core.errors import BadInput, suggest
from seatrial.core.exam import LETTERS, Letter, Question, Subject
from seatrial.core.tables import Row, read_table
from seatrial.core.text import read_text
from seatrial.stages.evaluate.spec import EvalSpec

_EXAMPLES_SPLIT = "dev"


def read_exam(folder: Path, spec: EvalSpec) -> list[Subject]:
    if not folder.is_dir():
        raise BadInput(f"eval.path={folder} is not a folder. Give C-Eval's, with dev/ and val/.")
    if spec.shots and spec.split.lower() == _EXAMPLES_SPLIT:
        raise BadInput("eval.split=dev would show the questions as examples. Set eval.shots=0.")
    files = _files_of(folder, spec.split)
    if not files:
        splits = [
            sub.name for sub in folder.iterdir() if sub.is_dir() and _files_of(folder, sub.name)
        ]
        fix = suggest(spec.split, splits) if splits else "Give the folder that holds dev/ and val/."
        raise BadInput(f"eval.path={folder} has no CSV files for eval.split={spec.split}. {fix}")
    names = _subject_names(folder / "subject_mapping.json")
    examples = _files_of(folder, _EXAMPLES_SPLIT)

    subjects = []
    for handle in dict.fromkeys(name.lower() for name in spec.subjects or files):
        if handle not in files:
            raise BadInput(f"eval.subjects: the exam has no {handle}. {suggest(handle, files)}")
        name, category = names.get(handle, (handle, None))
        subjects.append(
            Subject(
                handle=handle,
                name=name,
                category=category,
                examples=_examples(examples.get(handle), handle, spec.shots),
                questions=_questions(files[handle]),
            )
        )
    unanswered = [subject.handle for subject in subjects if not subject.questions[0].answer]
    if 0 < len(unanswered) < len(subjects):
        raise BadInput(
            f"{files[unanswered[0]]} has no answers, but other subjects do. "
            "Add its `answer` column, or leave it out with eval.subjects."
        )
    return subjects


def _files_of(folder: Path, split: str) -> dict[str, Path]:
    split = split.lower()
    return {
        file.stem.lower().removesuffix(f"_{split}"): file
        for sub in folder.iterdir()
        if sub.is_dir() and sub.name.lower() == split
        for file in sorted(sub.iterdir())
        if file.suffix.lower() == ".csv" and not file.name.startswith((".", "~$"))
    }


def _subject_names(path: Path) -> dict[str, tuple[str, str]]:
    if not path.exists():
        return {}
    try:
        mapping = json.loads(read_text(path))
        return {key.lower(): (str(name), str(kind)) for key, (_, name, kind) in mapping.items()}
    except (OSError, ValueError, TypeError, AttributeError, RecursionError):
        raise BadInput(
            f"{path} cannot be read. It should map each handle to "
            "[English name, Chinese name, category]."
        ) from None


def _examples(path: Path | None, handle: str, shots: int) -> list[Question]:
    solved = [shot for shot in _questions(path) if shot.answer] if path and shots else []
    if len(solved) < shots:
        raise BadInput(
            f"eval.shots={shots} needs as many answered examples of {handle} in dev/, "
            f"and there are {len(solved)}. Set eval.shots={len(solved)}."
        )
    return solved[:shots]


def _questions(path: Path) -> list[Question]:
    rows = read_table(path, ["question", *LETTERS])
    if not rows:
        raise BadInput(f"{path} has no questions. Add some, or remove the file.")
    answered = any(row.cells.get("answer", "").strip() for row in rows)
    questions: dict[str, Question] = {}
    for number, row in enumerate(rows):
        cells = row.cells
        if not cells["question"].strip():
            raise BadInput(f"{row.where} has no question. Fill it in, or remove the row.")
        if (key := cells.get("id", "").strip() or str(number)) in questions:
            raise BadInput(f"{row.where} repeats the id {key}. Give each question its own.")
        questions[key] = Question(
            id=key,
            text=cells["question"],
            options=(cells["a"], cells["b"], cells["c"], cells["d"]),
            answer=_answer(row) if answered else None,
        )
    return list(questions.values())


def _answer(row: Row) -> Letter:
    typed = row.cells["answer"]
    for letter in LETTERS:
        if unicodedata.normalize("NFKC", typed).strip().upper() == letter:
            return letter
    raise BadInput(f"{row.where} has the answer {typed!r}. It must be A, B, C or D.")
