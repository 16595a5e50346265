"""The engine that a worker runs: one site's part in one job, in torch."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from blindsum.arrays import Array, Floats, all_finite
from blindsum.job.python import PythonTask
from blindsum.job.spec import Job
from blindsum.manifest import Manifest
from blindsum.metrics import Scorecard
from blindsum.sums.kinds import (
    DISTANCES,
    EVALUATION,
    FINAL_EVALUATION,
    HISTOGRAMS,
    STATISTICS,
    TRAINING,
)
from blindsum_client.ranks.team import Team, gather
from blindsum_client.training.distilling import Distiller
from blindsum_client.training.failures import failing
from blindsum_client.training.kept import Kept, KeptStore
from blindsum_client.training.loading import TaskCode, running
from blindsum_client.training.measuring import Scorer, statistics
from blindsum_client.training.opening import Opened, open_site
from blindsum_client.training.seeding import round_seed, seeded
from blindsum_client.training.skew import histograms
from blindsum_client.training.split_engine import SplitEngine
from blindsum_client.training.table import TableModel
from blindsum_client.training.trainer import Trainer
from blindsum_client.training.units import Padding, Units
from blindsum_client.work import Engine, Prepared, Request, Setup, WorkError


class TorchEngine:
    """Implements `work.Engine`. Engines may share a process if they are called one at a time."""

    def __init__(self, setup: Setup, alter: Callable[[Any], Any] = lambda dataset: dataset) -> None:
        """The simulator can `alter` the dataset that the task opens."""
        self._alter = alter
        self._setup = setup
        self._store = KeptStore(setup.state)
        self._code: TaskCode | None = None
        self._ready: tuple[Opened, Trainer, Scorer] | None = None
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
            self._ready = opened, trainer, (scorer := Scorer(opened.bench))
            if job.pads_work:
                blank, card = Units.of_records(0).padded(Padding(1)), Scorecard(job, 1.0)
                trainer.warm_up(blank)
                scorer.score(blank, card, card.bound, np.empty(card.length))
        if job.compression.method == "distill":
            self._distiller = Distiller(opened.bench)
        return opened.prepared

    def load(self, name: str, data: Array) -> None:
        bench = self._parts()[0].bench
        with failing("model", f"Cannot load the input {name!r}"):
            if name == "histograms":
                self._histograms = np.frombuffer(data.tobytes(), "<f8")
            elif self._distiller:
                self._distiller.load(name, data)
            elif name == "model":
                bench.weights.receive_model(data)
            elif name == "submodel":
                self._parts()[0].trained.weights.receive_model(data)
            elif name == "frozen":
                bench.weights.receive_frozen(data)
            elif name == "statistics" and isinstance(bench.task, TableModel):
                values = np.frombuffer(data.tobytes(), "<f8")
                bench.task.standardise(values[1:], float(values[0]))
            else:
                raise WorkError("crash", f"This job has no input named {name!r}.")

    def compute(self, request: Request, out: Floats) -> None:
        bench = self._parts()[0].bench
        privacy, site = bench.job.privacy, self._setup.site
        if privacy.per_example and not 0 < request.bound < math.inf:
            raise WorkError("crash", "Record and person privacy need a finite bound.")
        seed = round_seed(bench.job.seed, site, request.kind, request.round)
        if self._distiller and request.kind not in (HISTOGRAMS, DISTANCES):
            with running(self._code, "Cannot train the student"):
                self._distiller.refresh()
        bench.skipped.clear()
        with (
            running(self._code),
            seeded(None if privacy.per_example else seed, bench.device, bench.generators),
            torch.enable_grad(),
            bench.guarded(),
        ):
            self._compute(request, out)
        bench.skipped.log(site)
        if not privacy.enabled:
            bench.examples.require_readable()
            if not all_finite(out):
                raise WorkError("not finite", "The scores are too large to add up.")

    def commit(self) -> None:
        if self._pending is not None:
            with failing("crash", f"Cannot save the local state in {self._setup.state}"):
                self._store.save(*self._pending)
            self._pending = None

    def _compute(self, request: Request, out: Floats) -> None:
        opened, trainer, scorer = self._parts()
        bench = opened.bench
        padding = bench.padding(request)
        if request.kind == STATISTICS:
            statistics(bench, opened.rows.padded(padding), request.bound, out)
        elif request.kind in (HISTOGRAMS, DISTANCES):
            federation = self._histograms if request.kind == DISTANCES else None
            out[:] = histograms(bench, opened.training.padded(padding), federation)
        elif request.kind == TRAINING and self._distiller:
            if trainer.train(request, None, np.empty(bench.weights.change_length)) is None:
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
            bench.weights.restore(start.local if start else None)
            card = Scorecard(bench.job, request.resolution)
            scorer.score(opened.validation.padded(padding), card, request.bound, out)
        else:
            raise WorkError("crash", f"There is no sum of kind {request.kind}.")

    def _kept(self, up_to: int) -> Kept | None:
        training = self._parts()[0].bench.job.training
        if not (training.keep_local or training.keep_optimizer_state):
            return None
        with failing("crash", f"Cannot read the local state in {self._setup.state}"):
            return self._store.newest(up_to)

    def _parts(self) -> tuple[Opened, Trainer, Scorer]:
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
