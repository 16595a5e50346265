"""Parting a site's dataset into units for training and for validation."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from blindsum_client.executors import holdout
from blindsum_client.executors.failures import failing
from blindsum_client.executors.interface import Setup
from blindsum_client.executors.pytorch.table_data import TableData
from blindsum_client.executors.units import Units, by_value
from blindsum_common.arrays import Array, Floats
from blindsum_common.errors import InputError
from blindsum_common.hashing import digest
from blindsum_common.job.spec import Job
from blindsum_common.tasks.api import Task


@dataclass(frozen=True, eq=False)
class Parts:
    whole: Units
    training: Units
    validation: Units
    # For a table's statistics: the training part's rows, with those that have no usable target.
    rows: Units


def part(task: Task, dataset: Any, setup: Setup, job: Job, contents: bytes) -> Parts:
    """`contents` is a hash of the dataset's files."""
    key, share = bytes.fromhex(setup.split_key), job.training.validation
    persons = _persons(task, dataset, setup) if job.privacy.unit == "person" else None
    units = Units.of_records(len(dataset)) if persons is None else Units.of_persons(persons)
    table, rows = dataset if isinstance(dataset, TableData) else None, None
    if setup.split_by_place:
        coins = holdout.coins_by_place(key, len(units))
    elif table is not None:
        by_row = _coins_of_rows(table, key) if share else np.ones(len(table.rows))
        coins = by_row[table.usable[units.firsts]]
        rows = _counted_rows(table, job.privacy.unit, by_row >= share)
    elif not share:
        coins = np.ones(len(units))
    else:
        # Other code, or other files, may give the examples in another order.
        order = setup.code_hash, job.task.model_dump_json(), contents
        coins = holdout.coins_by_place(digest("order of examples", key, *order), len(units))
        if persons is not None:
            ids = [holdout.spelling(by_value(persons[at])) for at in units.firsts.tolist()]
            spelt = np.array([it is not None for it in ids], bool)
            coins[spelt] = holdout.coins_by_id(key, (it for it in ids if it is not None))
        elif (hashes := holdout.tensor_hashes(key, dataset)) is not None:
            coins = holdout.coins_by_content(key, hashes)
    training = units.where(coins >= share)
    if rows is None:
        places = training.examples if table is None else table.usable[training.examples]
        rows = Units(places, training.starts)
    return Parts(units, training, units.where(coins < share), rows)


def _coins_of_rows(dataset: TableData, key: bytes) -> Floats:
    """All of a person's rows have one coin, even in a job that does not protect persons."""
    rows = dataset.rows
    coins = np.ones(len(rows))
    if rows.contents is not None:
        coins = holdout.coins_by_content(key, rows.contents)
    if rows.persons is not None:
        named = rows.persons >= 0
        coins[named] = holdout.coins_by_id(key, rows.person_ids)[rows.persons[named]]
    return coins


def _counted_rows(dataset: TableData, unit: str, training: Array) -> Units:
    """A person's or a site's statistics are a mean, which its rows without a target would dilute.

    So those are counted only where it has no others.
    """
    rows = dataset.rows
    filled = training & (~np.isnan(rows.target) | rows.unknown[:, -1])
    if unit == "person" and rows.persons is not None:
        counted = filled | (training & ~np.isin(rows.persons, rows.persons[filled]))
        owners = np.where(counted, rows.persons, -1)
        return Units.of_persons(None if person < 0 else person for person in owners.tolist())
    return Units.of_records(len(rows)).where(
        filled if unit == "site" and filled.any() else training
    )


def _persons(task: Task, dataset: Any, setup: Setup) -> list[object]:
    with failing("persons", "Cannot tell who each example belongs to"):
        if setup.person is None:
            raise InputError("The dataset was registered without a person column.")
        persons = task.persons(dataset, setup.person)
        if persons is None:
            raise InputError(f"Task.persons returned None for the column {setup.person!r}.")
        if len(persons) != len(dataset):
            raise InputError(
                f"Task.persons returned {len(persons):,} values for {len(dataset):,} examples."
            )
        return [*persons]
