"""Several continuations at once, in one packed row: greedy ones, or samples of one prompt."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from seatrial.model.visibility import Keys
from seatrial.worker.exam.examinees import Examinee
from seatrial.worker.exam.packing import Pack, Row, Tokens

_MOST_AT_ONCE = 16
# Rows are longer than in scoring, since each new token then serves more prompts.
_BATCHES_A_ROW = 4


@torch.inference_mode()
def generate(
    examinee: Examinee,
    prompts: Sequence[Tokens],
    limit: int,
    is_done: Callable[[str], bool],
    batch_tokens: int,
    on_pass: Callable[[], None] = lambda: None,
) -> list[str]:
    def likeliest(logits: Tensor) -> list[int]:
        on_pass()
        return logits.argmax(-1).tolist()

    def is_over(asked: int, new: list[int]) -> bool:
        room = min(limit, examinee.context - asked + 1)
        return new[-1] in examinee.ends or len(new) >= room or is_done(examinee.decode(new))

    texts: dict[Tokens, str] = {}
    for pack, paths in _packs(sorted(set(prompts)), batch_tokens * _BATCHES_A_ROW):
        new = _continue(examinee.read, pack, [*paths.values()], likeliest, is_over, examinee.device)
        for prompt, tokens in zip(paths, new, strict=True):
            texts[prompt] = examinee.decode([one for one in tokens if one not in examinee.ends])
    return [texts[prompt] for prompt in prompts]


def sample(
    read: Callable[[Row], tuple[Tensor, Keys]],
    prompt: Tokens,
    count: int,
    limit: int,
    ends: frozenset[int],
    draw: Callable[[Tensor], list[int]],
    device: torch.device,
) -> list[list[int]]:
    """The prompt is computed once."""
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
