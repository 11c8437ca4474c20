"""Labelling by golden template: answers are written in the form of each kind's best ones."""

import math
import random
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

import yaml

from seatrial.core.errors import BadInput
from seatrial.core.messages import tr
from seatrial.core.results import Findings
from seatrial.core.writing import write_atomically, write_json_lines
from seatrial.files.audit import Audit
from seatrial.files.names import columns_of
from seatrial.files.tables import note_unused, read_table
from seatrial.stages.posttrain.categories import (
    Category,
    Label,
    category_called,
    fields_of,
    opening,
    plain,
    read_categories,
    read_mapping,
)
from seatrial.stages.posttrain.conversations import Conversation
from seatrial.stages.posttrain.knowledge import checked_equations
from seatrial.stages.posttrain.labeller import NEARLY_GREEDY, Labeller, is_chinese, quoted

_GRADES = range(1, 6)
_MOST_OWN_ANSWERS, _SHOWN_ANSWERS, _MOST_GRADE_CHARS = 4, 2, 2000
_SCALE = re.compile(r"/ ?5\b|out of 5\b|\b1 ?(?:-|–|~|to|到|至) ?5(?!\d)|满分 ?5|5 ?分制")
_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
_GRADE = r"([1-5](?:\.\d+)?)"
_STATED = re.compile(
    rf"(?:\A|(?:score|grade|rating|评分|得分|分数) ?:) ?{_GRADE} ?分?[.。]? ?$", re.M
)


@dataclass
class Judged:
    """A row of the judgements' file."""

    category: str
    question: str
    answer: str
    source: str
    """Where the user's file has it, or `draft`."""
    grades: dict[str, float | None] = field(default_factory=dict)

    @property
    def mean(self) -> float | None:
        """None unless every criterion was graded, since a mean of fewer cannot be compared."""
        known = [grade for grade in self.grades.values() if grade is not None]
        return fmean(known) if known and len(known) == len(self.grades) else None


def read_questions(file: Path, audit: Audit) -> list[Conversation]:
    rows, found = read_table(file, ["question"], columns_of("labels"), audit=audit), []
    note_unused(rows, ("question", "input"), audit)
    for row in rows:
        with audit.row():
            parts = [row.cells.get(name, "").strip() for name in ("question", "input")]
            if not parts[0] or row.nested.keys() & {"question", "input"}:
                raise BadInput("{} has no text in `question`.", row.where)
            turn = {"role": "user", "content": "\n".join(filter(None, parts))}
            found.append(Conversation(row.where, (turn,), ""))
    audit.refuse_if_nothing_is_left(len(found))
    if not found:
        raise BadInput("{} has no rows. Add some.", file)
    return found


def read_templates(file: Path, categories: Sequence[Category]) -> dict[Category, str]:
    """One that is left empty is derived again."""
    key, found = "posttrain.golden.templates", dict[Category, str]()
    for name, given in read_mapping(file, key).items():
        parts = given if isinstance(given, list) else [given]
        if not (category := category_called(name, categories)):
            reason = tr("{} is not in posttrain.labeller.categories", name)
        elif category in found:
            reason = tr("{} comes twice", name)
        elif not all(isinstance(part, str) for part in parts):
            reason = tr("the template of {} is not text. Write it below `{}: |`", name, name)
        else:
            found[category] = "\n".join(parts).strip()
            continue
        raise BadInput("{}={} cannot be used: {}.", key, file, reason)
    return {category: template for category, template in found.items() if template}


def grade_in(reply: str, answer: str) -> float | None:
    """The one grade that a judge gives. What it quotes of the answer is not its own word."""
    if len(reply) > _MOST_GRADE_CHARS:
        return None
    # A bare grade may equal a bare answer. Any longer line of the answer is a quotation.
    theirs = [x for line in answer.splitlines() if len(x := line.strip()) > 1]
    for line in sorted(theirs, key=len, reverse=True):
        reply = reply.replace(line, " ")
    text = _SCALE.sub("", re.sub(r"[*`]", "", unicodedata.normalize("NFKC", reply).lower()))
    numbers = {*map(float, _STATED.findall(text.strip()) or _NUMBER.findall(text))}
    return grade if len(numbers) == 1 and 1 <= (grade := numbers.pop()) <= 5 else None


