"""Calibration of any list of queries: it meets their shares of the budget, or refuses them."""

import math

import pytest

from blindsum_common.privacy.accounting import Gaussian
from blindsum_common.privacy.calibration import calibrate
from blindsum_common.privacy.query import COUNT_SHARE, Query, Segment, fixed
from support.in_memory_sum import make_job

FREE = 1 - COUNT_SHARE


def query(share=None, name="query", **more):
    return Query(name, fixed(Segment(name, 1, 1.0)), None, budget_share=share, **more)


def calibrated(queries, **privacy):
    return calibrate(make_job(privacy=privacy), queries)


def test_each_query_costs_its_share_over_all_its_runs_and_the_main_one_the_rest():
    shares = {"first": 0.2, "repeated": 0.3, "held out": 1.0, "main": FREE - 0.5}
    queries = [
        query(0.2, "first"),
        query(0.3, "repeated", runs=7),
        query(1.0, "held out", split="validation"),
        query(None, "main", runs=50, sample_rate=0.1),
    ]
    calibration = calibrated(queries)
    for it in queries:
        runs = Gaussian(calibration.noise[it.name], it.sample_rate, it.runs)
        allowed = shares[it.name] * calibration.rdp_budget
        assert 0.99 * allowed < runs.divergence(calibration.order) <= allowed


@pytest.mark.parametrize(("unit", "whole"), [("record", FREE), ("site", 1.0)])
def test_shares_may_fill_a_part_exactly_if_there_is_no_main_query(unit, whole):
    calibration = calibrated([query(whole / 3, name) for name in "abc"], unit=unit)
    assert calibration.noise.keys() == set("abc")
    assert (calibration.main, calibration.main_budget) == (None, 0)


@pytest.mark.parametrize(
    ("unit", "queries"),
    [
        pytest.param("record", [query(0.6), query(0.6)], id="training"),
        pytest.param("record", [query(1.0)], id="the declared size's"),
        pytest.param("record", [query(0.6, split="validation")] * 2, id="validation"),
        pytest.param("record", [query(0.6, split="all"), query(0.6)], id="all and training"),
        pytest.param(
            "record",
            [query(0.6, split="all"), query(0.6, split="validation")],
            id="all and validation",
        ),
        pytest.param(
            "site", [query(0.6), query(0.6, split="validation")], id="a site is in both parts"
        ),
    ],
)
def test_shares_beyond_a_parts_budget_are_refused(unit, queries):
    with pytest.raises(ValueError, match="more than the budget"):
        calibrated(queries, unit=unit)


@pytest.mark.parametrize("budget", [{"epsilon": 3.0}, {"noise_multiplier": 1.1}], ids=str)
@pytest.mark.parametrize("share", [FREE, FREE + 1e-12])
def test_shares_that_leave_nothing_for_the_main_query_are_refused(budget, share):
    with pytest.raises(ValueError, match="leave nothing"):
        calibrated([query(share), query(None, "main")], **budget)


@pytest.mark.parametrize("share", [0.0, -0.5, math.nan])
def test_a_share_must_be_positive(share):
    with pytest.raises(ValueError, match="above zero"):
        calibrated([query(share), query(None, "main")])


@pytest.mark.parametrize(
    "queries",
    [[query(name="a"), query(name="b")], [query(split="validation")], [query(split="all")]],
    ids=["two", "validation", "all"],
)
def test_only_one_query_takes_the_rest_and_only_of_the_training_part(queries):
    with pytest.raises(ValueError, match="only one query can take the rest"):
        calibrated(queries)


@pytest.mark.parametrize("rate", [0.5, None])
def test_a_query_with_a_share_cannot_be_sampled(rate):
    with pytest.raises(ValueError, match="only the main query can be sampled"):
        calibrated([query(0.1, sample_rate=rate), query(None, "main")])


def test_a_noise_multiplier_sets_no_budget_without_a_main_query():
    with pytest.raises(ValueError, match="there must be a main query"):
        calibrated([query(0.5)], noise_multiplier=1.1)
