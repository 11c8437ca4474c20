"""Post-training's phases: SFT on selected samples, a reward model, and DPO."""

import math
import shutil
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

import numpy as np

from seatrial.checkpoint.manifest import PICKED_FILE, Picked
from seatrial.core.errors import BadInput
from seatrial.core.messages import ngettext, tr
from seatrial.core.results import Findings
from seatrial.core.updates import Notice
from seatrial.core.writing import write_json_lines
from seatrial.evaluation.metrics import named, over_questions
from seatrial.files.tables import read_table
from seatrial.stages.posttrain.conversations import Conversation, Pair
from seatrial.stages.posttrain.runner import JobRunner
from seatrial.stages.posttrain.spec import FilterSpec
from seatrial.stages.posttrain.templating import Chat, parts_of
from seatrial.training.dataset import Example, Text
from seatrial.training.job import Tuning

_SFT = Tuning(objective="sft")
_TINY = 1e-9

_CLUSTERS_A_ROOT = 4

Paired = list[tuple[Pair, Example]]


@dataclass
class Sample:
    """A row of the scores' file."""

    source: str
    is_held_out: bool
    perplexity: float | None = None
    ifd: float | None = None
    """Its reply's loss, over that loss without the instruction. Above 1, the instruction hurts."""
    learnability: float | None = None
    """The share of its loss that a trial run on all the samples takes away."""
    cluster: int | None = None
    dropped: str | None = None


def supervise(
    conversations: Sequence[tuple[Conversation, bool]], model: Path, chat: Chat, runner: JobRunner
) -> tuple[Path, Findings]:
    """Runs SFT. Each conversation comes with whether it is held out."""
    spec, samples, texts = runner.spec, [], []
    for conversation, is_held_out in conversations:
        if text := chat.text(conversation):
            samples.append(Sample(conversation.where, is_held_out))
            texts.append(text)
    chat.audit.refuse_if_nothing_is_left(len(texts))
    _sft_examples(samples, texts)  # too few are refused before any is scored
    if spec.filter.enabled or spec.select < 1:
        _score_and_choose(samples, texts, model, chat, runner)
    file = write_json_lines(runner.out / "scores.jsonl", map(asdict, samples))
    examples = _sft_examples(samples, texts)
    dropped = Counter(one.dropped for one in samples if one.dropped)
    measured: dict[str, float] = {f"sft_dropped/{why}": count for why, count in dropped.items()}
    kept = Counter(one.is_held_out for one in samples if not one.dropped)
    measured |= {"sft_samples": kept[False], "sft_held_out": kept[True]}
    findings = Findings(files={"posttrain/scores": file})
    if spec.tune.enabled:
        model, trained = runner.train("sft", spec.tune, _SFT, model, examples)
        first = read_table(trained.files["posttrain/sft/validation"], ["loss"])[0]
        before = float(first.cells["loss"])
        picked = Picked.model_validate_json((model / PICKED_FILE).read_bytes())
        measured |= {"sft_loss_before": before, "sft_loss_after": picked.val_loss}
        measured |= {"sft_picked_step": picked.step}
        findings |= trained
        if picked.val_loss >= before:
            runner.sink(Notice("SFT never lowered the held-out loss. Lower posttrain.tune.lr."))
    return model, findings | Findings({f"posttrain/{name}": x for name, x in measured.items()})


def _score_and_choose(
    samples: Sequence[Sample], texts: Sequence[Text], model: Path, chat: Chat, runner: JobRunner
) -> None:
    spec, lasts = runner.spec, [text.last_reply_alone() for text in texts]
    answers = runner.ask(tr("scoring the samples"), model, lasts, embeds=True)
    if spec.filter.enabled:
        bare = runner.scores(
            tr("scoring the replies alone"), model, [*map(chat.uninstructed, lasts)]
        )
        for sample, text, answer, alone in zip(samples, lasts, answers, bare, strict=True):
            sample.perplexity = math.exp(min(700, -answer.score / text.scored))
            sample.ifd = answer.score / min(-_TINY, alone)
        if spec.filter.learnability:
            tried, _ = runner.train(
                "learnability", spec.tune, _SFT, model, _sft_examples(samples, texts)
            )
            shutil.rmtree(tried.with_name("checkpoints"), ignore_errors=True)
            learnt = runner.scores(tr("scoring what was learnt"), tried, lasts)
            for sample, answer, after in zip(samples, answers, learnt, strict=True):
                sample.learnability = 1 - after / min(-_TINY, answer.score)
        drop_the_worst(samples, spec.filter)
    keep_representatives(
        samples, [one.embedding for one in answers], spec.select, runner.setup.seed
    )


