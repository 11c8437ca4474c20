"""Makes a subject's questions of its rows. One that cannot be read is counted and left out."""

import re
from collections.abc import Sequence
from dataclasses import replace

from seatrial.core.errors import BadInput
from seatrial.core.messages import tr
from seatrial.evaluation.answer_keys import answer_of, form_of, has_answers
from seatrial.evaluation.job import Question
from seatrial.evaluation.options import Draft, Fields, draft_of, folded
from seatrial.files.audit import Audit
from seatrial.files.tables import Row, note_unused

_SEVERAL = re.compile(r"多[项項]?[选選]|不定[项項]|multi(ple)?[ _-]?(answer|select|response)")
_ONE = re.compile(r"[单單][项項]?[选選]|判断|single")
_NO_CHOICE = re.compile(r"(填空|[简簡问問]答|[论論]述|排序|[连連][线線]|匹配)[题題]?")
# A blank that has been filled in, but not as in P(A).
_FILLED_BLANK = re.compile(r"(?<![A-Za-z0-9][(（])(?<=[(（])\s{0,9}([A-J]{1,10})\s{0,9}(?=[)）])")


def drafts_of(rows: Sequence[Row], audit: Audit) -> list[Draft]:
    drafts, used = [], set[str]()
    for row in rows:
        fields = Fields(row, used)
        with audit.row():
            fields.text("passage")
            if _NO_CHOICE.fullmatch(
                kind := row.cells.get(fields.name_of("type") or "type", "").strip()
            ):
                raise BadInput(
                    "{} is of the type {}, which is not multiple choice. Remove it.",
                    row.where,
                    kind,
                )
            drafts.append(draft_of(fields, audit))
        for ours in ("id", "subject", "category", "split", "type", "explanation", "about"):
            fields.pass_over(ours)
    note_unused((one.row for one in drafts), used, audit)
    return _without_shown_keys(drafts, audit)


def _without_shown_keys(drafts: list[Draft], audit: Audit) -> list[Draft]:
    """A teacher's copy has each answer in its question's brackets. A few may be chance."""
    shown = {}
    for n, draft in enumerate(drafts):
        blanks, key = _FILLED_BLANK.findall(draft.text), re.sub(r"\W", "", "".join(draft.key))
        if len(blanks) == 1 and key.upper() in ("", blanks[0]):
            shown[n] = replace(draft, text=_FILLED_BLANK.sub(" ", draft.text), key=blanks)
    if len(shown) <= max(1, len(drafts) // 2):
        return drafts
    first, what = drafts[min(shown)], tr("answers taken out of their question's brackets")
    audit.note(
        "changed", "shown_answers", what, tr("{}: {}", first.row.where, first.text), len(shown)
    )
    return [shown.get(n, draft) for n, draft in enumerate(drafts)]


def identity_of(question: Question) -> tuple[str, ...]:
    """The same whatever the spacing, the letter case and the order of the options."""
    asked, *options = (
        "".join(folded(x).split()) for x in (question.with_passage, *question.options)
    )
    return asked, *sorted(options)


def questions_in(
    tables: Sequence[Sequence[Draft]],
    others: Sequence[Draft],
    answers_from: int | None,
    audit: Audit,
    explained: bool = False,
) -> list[Question]:
    """Of one subject. `others` may show how the exam numbers its answers."""
    is_answered = any(map(has_answers, tables))
    found: list[tuple[Draft, str | None]] = []
    for drafts in tables:
        form = form_of(drafts, others, answers_from, audit)
        for draft in drafts:
            with audit.row():
                found.append((draft, answer_of(draft, form) if is_answered else None))
    several = _which_take_several(found, audit)
    questions: dict[str, Question] = {}
    repeats, seen = dict[str, int](), set[Question]()
    numbers = {id(one): n for n, one in enumerate(x for drafts in tables for x in drafts)}
    for (draft, answer), takes_several in zip(found, several, strict=True):
        fields, where = Fields(draft.row, set()), draft.row.where
        question = Question(
            id=draft.row.cells.get(fields.name_of("id") or "id", "").strip()
            or str(numbers[id(draft)]),
            text=draft.text,
            options=tuple(draft.options),
            answer=answer,
            explanation=draft.row.cells.get(fields.name_of("explanation") or "explanation")
            if explained
            else None,
            passage=fields.text("passage").strip(),
            several=takes_several,
        )
        if question in seen:
            audit.note("left_out", "repeated_rows", tr("rows that repeat an earlier one"), where)
            continue
        seen.add(question)
        key = question.id
        while question.id in questions:
            repeats[key] = repeats.get(key, 1) + 1
            question = question.model_copy(update={"id": f"{key}#{repeats[key]}"})
        if question.id != key:
            example = tr("{}: {}", where, question.id)
            audit.note("changed", "repeated_ids", tr("ids that an earlier question has"), example)
        questions[question.id] = question
    return list(questions.values())


def _which_take_several(found: Sequence[tuple[Draft, str | None]], audit: Audit) -> list[bool]:
    """As its type says. With none, all do if any does, lest the prompt give away which."""
    kinds = [Fields(one.row, set()) for one, _ in found]
    types = [folded(one.row.cells.get(one.name_of("type") or "type", "")) for one in kinds]
    said = [True if _SEVERAL.search(x) else False if _ONE.search(x) else None for x in types]
    keyed = [len(answer or "") > 1 for _, answer in found]
    untyped = [n for n, one in enumerate(said) if one is None]
    if shown := [n for n in untyped if keyed[n]]:
        what = tr("questions asked as having one or more right answers, since some have several")
        draft, answer = found[shown[0]]
        example = tr("{}: {}", draft.row.where, answer)
        audit.note("guessed", "several_answers", what, example, len(untyped))
    for n in (n for n, one in enumerate(said) if one is False and keyed[n]):
        what = tr("questions with several right answers, though their type says one")
        audit.note("guessed", "mistyped_questions", what, found[n][0].row.where)
    return [bool(shown) if x is None else x or key for x, key in zip(said, keyed, strict=True)]
