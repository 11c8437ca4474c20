"""Flipped bits at each moment of a step, and wrong arithmetic, where nothing has a replica too."""

import pytest

from rig.drills import history_of, same_bits, supervised, train
from seatrial.health.corruption import Corruption, Findings, judge


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        *("dense", "dense dp=2 zero=1 precision=bf16", "dense dp=2 zero=3"),
        *(pytest.param(case, marks=pytest.mark.soak) for case in ("moe pp=2", "dense tp=2")),
    ],
)
def test_each_is_blamed_on_its_rank_and_leaves_no_trace(tokens, tmp_path, case):
    """With so large a share, the optimizer's state is checked at every step, and is struck too."""
    rank, settings = int("=" in case), {"steps": 14, "saving": {"every": 2}, "check_share": 100}
    moments = range(5) if "zero=" in case else (1, 4)
    flips = [("bitflip", 3 + 2 * moment, rank, 35 + moment) for moment in moments]
    faults = [*flips, ("miscompute", 14, rank)]
    train(job := supervised(case, tokens, tmp_path / "struck", *faults, **settings))
    train(unbroken := supervised(case, tokens, tmp_path / "unbroken", **settings))
    found = [(one.failure.cause, one.failure.rank) for one in history_of(job).time.outages]
    assert found == [("silent_corruption", rank)] * len(faults)
    assert same_bits(job, unbroken)
    assert not history_of(unbroken).time.outages


@pytest.mark.parametrize(
    ("results", "culprit"), [([1.0, 1.0, 1.1], 2), ([0.9, 1.0, 1.00001], 0), ([1.0, 1.1], None)]
)
def test_a_device_that_was_wrong_from_the_start_is_outvoted(results, culprit):
    judge([Findings(0, 0, 1.0 + 1e-5 * n, []) for n in range(3)], [], 1e-4, step=1)
    with pytest.raises(Corruption) as raised:
        judge([Findings(0, 0, result, []) for result in results], [], 1e-4, step=1)
    assert raised.value.culprit == culprit
