"""Finding a task that is simply broken, which privacy would otherwise turn into silent zeros."""

import math
from collections.abc import Callable

import numpy as np

from blindsum.arrays import Indices
from blindsum.metrics import Scorecard
from blindsum.privacy.randomness import secret_generator
from blindsum_client.training import isolation
from blindsum_client.training.failures import TASK_ERRORS, is_out_of_memory, summary, trace_of
from blindsum_client.training.measuring import Scorer
from blindsum_client.training.optimising import make_optimizer
from blindsum_client.training.plain_steps import RoundBatches, add_mean_gradient, descend
from blindsum_client.training.units import Units
from blindsum_client.training.workbench import Workbench
from blindsum_client.work import FailureKind, WorkError

# The most units to try, each by one example. One success ends the probe.
PROBED_UNITS = 128


def probe(bench: Workbench, units: Units) -> WorkError | None:
    """The error, if training or scoring fails on every example tried.

    It depends on the rows, so the daemon decides whether the coordinator may hear of it.
    """
    chosen = secret_generator().choice(len(units), min(len(units), PROBED_UNITS), replace=False)
    examples = units.examples[units.starts[chosen]]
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
