"""A regression's first sum: how many rows it has, and where its covariates lie."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from blindsum_common.algorithms.regression.families import Family, Start
from blindsum_common.algorithms.regression.terms import Terms
from blindsum_common.arrays import Floats
from blindsum_common.privacy.query import Batch, Block, Parameters, Query, Segment, fixed
from blindsum_common.secagg.aggregate import Aggregate
from blindsum_common.text import listing

MOMENTS = "regression moments"
_ROWS, _COLUMNS, _OUTCOMES = "rows", "columns", "outcomes"
# A count is believed if it is this many deviations of its noise.
_CLEAR = 4.0
# Leaving out more than this share of the rows is worth a warning.
_MANY = 0.05


@dataclass(frozen=True)
class Moments:
    """What the first sum says."""

    rows: float  # That are complete.
    left_out: float
    noise: float  # In each of those two.
    centres: Floats  # Of the terms.
    covariance: Floats  # Of the terms, as if the columns were independent.
    start: Start
    warning: str


def moments_query(terms: Terms, family: Family, budget_share: float) -> Query:
    """Counts of rows, a summary of the outcome, and for each column a block of norm at most 1."""
    widths = _widths(terms)

    def per_row(rows: Batch, _: Parameters) -> Sequence[Block]:
        complete = terms.complete(rows.values) & family.usable(rows)
        informative = complete & family.informative(rows)
        clipped = terms.outside_bounds(rows.values) | family.outside_bounds(rows)
        counts = [informative, complete & ~informative, ~complete, complete & clipped]
        blocks = []
        for values, column in zip(rows.values.T, terms.columns.values(), strict=False):
            if column.categories is None:
                low, high = column.bounds
                scaled = np.nan_to_num(2 * (values.clip(low, high) - low) / (high - low) - 1)
                block = np.column_stack([scaled, 1 - scaled**2])
            else:
                block = 1.0 * (values[:, None] == np.arange(len(column.groups)))
            blocks += [block * informative[:, None], 1.0 * np.isnan(values)[:, None]]
        return [
            np.column_stack(counts).astype(float),
            family.summary(rows) * complete[:, None],
            *blocks,
        ]

    shape = fixed(
        Segment(_ROWS, 4, math.sqrt(2), share=0.15),
        Segment(_OUTCOMES, family.summary_length, 1.0, share=0.15),
        Segment(_COLUMNS, sum(widths), math.sqrt(len(widths)), share=0.7),
    )
    return Query(MOMENTS, shape, per_row, budget_share, needs_target=False)


def read_moments(terms: Terms, family: Family, aggregate: Aggregate) -> Moments:
    (informative, others, left_out, clipped), noise = aggregate[_ROWS]
    count, (columns, column_noise) = max(informative, noise, 1e-9), aggregate[_COLUMNS]
    blocks = np.split(columns, np.cumsum(_widths(terms))[:-1])
    centres, covariance = _spread(terms, [it / count for it in blocks], column_noise / count, count)
    sizes = {k.site: k.units for total in aggregate.totals for k in total.plan.roster if k.units}
    start = family.start(aggregate[_OUTCOMES], count, sizes)
    rows, warnings = informative + others, []
    if rows < _CLEAR * noise * math.sqrt(2) + 0.5:
        why = "too few complete rows to tell from none" if noise else "no complete rows"
        start = replace(start, problem=f"the cohort has {why}")
    if left_out - _CLEAR * noise > _MANY * (rows + left_out):
        least = max(_CLEAR * column_noise, left_out / (2 * len(blocks)))
        names = [
            repr(k[:100]) for k, it in zip(terms.columns, blocks, strict=True) if it[-1] > least
        ]
        warnings.append(
            f"{min(left_out / (rows + left_out), 1):.0%} of the rows are left out, since they have "
            f"no usable value of {listing(names, 10) or 'the outcome or some column'}. "
            "`blindsum client check DIR --job JOB` shows each site its own values"
        )
    if clipped > _CLEAR * noise + 0.5:
        warnings.append(
            f"{'about ' if noise else ''}{clipped:,.0f} rows have a number outside its min and "
            "max, which was clipped. Widen the bounds, or list the code as missing"
        )
    warning = "; ".join(warnings)
    return Moments(rows, left_out, noise * math.sqrt(2), centres, covariance, start, warning)


def _spread(
    terms: Terms, means: Sequence[Floats], error: float, count: float
) -> tuple[Floats, Floats]:
    """The terms' means and covariance, from each column's block as a mean with this error.

    A variance is kept above its noise, since one that is too small lets a term drown the others.
    """
    centres, covariance = np.zeros(len(terms)), np.zeros((len(terms), len(terms)))
    for place, block in enumerate(means):
        own = [index for index, term in enumerate(terms.list) if term.place == place]
        if terms.is_number[own].any():
            centres[own] = centre = min(max(block[0], -1), 1)
            covariance[own, own] = min(max(1 - block[1] - centre**2, 2 * error, 1e-8), 1)
            continue
        categories = [terms.list[index].category or 0 for index in own]
        centres[own] = block[categories].clip(0, 1)
        shares = block[:-1].clip(min(max(2 * error, 1 / count), 1), 1)
        shares = (shares / shares.sum())[categories]
        covariance[np.ix_(own, own)] = np.diag(shares) - np.outer(shares, shares)
    return centres, covariance


def _widths(terms: Terms) -> list[int]:
    """Each column has two moments or its categories' counts, and then a count of missing values."""
    return [(len(column.groups) or 2) + 1 for column in terms.columns.values()]
