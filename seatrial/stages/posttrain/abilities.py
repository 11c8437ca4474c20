"""Selection by ability: keeps the samples that most lower each ability's held-out loss.

To first order, a step of Adam on a sample z lowers the loss on a held-out set H by
lr * g(z)' P g(H), where P is Adam's diagonal preconditioner. That is symmetric in z and H. So a
probe is tuned on H, and a sample's influence is how much its own loss has fallen. It takes two
forward passes a sample, no gradient of any, and only such layouts as can train the model anyway.
"""

import math
import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from seatrial.core.errors import BadInput
from seatrial.core.messages import tr
from seatrial.core.results import Findings
from seatrial.core.secrets import redact
from seatrial.core.updates import Notice
from seatrial.core.writing import write_json_lines
from seatrial.files.audit import Audit
from seatrial.stages.posttrain.categories import ABILITIES, Label, fields_of, opening
from seatrial.stages.posttrain.conversations import Conversation
from seatrial.stages.posttrain.labeller import ORIGIN
from seatrial.stages.posttrain.runner import JobRunner
from seatrial.stages.posttrain.spec import PhaseSpec
from seatrial.stages.posttrain.templating import Chat, parts_of
from seatrial.training.dataset import Example, Text
from seatrial.training.job import Tuning

Split = list[tuple[Conversation, bool]]
"""Each conversation, with whether it is held out."""
Part = Literal["pool", "guide", "test"]
"""Guides steer the selection. Tests measure it, so nothing is chosen by them."""

# Of an ability. A longer probe would leave the first order behind.
_MOST_GUIDES, _MOST_TESTS = 256, 512


@dataclass
class Candidate:
    conversation: Conversation
    texts: list[Text]
    """Several, where the chat template rewrites earlier replies."""
    label: Label | None
    part: Part = "pool"
    influence: float | None = None
    is_kept: bool = False

    @property
    def ability(self) -> str | None:
        return self.label.category.ability if self.label else None

    @property
    def tokens(self) -> int:
        """Those that have a loss."""
        return sum(text.scored for text in self.texts)


def examples_of(candidates: Sequence[Candidate]) -> list[Example]:
    return [Example(texts=[text]) for one in candidates for text in one.texts]


def scores_of(
    label: str, model: Path, candidates: Sequence[Candidate], runner: JobRunner
) -> list[float]:
    """The log-probability of each one's replies."""
    scores = iter(runner.scores(label, model, [text for one in candidates for text in one.texts]))
    return [sum(next(scores) for _ in one.texts) for one in candidates]


def candidates_of(
    split: Split, labels: Mapping[str, Label], chat: Chat, seed: int
) -> list[Candidate]:
    """Each ability's held-out prompts take turns to be guides and tests."""
    found, prompts = [], defaultdict[str | None, dict[float, list[Candidate]]](dict)
    for conversation, is_held_out in split:
        if text := chat.text(conversation):
            label = labels.get(opening(conversation))
            found.append(one := Candidate(conversation, parts_of(text), label))
            if is_held_out:
                one.part = "test"
                prompts[one.ability].setdefault(conversation.lot(seed), []).append(one)
    # Two spellings of a prompt may have been sorted apart, and must still be on one side.
    sides: dict[float, Part] = {}
    for ability in ABILITIES:
        guides = 0
        for turn, lot in enumerate(sorted(prompts[ability])):
            sides.setdefault(lot, "test" if turn % 2 or guides >= _MOST_GUIDES else "guide")
            guides += len(prompts[ability][lot]) * (sides[lot] == "guide")
    for one in (one for one in found if one.part != "pool"):
        one.part = sides.get(one.conversation.lot(seed), "test")
    return found


def among(candidates: Sequence[Candidate], ability: str | None, part: Part) -> list[Candidate]:
    return [one for one in candidates if (one.ability, one.part) == (ability, part)]


def select(candidates: Sequence[Candidate], model: Path, runner: JobRunner, audit: Audit) -> None:
    """Marks the share of each ability's pool that has the greatest influence on its guides."""
    for one in among(candidates, None, "pool"):
        what = tr("samples whose question has no category")
        audit.note("left_out", "unsorted_samples", what, one.conversation.where)
    share, ranked = runner.spec.abilities.share, False
    for ability in ABILITIES:
        pool, guides = among(candidates, ability, "pool"), among(candidates, ability, "guide")
        if pool and guides:
            _weigh(pool, _probe(ability, guides, model, runner), model, runner)
            pool.sort(key=lambda one: -(one.influence or 0))
            del pool[math.ceil(round(share * len(pool), 6)) :]
            ranked = True
        elif pool:
            text = tr(
                "No held-out sample is of {}, so all its samples are kept. Raise "
                "posttrain.val_share, or add some to posttrain.abilities.held_out.",
                ability,
            )
            runner.sink(Notice(text))
        for one in pool:
            one.is_kept = True
    if not ranked:
        raise BadInput(
            "No ability has both samples to choose from and held-out ones. Add samples, raise "
            "posttrain.val_share, or give posttrain.abilities.held_out."
        )


