import math

import numpy as np
import pytest
from scipy import stats

from blindsum.leakage.bound import audit, lower_bound


@pytest.mark.parametrize(("guesses", "correct"), [(100, 75), (100, 100), (900, 600), (20, 19)])
def test_without_delta_the_bound_is_the_log_odds_of_clopper_pearson(guesses, correct):
    least = stats.beta.ppf(0.05, correct, guesses - correct + 1)
    bound = lower_bound(1000, guesses, correct, 0.0, 0.05)
    assert bound == pytest.approx(math.log(least / (1 - least)), abs=1e-4)


def test_delta_costs_more_with_more_canaries():
    few, many = (lower_bound(canaries, 100, 75, 1e-4, 0.05) for canaries in (100, 1000))
    assert 0 < many < few < lower_bound(100, 100, 75, 0.0, 0.05)


@pytest.mark.slow
def test_randomised_response_is_nearly_met_and_rarely_exceeded():
    random, bounds = np.random.default_rng(0), []
    for _ in range(300):
        included = random.random(1000) < 0.5
        told = included ^ (random.random(1000) < 1 / (1 + math.e))
        bounds.append(audit(told.astype(float), included, 1.0, 0.0).epsilon_bound)
    assert np.median(bounds) > 0.75
    assert np.mean(np.array(bounds) > 1) < 0.08  # 5%, and what 300 trials can add by chance.


@pytest.mark.parametrize("count", [0, 1, 1000])
def test_equal_scores_show_nothing(count):
    included = np.random.default_rng(0).random(count) < 0.5
    assert audit(np.zeros(count), included, 1.0, 1e-5).epsilon_bound == 0
