"""Trying a task on a site's data before training, to find one that fails or that DP breaks.

Without this, a task that fails on every example would train silently on gradients of zero.
"""

import contextlib
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from blindsum_client.executors.failures import TASK_ERRORS, is_out_of_memory, summary, trace_of
from blindsum_client.executors.interface import FailureKind, WorkError
from blindsum_client.executors.pytorch.checks.behaviour import TaskChecker, needs_behaviour_checks
from blindsum_client.executors.pytorch.checks.coverage import uncovered
from blindsum_client.executors.pytorch.checks.synthetic import (
    POOL_SIZE,
    ExamplePool,
    ItemPool,
    Pool,
)
from blindsum_client.executors.pytorch.model.batches import count_elements, form
from blindsum_client.executors.pytorch.model.seeding import seeded
from blindsum_client.executors.pytorch.training import per_example
from blindsum_client.executors.pytorch.training.context import TrainingContext
from blindsum_client.executors.pytorch.training.optimising import make_optimizer
from blindsum_client.executors.pytorch.training.plain_steps import (
    RoundBatches,
    add_mean_gradient,
    descend,
)
from blindsum_client.executors.pytorch.training.scoring import Scorer
from blindsum_client.executors.units import Units
from blindsum_common.arrays import Indices
from blindsum_common.metrics import Scorecard
from blindsum_common.privacy.randomness import secret_generator

# The most units to try, with one example of each. One success ends the probe.
PROBED_UNITS = 128
# How many units' examples lend their shapes to the check on made-up values. A problem counts only
# if it shows for most of them.
_VOTERS = 5
# For the check on real rows: the most pools, a pool's fewest rows, and when to stop reading.
_POOLS_OF_ROWS = 3
_FEWEST_ROWS = 4
_MOST_VALUES = 2**25


def probe(context: TrainingContext, units: Units) -> WorkError | None:
    """Return an error if the task fails on every example tried, or does what DP cannot cover.

    The result depends on the rows, so the daemon decides whether the coordinator may hear of it. An
    error of the kind "rows" can depend on a single row. That check comes last, so that it never
    hides another error.
    """
    with seeded(None, context.device, context.generators):
        error = _first_error(context, units)
    for generators in (context.generators, context.examples.generators):
        generators.forget()  # A dataset may make its generator when it is first read.
    return error


def _first_error(context: TrainingContext, units: Units) -> WorkError | None:
    chosen = secret_generator().choice(len(units), min(len(units), PROBED_UNITS), replace=False)
    examples = units.examples[units.starts[chosen]]
    job = context.job
    behaviour = None
    if needs_behaviour_checks(job):
        behaviour = TaskChecker(context.task, context.model, job, context.device)
        if problems := _by_form(context, behaviour, examples):
            return WorkError("batch", uncovered(job, problems))
    error = _failure(context, examples)
    if behaviour and not error and (problems := _by_rows(context, behaviour, examples)):
        error = WorkError("rows", uncovered(job, problems))
    return error


def _by_form(context: TrainingContext, behaviour: TaskChecker, examples: Indices) -> list[str]:
    """Return the problems found on made-up values in the shapes of a few real examples.

    A majority must show a problem, so that no one example decides.
    """
    voters = examples[:_VOTERS].tolist()
    verdicts: dict[Hashable, list[str]] = {}
    votes: list[list[str]] = []
    for index in voters:
        votes.append([])
        with contextlib.suppress(*TASK_ERRORS):
            if not behaviour.has_columns(item := context.examples.item(index)):
                continue  # No made-up example is sure to be valid, and to hold no real value.
            single = context.examples.collation.alone(item)
            if (key := form(single)) not in verdicts:
                verdicts[key] = behaviour.of_form(single) or []
            votes[-1] = verdicts[key]
        if 2 * sum(map(bool, votes)) > len(voters):
            return votes[-1]
        if 2 * votes.count([]) >= len(voters):
            break
    return []


