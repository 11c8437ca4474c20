"""A question's text and options, from columns, a list, a mapping or the question's own text."""

import random
import re
import unicodedata
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from typing import Any

from seatrial.core.errors import BadInput
from seatrial.core.messages import tr
from seatrial.evaluation.job import ALL_LETTERS, LETTERS
from seatrial.files.audit import Audit
from seatrial.files.names import Columns, columns_of
from seatrial.files.tables import Row, as_typed

_LOWER = [letter.lower() for letter in ALL_LETTERS]
_NUMBERS = [str(number) for number in range(len(ALL_LETTERS) + 1)]
_CHINESE_NUMBERS = dict(zip("一二三四五六七八九十", _NUMBERS[1:], strict=False))
# Past these, a column with a letter for its name is likelier to be something else, such as `n`.
_SURELY_OPTIONS = _LOWER[:10]

_LETTER = "[A-Za-zＡ-Ｚａ-ｚ]"
_LABEL = re.compile(
    rf"(?:([(（\[【])\s?({_LETTER})\s?[)）\]】][.．、]?|({_LETTER})([.．、:：)）]| \)))[ \t　]*"
)
_LABEL_IN_TEXT = re.compile(rf"(?<![A-Za-z_\\$]){_LABEL.pattern}")
_ONLY_LETTERS = re.compile(rf"{_LETTER}(?:\W+{_LETTER})*\W*")
_CUE_AT_END = re.compile(
    rf"\s(?:【?(?:正确|参考)?答案[:：】]|Answer:)\s{{0,9}}({_LETTER}{{0,26}})[.。]?\s*"
    r"(?:\Z|【?(?:答案)?解析[:：】].*|Explanation:.*)",
    re.DOTALL,
)
_LOOSE_LABEL = re.compile(r"([A-Z])[ \t　-]+(\S.*)")
_FLAG_KEYS = ("correct", "is_correct", "isCorrect")
_MOST_STARTS = 20
_TEXT_KEYS, _LABEL_KEYS = ("text", "value", "content", "choices"), ("label", "key", "id", "labels")

_TRUE = ("true", "yes", "t", "y", "correct", "正确", "对", "是", "√", "✓", "✔", "正確", "對")
_FALSE = (
    "false",
    "no",
    "f",
    "n",
    "incorrect",
    "错误",
    "错",
    "否",
    "不对",
    "×",
    "✗",
    "x",
    "錯誤",
    "錯",
)


@dataclass(frozen=True)
class Draft:
    """A question whose answer is still as it was typed."""

    row: Row
    text: str
    options: list[str]
    key: list[str]
    labels: list[str] = field(default_factory=list)
    """What the file itself calls the options, such as ARC's 1 to 4."""
    counts_from: int | None = None
    """The number of the first option's column, or 0 for a list."""
    is_letter: bool = False
    """Its key is known to be a letter, whatever the options' texts are."""


@cache
def exam_columns() -> Columns:
    """With each `#` spelt out, as a letter and as a number."""
    columns = Columns()
    marks = {**{x: x for x in (*_LOWER, *_NUMBERS)}, **_CHINESE_NUMBERS}
    for name, ours in columns_of("exam").items():
        for typed, mark in marks.items() if "#" in name else [("", "")]:
            columns.setdefault(name.replace("#", typed), ours.replace("#", mark))
    return columns


def folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).strip().lower()


def truth_of(text: str) -> bool | None:
    word = folded(text).rstrip(".。")
    return True if word in _TRUE else False if word in _FALSE else None


@lru_cache(maxsize=64)
def _known_among(names: tuple[str, ...]) -> set[str | None]:
    return {*map(exam_columns().ours, names)}


@lru_cache(maxsize=1024)
def _names_for(ours: str, names: tuple[str, ...]) -> list[str]:
    """Those among a row's names that mean this, the preferred first."""
    columns, found = exam_columns(), []
    left = [name for name in names if columns.ours(name) == ours]
    while left:
        found.append(left.pop(columns.renamed(left).index(ours)))
    return found


