"""Makes a task of a YAML template and a file of records."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import Field, ValidationError

from seatrial.core.errors import BadInput, suggest
from seatrial.core.messages import tr
from seatrial.core.spec import Count, OneOrMany, Spec, users_path
from seatrial.core.text import NotText, read_text
from seatrial.core.yaml_text import load_yaml
from seatrial.evaluation import sources
from seatrial.evaluation.job import Item, Task
from seatrial.evaluation.sources import split_named, stem_of, tables_in
from seatrial.evaluation.spec import EvalSpec
from seatrial.files.audit import Audit
from seatrial.files.names import Columns, columns_of, spelling
from seatrial.files.tables import Row, as_typed, column_name, read_table

MAX_TEMPLATE_KIB = 256
_FIELD = re.compile(r"\{([^{}\s]+)\}")
_LABEL = "label"
# SQuAD's lists, from the outside in.
_LEVELS = ("data", "paragraphs", "qas")
# The hub calls CMRC 2018's dev `validation`, and has no trial.
_STAND_INS = {"dev": "val", "val": "dev", "trial": "train"}


class Template(Spec):
    kind: Literal["classification", "generation"]
    prompt: str
    """`{field}` is a record's field. In classification, `{label}` is each label's words."""
    answer: str
    """The field with the right label, or with the accepted answers."""
    id: str = "id"
    each: str | None = None
    """A field that lists several questions about the record."""
    labels: dict[str, str] = {}
    examples_split: str = "train"
    stop: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], OneOrMany] = ("\n",)
    max_new_tokens: Count = 64


def read_task(path: Path, spec: EvalSpec, audit: Audit | None = None) -> Task:
    audit = audit or Audit(spec.strict)
    name, template = _template(str(spec.template))
    items = _items(_files_of(path, spec.split, audit), template, audit)
    solved: list[Item] = []
    if spec.shots:
        own, asked = Audit(audit.strict), {tuple(item.texts.values()) for item in items}
        folder = path if path.is_dir() else path.parent
        for shot in _items(_files_of(folder, template.examples_split, own), template, own):
            if len(solved) < spec.shots and tuple(shot.texts.values()) in asked:
                sources.note_leaked(shot.id, audit)
            elif len(solved) < spec.shots and shot.answers:
                solved.append(shot)
        sources.add_entries(own, audit, of_examples=True)
    if len(solved) < spec.shots:
        if audit.strict or not solved:
            raise BadInput(
                "eval.shots={} needs as many answered examples, in a {} split that is not the one "
                "asked. Set eval.shots=0.",
                spec.shots,
                template.examples_split,
            )
        sources.note_few_examples(tr("{}: {}", name, len(solved)), audit)
    is_generation = template.kind == "generation"
    examples = [
        (shot.texts[""] + shot.answers[0] if is_generation else shot.texts[shot.answers[0]])
        + "\n\n"
        for shot in solved
    ]
    return Task(
        name=name,
        kind=template.kind,
        examples=examples,
        items=items[: spec.limit],
        stop=list(template.stop),
        max_new_tokens=template.max_new_tokens * is_generation,
    )


def _template(given: str) -> tuple[str, Template]:
    folder = Path(str(resources.files("seatrial.evaluation"))) / "templates"
    shipped = {file.stem: file for file in folder.glob("*.yaml")}
    if not (file := shipped.get(given) or users_path(given)).is_file():
        raise BadInput(
            "eval.template={} is neither shipped nor a file. {}", given, suggest(given, shipped)
        )
    try:
        if file.stat().st_size > MAX_TEMPLATE_KIB * 1024:
            raise BadInput(
                "{} is larger than {} KiB, so it is no template.", file, MAX_TEMPLATE_KIB
            )
        # Every value stays text, so that labels such as `no` and `1` match the records'.
        template = Template.model_validate(load_yaml(read_text(file), as_text=True))
    except (OSError, NotText, yaml.YAMLError, RecursionError) as error:
        raise BadInput(
            "{} cannot be read as YAML: {}", file, " ".join(str(error).split())
        ) from None
    except ValidationError as error:
        where = ".".join(map(str, error.errors()[0]["loc"])) or tr("the file")
        raise BadInput(
            "{} is not a valid template: {}: {}.", file, where, error.errors()[0]["msg"]
        ) from None
    if template.kind == "classification" and (
        len(template.labels) < 2 or f"{{{_LABEL}}}" not in template.prompt
    ):
        raise BadInput("{} needs two or more `labels`, and {{{}}} in its prompt.", file, _LABEL)
    return file.stem, template


def _files_of(path: Path, split: str, audit: Audit) -> list[Path]:
    """One file, or its shards."""
    if not path.is_dir():
        return [path]

    def splits(file: Path) -> list[str]:
        words = [*re.split(r"[\W_]+", stem_of(file)), file.parent.name]
        return [*map(split_named, words)]

    tables, wanted = tables_in(path), split_named(split)
    named = [file for file in tables if wanted in splits(file)]
    if not named and (named := [x for x in tables if _STAND_INS.get(wanted) in splits(x)]):
        what = tr("splits that were found under another name")
        audit.note("guessed", "splits", what, tr("{}: {}", split, named[0]))
    if len({(file.parent, sources.SHARD.sub("", file.stem), file.suffix) for file in named}) != 1:
        names = ", ".join(file.name for file in (named or tables)[:10]) or "none"
        raise BadInput(
            "eval.path={} needs one file with {} in its name. It has: {}.", path, split, names
        )
    return named


def _items(files: list[Path], template: Template, audit: Audit) -> list[Item]:
    found: list[tuple[str, Item]] = []
    seen = Counter[str]()
    for where, fields in (one for file in files for one in _records(file, template, audit)):
        with audit.row():
            texts, answers = _texts_and_answers(fields, template, where)
            # Questions about one record may have only its id.
            seen[key := str(_field(fields, template.id) or len(found))] += 1
            key += f"#{seen[key]}" * (seen[key] > 1)
            found.append((where, Item(id=key, texts=texts, answers=answers)))
    audit.refuse_if_nothing_is_left(len(found))
    if not found:
        raise BadInput("{} has no records. Add some.", files[0])
    if any(item.answers for _, item in found):
        for where, item in ((where, item) for where, item in found if not item.answers):
            what = tr("questions that have no answer, and count in no score")
            audit.note("left_out", "unanswered", what, tr("{}: {}", where, item.id))
    return [item for _, item in found]


def _texts_and_answers(
    fields: dict[str, Any], template: Template, where: str
) -> tuple[dict[str, str], list[str]]:
    given, name = _field(fields, template.answer), column_name(template.answer)
    if given is None and name not in fields and (near := get_close_matches(name, fields, 1, 0.8)):
        raise BadInput("{} has no field {}. Did you mean {}?", where, template.answer, near[0])
    answers = _answers(given, where)
    if template.kind == "generation":
        texts = {"": _filled(template.prompt, fields, where)}
    elif unknown := {answer.strip() for answer in answers} - template.labels.keys():
        raise BadInput(
            "{} has the label {!r}. {}", where, min(unknown), suggest(min(unknown), template.labels)
        )
    else:
        answers = [answer.strip() for answer in answers]
        texts = {
            key: _filled(template.prompt, fields | {_LABEL: words}, where)
            for key, words in template.labels.items()
        }
    if not all(texts.values()):
        raise BadInput("{} gives an empty prompt. Fill it in, or remove it.", where)
    return texts, answers


def _field(fields: Mapping[str, Any], wanted: str) -> Any:
    """Under its own name, or else another for the same. The innermost record's comes last."""
    if (name := column_name(wanted)) in fields:
        return fields[name]
    columns = columns_of("task")
    alike = [x for x in fields if columns.ours(x) and columns.ours(x) == columns.ours(name)]
    return fields[alike[-1]] if alike else None


