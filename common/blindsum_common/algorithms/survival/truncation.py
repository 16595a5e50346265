"""How much of each term's evidence a private fit leaves out, by following high risks for less time.

With proportional hazards that costs only precision. If a hazard ratio changes over time, it also
moves the estimate towards the early ratio and away from Cox's, so the intervals allow for it.
"""

import numpy as np

from blindsum_common.algorithms.regression.inference import Fit
from blindsum_common.algorithms.regression.scores import Coordinates
from blindsum_common.algorithms.regression.terms import Terms
from blindsum_common.algorithms.survival.hazards import followed_hazard
from blindsum_common.arrays import Floats

# The deviation of the log hazard ratio in the time that is not followed, as a share of the
# estimate. An effect that has faded altogether is then well within the interval.
DRIFT = 0.7
_ROWS = 4000


def unfollowed_shares(terms: Terms, fit: Fit, coordinates: Coordinates, knots: Floats) -> Floats:
    """For each term, the share of its information that lies in events after follow-up was cut.

    It is found from the public model alone, on made-up rows like those that have events.
    """
    covariates = _made_up(terms, coordinates.centres, fit.spans / 2)
    intercepts, coefficients = np.split(fit.model, [len(coordinates.scales)])
    linear = np.minimum(intercepts + (covariates @ coefficients)[:, None], 50)
    whole = np.exp(linear) @ np.diff(knots)[: len(intercepts)] + 1e-12
    white = (covariates - coordinates.centres) @ coordinates.whitening.T
    room = coordinates.room(np.square(white).sum(axis=1))
    kept = np.expm1(-np.minimum(whole, followed_hazard(room))) / np.expm1(-whole)
    information = np.square(covariates - coordinates.centres) + 1e-12
    shares: Floats = (1 - kept) @ information / information.sum(axis=0)
    return shares


def _made_up(terms: Terms, centres: Floats, deviations: Floats) -> Floats:
    """Rows of covariates with these means, whose columns are independent."""
    random = np.random.default_rng(0)
    rows = (centres + deviations * random.standard_normal((_ROWS, len(terms)))).clip(-1, 1)
    places = np.array([term.place for term in terms.list])
    for place in np.unique(places[~terms.is_number]):
        own = np.flatnonzero(places == place)
        drawn = np.searchsorted(np.cumsum(centres[own].clip(0)), random.random(_ROWS))
        rows[:, own] = drawn[:, None] == np.arange(len(own))
    return rows
