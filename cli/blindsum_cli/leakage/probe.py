"""A site's real engine, in which a test chooses what is trained on."""

import contextlib
import dataclasses
from collections.abc import Iterator

import torch

from blindsum.arrays import Floats
from blindsum.manifest import FlatModel
from blindsum.sums.kinds import TRAINING
from blindsum_cli.leakage.report import NotApplicableError
from blindsum_client.training.clipping import RowSource
from blindsum_client.training.engine import TorchEngine
from blindsum_client.training.loading import running
from blindsum_client.training.opening import Opened
from blindsum_client.training.seeding import seeded
from blindsum_client.training.trainer import Trainer
from blindsum_client.training.units import Units
from blindsum_client.training.workbench import Workbench
from blindsum_client.work import Prepared, Request, Setup, WorkError


class Steered(Trainer):
    def use(self, units: Units, gradients: RowSource | None = None) -> None:
        self._units = units
        self._gradients = gradients or self._gradients


class Probe(TorchEngine):
    """Sampling, clipping and noise stay the product's own. Only what enters them changes."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.site = setup.site

    @property
    def opened(self) -> Opened:
        return self._parts()[0]

    def prepare(self) -> Prepared:
        prepared = super().prepare()
        opened, _, scorer = self._parts()
        opened = dataclasses.replace(opened, training=self._choose(opened))
        with running(self._code, "Cannot prepare the task"):
            self._trainer = Steered(opened.trained, opened.training)
        self._ready = opened, self._trainer, scorer
        return prepared.model_copy(update={"units": len(opened.training)})

    @contextlib.contextmanager
    def holding(self, model: FlatModel) -> Iterator[Workbench]:
        """The task with this model, for a test to work with once the job has ended."""
        bench = self.opened.bench
        try:
            with running(self._code, "it failed in the task"), seeded(0, bench.device):
                bench.weights.receive_model(model.data)
                bench.weights.restore(None)
                bench.model.eval()
                with torch.enable_grad():
                    yield bench
        except WorkError as error:
            if isinstance(error.__cause__, NotApplicableError):
                raise error.__cause__ from None
            raise NotApplicableError(str(error).splitlines()[0].rstrip(".")) from error

    def _choose(self, opened: Opened) -> Units:
        """The units that the site has for training."""
        return opened.training

    def _steer(self, request: Request, out: Floats) -> bool:
        """Set up a round of training. True means that `out` is already the site's vector."""
        return False

    def _compute(self, request: Request, out: Floats) -> None:
        if request.kind != TRAINING or not self._steer(request, out):
            super()._compute(request, out)
