import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from seatrial.core.distributions import (
    binomial_at_least,
    median_interval,
    poisson_at_least,
    t_quantile,
)


@given(st.floats(1, 1e4), st.sampled_from([0.95, 0.975, 0.9995]))
def test_students_quantile_is_scipys(freedom, probability):
    expected = special.stdtrit(freedom, probability)
    assert t_quantile(freedom, probability) == pytest.approx(expected, rel=1e-9)


@given(st.integers(1, 20_000), st.floats(0, 1), st.floats(-5, 5))
def test_a_binomial_tail_is_scipys(trials, chance, deviations):
    near = trials * chance + deviations * math.sqrt(trials * chance * (1 - chance))
    successes = min(max(1, round(near)), trials)
    expected = special.bdtrc(successes - 1, trials, chance)
    assert binomial_at_least(successes, trials, chance) == pytest.approx(expected, rel=1e-9)


@given(st.floats(0, 2000), st.floats(-5, 5))
def test_a_poisson_tail_is_scipys(mean, deviations):
    events = max(1, round(mean + deviations * math.sqrt(mean)))
    expected = special.pdtrc(events - 1, mean)
    assert poisson_at_least(events, mean) == pytest.approx(expected, abs=1e-10)


def test_the_ends_are_certain_and_nonsense_is_nan():
    assert [binomial_at_least(k, 3, 0.5) for k in (0, 3, 4)] == pytest.approx([1, 1 / 8, 0])
    assert [poisson_at_least(1, mean) for mean in (0, math.inf)] == [0, 1]
    assert poisson_at_least(0, 0) == 1
    nonsense = (t_quantile(0, 0.95), t_quantile(math.nan, 0.95), binomial_at_least(1, 2, math.nan))
    assert all(map(math.isnan, (*nonsense, poisson_at_least(1, math.nan))))


@pytest.mark.parametrize("count", [3, 5, 6, 9, 20, 50])
def test_the_medians_interval_is_scipys(count):
    samples = [(7 * n) % 53 for n in range(count)]
    theirs = stats.quantile_test(samples).confidence_interval(0.95)
    assert median_interval(samples) == [end for end in theirs if not math.isnan(end)]
