import csv
from itertools import product

import numpy as np
import pytest

from rig.data import real
from seatrial.core.errors import BadInput
from seatrial.stages.scaling.law import Observation, fit_law


def hoffmann(params, tokens):
    return 1.69 + 406.4 / params**0.34 + 410.7 / tokens**0.28


GRID = list(product(np.geomspace(1e7, 1e9, 5), np.geomspace(1e9, 1e11, 5)))


@pytest.mark.parametrize("form", ["chinchilla", "auto"])
def test_a_noise_free_grid_gives_back_its_law(form):
    law = fit_law([Observation(n, d, hoffmann(n, d)) for n, d in GRID], form)
    assert (law.e, law.alpha, law.beta) == pytest.approx((1.69, 0.34, 0.28), abs=0.01)
    assert law.loss(7e10, 1.4e12) == pytest.approx(hoffmann(7e10, 1.4e12), rel=1e-3)
    assert law.unidentified == []


def test_one_wild_point_barely_moves_the_fit():
    points = [
        Observation(n, d, hoffmann(n, d) * (1.3 if i == 7 else 1)) for i, (n, d) in enumerate(GRID)
    ]
    law = fit_law(points, "chinchilla")
    assert (law.alpha, law.beta) == pytest.approx((0.34, 0.28), abs=0.01)


def test_no_gain_from_size_leaves_alpha_unidentified():
    noise = np.random.default_rng(0).normal(1, 0.003, len(GRID))
    points = [
        Observation(n, d, hoffmann(1e8, d) * x) for (n, d), x in zip(GRID, noise, strict=True)
    ]
    assert fit_law(points, "chinchilla").unidentified == ["alpha"]


def test_a_sweep_with_one_model_size_is_refused():
    with pytest.raises(BadInput, match="one model size"):
        fit_law([Observation(1e8, d, hoffmann(1e8, d)) for d in np.geomspace(1e9, 1e11, 8)])


def test_chinchillas_points_give_epochs_fit():
    with real("scaling/chinchilla_epoch.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["dropped_by_epoch"] == "0"]
    points = [Observation(*(float(row[k]) for k in ("params", "tokens", "loss"))) for row in rows]
    law = fit_law(points, "chinchilla")
    assert (law.e, law.alpha, law.beta) == pytest.approx((1.817, 0.348, 0.366), abs=0.01)
