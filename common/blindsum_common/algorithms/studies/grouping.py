"""Dividing rows into groups for `task.by`: by a column's categories, or by site."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from blindsum_common.arrays import Indices
from blindsum_common.privacy.query import Batch, Parameters
from blindsum_common.settings.columns import Column, match_key
from blindsum_common.text import nearest

ALL = "all"  # The name of the one group of a job without `by`.
SITE = "site"
MOST_GROUPS = 100


def group_column(by: str | None, columns: Mapping[str, Column]) -> str | None:
    """The column that `by` names, or None for sites or no groups. Raises ValueError."""
    if by is None:
        return None
    for name, column in columns.items():
        if match_key(name) == match_key(by):
            if not 0 < len(column.groups) <= MOST_GROUPS:
                raise ValueError(
                    f"by = {by!r} needs a column of up to {MOST_GROUPS} categories. Cut a number "
                    "into some with CASE under [data.derive]"
                )
            return name
    if match_key(by) == SITE:
        return None
    guess = nearest(by, columns)
    hint = f"Is it {guess!r}?" if guess else "Add it there"
    raise ValueError(f'by = {by!r} is neither "site" nor one of [task.columns]. {hint}')


@dataclass(frozen=True)
class Grouping:
    """The groups of a job, and which of them each row is in."""

    labels: Sequence[str]
    place: int | None = None  # Of the column that holds the group, in a batch's values.
    by_site: bool = False

    @classmethod
    def of(cls, by: str | None, columns: Mapping[str, Column], sites: Sequence[str] | None) -> Self:
        """`columns` are in the order of a batch's values."""
        if (name := group_column(by, columns)) is not None:
            return cls([*columns[name].groups], [*columns].index(name))
        return cls([ALL]) if by is None else cls(sites or [ALL], by_site=True)

    def index(self, rows: Batch, given: Parameters) -> Indices:
        """Each row's group, or -1 where its cell is missing or unknown."""
        if self.place is not None:
            return np.nan_to_num(rows.values[:, self.place], nan=-1).astype(np.int64)
        own = self.labels.index(given.site) if self.by_site and given.site in self.labels else 0
        return np.full(len(rows.values), own)
