"""Thresholds, noise, scales and weights, and the ring that they describe."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from blindsum_common.algorithms.training.queries import FINAL_EVALUATION, STATISTICS, TRAINING
from blindsum_common.errors import ProtocolError
from blindsum_common.privacy.randomness import keyed_generator
from blindsum_common.secagg import fixed_point, layout
from blindsum_common.v1.sum_pb2 import Plan, SiteKeys
from support.in_memory_sum import NO_PRIVACY, Consortium, make_job, make_study

seeded = settings(derandomize=True, deadline=None, database=None)


def lay_out(study, sizes, query=TRAINING, noise_multiplier=0.0, **choices):
    roster = [SiteKeys(site=f"s{index}", units=size) for index, size in enumerate(sizes)]
    draft = Plan(queries=[query], noise_multipliers=[noise_multiplier], roster=roster, **choices)
    return layout.complete(study, draft)


@pytest.mark.parametrize("colluders", [0, 1, 2, 5, 40])
def test_thresholds_leave_no_room_for_two_majorities(colluders):
    job = make_job(privacy={"colluders": colluders})
    for sites in range(job.min_sites, 501):
        threshold = layout.threshold(job, sites)
        assert max(3, colluders + 1) <= threshold <= sites
        assert 2 * threshold > sites + colluders
        assert 3 * threshold > 2 * sites


@pytest.mark.parametrize(
    ("settings", "honest"),
    [
        ({}, 6),
        ({"privacy": {"unit": "person", "person": "id"}}, 6),
        ({"privacy": {"colluders": 0}}, 7),
        ({"privacy": {"colluders": 6}}, 3),
        ({"aggregation": {"min_sites": 10}}, 9),
        ({"privacy": {"unit": "site"}}, 6),
        ({"privacy": {"unit": "site"}, "training": {"algorithm": "fedavg"}}, 6),
        ({"privacy": {"unit": "site", "noise_mode": "full"}}, 1),
        ({"privacy": {"noise_mode": "full"}}, 1),
        ({"aggregation": {"protocol": "none"}}, 1),
    ],
)
def test_each_of_ten_sites_adds_sigma_c_over_the_root_of_the_fewest_honest(settings, honest):
    study = make_study(**settings | {"privacy": settings.get("privacy", {}) | {"clip": 0.7}})
    plan = lay_out(study, [100] * 9 + [100_000], noise_multiplier=1.5)
    (segment,) = plan.segments
    assert segment.l2_sensitivity == 0.7
    assert segment.noise == pytest.approx(1.5 * 0.7 / math.sqrt(honest), rel=1e-14)
    assert set(layout.weights(study.job, plan).values()) == {1.0}


def test_local_dp_sgd_is_weighted_while_its_other_sums_are_noised():
    study = make_study(training={"algorithm": "fedavg"})
    plan = lay_out(study, [10, 30, 60], ranges=[1.0], noise_multiplier=2)
    assert not any(segment.noise for segment in plan.segments)
    assert layout.weights(study.job, plan) == pytest.approx({"s0": 0.1, "s1": 0.3, "s2": 0.6})
    for name in study.queries.keys() - {TRAINING}:
        (segment,) = lay_out(study, [10, 30, 60], name, noise_multiplier=2).segments
        assert segment.noise == pytest.approx(2 * segment.l2_sensitivity / math.sqrt(2))


@settings(seeded, max_examples=300)
@given(
    st.sampled_from([{}, {"unit": "site"}, {"unit": "site", "clip_quantile": 0.5}]),
    st.lists(st.sampled_from([1, 30, 10**4, 10**7, 10**9]), min_size=3, max_size=60),
    st.floats(-2, 6),
    st.floats(-6, 6),
    st.integers(0, 5),
    st.sampled_from([8, 1000]),
    st.booleans(),
)
def test_a_noised_sum_is_one_mechanism_on_a_fine_grid_that_cannot_wrap(
    privacy, sizes, log_sigma, log_clip, which, weights, all_or_nothing
):
    sigma, clip = 10**log_sigma, 10**log_clip
    study = make_study(weights, privacy=privacy | {"clip": clip})
    query = [*study.queries.values()][which]
    plan = lay_out(study, sizes, query.name, sigma, clip=clip, all_or_nothing=all_or_nothing)
    honest = plan.threshold - plan.colluders
    precision = sum(s.l2_sensitivity**2 / (honest * s.noise**2) for s in plan.segments)
    assert precision == pytest.approx(1 / sigma**2, rel=1e-12, abs=0)
    units = len(sizes) if privacy else sum(sizes) * query.sample_rate
    for segment in plan.segments:
        assert segment.noise >= 4 * segment.step
        largest = units * segment.l2_sensitivity + 9 * segment.noise * math.sqrt(len(sizes))
        assert largest <= segment.limit * (1 + 1e-12)
        assert segment.limit / segment.step + len(sizes) / 2 < 2 ** (plan.bits - 1)


@pytest.mark.parametrize(
    ("settings", "sizes", "sigma", "bits"),
    [
        ({"privacy": {"unit": "site"}}, [0] * 4, 1.0, 8),
        ({"privacy": {"unit": "site"}}, [0] * 4, 0.1, 16),
        ({"privacy": {"unit": "site"}}, [0] * 30, 1.0, 16),
        ({"privacy": {"sample_rate": 0.034}}, [6000] * 10, 1.3, 16),
        ({"privacy": {"sample_rate": 0.5}}, [6000] * 10, 1.3, 32),
        ({"privacy": {"unit": "site"}, "aggregation": {"protocol": "sharing"}}, [0] * 4, 1.0, 32),
    ],
)
def test_a_long_vector_takes_the_narrowest_ring_that_holds_it(settings, sizes, sigma, bits):
    assert lay_out(make_study(1000, **settings), sizes, noise_multiplier=sigma).bits == bits


def test_the_limit_allows_for_the_noise_in_the_declared_sizes():
    study = make_study(1000, privacy={"sample_rate": 1.0, "clip": 1.0})
    roster = [SiteKeys(site=site, units=50, units_noise=50) for site in "abcd"]
    draft = Plan(queries=[TRAINING], noise_multipliers=[1], roster=roster)
    assert layout.complete(study, draft).segments[0].limit > 4 * 50 + 8 * 50 * math.sqrt(4)


@pytest.mark.parametrize("sigma", [1.0, 0.1])
def test_garbage_in_a_narrow_ring_is_found_out(sigma):
    plan = lay_out(make_study(256, privacy={"unit": "site"}), [0] * 4, noise_multiplier=sigma)
    random = np.random.default_rng(0)
    for _ in range(200):
        garbage = np.frombuffer(random.bytes(256 * plan.bits // 8), fixed_point.dtype(plan))
        with pytest.raises(fixed_point.ImplausibleTotalError):
            fixed_point.check(garbage, plan)


def test_the_ring_widens_and_then_refuses_rather_than_round_coarsely():
    study = make_study()
    assert lay_out(study, [1000] * 3, noise_multiplier=1).bits == 32
    assert lay_out(study, [10**9] * 3, noise_multiplier=1).bits == 64
    with pytest.raises(ProtocolError, match="too fine"):
        lay_out(study, [10**9] * 3, noise_multiplier=1e-12)


def test_the_limit_allows_for_more_validation_units_than_declared_ones():
    study = make_study(training={"validation": 0.9})
    (segment,) = lay_out(study, [15] * 3, FINAL_EVALUATION, noise_multiplier=2).segments
    # A site that declares its floor can hold three times that, and nine times more held out.
    assert segment.limit > 3 * 15 * 3 * 9 * segment.l2_sensitivity


@pytest.mark.parametrize("leaves", [{}, {"s5": "upload", "s6": "upload"}])
def test_the_noise_in_an_opened_total_is_as_planned(leaves):
    consortium = Consortium(make_study(100_000), [100_000] * 7)
    plan = consortium.plan(noise_multiplier=3.0)
    (segment,), source = plan.segments, keyed_generator(bytes(16))
    vectors = {
        site: fixed_point.encode(-2 + source.normal(0, segment.noise, 100_000), segment.step, plan)
        for site in consortium.names
    }
    run = consortium.begin(plan, vectors=vectors, chunk=2**16, leaves=leaves).run()
    total, survivors = fixed_point.decode(run.aggregator.total, plan), 7 - len(leaves)
    assert total.mean() == pytest.approx(-2 * survivors, abs=0.05)
    assert total.std() == pytest.approx(3 * math.sqrt(survivors / 4), rel=0.01)


@seeded
@given(st.lists(st.integers(1, 10**9), min_size=3, max_size=30), st.floats(0.01, 1))
def test_weights_add_up_to_one_within_the_cap(sizes, cap):
    study = make_study(privacy=NO_PRIVACY, aggregation={"max_weight": cap})
    found = layout.weights(study.job, lay_out(study, sizes, ranges=[1.0]))
    weights = np.array([found[f"s{index}"] for index in range(len(sizes))])
    cap = max(cap, 1 / len(sizes))
    assert weights.sum() == pytest.approx(1, abs=1e-12)
    assert 0 < weights.min() <= weights.max() <= cap
    per_unit = (weights / sizes)[weights < cap * (1 - 1e-9)]
    assert per_unit.tolist() == pytest.approx([per_unit.max(initial=0)] * len(per_unit), rel=1e-5)


@pytest.mark.parametrize("ranges", [[], [1.0, 1.0], [0.0], [math.nan], [math.inf]])
def test_impossible_ranges_are_refused(ranges):
    with pytest.raises(ProtocolError, match="ranges"):
        lay_out(make_study(privacy=NO_PRIVACY), [1] * 3, ranges=ranges)


@pytest.mark.parametrize("bits", [32, 64])
def test_encoding_rounds_to_nearest_and_wraps_without_clamping(bits):
    encoded = fixed_point.encode(np.array([0.3, 0.4, -0.3, 2.0**31]), 0.25, Plan(bits=bits))
    assert encoded.tolist() == [1, 2, 2**bits - 1, 2**33 % 2**bits]


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 1e19])
def test_what_has_no_integer_is_not_encoded(value):
    with pytest.raises(ValueError, match="not finite"):
        fixed_point.encode(np.array([0.0, value]), 1.0, Plan(bits=32))


@pytest.mark.parametrize("sign", [1, -1])
def test_a_total_beyond_the_limit_is_implausible(sign):
    plan = lay_out(make_study(1), [10] * 3, noise_multiplier=1)
    (segment,) = plan.segments
    total = fixed_point.encode(np.array([sign * 1.01 * segment.limit]), segment.step, plan)
    with pytest.raises(fixed_point.ImplausibleTotalError):
        fixed_point.decode(total, plan)


def test_more_overflows_than_sites_are_implausible():
    plan = lay_out(make_study(privacy=NO_PRIVACY), [10] * 3, STATISTICS, ranges=[1.0])
    total = np.zeros(fixed_point.length(plan), fixed_point.dtype(plan))
    total[-1] = 4
    with pytest.raises(fixed_point.ImplausibleTotalError, match="counters"):
        fixed_point.decode(total, plan)
