import math

import numpy as np
import pytest

from seatrial.health.replay import Job, replay


@pytest.mark.parametrize(
    ("faults", "spares", "kept", "waited"),
    [
        # Nine cycles of 100 + 10, and 10 more.
        ([], 0, 910, 0),
        # Two checkpoints are written by 250. From 300: six cycles, and 40 more.
        ([(250, 600)], 1, 200 + 640, 0),
        # The second is written only at 240. From 280: six cycles, and 60 more.
        ([(230, 600)], 1, 100 + 660, 0),
        # With no spare it trains again at 650: three cycles, and 20 more.
        ([(250, 600)], 0, 200 + 320, 350),
        # A burst costs one restart, if there are spares for all of it.
        ([(250, 600), (250, 700)], 2, 200 + 640, 0),
        ([(250, 600), (250, 700)], 1, 200 + 320, 350),
        # A repaired node is the next spare. From 350: five cycles, and 100 more.
        ([(250, 260), (300, 2000)], 1, 200 + 600, 0),
        ([(-50, 2000)], 0, 0, 1000),
    ],
)
def test_a_replay_keeps_what_is_worked_out_by_hand(faults, spares, kept, waited):
    found = replay(faults, 1000, Job(100, 10, 20, 50, spares))
    assert (found.goodput, found.waiting_share) == pytest.approx((kept / 1000, waited / 1000))


def test_a_replay_of_random_faults_gives_dalys_goodput():
    mtbf, interval, stall, restart = 3000, 600, 60, 400
    starts = np.cumsum(np.random.default_rng(0).exponential(mtbf, 10_000)).tolist()
    found = replay(
        zip(starts, starts, strict=True), starts[-1], Job(interval, stall, 0, restart, 1)
    )
    taken = mtbf * math.exp(restart / mtbf) * math.expm1((interval + stall) / mtbf)
    assert found.goodput == pytest.approx(interval / taken, abs=0.007)
