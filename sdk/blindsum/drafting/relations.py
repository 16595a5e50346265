"""Judging features beside the target: those that are blank with it, and those that give it away."""

import dataclasses
from collections.abc import Mapping, Sequence
from itertools import compress

import numpy as np

from blindsum.drafting.entries import Described, LeftOut
from blindsum_common.arrays import Array, Floats
from blindsum_common.settings.columns import Column
from blindsum_common.tabular.reading.column import ColumnReader
from blindsum_common.tabular.reading.form import Mark
from blindsum_common.tabular.reading.header import quoted
from blindsum_common.tabular.reading.table import Batch
from blindsum_common.text import count_of, listing

_KEPT_ROWS, _KEPT_CELLS = 20_000, 500_000
_BLANK = "blank wherever there is a target; join each person's rows into one"
_LEAK = "all but gives the target away"
# The share of the target's variance that one column must explain: of a class, and of ranks.
_OF_A_CLASS, _OF_A_NUMBER = 0.8, 0.95
_LEAST_ROWS, _LEAST_OF_A_CLASS, _BINS, _JUDGED_CLASSES = 30, 5, 20, 10


class Excerpt:
    """A sample's rows, or a random choice of them if they are many. It is the same each time."""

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


def beside_the_target(
    target: Described,
    entries: Sequence[Described | LeftOut],
    cells: Mapping[str, tuple[Sequence[str], Mark]],
    is_whole: bool,
) -> tuple[list[Described | LeftOut], list[str]]:
    """The entries as they should be drafted, and remarks. `cells` has each column by name."""
    outcome = _values(target, *cells[target.name])
    trains = ~np.isnan(outcome)
    judged, blank, leaks = list[Described | LeftOut](), [], []
    for entry in entries:
        if isinstance(entry, LeftOut) or not trains.any():
            judged.append(entry)
            continue
        values = _values(entry, *cells[entry.name])
        own, elsewhere = values[trains], values[~trains]
        filled = np.isfinite(own).mean()
        if len(elsewhere) and filled < np.isfinite(elsewhere).mean() / 50:
            blank.append((entry.name, filled))
            judged.append(LeftOut(entry.name, _BLANK))
        elif len(elsewhere) and is_whole and filled == 1 and not np.ptp(own):
            judged.append(LeftOut(entry.name, "constant wherever there is a target"))
        elif _gives_away(entry, own, target, outcome[trains]):
            leaks.append(entry.name)
            note = "; ".join(filter(None, [_LEAK, entry.note]))
            judged.append(dataclasses.replace(entry, note=note))
        else:
            judged.append(entry)
    remarks = []
    if blank:
        rows = count_of(int(trains.sum()), "row") if is_whole else "the rows"
        remarks.append(
            f"Warning: {_named([name for name, _ in blank])} {'are' if len(blank) > 1 else 'is'} "
            f"blank in {'nearly ' * any(filled for _, filled in blank)}all {rows} with a target, "
            "and so left out. If a person's visits or events have a row each, join them into one "
            "first, here and at every site."
        )
    if leaks:
        remarks.append(
            f"Warning: {'each of ' * (len(leaks) > 1)}{_named(leaks)} {_LEAK}. Remove a column "
            "that follows from the outcome, or is recorded after it: with it the model scores "
            "well here, and is of no use."
        )
    return judged, remarks


def _named(names: Sequence[str]) -> str:
    return listing([*map(quoted, names)], 10)


def _values(entry: Described, cells: Sequence[str], decimal: Mark) -> Floats:
    """As a site would read them."""
    low, high = entry.bounds or (None, None)
    column = Column.model_construct(
        min=low, max=high, categories=entry.categories or None, missing=[*entry.missing]
    )
    reader = ColumnReader(column, decimal)
    reader.add(cells)
    return reader.finish()[0]


def _gives_away(entry: Described, values: Floats, target: Described, outcome: Floats) -> bool:
    """Whether knowing a value, or only that it is missing, all but settles the outcome."""
    if len(outcome) < _LEAST_ROWS:
        return False
    if target.bounds:
        ranks = np.searchsorted(np.sort(outcome), outcome).astype(np.float64)
        return _explained(_bins(entry, values, values[:0]), ranks) >= _OF_A_NUMBER
    sizes = np.bincount(outcome.astype(np.int64))
    members = (outcome == it for it in np.argsort(-sizes)[:_JUDGED_CLASSES])
    return any(
        min(it.sum(), (~it).sum()) >= _LEAST_OF_A_CLASS
        and _explained(_bins(entry, values, values[it]), it.astype(np.float64)) >= _OF_A_CLASS
        for it in members
    )


def _bins(entry: Described, values: Floats, of_the_class: Floats) -> Array:
    """Each row's bin, with one for missing. A number is also cut at the ends of the class."""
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
    """R squared of the bins' means, less what so many bins would explain by chance."""
    sizes = np.bincount(bins)
    if not outcome.var() or len(sizes) > len(outcome) / 2:
        return 0.0
    within = ((outcome - (np.bincount(bins, outcome) / sizes)[bins]) ** 2).sum()
    return float(1 - within / (len(outcome) - len(sizes)) / outcome.var(ddof=1))
