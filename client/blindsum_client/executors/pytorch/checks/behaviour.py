"""Running a task's code to find what record or person privacy would change in its meaning.

Under those units of privacy each example is computed alone, on a copy of the model that is then
thrown away. So a loss that looks at the rest of its batch, or a layer that learns by writing to its
own state, no longer does what its author meant.
"""

import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from blindsum_client.executors.pytorch.checks.dry_run import DryRun
from blindsum_client.executors.pytorch.checks.guessing import guesses
from blindsum_client.executors.pytorch.checks.layer_state import find_layer_state
from blindsum_client.executors.pytorch.checks.mixing import CheckedFunction, mixes, runs
from blindsum_client.executors.pytorch.checks.synthetic import (
    ExamplePool,
    ItemPool,
    Pool,
    plain_pools,
    variations,
)
from blindsum_client.executors.pytorch.model.batches import count_elements
from blindsum_client.executors.pytorch.model.collation import is_object
from blindsum_common.errors import InputError
from blindsum_common.job.spec import Job
from blindsum_common.tasks.api import Task
from blindsum_common.tasks.python import PythonTask
from blindsum_common.text import listing

# Time limits for guessing the examples' form and for varying their values. A search that runs out
# of time reports no problem.
_GUESSING_SECONDS = 15.0
_VARYING_SECONDS = 5.0
# When nothing is found to mix, how many guesses to try in all for a metric that has run on none.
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


def needs_behaviour_checks(job: Job) -> bool:
    """Return whether the job needs these checks: it trains a Python task example by example."""
    return job.privacy.per_example and job.trains and isinstance(job.task, PythonTask)


class TaskChecker:
    """Checks whether a task's loss or metrics mix examples, or its layers keep state.

    Each public method returns the problems found, as sentences that end with their remedy.
    """

    def __init__(self, task: Task, model: nn.Module, job: Job, device: torch.device) -> None:
        self._dry = DryRun(task, model, device)
        self._loss = CheckedFunction("Task.loss", task.loss, training=True)
        listed = job.task.metrics if isinstance(job.task, PythonTask) else {}
        names = [name for name in listed if name != "loss" and job.training.validation]
        self._subjects = [self._loss, *(_metric(task, name) for name in names)]

    def from_code(self) -> list[str]:
        """Check the task without any data.

        The examples take the form of `Task.made_up_example`, or else forms guessed from the model.
        """
        if (example := self._dry.task.made_up_example()) is not None:
            if (found := self._of_made_up(example)) is None:
                raise InputError(
                    "Task.loss fails on examples with the shapes and types of "
                    "Task.made_up_example. Return what one item of the dataset would be."
                )
            return found
        if self._dry.collation.is_custom:  # Its batches could have any form.
            return []
        try:
            problems = self._by_guessing()
        except TimeoutError:
            return []
        return [*problems[:-1], f"{problems[-1]} {_GUESSED}"] if problems else []

    def has_columns(self, example: Any) -> bool:
        """Return whether batches of such examples are torch's usual ones, as `of_form` needs."""
        return not (self._dry.collation.is_custom or is_object(example))

    def _of_made_up(self, example: Any) -> list[str] | None:
        if self.has_columns(example):
            return self.of_form(self._dry.collation([example]))
        if count_elements(example) > _MOST_VALUES:
            return []
        pools = ItemPool.like(example), ItemPool([example] * 4)
        usable = [pool for pool in pools if runs(self._dry, self._loss, pool)]
        return self.of_rows(usable[:1]) if usable else None

    def of_form(self, single: Any) -> list[str] | None:
        """Check the task on made-up values with the shapes and types of `single`, a batch of one.

        No value of `single` is read. Returns None if the loss fails on all the made-up values.
        """
        if count_elements(single) > _MOST_VALUES:
            return []
        if not (plain := self._plain(single)):
            return None
        return self._state_problems(plain[0]) + [
            _mixing_problem(it) for it in self._subjects if self._mixes(it, self._varied(plain))
        ]

    def of_rows(self, pools: Sequence[Pool]) -> list[str]:
        """Check the task on these pools as they are, such as those of a site's real examples."""
        return self._state_problems(pools[0]) + [
            _mixing_problem(subject, self._dry.collation.is_custom)
            for subject in self._subjects
            if self._mixes(subject, pools)
        ]

    def _by_guessing(self) -> list[str]:
        """Check the task on guessed forms of example.

        A wrong guess can mix examples by broadcasting, so a loss or metric passes as soon as it
        does not mix on one guess.
        """
        mixing: dict[CheckedFunction, bool] = {}
        state: list[str] | None = None
        guesses_left = _GUESSES_FOR_METRICS
        for single in guesses(self._dry, _GUESSING_SECONDS):
            plain = self._plain(single)
            # Class weights cancel with class indices only, and those are by far the likelier.
            if not plain or self._dry.watching.weighs_soft_labels:
                continue
            state = self._state_problems(plain[0]) if state is None else state
            for it in self._subjects:
                if mixing.get(it, True) and (it is self._loss or runs(self._dry, it, plain[0])):
                    mixing[it] = self._mixes(it, self._varied(plain), it not in mixing)
            guesses_left -= 1
            if not any(mixing.values()) and (
                len(mixing) == len(self._subjects) or guesses_left <= 0
            ):
                break
        return (state or []) + [_mixing_problem(subject) for subject in mixing if mixing[subject]]

    def _plain(self, single: Any) -> list[ExamplePool]:
        """Return the pools of ordinary made-up values on which the loss runs."""
        self._dry.watch_afresh()
        return [pool for pool in plain_pools(single) if runs(self._dry, self._loss, pool)]

    def _varied(self, plain: list[ExamplePool]) -> Iterator[ExamplePool]:
        """Yield the first plain pool, its variations, then the other pools, until time runs out.

        The first pool's run shows which values the code looks for, so that variations can use them.
        """
        yield plain[0]
        deadline = time.monotonic() + _VARYING_SECONDS
        for pool in itertools.chain(variations(plain[0], [*self._dry.watching.special]), plain[1:]):
            if time.monotonic() > deadline:
                return
            yield pool

    def _mixes(self, subject: CheckedFunction, pools: Iterable[Pool], confirm: bool = True) -> bool:
        flips = itertools.cycle([False, True])
        return any(mixes(self._dry, subject, pool, next(flips), confirm) for pool in pools)

    def _state_problems(self, pool: Pool) -> list[str]:
        return [
            f"{holder} writes to {listing(names, 4)} in training. {_STATE_REMEDY}"
            for holder, names in find_layer_state(self._dry, pool).items()
        ]


def _metric(task: Task, name: str) -> CheckedFunction:
    def method(model: nn.Module, batch: Any) -> torch.Tensor:
        with torch.no_grad():
            return task.metrics(model, batch)[name]

    return CheckedFunction(f"The metric {name!r}", method, training=False)


def _mixing_problem(subject: CheckedFunction, collates: bool = False) -> str:
    """Return the message for a loss or metric that mixes examples."""
    remedy = _LOSS_REMEDY if subject.training else _METRIC_REMEDY
    through = ", by itself or through Task.collate" if collates else ""
    return f"{subject.name} depends on the other examples of the batch{through}. {remedy}"
