"""The public bounds on counts of units, against the exact tails of their laws."""

import math

import pytest
from scipy import stats

from blindsum_common.privacy import accounting, padding
from blindsum_common.settings.training import MAX_LOCAL_STEPS, MAX_ROUNDS

SMALLEST_DELTA = 1e-15
USES = 100 * MAX_ROUNDS * MAX_LOCAL_STEPS  # The steps of a hundred of the longest jobs.


@pytest.mark.parametrize("units", [1, 40, 4096, 10**6, 10**9])
@pytest.mark.parametrize("rate", [1e-6, 0.001, 0.0625, 0.5, 0.99, 1])
def test_the_delta_set_aside_covers_every_sample_that_fills_its_seats(units, rate):
    seats = padding.most_sampled(units, rate)
    # The other units must leave a seat free for the one in which two datasets differ.
    filled = stats.binom.sf(seats - 1, units - 1, rate)
    assert filled * USES <= padding.OVERFLOW_DELTA


@pytest.mark.parametrize("training", [1, 40, 4096, 10**9])
@pytest.mark.parametrize("share", [0.001, 0.2, 0.9])
def test_the_held_out_units_all_but_never_reach_their_bound(training, share):
    most = padding.most_validation_units(training, share)
    assert stats.nbinom.sf(most - 1, training + 1, 1 - share) * USES <= padding.OVERFLOW_DELTA


@pytest.mark.parametrize("noise", [0.3, 17.2, 400])
def test_the_size_and_a_neighbours_all_but_never_exceed_their_bound(noise):
    room = padding.most_training_units(1000, noise) - 1000
    assert stats.norm.sf(room - 0.5, scale=noise) * USES <= padding.OVERFLOW_DELTA


def gaussian_delta(divergence, order, epsilon):
    """The delta of a Renyi divergence at this epsilon (Canonne, Kamath and Steinke 2020)."""
    return math.exp((order - 1) * (divergence - epsilon + math.log1p(-1 / order))) / order


@pytest.mark.parametrize("order", [2, 7.5, 40])
def test_the_noise_leaves_room_in_delta_for_an_overflow(order):
    shown = accounting.epsilon(0.5, order, SMALLEST_DELTA)
    allowed = accounting.max_rdp(50, order, SMALLEST_DELTA)
    for used in gaussian_delta(0.5, order, shown), gaussian_delta(allowed, order, 50):
        assert (used + padding.OVERFLOW_DELTA) / SMALLEST_DELTA == pytest.approx(1, rel=1e-6)


def test_a_delta_that_cannot_pay_for_an_overflow_allows_nothing():
    assert accounting.epsilon(0.5, 2, padding.OVERFLOW_DELTA) == math.inf
    assert accounting.max_rdp(50, 2, padding.OVERFLOW_DELTA / 2) < 0