def _sft_examples(
    samples: Sequence[Sample], texts: Sequence[Text]
) -> tuple[list[Example], list[Example]]:
    sides: tuple[list[Example], list[Example]] = ([], [])
    for sample, text in zip(samples, texts, strict=True):
        if not sample.dropped:
            sides[sample.is_held_out].extend(Example(texts=[one]) for one in parts_of(text))
    if not all(sides):
        raise BadInput(
            ngettext(
                "SFT is left with {} sample to train on and {} held out, and needs one of each. "
                "Add samples, raise posttrain.seq_len or posttrain.val_share, or set "
                "posttrain.filter.enabled=false.",
                "SFT is left with {} samples to train on and {} held out, and needs one of each. "
                "Add samples, raise posttrain.seq_len or posttrain.val_share, or set "
                "posttrain.filter.enabled=false.",
                len(sides[0]),
                len(sides[0]),
                len(sides[1]),
            )
        )
    return sides


def drop_the_worst(samples: Sequence[Sample], spec: FilterSpec) -> None:
    own = [sample for sample in samples if not sample.is_held_out]
    hardest = sorted(own, key=lambda sample: -(sample.perplexity or 0))
    dullest = sorted(own, key=lambda sample: sample.learnability or 0)
    worst = {
        "ifd": [one for one in own if (one.ifd or 0) > (spec.max_ifd or math.inf)],
        "perplexity": hardest[: int(spec.perplexity * len(own))],
        "learnability": dullest[: int(spec.learnability * len(own))],
    }
    for reason, found in worst.items():
        for sample in found:
            sample.dropped = sample.dropped or reason


def keep_representatives(
    samples: Sequence[Sample], embeddings: Sequence[Sequence[float]], share: float, seed: int
) -> None:
    """The clusters take turns to give their most central sample, so crowded ones lose the most."""
    from sklearn.cluster import MiniBatchKMeans
    from sklearn.preprocessing import normalize

    rows = [n for n, one in enumerate(samples) if not (one.is_held_out or one.dropped)]
    if (keep := math.ceil(share * len(rows))) == len(rows):
        return
    vectors = np.array(embeddings)[rows]
    vectors = normalize(vectors - vectors.mean(0))
    count = min(keep, round(_CLUSTERS_A_ROOT * math.sqrt(len(rows))))
    with warnings.catch_warnings():  # equal prompts leave clusters empty
        warnings.simplefilter("ignore")
        # By default it would dissolve the small clusters, which are the ones to keep.
        model = MiniBatchKMeans(count, random_state=seed, reassignment_ratio=0).fit(vectors)
    distances = np.linalg.norm(vectors - model.cluster_centers_[model.labels_], axis=1)
    taken, turns = np.zeros(count, int), np.empty(len(rows), int)
    for place in np.argsort(distances, kind="stable"):
        samples[rows[place]].cluster = cluster = int(model.labels_[place])
        turns[place], taken[cluster] = taken[cluster], taken[cluster] + 1
    for place in np.lexsort((distances, turns))[keep:]:
        samples[rows[place]].dropped = "clustering"


def tokenised(sides: Sequence[Sequence[Pair]], chat: Chat) -> tuple[Paired, Paired]:
    """The tokenised preference pairs: those to train on, and those held out."""
    train, val = (_tokenised(side, chat) for side in sides)
    chat.audit.refuse_if_nothing_is_left(len(train) + len(val))
    if not (train and val):
        raise BadInput(
            ngettext(
                "The preferences give {} pair to train on and {} held out, and one of each is "
                "needed. Add prompts, or raise posttrain.seq_len or posttrain.val_share.",
                "The preferences give {} pairs to train on and {} held out, and one of each is "
                "needed. Add prompts, or raise posttrain.seq_len or posttrain.val_share.",
                len(train),
                len(train),
                len(val),
            )
        )
    return train, val


def align(
    pairs: tuple[Paired, Paired], model: Path, chat: Chat, runner: JobRunner
) -> tuple[Path, Findings]:
    spec, (train, val) = runner.spec, pairs
    findings = Findings({"posttrain/pairs": len(train), "posttrain/pairs_held_out": len(val)})
    sampled: list[Example] = []
    if spec.reward.enabled:
        tuning, examples = Tuning(objective="reward"), (_pair_examples(train), _pair_examples(val))
        judge, trained = runner.train("reward", spec.reward, tuning, model, examples)
        rewards = _scores(tr("testing the reward model"), judge, examples[1], runner)
        margins = [chosen - rejected for chosen, rejected in rewards]
        for name in ("reward_accuracy", "preference_accuracy"):  # DPO's takes the second's place
            findings |= Findings(_accuracy(name, val, margins))
        findings |= trained
        if spec.sampling.enabled:
            sampled, found = _west_of_n(train, model, judge, chat, runner)
            findings |= found
    for pair in (one for one, _ in (*train, *val) if spec.dpo.enabled and not one.shares_prompt):
        what = tr("pairs whose sides have different prompts, which DPO cannot use")
        chat.audit.note("left_out", "other_prompts", what, pair.chosen.where)
    train, val = ([one for one in side if one[0].shares_prompt] for side in (train, val))
    if spec.dpo.enabled and not (val and (train or sampled)):
        runner.sink(Notice("There was no DPO: it needs held-out pairs that answer one prompt."))
    elif spec.dpo.enabled:
        model, found = _dpo([*_pair_examples(train), *sampled], val, model, runner)
        findings |= found
    return model, findings


