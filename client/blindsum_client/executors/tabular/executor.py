"""One site's part in a job on a table: reading it, and answering the job's queries."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from blindsum_client.datasets.reading import read_registered
from blindsum_client.executors.failures import failing
from blindsum_client.executors.interface import Prepared, Request, Setup, WorkError
from blindsum_client.executors.snapshots.table import TableVersion, accepted_table
from blindsum_client.executors.tabular.answering import RowQuery
from blindsum_client.executors.tabular.local_training import LocalTraining
from blindsum_client.executors.tabular.table import SiteTable, coins_of_persons
from blindsum_client.executors.units import Units
from blindsum_client.executors.versions import contents_of_table, fingerprint_of
from blindsum_common.arrays import Array, Floats, Indices, all_finite
from blindsum_common.job.kinds import queries_of
from blindsum_common.job.spec import Job
from blindsum_common.model.manifest import Manifest
from blindsum_common.privacy.query import Batch, Query
from blindsum_common.settings.columns import Schema
from blindsum_common.tabular.reading.report import describe_fit
from blindsum_common.tabular.reading.rows import Rows

# A resolution at which a binned query has about as many bins as it ever does.
_FINE = 1e4


class TabularExecutor:
    """Implements `Executor` for any query that has a `per_row` function."""

    table: SiteTable  # Once it is prepared.

    def __init__(self, setup: Setup, alter: Callable[[Rows], Rows] = lambda rows: rows) -> None:
        self._setup = setup
        self._alter = alter
        with failing("crash", "Cannot read the job"):
            self.job = Job.model_validate_json(setup.job)
            self.manifest = Manifest.model_validate_json(setup.manifest)
        self.inputs: dict[str, Array] = {}
        self._queries: dict[str, RowQuery] = {}
        self._local: LocalTraining | None = None

    @np.errstate(all="ignore")
    def prepare(self) -> Prepared:
        setup, job = self._setup, self.job
        if (schema := job.schema_at(setup.site)) is None:
            raise WorkError("crash", "The job names no columns.")
        for query in queries_of(job, self.manifest).values():
            with failing("model", "The model is refused"):
                self._queries[query.name] = self._tried(query, len(schema.columns))
            if query.update and query.update.local_steps:
                self._local = LocalTraining(job, setup.site, query.update.compressor.model_input)
        with failing("data", "Cannot open the dataset"):
            version = accepted_table(setup, lambda: self._read(schema))
            self.table = SiteTable(
                self._alter(version.rows),
                job,
                bytes.fromhex(setup.split_key),
                by_place=setup.split_by_place,
                person_coins=version.extras.get("person_coins"),
            )
        return Prepared(
            units=len(self.table.parts.training),
            fingerprint=version.fingerprint,
            report=version.report,
            warnings=version.warnings,
        )

    def load(self, name: str, data: Array) -> None:
        self.inputs[name] = data.copy()

    @np.errstate(all="ignore")  # A warning would be printed for some rows, and take time.
    def compute(self, request: Request, out: Floats) -> None:
        with failing("crash", f"Cannot compute {request.query!r}"):
            rows = self._queries[request.query]
            # An input that makes the query fail then does so on a blank row, whatever the others.
            rows = rows.measured(request.parameters(self.inputs))
            units = self.table.units(rows.query, self._setup.site)
            out[:] = self._answer(replace(rows, read=self.table.read), units, request)
        if all_finite(out):
            return
        if not self.job.privacy.enabled:
            raise WorkError(
                "not finite",
                f"Round {request.round} gave values that are not finite. Look for extreme values "
                "in the data, or ask for a lower learning rate.",
            )
        # Units are clipped one by one, so this is a whole site's vector or has had its noise.
        out[:] = 0

    def commit(self) -> None:
        """Do nothing, since a table's model keeps no state at a site."""

    def _read(self, schema: Schema) -> TableVersion:
        setup, job, key = self._setup, self.job, bytes.fromhex(self._setup.split_key)
        by_content = job.training.validation and job.privacy.unit != "person"
        contents = contents_of_table(setup)
        rows = read_registered(
            setup.data,
            setup.registration,
            schema,
            person=setup.person,
            content_key=key if by_content else None,
        )
        extras = {}
        if job.training.validation and rows.persons is not None:
            extras["person_coins"] = coins_of_persons(rows, key)
        usable = int(np.count_nonzero(~np.isnan(rows.target)))
        fingerprint = fingerprint_of(setup, contents + rows.digest, usable)
        return TableVersion(rows, extras, fingerprint, *describe_fit(rows, schema))

    def _answer(self, rows: RowQuery, units: Units, request: Request) -> Floats:
        given = request.parameters(self.inputs, self._setup.site)
        if rows.query.update and self._local:
            return self._local.change(rows, units, request, given)
        return rows.answer(
            units, request, given, lambda: self.table.rows_of_each_person(units.examples)
        )

    def _tried(self, query: Query, columns: int) -> RowQuery:
        """Run a query on blank rows and zeros, so that the costs of first calls are paid now."""

        def blanks(indices: Indices) -> Batch:
            count = len(indices)
            return Batch(
                np.full((count, columns), np.nan),
                np.zeros(count),
                np.zeros((count, columns + 1), bool),
            )

        request = Request(query=query.name, round=0, clip=1.0, resolution=_FINE, padded_units=1)
        zeros = {name: np.zeros(sizes.start, np.uint8) for name, sizes in query.inputs.items()}
        given = request.parameters(zeros)
        rows = RowQuery(query, self.job.privacy, blanks).measured(given)
        rows.answer(Units.of_records(0), request, given, lambda: np.ones(1, np.int64))
        return rows
