"""The log-probability that a model gives to each of several continuations of a prompt."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch

from seatrial.core.errors import BadInput
from seatrial.core.prefixes import common_length
from seatrial.worker.exam.examinees import Examinee
from seatrial.worker.exam.packing import Pack, Tokens


class GivesNaN(BadInput):
    pass


@dataclass(frozen=True)
class Continuation:
    tokens: Tokens
    """The prompt and its continuation."""
    scored: int
    """How many tokens at the end count."""
    truncated: bool
    merged: bool = False
    """The tokens that count begin in the prompt."""


def continuations(
    examinee: Examinee, prompt: str, options: Sequence[str], is_chat: bool = False
) -> list[Continuation]:
    """Each option is tokenised together with the prompt, as the model would have read it.

    So `A` is scored, not `▁A`, when no space comes before it. If an option merges with the
    prompt's last token, all of them are scored from that token on, to stay comparable.
    """
    own, *joined = examinee.encode([prompt, *(prompt + option for option in options)], is_chat)
    opening, shared = [] if is_chat else examinee.opening, common_length(own, *joined)
    room = examinee.context + 1 - len(opening)  # the last token is only a target
    excess = max(0, max(map(len, joined)) - room)
    # Texts lose what they all begin with, and one that is still too long loses its end.
    cut = min(excess, max(0, common_length(*joined) - 1))
    whole = [(*opening, *tokens[cut:][:room]) for tokens in joined]
    unscored = max(1, len(opening) + shared - cut)
    return [
        Continuation(tokens, max(0, len(tokens) - unscored), excess > 0, shared < len(own))
        for tokens in whole
    ]


@torch.inference_mode()
def log_probabilities(
    examinee: Examinee,
    wanted: Iterable[Continuation],
    batch_tokens: int,
    on_pass: Callable[[], None] = lambda: None,
) -> dict[Continuation, float]:
    totals = dict.fromkeys(wanted, 0.0)
    readers: dict[Tokens, list[Continuation]] = defaultdict(list)
    for continuation in totals:
        if continuation.scored:
            readers[continuation.tokens[:-1]].append(continuation)
    waiting = [(text, len(text) - max(r.scored for r in readers[text])) for text in sorted(readers)]
    waiting.reverse()
    pack = Pack()
    while waiting:
        reads: list[tuple[Continuation, int, int]] = []
        while waiting and (not reads or _fits(pack, *waiting[-1], batch_tokens)):
            path = pack.add(*waiting[-1])
            for reader in readers[waiting.pop()[0]]:
                places = zip(path[-reader.scored :], reader.tokens[-reader.scored :], strict=True)
                reads += [(reader, column, target) for column, target in places]
        rows = {column: row for row, column in enumerate(sorted({read[1] for read in reads}))}
        logits, present = examinee.read(pack.row(list(rows), examinee.device))
        owners, columns, targets = zip(*reads, strict=True)
        values = logits.float().log_softmax(-1)[[rows[column] for column in columns], list(targets)]
        for owner, value in zip(owners, values.tolist(), strict=True):
            totals[owner] += value
        pack = pack.following(*waiting[-1], present) if waiting else pack
        on_pass()
    if any(map(math.isnan, totals.values())):
        raise GivesNaN("The model gives NaN in the exam. Its weights are damaged or diverged.")
    return totals


def _fits(pack: Pack, text: Tokens, first_read: int, batch_tokens: int) -> bool:
    return len(pack) + len(text) - pack.shared_with(text, first_read) <= batch_tokens
