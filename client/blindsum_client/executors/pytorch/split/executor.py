"""The engine that a party's worker runs in a vertical job."""

import contextlib
import dataclasses
import json

import numpy as np
import torch

from blindsum_client.datasets.reading import read_registered
from blindsum_client.executors.failures import failing
from blindsum_client.executors.interface import Prepared, Request, Setup, SplitStep, WorkError
from blindsum_client.executors.local_steps import round_seed
from blindsum_client.executors.pytorch.model.loading import TaskCode, running
from blindsum_client.executors.pytorch.model.seeding import seeded
from blindsum_client.executors.pytorch.split.ids import digests
from blindsum_client.executors.pytorch.split.network import build_part, split_loss
from blindsum_client.executors.pytorch.split.scores import measure, write_scores
from blindsum_client.executors.pytorch.split.store import load_part, save_part
from blindsum_client.executors.snapshots.table import TableVersion, accepted_table
from blindsum_client.executors.versions import contents_of_table, fingerprint_of
from blindsum_common.arrays import Array, Floats, Indices
from blindsum_common.job.spec import Job
from blindsum_common.tabular.preprocessing import Preprocessing
from blindsum_common.tabular.reading.report import describe_fit
from blindsum_common.tabular.statistics import row_statistics
from blindsum_common.tasks.vertical import VerticalTask
from blindsum_common.vertical.schedule import batches

_CPU = torch.device("cpu")


