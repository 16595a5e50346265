"""Running a job's queries through a site's real executor and gate, with and without one unit."""

import functools
import itertools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
from safetensors.numpy import save_file

from blindsum.jobs.submission import Submission
from blindsum_client.daemon.site_job import worker_setup
from blindsum_client.datasets.registration import Registration
from blindsum_client.executors import holdout
from blindsum_client.executors.factory import make_executor
from blindsum_client.executors.interface import Request, WorkError
from blindsum_client.privacy.gate import Gate
from blindsum_client.privacy.ledger import Dataset
from blindsum_common.job.cost import calibration_of
from blindsum_common.job.study import Study
from blindsum_common.tabular.settling.settle import settle
from support.in_memory_sum import Consortium
from support.studies import blobs, write_rows

KEY = bytes(range(32))
HEADER = ["who", "age", "marker", "sex", "outcome", "days", "died", "visits"]
HOSTILE_ROWS = [
    [100, 5, "M", "ill", 20, 1, 9],
    [0, -5, "F", "well", 0, 0, 0],
    [1e300, -1e300, "other", "ill", 1e300, 1, 1e300],
    [50, 0.1, "M", "ill", 7.3, 0, 2],
    ["", "", "", "well", 3, 1, ""],
    ["text", "inf", "M", "", -1, "maybe", -4],
    [40, 1, "F", "unheard of", "", 1, "many"],
]


def ordinary_rows(count=40):
    random = np.random.default_rng(0)
    return [
        [
            f"p{n // 2}",
            random.integers(20, 90),
            round(random.normal(), 2),
            random.choice(["F", "M"]),
            random.choice(["well", "ill"]),
            random.integers(1, 30),
            random.integers(2),
            random.poisson(2),
        ]
        for n in range(count)
    ]


def person_in(part, held_out):
    """An ID that the site's secret sends to this part."""
    ids = (f"added{n}" for n in itertools.count())
    return next(
        it for it in ids if (holdout.coins_by_id(KEY, [it])[0] < held_out) == (part == "validation")
    )


class Neighbours:
    """A job at one site: `base` is its executor, and `others` yields those with one more unit."""

    def __init__(self, job, folder):
        self.job, self.folder, self._numbers = job, folder, itertools.count()
        self.study = Study.parse("job", Submission.build(job, folder).package)
        self._is_table = job.task.executor == "tabular"
        self.base, self._units = self._executor(
            self._table([]) if self._is_table else self._blobs()
        )

    def others(self):
        """Each neighbour's executor, with the part that its extra unit is in."""
        held_out, by_person = self.job.training.validation, self.job.privacy.unit == "person"
        if not self._is_table:
            for seed, scale in enumerate([1, 1e3, 1e30, np.nan] * 3):
                executor, units = self._executor(self._blobs(seed, scale))
                yield executor, "training" if units > self._units else "validation"
            return
        units = [[row] for row in HOSTILE_ROWS]
        if by_person:
            units += [HOSTILE_ROWS, HOSTILE_ROWS[:1] * 8]
        for part in ("training", "validation") if held_out else ("training",):
            for rows in units:
                added = [[person_in(part, held_out), *row] for row in rows]
                yield self._executor(self._table(added))[0], part

    def inputs(self, query):
        """Zeros, ordinary values, and values that no honest coordinator sends."""
        for seed, scale in enumerate([0, 0.3, 1e4, 1e30, np.nan]):
            random, found = np.random.default_rng(seed), {}
            for name, sizes in query.inputs.items():
                kind = np.dtype("<f4" if name in ("model", "submodel") else "<f8")
                values = scale * random.normal(size=sizes.start // kind.itemsize)
                found[name] = values.astype(kind).view(np.uint8)
            yield found
            if not found:
                return

    def answer(self, executor, query, inputs):
        """The worker's vector by segment, or nothing if it fails."""
        padded = 60 if self._is_table else 0
        request = Request(query=query.name, round=1, clip=0.7, resolution=50, padded_units=padded)
        given = request.parameters({})
        for name, data in inputs.items():
            executor.load(name, data)
        try:
            executor.compute(request, vector := np.full(query.computed_length(given), np.nan))
        except WorkError:
            return []
        segments = query.clipped_to(given) if query.update else query.segments(given)
        cuts = np.cumsum([segment.length for segment in segments])[:-1]
        return list(zip(segments, np.split(vector, cuts), strict=True))

    def parts_charged(self, query):
        """The parts of the ledger that the real gate charges for one release of a query."""
        calibration, charged = calibration_of(self.job), set()
        account = SimpleNamespace(renyi_order=calibration.order, declared=50, ledger_order=None)
        ledger = SimpleNamespace(charge=lambda _, part, *a, **k: charged.add(part) or account)
        plan = Consortium(self.study, 3).plan(query.name)
        length = sum(segment.length for segment in plan.segments)
        Gate("s0", self.study, calibration, ledger, account, None).release(plan, np.zeros(length))
        return charged

    def _table(self, added):
        rows = ordinary_rows()
        path = self.folder / f"{next(self._numbers)}.csv"
        return write_rows(path, [HEADER, *rows[:7], *added, *rows[7:]])

    def _blobs(self, seed=None, scale=1):
        points, labels = blobs(20, 0)
        if seed is not None:
            point, label = blobs(1, 100 + seed)
            points = np.concatenate([point * np.float32(scale), points])
            labels = np.concatenate([label, labels])
        save_file({"x": points, "y": labels}, path := self.folder / f"{next(self._numbers)}.bin")
        return path

    @functools.cached_property
    def _registration(self):
        clean = write_rows(self.folder / "clean.csv", [HEADER, *ordinary_rows()])
        return Registration(form=settle(clean).form)

    def _executor(self, path):
        dataset = Dataset("clinic", str(path), None, None, 10.0, 1e-5, Registration())
        if self._is_table:
            dataset = replace(dataset, person="who", registration=self._registration)
        (folder := self.folder / f"job{next(self._numbers)}").mkdir()
        executor = make_executor(worker_setup("s0", self.study, dataset, folder, KEY))
        return executor, executor.prepare().units