@cache
def _wordings() -> dict[str, Any]:
    return yaml.safe_load(Path(__file__).with_name("golden_prompts.yaml").read_text("utf-8"))


def _wording(question: str) -> dict[str, Any]:
    return _wordings()["chinese" if is_chinese(question) else "english"]


def judge(answers: Sequence[Judged], labeller: Labeller, audit: Audit) -> None:
    """Each criterion is asked apart, so that one does not colour the others."""
    asked = [(one, name) for one in answers for name in _wording("")["criteria"]]
    prompts = [
        (words := _wording(one.question))["judge"].format(
            question=quoted(one.question),
            answer=quoted(one.answer),
            criterion=words["criteria"][name],
        )
        for one, name in asked
    ]
    label, unread = tr("judging the answers"), tr("grades that the judge gave in no readable form")
    if not labeller.is_local:
        replies = labeller.write(label, prompts, NEARLY_GREEDY)
        for (one, name), reply in zip(asked, replies, strict=True):
            one.grades[name] = grade_in(reply or "", one.answer)
            if one.grades[name] is None:
                audit.note("left_out", "grades", unread, reply or tr("no finished reply"))
        return
    weighed = labeller.weigh(label, prompts, [*map(str, _GRADES)])
    for (one, name), row in zip(asked, weighed, strict=True):
        if not row:
            one.grades[name] = None
            audit.note("left_out", "grades", unread, tr("too long to judge: {}", one.answer))
            continue
        # The expected grade, which tells apart answers that would all be given a 4.
        chances = [math.exp(x - max(row)) for x in row]
        one.grades[name] = sum(g * x for g, x in zip(_GRADES, chances, strict=True)) / sum(chances)
        if sum(map(math.exp, row)) < 0.5:
            what = tr("grades from a judge that would more likely have written something else")
            audit.note("guessed", "grades", what, tr("{}: {}", name, one.answer))


def _contenders(
    kinds: Mapping[Category, Sequence[Conversation]], labeller: Labeller, audit: Audit
) -> list[Judged]:
    """The file's own answers to a few questions of each kind, and the labeller's drafts."""
    spec, found, asked = labeller.runner.spec.golden, [], []
    for category, samples in kinds.items():
        by_question = defaultdict[str, list[Conversation]](list)
        for one in samples:
            by_question[opening(one)].append(one)
        draw = random.Random(f"{labeller.runner.setup.seed}/{category.name}")
        for question in draw.sample(sorted(by_question), min(spec.examples, len(by_question))):
            own = [one for one in by_question[question] if one.reply][:_MOST_OWN_ANSWERS]
            found += [Judged(category.name, question, one.reply, one.where) for one in own]
            asked += [(category.name, question)] * spec.drafts
    drafts = labeller.write(tr("drafting answers"), [question for _, question in asked])
    for (name, question), draft in zip(asked, drafts, strict=True):
        if draft:
            found.append(Judged(name, question, draft, "draft"))
        else:
            audit.note("left_out", "drafts", tr("drafts that were cut off or empty"), question)
    return found


def derive(
    kinds: Mapping[Category, Sequence[Conversation]], labeller: Labeller, audit: Audit
) -> tuple[dict[Category, str], list[Judged]]:
    judge(judged := _contenders(kinds, labeller, audit), labeller, audit)
    best = defaultdict[str, dict[str, Judged]](dict)
    for one in sorted((x for x in judged if x.mean), key=lambda x: -(x.mean or 0)):
        best[one.category].setdefault(one.question, one)
    prompts = {}
    for category in (one for one in kinds if one.name in best):
        shown = [*best[category.name].values()][:_SHOWN_ANSWERS]
        words, language = _wording(shown[0].question), is_chinese(shown[0].question)
        examples = (
            words["example"].format(question=quoted(x.question), answer=quoted(x.answer))
            for x in shown
        )
        name = next((x for x in category.names if is_chinese(x) == language), category.name)
        prompts[category] = words["derive"].format(kind=quoted(name), examples="\n".join(examples))
    written = labeller.write(tr("deriving templates"), [*prompts.values()])
    templates = {one: text for one, text in zip(prompts, written, strict=True) if text}
    for category in (one for one in kinds if one not in templates):
        what = tr("kinds of question with no graded answer or no finished template")
        audit.note("left_out", "templates", what, category.name)
    return templates, judged


