"""Reading batches in a loader's worker processes, however Python starts them.

A forked worker inherits the dataset. Under spawn and forkserver it gets a copy, made afresh for
each pass as a fork's is. A dataset of which no faithful copy can be made is read without workers,
which changes only the speed.
"""

import io
import itertools
import logging
import multiprocessing
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

import cloudpickle
import numpy as np
import torch
from torch.utils.data import DataLoader

from blindsum_client.executors.failures import TASK_ERRORS, summary
from blindsum_client.executors.pytorch.model.generators import TaskGenerators, task_variables
from blindsum_client.lifeline import Lifeline
from blindsum_common.arrays import Indices
from blindsum_common.errors import BlindsumError
from blindsum_common.text import printable

Order: TypeAlias = tuple[int, Indices]  # A batch's seed and its examples.
Read = TypeVar("Read", covariant=True)


class Reader(Protocol[Read]):
    """Reads a batch. What it reads depends only on its sources and the order."""

    sources: Any  # The dataset, and whatever collates its examples.
    generators: TaskGenerators

    def __getitem__(self, order: Order) -> Read: ...


class Loader(Generic[Read]):
    """Runs a reader in worker processes. Reads are compared by their `values`."""

    def __init__(self, reader: Reader[Read], values: Callable[[Read], object]) -> None:
        self._reader = reader
        self._values = values
        self._can_copy = True

    def read(self, orders: Iterator[Order], workers: int) -> Iterator[Read]:
        """Return the reads in order, with the help of so many workers."""
        ahead = list(itertools.islice(orders, 2))
        orders = itertools.chain(ahead, orders)
        if not workers or len(ahead) < 2 or not self._can_copy:
            return map(self._reader.__getitem__, orders)
        self._reader.generators.groups()  # Once, rather than in every worker of every round.
        if multiprocessing.get_start_method() == "fork":
            return self._start(self._reader, orders, workers)
        return self._read_from_copies(ahead[0], orders, workers)

    def _read_from_copies(
        self, first: Order, orders: Iterator[Order], workers: int
    ) -> Iterator[Read]:
        """Use the workers if they read the first batch just as this process does."""
        expected = self._reader[first]
        orders, sent = itertools.tee(orders)
        try:
            pickle.dumps(expected)  # Workers are of no use if they cannot send their batches.
            reads = self._start(_Copy(self._reader), sent, workers)
            self._require_same(next(reads), expected)
        except TASK_ERRORS as error:
            self._can_copy = False
            logging.getLogger(__name__).warning(
                "The dataset is read without loader workers, since it cannot be copied to "
                "them: %s. Open files and connections in __getitem__, and do not keep them.",
                printable(summary(error)),
            )
            reads = map(self._reader.__getitem__, itertools.islice(orders, 1, None))
        return itertools.chain([expected], reads)

    def _require_same(self, found: Any, expected: Any) -> None:
        if self._values(found) != self._values(expected):
            raise BlindsumError("the copy reads other values")

    def _start(self, reader: Any, orders: Iterator[Order], workers: int) -> Iterator[Read]:
        """Start the workers. A read that one of them cannot send is done again in this process."""
        orders, sent = itertools.tee(orders)
        loader = DataLoader(
            reader,
            batch_size=None,
            sampler=sent,
            num_workers=workers,
            collate_fn=_pickled,
            worker_init_fn=_end_with_parent,
            generator=torch.Generator(),  # Otherwise it would draw from the task's.
        )
        return (
            pickle.loads(packed) if packed else self._reader[order]
            for packed, order in zip(loader, orders, strict=True)
        )


def _pickled(read: Any) -> Any:
    """Pickle a read as the worker's queue would. If the queue failed to, it would never answer."""
    try:
        return bytes(ForkingPickler.dumps(read))
    except TASK_ERRORS:
        return b""


def _end_with_parent(_: int) -> None:
    """Make this loader worker end silently as soon as the process that it reads for has gone."""
    if parent := multiprocessing.parent_process():
        lifeline, report = Lifeline(parent.join), sys.excepthook

        def report_unless_orphaned(*error: Any) -> None:
            lifeline.pause()
            report(*error)

        sys.excepthook = report_unless_orphaned  # The thread that hands over tensors calls it.


class _Copy:
    """A reader, pickled into shared memory, that unpacks itself in a worker on first use.

    So the workers start side by side, and an error in unpacking reaches their parent.
    """

    def __init__(self, reader: Reader[Any]) -> None:
        packed, module = io.BytesIO(), types.ModuleType("pickler")
        vars(module)["Pickler"] = _Pickler
        contents = reader, reader.generators.layout(), task_variables(reader.sources)
        # Unlike pickle alone, this writes a storage once for all the tensors that are views of it.
        torch.save(contents, packed, module, pickle.HIGHEST_PROTOCOL)
        self._packed = torch.frombuffer(packed.getbuffer(), dtype=torch.uint8).clone()
        self._packed.share_memory_()
        self._reader: Reader[Any] | None = None

    def __getitem__(self, order: Order) -> Any:
        if self._reader is None:
            sys.dont_write_bytecode = True  # As in `TaskCode.active`.
            packed = io.BytesIO(self._packed.numpy().data)
            reader, layout, variables = torch.load(packed, weights_only=False)
            for owner, name, value in variables:
                setattr(owner, name, value)
            reader.generators.adopt(layout)
            self._reader = reader
        return self._reader[order]


def _global_generators() -> tuple[object, ...]:
    return random._inst, np.random.mtrand._rand, torch.default_generator


def _global_generator(number: int) -> object:
    return _global_generators()[number]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles local classes and lambdas too, and keeps the global random generators global."""

    def reducer_override(self, item: Any) -> Any:
        for number, generator in enumerate(_global_generators()):
            if item is generator:
                return _global_generator, (number,)
        if isinstance(item, np.memmap):
            raise BlindsumError("a copy would hold the whole of a memory-mapped file")
        return super().reducer_override(item)
