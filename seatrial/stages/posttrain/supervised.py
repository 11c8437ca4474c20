"""SFT: the samples are scored and chosen, and the model learns their replies."""

import math
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from seatrial.core.errors import BadInput
from seatrial.core.json_lines import write_json_lines
from seatrial.core.lessons import PICKED_FILE, Lesson, Picked, Text, Tuning
from seatrial.core.results import Findings
from seatrial.core.tables import read_table
from seatrial.core.updates import Notice
from seatrial.stages.posttrain.conversations import Conversation
from seatrial.stages.posttrain.selection import Sample, drop_the_worst, keep_representatives
from seatrial.stages.posttrain.templating import Chat
from seatrial.stages.posttrain.workshop import Workshop

_SFT = Tuning(objective="sft")
_TINY = 1e-9


def supervise(
    conversations: Sequence[tuple[Conversation, bool]], model: Path, chat: Chat, shop: Workshop
) -> tuple[Path, Findings]:
    """Each conversation comes with whether it is held out."""
    spec, samples, texts = shop.spec, [], []
    for conversation, is_held_out in conversations:
        if text := chat.text(conversation):
            samples.append(Sample(conversation.where, is_held_out))
            texts.append(text)
    _lessons(samples, texts)  # too few are refused before any is scored
    if spec.filter.enabled or spec.select < 1:
        _score_and_choose(samples, texts, model, chat, shop)
    file = write_json_lines(shop.out / "scores.jsonl", map(asdict, samples))
    lessons = _lessons(samples, texts)
    dropped = Counter(one.dropped for one in samples if one.dropped)
    measured: dict[str, float] = {f"sft_dropped/{why}": count for why, count in dropped.items()}
    measured |= {"sft_samples": len(lessons[0]), "sft_held_out": len(lessons[1])}
    findings = Findings(files={"posttrain/scores": file})
    if spec.tune.enabled:
        model, trained = shop.train("sft", spec.tune, _SFT, model, lessons)
        first = read_table(trained.files["posttrain/sft/validation"], ["loss"])[0]
        before = float(first.cells["loss"])
        picked = Picked.model_validate_json((model / PICKED_FILE).read_bytes())
        measured |= {"sft_loss_before": before, "sft_loss_after": picked.val_loss}
        measured |= {"sft_picked_step": picked.step}
        findings |= trained
        if picked.val_loss >= before:
            shop.sink(Notice("SFT never lowered the held-out loss. Lower posttrain.tune.lr."))
    return model, findings | Findings({f"posttrain/{name}": x for name, x in measured.items()})


def _score_and_choose(
    samples: Sequence[Sample], texts: Sequence[Text], model: Path, chat: Chat, shop: Workshop
) -> None:
    spec, lasts = shop.spec, [text.last_reply_alone() for text in texts]
    answers = shop.ask("scoring the samples", model, lasts, embeds=True)
    if spec.filter.enabled:
        bare = shop.scores("scoring the replies alone", model, [*map(chat.uninstructed, lasts)])
        for sample, text, answer, alone in zip(samples, lasts, answers, bare, strict=True):
            sample.perplexity = math.exp(min(700, -answer.score / text.scored))
            sample.ifd = answer.score / min(-_TINY, alone)
        if spec.filter.learnability:
            tried, _ = shop.train("learnability", spec.tune, _SFT, model, _lessons(samples, texts))
            shutil.rmtree(tried.with_name("checkpoints"), ignore_errors=True)
            learnt = shop.scores("scoring what was learnt", tried, lasts)
            for sample, answer, after in zip(samples, answers, learnt, strict=True):
                sample.learnability = 1 - after / min(-_TINY, answer.score)
        drop_the_worst(samples, spec.filter)
    keep_representatives(samples, [one.embedding for one in answers], spec.select, shop.site.seed)


def _lessons(samples: Sequence[Sample], texts: Sequence[Text]) -> tuple[list[Lesson], list[Lesson]]:
    sides: tuple[list[Lesson], list[Lesson]] = ([], [])
    for sample, text in zip(samples, texts, strict=True):
        if not sample.dropped:
            sides[sample.is_held_out].append(Lesson(texts=[text]))
    if not all(sides):
        raise BadInput(
            f"SFT is left with {len(sides[0])} samples to train on and {len(sides[1])} held out, "
            "and needs one of each. Add samples, raise posttrain.seq_len or posttrain.val_share, "
            "or set posttrain.filter.enabled=false."
        )
    return sides