def _probe(ability: str, guides: Sequence[Candidate], model: Path, runner: JobRunner) -> Path:
    """One epoch on the guides, at SFT's rate. It is only scored with, and never trained further."""
    examples = examples_of(guides)
    phase = PhaseSpec(epochs=1, lr=runner.spec.tune.lr)
    unsaved = runner.setup.checkpoint.model_copy(update={"final": False})
    brief = replace(
        runner,
        spec=runner.spec.model_copy(update={"validations": 1}),
        setup=replace(runner.setup, checkpoint=unsaved),
    )
    name, tuning = f"probe_{ability}", Tuning(objective="sft")
    probe, _ = brief.train(name, phase, tuning, model, (examples, examples[:1]))
    shutil.rmtree(probe.with_name("checkpoints"), ignore_errors=True)
    return probe


def _weigh(pool: Sequence[Candidate], probe: Path, model: Path, runner: JobRunner) -> None:
    before = scores_of(tr("scoring the samples"), model, pool, runner)
    after = scores_of(tr("scoring their influence"), probe, pool, runner)
    if before == after:
        raise BadInput(
            "The held-out samples did not move the model, so none can be ranked. Raise "
            "posttrain.tune.lr."
        )
    for one, old, new in zip(pool, before, after, strict=True):
        # The sum would favour long replies, and the mean short ones. Adam divides a step by its
        # gradient's size, which grows as the root of the tokens, so this is nearly a cosine.
        one.influence = (new - old) / math.sqrt(one.tokens)


def write_selection(candidates: Sequence[Candidate], runner: JobRunner) -> Findings:
    folder, model = runner.out, redact(runner.spec.model or "the trial's model")
    scores = (
        {"source": one.conversation.where, **fields_of(one.label), "part": one.part}
        | {"tokens": one.tokens, "influence": one.influence, "is_kept": one.is_kept}
        for one in candidates
    )
    kept = (
        {**row_of(one.conversation), **fields_of(one.label), "source": one.conversation.where}
        | {"origin": ORIGIN, "selected_by": model}
        for one in candidates
        if one.is_kept
    )
    files = {
        "posttrain/influences": write_json_lines(folder / "influences.jsonl", scores),
        "posttrain/selected": write_json_lines(folder / "selected.jsonl", kept),
    }
    return Findings(files=files)


def row_of(conversation: Conversation) -> dict[str, object]:
    """As `posttrain.sft` reads it."""
    tools = {"tools": conversation.tools} if conversation.tools else {}
    return {"messages": conversation.turns, **tools}


def report_abilities(
    candidates: Sequence[Candidate], start: Path, tuned: Path, runner: JobRunner
) -> Findings:
    """Each ability's and each category's counts, and its tests' loss before and after SFT."""
    tests = []
    for ability in ABILITIES:
        own = among(candidates, ability, "test")
        tests += own[:: math.ceil(len(own) / _MOST_TESTS) or 1]
    models = {"loss_before": start} | ({"loss_after": tuned} if tuned != start else {})
    label = tr("testing the abilities")
    scores = {
        when: dict(zip(map(id, tests), scores_of(label, model, tests, runner), strict=True))
        for when, model in models.items()
    }
    groups = defaultdict[tuple[str, str], list[Candidate]](list)
    for one in candidates:
        for name in ("", one.label.category.name) if one.label else ():
            groups[str(one.ability), name].append(one)
    rows, metrics = [], dict[str, float]()
    for (ability, name), group in sorted(groups.items()):
        tested = [one for one in group if id(one) in scores["loss_before"]]
        figures: dict[str, float] = {
            "samples": sum(one.part == "pool" for one in group),
            "kept": sum(one.is_kept for one in group),
            "guides": sum(one.part == "guide" for one in group),
            "tests": len(tested),
        }
        for when, score in scores.items() if tested else ():
            tokens = sum(one.tokens for one in tested)
            figures[when] = -sum(score[id(one)] for one in tested) / tokens
        rows.append({"ability": ability, "category": name or None, **figures})
        if not name:  # a category's name is the user's text, which no metric's name holds
            metrics |= {f"posttrain/abilities/{ability}/{x}": n for x, n in figures.items()}
    file = write_json_lines(runner.out / "abilities.jsonl", rows)
    return Findings(metrics, files={"posttrain/abilities": file})
