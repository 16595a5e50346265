"""The clipped sum of rows' vectors, against a plain twin that takes one unit at a time."""

import itertools
import math

import numpy as np
import pytest

from blindsum_client.executors.tabular import clipping
from blindsum_client.executors.units import NO_PADDING, Padding, Units
from blindsum_common.privacy.query import Outer, Segment

# What a row, or one value in it, is multiplied by. The square of 1e200 is not finite.
ODD = [np.nan, np.inf, -np.inf, 1e200, 1e25, 1e6, 1e-25, 1e-200, 5e-324, 0.0]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def random_array(random, rows, odd):
    """With one more row, which a blank reads and which must count for nothing."""
    array = random.normal(size=(rows + 1, random.integers(1, 5))) * 10 ** random.uniform(-1, 0.5)
    for row in np.flatnonzero(random.random(rows) < odd):
        array[row, random.choice([slice(None), 0])] *= random.choice(ODD)
    array[-1] = random.choice([np.nan, np.inf, 7.0])
    return array


def random_block(random, rows, odd):
    """Only one factor of a product is odd, since a huge one times a tiny one may be left out."""
    first, second = (random_array(random, rows, it) for it in (odd, 0))
    return [first, first, Outer(first, second), Outer(second, first)][random.integers(4)]


def random_query(random, rows):
    """The blocks of all rows, the segments, and each row's vector written out."""
    odd, blocks, segments = random.choice([0, 0.03, 0.2]), [], []
    for number in range(random.integers(1, 4)):
        own = [random_block(random, rows, odd) for _ in range(random.integers(1, 4))]
        length = sum(len(vector_of(block, 0)) for block in own)
        segments.append(Segment(str(number), length, 10 ** random.uniform(-1, 1)))
        blocks += own
    whole = [np.concatenate([vector_of(it, row) for it in blocks]) for row in range(rows)]
    return blocks, segments, whole


def vector_of(block, row):
    if isinstance(block, Outer):
        return np.outer(block.left[row], block.right[row]).ravel()
    return block[row]


def reader(blocks):
    return lambda indices: [
        Outer(it.left[indices], it.right[indices]) if isinstance(it, Outer) else it[indices]
        for it in blocks
    ]


def plain_twin(whole, units, segments, mean):
    sums = [np.zeros(segment.length) for segment in segments]
    weights = np.ones(len(units.examples)) if units.weights is None else units.weights
    for start, end in itertools.pairwise(units.starts):
        own = [at for at in range(start, end) if weights[at]]
        if not own:
            continue
        vector = sum(weights[at] * whole[units.examples[at]] for at in own)
        if mean:
            vector /= weights[own].sum()
        for total, segment in zip(sums, segments, strict=True):
            part, vector = vector[: segment.length], vector[segment.length :]
            norm = math.sqrt(sum(value * value for value in part))
            if math.isfinite(norm):
                total += part * segment.l2_sensitivity / max(norm, segment.l2_sensitivity)
    return np.concatenate(sums)


def random_units(random, rows, unit, padded):
    if unit == "record":
        units, each = Units.of_records(rows), 1
    else:  # Some persons have more rows than their padding has places.
        units, each = Units.of_persons(random.integers(rows // 3 + 1, size=rows).tolist()), 3
    return units.sample(1.0, Padding(random.integers(1, 50), each) if padded else NO_PADDING)


@pytest.mark.parametrize("mean", [False, True], ids=["sum", "mean"])
@pytest.mark.parametrize("padded", [False, True], ids=["unpadded", "padded"])
@pytest.mark.parametrize("unit", ["record", "person"])
def test_the_clipped_sum_is_that_of_a_loop(monkeypatch, unit, padded, mean):
    for seed in range(150):
        random = np.random.default_rng(seed)
        monkeypatch.setattr("blindsum_client.executors.units.secret_generator", lambda r=random: r)
        monkeypatch.setattr(clipping, "_MOST_ROWS", int(random.choice([1, 7, 4096])))
        rows = int(random.choice([0, 1, 2, 12, 40]))
        blocks, segments, whole = random_query(random, rows)
        units = random_units(random, rows, unit, padded)
        width = clipping.row_width(blocks)

        found = clipping.clipped_sum(reader(blocks), units, segments, width, mean=mean)
        expected = plain_twin(whole, units, segments, mean)
        slack = 2e-6 * rows * max(segment.l2_sensitivity for segment in segments)
        np.testing.assert_allclose(found, expected, rtol=0, atol=slack, err_msg=f"seed {seed}")


@pytest.mark.parametrize("rows", [1, 3])
def test_no_values_take_one_unit_beyond_its_sensitivity(rows):
    scales = [*ODD, 1.0, 1e-59, 1e-61, 1e59, 1e61, 1e153, 1e-160, 1e308]
    random, person = np.random.default_rng(0), Units.of_persons([0] * rows)
    for left, right, dense in itertools.product(scales, scales, [0.0, 1.0, 1e100]):
        first, second, third = random.normal(size=(3, rows, 4))
        blocks = [Outer(first * left, second * right), third * dense]
        found = clipping.clipped_sum(reader(blocks), person, [Segment("", 20, 0.3)], 12, mean=False)
        assert np.linalg.norm(found) <= 0.3, (left, right, dense)


@pytest.mark.parametrize("lengths", [[4], [6], [1, 4], [2], [5, 1]])
def test_vectors_that_do_not_fit_the_segments_are_refused(lengths):
    vectors = reader([np.ones((1, 2)), np.ones((1, 3))])
    segments = [Segment("part", length, 1.0) for length in lengths]
    with pytest.raises(ValueError, match="the rows' vectors"):
        clipping.clipped_sum(vectors, Units.of_records(1), segments, 5, mean=False)
