"""Splitting a torch dataset into units for training and for validation."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from blindsum_client.executors import holdout
from blindsum_client.executors.failures import failing
from blindsum_client.executors.interface import Setup
from blindsum_client.executors.units import Parts, Units, by_value
from blindsum_common.arrays import Array
from blindsum_common.errors import InputError
from blindsum_common.hashing import digest, keyed_hashes
from blindsum_common.job.spec import Job
from blindsum_common.tasks.api import Task


def part(task: Task, dataset: Any, setup: Setup, job: Job, contents: bytes) -> Parts:
    """Split a dataset's units. `contents` is a hash of its files."""
    key, share = bytes.fromhex(setup.split_key), job.training.validation
    persons = _persons(task, dataset, setup) if job.privacy.unit == "person" else None
    units = Units.of_records(len(dataset)) if persons is None else Units.of_persons(persons)
    if setup.split_by_place:
        coins = holdout.coins_by_place(key, len(units))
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
        elif (hashes := _tensor_hashes(key, dataset)) is not None:
            coins = holdout.coins_by_content(key, hashes)
    return Parts.by_coins(units, coins, share)


def _tensor_hashes(key: bytes, dataset: Any) -> Array | None:
    """A hash of each example, if the dataset holds them all as plain tensors."""
    if type(dataset) is not TensorDataset:
        return None
    columns: Sequence[torch.Tensor] = dataset.tensors
    if any(it.layout != torch.strided or it.is_nested or it.is_quantized for it in columns):
        return None
    parts = [keyed_hashes(key, map(bytes, _as_bytes(column))) for column in columns]
    return keyed_hashes(key, map(bytes, np.column_stack(parts)))


def _as_bytes(column: torch.Tensor) -> Array:
    flat = column.detach().cpu().resolve_conj().resolve_neg().contiguous().view(-1)
    data: Array = flat.view(torch.uint8).numpy()
    return data.reshape(len(column), data.size // max(len(column), 1))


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
