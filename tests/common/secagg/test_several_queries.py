"""Sums in which several queries travel together."""

import math

import numpy as np
import pytest

from blindsum_common.algorithms.training.queries import (
    DISTANCES,
    EVALUATION,
    FINAL_EVALUATION,
    HISTOGRAMS,
    STATISTICS,
    TRAINING,
)
from blindsum_common.errors import ProtocolError
from blindsum_common.privacy.query import Parameters
from blindsum_common.privacy.randomness import keyed_generator
from blindsum_common.secagg import fixed_point, layout
from blindsum_common.secagg.aggregate import GroupTotal
from support.in_memory_sum import NO_PRIVACY, TABLE, Consortium, make_study

BOTH = STATISTICS, HISTOGRAMS


@pytest.fixture
def consortium():
    """Seven sites, of which four make up one noise."""
    return Consortium(make_study(), 7)


def plan_with(consortium, sigmas):
    """An honest plan in which each query has its own noise multiplier."""
    draft = consortium.plan(*sigmas)
    draft.noise_multipliers[:] = sigmas.values()
    return layout.complete(consortium.study, draft)


def refuses(consortium, plan, why):
    with pytest.raises(ProtocolError, match=why):
        consortium.sites["s0"].join(plan.SerializeToString())


@pytest.mark.parametrize("names", [BOTH, BOTH[::-1], (DISTANCES, *BOTH)], ids="+".join)
def test_each_query_has_its_own_noise_in_the_order_of_the_plan(consortium, names):
    sigmas = dict(zip(names, [3.0, 40.0, 7.0], strict=False))
    plan = plan_with(consortium, sigmas)
    for (name, sigma), laid_out in zip(sigmas.items(), plan.segments, strict=True):
        (segment,) = consortium.study.queries[name].segments(Parameters())
        assert (laid_out.name, laid_out.length) == (name, segment.length)
        assert laid_out.l2_sensitivity == segment.l2_sensitivity
        assert laid_out.noise == pytest.approx(sigma * segment.l2_sensitivity / math.sqrt(4))
        assert [laid_out] == [*plan_with(consortium, {name: sigma}).segments]


def test_the_bins_of_an_evaluation_follow_its_own_noise(consortium):
    job, query = consortium.study.job, consortium.study.queries[FINAL_EVALUATION]
    alone = plan_with(consortium, {FINAL_EVALUATION: 2.0})
    second = plan_with(consortium, {STATISTICS: 500.0, FINAL_EVALUATION: 2.0})
    assert layout.parameters(job, second, query) == layout.parameters(job, alone, query)
    assert second.segments[1] == alone.segments[0]


def test_an_opened_total_gives_each_query_its_values_and_states_its_noise():
    columns = {f"x{n}": {"min": 0, "max": 1} for n in range(200)}
    consortium = Consortium(make_study(task=TABLE | {"columns": columns}), 7)
    plan = plan_with(consortium, {STATISTICS: 0.5, HISTOGRAMS: 3.0})
    random, values = keyed_generator(bytes(16)), {STATISTICS: 20.0, HISTOGRAMS: -50.0}

    def upload():
        drawn = ((random.normal(values[s.name], s.noise, s.length), s.step) for s in plan.segments)
        return np.concatenate([fixed_point.encode(it, step, plan) for it, step in drawn])

    vectors = {site: upload() for site in consortium.names}
    ended = consortium.begin(plan, vectors=vectors, chunk=1000).run().aggregator
    total = GroupTotal(plan, ended.total, ended.survivors)
    for segment in plan.segments:
        found, noise = total[segment.name]
        assert len(found) == segment.length
        assert noise == pytest.approx(segment.noise * math.sqrt(7))
        assert found.std() == pytest.approx(noise, rel=0.1)
        assert found.mean() == pytest.approx(
            7 * values[segment.name], abs=4 * noise / math.sqrt(len(found))
        )


def test_without_noise_each_query_has_its_own_range_and_overflow_counter():
    consortium = Consortium(make_study(privacy=NO_PRIVACY), 3)
    plan = consortium.plan(*BOTH, ranges=[1.0, 1024.0])
    statistics, histograms, counters = plan.segments
    assert not plan.noise_multipliers
    assert histograms.step == 1024 * statistics.step
    assert (counters.name, counters.length) == (layout.OVERFLOW, 2)
    plan.ranges.pop()
    refuses(consortium, plan, "ranges")


def test_an_input_that_two_queries_need_is_named_once(consortium):
    plan = consortium.plan(EVALUATION, DISTANCES, FINAL_EVALUATION)
    assert [item.name for item in plan.inputs] == [STATISTICS, "model", HISTOGRAMS]
    consortium.sites["s0"].join(plan.SerializeToString())
    plan = consortium.plan(EVALUATION, DISTANCES)
    plan.inputs.pop()
    refuses(consortium, plan, "inputs")


@pytest.mark.parametrize(
    ("names", "why"),
    [
        ([], "no such sum"),
        ([STATISTICS, STATISTICS], "no such sum"),
        ([STATISTICS, HISTOGRAMS, STATISTICS], "no such sum"),
        ([STATISTICS, "rows"], "no such sum"),
        ([TRAINING, STATISTICS], "travels alone"),
        ([STATISTICS, TRAINING], "travels alone"),
    ],
)
def test_a_site_refuses_queries_that_cannot_travel_together(consortium, names, why):
    plan = consortium.plan(*BOTH)
    plan.queries[:], plan.noise_multipliers[:] = names, [2.0] * len(names)
    refuses(consortium, plan, why)


@pytest.mark.parametrize(
    "sigmas", [[], [2.0], [2.0, 2.0, 2.0], [2.0, 0.0], [2.0, -2.0], [2.0, math.nan]], ids=str
)
def test_a_site_refuses_anything_but_one_usable_multiplier_for_each_query(consortium, sigmas):
    plan = consortium.plan(*BOTH)
    plan.noise_multipliers[:] = sigmas
    refuses(consortium, plan, "noise multiplier")


def test_a_site_refuses_multipliers_in_a_job_without_noise():
    consortium = Consortium(make_study(privacy=NO_PRIVACY), 3)
    plan = consortium.plan(*BOTH)
    plan.noise_multipliers[:] = [2.0, 2.0]
    refuses(consortium, plan, "noise_multipliers")


@pytest.mark.parametrize("field", ["queries", "noise_multipliers"])
def test_a_site_refuses_one_query_with_the_noise_of_another(consortium, field):
    plan = plan_with(consortium, {STATISTICS: 3.0, HISTOGRAMS: 40.0})
    getattr(plan, field).reverse()
    refuses(consortium, plan, "segments")