def _answers(given: object, where: str) -> list[str]:
    """One, a list, or either of SQuAD's forms."""

    def text_of(one: object) -> object:
        if isinstance(one, dict) and "text" not in one:
            raise BadInput("{} has an answer with no `text`. Give it one.", where)
        return one["text"] if isinstance(one, dict) else one

    listed = given if isinstance(given := text_of(given), list) else [given]
    return [as_typed(text) for text in map(text_of, listed) if text not in (None, "")]


def _records(file: Path, template: Template, audit: Audit) -> Iterator[tuple[str, dict[str, Any]]]:
    wanted = [name for name in _FIELD.findall(template.prompt) if name != _LABEL]
    known, columns = columns_of("task"), Columns()
    for name in map(column_name, [*wanted, template.answer]):
        columns[spelling(name)] = name
    for name in [*columns.values()]:
        columns |= {x: name for x in known if known[x] == known.ours(name) and x not in columns}
    levels = [*dict.fromkeys([*_LEVELS, column_name(template.each or _LEVELS[-1])])]
    for row in read_table(file, wanted or [template.answer], columns, audit=audit):
        with audit.row():
            fields = row.cells | row.nested | _saved_as_text(row, [template.answer, *levels])
            yield from ((row.where, one) for one in _flattened(fields, levels, wanted))


def _saved_as_text(row: Row, names: list[str]) -> dict[str, Any]:
    """Lists and objects that a CSV holds as JSON. An answer such as `[1, 2]` is text."""
    found = {x: row.structured(x) for x in map(column_name, names) if x in row.cells}
    return {
        name: one
        for name, one in found.items()
        if (isinstance(one, dict) and "text" in one)
        or (isinstance(one, list) and one and all(isinstance(x, str | dict) for x in one))
    }


def _flattened(
    fields: dict[str, Any], levels: list[str], wanted: list[str]
) -> Iterator[dict[str, Any]]:
    """Each question with the fields of all that holds it."""
    for at, level in enumerate(levels):
        inner = fields.get(level)
        is_list = isinstance(inner, list) and all(isinstance(one, dict) for one in inner)
        if is_list and level not in map(column_name, wanted):
            for one in fields[level]:
                own = {column_name(key): value for key, value in one.items()}
                outer = {key: value for key, value in fields.items() if key not in {level, *own}}
                yield from _flattened(outer | own, levels[at + 1 :], wanted)
            return
    yield fields


def _filled(prompt: str, fields: Mapping[str, Any], where: str) -> str:
    """In one pass, so that braces in a record stay text."""

    def value(found: re.Match[str]) -> str:
        if (given := _field(fields, name := column_name(found[1]))) is None:
            raise BadInput("{} has no field {}. {}", where, found[1], suggest(name, fields))
        return as_typed(given)

    return _FIELD.sub(value, prompt)
