"""The posttrain stage: synthesis, then SFT, then preferences. Each may be left out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seatrial.core.errors import BadInput
from seatrial.core.installed import require
from seatrial.core.results import Findings
from seatrial.core.store import Store, key_of
from seatrial.core.updates import Notice, Progress, Sink, ignore
from seatrial.core.writing import sha256_of
from seatrial.files.audit import Audit
from seatrial.model.config import shape_in
from seatrial.stages.demo import demo_folder
from seatrial.stages.emulation import labelled
from seatrial.stages.evaluate import find_model, weights_hash
from seatrial.stages.posttrain.abilities import Candidate, report_abilities
from seatrial.stages.posttrain.conversations import (
    Conversation,
    pairs_of,
    read_instructions,
    read_preferences,
)
from seatrial.stages.posttrain.knowledge import instructions_of, tree_file
from seatrial.stages.posttrain.labelling import check_labelling, label_samples, labelling_files
from seatrial.stages.posttrain.phases import align, supervise, tokenised
from seatrial.stages.posttrain.runner import JobRunner, PosttrainSetup, check_setup
from seatrial.stages.posttrain.spec import PosttrainSpec
from seatrial.stages.posttrain.synthesis import synthesise
from seatrial.stages.posttrain.templating import Chat, read_template

_PLACES: dict[str, Any] = {
    **dict.fromkeys(("enabled", "model", "sft", "preferences", "template", "micro_batch"), True),
    "strict": True,
    "synthesis": {"tree", "endpoint"},
    "labeller": {"endpoint", "categories", "labels"},
    "golden": {"questions", "templates"},
    "abilities": {"held_out"},
}


@dataclass(frozen=True)
class Posttrained:
    model: Path
    findings: Findings


def starting_model(spec: PosttrainSpec) -> Path:
    model = find_model(str(spec.model), key="posttrain.model")
    if not (model / "config.json").exists() or shape_in(model)[0].is_scorer:
        raise BadInput(
            "posttrain.model={} is a checkpoint or a reward model. Give a language model's "
            "folder, such as a finished run's train/model.",
            spec.model,
        )
    if shape_in(model)[0].patches:
        raise BadInput(
            "{} is for models of text alone, and this one reads pictures. Drop it.", "posttrain"
        )
    return model


def check_posttraining(spec: PosttrainSpec, setup: PosttrainSetup) -> None:
    require("posttrain", "transformers")
    if spec.global_batch % (ranks := setup.tuning_layout.dp * (spec.micro_batch or 1)):
        raise BadInput(
            "posttrain.global_batch={} cannot be shared among the data ranks' micro-batches. Set "
            "it to a multiple of {}.",
            spec.global_batch,
            ranks,
        )
    if spec.sft:
        read_instructions(spec.sft, audit=Audit(spec.strict))
    if spec.preferences:
        read_preferences(spec.preferences, audit=Audit(spec.strict))
    if spec.abilities.held_out:
        read_instructions(spec.abilities.held_out, audit=Audit(spec.strict))
    check_labelling(spec)
    if spec.template:
        read_template(spec.template)
    if (synthesis := spec.synthesis).tree:
        instructions_of(synthesis.tree, synthesis.each, setup.seed)
        if synthesis.generator and not synthesis.endpoint:
            shape_in(find_model(synthesis.generator, key="posttrain.synthesis.generator"))
    if spec.model:
        Chat(model := starting_model(spec), spec.template, check_setup(spec, setup, model))


def posttraining_hash(spec: PosttrainSpec) -> str:
    """A hash of post-training's settings and its files' contents, wherever those lie."""
    places = _PLACES | dict.fromkeys(spec.unused_sections, True)
    return key_of(spec.model_dump(mode="json", exclude=places), inputs_hashes(spec))


def inputs_hashes(spec: PosttrainSpec) -> list[str]:
    tree = tree_file(spec.synthesis.tree) if spec.synthesis.tree else None
    files = (spec.sft, spec.preferences, spec.template, tree, *labelling_files(spec))
    hashes = [sha256_of(file) for file in files if file]
    return [*hashes, weights_hash(starting_model(spec))] if spec.model else hashes


def posttrain(
    spec: PosttrainSpec,
    setup: PosttrainSetup,
    model: Path,
    store: Store,
    out: Path,
    sink: Sink = ignore,
    keep: Callable[[Findings], None] = lambda _: None,
    data_seed: int = 0,
) -> Posttrained:
    """`keep` is given each part's findings as it ends, in case a later one fails."""
    sink(Progress("reading the conversations", 0, 0))
    seq_len, start, findings = check_setup(spec, setup, model), model, Findings()
    chat, audit = Chat(model, spec.template, seq_len, Audit(spec.strict)), Audit(spec.strict)
    runner = JobRunner(spec, setup, chat.save(out / "tokenizer"), seq_len, out, sink)
    sft, preferences = spec.sft, spec.preferences
    if spec.is_demo:
        folder = demo_folder(store, data_seed) / "posttrain"
        sft, preferences = folder / "sft.jsonl", folder / "preferences.jsonl"
        sink(
            Notice(
                "The post-training data is the demo's: generated questions about invented things."
            )
        )
    conversations = read_instructions(sft, spec.limit, audit) if sft else []
    groups = read_preferences(preferences, spec.limit, audit) if preferences else []

    def add(found: Findings) -> None:
        nonlocal findings
        keep(findings := findings | labelled(found, setup.cluster))

    own_file = spec.abilities.held_out
    wanted = read_instructions(own_file, audit=audit) if own_file else []
    is_held_out = _split(
        spec.val_share, data_seed, conversations, [g[0].conversation for g in groups], also=wanted
    )
    sides = [[g for g in groups if is_held_out(g[0].conversation) == x] for x in (False, True)]
    paired = [pairs_of(side, audit) for side in sides]
    add(audit.report("posttrain/reading", out, sink))
    is_aligned = groups and (spec.reward.enabled or spec.dpo.enabled)
    pairs = tokenised(paired, chat) if is_aligned else None
    split = [(one, is_held_out(one)) for one in conversations]
    if spec.synthesis.tree:
        synthetic, found = synthesise(model, runner)
        add(found)
        if conversations:  # then only real samples are held out
            split += [(one, False) for one in synthetic if not is_held_out(one)]
        elif len({one.lot(data_seed) for one in synthetic}) > 1:
            own = _split(spec.val_share, data_seed, synthetic)
            split = [(one, own(one) or is_held_out(one)) for one in synthetic]
            split *= spec.tune.enabled or spec.uses_labeller
        else:
            sink(Notice("Too few synthetic samples were kept for SFT. Choose a better generator."))
    candidates: list[Candidate] = []
    if spec.uses_labeller:
        split, candidates = label_samples(split, wanted, is_held_out, model, runner, data_seed, add)
    if split and (spec.tune.enabled or spec.filter.enabled):
        model, found = supervise(split, model, chat, runner)
        add(found)
    if candidates:
        add(report_abilities(candidates, start, model, runner))
    if pairs:
        model, found = align(pairs, model, chat, runner)
        add(found)
    add(Findings(environment={"posttrain_hash": posttraining_hash(spec)}))
    add(chat.audit.report("posttrain/template", out, sink))
    if model != start:
        add(Findings(files={"posttrain/model": model}))
    return Posttrained(model, findings)


def _split(
    share: float, seed: int, *files: Sequence[Conversation], also: Sequence[Conversation] = ()
) -> Callable[[Conversation], bool]:
    """Whether a prompt is held out, of every file alike. Each file has one at least."""
    lowest = {min(one.lot(seed) for one in file) for file in files if file}
    lowest |= {one.lot(seed) for one in also}
    return lambda one: one.lot(seed) <= share or one.lot(seed) in lowest
