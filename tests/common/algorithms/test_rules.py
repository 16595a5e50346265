"""Each rule against a plain reading of its paper."""

import math
import statistics

import numpy as np
import pytest

from blindsum_common.algorithms.robust import rules


@pytest.fixture(params=range(8))
def updates(request):
    random = np.random.default_rng(request.param)
    rows = random.normal(0.5, 1, (7 + request.param % 3, 12))
    rows[1] = rows[0] * (1 + 0.1 * random.normal(size=12)) if request.param % 2 else -10 * rows[1]
    return rows


def cosine(a, b):
    return sum(a * b) / math.sqrt(sum(a * a) * sum(b * b))


def test_median_and_trimmed_mean(updates):
    np.testing.assert_allclose(rules.median(updates), [statistics.median(c) for c in updates.T])
    trimmed = [statistics.mean(sorted(column)[2:-2]) for column in updates.T]
    np.testing.assert_allclose(rules.trimmed_mean(updates, 2), trimmed)


@pytest.mark.parametrize("chosen", [1, 5])
def test_krum(updates, chosen):
    def score(i):
        others = sorted(sum((updates[i] - row) ** 2) for j, row in enumerate(updates) if j != i)
        return sum(others[: len(updates) - 2 - 2])

    best = sorted(range(len(updates)), key=score)[:chosen]
    found = rules.krum(updates @ updates.T, 2, chosen) @ updates
    np.testing.assert_allclose(found, updates[best].mean(axis=0))


def test_foolsgold(updates):
    """But for the median, where the paper has the maximum."""
    everyone = range(len(updates))
    cs = [[cosine(updates[i], updates[j]) * (i != j) for j in everyone] for i in everyone]
    v = [max(row) for row in cs]
    pardoned = [
        [cs[i][j] * (v[i] / v[j] if v[j] > v[i] else 1) for j in everyone] for i in everyone
    ]
    alpha = [1 - max(row) for row in pardoned]
    alpha = [min(a / statistics.median(alpha), 0.99) for a in alpha]
    expected = [min(max(math.log(a / (1 - a)) + 0.5, 0), 1) for a in alpha]
    np.testing.assert_allclose(rules.foolsgold(updates), expected, atol=1e-9)


def test_rffl(updates):
    reputations = np.random.default_rng(0).dirichlet(np.ones(len(updates)))
    gamma = statistics.median(map(np.linalg.norm, updates))
    total = sum(
        r * u * gamma / np.linalg.norm(u) for r, u in zip(reputations, updates, strict=True)
    )
    weights, agreement = rules.rffl(updates @ updates.T, reputations)
    np.testing.assert_allclose(weights @ updates, total)
    np.testing.assert_allclose(agreement, [cosine(total, update) for update in updates])


def test_zeros_and_copies_divide_nothing_by_zero():
    for rows in (np.zeros((3, 4)), np.ones((3, 4))):
        with np.errstate(divide="raise", invalid="raise"):
            found = [rules.foolsgold(rows), *rules.rffl(rows @ rows.T, np.ones(3))]
        assert np.isfinite(found).all()
