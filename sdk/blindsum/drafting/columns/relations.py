"""Comparing features with the target, to find those that are blank with it or that leak it."""

import dataclasses
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import TypeAlias

import numpy as np

from blindsum.drafting.entries import ColumnDescription, ExcludedColumn
from blindsum_common.arrays import Array, Floats
from blindsum_common.tabular.reading.column import ColumnReader
from blindsum_common.tabular.reading.form import Mark
from blindsum_common.tabular.reading.header import quoted
from blindsum_common.tabular.reading.table import Batch
from blindsum_common.text import count_of, listing

_KEPT_ROWS = 20_000
_KEPT_CELLS = 500_000
_BLANK = "blank wherever there is a target; join each person's rows into one"
_LEAK = "all but gives the target away"
# A column leaks the target if it explains this share of the variance of a class's indicator, or
# of a numeric target's ranks.
_LEAK_OF_A_CLASS = 0.8
_LEAK_OF_A_NUMBER = 0.95
_LEAST_ROWS = 30
_LEAST_CLASS_ROWS = 5
_BINS = 20
_JUDGED_CLASSES = 10

# Each column's cells and decimal mark, by name.
Cells: TypeAlias = Mapping[str, tuple[Sequence[str], Mark]]


class RowSubset:
    """Holds a sample's rows, or a repeatable random subset of them if they are many."""

    def __init__(self, width: int) -> None:
        self.columns: list[list[str]] = [[] for _ in range(width)]
        self.share = 1.0
        self._most = min(_KEPT_ROWS, _KEPT_CELLS // width)
        self._random = np.random.default_rng(0)

    def add(self, batch: Batch) -> None:
        chosen = (self._random.random(len(batch[0])) < self.share).tolist()
        for column, cells in zip(self.columns, batch, strict=True):
            column += compress(cells, chosen)
        while len(self.columns[0]) > self._most:
            chosen = (self._random.random(len(self.columns[0])) < 0.5).tolist()
            self.columns = [[*compress(column, chosen)] for column in self.columns]
            self.share /= 2


def compare_with_target(
    target: ColumnDescription,
    entries: Sequence[ColumnDescription | ExcludedColumn],
    cells: Cells,
    is_whole: bool,
) -> tuple[list[ColumnDescription | ExcludedColumn], list[str]]:
    """Revise the features by comparing each with the target, and return them with warnings.

    A feature that is blank or constant wherever there is a target is left out, and one that leaks
    the target gets a note. `is_whole` says that `cells` has all of the sample's rows.
    """
    outcome = read_column(target, *cells[target.name])
    has_target = ~np.isnan(outcome)
    judged: list[ColumnDescription | ExcludedColumn] = []
    blank = []
    leaks = []
    for entry in entries:
        if isinstance(entry, ExcludedColumn) or not has_target.any():
            judged.append(entry)
            continue
        values = read_column(entry, *cells[entry.name])
        own, elsewhere = values[has_target], values[~has_target]
        filled = np.isfinite(own).mean()
        if len(elsewhere) and filled < np.isfinite(elsewhere).mean() / 50:
            blank.append((entry.name, filled))
            judged.append(ExcludedColumn(entry.name, _BLANK))
        elif len(elsewhere) and is_whole and filled == 1 and not np.ptp(own):
            judged.append(ExcludedColumn(entry.name, "constant wherever there is a target"))
        elif gives_away(entry, own, target, outcome[has_target]):
            leaks.append(entry.name)
            note = "; ".join(filter(None, [_LEAK, entry.note]))
            judged.append(dataclasses.replace(entry, note=note))
        else:
            judged.append(entry)
    remarks = []
    if blank:
        rows = count_of(int(has_target.sum()), "row") if is_whole else "the rows"
        how_many = "nearly all" if any(filled for _, filled in blank) else "all"
        remarks.append(
            f"Warning: {_named([name for name, _ in blank])} {'are' if len(blank) > 1 else 'is'} "
            f"blank in {how_many} {rows} with a target, "
            "and so left out. If a person's visits or events have a row each, join them into one "
            "first, here and at every site."
        )
    if leaks:
        subject = f"each of {_named(leaks)}" if len(leaks) > 1 else _named(leaks)
        remarks.append(
            f"Warning: {subject} {_LEAK}. Remove a column "
            "that follows from the outcome, or is recorded after it: with it the model scores "
            "well here, and is of no use."
        )
    return judged, remarks


def _named(names: Sequence[str]) -> str:
    return listing([*map(quoted, names)], 10)


def read_column(entry: ColumnDescription, cells: Sequence[str], decimal: Mark) -> Floats:
    """Convert a column's cells to numbers as a site would, with NaN for missing ones."""
    return _read(entry, cells, decimal)[0]


def unknown_cells(entry: ColumnDescription, cells: Sequence[str], decimal: Mark) -> Array:
    """Return which cells hold something that the description does not cover."""
    return _read(entry, cells, decimal)[1]


def _read(entry: ColumnDescription, cells: Sequence[str], decimal: Mark) -> tuple[Floats, Array]:
    return ColumnReader(entry.column, decimal).read(cells)


def gives_away(
    entry: ColumnDescription, values: Floats, target: ColumnDescription, outcome: Floats
) -> bool:
    """Whether knowing a value, or only that it is missing, all but settles the outcome."""
    if len(outcome) < _LEAST_ROWS:
        return False
    if target.bounds:
        ranks = np.searchsorted(np.sort(outcome), outcome).astype(np.float64)
        return _explained(_bins(entry, values, values[:0]), ranks) >= _LEAK_OF_A_NUMBER
    sizes = np.bincount(outcome.astype(np.int64))
    members = (outcome == it for it in np.argsort(-sizes)[:_JUDGED_CLASSES])
    return any(
        min(it.sum(), (~it).sum()) >= _LEAST_CLASS_ROWS
        and _explained(_bins(entry, values, values[it]), it.astype(np.float64)) >= _LEAK_OF_A_CLASS
        for it in members
    )


def _bins(entry: ColumnDescription, values: Floats, of_the_class: Floats) -> Array:
    """Return each row's bin, with one bin for missing values.

    Numbers are cut at quantiles, and at the ends of `of_the_class`, the values of one class's rows.
    """
    known, own = values[np.isfinite(values)], of_the_class[np.isfinite(of_the_class)]
    if entry.bounds and len(known):
        edges = [*np.quantile(known, np.linspace(0, 1, min(_BINS, len(known) // 5 + 2)))]
        if len(own):
            edges += [
                *np.quantile(own, [0, 0.03]),
                *np.nextafter(np.quantile(own, [0.97, 1]), 1e99),
            ]
        values = np.where(np.isfinite(values), np.digitize(values, np.sort(edges)), np.nan)
    return np.unique(np.nan_to_num(values, nan=-1), return_inverse=True)[1]


def _explained(bins: Array, outcome: Floats) -> float:
    """Return the adjusted R squared of predicting the outcome by the mean of its bin."""
    sizes = np.bincount(bins)
    if not outcome.var() or len(sizes) > len(outcome) / 2:
        return 0.0
    within = ((outcome - (np.bincount(bins, outcome) / sizes)[bins]) ** 2).sum()
    return float(1 - within / (len(outcome) - len(sizes)) / outcome.var(ddof=1))
