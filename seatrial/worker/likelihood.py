"""The log-probability that a model gives to each of several continuations of a prompt."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from seatrial.worker.examinees import Examinee


@dataclass(frozen=True)
class Continuation:
    tokens: tuple[int, ...]
    """The prompt and its continuation."""
    scored: int
    """How many tokens at the end count."""
    truncated: bool


def continuations(examinee: Examinee, prompt: str, options: Sequence[str]) -> list[Continuation]:
    """Each option is tokenised together with the prompt, as the model would have read it.

    So `A` is scored, not `▁A`, when no space comes before it. If an option merges with the
    prompt's last token, all of them are scored from that token on, to stay comparable.
    """
    own = examinee.encode(prompt)
    joined = [examinee.encode(prompt + option) for option in options]
    shared = 0
    for column in zip(own, *joined, strict=False):
        if len(set(column)) > 1:
            break
        shared += 1
    room = examinee.context + 1 - len(examinee.opening)  # the last token is only a target
    excess = max(0, max(map(len, joined)) - room)
    # The options lose the same tokens of the prompt; one that is too long alone loses its end.
    cut = min(excess, max(0, shared - 1))
    whole = [(*examinee.opening, *tokens[cut:][:room]) for tokens in joined]
    unscored = max(1, len(examinee.opening) + shared - cut)
    return [Continuation(tokens, max(0, len(tokens) - unscored), excess > 0) for tokens in whole]


@torch.inference_mode()
def log_probabilities(
    examinee: Examinee, wanted: Sequence[Continuation], batch_tokens: int, device: torch.device
) -> dict[Continuation, float]:
    # Continuations that differ only in their last token, as letters do, share a forward pass.
    readers: dict[tuple[int, ...], list[Continuation]] = defaultdict(list)
    for continuation in dict.fromkeys(wanted):
        if continuation.scored:
            readers[continuation.tokens[:-1]].append(continuation)
    totals = dict.fromkeys(wanted, 0.0)
    for batch in _batches(list(readers), batch_tokens):
        places: dict[tuple[int, int], int] = {}
        reads = [
            (reader, places.setdefault((row, position), len(places)), reader.tokens[position + 1])
            for row, inputs in enumerate(batch)
            for reader in readers[inputs]
            for position in range(len(inputs) - reader.scored, len(inputs))
        ]
        # Under a causal mask, padding on the right cannot reach the real tokens.
        padded = [inputs + (0,) * (len(batch[0]) - len(inputs)) for inputs in batch]
        rows, positions = torch.tensor(list(places), device=device).T
        logits = examinee.logits(torch.tensor(padded, device=device), rows, positions)
        owners, indices, targets = zip(*reads, strict=True)
        values = logits.float().log_softmax(-1)[list(indices), list(targets)].tolist()
        for owner, value in zip(owners, values, strict=True):
            totals[owner] += value
    return totals


def _batches(inputs: list[tuple[int, ...]], batch_tokens: int) -> Iterator[list[tuple[int, ...]]]:
    inputs = sorted(inputs, key=len, reverse=True)
    start = 0
    while start < len(inputs):
        size = max(1, batch_tokens // len(inputs[start]))
        yield inputs[start : start + size]
        start += size
