"""A question's right answer, from letters, labels, numbers, an option's text, or true and false."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from seatrial.core.errors import BadInput
from seatrial.core.messages import tr
from seatrial.evaluation.job import ALL_LETTERS, Letter
from seatrial.evaluation.options import Draft, folded, truth_of
from seatrial.files.audit import Audit

_AROUND = re.compile(
    r"^(?:正确|参考)?(?:答案|answer|option|选项?)[是为:]?|选项|\band\b|[\s,;、/|&+和与及.。()\[\]【】'\"*]"
)
_NUMBERS = re.compile(r"[\[(]?\d{1,2}(?:\.0)?(?:[,;、| ] ?\d{1,2})*[\])]?")
_LETTER_AND_TEXT = re.compile(r"\(?([a-z])[.、:) ]\s*(.+)", re.DOTALL)
# The hub's test splits hide their answers so.
_HIDDEN: tuple[list[str], ...] = (["-1"], [])


@dataclass(frozen=True)
class KeyForm:
    """How one table writes its answers. A single `2` or `AB` could mean several things."""

    is_text: bool
    first: int
    """The first option's number."""


def has_answers(drafts: Sequence[Draft]) -> bool:
    return any(one.key not in _HIDDEN or _by_text(one) for one in drafts)


def form_of(
    drafts: Sequence[Draft], others: Sequence[Draft], answers_from: int | None, audit: Audit
) -> KeyForm:
    """`others` are the exam's other questions, which may show where the numbers start."""
    numbered = [one for one in drafts if _numbers(one) and not _by_label(one)]
    if numbered and answers_from is not None:
        return KeyForm(False, answers_from)
    shown = _first_shown(numbered)
    if numbered and shown is None:
        shown = _first_shown(
            [x for x in others if _numbers(x) and not (_by_label(x) or _by_text(x))]
        )
    usual = numbered[0].counts_from if numbered else None
    first = next((one for one in (shown, usual) if one is not None), 0)
    as_texts = sum(bool(_by_text(one)) for one in drafts)
    as_marks = sum(bool(_by_mark(one, first)) for one in drafts)
    # Beside columns that have letters, a number is likelier to be an option than an index.
    is_text = as_texts > as_marks or bool(numbered and as_texts == as_marks and usual is None)
    if not numbered or (is_text and as_texts > as_marks):
        return KeyForm(is_text, first)
    example = tr("{}: {}", numbered[0].row.where, ", ".join(numbered[0].key))
    may_be_text = as_texts == as_marks and any(_by_text(x) != _by_mark(x, first) for x in numbered)
    name = "answers_as_text" if is_text else f"answers_from_{first}"
    if is_text:
        what = tr("numbers taken for an option's text (if they are indexes, set eval.answers_from)")
    elif first:
        what = tr("answers counted from 1 (to confirm it, set eval.answers_from=1)")
    elif shown is None:
        what = tr("answers counted from 0, though none is 0 (if 1 is A, set eval.answers_from=1)")
    elif may_be_text:
        what = tr("answers counted from 0, though each is an option's text too (or give letters)")
    else:
        return KeyForm(is_text, first)
    audit.note("guessed", name, what, example, len(numbered))
    return KeyForm(is_text, first)


def answer_of(draft: Draft, form: KeyForm) -> Letter:
    if draft.is_letter:
        return draft.key[0]
    text, marked = _by_text(draft), _by_mark(draft, form.first)
    # `AB` among options that are `AB`, `AC` and so on is one of them.
    prefers_text = form.is_text or (len(marked) > 1 and len(draft.key) == 1)
    # Where numbers count the options, one past the end is a mistake, whatever it spells.
    places = (
        (text or marked)
        if prefers_text
        else marked or ([] if _numbers(draft) and draft.counts_from is not None else text)
    )
    places = places or _by_truth(draft)
    if not places:
        raise BadInput(
            "{} has the answer {!r}. Give a letter from A to {}, or an option's text.",
            *(draft.row.where, ", ".join(draft.key), ALL_LETTERS[len(draft.options) - 1]),
        )
    if not all(draft.options[place].strip() for place in places):
        raise BadInput("{} has an empty option as its answer. Fill it in.", draft.row.where)
    return "".join(ALL_LETTERS[place] for place in sorted(places))


def _numbers(draft: Draft) -> list[int]:
    typed = folded(",".join(draft.key))
    found = re.findall(r"\d+", typed.removesuffix(".0")) if _NUMBERS.fullmatch(typed) else []
    return [*map(int, found)]


def _is_one_hot(draft: Draft) -> bool:
    numbers = _numbers(draft)
    return len(numbers) == len(draft.options) and {*numbers} == {0, 1}


def _first_shown(numbered: Sequence[Draft]) -> int | None:
    """A 0 shows one start, and the number of options the other."""
    zeros = sum(0 in _numbers(one) for one in numbered)
    lasts = sum(len(one.options) in _numbers(one) for one in numbered)
    return None if zeros == lasts == 0 else int(lasts > zeros)


def _valid(places: Sequence[int], draft: Draft) -> list[int]:
    is_valid = len({*places}) == len(places) and all(0 <= n < len(draft.options) for n in places)
    return sorted(places) if is_valid else []


def _by_label(draft: Draft) -> list[int]:
    keys = [*map(str, _numbers(draft))] or [*map(folded, draft.key)]
    return _valid([draft.labels.index(x) if x in draft.labels else -1 for x in keys], draft)


def _by_mark(draft: Draft, first: int) -> list[int]:
    if len(draft.key) == 1 and draft.key[0] in ALL_LETTERS and not draft.labels:
        return _valid([ALL_LETTERS.index(draft.key[0])], draft)
    if labelled := _by_label(draft):
        return labelled
    if _is_one_hot(draft):
        return [place for place, mark in enumerate(_numbers(draft)) if mark]
    if numbers := _numbers(draft):
        return [] if draft.labels else _valid([number - first for number in numbers], draft)
    typed = folded(",".join(draft.key))
    if both := _LETTER_AND_TEXT.fullmatch(typed):
        places = _valid([ord(both[1]) - ord("a")], draft)
        if places and folded(draft.options[places[0]]) in (both[2], typed):
            return places
    letters = _AROUND.sub("", typed)
    if draft.labels and not all(label.isdigit() for label in draft.labels):
        return []  # options F to J have no A
    return _valid([ord(letter) - ord("a") for letter in letters], draft)


def _by_text(draft: Draft) -> list[int]:
    places = []
    for key in draft.key:
        same = [n for n, one in enumerate(draft.options) if one.strip() == key]
        same = same or [n for n, one in enumerate(draft.options) if folded(one) == folded(key)]
        places.append(same[0] if len(same) == 1 and key else -1)
    return _valid(places, draft)


def _by_truth(draft: Draft) -> list[int]:
    truth = truth_of(draft.key[0]) if len(draft.key) == 1 else None
    same = [n for n, one in enumerate(draft.options) if truth_of(one) is truth]
    return same if truth is not None and len(same) == 1 else []
