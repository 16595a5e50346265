"""One site's part in a job whose task is in torch."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from blindsum_client.executors.failures import TASK_ERRORS, failing
from blindsum_client.executors.interface import Prepared, Request, Setup, WorkError
from blindsum_client.executors.local_steps import FOR_MEASURING, FOR_TRAINING, round_seed
from blindsum_client.executors.pytorch.model.loading import TaskCode, running
from blindsum_client.executors.pytorch.model.local_state import (
    LocalStateStore,
    LocalTrainingState,
    Origin,
)
from blindsum_client.executors.pytorch.model.seeding import seeded
from blindsum_client.executors.pytorch.opening import OpenedTask, open_site
from blindsum_client.executors.pytorch.ranks.team import RankGroup, start_ranks
from blindsum_client.executors.pytorch.trainer import Trainer
from blindsum_client.executors.pytorch.training.distilling import Distiller
from blindsum_client.executors.pytorch.training.scoring import Scorer
from blindsum_client.executors.snapshots.files import accepted_files
from blindsum_client.executors.tabular.answering import RowQuery
from blindsum_client.executors.units import BLANK, Units
from blindsum_common.algorithms.training.queries import (
    DISTANCES,
    EVALUATION,
    FINAL_EVALUATION,
    HISTOGRAMS,
    TRAINING,
)
from blindsum_common.arrays import Array, Floats, Indices, all_finite
from blindsum_common.errors import InputError
from blindsum_common.job.kinds import queries_of
from blindsum_common.job.spec import Job
from blindsum_common.metrics import Scorecard
from blindsum_common.model.manifest import Manifest
from blindsum_common.privacy.query import Batch
from blindsum_common.tabular.histograms import histogram_sizes


class TorchExecutor:
    """Implements `Executor`. Several may share a process, if they are called one at a time."""

    opened: OpenedTask  # Once it is prepared.

    def __init__(self, setup: Setup, alter: Callable[[Any], Any] = lambda dataset: dataset) -> None:
        self._alter = alter
        self._setup = setup
        with failing("crash", "Cannot read the job"):
            self.job = Job.model_validate_json(setup.job)
            self.manifest = Manifest.model_validate_json(setup.manifest)
        self.team: RankGroup | None = None
        self._queries = queries_of(self.job, self.manifest)
        self._store = LocalStateStore(setup.state, Origin.of(setup.job, self.manifest))
        self._code: TaskCode | None = None
        self._distiller: Distiller | None = None
        self._inputs: dict[str, Array] = {}  # Those that are not tensors.
        self._pending: tuple[int, LocalTrainingState] | None = None

    def prepare(self) -> Prepared:
        job = self.job
        with failing("data", "Cannot open the dataset"):
            version = accepted_files(self._setup, prefer_mirror=not job.code)
        setup, self._watch = version.setup, version.watch
        # Ranks on other machines cannot see the snapshot.
        has_ranks = setup.ranks.size > 1 and not (
            setup.ranks.remote and setup.data != version.registered
        )
        if job.code:
            self._code = TaskCode(job.code, setup.code)
        with self._watch.guarding(), running(self._code, "Cannot prepare the task"):
            self.opened = opened = open_site(
                setup, job, self.manifest, self._code, self._alter, version.registered
            )
            self.team = start_ranks(setup, opened) if has_ranks else None
            self._trainer = Trainer(opened.trained, self.team)
            self._scorer = Scorer(opened.context)
        if job.compression.method == "distill":
            self._distiller = Distiller(opened.context)
        opened.prepared.warnings.extend(version.warnings)
        return opened.prepared

    def load(self, name: str, data: Array) -> None:
        loaders = {
            "model": self.opened.context.weights.receive_model,
            "submodel": self.opened.trained.weights.receive_model,
            "frozen": self.opened.context.weights.receive_frozen,
        }
        with failing("model", f"Cannot load the input {name!r}"):
            if name not in loaders:
                self._inputs[name] = data.copy()
            elif self._distiller:
                self._distiller.load(name, data)
            else:
                loaders[name](data)

    def compute(self, request: Request, out: Floats) -> None:
        context, privacy, site = self.opened.context, self.job.privacy, self._setup.site
        if (query := self._queries.get(request.query)) is None:
            raise WorkError("crash", f"The job has no query {request.query!r}.")
        segments = query.clipped_to(request.parameters({}))
        if privacy.per_example and not all(0 < it.l2_sensitivity < math.inf for it in segments):
            raise WorkError("crash", "Record and person privacy need a finite sensitivity.")
        if self._distiller and "model" in query.inputs:
            with running(self._code, "Cannot train the student"):
                self._distiller.refresh()
        stream = FOR_TRAINING if query.update else FOR_MEASURING
        seed = round_seed(self.job.seed, site, stream, request.round)
        answers = {
            TRAINING: self._train,
            EVALUATION: self._evaluate,
            FINAL_EVALUATION: self._evaluate,
            HISTOGRAMS: self._count,
            DISTANCES: self._count,
        }
        context.skipped.clear()
        with (
            self._watch.guarding(),
            running(self._code),
            seeded(None if privacy.per_example else seed, context.device, context.generators),
            torch.enable_grad(),
            context.guarded(),
        ):
            answers[query.name](self.opened.parts.of(query.split), request, out)
        context.skipped.log(site)
        if not privacy.enabled:
            context.examples.require_readable()
            if not all_finite(out):
                raise WorkError("not finite", "The scores are too large to add up.")

    def commit(self) -> None:
        if self._pending is not None:
            with failing("crash", f"Cannot save the local state in {self._setup.state}"):
                self._store.save(*self._pending)
            self._pending = None

    def _train(self, units: Units, request: Request, out: Floats) -> None:
        if self._distiller:
            change = np.empty(self.opened.context.weights.change_length)
            if self._trainer.train(units, request, None, change) is None:
                out[:] = 0
            else:
                self._distiller.write_change(out)
            return
        self._pending = None
        kept = self._trainer.train(units, request, self._kept(request.round - 1), out)
        if kept is not None and (kept.local or kept.optimizer):
            self._pending = request.round, kept

    def _evaluate(self, units: Units, request: Request, out: Floats) -> None:
        start = self._kept(request.round)
        self.opened.context.weights.restore(start.local if start else None)
        self._scorer.score(
            units, Scorecard(self.job, request.resolution), out, request.padded_units
        )

    def _count(self, units: Units, request: Request, out: Floats) -> None:
        """Answer a query on histograms, whose rows are the examples' bins."""
        given = request.parameters(self._inputs)
        rows = RowQuery(self._queries[request.query], self.job.privacy, self._bins).measured(given)
        # Padding would take only some of each person's examples, as a table job's settings allow.
        unpadded = request.model_copy(update={"padded_units": 0})
        out[:] = rows.answer(units, unpadded, given, lambda: units.sizes)

    def _bins(self, indices: Indices) -> Batch:
        context, names = self.opened.context, [*histogram_sizes(self.job.task)]
        bins = np.full((len(indices), len(names)), -1.0)
        for place in np.flatnonzero(indices != BLANK):
            try:  # One at a time, so that no example can change another's bin.
                given = context.task.histograms(context.examples.alone(int(indices[place])))
                if absent := [name for name in names if name not in given]:
                    raise InputError(f"Task.histograms does not return {absent[0]!r}. Return it.")
                bins[place] = np.array([int(given[name]) for name in names], np.int64)
            except TASK_ERRORS as error:
                context.tolerate(error, 1)
        return Batch(bins, np.zeros(len(indices)), np.zeros(bins.shape, bool))

    def _kept(self, up_to: int) -> LocalTrainingState | None:
        training = self.job.training
        if not (training.keep_local or training.keep_optimizer_state):
            return None
        with failing("crash", f"Cannot read the local state in {self._setup.state}"):
            return self._store.newest(up_to)
