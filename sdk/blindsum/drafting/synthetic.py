"""`job sample`: made-up rows that fit a job, as a template for sites and data to simulate on."""

import math
from collections.abc import Iterator
from itertools import count, islice
from statistics import NormalDist

import numpy as np

from blindsum.drafting.population import Population, within
from blindsum_common.algorithms.studies.base import StudyTask
from blindsum_common.arrays import Array, Floats
from blindsum_common.errors import InputError
from blindsum_common.job.spec import Job
from blindsum_common.settings.columns import Column, match_key
from blindsum_common.tabular.cohort_rows import cohort_rows
from blindsum_common.tabular.reading.cells import spreadsheet_safe
from blindsum_common.tasks.table import TableTask

_BLOCK = 500
_MISSING_SHARE = 0.05
# How much of the target's variance the features explain.
_SIGNAL = 0.8
# The one column of a job that reads none, since a table needs one.
_ROW_NUMBER = "row"


def sample_rows(job: Job, rows: int) -> Iterator[list[str]]:
    """Return a header, then `rows` made-up rows that fit a job on tables.

    With the same seed, a longer sample extends a shorter one.
    """
    task, person = job.task, job.privacy.person
    if not (isinstance(task, TableTask | StudyTask) and (schema := job.schema_at(""))):
        raise InputError(
            'Rows can be made up only for a job whose task.kind is "table", "describe", '
            '"regression", "survival" or "evaluate".'
        )
    if rows < 0:
        raise InputError(f"Cannot make up {rows} rows. Give --rows a number from 0 up.")
    random = np.random.default_rng(job.seed)
    if isinstance(task, TableTask):
        names, blocks = [*task.columns, task.target], _table_blocks(task, person, random)
    else:
        population = Population(task, job.seed + 1)
        names, blocks = [*population.columns], _study_blocks(population, person, random)
    names = [*([] if person is None else [person]), *names] or [_ROW_NUMBER]
    endless = _rows(names, blocks)
    if not job.data.is_empty:
        endless = cohort_rows(schema, endless, job.seed)
    return islice(endless, rows + 1)


def _rows(names: list[str], blocks: Iterator[list[list[str]]]) -> Iterator[list[str]]:
    yield [spreadsheet_safe(name) for name in names]
    numbers = map(str, count(1))
    for columns in blocks:
        yield from map(list, zip(*(columns or [[*islice(numbers, _BLOCK)]]), strict=True))


def _owners(person: str | None, random: np.random.Generator) -> Iterator[list[list[str]]]:
    """Yield each block's column of people's IDs, if the job has one."""
    people = 0
    while person is not None:
        owners = people + 1 + np.cumsum(random.random(_BLOCK) < 0.7)
        people = int(owners[-1])
        yield [[f"P{owner:06d}" for owner in owners]]
    while True:
        yield []


def _study_blocks(
    population: Population, person: str | None, random: np.random.Generator
) -> Iterator[list[list[str]]]:
    for owners in _owners(person, random):
        drawn = zip(population.columns.values(), population.draw(_BLOCK).T, strict=True)
        yield [*owners, *(_spell(column, values, random) for column, values in drawn)]


def _table_blocks(
    task: TableTask, person: str | None, random: np.random.Generator
) -> Iterator[list[list[str]]]:
    features = [_Feature(column, random) for column in task.columns.values()]
    # A few columns matter much and most little, as in real tables.
    weights = random.choice([-1.0, 1.0], len(features)) / (1 + random.permutation(len(features)))
    weights *= [feature.varies for feature in features]
    weights *= math.sqrt(_SIGNAL) / (np.linalg.norm(weights) or 1.0)
    outcome = task.outcome
    classes = max(len(outcome.groups), 1)
    edges = [NormalDist().inv_cdf(index / classes) for index in range(1, classes)]
    owners = _owners(person, random)
    while True:
        score = random.normal(0, math.sqrt(1 - _SIGNAL), _BLOCK)
        cells = next(owners)
        for feature, weight in zip(features, weights, strict=True):
            drawn, effect = feature.draw(random)
            score += weight * effect
            cells.append(_spell(feature.column, drawn, random))
        targets = np.searchsorted(edges, score) if edges else within(outcome, score)
        yield [*cells, _spell(outcome, targets, random)]


class _Feature:
    """Draws random values for one column, each with an effect on the target."""

    def __init__(self, column: Column, random: np.random.Generator) -> None:
        self.column = column
        self.varies = len(column.groups) != 1
        self._effects = random.normal(size=len(column.groups))
        if len(self._effects) > 1:
            self._effects = (self._effects - self._effects.mean()) / self._effects.std()

    def draw(self, random: np.random.Generator) -> tuple[Array, Floats]:
        """Category indices or numbers, and their effect on the target."""
        if len(self._effects):
            indices = random.integers(len(self._effects), size=_BLOCK)
            return indices, self._effects[indices]
        numbers = random.normal(size=_BLOCK)
        return within(self.column, numbers), numbers


def _spell(column: Column, drawn: Array, random: np.random.Generator) -> list[str]:
    """Write drawn values as the column's cells, with a few of its missing codes among them."""
    if groups := list(column.groups.values()):
        missing = set(map(match_key, column.missing))
        usable = [[v for v in group if match_key(v) not in missing] or group for group in groups]
        picks = random.integers(1 << 30, size=_BLOCK)
        cells = [
            _text(usable[index][pick % len(usable[index])])
            for index, pick in zip(drawn.astype(np.int64).tolist(), picks.tolist(), strict=True)
        ]
    else:
        cells = _numbers(drawn, *column.bounds)
    if column.missing:
        for row in np.flatnonzero(random.random(_BLOCK) < _MISSING_SHARE):
            cells[row] = _text(column.missing[row % len(column.missing)])
    return cells


def _numbers(numbers: Floats, low: float, high: float) -> list[str]:
    """Numbers within the bounds, with the digits for at least twenty steps between them."""
    digits = max(0, math.ceil(math.log10(20 / (high - low))))
    rounded = (min(max(round(number, digits), low), high) + 0.0 for number in numbers.tolist())
    return [repr(number).removesuffix(".0") for number in rounded]


def _text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else spreadsheet_safe(str(value))
