"""A site's real engine, in which a test chooses what is trained on."""

import contextlib
import dataclasses
from collections.abc import Iterator

import torch

from blindsum.leakage.report import NotApplicableError
from blindsum_client.executors.interface import Prepared, Request, Setup, WorkError
from blindsum_client.executors.pytorch.engine import TorchEngine
from blindsum_client.executors.pytorch.model.loading import running
from blindsum_client.executors.pytorch.model.seeding import seeded
from blindsum_client.executors.pytorch.opening import OpenedTask
from blindsum_client.executors.pytorch.trainer import Trainer
from blindsum_client.executors.pytorch.training.clipping import RowSource
from blindsum_client.executors.pytorch.training.context import TrainingContext
from blindsum_client.executors.units import Units
from blindsum_common.arrays import Floats
from blindsum_common.model.manifest import FlatModel
from blindsum_common.secagg.kinds import TRAINING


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
    def opened(self) -> OpenedTask:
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
    def holding(self, model: FlatModel) -> Iterator[TrainingContext]:
        """The task with this model, for a test to work with once the job has ended."""
        context = self.opened.context
        try:
            with running(self._code, "it failed in the task"), seeded(0, context.device):
                context.weights.receive_model(model.data)
                context.weights.restore(None)
                context.model.eval()
                with torch.enable_grad():
                    yield context
        except WorkError as error:
            if isinstance(error.__cause__, NotApplicableError):
                raise error.__cause__ from None
            raise NotApplicableError(str(error).splitlines()[0].rstrip(".")) from error

    def _choose(self, opened: OpenedTask) -> Units:
        """The units that the site has for training."""
        return opened.training

    def _steer(self, request: Request, out: Floats) -> bool:
        """Set up a round of training. True means that `out` is already the site's vector."""
        return False

    def _compute(self, request: Request, out: Floats) -> None:
        if request.kind != TRAINING or not self._steer(request, out):
            super()._compute(request, out)
