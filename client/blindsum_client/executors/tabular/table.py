"""A site's table in memory: its rows by index, and its units for training and validation."""

import numpy as np

from blindsum_client.executors import holdout
from blindsum_client.executors.interface import WorkError
from blindsum_client.executors.units import BLANK, Parts, Units
from blindsum_common.arrays import Array, Floats, Indices
from blindsum_common.privacy.query import Batch, Query
from blindsum_common.settings.job import JobSettings
from blindsum_common.tabular.reading.rows import Rows


class SiteTable:
    """A table's rows, grouped into units. `parts` has only the rows with a usable target."""

    def __init__(
        self,
        rows: Rows,
        job: JobSettings,
        key: bytes,
        *,
        by_place: bool = False,
        person_coins: Floats | None = None,
    ) -> None:
        """`key` and `by_place` are as `split_key` and `split_by_place` in `Setup`.

        `person_coins` are from `coins_of_persons`, for rows that no longer have their IDs.
        """
        self.rows = rows
        self.usable: Indices = np.flatnonzero(~np.isnan(rows.target))
        self._by_person = job.privacy.unit == "person"
        if self._by_person and rows.persons is None:
            raise WorkError(
                "persons",
                "Cannot tell who each example belongs to: The dataset was registered without a "
                "person column.",
            )
        # A blank row is read from somewhere, so even an empty table needs one.
        self._cells = Batch(
            *(
                it if len(rows) else np.zeros((1, *it.shape[1:]), it.dtype)
                for it in (rows.values, rows.target, rows.unknown)
            )
        )
        held_out = job.training.validation
        units = self._units(self.usable)
        if by_place:
            self.parts = Parts.by_coins(units, holdout.coins_by_place(key, len(units)), held_out)
            self._with_untargeted = self.parts
            return
        coins = _coins(rows, key, person_coins) if held_out else np.ones(len(rows))
        self.parts = Parts.by_coins(units, coins[units.firsts], held_out)
        counted = self._units(np.flatnonzero(self._counted(job, coins >= held_out)))
        self._with_untargeted = Parts.by_coins(counted, coins[counted.firsts], held_out)

    def units(self, query: Query, site: str = "") -> Units:
        """The units that a query reads, if this is the table of that site."""
        parts = self.parts if query.needs_target else self._with_untargeted
        return parts.of(query.split_at(site))

    def read(self, indices: Indices) -> Batch:
        """These rows. A blank one costs the same steps as any other: it is read, then emptied."""
        blank, cells = indices == BLANK, self._cells
        return Batch(
            np.where(blank[:, None], np.nan, cells.values[indices]),
            np.where(blank, 0.0, cells.target[indices]),
            cells.unknown[indices] & ~blank[:, None],
        )

    def rows_of_each_person(self, indices: Indices) -> Indices:
        """How many of these rows each person has. A row that names nobody is a person."""
        if self.rows.persons is None:
            return np.ones(len(indices), np.int64)
        persons = self.rows.persons[indices]
        nameless = np.ones(np.count_nonzero(persons < 0), np.int64)
        return np.concatenate([np.bincount(persons[persons >= 0]), nameless])

    def _units(self, indices: Indices) -> Units:
        """Group these rows into units. Under person privacy, one that names nobody is left out."""
        if not self._by_person or self.rows.persons is None:
            return Units(indices, np.arange(len(indices) + 1))
        named = indices[self.rows.persons[indices] >= 0]
        persons = self.rows.persons[named]
        # People come in the order of their first rows among these.
        firsts = np.full(persons.max(initial=-1) + 1, len(named))
        np.minimum.at(firsts, persons, np.arange(len(named)))
        owners = firsts[persons]
        order = np.argsort(owners, kind="stable")
        starts = np.flatnonzero(np.diff(owners[order], prepend=-1))
        return Units(named[order], np.append(starts, len(named)))

    def _counted(self, job: JobSettings, training: Array) -> Array:
        """Which rows are read by a query that also counts those without a target.

        A person's or a site's vector is a mean, which its empty targets would dilute. So those
        are counted only where it has no others.
        """
        rows = self.rows
        filled: Array = ~np.isnan(rows.target) | rows.unknown[:, -1]
        if self._by_person and rows.persons is not None:
            filled |= ~np.isin(rows.persons, rows.persons[filled])
        elif job.privacy.unit != "site" or not (filled & training).any():
            filled[:] = True
        return filled


def coins_of_persons(rows: Rows, key: bytes) -> Floats:
    """Each person's coin, by number. It is zero for a person who has none of these rows."""
    coins = holdout.coins_by_id(key, rows.person_ids)
    present = np.zeros(len(coins), bool)
    if rows.persons is not None:
        present[rows.persons[rows.persons >= 0]] = True
    return np.where(present, coins, 0.0)


def _coins(rows: Rows, key: bytes, person_coins: Floats | None) -> Floats:
    """Each row's coin. A person's rows share one, even in a job that does not protect persons."""
    coins = np.ones(len(rows))
    if rows.contents is not None:
        coins = holdout.coins_by_content(key, rows.contents)
    if rows.persons is not None:
        named = rows.persons >= 0
        if person_coins is None:
            person_coins = coins_of_persons(rows, key)
        coins[named] = person_coins[rows.persons[named]]
    return coins