class Fields:
    """A row's fields under our names. It records which were read."""

    def __init__(self, row: Row, used: set[str]) -> None:
        self.row, self.used, self._names = row, used, (*row.cells, *row.nested)

    def name_of(self, ours: str) -> str | None:
        row = self.row
        for name in _names_for(ours, self._names):
            if row.nested.get(name) or row.cells.get(name, "").strip():
                self.used.add(name)
                return name
        return None

    def pass_over(self, ours: str) -> None:
        self.used.update(_names_for(ours, self._names))

    def text(self, ours: str) -> str:
        """A list of texts, such as the turns of a dialogue, gives a line each."""
        if (name := self.name_of(ours)) not in self.row.nested:
            return self.row.cells.get(name, "") if name else ""
        lines = self.row.nested[name]
        if not (isinstance(lines, list) and all(isinstance(one, str) for one in lines)):
            raise BadInput("{}: {} is not text. Give it as text.", self.row.where, name)
        return "\n".join(lines)


def draft_of(fields: Fields, audit: Audit) -> Draft:
    row, name = fields.row, fields.name_of("question")
    # ARC, OpenBookQA and CommonsenseQA were published with the options inside the question.
    inner = row.nested.get(name or "")
    inner = inner if isinstance(inner, dict) and "stem" in inner else {}
    text = as_typed(inner["stem"] or "") if inner else fields.text("question")
    if not text.strip():
        raise BadInput("{} has no question. Fill it in, or remove the row.", row.where)
    draft = Draft(row, text, [], _key(fields))
    listed = fields.name_of("options")
    if given := inner.get("choices") or (listed and row.structured(listed)):
        draft = _of_structure(draft, given)
    elif (in_columns := _of_columns(draft, fields, audit)).options:
        fields.used.discard(listed or "")
        draft = in_columns
    elif listed:
        draft = _of_cell(draft, row.cells[listed], audit)
    else:
        draft = _without_option_columns(draft, fields, audit)
    if not 2 <= len(draft.options) <= len(ALL_LETTERS):
        raise BadInput(
            "{} does not have 2 to 26 options. Give them as columns A, B and so on, or `choices`.",
            row.where,
        )
    if not all(option.strip() for option in draft.options):
        audit.note(
            "guessed", "empty_options", tr("questions asked with an empty option"), row.where
        )
    return _by_both_keys(_without_labels(draft, audit), audit)


def _by_both_keys(draft: Draft, audit: Audit) -> Draft:
    """MedQA's `answer` is a text, even if it is `C`, as its `answer_idx` shows."""
    for name in _names_for("answer", (*draft.row.cells,))[1:] if len(draft.key) == 1 else ():
        other, key = draft.row.cells[name].strip(), draft.key[0]
        if other in ALL_LETTERS[: len(draft.options)]:
            if draft.options[ALL_LETTERS.index(other)].strip() == key:
                return replace(draft, key=[other], is_letter=True)
        elif not (other.isdigit() and name.startswith("answer")):
            continue
        place = ALL_LETTERS.index(key) if key in ALL_LETTERS else None
        if place is not None and other not in (key, str(place), str(place + 1)):
            what = tr("questions with two answers that disagree, of which the first was used")
            audit.note(
                "guessed", "two_answers", what, tr("{}: {}", draft.row.where, f"{key}, {other}")
            )
    return draft


def _key(fields: Fields) -> list[str]:
    name, row = fields.name_of("answer"), fields.row
    fields.pass_over("answer")  # MMLU-Pro has it as a letter and as an index
    if not name:
        return []
    if isinstance(given := row.nested.get(name, [row.cells.get(name)]), dict):
        raise BadInput("{}: {} is not text. Give it as text.", row.where, name)
    return [as_typed(one).strip() for one in given]


def _trimmed(options: list[Any], where: str) -> list[str]:
    """Blanks at the end only fill up the columns of a question with fewer options."""
    if any(isinstance(one, list | dict) for one in options):
        raise BadInput("{} has an option that is not text. Give each as text.", where)
    texts = ["" if one is None else as_typed(one) for one in options]
    while texts and not texts[-1].strip():
        texts.pop()
    return texts


