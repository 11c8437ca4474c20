"""Log-likelihoods of continuations, and greedy or sampled generation, on packed rows."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from os.path import commonprefix

import torch
from torch import Tensor

from seatrial.core.errors import BadInput
from seatrial.evaluation.language_model import LanguageModel, Pack, Row, Tokens
from seatrial.evaluation.replies import has_block
from seatrial.model.attending import Keys

_MOST_AT_ONCE = 16
# Rows are longer than in scoring, since each new token then serves more prompts.
_BATCHES_A_ROW = 4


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
    lm: LanguageModel, prompt: str, options: Sequence[str], is_chat: bool = False
) -> list[Continuation]:
    """Each option is tokenised together with the prompt, as the model would have read it.

    So `A` is scored, not `▁A`, when no space comes before it. If an option merges with the
    prompt's last token, all of them are scored from that token on, to stay comparable.
    """
    own, *joined = lm.encode([prompt, *(prompt + option for option in options)], is_chat)
    opening, shared = [] if is_chat else lm.opening, len(commonprefix([own, *joined]))
    room = lm.context + 1 - len(opening)  # the last token is only a target
    excess = max(0, max(map(len, joined)) - room)
    # Texts lose what they all begin with, and one that is still too long loses its end.
    cut = min(excess, max(0, len(commonprefix(joined)) - 1))
    whole = [(*opening, *tokens[cut:][:room]) for tokens in joined]
    unscored = max(1, len(opening) + shared - cut)
    return [
        Continuation(tokens, max(0, len(tokens) - unscored), excess > 0, shared < len(own))
        for tokens in whole
    ]


@torch.inference_mode()
def log_probabilities(
    lm: LanguageModel,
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
        logits, present = lm.read(pack.row(list(rows), lm.device))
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


@dataclass(frozen=True)
class Reply:
    text: str
    cut_off: bool


@torch.inference_mode()
def replies_to(
    lm: LanguageModel,
    prompts: Sequence[Tokens],
    limit: int,
    is_done: Callable[[str], bool],
    batch_tokens: int,
    on_pass: Callable[[], None] = lambda: None,
    thinking_limit: int = 0,
) -> list[Reply]:
    """Greedy. A reply with a think block may go on past `limit`, up to `thinking_limit`."""

    def likeliest(logits: Tensor) -> list[int]:
        on_pass()
        return logits.argmax(-1).tolist()

    def is_over(asked: int, new: list[int]) -> bool:
        if new[-1] in lm.ends or len(new) > lm.context - asked or is_done(text := lm.decode(new)):
            return True
        return len(new) >= limit and (len(new) >= thinking_limit or not has_block(text))

    replies: dict[Tokens, Reply] = {}
    for pack, paths in _packs(sorted(set(prompts)), batch_tokens * _BATCHES_A_ROW):
        new = _continue(lm.read, pack, [*paths.values()], likeliest, is_over, lm.device)
        for prompt, tokens in zip(paths, new, strict=True):
            text = lm.decode([one for one in tokens if one not in lm.ends])
            replies[prompt] = Reply(text, not (tokens[-1] in lm.ends or is_done(text)))
    return [replies[prompt] for prompt in prompts]


def sample(
    read: Callable[[Row], tuple[Tensor, Keys]],
    prompt: Tokens,
    count: int,
    limit: int,
    ends: frozenset[int],
    draw: Callable[[Tensor], list[int]],
    device: torch.device,
) -> list[list[int]]:
    """Samples `count` continuations of one prompt, which is computed once."""
    path = (pack := Pack()).add(prompt, len(prompt) - 1)

    def is_over(_: int, new: list[int]) -> bool:
        return new[-1] in ends or len(new) >= limit

    return _continue(read, pack, [path] * count, draw, is_over, device)


def _packs(
    prompts: list[Tokens], most_tokens: int
) -> Iterator[tuple[Pack, dict[Tokens, list[int]]]]:
    pack, paths = Pack(), dict[Tokens, list[int]]()
    for prompt in prompts:
        beyond_first = len(pack) - len(next(iter(paths), ()))
        if len(paths) == _MOST_AT_ONCE or beyond_first >= most_tokens:
            yield pack, paths
            pack, paths = Pack(), {}
        paths[prompt] = pack.add(prompt, len(prompt) - 1)
    if paths:
        yield pack, paths


def _continue(
    read: Callable[[Row], tuple[Tensor, Keys]],
    pack: Pack,
    paths: list[list[int]],
    choose: Callable[[Tensor], list[int]],
    is_over: Callable[[int, list[int]], bool],
    device: torch.device,
) -> list[list[int]]:
    """Each path's new tokens. `is_over` is given the length of its prompt, and those so far."""
    live, new = list(range(len(paths))), [list[int]() for _ in paths]
    sees = torch.zeros(len(live), len(pack), dtype=torch.bool, device=device)
    for place, path in enumerate(paths):
        sees[place, path] = True
    row = pack.row([path[-1] for path in paths], device)
    while True:
        logits, present = read(row)
        for one, token in zip(live, choose(logits), strict=True):
            new[one].append(token)
        going = [place for place, one in enumerate(live) if not is_over(len(paths[one]), new[one])]
        if not (live := [live[place] for place in going]):
            return new
        sees = torch.cat(
            [sees[going], torch.eye(len(live), dtype=torch.bool, device=device)], dim=1
        )
        row = Row(
            tokens=torch.tensor([new[one][-1] for one in live], device=device),
            positions=torch.tensor([len(paths[n]) + len(new[n]) - 1 for n in live], device=device),
            mask=sees,
            past=present,
            reads=torch.arange(len(live), device=device),
        )
