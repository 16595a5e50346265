"""The bulk sampler of noise, against the normal law and against a plain ziggurat."""

import math

import numpy as np
import pytest
from scipy import stats

from blindsum_common.privacy import gaussian
from blindsum_common.privacy.gaussian import GaussianSource, candidates, layer_edges, settle

EDGES = layer_edges()


def drawn(count):
    GaussianSource().fill(values := np.full(count, np.nan))
    return values


def test_the_layers_have_one_area_and_cover_the_density():
    heights = np.exp(-np.square(EDGES[1:]) / 2)
    base = EDGES[1] * heights[0] + math.sqrt(2 * math.pi) * stats.norm.sf(EDGES[1])
    assert EDGES[0] * heights[0] == pytest.approx(base, rel=1e-13)
    assert EDGES[1:-1] * np.diff(heights) == pytest.approx(base, rel=1e-8)
    assert (len(EDGES), heights[-1]) == (2049, 1)


def test_candidates_match_a_loop_over_single_words():
    words = np.random.default_rng(0).integers(-(2**63), 2**63, 20_000)
    words[:3] = -(2**63), 2**63 - 1, 0
    points, unsure = [], []
    for place, word in enumerate(words.tolist()):
        along, layer = divmod(word, 2048)
        points.append(along / 2**52 * EDGES[layer])
        if abs(points[-1]) >= EDGES[layer + 1]:
            unsure.append((place, layer))
    places, layers = candidates(words, out := np.empty(len(words)))
    assert out.tolist() == points
    assert [*zip(places.tolist(), layers.tolist(), strict=True)] == unsure
    assert len(unsure) > 20


@pytest.mark.parametrize("layer", [1, 1000, 2047])
def test_a_point_in_a_wedge_is_kept_as_often_as_the_density_says(layer):
    outer, inner = EDGES[layer : layer + 2]
    point, count = -(outer + inner) / 2, 100_000
    values = settle(np.full(count, point), np.full(count, layer), np.random.default_rng(0))
    low, middle, high = stats.norm.pdf([outer, point, inner])
    assert np.mean(values == point) == pytest.approx((middle - low) / (high - low), abs=0.007)
    assert stats.kstest(values[values != point], "norm").pvalue > 1e-4


def test_the_base_layer_gives_the_whole_tail():
    points = np.tile([EDGES[1], -EDGES[0]], 20_000)
    values = settle(points, np.zeros(len(points), int), np.random.default_rng(0))
    assert (np.sign(values) == np.sign(points)).all()
    assert stats.kstest(np.abs(values), stats.truncnorm(EDGES[1], np.inf).cdf).pvalue > 1e-4
    assert np.abs(values).max() > 6


def test_many_values_follow_the_normal_law_into_the_tails():
    values = drawn(20_000_000)
    cuts = np.r_[-np.inf, np.linspace(-4.5, 4.5, 91), np.inf]
    inner, _ = np.histogram(values, 90, (-4.5, 4.5))
    counts = np.r_[np.sum(values < -4.5), inner, np.sum(values > 4.5)]
    assert stats.chisquare(counts, len(values) * np.diff(stats.norm.cdf(cuts))).pvalue > 1e-7
    for lag in 1, gaussian._BLOCK:
        assert abs(values[lag:] @ values[:-lag]) < 6 * math.sqrt(len(values))


@pytest.mark.parametrize("count", [0, 1, 2047, 2048, 2**14, 2**14 + 1, 70_001])
def test_no_value_is_left_out_or_repeated(count):
    source, first, second = GaussianSource(), np.full(count, np.nan), np.full(count, np.nan)
    source.fill(first), source.fill(second)
    values = np.r_[first, second, drawn(count)]
    assert np.isfinite(values).all()
    assert len(np.unique(values)) == 3 * count
