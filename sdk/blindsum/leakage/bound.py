"""From guesses at canaries to a lower bound on epsilon, by one-run auditing (Steinke et al. 2023).

Each canary is in or out by a fair coin. Under (epsilon, delta)-DP the number of right guesses is
little more than that of a coin that is right with probability e^epsilon / (1 + e^epsilon).
"""

import numpy as np

from blindsum.leakage.report import EpsilonAudit
from blindsum_common.arrays import Array, Floats

CONFIDENCE = 0.95
# The shares of canaries guessed in, from the top score, and out, from the bottom. The best is
# picked afterwards, so they divide the chance of error. A member that was never sampled looks like
# an outsider, which makes "in" the safer guess.
_STRATEGIES = ((0.05, 0.0), (0.2, 0.0), (0.4, 0.0), (0.15, 0.15), (0.45, 0.45))
_LARGEST_EPSILON = 20.0


def audit(scores: Floats, included: Array, epsilon: float | None, delta: float) -> EpsilonAudit:
    """Guess from their scores which canaries were included, and bound epsilon from below.

    A higher score means more likely included. The order of the canaries must not depend on
    `included`, since it breaks ties. `epsilon` is what the job reports, and is only recorded.
    """
    count = len(scores)
    error = (1 - CONFIDENCE) / len(_STRATEGIES)
    ranked = included[np.argsort(-scores, kind="stable")]
    results = []
    ceiling = 0.0
    for top, bottom in ((int(a * count), int(b * count)) for a, b in _STRATEGIES):
        guesses = top + bottom
        correct = int(ranked[:top].sum() + (~ranked[count - bottom :]).sum())
        results.append((lower_bound(count, guesses, correct, delta, error), guesses, correct))
        ceiling = max(ceiling, lower_bound(count, guesses, guesses, delta, error))
    bound, guesses, correct = max(results)
    return EpsilonAudit(
        epsilon_bound=bound,
        confidence=CONFIDENCE,
        ceiling=ceiling,
        canaries=count,
        guesses=guesses,
        correct=correct,
        reported_epsilon=epsilon,
        delta=delta,
    )


def lower_bound(canaries: int, guesses: int, correct: int, delta: float, error: float) -> float:
    """Return the largest epsilon that this many right guesses reject, at significance `error`."""
    low, high = 0.0, _LARGEST_EPSILON
    while correct and high - low > 1e-5:
        middle = (low + high) / 2
        if _p_value(canaries, guesses, correct, middle, delta) < error:
            low = middle
        else:
            high = middle
    return low


def _p_value(canaries: int, guesses: int, correct: int, epsilon: float, delta: float) -> float:
    """Bound the chance of `correct` or more right guesses under (epsilon, delta)-DP."""
    right = np.arange(guesses + 1)
    factorials = np.concatenate([[0.0], np.cumsum(np.log(right[1:]))])
    ways = factorials[-1] - factorials - factorials[::-1]
    binomial = np.exp(ways + right * epsilon - guesses * np.logaddexp(0, epsilon))
    below = np.cumsum(binomial[:correct][::-1]) / np.arange(1, correct + 1)
    return float(binomial[correct:].sum() + 2 * canaries * delta * below.max())