def _by_rows(context: TrainingContext, behaviour: TaskChecker, examples: Indices) -> list[str]:
    """Return the problems found on real rows.

    These show what made-up values do not, such as labels of -100 or missing targets.
    """
    groups: dict[tuple[bool, Hashable], list[Any]] = {}
    held = 0
    for index in examples[: _POOLS_OF_ROWS * POOL_SIZE].tolist():
        with contextlib.suppress(*TASK_ERRORS):
            item = context.examples.item(index)
            has_columns = behaviour.has_columns(item)
            (copy,) = [item] if has_columns else ItemPool([item]).batch([0])
            single = context.examples.collation.alone(copy)
            # Examples of one form need no padding, which may differ by batch without harm.
            groups.setdefault((has_columns, form(single)), []).append(
                single if has_columns else item
            )
            held += count_elements(single)
        if held > _MOST_VALUES and sum(map(len, groups.values())) >= _FEWEST_ROWS:
            break
    with contextlib.suppress(*TASK_ERRORS):
        (has_columns, _), alike = max(groups.items(), key=lambda it: len(it[1]))
        if pools := _pools(alike, has_columns):
            return behaviour.of_rows(pools)
    return []


def _pools(alike: list[Any], has_columns: bool) -> list[Pool]:
    """Cut batches of one, or else a dataset's items, into pools."""
    parts = [alike[start : start + POOL_SIZE] for start in range(0, len(alike), POOL_SIZE)]
    parts = [part for part in parts if len(part) >= _FEWEST_ROWS]
    if has_columns:
        return [ExamplePool.of(part) for part in parts]
    # Few examples of varying sizes are alike. Two are enough, and the values of one can be varied.
    if not parts and len(alike) > 1:
        parts = [alike + alike[::-1]]
    return [*map(ItemPool, parts), ItemPool.like(alike[0])]


def _failure(context: TrainingContext, examples: Indices) -> WorkError | None:
    """Return an error if training, or evaluation, fails on every one of these examples."""
    attempts = {"Training": _training(context)}
    if context.job.training.validation:
        attempts["Evaluation"] = _scoring(context)
    for what, attempt in attempts.items():
        if (error := _common_failure(context, attempt, examples)) is None:
            continue
        if isinstance(error, WorkError):
            return error
        message = f"{what} failed on all {len(examples)} examples tried: {summary(error)}"
        kind: FailureKind = "memory" if is_out_of_memory(error) else "task"
        return WorkError(kind, message, trace_of(error))
    return None


def _common_failure(
    context: TrainingContext, attempt: Callable[[Indices], None], examples: Indices
) -> BaseException | None:
    """Return the first error if `attempt` fails on every example, and otherwise None."""
    first = None
    for index in examples:
        context.skipped.clear()
        try:
            attempt(np.array([index]))
        except TASK_ERRORS as error:
            context.skipped.add(error)
        if context.skipped.first is None:
            return None
        first = first or context.skipped.first
    return first


def _training(context: TrainingContext) -> Callable[[Indices], None]:
    gradients = per_example.gradients(context)

    def attempt(example: Indices) -> None:
        context.model.train()
        # The example is doubled: BatchNorm needs two, and a loss that averages is then noticed.
        pair = np.repeat(example, 2)
        if context.job.privacy.per_example:
            list(gradients.rows(example))
        elif context.job.training.is_local:
            descend(context, RoundBatches(context, pair, 1), make_optimizer(context, 1))
        else:
            add_mean_gradient(context, pair, np.zeros(gradients.source.width))

    return attempt


def _scoring(context: TrainingContext) -> Callable[[Indices], None]:
    scorer, card = Scorer(context), Scorecard(context.job, 1.0)

    def attempt(example: Indices) -> None:
        scorer.score(Units(example, np.arange(2)), card, np.zeros(card.length))

    return attempt
