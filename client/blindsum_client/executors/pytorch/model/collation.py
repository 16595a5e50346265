"""Making a batch from a dataset's examples, by `Task.collate` or else as torch does.

Under record or person privacy every example is collated alone. So padding, merging and statistics
in a task's `collate` see one example, and cannot tie its gradient to another's.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from blindsum_client.executors.pytorch.model.batches import is_stackable, map_tensors
from blindsum_client.executors.pytorch.model.scratch import temporary_attributes
from blindsum_common.errors import InputError
from blindsum_common.tasks.api import Task


class Collation:
    """Makes batches as a task wants them. With no task, it makes the default ones."""

    def __init__(self, task: Task | None = None) -> None:
        inherited = task is None or getattr(task.collate, "__func__", None) is Task.collate
        # Loader workers get a copy of this, so the task is kept only if they need it.
        self._task = None if inherited else task

    @property
    def is_custom(self) -> bool:
        """Whether the task has a `collate` of its own."""
        return self._task is not None

    def __call__(self, examples: Sequence[Any]) -> Any:
        """Return the batch of these examples."""
        if any(example is None for example in examples):
            raise InputError("The dataset gave None in place of an example.")
        if self._task is not None and (batch := self._task.collate(list(examples))) is not None:
            return batch
        if all(map(is_object, examples)):
            return list(examples)
        try:
            return default_collate(list(examples))
        except TypeError as error:
            raise InputError(
                f"Torch cannot make a batch of this ({error}). Return tensors from the dataset, "
                "or define Task.collate."
            ) from error

    def alone(self, example: Any) -> Any:
        """Return the batch of one example, and undo whatever `collate` stored in the task.

        A batch that can be stacked is a copy, since `collate` may reuse its memory for the next.
        Any other must be used before the next is made.
        """
        if self._task is None:
            return self([example])
        with temporary_attributes(self._task):
            batch = self([example])
        return map_tensors(batch, torch.Tensor.clone) if is_stackable(batch) else batch


def is_object(example: Any) -> bool:
    """Return whether an example is of a class for which torch has no way to make a batch."""
    return not isinstance(example, (Mapping, Sequence, np.generic, *default_collate_fn_map))
