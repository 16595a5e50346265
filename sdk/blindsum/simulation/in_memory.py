"""Running a table job's algorithm on rows in memory, with its real noise and no federation.

Queries, clipping, plans and rounding are the product's own. Keys, masks, ledgers and padding are
left out, since no total depends on them. This is for planning and for benchmarks.
"""

import functools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from blindsum_client.executors.interface import Request
from blindsum_client.executors.tabular.answering import RowQuery
from blindsum_client.executors.tabular.table import SiteTable
from blindsum_common.algorithms.base import BudgetSpentError, Saved, Step
from blindsum_common.arrays import Floats
from blindsum_common.errors import InputError
from blindsum_common.job.cost import calibration_of
from blindsum_common.job.kinds import algorithm_of
from blindsum_common.job.study import Study
from blindsum_common.model.manifest import FlatModel
from blindsum_common.privacy.query import Parameters, Query
from blindsum_common.results.summary import Summary
from blindsum_common.secagg import fixed_point, layout
from blindsum_common.secagg.aggregate import Aggregate, GroupTotal
from blindsum_common.secagg.noise_shares import shares_added
from blindsum_common.settings.job import JobSettings
from blindsum_common.tabular.reading.rows import Rows
from blindsum_common.v1.sum_pb2 import Plan, SiteKeys

_RANGE = 2.0**32


@dataclass(frozen=True)
class StudyResults:
    """A job's summary, and the files of its results by name."""

    summary: Summary
    files: Mapping[str, bytes]
    plans: Sequence[Plan] = ()  # Of its sums.


def run_in_memory(
    study: Study,
    tables: Mapping[str, Rows],
    random: np.random.Generator,
    model: FlatModel | None = None,
    unconfirmed: int = 0,
    stands_for: Mapping[str, Mapping[str, int]] | None = None,
) -> StudyResults:
    """Run a job that trains nothing. So many `unconfirmed` sites add the whole noise.

    `stands_for` gives for each table the sites of which it is a sample, with their numbers of
    units. Its sums are scaled up to those, so intervals are as wide as with all their rows.
    """
    job, algorithm = study.job, algorithm_of(study.job, study.manifest, study.digest)
    if algorithm is None or job.trains:
        raise InputError("Only a job that trains nothing can be run in memory.")
    sums = _Sums(study, tables, random, unconfirmed, stands_for)
    summary = Summary(
        id=study.id,
        name=job.name,
        submitter="",
        submitted="",
        state="finished",
        rounds_planned=algorithm.rounds,
        sites=sorted(sums.sizes),
        algorithm=algorithm.name,
        protocol=job.aggregation.protocol,
        unit=job.privacy.unit,
        epsilon=job.privacy.epsilon,
        delta=job.privacy.delta,
    )
    state = algorithm.start(model or FlatModel(study.manifest))
    while step := algorithm.next(state):
        if sums.affords(step):
            state, findings = algorithm.update(state, step, sums.open(step))
        else:
            state, findings = algorithm.without(state, step, BudgetSpentError("it is spent"))
        warnings = {
            k: text for k, text in (summary.warnings | {**findings.warnings}).items() if text
        }
        summary = summary.model_copy(
            update={**findings.summary, "rounds": step.round, "warnings": warnings}
        )
    summary = summary.model_copy(update={"detail": algorithm.conclusion(state)})
    files = algorithm.results(Saved(summary, algorithm.save(state)))
    return StudyResults(summary, files, sums.plans)


def unit_count(rows: Rows, job: JobSettings) -> int:
    """The number of people in some rows if the job names them, and otherwise of rows."""
    if job.privacy.person is None or rows.persons is None:
        return len(rows)
    return len(np.unique(rows.persons[rows.persons >= 0]))


class _Sums:
    """Opens a job's sums, with the noise that its sites would add between them."""

    def __init__(
        self,
        study: Study,
        tables: Mapping[str, Rows],
        random: np.random.Generator,
        unconfirmed: int,
        stands_for: Mapping[str, Mapping[str, int]] | None,
    ) -> None:
        self._study = study
        self._random = random
        self._noise = calibration_of(study.job).noise if study.job.privacy.enabled else {}
        self._runs = Counter[str]()
        key = random.bytes(32)
        self._tables = {site: SiteTable(rows, study.job, key) for site, rows in tables.items()}
        self.plans: list[Plan] = []
        self.sizes: dict[str, int] = {}  # What each site declares.
        self._factors: dict[str, float] = {}
        for name, table in self._tables.items():
            units = max(unit_count(table.rows, study.job), 1)
            sites = stands_for[name] if stands_for else {name: units}
            training = len(table.parts.training) / units
            self.sizes |= {site: max(round(training * size), 1) for site, size in sites.items()}
            self._factors[name] = sum(sites.values()) / units
        self._unconfirmed = [*self.sizes][:unconfirmed]

    def affords(self, step: Step) -> bool:
        return not self._noise or all(self._runs[it.name] < it.runs for it in step.queries)

    def open(self, step: Step) -> Aggregate:
        names = [query.name for query in step.queries]
        self._runs.update(names)
        draft = Plan(
            queries=names,
            round=step.round,
            roster=[SiteKeys(site=site, units=units) for site, units in self.sizes.items()],
            noise_multipliers=[self._noise.get(name, 0.0) for name in names],
            ranges=[_RANGE for it in step.queries for _ in it.segments(Parameters(step.round))],
            unconfirmed=self._unconfirmed,
            all_or_nothing=layout.suits_all_or_nothing(self._study.job, step.queries),
        )
        plan = layout.complete(self._study, draft)
        self.plans.append(plan)
        values = np.zeros(fixed_point.length(plan))
        exact = np.concatenate([self._total(query, step, plan) for query in step.queries])
        values[: len(exact)] = exact
        pieces = []
        for segment, span in fixed_point.spans(plan):
            noise = self._random.normal(
                0, segment.noise * math.sqrt(shares_added(plan)), segment.length
            )
            pieces.append(fixed_point.encode(values[span] + noise, segment.step, plan))
        return Aggregate([GroupTotal(plan, np.concatenate(pieces), [*self.sizes])])

    @np.errstate(all="ignore")
    def _total(self, query: Query, step: Step, plan: Plan) -> Floats:
        job = self._study.job
        resolution = layout.parameters(job, plan, query).resolution
        request = Request(query=query.name, round=step.round, resolution=resolution)
        inputs = {
            name: np.ascontiguousarray(step.inputs[name]).view(np.uint8) for name in query.inputs
        }
        answers = []
        for site, table in self._tables.items():
            given, units = request.parameters(inputs, site), table.units(query, site)
            rows = RowQuery(query, job.privacy, table.read).measured(given)
            persons = functools.partial(table.rows_of_each_person, units.examples)
            answers.append(self._factors[site] * rows.answer(units, request, given, persons))
        total: Floats = np.sum(answers, axis=0)
        return total
