"""What record and person privacy would change in a task's meaning, found by running its code.

They compute each example alone, on a copy of the model that is then thrown away. So a loss that
looks at the rest of its batch, or a layer that learns by writing to itself, does something else.
"""

import itertools
import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.data import default_collate

from blindsum_client.executors.pytorch.checks.dry_run import DryRun
from blindsum_client.executors.pytorch.checks.guessing import guesses
from blindsum_client.executors.pytorch.checks.layer_state import remembered
from blindsum_client.executors.pytorch.checks.mixing import Subject, mixes, runs
from blindsum_client.executors.pytorch.checks.synthetic import Pool, plain_pools, variations
from blindsum_client.executors.pytorch.model.batches import values_in
from blindsum_common.errors import InputError
from blindsum_common.job.spec import Job
from blindsum_common.tasks.api import Task
from blindsum_common.tasks.python import PythonTask
from blindsum_common.text import listing

# After so long a search gives up, and has found nothing.
_GUESSING_SECONDS, _VARYING_SECONDS = 15.0, 5.0
# Once the loss is cleared, so many more are tried for a metric that has run on none.
_GUESSES_FOR_METRICS = 16
# A dozen larger examples might not fit in memory.
_MOST_VALUES = 2**22
_LOSS_REMEDY = (
    "Each example is computed alone, so there is nothing to compare it with, and dividing by the "
    "batch's weights, mean or count cancels them. Give one value for each example, from that "
    'example alone: use reduction="none", and divide only by constants or by its own counts. In '
    "place of a Cox loss, use a discrete-time or piecewise exponential one; for a contrastive or "
    "ranking loss, put the whole pair or triplet in one example."
)
_METRIC_REMEDY = (
    "Each example is scored alone. Give a value whose mean over examples is the metric."
)
_STATE_REMEDY = (
    "What it writes is discarded after each example. Make that a constant or a trained parameter, "
    "or use a layer that keeps nothing, such as nn.GroupNorm, or "
    "nn.utils.parametrizations.spectral_norm as a weight's first parametrization."
)
_GUESSED = (
    "That was found on examples whose shapes were guessed from the model. If the real ones differ, "
    "return one from Task.made_up_example."
)


def is_examined(job: Job) -> bool:
    return job.privacy.per_example and job.trains and isinstance(job.task, PythonTask)


class Behaviour:
    """Each method gives problems, as sentences that end with their remedy."""

    def __init__(self, task: Task, model: nn.Module, job: Job, device: torch.device) -> None:
        self._dry = DryRun(task, model, device)
        self._loss = Subject("Task.loss", task.loss, training=True)
        listed = job.task.metrics if isinstance(job.task, PythonTask) else {}
        names = [name for name in listed if name != "loss" and job.training.validation]
        self._subjects = [self._loss, *(_metric(task, name) for name in names)]

    def from_code(self) -> list[str]:
        """With the task's made-up example, or else on every guess at one that the loss takes."""
        if (example := self._dry.task.made_up_example()) is not None:
            if (found := self.of_form(default_collate([example]))) is None:
                raise InputError(
                    "Task.loss fails on examples with the shapes and types of "
                    "Task.made_up_example. Return what one item of the dataset would be."
                )
            return found
        try:
            problems = self._by_guessing()
        except TimeoutError:
            return []
        return [*problems[:-1], f"{problems[-1]} {_GUESSED}"] if problems else []

    def of_form(self, single: Any) -> list[str] | None:
        """No value of this batch of one is read. None if the loss takes no made-up values."""
        if values_in(single) > _MOST_VALUES:
            return []
        if not (plain := self._plain(single)):
            return None
        return self._state(plain[0]) + [
            _mixing(it) for it in self._subjects if self._mixes(it, self._varied(plain))
        ]

    def of_rows(self, pools: list[Pool]) -> list[str]:
        return self._state(pools[0]) + [
            _mixing(subject) for subject in self._subjects if self._mixes(subject, pools)
        ]

    def _by_guessing(self) -> list[str]:
        """A wrong guess may mix by broadcasting, so one that does not mix clears a subject."""
        mixing: dict[Subject, bool] = {}
        state: list[str] | None = None
        patience = _GUESSES_FOR_METRICS
        for single in guesses(self._dry, _GUESSING_SECONDS):
            plain = self._plain(single)
            # Class weights cancel with class indices only, and those are by far the likelier.
            if not plain or self._dry.watching.weighs_soft_labels:
                continue
            state = self._state(plain[0]) if state is None else state
            for it in self._subjects:
                if mixing.get(it, True) and (it is self._loss or runs(self._dry, it, plain[0])):
                    mixing[it] = self._mixes(it, self._varied(plain), it not in mixing)
            patience -= 1
            if not any(mixing.values()) and (len(mixing) == len(self._subjects) or patience <= 0):
                break
        return (state or []) + [_mixing(subject) for subject in mixing if mixing[subject]]

    def _plain(self, single: Any) -> list[Pool]:
        self._dry.watch_afresh()
        return [pool for pool in plain_pools(single) if runs(self._dry, self._loss, pool)]

    def _varied(self, plain: list[Pool]) -> Iterator[Pool]:
        """Those with a value that the code looks for come early, once a run has shown them."""
        yield plain[0]
        deadline = time.monotonic() + _VARYING_SECONDS
        for pool in itertools.chain(variations(plain[0], [*self._dry.watching.special]), plain[1:]):
            if time.monotonic() > deadline:
                return
            yield pool

    def _mixes(self, subject: Subject, pools: Iterable[Pool], confirm: bool = True) -> bool:
        flips = itertools.cycle([False, True])
        return any(mixes(self._dry, subject, pool, next(flips), confirm) for pool in pools)

    def _state(self, pool: Pool) -> list[str]:
        return [
            f"{holder} writes to {listing(names, 4)} in training. {_STATE_REMEDY}"
            for holder, names in remembered(self._dry, pool).items()
        ]


def _metric(task: Task, name: str) -> Subject:
    def method(model: nn.Module, batch: Any) -> torch.Tensor:
        with torch.no_grad():
            return task.metrics(model, batch)[name]

    return Subject(f"The metric {name!r}", method, training=False)


def _mixing(subject: Subject) -> str:
    remedy = _LOSS_REMEDY if subject.training else _METRIC_REMEDY
    return f"{subject.name} depends on the other examples of the batch. {remedy}"