def _of_structure(draft: Draft, given: Any) -> Draft:
    def under(one: dict[str, Any], names: tuple[str, ...]) -> Any:
        return next((one[name] for name in names if name in one), None)

    if isinstance(given, dict) and isinstance(texts := under(given, _TEXT_KEYS), list):
        labels = under(given, _LABEL_KEYS) or []
    elif isinstance(given, dict):
        labels, texts = [*given], [*given.values()]
        if max(len(str(one)) for one in labels) > 2 and {*map(str, texts)} == {"0", "1"}:
            labels, texts = texts, labels  # BIG-bench's scores
    elif all(isinstance(one, dict) for one in given):
        labels = [under(one, _LABEL_KEYS) for one in given]
        texts = [under(one, _TEXT_KEYS) for one in given]
        flags = zip(ALL_LETTERS, (under(one, _FLAG_KEYS) for one in given), strict=False)
        key = [letter for letter, flag in flags if flag == 1 or truth_of(str(flag))]
        draft = replace(draft, key=draft.key or key)
    else:
        labels, texts = [], given
    names = [folded(as_typed(one)) for one in labels if one is not None]
    names = [(exam_columns().ours(name) or name) for name in names]
    if names and len(names) != len(texts):
        raise BadInput("{} does not have a label for each option. Mend it.", draft.row.where)
    if not draft.key and {*names} == {"0", "1"}:  # TruthfulQA's marks
        key = [ALL_LETTERS[n] for n, mark in enumerate(names[: len(ALL_LETTERS)]) if mark == "1"]
        return replace(draft, options=_trimmed(texts, draft.row.where), key=key)
    if sorted(names) == _LOWER[: len(names)] and names:
        names, texts = [], [text for _, text in sorted(zip(names, texts, strict=True))]
    if len({*names}) < len(names):
        raise BadInput("{} does not have a label for each option. Mend it.", draft.row.where)
    return replace(draft, options=_trimmed(texts, draft.row.where), labels=names, counts_from=0)


def _of_columns(draft: Draft, fields: Fields, audit: Audit) -> Draft:
    row = fields.row
    known = _known_among((*row.typed, *row.cells, *row.nested))
    for marks, start in ((_LOWER, None), (_NUMBERS, 0), (_NUMBERS[1:], 1)):
        if not {*marks[:2]} <= known:
            continue
        count = next((n for n, mark in enumerate(marks) if mark not in known), len(marks))
        if stray := [x for x in marks[count : len(_SURELY_OPTIONS)] if fields.name_of(x)]:
            raise BadInput(
                "{} has the option {}, but no {}. Add it, or name the columns in order.",
                *(row.where, stray[0].upper(), marks[count].upper()),
            )
        names = [fields.name_of(mark) or "" for mark in marks[:count]]
        cells = [name and row.nested.get(name, row.cells.get(name)) for name in names]
        options = _trimmed(cells, row.where)
        # A fifth column is often blank, but among four a blank may be a `None` that pandas lost.
        if 1 < len(options) < min(count, len(LETTERS)) and truth_of(options[0]) is None:
            what = tr("blank options at the end of a question")
            audit.note("left_out", "blank_options", what, row.where)
        return replace(draft, options=options, counts_from=start)
    return draft


def _of_cell(draft: Draft, cell: str, audit: Audit) -> Draft:
    before, options = _split_at_labels(cell)
    if not options or before.strip():
        mark = next((mark for mark in ("\n", "$;$", "|") if mark in cell.strip()), "\n")
        options = [one.strip() for one in cell.strip().split(mark)]
        if mark == "|" and not all(options[:-1]):  # as in |x|
            return draft
        loose = [x for one in options if (x := _LOOSE_LABEL.fullmatch(one))]
        if [x[1].lower() for x in loose] == _LOWER[: len(options)] and len(
            {x[2] for x in loose}
        ) > 2:
            options = [x[2] for x in loose]  # CMExam's `A 甲`, but not `A 型`, `B 型`
        what = tr("options that were told apart by lines or bars")
        audit.note("guessed", "split_options", what, tr("{}: {}", draft.row.where, options))
    return replace(draft, options=options)


