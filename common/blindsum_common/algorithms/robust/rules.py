"""Byzantine-robust aggregation rules. Each takes vectors as rows, or their Gram matrix."""

import numpy as np

from blindsum_common.arrays import Floats

_TINY = 1e-300
_ROUNDING = 1e-12
RFFL_MEMORY = 0.95


def median_norm_clip_factors(gram: Floats) -> Floats:
    """Return factors that clip each vector to the median norm, which a minority cannot inflate."""
    norms = np.sqrt(np.diag(gram))
    factors: Floats = np.minimum(norms, np.median(norms)) / np.maximum(norms, _TINY)
    return factors


def trimmed_mean(rows: Floats, trim: int) -> Floats:
    """Average each coordinate without its `trim` largest and smallest values (Yin et al. 2018)."""
    kept: Floats = np.sort(rows, axis=0)[trim : len(rows) - trim].mean(axis=0)
    return kept


def median(rows: Floats) -> Floats:
    return trimmed_mean(rows, (len(rows) - 1) // 2)


def krum(gram: Floats, tolerate: int, chosen: int) -> Floats:
    """Return Multi-Krum's weights (Blanchard et al. 2017), with f = `tolerate`.

    The `chosen` vectors that are nearest to their n - f - 2 neighbours get equal weights. With
    fewer than the paper's 2f + 3 vectors, f neighbours are counted. A bad vector's neighbours then
    still include an honest one, and down to 2f + 1 vectors an honest one has f honest neighbours.
    """
    squares = np.diag(gram)
    distances = squares[:, None] + squares - 2 * gram
    np.fill_diagonal(distances, np.inf)
    neighbours = max(len(gram) - tolerate - 2, tolerate)
    scores = np.sort(distances, axis=1)[:, :neighbours].sum(axis=1)
    weights = np.zeros(len(gram))
    weights[np.argsort(scores, kind="stable")[:chosen]] = 1 / chosen
    return weights


def foolsgold(histories: Floats) -> Floats:
    """Return FoolsGold's weights, from 1 down to 0 for similar histories (Fung et al. 2020).

    Each row of `histories` is the sum of one sender's updates. The paper scales each weight by that
    of the most unusual sender. Honest sites with similar data would then lose all their weight to
    one sender of noise, so here each is scaled by the median.
    """
    similar = cosines(histories @ histories.T)
    np.fill_diagonal(similar, 0)
    nearest = similar.max(axis=1)
    # Pardoning: one that merely resembles a sybil is less like it than its fellow sybils are.
    similar *= np.minimum(nearest[:, None] / np.maximum(nearest, _TINY), 1)
    weights = np.clip(1 - similar.max(axis=1), _ROUNDING, 1)
    weights = np.clip(weights / np.median(weights), _TINY, 0.99)
    rates: Floats = np.clip(np.log(weights / (1 - weights)) + 0.5, 0, 1)
    return rates


def rffl(gram: Floats, reputations: Floats) -> tuple[Floats, Floats]:
    """Return RFFL's weights, and each vector's cosine with the weighted sum (Xu and Lyu 2021).

    The cosines feed the reputations. Vectors count by reputation alone: all are scaled to the
    median of their norms.
    """
    norms = np.sqrt(np.diag(gram))
    shares = reputations / max(reputations.sum(), _TINY)
    weights = np.where(norms > 0, shares * np.median(norms) / np.maximum(norms, _TINY), 0)
    length = np.sqrt(abs(weights @ gram @ weights))
    return weights, gram @ weights / np.maximum(norms * length, _TINY)


def cosines(gram: Floats) -> Floats:
    """Return the cosine similarity of each pair of vectors, from their Gram matrix."""
    norms = np.sqrt(np.diag(gram))
    found: Floats = gram / np.maximum(np.outer(norms, norms), _TINY)
    return found
