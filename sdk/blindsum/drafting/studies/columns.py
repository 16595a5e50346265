"""Adapting a column's description to estimates, which must neither clip values nor lose rows."""

import dataclasses
from collections.abc import Collection

import numpy as np

from blindsum.drafting.columns.bounds import LARGEST, round_bounds
from blindsum.drafting.columns.judge import RARE_LEFT_OUT
from blindsum.drafting.columns.relations import Cells, read_column, unknown_cells
from blindsum.drafting.entries import Code, ColumnDescription
from blindsum_common.settings.columns import match_key
from blindsum_common.tabular.reading.cells import cell_key

_OTHER = "other"
# Fewer rare values than this cost a model little, and would give a term that is mostly noise.
_LEAST_POOLED_SHARE, _LEAST_POOLED_ROWS = 0.005, 5
# A column has a long tail if one end is so many times as far from its median as the other.
_SKEW = 2.5
# An end that so many rows share is the end of a scale.
_TIED = 5
# With so many rows, `round_bounds` adds no margin of its own.
_MANY_ROWS = 1000


def with_headroom(entry: ColumnDescription, cells: Cells) -> ColumnDescription:
    """Double the reach of a number's long upper tail.

    The sites have more rows than the sample, and so larger values. Clipping those lowers a mean.
    """
    if entry.bounds is None:
        return entry
    values = read_column(entry, *cells[entry.name])
    if not len(values := values[~np.isnan(values)].clip(*entry.bounds)):
        return entry
    least, median, most = np.quantile(values, [0, 0.5, 1]).tolist()
    if most - median <= _SKEW * (median - least) or np.count_nonzero(values == most) >= _TIED:
        return entry
    low, high = entry.bounds
    ends = dict.fromkeys([low, min(max(2 * most - median, high), LARGEST)], _MANY_ROWS)
    return dataclasses.replace(entry, bounds=(low, round_bounds(ends, keep_tails=True)[1]))


def with_other(entry: ColumnDescription, cells: Cells, *, in_model: bool) -> ColumnDescription:
    """Pool the values that are too rare to name, as a category.

    As missing values they would change the other categories' shares, or cost a model their rows.
    """
    if entry.bounds or "*" in entry.categories:
        return entry
    rare = unknown_cells(entry, *cells[entry.name])
    if rare.sum() < (max(_LEAST_POOLED_SHARE * len(rare), _LEAST_POOLED_ROWS) if in_model else 1):
        return entry
    groups: dict[str, list[Code]] = {str(code): [code] for code in entry.categories}
    label = next((it for it in groups if match_key(it) == _OTHER), _OTHER)
    groups[label] = [*groups.get(label, []), "*"]
    notes = [it for it in entry.note.split("; ") if it not in ("", RARE_LEFT_OUT)]
    note = "; ".join([*notes, '"*" takes the rare values, and any that the sample lacks'])
    return dataclasses.replace(entry, categories=groups, wildcards=True, note=note)


def commonest(entry: ColumnDescription, cells: Cells) -> Code:
    """Return the label of the category that most rows have, other than one of pooled values."""
    values = read_column(entry, *cells[entry.name])
    labels: list[Code] = [*entry.categories]
    sizes = np.bincount(values[~np.isnan(values)].astype(np.int64), minlength=len(labels))
    sizes[[*entry.column.prefixes.values()]] = 0
    return labels[int(sizes.argmax())]


def logarithm(entry: ColumnDescription, taken: Collection[str]) -> tuple[ColumnDescription, str]:
    """Return a derived column that is a number's logarithm, and its expression.

    `taken` holds the keys of the names that are in use.
    """
    name = f"log_{entry.name}"
    while cell_key(name) in taken:
        name += "_"
    value = '"{}"'.format(entry.name.replace('"', '""'))
    for code in entry.missing:
        if not isinstance(code, str):
            value = f"NULLIF({value}, {code})"
    ends = np.log1p(entry.column.bounds).tolist()
    bounds = round_bounds(dict.fromkeys(ends, _MANY_ROWS), keep_tails=True)
    note = "; ".join(filter(None, ["derived, since a few values are far larger", entry.note]))
    return ColumnDescription(name, bounds, note=note), f"LN({value} + 1)"
