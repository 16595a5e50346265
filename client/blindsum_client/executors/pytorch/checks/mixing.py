"""Testing whether a loss or metric of one example depends on the rest of its batch.

Two batches swap halves. If nothing mixes, each half's values go with it. A single number must then
be a sum of one term for each half, as a plain mean is. Every run has the same size and the same
random draws, so augmentation makes no difference.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from blindsum_client.executors.failures import TASK_ERRORS
from blindsum_client.executors.pytorch.checks.dry_run import DryRun
from blindsum_client.executors.pytorch.checks.synthetic import ItemPool, Pool

# A generator that the code creates as it runs cannot be seeded, so a finding must repeat exactly.
_REPEATS = 6
# Batches of different sizes use different kernels, so only this large a relative gap counts.
_GROSS = 0.2


@dataclass(frozen=True)
class CheckedFunction:
    """A loss or metric under test, and whether it runs with the model in training mode."""

    name: str  # Capitalised, since messages begin with it.
    method: Callable[[nn.Module, Any], Any]
    training: bool


def runs(dry: DryRun, subject: CheckedFunction, pool: Pool) -> bool:
    """Return whether the subject runs on a batch from the pool, and gives any finite value."""
    try:
        values, _ = _values(dry, subject, pool, list(range(len(pool) // 2)), False)
    except TASK_ERRORS:
        return False
    return bool(values.isfinite().any())


def mixes(dry: DryRun, subject: CheckedFunction, pool: Pool, flipped: bool, confirm: bool) -> bool:
    """Return whether an example's value depends on the other examples of its batch.

    The answer is also False if the code fails on these examples, or they cannot settle the
    question. With `confirm`, a finding counts only if repeated runs give exactly the same values.
    """
    quarter = len(pool) // 4
    a, b, c, d = (list(range(n * quarter, (n + 1) * quarter)) for n in range(4))
    batches = [a + b, a + d, c + b, c + d]

    def tried(places: list[int]) -> tuple[torch.Tensor, Hashable]:
        return _values(dry, subject, pool, places, flipped)

    try:
        values, marks = zip(*map(tried, batches), strict=True)
        if len(set(marks)) > 1:  # One half has shifted the other's random draws.
            return False
        totals = [found.nansum().reshape(1) for found in values]
        if not _halves_interact(dry, quarter, *values):
            if marks[0] is not None or len(values[0]) == 1:
                return False
            batches, values = [a + b, a], (values[0], tried(a)[0])
            if not _depends_on_size(*values):
                return False
        elif isinstance(pool, ItemPool) and not _halves_interact(dry, quarter, *totals):
            return False  # `Task.collate` has only sorted the examples.
        return all(
            torch.equal(tried(places)[0].nan_to_num(), found.nan_to_num())
            for _ in range(_REPEATS if confirm else 0)
            for places, found in zip(batches, values, strict=True)
        )
    except TASK_ERRORS:
        return False


def _values(
    dry: DryRun, subject: CheckedFunction, pool: Pool, places: list[int], flipped: bool
) -> tuple[torch.Tensor, Hashable]:
    batch = pool.batch(places)
    found, mark = dry.on_copy(lambda: dry.call(subject.method, batch, subject.training), flipped)
    values = torch.as_tensor(found).detach().cpu().double().flatten()
    if len(values) not in (1, len(places)):
        raise ValueError("this is neither one value for each example nor one for the batch")
    return values, mark


def _halves_interact(dry: DryRun, half: int, *values: torch.Tensor) -> bool:
    """Return whether changing one half of a batch changed the other half's values."""
    ab, ad, cb, cd = values
    if len(ab) == 1:
        gaps = ab - ad - cb + cd
    else:
        gaps = torch.cat([(ab - ad)[:half], (cb - cd)[:half], (ab - cb)[half:], (ad - cd)[half:]])
    return bool((gaps[gaps.isfinite()].abs() > dry.tolerance(*values)).any())


def _depends_on_size(whole: torch.Tensor, half: torch.Tensor) -> bool:
    """Return whether halving the batch changed every value, as dividing by its size would."""
    whole = whole[: len(half)]
    gaps, sizes = (whole - half).abs(), torch.maximum(whole.abs(), half.abs())
    return bool(((gaps > _GROSS * sizes) & (gaps > 1e-4)).all())
