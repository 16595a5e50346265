"""`job sample`: made-up rows that fit a job, as a template for sites and data to simulate on."""

import math
import sys
from collections.abc import Iterator
from itertools import islice
from statistics import NormalDist

import numpy as np

from blindsum_common.arrays import Array, Floats
from blindsum_common.errors import InputError
from blindsum_common.job.spec import Job
from blindsum_common.settings.columns import Column, match_key
from blindsum_common.settings.data import with_data
from blindsum_common.tabular.cohort_rows import cohort_rows
from blindsum_common.tabular.reading.cells import spreadsheet_safe
from blindsum_common.tasks.table import TableTask

_BLOCK = 500
_MISSING_SHARE = 0.05
# How much of the target's variance the features explain.
_SIGNAL = 0.8
# A range is this many standard deviations wide.
_DEVIATIONS = 6


def sample_rows(job: Job, rows: int) -> Iterator[list[str]]:
    """Return a header, then `rows` made-up rows that fit a table job.

    With the same seed, a longer sample extends a shorter one.
    """
    if not isinstance(job.task, TableTask):
        raise InputError('Rows can be made up only for a job whose task.kind is "table".')
    if rows < 0:
        raise InputError(f"Cannot make up {rows} rows. Give --rows a number from 0 up.")
    if job.data.is_empty:
        return _generate(job.task, job.privacy.person, job.seed, rows)
    endless = _generate(job.task, job.privacy.person, job.seed, sys.maxsize)
    return islice(cohort_rows(with_data(job.task, job.data), endless, job.seed), rows + 1)


def _generate(task: TableTask, person: str | None, seed: int, rows: int) -> Iterator[list[str]]:
    names = [*([] if person is None else [person]), *task.columns, task.target]
    yield [spreadsheet_safe(name) for name in names]

    random = np.random.default_rng(seed)
    features = [_Feature(column, random) for column in task.columns.values()]
    # A few columns matter much and most little, as in real tables.
    weights = random.choice([-1.0, 1.0], len(features)) / (1 + random.permutation(len(features)))
    weights *= [feature.varies for feature in features]
    weights *= math.sqrt(_SIGNAL) / (np.linalg.norm(weights) or 1.0)
    outcome = task.outcome
    classes = max(len(outcome.groups), 1)
    edges = [NormalDist().inv_cdf(index / classes) for index in range(1, classes)]
    people = 0
    for start in range(0, rows, _BLOCK):
        score = random.normal(0, math.sqrt(1 - _SIGNAL), _BLOCK)
        cells = []
        if person is not None:
            owners = people + 1 + np.cumsum(random.random(_BLOCK) < 0.7)
            people = int(owners[-1])
            cells.append([f"P{owner:06d}" for owner in owners])
        for feature, weight in zip(features, weights, strict=True):
            drawn, effect = feature.draw(random)
            score += weight * effect
            cells.append(_spell(feature.column, drawn, random))
        cells.append(_spell(outcome, np.searchsorted(edges, score) if edges else score, random))
        yield from map(list, list(zip(*cells, strict=True))[: rows - start])


class _Feature:
    """Draws random values for one column, each with an effect on the target."""

    def __init__(self, column: Column, random: np.random.Generator) -> None:
        self.column = column
        self.varies = len(column.groups) != 1
        self._effects = random.normal(size=len(column.groups))
        if len(self._effects) > 1:
            self._effects = (self._effects - self._effects.mean()) / self._effects.std()

    def draw(self, random: np.random.Generator) -> tuple[Array, Floats]:
        """Category indices or standard normal numbers, and their effect on the target."""
        if len(self._effects):
            indices = random.integers(len(self._effects), size=_BLOCK)
            return indices, self._effects[indices]
        numbers = random.normal(size=_BLOCK)
        return numbers, numbers


def _spell(column: Column, drawn: Array, random: np.random.Generator) -> list[str]:
    """Write drawn values as the column's cells, with a few of its missing codes among them."""
    if groups := list(column.groups.values()):
        missing = set(map(match_key, column.missing))
        usable = [[v for v in group if match_key(v) not in missing] or group for group in groups]
        picks = random.integers(1 << 30, size=_BLOCK)
        cells = [
            _text(usable[index][pick % len(usable[index])])
            for index, pick in zip(drawn.tolist(), picks.tolist(), strict=True)
        ]
    else:
        cells = _numbers(drawn, *column.bounds)
    if column.missing:
        for row in np.flatnonzero(random.random(_BLOCK) < _MISSING_SHARE):
            cells[row] = _text(column.missing[row % len(column.missing)])
    return cells


def _numbers(drawn: Floats, low: float, high: float) -> list[str]:
    """Numbers within the bounds, with the digits for at least twenty steps between them."""
    digits = max(0, math.ceil(math.log10(20 / (high - low))))
    numbers = (low + high) / 2 + drawn * (high - low) / _DEVIATIONS
    within = (min(max(round(number, digits), low), high) + 0.0 for number in numbers.tolist())
    return [repr(number).removesuffix(".0") for number in within]


def _text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else spreadsheet_safe(str(value))