def _tokenised(pairs: Sequence[Pair], chat: Chat) -> Paired:
    """Tokenises pairs, and drops those that truncation has made equal."""
    sides = {id(side): side for pair in pairs for side in (pair.chosen, pair.rejected)}
    texts = {key: chat.text(side, last_alone=True) for key, side in sides.items()}
    paired = []
    for pair in pairs:
        chosen, rejected = texts[id(pair.chosen)], texts[id(pair.rejected)]
        if chosen and rejected and chosen.tokens != rejected.tokens:
            paired.append((pair, Example(texts=[chosen, rejected])))
        else:
            what = tr("pairs that lost a side, or whose sides are equal within posttrain.seq_len")
            chat.audit.note("left_out", "pairs", what, pair.chosen.where)
    return paired


def _pair_examples(paired: Paired) -> list[Example]:
    return [example for _, example in paired]


def _scores(
    label: str, model: Path, examples: Sequence[Example], runner: JobRunner
) -> list[list[float]]:
    """A reply of a ranked list is in several pairs, and is scored once."""
    texts = {tuple(text.tokens): text for example in examples for text in example.texts}
    scores = dict(zip(texts, runner.scores(label, model, [*texts.values()]), strict=True))
    return [[scores[tuple(text.tokens)] for text in example.texts] for example in examples]


def _accuracy(name: str, paired: Paired, margins: Sequence[float]) -> dict[str, float]:
    """A prompt's pairs share replies, so the interval counts prompts."""
    prompts = len({pair.chosen.lot(0) for pair, _ in paired})
    share = fmean(1.0 if margin > 0 else 0.5 * (margin == 0) for margin in margins)
    return named(f"posttrain/{name}", over_questions([(share * prompts, prompts)]))


def _west_of_n(
    train: Paired, model: Path, judge: Path, chat: Chat, runner: JobRunner
) -> tuple[list[Example], Findings]:
    spec = runner.spec.sampling
    openings = {
        tuple(one.texts[0].tokens[: one.texts[0].replies[0][0]]): pair for pair, one in train
    }
    prompts = sorted(openings, key=lambda tokens: openings[tokens].chosen.lot(-1))[: spec.prompts]
    sampled = runner.sample(tr("sampling replies"), model, prompts, chat, spec, spec.replies)
    groups = [
        Example(texts=[chat.completed(prompt, reply) for reply in own])
        for prompt, own in zip(prompts, sampled, strict=True)
    ]
    examples, rows = [], []
    for prompt, group, rewards in zip(
        prompts, groups, _scores(tr("judging them"), judge, groups, runner), strict=True
    ):
        best, worst = rewards.index(max(rewards)), rewards.index(min(rewards))
        if best != worst:
            examples.append(Example(texts=[group.texts[best], group.texts[worst]]))
            replies = [chat.decode(text.tokens[len(prompt) :]) for text in examples[-1].texts]
            rows.append(
                {
                    "prompt": openings[prompt].chosen.prompt,
                    "chosen": replies[0],
                    "rejected": replies[1],
                }
                | {"rewards": sorted(rewards), "origin": "model-generated and model-labelled"}
            )
    file = write_json_lines(runner.out / "sampled_pairs.jsonl", rows)
    return examples, Findings(
        {"posttrain/sampled_pairs": len(rows)}, files={"posttrain/sampled_pairs": file}
    )


def _dpo(
    train: list[Example], val: Paired, model: Path, runner: JobRunner
) -> tuple[Path, Findings]:
    spec, every = runner.spec.dpo, [*train, *_pair_examples(val)]
    references = _scores(tr("scoring the pairs"), model, every, runner)
    every = [
        Example(texts=one.texts, reference=x) for one, x in zip(every, references, strict=True)
    ]
    tuning = Tuning(objective="dpo", beta=spec.beta, nll_weight=spec.nll_weight)
    held_out, before = every[len(train) :], references[len(train) :]
    model, findings = runner.train("dpo", spec, tuning, model, (every[: len(train)], held_out))
    after = _scores(tr("testing the pairs"), model, held_out, runner)
    margins = [
        (new[0] - old[0]) - (new[1] - old[1]) for new, old in zip(after, before, strict=True)
    ]
    measured = _accuracy("preference_accuracy", val, margins)
    for side, name in enumerate(("chosen", "rejected")):
        tokens = sum(example.texts[side].scored for example in held_out)
        for when, scores in (("before", before), ("after", after)):
            measured[f"posttrain/{name}_logprob_{when}"] = sum(one[side] for one in scores) / tokens
    return model, findings | Findings(measured)
