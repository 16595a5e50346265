"""Reading a dataset so that an example that cannot be read costs only itself."""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, TensorDataset

from blindsum_client.executors.failures import TASK_ERRORS, Skipped, is_out_of_memory, trace_of
from blindsum_client.executors.interface import WorkError
from blindsum_client.executors.pytorch.checks.coverage import NEEDS_INDEXING
from blindsum_client.executors.pytorch.model.batches import contents, form, pick, to_device
from blindsum_client.executors.pytorch.model.collation import Collation, is_object
from blindsum_client.executors.pytorch.model.generators import TaskGenerators
from blindsum_client.executors.pytorch.model.seeding import seeded
from blindsum_client.executors.pytorch.training.loader import Loader
from blindsum_common.arrays import Indices
from blindsum_common.errors import InputError
from blindsum_common.tasks.api import Task

# Without privacy, a site refuses to go on when more of its examples than this cannot be read.
MAX_UNREADABLE = 0.1
# A few unlucky reads are no measure of that share.
_FAIR_SAMPLE = 200


def require_indexing(dataset: object) -> None:
    indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if not indexed or isinstance(dataset, IterableDataset):
        raise InputError(NEEDS_INDEXING)


def _at_once(dataset: Any, collation: Collation) -> Callable[[Indices], Any] | None:
    """A function that reads many examples at once, if that is known to equal reading each."""
    if type(dataset) is not TensorDataset or collation.is_custom:
        return None
    return lambda indices: [
        column.index_select(0, torch.as_tensor(indices, device=column.device))
        for column in dataset.tensors
    ]


@dataclass
class _Read:
    indices: Indices
    batches: list[tuple[list[int], Any]] = field(default_factory=list)  # With their indices.
    unreadable: list[int] = field(default_factory=list)
    trace: str = ""


class _Reader(Dataset[_Read]):
    """Reads a whole batch, given a seed and its indices. It may run in a loader's worker.

    With a seed for each batch, augmentation does not depend on which worker reads it, if any.
    """

    def __init__(self, dataset: Any, collation: Collation, private: bool) -> None:
        self.dataset = dataset
        self._collation = collation
        self._private = private
        self.sources = dataset, collation
        self.generators = TaskGenerators(*self.sources)

    def fetch(self, indices: list[int]) -> list[Any]:
        if several := getattr(self.dataset, "__getitems__", None):
            examples = several(indices)
            if len(examples) != len(indices):
                raise InputError("__getitems__ must return a list, with one example an index.")
            return list(examples)
        return [self.dataset[index] for index in indices]

    def __getitem__(self, order: tuple[int, Indices]) -> _Read:
        seed, indices = order
        listed = indices.tolist()
        if whole := _at_once(self.dataset, self._collation):
            return _Read(indices, [(listed, whole(indices))])
        with seeded(seed, torch.device("cpu"), self.generators):
            try:
                return _Read(indices, [(listed, self._collation(self.fetch(listed)))])
            except TASK_ERRORS as error:
                self._tolerate(error)
            return self._one_by_one(indices)

    def _one_by_one(self, indices: Indices) -> _Read:
        """Examples of unequal shapes make a batch for each shape, unless the task collates them."""
        read, custom = _Read(indices), self._collation.is_custom
        groups: dict[Hashable, list[tuple[int, Any]]] = {}
        for index in indices.tolist():
            with self._noting_failure(read, [index]):
                (example,) = self.fetch([index])
                shape = form(self._collation([example]))
                groups.setdefault(None if custom else shape, []).append((index, example))
        for group in groups.values():
            members = [index for index, _ in group]
            with self._noting_failure(read, members):
                # A task's `collate` may have taken apart the examples that it was tried on.
                examples = self.fetch(members) if custom else [example for _, example in group]
                read.batches.append((members, self._collation(examples)))
        return read

    @contextlib.contextmanager
    def _noting_failure(self, read: _Read, indices: list[int]) -> Iterator[None]:
        try:
            yield
        except TASK_ERRORS as error:
            self._tolerate(error)
            read.unreadable += indices
            read.trace = read.trace or trace_of(error)

    def _tolerate(self, error: BaseException) -> None:
        if not self._private and is_out_of_memory(error):
            raise error


def _values(read: _Read) -> object:
    return read.unreadable, [(form(batch), *contents(batch)) for _, batch in read.batches]


class Examples:
    """A site's dataset, read in batches or one example at a time."""

    def __init__(
        self,
        dataset: Any,
        device: torch.device,
        skipped: Skipped,
        private: bool,
        task: Task | None = None,
    ) -> None:
        self.collation = Collation(task)
        self.whole = _at_once(dataset, self.collation)
        self.dataset = dataset
        self._reader = _Reader(dataset, self.collation, private)
        self._loader = Loader(self._reader, _values)
        self.generators = self._reader.generators
        self._device = device
        self._skipped = skipped
        self._tried = np.zeros(len(dataset), bool)
        self._unreadable: set[int] = set()
        self._trace = ""

    def item(self, index: int) -> Any:
        """An example as the dataset gives it."""
        return self._reader.fetch([index])[0]

    def alone(self, index: int) -> Any:
        """A batch of one, on the CPU. Read with others, it might be padded or scaled to them."""
        return self.collation.alone(self.item(index))

    def one_of(self, indices: list[int], batch: Any, place: int) -> Any:
        """One example of the batch of these indices, as a batch of one on the device."""
        if self.collation.is_custom or (isinstance(batch, list) and is_object(batch[0])):
            return to_device(self.alone(indices[place]), self._device)
        return pick(batch, place)

    def batches(self, plan: Iterable[Indices], workers: int = 0) -> Iterator[tuple[int, Any]]:
        """The size of each batch and the batch, on the device, without what cannot be read."""
        return ((len(indices), batch) for indices, batch in self.indexed_batches(plan, workers))

    def indexed_batches(
        self, plan: Iterable[Indices], workers: int = 0
    ) -> Iterator[tuple[list[int], Any]]:
        """The same as `batches`, with the indices of each batch in place of its size."""
        first = int(np.random.randint(2**62, dtype=np.int64))
        for read in self._loader.read(enumerate(plan, first), workers):
            self._tried[read.indices] = True
            if read.unreadable:
                self._unreadable.update(read.unreadable)
                self._trace = self._trace or read.trace
                cause = read.trace.rstrip().rpartition("\n")[2]
                error = InputError(f"Example {read.unreadable[0]} cannot be read. {cause}")
                self._skipped.add(error, len(read.unreadable))
            for indices, batch in read.batches:
                yield indices, to_device(batch, self._device)

    def require_readable(self) -> None:
        """Fail if too many examples were unreadable. One can tip that, so no private job asks."""
        if not self._unreadable:
            return
        tried = int(self._tried.sum())
        if len(self._unreadable) > MAX_UNREADABLE * max(tried, min(len(self._tried), _FAIR_SAMPLE)):
            raise WorkError(
                "data",
                f"{len(self._unreadable):,} of the {tried:,} examples tried cannot be read, which "
                f"is over the limit of {MAX_UNREADABLE:.0%}. Repair or remove them. The first is "
                f"number {min(self._unreadable)}.",
                self._trace,
            )
