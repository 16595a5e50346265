"""The engine that a worker runs: one site's part in one job, in torch."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from blindsum_client.executors.failures import failing
from blindsum_client.executors.interface import Engine, Prepared, Request, Setup, WorkError
from blindsum_client.executors.pytorch.model.loading import TaskCode, running
from blindsum_client.executors.pytorch.model.local_state import Kept, KeptStore
from blindsum_client.executors.pytorch.model.seeding import round_seed, seeded
from blindsum_client.executors.pytorch.opening import OpenedTask, open_site
from blindsum_client.executors.pytorch.ranks.team import Team, gather
from blindsum_client.executors.pytorch.split.engine import SplitEngine
from blindsum_client.executors.pytorch.table import TableModel
from blindsum_client.executors.pytorch.trainer import Trainer
from blindsum_client.executors.pytorch.training.distilling import Distiller
from blindsum_client.executors.pytorch.training.scoring import Scorer, statistics
from blindsum_client.executors.pytorch.training.skew import histograms
from blindsum_client.executors.units import Padding, Units
from blindsum_common.arrays import Array, Floats, all_finite
from blindsum_common.job.spec import Job
from blindsum_common.metrics import Scorecard
from blindsum_common.model.manifest import Manifest
from blindsum_common.secagg.kinds import (
    DISTANCES,
    EVALUATION,
    FINAL_EVALUATION,
    HISTOGRAMS,
    STATISTICS,
    TRAINING,
)
from blindsum_common.tasks.python import PythonTask


class TorchEngine:
    """Implements `work.Engine`. Engines may share a process if they are called one at a time."""

    def __init__(self, setup: Setup, alter: Callable[[Any], Any] = lambda dataset: dataset) -> None:
        """The simulator can `alter` the dataset that the task opens."""
        self._alter = alter
        self._setup = setup
        self._store = KeptStore(setup.state)
        self._code: TaskCode | None = None
        self._ready: tuple[OpenedTask, Trainer, Scorer] | None = None
        self._distiller: Distiller | None = None
        self.team: Team | None = None
        self._pending: tuple[int, Kept] | None = None

    def prepare(self) -> Prepared:
        setup = self._setup
        with failing("crash", "Cannot read the job"):
            job = Job.model_validate_json(setup.job)
            manifest = Manifest.model_validate_json(setup.manifest)
        if isinstance(job.task, PythonTask):
            self._code = TaskCode(job.task, setup.code)
        with running(self._code, "Cannot prepare the task"):
            opened = open_site(setup, job, manifest, self._code, self._alter)
            self.team = gather(setup, opened) if setup.ranks.size > 1 else None
            trainer = Trainer(opened.trained, opened.training, self.team)
            self._ready = opened, trainer, (scorer := Scorer(opened.context))
            if job.pads_work:
                blank, card = Units.of_records(0).padded(Padding(1)), Scorecard(job, 1.0)
                trainer.warm_up(blank)
                scorer.score(blank, card, card.bound, np.empty(card.length))
        if job.compression.method == "distill":
            self._distiller = Distiller(opened.context)
        return opened.prepared

    def load(self, name: str, data: Array) -> None:
        context = self._parts()[0].context
        with failing("model", f"Cannot load the input {name!r}"):
            if name == "histograms":
                self._histograms = np.frombuffer(data.tobytes(), "<f8")
            elif self._distiller:
                self._distiller.load(name, data)
            elif name == "model":
                context.weights.receive_model(data)
            elif name == "submodel":
                self._parts()[0].trained.weights.receive_model(data)
            elif name == "frozen":
                context.weights.receive_frozen(data)
            elif name == "statistics" and isinstance(context.task, TableModel):
                values = np.frombuffer(data.tobytes(), "<f8")
                context.task.standardise(values[1:], float(values[0]))
            else:
                raise WorkError("crash", f"This job has no input named {name!r}.")

    def compute(self, request: Request, out: Floats) -> None:
        context = self._parts()[0].context
        privacy, site = context.job.privacy, self._setup.site
        if privacy.per_example and not 0 < request.bound < math.inf:
            raise WorkError("crash", "Record and person privacy need a finite bound.")
        seed = round_seed(context.job.seed, site, request.kind, request.round)
        if self._distiller and request.kind not in (HISTOGRAMS, DISTANCES):
            with running(self._code, "Cannot train the student"):
                self._distiller.refresh()
        context.skipped.clear()
        with (
            running(self._code),
            seeded(None if privacy.per_example else seed, context.device, context.generators),
            torch.enable_grad(),
            context.guarded(),
        ):
            self._compute(request, out)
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

    def _compute(self, request: Request, out: Floats) -> None:
        opened, trainer, scorer = self._parts()
        context = opened.context
        padding = context.padding(request)
        if request.kind == STATISTICS:
            statistics(context, opened.rows.padded(padding), request.bound, out)
        elif request.kind in (HISTOGRAMS, DISTANCES):
            federation = self._histograms if request.kind == DISTANCES else None
            out[:] = histograms(context, opened.training.padded(padding), federation)
        elif request.kind == TRAINING and self._distiller:
            if trainer.train(request, None, np.empty(context.weights.change_length)) is None:
                out[:] = 0
            else:
                self._distiller.write_change(out)
        elif request.kind == TRAINING:
            self._pending = None
            kept = trainer.train(request, self._kept(request.round - 1), out)
            if kept is not None and (kept.local or kept.optimizer):
                self._pending = request.round, kept
        elif request.kind in (EVALUATION, FINAL_EVALUATION):
            start = self._kept(request.round)
            context.weights.restore(start.local if start else None)
            card = Scorecard(context.job, request.resolution)
            scorer.score(opened.validation.padded(padding), card, request.bound, out)
        else:
            raise WorkError("crash", f"There is no sum of kind {request.kind}.")

    def _kept(self, up_to: int) -> Kept | None:
        training = self._parts()[0].context.job.training
        if not (training.keep_local or training.keep_optimizer_state):
            return None
        with failing("crash", f"Cannot read the local state in {self._setup.state}"):
            return self._store.newest(up_to)

    def _parts(self) -> tuple[OpenedTask, Trainer, Scorer]:
        if self._ready is None:
            raise WorkError("crash", "The worker was given work before it was prepared.")
        return self._ready


def flush_subnormals(setup: Setup) -> None:
    """For a worker's whole process, before torch starts its threads.

    Arithmetic on subnormal numbers is many times slower, and weights can be chosen so that only
    one row's gradient has any.
    """
    if Job.model_validate_json(setup.job).pads_work:
        torch.set_flush_denormal(True)


def make_engine(setup: Setup, alter: Callable[[Any], Any] = lambda dataset: dataset) -> Engine:
    job = Job.model_validate_json(setup.job)
    return SplitEngine(setup, job, job.vertical) if job.vertical else TorchEngine(setup, alter)
