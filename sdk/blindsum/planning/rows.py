"""The rows on which a plan runs a study: a few thousand, which stand for all of the sites'."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np

from blindsum.drafting.population import EVENT_RATE, Population
from blindsum.simulation.in_memory import unit_count
from blindsum_common.algorithms.studies.base import StudyTask
from blindsum_common.algorithms.survival.task import SurvivalTask
from blindsum_common.algorithms.validation.task import EvaluateTask
from blindsum_common.arrays import Indices
from blindsum_common.errors import InputError
from blindsum_common.job.spec import Job
from blindsum_common.settings.columns import Schema
from blindsum_common.tabular.reading.form import NO_OPTIONS, FormOptions
from blindsum_common.tabular.reading.rows import Rows
from blindsum_common.tabular.settling.settle import load_rows

# Enough units are drawn for so many events, within these limits.
_EVENTS, _FEWEST, _MOST = 600, 4_000, 30_000
_FEWEST_AT_A_SITE = 200
_LEAST_RATE = 0.001


@dataclass(frozen=True)
class Assumed:
    """What the sites' rows are taken to be like: a public sample, or else made-up rows."""

    sample: Path | None = None
    options: FormOptions = NO_OPTIONS
    event_rate: float | None = None

    def __post_init__(self) -> None:
        if self.event_rate is not None and self.sample:
            raise InputError("A --sample has its own event rate. Remove --event-rate.")
        if self.event_rate is not None and not _LEAST_RATE <= self.event_rate <= 1 - _LEAST_RATE:
            raise InputError(
                f"Give --event-rate as a share from {_LEAST_RATE} to {1 - _LEAST_RATE}."
            )


@dataclass(frozen=True)
class StandIns:
    """Some tables, the sites and sizes that each stands for, and a sentence on their rows."""

    tables: dict[str, Rows]
    stands_for: dict[str, dict[str, int]]
    assumptions: str


def stand_ins(job: Job, sizes: Mapping[str, int], assumed: Assumed) -> StandIns:
    """Draw one table for each set of sites that the job does not tell apart."""
    task, random = cast(StudyTask, job.task), np.random.default_rng(job.seed)
    if assumed.sample:
        pool, wanted = _read(job, assumed.sample, assumed.options), _MOST
        assumptions = f"Rows are drawn from {assumed.sample}, with every site alike."
    else:
        rate = assumed.event_rate or EVENT_RATE
        population = Population(task, job.seed, rate)
        if assumed.event_rate and not population.has_events:
            raise InputError("--event-rate is for logistic regression and survival. Remove it.")
        wanted = min(max(round(_EVENTS / min(rate, 1 - rate)), _FEWEST), _MOST)
        if isinstance(task, EvaluateTask):
            wanted = _MOST
        pool = _made_up(job, population, wanted)
        assumptions = (
            f"Rows are made up. {population.assumptions()} Rare categories, correlated columns and "
            "other spreads can change a width severalfold. To allow for them, give --sample."
        )

    trainers = task.trainers(job) if isinstance(task, EvaluateTask) else frozenset()
    alike: dict[object, dict[str, int]] = {}
    for site, size in sizes.items():
        alike.setdefault(site if task.shows_sites else site in trainers, {})[site] = size
    stands_for = {next(iter(sites)): sites for sites in alike.values()}

    owners = np.arange(len(pool)) if pool.persons is None else pool.persons
    order, start, tables = random.permutation(np.unique(owners[owners >= 0])), 0, {}
    for name, sites in stands_for.items():
        size = sum(sites.values())
        count = max(round(wanted * size / sum(sizes.values())), _FEWEST_AT_A_SITE)
        chosen = np.roll(order, -start)[: min(count, size)]
        tables[name] = _selected(pool, np.flatnonzero(np.isin(owners, chosen)), random)
        start += len(chosen)
    return StandIns(tables, stands_for, assumptions)


def _read(job: Job, path: Path, options: FormOptions) -> Rows:
    schema = cast(Schema, job.schema_at(""))
    rows = load_rows(path, schema, options=options, person=job.privacy.person)
    if not unit_count(rows, job):
        raise InputError(f"{path} has no row in the job's cohort. Check data.where, or --sample.")
    return rows


def _made_up(job: Job, population: Population, count: int) -> Rows:
    """Return rows as a site would read them. Each person has one."""
    task, values, target = job.task, population.draw(count), np.zeros(count)
    if (schema := job.schema_at("")) and schema.target:
        values, target = values[:, :-1], values[:, -1]
    if isinstance(task, SurvivalTask) and task.event.numbers:
        groups = population.columns[task.event.column].groups.values()
        censored, event = (float(codes[0]) for codes in groups)
        values[:, -1] = np.where(values[:, -1], event, censored)
    named = job.privacy.person is not None
    return Rows(
        values,
        target,
        np.arange(count) if named else None,
        unknown=np.zeros((count, values.shape[1] + 1), bool),
        person_ids=[*map(str, range(count))] if named else (),
    )


def _selected(rows: Rows, places: Indices, random: np.random.Generator) -> Rows:
    return Rows(
        rows.values[places],
        rows.target[places],
        None if rows.persons is None else rows.persons[places],
        unknown=rows.unknown[places],
        person_ids=rows.person_ids,
        contents=random.integers(2**63, size=len(places), dtype=np.uint64),
    )
