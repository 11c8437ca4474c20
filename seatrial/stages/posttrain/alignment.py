"""Preferences: a reward model, pairs of the model's own replies that it judges, and DPO."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from seatrial.core.errors import BadInput
from seatrial.core.json_lines import write_json_lines
from seatrial.core.lessons import Lesson, Tuning
from seatrial.core.results import Findings
from seatrial.core.updates import Notice
from seatrial.stages.evaluate.scores import named, over_questions
from seatrial.stages.posttrain.preferences import Pair
from seatrial.stages.posttrain.templating import Chat
from seatrial.stages.posttrain.workshop import Workshop

Paired = list[tuple[Pair, Lesson]]


def tokenised(sides: Sequence[Sequence[Pair]], chat: Chat) -> tuple[Paired, Paired]:
    """Those to train on, and those held out."""
    train, val = (_tokenised(side, chat) for side in sides)
    if not (train and val):
        raise BadInput(
            f"The preferences give {len(train)} pairs to train on and {len(val)} held out, and "
            "one of each is needed. Add prompts, or raise posttrain.seq_len or posttrain.val_share."
        )
    return train, val


def align(
    pairs: tuple[Paired, Paired], model: Path, chat: Chat, shop: Workshop
) -> tuple[Path, Findings]:
    spec, (train, val) = shop.spec, pairs
    findings = Findings({"posttrain/pairs": len(train), "posttrain/pairs_held_out": len(val)})
    sampled: list[Lesson] = []
    if spec.reward.enabled:
        tuning, lessons = Tuning(objective="reward"), (_lessons(train), _lessons(val))
        judge, trained = shop.train("reward", spec.reward, tuning, model, lessons)
        rewards = _scores("testing the reward model", judge, lessons[1], shop)
        margins = [chosen - rejected for chosen, rejected in rewards]
        for name in ("reward_accuracy", "preference_accuracy"):  # DPO's takes the second's place
            findings |= Findings(_accuracy(name, val, margins))
        findings |= trained
        if spec.sampling.enabled:
            sampled, found = _west_of_n(train, model, judge, chat, shop)
            findings |= found
    train, val = ([one for one in side if one[0].shares_prompt] for side in (train, val))
    if spec.dpo.enabled and not (val and (train or sampled)):
        shop.sink(Notice("There was no DPO: it needs held-out pairs that answer one prompt."))
    elif spec.dpo.enabled:
        model, found = _dpo([*_lessons(train), *sampled], val, model, shop)
        findings |= found
    return model, findings


def _tokenised(pairs: Sequence[Pair], chat: Chat) -> Paired:
    """Without pairs that the cut has left the same."""
    both = [(pair, chat.text(pair.chosen), chat.text(pair.rejected)) for pair in pairs]
    return [
        (pair, Lesson(texts=[chosen.last_reply_alone(), rejected.last_reply_alone()]))
        for pair, chosen, rejected in both
        if chosen and rejected and chosen.tokens != rejected.tokens
    ]


def _lessons(paired: Paired) -> list[Lesson]:
    return [lesson for _, lesson in paired]


def _scores(
    label: str, model: Path, lessons: Sequence[Lesson], shop: Workshop
) -> list[list[float]]:
    """A reply of a ranked list is in several pairs, and is scored once."""
    texts = {tuple(text.tokens): text for lesson in lessons for text in lesson.texts}
    scores = dict(zip(texts, shop.scores(label, model, [*texts.values()]), strict=True))
    return [[scores[tuple(text.tokens)] for text in lesson.texts] for lesson in lessons]


def _accuracy(name: str, paired: Paired, margins: Sequence[float]) -> dict[str, float]:
    """A prompt's pairs share replies, so the interval counts prompts."""
    prompts = len({pair.chosen.lot(0) for pair, _ in paired})
    share = fmean(1.0 if margin > 0 else 0.5 * (margin == 0) for margin in margins)
    return named(f"posttrain/{name}", over_questions([(share * prompts, prompts)]))


def _west_of_n(
    train: Paired, model: Path, judge: Path, chat: Chat, shop: Workshop
) -> tuple[list[Lesson], Findings]:
    spec = shop.spec.sampling
    openings = {
        tuple(one.texts[0].tokens[: one.texts[0].replies[0][0]]): pair for pair, one in train
    }
    prompts = sorted(openings, key=lambda tokens: openings[tokens].chosen.lot(-1))[: spec.prompts]
    sampled = shop.sample("sampling replies", model, prompts, chat, spec, spec.replies)
    groups = [
        Lesson(texts=[chat.completed(prompt, reply) for reply in own])
        for prompt, own in zip(prompts, sampled, strict=True)
    ]
    lessons, rows = [], []
    for prompt, group, rewards in zip(
        prompts, groups, _scores("judging them", judge, groups, shop), strict=True
    ):
        best, worst = rewards.index(max(rewards)), rewards.index(min(rewards))
        if best != worst:
            lessons.append(Lesson(texts=[group.texts[best], group.texts[worst]]))
            replies = [chat.decode(text.tokens[len(prompt) :]) for text in lessons[-1].texts]
            rows.append(
                {
                    "prompt": openings[prompt].chosen.prompt,
                    "chosen": replies[0],
                    "rejected": replies[1],
                }
                | {"rewards": sorted(rewards), "origin": "model-generated and model-labelled"}
            )
    file = write_json_lines(shop.out / "sampled_pairs.jsonl", rows)
    return lessons, Findings(
        {"posttrain/sampled_pairs": len(rows)}, files={"posttrain/sampled_pairs": file}
    )


def _dpo(train: list[Lesson], val: Paired, model: Path, shop: Workshop) -> tuple[Path, Findings]:
    spec, every = shop.spec.dpo, [*train, *_lessons(val)]
    references = _scores("scoring the pairs", model, every, shop)
    every = [Lesson(texts=one.texts, reference=x) for one, x in zip(every, references, strict=True)]
    tuning = Tuning(objective="dpo", beta=spec.beta, nll_weight=spec.nll_weight)
    held_out, before = every[len(train) :], references[len(train) :]
    model, findings = shop.train("dpo", spec, tuning, model, (every[: len(train)], held_out))
    after = _scores("testing the pairs", model, held_out, shop)
    margins = [
        (new[0] - old[0]) - (new[1] - old[1]) for new, old in zip(after, before, strict=True)
    ]
    measured = _accuracy("preference_accuracy", val, margins)
    for side, name in enumerate(("chosen", "rejected")):
        tokens = sum(lesson.texts[side].scored for lesson in held_out)
        for when, scores in (("before", before), ("after", after)):
            measured[f"posttrain/{name}_logprob_{when}"] = sum(one[side] for one in scores) / tokens
    return model, findings | Findings(measured)
