import csv
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from scipy.optimize import least_squares
from scipy.special import huber
from scipy.stats import linregress

from rig.data import real
from seatrial.core.errors import BadInput
from seatrial.stages.scaling.law import Observation, exam_line, fit_law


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


@pytest.mark.slow
def test_no_gain_from_size_leaves_alpha_unidentified():
    noise = np.random.default_rng(0).normal(1, 0.003, len(GRID))
    points = [
        Observation(n, d, hoffmann(1e8, d) * x) for (n, d), x in zip(GRID, noise, strict=True)
    ]
    assert fit_law(points, "chinchilla").unidentified == ["alpha"]


def test_a_sweep_with_one_model_size_is_refused():
    with pytest.raises(BadInput, match="one model size"):
        fit_law([Observation(1e8, d, hoffmann(1e8, d)) for d in np.geomspace(1e9, 1e11, 8)])


def chinchillas(keep=lambda row: True):
    with real("scaling/chinchilla_epoch.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if keep(row)]
    return [Observation(*(float(row[k]) for k in ("params", "tokens", "loss"))) for row in rows]


@pytest.mark.parametrize("dropped", [("0",), ("0", "1")])
@pytest.mark.slow
def test_chinchillas_points_give_epochs_fit(dropped):
    law = fit_law(chinchillas(lambda row: row["dropped_by_epoch"] in dropped), "chinchilla")
    assert (law.e, law.alpha, law.beta) == pytest.approx((1.817, 0.348, 0.366), abs=0.01)


@pytest.mark.parametrize("most", [1e19, 3e19, 1e20])
@pytest.mark.slow
def test_chinchillas_small_runs_predict_its_large_ones(most):
    law = fit_law(chinchillas(lambda row: float(row["flop"]) <= most))
    large = chinchillas(lambda row: float(row["flop"]) >= 10 * most)
    assert np.median([abs(law.loss(p.params, p.tokens) / p.loss - 1) for p in large]) < 0.015


def noisy(truth, seed, deviation=0.004, grid=GRID):
    noise = np.random.default_rng(seed).normal(1, deviation, len(grid))
    return [Observation(n, d, truth(n, d) * x) for (n, d), x in zip(grid, noise, strict=True)]


def test_the_fit_is_as_good_as_scipys_from_the_truth():
    points = noisy(hoffmann, 1)
    n, d, losses = np.array([(p.params, p.tokens, p.loss) for p in points]).T

    def misses(x):
        return np.log((x[0] + np.exp(x[1]) / n ** x[3] + np.exp(x[2]) / d ** x[4]) / losses)

    theirs = least_squares(misses, [1.69, 6, 6, 0.34, 0.28], loss="huber", f_scale=1e-3)
    ours = np.log(fit_law(points, "chinchilla").losses(n, d) / losses)
    assert huber(1e-3, ours).sum() == pytest.approx(theirs.cost, rel=1e-3)


def test_auto_keeps_one_exponent_where_there_is_one():
    assert fit_law(noisy(lambda n, d: 1.7 + 400 / n**0.3 + 900 / d**0.3, 2)).form == "tied"


def coupled(params, tokens):
    return 1.2 + ((9 / params**0.1) ** 4 + (14 / tokens**0.1) ** 4) ** (1 / 4)


LADDER = list(product((1e7, 2e7, 4e7), (2e8, 8e8, 3.2e9)))


@pytest.mark.slow
def test_auto_couples_the_terms_where_a_wider_model_gains_more_from_tokens():
    points = noisy(coupled, 0, 0.0003, LADDER)
    law, summed, truth = fit_law(points), fit_law(points, "tied"), coupled(2e8, 1.6e10)
    assert law.form == "coupled"
    miss = abs(np.log(law.loss(2e8, 1.6e10) / truth))
    assert miss < abs(np.log(summed.loss(2e8, 1.6e10) / truth)) / 2
    undoubting = replace(law, doubt=replace(law.doubt, displaced=None))
    assert np.exp(miss) < law.margins(2e8, 1.6e10) > undoubting.margins(2e8, 1.6e10)


@pytest.mark.slow
def test_two_sizes_cannot_identify_alpha_when_it_is_coupled():
    grid = list(product((1e8, 2e8), np.geomspace(1e9, 1e11, 6)))
    assert "alpha" in fit_law(noisy(coupled, 0, grid=grid), "coupled").unidentified


@pytest.mark.slow
def test_intervals_cover_about_nine_runs_in_ten():
    draw, inside = np.random.default_rng(0), []
    for seed in range(25):
        law = fit_law(noisy(hoffmann, seed), "chinchilla")
        loss = hoffmann(3e9, 3e11) * draw.normal(1, 0.004, 20)
        inside.append(np.abs(np.log(loss / law.loss(3e9, 3e11))) < np.log(law.margins(3e9, 3e11)))
    assert 0.8 < np.mean(inside) < 0.98


def test_a_law_that_bends_gets_an_interval_wider_than_its_bootstrap():
    def bent(n, d):
        return hoffmann(n, d) * (1 + 0.0002 * np.log(n * d / 1e16) ** 3)

    law = fit_law(noisy(bent, 0, 0.001), "chinchilla")
    unbent = replace(law, doubt=replace(law.doubt, drift=0))
    miss = abs(np.log(bent(3e9, 3e11) / law.loss(3e9, 3e11)))
    assert np.log(unbent.margins(3e9, 3e11)) < miss / 3
    assert np.log(law.margins(3e9, 3e11)) == pytest.approx(miss, rel=0.5)


@pytest.mark.slow
def test_repeated_data_gets_its_own_form_and_decay():
    def loss(n, unique, epochs):
        return (
            1.8
            + 500 / n**0.35
            + 1500 / (unique * (1 + 15 * (1 - np.exp((1 - epochs) / 15)))) ** 0.35
        )

    sizes = product((1e6, 4e6, 1.6e7), (1e9, 4e9), (1, 4, 16, 64))
    law = fit_law([Observation(n, u * r, loss(n, u, r), u) for n, u, r in sizes])
    assert (law.form, law.data_decay) == ("repeated", pytest.approx(15, rel=0.02))
    assert law.loss(1e7, 1e12, 2e9) == pytest.approx(loss(1e7, 2e9, 500), rel=1e-3)


def test_the_repeated_form_is_refused_without_repeats():
    with pytest.raises(BadInput, match="unique_tokens"):
        fit_law(noisy(hoffmann, 0), "repeated")


def test_two_sizes_cannot_identify_alpha_even_when_it_is_tied():
    grid = list(product((1e8, 2e8), np.geomspace(1e9, 1e11, 6)))
    assert "alpha" in fit_law(noisy(hoffmann, 0, grid=grid), "tied").unidentified


def test_the_exams_line_is_scipys_and_its_interval_widens_with_the_losss():
    losses, bits = [5.0, 4.6, 4.5, 4.1, 4.0], [2.5, 2.32, 2.2, 2.08, 2.01]
    line, theirs = exam_line([*zip(losses, bits, strict=True)]), linregress(losses, bits)
    assert line.predict(3.5, 0)[0] == pytest.approx(theirs.intercept + 3.5 * theirs.slope)
    assert (
        line.predict(3.5, 1)[1] > theirs.slope > line.predict(3.5, 0)[1] > line.predict(4.4, 0)[1]
    )
