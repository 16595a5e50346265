"""The public bounds on counts of units, against the exact tails of their laws."""

import pytest
from scipy import stats

from blindsum_common.privacy import padding
from blindsum_common.settings.training import MAX_LOCAL_STEPS, MAX_ROUNDS

SMALLEST_DELTA = 1e-15


@pytest.mark.parametrize("units", [1, 40, 4096, 10**6, 10**9])
@pytest.mark.parametrize("rate", [1e-6, 0.001, 0.0625, 0.5, 0.99, 1])
def test_the_longest_job_overflows_its_seats_far_less_often_than_any_delta(units, rate):
    seats = padding.most_sampled(units, rate)
    # The other units must leave a seat free for the one in which two datasets differ.
    filled = stats.binom.sf(seats - 1, units - 1, rate)
    assert filled * MAX_ROUNDS * MAX_LOCAL_STEPS <= SMALLEST_DELTA / 10_000


@pytest.mark.parametrize("training", [1, 40, 4096, 10**9])
@pytest.mark.parametrize("share", [0.001, 0.2, 0.9])
def test_the_held_out_units_all_but_never_reach_their_bound(training, share):
    most = padding.most_validation_units(training, share)
    assert stats.nbinom.sf(most - 1, training + 1, 1 - share) <= 1e-30


@pytest.mark.parametrize("noise", [0.3, 17.2, 400])
def test_the_size_and_a_neighbours_all_but_never_exceed_their_bound(noise):
    room = padding.most_training_units(1000, noise) - 1000
    assert stats.norm.sf(room - 0.5, scale=noise) <= 1e-23
