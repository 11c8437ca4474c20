"""Reads a multiple-choice exam: C-Eval, CMMLU, MMLU, or the user's own."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from seatrial.core.errors import BadInput, suggest
from seatrial.core.messages import ngettext, tr
from seatrial.core.text import read_text
from seatrial.evaluation import sources
from seatrial.evaluation.job import Question, Subject
from seatrial.evaluation.options import Draft, Fields, exam_columns
from seatrial.evaluation.questions import drafts_of, identity_of, questions_in
from seatrial.evaluation.sources import MAPPING_FILE, MAPPING_FILES, split_named, stem_of
from seatrial.evaluation.spec import EvalSpec
from seatrial.files.audit import Audit
from seatrial.files.tables import NoHeader, Row, read_table, table_suffix

_EXAMPLES_SPLIT = "dev"
# The fullest first, since a title or a row can have one of these words too.
_HEADERS = (["question", "A", "B"], ["question", "options"], ["question", "answer"], ["question"])
_MMLU_COLUMNS = ["question", "A", "B", "C", "D", "answer"]
_UNNAMED_SHEET = re.compile(r"(sheet|工作表|表)? ?\d*")
# The hub's folders for a data set that has no subjects.
_UNNAMED_FILE = ("data", "default", *sources.USUAL_SPLITS)

Tables = dict[str, list[list[Draft]]]
"""By subject, each table's questions."""


def read_exam(path: Path, spec: EvalSpec, audit: Audit | None = None) -> list[Subject]:
    """Reads an exam from a folder, or from one table."""
    audit, split = audit or Audit(spec.strict), split_named(spec.split)
    if spec.shots and split == _EXAMPLES_SPLIT:
        raise BadInput("eval.split=dev would show the questions as examples. Set eval.shots=0.")
    asked, solved = _files(path, split, audit)
    wanted = [name.lower() for name in spec.subjects or ()]
    # A file is not read unless its subject is wanted, or may be named in one of its columns.
    chosen = wanted if wanted and set(wanted) <= asked.keys() else asked
    tables = _tables({name: asked[name] for name in chosen}, split, spec, audit)
    examples, of_examples = Tables(), Audit(audit.strict)
    if spec.shots:
        files = {name: solved[name] for name in solved if name in chosen or name in tables}
        files = files or (solved if len(solved) == len(asked) == 1 else {})
        examples = _tables(files, _EXAMPLES_SPLIT, spec, of_examples)
        # A workbook may have a sheet for each split.
        books = {x: [f for f in asked[x] if table_suffix(f).startswith(".xls")] for x in chosen}
        examples = examples or _tables(books, _EXAMPLES_SPLIT, spec, of_examples, by_sheet=True)
    everything = [x for own in (*tables.values(), *examples.values()) for one in own for x in one]
    names = _subject_names(path, spec.name, audit)
    subjects = []
    for handle in dict.fromkeys(wanted or sorted(tables)):
        if handle not in tables:
            raise BadInput("eval.subjects: the exam has no {}. {}", handle, suggest(handle, tables))
        if not (questions := questions_in(tables[handle], everything, spec.answers_from, audit)):
            continue
        shots = questions_in(
            examples.get(handle, []), everything, spec.answers_from, of_examples, spec.cot
        )
        name, category = names.get(
            handle, (handle.replace("_", " ") if spec.name == "mmlu" else handle, None)
        )
        if not questions[0].answer and any(shot.several for shot in shots):
            questions = [one.model_copy(update={"several": True}) for one in questions]
        subjects.append(
            Subject(
                handle=handle,
                name=name,
                category=category,
                examples=_examples(shots, questions, handle, spec, audit),
                questions=questions[: spec.limit],
            )
        )
    audit.refuse_if_nothing_is_left(len(subjects))
    if not subjects:
        raise BadInput("{} has no questions. Add some, or remove the file.", path)
    sources.add_entries(of_examples, audit, of_examples=True)
    unanswered = [subject.handle for subject in subjects if not subject.questions[0].answer]
    if 0 < len(unanswered) < len(subjects):
        raise BadInput(
            "{} has no answer, but other subjects have theirs. Add its `answer` column, or leave "
            "it out with eval.subjects.",
            tables[unanswered[0]][0][0].row.where,
        )
    return subjects