class SplitExecutor:
    """Implements `work.Executor`. It trains only on the labels that the daemon gives it."""

    def __init__(self, setup: Setup, job: Job, task: VerticalTask) -> None:
        self._setup = setup
        self._job = job
        self._task = task
        self._table = task.table_of(setup.site)
        self._code = TaskCode(task.code, setup.code) if task.code else None
        self._inputs: dict[str, Array] = {}
        self._preprocessing: Preprocessing | None = None

    def prepare(self) -> Prepared:
        setup, task = self._setup, self._task
        with running(self._code):
            self._part = build_part(task, setup.site, self._code)
        with failing("data", "Cannot open the dataset"):
            version = accepted_table(setup, self._read)
        self._rows = rows = version.rows
        self._digests = version.extras["digests"]
        ids = version.extras.get("ids")
        self._ids: list[str] = [] if ids is None else json.loads(ids.tobytes())
        self._outputs = np.full((len(rows), task.outputs), np.nan)
        return Prepared(
            units=len(rows),
            fingerprint=version.fingerprint,
            report=version.report,
            warnings=version.warnings,
        )

    def load(self, name: str, data: Array) -> None:
        self._inputs[name] = data.copy()

    def compute(self, request: Request, out: Floats) -> None:
        step, round = SplitStep[request.query], request.round
        rows = self._inputs.get("rows", np.empty(0)).view(np.int64)
        seed = round_seed(self._job.seed, self._setup.site, int(rows[:1].sum()), round)
        with running(self._code), seeded(seed, _CPU) if self._code else contextlib.nullcontext():
            if step == SplitStep.IDS:
                table = out.reshape(-1, 7)
                table[:, :6].view(np.uint8)[:], table[:, 6] = self._digests, self._rows.target
            elif step == SplitStep.BEGIN:
                self._begin(rows)
            elif step == SplitStep.RESTORE:
                out.view(np.uint8)[:] = self._restore(round)
            elif self._preprocessing is None:
                raise WorkError("crash", "The worker was replaced in the middle of a round.")
            elif (result := self._step(step, round, rows, self._preprocessing)) is not None:
                out[:] = np.ravel(result)

    def commit(self) -> None:
        """Nothing waits for this: a round is kept by `SplitStep.SAVE`."""

    def _read(self) -> TableVersion:
        setup, task = self._setup, self._task
        holds_labels = setup.site == task.label_holder
        labelled = holds_labels and not task.score
        contents = contents_of_table(setup)
        rows = read_registered(
            setup.data,
            setup.registration,
            self._table,
            person=task.id,
            need_target=labelled,
            keep_ids=True,
        )
        extras = {"digests": digests(rows.ids, task.id)}
        if holds_labels and task.score:  # Its file of scores names each row.
            extras["ids"] = np.frombuffer(json.dumps([*rows.ids]).encode(), np.uint8)
        fits = {name: fit for name, fit in rows.fits.items() if labelled or name != task.target}
        report, warnings = describe_fit(dataclasses.replace(rows, fits=fits), self._table)
        fingerprint = fingerprint_of(setup, contents + rows.digest, len(rows))
        return TableVersion(rows, extras, fingerprint, report, warnings)

    def _step(
        self, step: SplitStep, round: int, rows: Indices, scale: Preprocessing
    ) -> Array | None:
        training = step in (SplitStep.EMBED, SplitStep.UPDATE, SplitStep.LEARN)
        self._part.train(training)
        with torch.set_grad_enabled(training):
            if step in (SplitStep.EMBED, SplitStep.EMBED_FIXED):
                self._embedding = self._embed(rows, scale)
                return self._embedding.detach().numpy()
            if step == SplitStep.UPDATE:
                self._embedding.backward(self._given("gradient"))
                self._descend(round)
            elif step in (SplitStep.LEARN, SplitStep.PREDICT):
                others = self._given("others").requires_grad_(training)
                outputs = self._part["top"](others + self._embed(rows, scale))
                if not training:
                    self._outputs[rows] = outputs.numpy()
                    return None
                split_loss(outputs, self._target(rows, scale), self._job).backward()
                self._descend(round)
                return np.asarray(others.grad)
            elif step == SplitStep.MEASURE:
                return measure(self._job, scale, self._outputs[rows], self._labels[rows])
            elif step == SplitStep.WRITE_SCORES:
                lacking = self._inputs["lacking"].view(bool).reshape(-1, len(self._rows))
                ids, folder = self._ids, self._setup.state
                write_scores(folder, self._task, scale, ids, self._outputs, lacking)
            else:
                self._save(round)
        return None

    @property
    def _labels(self) -> Floats:
        given = self._inputs.get("labels")
        return np.full(len(self._rows), np.nan) if given is None else given.view(np.float64)

    def _given(self, name: str) -> torch.Tensor:
        """Return the embeddings or gradients that the daemon loaded under this name."""
        return torch.tensor(self._inputs[name].view(np.float32).reshape(-1, self._task.width))

    def _embed(self, rows: Indices, scale: Preprocessing) -> torch.Tensor:
        if "bottom" not in self._part:
            return torch.zeros(())
        features = torch.from_numpy(scale.features(self._rows.values[rows]))
        embedding: torch.Tensor = self._part["bottom"](features)
        return embedding

    def _target(self, rows: Indices, scale: Preprocessing) -> torch.Tensor:
        if self._task.classes is None:
            return torch.from_numpy(scale.scale_target(self._labels[rows])).float()
        return torch.from_numpy(self._labels[rows]).long()

    def _descend(self, round: int) -> None:
        """Take one optimiser step, at a learning rate that falls linearly over the rounds."""
        training = self._job.training
        for group in self._optimizer.param_groups:
            group["lr"] = training.learning_rate * (1 - (round - 1) / training.rounds)
        self._optimizer.step()
        self._optimizer.zero_grad()

    def _begin(self, rows: Indices) -> None:
        """Compute the column statistics of these rows, and start a new model with them."""
        values, labels = self._rows.values, self._labels
        sums = (row_statistics(self._table, values[b], labels[b]) for b in batches(self._job, rows))
        self._start(np.sum([block.sum(axis=0) for block in sums], axis=0))

    def _start(self, statistics: Floats) -> None:
        """Build a fresh model and optimiser, and the preprocessing that `statistics` imply."""
        self._part = build_part(self._task, self._setup.site, self._code)
        self._optimizer = torch.optim.Adam(self._part.parameters())
        self._statistics = statistics
        self._preprocessing = Preprocessing.from_statistics(self._table, statistics, 0.0)

    def _save(self, round: int) -> None:
        tensors = {f"model.{name}": tensor for name, tensor in self._part.state_dict().items()}
        for index, state in self._optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer.{index}.{key}": tensor for key, tensor in state.items()}
        arrays = {"statistics": self._statistics, "stamp": self._inputs["stamp"]}
        tensors |= {name: torch.from_numpy(array) for name, array in arrays.items()}
        tensors["rounds_left"] = torch.tensor(self._job.training.rounds - round)
        save_part(self._setup.state, round, tensors, self._task.trained_as())

    def _restore(self, round: int) -> Array:
        """Load the model and optimiser saved for a round, and return the stamp saved with them.

        A scoring job loads the newest part of the training job that it names.
        """
        folder, trained = self._setup.state, self._task.score
        if trained:
            folder = folder.parents[1] / trained / folder.name
        tensors = load_part(folder, None if trained else round, self._task.trained_as())
        if trained and tensors["rounds_left"]:
            raise WorkError("checkpoint", f"{trained} has not finished at this site.")
        self._start(tensors["statistics"].numpy())
        weights = {}
        saved = self._optimizer.state_dict()
        for name, tensor in tensors.items():
            section, _, rest = name.partition(".")
            if section == "model":
                weights[rest] = tensor
            elif section == "optimizer":
                index, _, key = rest.partition(".")
                saved["state"].setdefault(int(index), {})[key] = tensor
        self._part.load_state_dict(weights)
        self._optimizer.load_state_dict(saved)
        return tensors["stamp"].numpy()
