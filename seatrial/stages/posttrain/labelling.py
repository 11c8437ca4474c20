"""The labeller's parts of the SFT recipe, in order: sorting, golden templates, and selection."""

from collections.abc import Callable, Sequence
from pathlib import Path

from seatrial.core.errors import BadInput
from seatrial.core.messages import tr
from seatrial.core.results import Findings
from seatrial.files.audit import Audit
from seatrial.model.config import shape_in
from seatrial.stages.evaluate import find_model
from seatrial.stages.posttrain.abilities import (
    Candidate,
    Split,
    candidates_of,
    select,
    write_selection,
)
from seatrial.stages.posttrain.categories import (
    Label,
    opening,
    read_categories,
    read_labels,
    sort_questions,
)
from seatrial.stages.posttrain.conversations import Conversation, taken_evenly
from seatrial.stages.posttrain.golden import answer_to_templates, read_questions, read_templates
from seatrial.stages.posttrain.labeller import Labeller
from seatrial.stages.posttrain.runner import JobRunner
from seatrial.stages.posttrain.spec import PosttrainSpec
from seatrial.stages.posttrain.templating import Chat


def labelling_files(spec: PosttrainSpec) -> list[Path]:
    labeller, golden = spec.labeller, spec.golden
    files = (labeller.categories, labeller.labels, golden.questions, golden.templates)
    return [file for file in (*files, spec.abilities.held_out) if file and spec.uses_labeller]


def check_labelling(spec: PosttrainSpec) -> None:
    if not spec.uses_labeller:
        return
    if not (spec.is_demo or spec.sft or spec.golden.questions) and (
        spec.golden.enabled or not spec.synthesis.tree
    ):
        raise BadInput("The labeller has no samples. Set posttrain.sft.")
    categories, audit = read_categories(spec.labeller.categories), Audit(spec.strict)
    if spec.labeller.labels:
        read_labels(spec.labeller.labels, categories, audit)
    if spec.golden.templates:
        read_templates(spec.golden.templates, categories)
    if spec.golden.questions:
        read_questions(spec.golden.questions, audit)
    if spec.labeller.model and not spec.labeller.endpoint:
        shape_in(find_model(spec.labeller.model, key="posttrain.labeller.model"))


def label_samples(
    split: Split,
    wanted: Sequence[Conversation],
    is_held_out: Callable[[Conversation], bool],
    model: Path,
    runner: JobRunner,
    seed: int,
    keep: Callable[[Findings], None],
) -> tuple[Split, list[Candidate]]:
    """What goes on to SFT, and selection's candidates. `wanted` is the user's own held-out set."""
    spec, audit = runner.spec, Audit(runner.spec.strict)
    labeller, candidates = Labeller(model, runner, audit), list[Candidate]()
    try:
        given = read_questions(spec.golden.questions, audit) if spec.golden.questions else []
        questions = taken_evenly(given, spec.limit)
        every = [*(one for one, _ in split), *wanted, *questions]
        if not (split or questions):
            raise BadInput("The labeller has no samples. Set posttrain.sft.")
        labels = sort_questions(map(opening, every), labeller, audit)
        keep(Findings(files={"posttrain/categories": runner.out / "categories.jsonl"}))
        if spec.golden.enabled:
            split = _with_golden(split, questions, is_held_out, labels, labeller, seed, keep)
        if spec.abilities.enabled:
            # SFT's own `Chat` counts what is cut, and would count it twice.
            chat = Chat(model, spec.template, runner.seq_len)
            pool = [(one, False) for one, is_held in split if not is_held]
            own = [*pool, *((one, True) for one in wanted)] if wanted else split
            select(candidates := candidates_of(own, labels, chat, seed), model, runner, audit)
            keep(write_selection(candidates, runner))
            split = _selected(split, wanted, candidates)
    finally:  # what was left out explains a refusal too
        keep(audit.report("posttrain/labelling", runner.out, runner.sink))
    return split, candidates


def _selected(
    split: Split, wanted: Sequence[Conversation], candidates: Sequence[Candidate]
) -> Split:
    """SFT is not validated on guides. It is given what could not be tokenised, to count it."""
    parts = {id(one.conversation): one for one in candidates}
    going = [
        (one, is_held_out)
        for one, is_held_out in split
        if not (known := parts.get(id(one))) or known.is_kept or known.part == "test"
    ]
    return going + [(one, True) for one in wanted if id(one) not in parts]


def _with_golden(
    split: Split,
    questions: Sequence[Conversation],
    is_held_out: Callable[[Conversation], bool],
    labels: dict[str, Label],
    labeller: Labeller,
    seed: int,
    keep: Callable[[Findings], None],
) -> Split:
    """Held-out samples shape no template, and keep their replies."""
    audit = labeller.audit
    samples = [one for one, is_held in split if not is_held and _is_lone_question(one)]
    # Written answers are held out only where there are no others.
    has_others, asked = any(is_held for _, is_held in split), [] if questions else samples
    for one in questions:
        if has_others and is_held_out(one):
            what = tr("questions to answer that are held out")
            audit.note("left_out", "held_out", what, one.where)
        else:
            asked.append(one)
    answers, found = answer_to_templates(samples, asked, labels, labeller, audit)
    keep(found)
    file = found.files["posttrain/golden"]
    written = [
        Conversation(f"{file}, line {line}", ({"role": "user", "content": question},), answer)
        for line, (question, answer) in enumerate(answers.items(), 1)
    ]
    if not written:
        raise BadInput(
            "{} wrote no sound answer to a template: see {}. Choose a stronger "
            "posttrain.labeller.model, or raise posttrain.labeller.max_new_tokens.",
            labeller.name,
            found.files["posttrain/golden_dropped"],
        )
    if not questions:
        replaced = {id(one): one for one in samples if opening(one) in answers}
        for one in replaced.values():
            what = tr("replies that an answer to a template replaced")
            audit.note("changed", "replies", what, one.where)
        split = [pair for pair in split if id(pair[0]) not in replaced]
    lowest = -1 if has_others else min(one.lot(seed) for one in written)
    return [*split, *((one, is_held_out(one) or one.lot(seed) == lowest) for one in written)]


def _is_lone_question(one: Conversation) -> bool:
    """With no history, system prompt, tools or reasoning, which a new answer would ignore."""
    return len(one.prompt) == 1 and not (one.tools or one.calls or "</think>" in one.reply)