@cache
def known_subjects(exam: str) -> dict[str, list[str]]:
    """Each handle's name, then any category, and `hard`. Copies on the hub have none of these."""
    text = (resources.files("seatrial.evaluation") / "subjects.yaml").read_text("utf-8")
    return yaml.safe_load(text).get(exam, {})


def _files(
    path: Path, split: str, audit: Audit
) -> tuple[dict[str, list[Path]], dict[str, list[Path]]]:
    """By subject: the questions' files, and the examples'."""
    if not path.is_dir():
        subject = stem_of(path).removesuffix(f"_{split}").removesuffix("_test")
        names = {subject, f"{subject}_{_EXAMPLES_SPLIT}", _EXAMPLES_SPLIT}
        beside = [*path.parent.iterdir(), *(path.parent.parent / _EXAMPLES_SPLIT).glob("*")]
        alike = [file for file in beside if file.suffix == path.suffix and file != path]
        return {subject: [path]}, {subject: [f for f in alike if stem_of(f) in names][:1]}
    files = sources.by_split(path, split, audit)
    if asked := files.get(split):
        for file in (file for own in files.get("", {}).values() for file in own):
            sources.note_aside(file, audit)
    elif not (asked := files.get("") if files.keys() <= {"", _EXAMPLES_SPLIT} else None):
        others = [name for name in files if name]
        fix = suggest(split, others) if others else tr("Give the folder that holds dev/ and val/.")
        raise BadInput(
            "eval.path={} has no CSV files or other tables for eval.split={}. {}", path, split, fix
        )
    return asked, files.get(_EXAMPLES_SPLIT, {})


def _tables(
    files: dict[str, list[Path]], split: str, spec: EvalSpec, audit: Audit, by_sheet: bool = False
) -> Tables:
    tables: Tables = defaultdict(list)
    for subject, paths in files.items():
        for path in sources.one_copy(paths, subject, audit):
            try:
                rows = _rows(path, spec, Audit() if by_sheet else audit)
            except BadInput as error:
                # Notes are saved as text too.
                if table_suffix(path) != ".txt" or len(files) == 1 or audit.strict:
                    raise
                sources.note_unread(error, audit)
                continue
            rows = [*_of_split(rows, split, by_sheet, audit)]
            is_filed = split_named(path.parent.name) in (split_named(spec.split), _EXAMPLES_SPLIT)
            has_sheets = not is_filed and len({row.sheet for row in rows}) > 1
            groups = defaultdict(list)
            for draft in drafts_of(rows, audit):
                own = "" if is_filed else _own_subject(draft.row, subject, has_sheets)
                groups[own or subject, draft.row.sheet].append(draft)
            for (handle, _), drafts in groups.items():
                tables[handle].append(drafts)
    return dict(tables)


def _rows(path: Path, spec: EvalSpec, audit: Audit) -> list[Row]:
    keeps_crlf = spec.protocol == "lm_eval"  # some of C-Eval's cells have it, and its prompts too
    tries = [(header, None) for header in _HEADERS[: 3 if spec.name == "mmlu" else None]]
    best: tuple[list[Row], Audit] | None = None
    errors = []
    for header, headless in [*tries, *[(_HEADERS[0], _MMLU_COLUMNS)] * (spec.name == "mmlu")]:
        own = Audit(audit.strict)
        try:
            rows = read_table(path, header, exam_columns(), headless, keeps_crlf, audit=own)
        except BadInput as error:
            errors.append(error)
            continue
        if not best or len(rows) > len(best[0]) or _is_wrapper(best[0]):
            best = rows, own
        # Another sheet may have another header, and so may the records inside an object.
        if "left_out/sheets" not in own.entries and not _is_wrapper(rows):
            break
    if not best:
        raise next((one for one in errors if not isinstance(one, NoHeader)), errors[0])
    if not best[0]:
        raise BadInput("{} has no questions. Add some, or remove the file.", path)
    sources.add_entries(best[1], audit)
    return best[0]


