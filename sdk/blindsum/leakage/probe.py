"""A site's real executor, in which a test chooses what is trained on.

Sampling, clipping and noise stay the product's own. Only what enters them changes.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
import torch

from blindsum.leakage.report import NotApplicableError
from blindsum.leakage.table_task import EncodedRows, TorchTable
from blindsum_client.executors.failures import Skipped
from blindsum_client.executors.interface import Prepared, Request, Setup, WorkError
from blindsum_client.executors.pytorch.executor import TorchExecutor
from blindsum_client.executors.pytorch.model.loading import TaskCode, running
from blindsum_client.executors.pytorch.model.seeding import seeded
from blindsum_client.executors.pytorch.model.weights import Weights
from blindsum_client.executors.pytorch.training.clipping import Piece, RowSource
from blindsum_client.executors.pytorch.training.context import TrainingContext
from blindsum_client.executors.pytorch.training.examples import Examples
from blindsum_client.executors.tabular.answering import RowQuery
from blindsum_client.executors.tabular.executor import TabularExecutor
from blindsum_client.executors.units import Parts, Units
from blindsum_common.algorithms.training.queries import STATISTICS, TRAINING
from blindsum_common.arrays import Array, Floats, Indices
from blindsum_common.job.spec import Job
from blindsum_common.model.manifest import FlatModel
from blindsum_common.privacy.query import Batch
from blindsum_common.tabular.model import TableModel
from blindsum_common.tasks.table import TableTask

# Made-up gradients: from some examples' indices and the model's width, to a row for each.
Gradients: TypeAlias = Callable[[Indices, int], Floats]

_HELD_VALUES = 2**22


@dataclass(frozen=True)
class Substitute:
    """What a round trains on, in place of the site's own training units or their gradients."""

    units: Units
    gradients: Gradients | None = None


class _TorchSite(TorchExecutor):
    """The executor of a Python or YOLO task, which trains on `substitute`."""

    substitute: Substitute

    @property
    def parts(self) -> Parts:
        return self.opened.parts

    def in_torch(self) -> tuple[TrainingContext, TaskCode | None]:
        return self.opened.context, self._code

    def _train(self, units: Units, request: Request, out: Floats) -> None:
        if made_up := self.substitute.gradients:
            width, device = self._trainer.gradients.width, self._trainer.gradients.device

            def rows(indices: Indices, seats: int) -> Iterator[Piece]:
                size = max(_HELD_VALUES // width, 1)
                for start in range(0, len(indices), size):
                    places = np.arange(start, min(start + size, len(indices)))
                    yield Piece.of_rows(
                        places, torch.from_numpy(made_up(indices[places], width)).to(device)
                    )

            self._trainer.gradients = RowSource(rows, width, device)
        super()._train(self.substitute.units, request, out)


class _TableSite(TabularExecutor):
    """The executor of a table, which trains on `substitute`."""

    substitute: Substitute

    @property
    def parts(self) -> Parts:
        return self.table.parts

    def in_torch(self) -> tuple[TrainingContext, TaskCode | None]:
        if not isinstance(self.job.task, TableTask):
            raise NotApplicableError("the job trains no model")
        statistics, rows = self.inputs[STATISTICS].view("<f8"), self.table.rows
        table = TableModel(self.job.task, self.job, statistics[1:], float(statistics[0]))
        task, device, skipped = TorchTable(table), torch.device("cpu"), Skipped()
        examples = Examples(EncodedRows(table, rows.values, rows.target), device, skipped, True)
        weights = Weights(model := task.model(), self.manifest)
        return TrainingContext(self.job, task, model, weights, examples, device, skipped), None

    def _answer(self, rows: RowQuery, units: Units, request: Request) -> Floats:
        if not rows.query.update:
            return super()._answer(rows, units, request)
        if made_up := self.substitute.gradients:
            width = self.manifest.weight_count

            def numbered(indices: Indices) -> Batch:
                return Batch(np.empty(0), indices.astype(float), np.empty(0))

            def downhill(batch: Batch, _: object) -> list[Floats]:
                return [-made_up(batch.target.astype(np.int64), width)]

            rows = RowQuery(replace(rows.query, per_row=downhill), rows.privacy, numbered, width)
        return super()._answer(rows, self.substitute.units, request)


class Probe:
    """Implements `Executor` by a site's real one. A test overrides `_choose` and `_steer`."""

    def __init__(self, setup: Setup) -> None:
        self.site = setup.site
        self.job = Job.model_validate_json(setup.job)
        is_table = self.job.task.executor == "tabular"
        self._executor = _TableSite(setup) if is_table else _TorchSite(setup)

    @property
    def examples(self) -> Indices:
        """The indices of all the site's examples, from both parts."""
        return np.sort(self._executor.parts.whole.examples)

    def prepare(self) -> Prepared:
        prepared = self._executor.prepare()
        self.training = self._choose(self._executor.parts.training)
        return prepared.model_copy(update={"units": len(self.training)})

    def load(self, name: str, data: Array) -> None:
        self._executor.load(name, data)

    def compute(self, request: Request, out: Floats) -> None:
        if request.query == TRAINING:
            if (substitute := self._steer(request, out)) is None:
                return
            self._executor.substitute = substitute
        self._executor.compute(request, out)

    def commit(self) -> None:
        self._executor.commit()

    @contextlib.contextmanager
    def holding(self, model: FlatModel) -> Iterator[TrainingContext]:
        """Give the task with this model, for a test to work with once the job has ended."""
        context, code = self._executor.in_torch()
        try:
            with running(code, "it failed in the task"), seeded(0, context.device):
                context.weights.receive_model(model.data)
                context.weights.restore(None)
                context.model.eval()
                with torch.enable_grad():
                    yield context
        except WorkError as error:
            if isinstance(error.__cause__, NotApplicableError):
                raise error.__cause__ from None
            raise NotApplicableError(str(error).splitlines()[0].rstrip(".")) from error

    def _choose(self, training: Units) -> Units:
        """The units that the site has for training, given its own."""
        return training

    def _steer(self, request: Request, out: Floats) -> Substitute | None:
        """What a round trains on. None means that `out` is already the site's vector."""
        return Substitute(self.training)