def _without_option_columns(draft: Draft, fields: Fields, audit: Audit) -> Draft:
    where = draft.row.where
    if len(draft.key) == 1 and fields.name_of("wrong1"):
        wrong = filter(None, (fields.text(f"wrong{number}") for number in _NUMBERS[1:-1]))
        options = [draft.key[0], *(one.strip() for one in wrong)]
        order = random.Random(draft.text).sample(range(len(options)), len(options))
        what = tr("questions whose right and wrong answers were shuffled into options")
        audit.note("changed", "shuffled_options", what, where)
        key = [ALL_LETTERS[order.index(0)]]
        return replace(draft, options=[options[n] for n in order], key=key)
    cue = next(reversed([*_CUE_AT_END.finditer(draft.text)]), None)
    stem, options = _split_at_labels(draft.text.removesuffix(cue[0] if cue else ""))
    if len(draft.key) > 1 and len(_split_at_labels(stem)[1]) == len(options) > 0:
        raise BadInput("{} holds several questions. Give each a row of its own.", where)
    if options and stem.strip():
        what = tr("questions whose options were taken from their text")
        audit.note("guessed", "inline_options", what, tr("{}: {}", where, options))
        key = draft.key or ([cue[1]] if cue and cue[1] else [])
        return replace(draft, text=stem.rstrip(), options=options, key=key)
    if len(draft.key) == 1 and truth_of(draft.key[0]) is not None:
        options = ["正确", "错误"] if re.search("[一-鿿]", draft.text) else ["True", "False"]
        what = tr("true-or-false questions that were given those two options")
        audit.note("guessed", "true_or_false", what, where)
        return replace(draft, options=options)
    return draft


def _style_and_letter(label: re.Match[str]) -> tuple[str, str]:
    letter = unicodedata.normalize("NFKC", label[2] or label[3])
    return folded(label[1] or label[4]) + "a" * letter.islower(), letter.lower()


def _split_at_labels(text: str) -> tuple[str, list[str]]:
    """At the longest run of labels A, B, C in one style, and of equal runs at the last."""
    styles = defaultdict(list)
    for label in _LABEL_IN_TEXT.finditer(text):
        style, letter = _style_and_letter(label)
        styles[style].append((letter, label))
        if not text[max(0, label.start() - 8) : label.start()].rpartition("\n")[2].strip():
            styles["\n"].append((letter, label))
    runs: list[tuple[int, bool, int, int, list[re.Match[str]]]] = []
    for style, labels in styles.items():
        for start in [n for n, (letter, _) in enumerate(labels) if letter == "a"][-_MOST_STARTS:]:
            run: list[re.Match[str]] = []
            for letter, label in labels[start:]:
                run += [label] * (_LOWER[len(run) : len(run) + 1] == [letter])
            runs.append((len(run), style == "\n", run[0].start(), len(runs), run))
    if not runs or len(run := max(runs)[-1]) < 2:
        return text, []
    ends = [label.start() for label in run[1:]] + [len(text)]
    options = [
        text[x.end() : end].strip().rstrip("|;；").removesuffix(" ,").strip()
        for x, end in zip(run, ends, strict=True)
    ]
    # A label that comes after the last, out of turn, shows that one was missed.
    later = {_style_and_letter(x) for x in _LABEL_IN_TEXT.finditer(options[-1])}
    is_broken = any((_style_and_letter(run[0])[0], x) in later for x in _LOWER[len(run) :][:2])
    return text[: run[0].start()], options if all(options) and not is_broken else []


def _without_labels(draft: Draft, audit: Audit) -> Draft:
    """Only if every option begins with a letter of its own, and something else follows."""
    labels = [label for one in draft.options if (label := _LABEL.match(one.lstrip()))]
    letters = [_style_and_letter(label)[1] for label in labels]
    if letters != _LOWER[: len(draft.options)]:
        return draft
    rests = [label.string[label.end() :] for label in labels]
    # Such as `A、B`, `(a)和(b)` or `A.D. 100`, where the letters are what the options are about.
    is_tight = not any(label[0][-1].isspace() for label in labels)
    are_content = is_tight and (
        all(_LABEL_IN_TEXT.search(rest) for rest in rests)
        or all(x[4] and x[4] in "、:：" and _ONLY_LETTERS.fullmatch(x.string) for x in labels)
    )
    if are_content or not all(map(str.strip, rests)):
        return draft
    example = tr("{}: {}", draft.row.where, draft.options[0])
    audit.note("changed", "option_labels", tr("options that lost their own letters"), example)
    return replace(draft, options=rests)