def _is_wrapper(rows: Sequence[Row]) -> bool:
    """One object that lists the questions, as GAOKAO's does under `example`."""
    if len(rows) != 1 or "question" in rows[0].cells:
        return False
    return any(
        isinstance(x, list) and x and isinstance(x[0], dict) for x in rows[0].nested.values()
    )


def _of_split(rows: Sequence[Row], split: str, by_sheet: bool, audit: Audit) -> Iterator[Row]:
    """A `split` column or a sheet's name tells the splits apart, if one is the split wanted."""
    names = [split_named(row.cells.get("split", "").strip() or row.sheet) for row in rows]
    is_named = split in names
    for row, name in zip(rows, names, strict=True):
        if name == split or not (by_sheet or (is_named and name in sources.USUAL_SPLITS)):
            yield row
        elif "split" in row.cells and not by_sheet:
            audit.note("left_out", "other_splits", tr("rows of another split"), row.where)


def _own_subject(row: Row, of_file: str, has_sheets: bool) -> str:
    fields, sheet = Fields(row, set()), row.sheet.strip().lower()
    is_named = has_sheets and not _UNNAMED_SHEET.fullmatch(sheet)
    names = [fields.name_of("subject"), of_file in _UNNAMED_FILE and fields.name_of("category")]
    given = next((row.cells[name] for name in names if name and name in row.cells), "")
    return given.strip().lower() or sheet * is_named


def _subject_names(path: Path, exam: str, audit: Audit) -> dict[str, tuple[str, str | None]]:
    names = {
        handle: (name, next(iter(more), None))
        for handle, (name, *more) in known_subjects(exam).items()
    }
    near = [folder / name for name in MAPPING_FILES for folder in path.parents[:2]]
    near = sources.files_in(path) if path.is_dir() else near
    found = [file for name in MAPPING_FILES for file in near if file.name == name and file.exists()]
    for file in found[:1]:
        try:
            mapping = json.loads(read_text(file))
            names |= {key.lower(): _name_and_category(one) for key, one in mapping.items()}
        except (OSError, ValueError, TypeError, LookupError, AttributeError, RecursionError):
            if file.name == MAPPING_FILE:
                raise BadInput(
                    "{} cannot be read. It should map each handle to [English name, Chinese name, "
                    "category].",
                    file,
                ) from None
            sources.note_aside(file, audit)
    return names


def _name_and_category(given: Any) -> tuple[str, str | None]:
    if isinstance(given, str):
        return given, None
    if isinstance(given, dict):
        return str(given["name"]), str(given.get("category") or "") or None
    _, name, category = given
    return str(name), str(category)


def _examples(
    shots: list[Question], asked: list[Question], handle: str, spec: EvalSpec, audit: Audit
) -> list[Question]:
    solved, known = list[Question](), {*map(identity_of, asked if spec.shots else ())}
    for shot in (one for one in shots if one.answer and (one.explanation or not spec.cot)):
        if len(solved) == spec.shots:
            break
        if identity_of(shot) in known:
            sources.note_leaked(tr("{}: {}", handle, shot.text), audit)
        else:
            solved.append(shot)
    if len(solved) < spec.shots:
        error = BadInput(
            ngettext(
                "eval.shots={} needs as many {} examples of {} in dev/, and there is {}. Set "
                "eval.shots={}.",
                "eval.shots={} needs as many {} examples of {} in dev/, and there are {}. Set "
                "eval.shots={}.",
                len(solved),
                spec.shots,
                tr("explained") if spec.cot else tr("answered"),
                handle,
                len(solved),
                len(solved),
            )
        )
        if shots and not solved and "left_out/leaked_examples" in audit.entries:
            raise BadInput("The examples of {} are its own questions. Set eval.shots=0.", handle)
        if audit.strict or not solved:
            raise error
        sources.note_few_examples(error, audit)
    return solved