def _write_templates(file: Path, templates: Mapping[Category, str], labeller: Labeller) -> Path:
    class Dumper(yaml.SafeDumper):
        def represent_str(self, data: str) -> yaml.ScalarNode:
            return self.represent_scalar("tag:yaml.org,2002:str", data, "|" * ("\n" in data))

    Dumper.add_representer(str, Dumper.represent_str)
    named = {category.name: template for category, template in templates.items()}
    head = (
        f"# Model-labelled by {quoted(labeller.name)}, but for those that were given.\n"
        "# Edit a copy, and give it as posttrain.golden.templates.\n"
    )
    write_atomically(file, head + yaml.dump(named, None, Dumper, allow_unicode=True, width=10**6))
    return file


def objection(answer: str | None, template: str | None) -> str | None:
    """Why an answer is dropped, or None."""
    if template is None:
        return "no_template"
    if not answer:
        return "unfinished" if answer is None else "empty"
    if plain(template) in plain(answer) or plain(answer) in plain(template):
        return "repeats_template"
    ours = (x for words in _wordings().values() for x in re.split(r"\{\w+\}", words["answer"]))
    if any(plain(x) and plain(x) in plain(answer) for x in ours):
        return "repeats_prompt"
    return None if all(checked_equations(answer)) else "wrong_arithmetic"


def answer_to_templates(
    samples: Sequence[Conversation],
    asked: Sequence[Conversation],
    labels: Mapping[str, Label],
    labeller: Labeller,
    audit: Audit,
) -> tuple[dict[str, str], Findings]:
    """The answer kept for each question that is `asked`. Templates draw on `samples` too."""
    spec, out = labeller.runner.spec, labeller.runner.out
    categories = read_categories(spec.labeller.categories)
    templates = read_templates(spec.golden.templates, categories) if spec.golden.templates else {}
    questions = [*dict.fromkeys(map(opening, asked))]
    lacking = {labels[one].category for one in questions if one in labels} - templates.keys()
    kinds = defaultdict[Category, list[Conversation]](list)
    for one in (*samples, *(one for one in asked if not one.reply)):
        if (label := labels.get(opening(one))) and label.category in lacking:
            kinds[label.category].append(one)
    derived, judged = derive(kinds, labeller, audit)
    templates |= derived
    followed = {
        one: templates[labels[one].category]
        for one in questions
        if one in labels and labels[one].category in templates
    }
    prompts = [
        _wording(one)["answer"].format(template=template, question=quoted(one))
        for one, template in followed.items()
    ]
    answers = dict(zip(followed, labeller.write(tr("writing answers"), prompts), strict=True))
    kept, rows, dropped = {}, [], []
    counts = defaultdict[str, int](int, questions=len(questions), templates=len(templates))
    for question in questions:
        row: dict[str, object] = {"instruction": question, "output": answers.get(question)}
        row |= {**fields_of(labels.get(question)), **labeller.marks}
        if reason := objection(answers.get(question), followed.get(question)):
            counts[f"dropped/{reason}"] += 1
            dropped.append(row | {"dropped": reason})
            what = tr("questions that got no sound answer to a template")
            audit.note("left_out", "answers", what, tr("{}: {}", reason, question))
        else:
            kept[question] = str(answers[question])
            rows.append(row)
    graded = (asdict(one) | {"mean": one.mean} | labeller.marks for one in judged)
    files = {
        "golden": write_json_lines(out / "golden.jsonl", rows),
        "golden_dropped": write_json_lines(out / "golden_dropped.jsonl", dropped),
        "golden_grades": write_json_lines(out / "golden_grades.jsonl", graded),
        "golden_templates": _write_templates(out / "golden_templates.yaml", templates, labeller),
    }
    counts["kept"] = len(kept)
    return kept, Findings(
        {f"posttrain/golden/{name}": count for name, count in counts.items()},
        files={f"posttrain/{name}": file for name, file in files.items()},
    )
