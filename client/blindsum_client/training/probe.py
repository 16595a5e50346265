"""Finding a task that is broken, or that privacy would break, before it trains on silent zeros."""

import contextlib
import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from blindsum.arrays import Indices
from blindsum.metrics import Scorecard
from blindsum.privacy.randomness import secret_generator
from blindsum_client.training import isolation
from blindsum_client.training.batches import form, values_in
from blindsum_client.training.behaviour import Behaviour, is_examined
from blindsum_client.training.coverage import uncovered
from blindsum_client.training.failures import TASK_ERRORS, is_out_of_memory, summary, trace_of
from blindsum_client.training.made_up import POOL_SIZE, Pool
from blindsum_client.training.measuring import Scorer
from blindsum_client.training.optimising import make_optimizer
from blindsum_client.training.plain_steps import RoundBatches, add_mean_gradient, descend
from blindsum_client.training.seeding import seeded
from blindsum_client.training.units import Units
from blindsum_client.training.workbench import Workbench
from blindsum_client.work import FailureKind, WorkError

# The most units to try, each by one example. One success ends the probe.
PROBED_UNITS = 128
# So many units vote, each by the form of one example. Most of them must find a problem.
_VOTERS = 5
_POOLS_OF_ROWS, _FEWEST_ROWS, _MOST_VALUES = 3, 4, 2**25


def probe(bench: Workbench, units: Units) -> WorkError | None:
    """The error, if the task fails on every example tried or does what privacy cannot cover.

    It depends on the rows, so the daemon decides whether the coordinator may hear of it. An error
    of the kind "rows" may turn on a single one. It comes last, so that it never hides another.
    """
    with seeded(None, bench.device, bench.generators):
        error = _first_error(bench, units)
    for generators in (bench.generators, bench.examples.generators):
        generators.forget()  # A dataset may make its generator when it is first read.
    return error


def _first_error(bench: Workbench, units: Units) -> WorkError | None:
    chosen = secret_generator().choice(len(units), min(len(units), PROBED_UNITS), replace=False)
    examples = units.examples[units.starts[chosen]]
    job, behaviour = bench.job, None
    if is_examined(job):
        behaviour = Behaviour(bench.task, bench.model, job, bench.device)
        if problems := _by_form(bench, behaviour, examples):
            return WorkError("batch", uncovered(job, problems))
    error = _failure(bench, examples)
    if behaviour and not error and (problems := _by_rows(bench, behaviour, examples)):
        error = WorkError("rows", uncovered(job, problems))
    return error


def _by_form(bench: Workbench, behaviour: Behaviour, examples: Indices) -> list[str]:
    """On made-up values in the forms of a few examples, so that no one example decides."""
    voters = examples[:_VOTERS].tolist()
    verdicts: dict[Hashable, list[str]] = {}
    votes: list[list[str]] = []
    for index in voters:
        votes.append([])
        with contextlib.suppress(*TASK_ERRORS):
            single = bench.examples.alone(index)
            if (key := form(single)) not in verdicts:
                verdicts[key] = behaviour.of_form(single) or []
            votes[-1] = verdicts[key]
        if 2 * sum(map(bool, votes)) > len(voters):
            return votes[-1]
        if 2 * votes.count([]) >= len(voters):
            break
    return []


def _by_rows(bench: Workbench, behaviour: Behaviour, examples: Indices) -> list[str]:
    """For what made-up values do not bring out, such as labels of -100 or missing targets."""
    groups: dict[Hashable, list[Any]] = {}
    held = 0
    for index in examples[: _POOLS_OF_ROWS * POOL_SIZE].tolist():
        with contextlib.suppress(*TASK_ERRORS):
            single = bench.examples.alone(index)
            groups.setdefault(form(single), []).append(single)
            held += values_in(single)
        if held > _MOST_VALUES and sum(map(len, groups.values())) >= _FEWEST_ROWS:
            break
    alike: list[Any] = max(groups.values(), key=len, default=[])
    parts = [alike[start : start + POOL_SIZE] for start in range(0, len(alike), POOL_SIZE)]
    with contextlib.suppress(*TASK_ERRORS):
        if pools := [Pool.of(part) for part in parts if len(part) >= _FEWEST_ROWS]:
            return behaviour.of_rows(pools)
    return []


def _failure(bench: Workbench, examples: Indices) -> WorkError | None:
    attempts = {"Training": _training(bench)}
    if bench.job.training.validation:
        attempts["Evaluation"] = _scoring(bench)
    for what, attempt in attempts.items():
        if (error := _common_failure(bench, attempt, examples)) is None:
            continue
        if isinstance(error, WorkError):
            return error
        message = f"{what} failed on all {len(examples)} examples tried: {summary(error)}"
        kind: FailureKind = "memory" if is_out_of_memory(error) else "task"
        return WorkError(kind, message, trace_of(error))
    return None


def _common_failure(
    bench: Workbench, attempt: Callable[[Indices], None], examples: Indices
) -> BaseException | None:
    first = None
    for index in examples:
        bench.skipped.clear()
        try:
            attempt(np.array([index]))
        except TASK_ERRORS as error:
            bench.skipped.add(error)
        if bench.skipped.first is None:
            return None
        first = first or bench.skipped.first
    return first


def _training(bench: Workbench) -> Callable[[Indices], None]:
    gradients = isolation.gradients(bench)

    def attempt(example: Indices) -> None:
        bench.model.train()
        # Twice over, since BatchNorm needs two examples, and so that an averaged loss shows.
        pair = np.repeat(example, 2)
        if bench.job.privacy.per_example:
            list(gradients.rows(example))
        elif bench.job.training.is_local:
            descend(bench, RoundBatches(bench, pair, 1), make_optimizer(bench, 1))
        else:
            add_mean_gradient(bench, pair, np.zeros(gradients.source.width))

    return attempt


def _scoring(bench: Workbench) -> Callable[[Indices], None]:
    scorer, card = Scorer(bench), Scorecard(bench.job, 1.0)

    def attempt(example: Indices) -> None:
        scorer.score(Units(example, np.arange(2)), card, math.inf, np.zeros(card.length))

    return attempt
