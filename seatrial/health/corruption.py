"""Silent data corruption: checksums, and which rank the ranks' findings blame."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import median_low
from typing import NamedTuple

import torch
from torch import Tensor

from seatrial.core.errors import RunFailed
from seatrial.core.messages import tr


class Corruption(RunFailed):
    def __init__(self, message: str, culprit: int | None) -> None:
        super().__init__(message)
        self.culprit = culprit


class Findings(NamedTuple):
    """One rank's."""

    state_changed: float
    bits_changed: float
    """In the test of arithmetic, since the first time."""
    test_result: float
    checksums: Sequence[float]


def checksums(groups: Sequence[Sequence[Tensor]], device: torch.device) -> Tensor:
    """For each group, a sum of 16-bit words. Any flipped bit changes it, and fp32 holds it."""
    sums = torch.zeros(len(groups), dtype=torch.int16, device=device)
    for place, tensors in enumerate(groups):
        if tensors:
            words = [one.detach().view(torch.int16).sum(dtype=torch.int16) for one in tensors]
            sums[place] = torch.stack(words).sum(dtype=torch.int16)
    return sums.float()


def judge(
    by_rank: Sequence[Findings],
    replicas: Sequence[Sequence[Sequence[int]]],
    tolerance: float,
    step: int,
) -> None:
    """`replicas` has, for each checksum, the sets of ranks that should agree on it."""
    for rank, own in enumerate(by_rank):
        if own.state_changed:
            what = tr("rank {}'s weights or optimizer state changed between updates", rank)
            raise _found(step, what, rank)
        if own.bits_changed or not math.isfinite(own.test_result):
            raise _found(step, tr("rank {} got other results from the same inputs", rank), rank)
    usual = median_low(own.test_result for own in by_rank)
    agreeing = [abs(own.test_result - usual) <= tolerance for own in by_rank]
    _vote(dict(enumerate(agreeing)), tr("computes other results than the rest"), step)
    for kind, groups in enumerate(replicas[: len(by_rank[0].checksums)]):
        for group in groups:
            sums = {rank: by_rank[rank].checksums[kind] for rank in group}
            _vote(sums, tr("differs from its replicas"), step)


def _vote(answers: dict[int, float], fault: str, step: int) -> None:
    (usual, votes), *others = Counter(answers.values()).most_common()
    if others and 2 * votes > len(answers):
        odd = next(rank for rank, answer in answers.items() if answer != usual)
        raise _found(step, tr("rank {} {}", odd, fault), odd)
    if others:
        raise _found(step, tr("ranks {} disagree", tr(" and ").join(map(str, answers))), None)


def _found(step: int, what: str, culprit: int | None) -> Corruption:
    return Corruption(tr("Silent corruption at step {}: {}.", step, what), culprit)
