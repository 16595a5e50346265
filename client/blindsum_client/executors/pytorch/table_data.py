"""A site's table as a dataset of encoded examples."""

from typing import Protocol

import numpy as np
import torch

from blindsum_client.executors.units import BLANK
from blindsum_common.arrays import Floats, Indices
from blindsum_common.tabular.histograms import table_bins
from blindsum_common.tabular.preprocessing import Preprocessing
from blindsum_common.tabular.reading.rows import Rows
from blindsum_common.tabular.statistics import row_statistics

Batch = tuple[torch.Tensor, torch.Tensor]


class Scaled(Protocol):
    """Whatever holds the scaling, which changes once the statistics are opened."""

    preprocessing: Preprocessing


class TableData(torch.utils.data.Dataset[Batch]):
    """The rows of a site's table that have a usable target, encoded as they are asked for.

    `rows` is the whole table, and `usable` gives each example's place in it. The index `BLANK`
    gives a row with nothing in it, for padding.
    """

    def __init__(self, rows: Rows, owner: Scaled) -> None:
        self.rows = rows
        self.usable: Indices = np.flatnonzero(~np.isnan(rows.target))
        self._owner = owner
        self._places = np.append(self.usable, 0)  # The last is for `BLANK`.
        self._values, self._target, self._unknown = (
            it if len(rows) else np.zeros((1, *it.shape[1:]), it.dtype)
            for it in (rows.values, rows.target, rows.unknown)
        )

    def __len__(self) -> int:
        return len(self.usable)

    def __getitem__(self, index: int) -> Batch:
        features, target = self.take(np.array([index]))
        return features[0], target[0]

    def take(self, indices: Indices) -> Batch:
        """These examples as one batch: features, and class indices or scaled numbers."""
        preprocessing, (values, target) = self._owner.preprocessing, self._cells(indices)
        features = torch.from_numpy(preprocessing.features(values))
        if preprocessing.task.classes is None:
            return features, torch.from_numpy(preprocessing.scale_target(target)).float()
        return features, torch.from_numpy(target).long()

    def statistics(self, places: Indices) -> Floats:
        """Of these rows of the whole table. Padding gives `BLANK` no weight, so any row serves."""
        cells = self._values[places], self._target[places], self._unknown[places]
        return row_statistics(self._owner.preprocessing.task, *cells)

    def rows_of_each_person(self, indices: Indices) -> Indices:
        """Among these examples. A row that names nobody is a person by itself."""
        if self.rows.persons is None:
            return np.ones(len(indices), np.int64)
        persons = self.rows.persons[self.usable[indices]]
        nameless = np.ones(np.count_nonzero(persons < 0), np.int64)
        return np.concatenate([np.bincount(persons[persons >= 0]), nameless])

    def bins(self, indices: Indices) -> Indices:
        task, (values, target) = self._owner.preprocessing.task, self._cells(indices)
        columns = [task.outcome, *task.columns.values()]
        return np.column_stack([*map(table_bins, columns, [target, *values.T])])

    def _cells(self, indices: Indices) -> tuple[Floats, Floats]:
        """A blank row costs the same steps as any other: it is read, and then overwritten."""
        blank, places = indices == BLANK, self._places[indices]
        values = np.where(blank[:, None], np.nan, self._values[places])
        return values, np.where(blank, 0.0, self._target[places])
