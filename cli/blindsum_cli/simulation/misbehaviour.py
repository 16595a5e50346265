"""Sites that go wrong on purpose, for rehearsing a defence. No daemon can do any of this."""

import secrets
from collections.abc import AsyncIterator, Collection, Mapping
from typing import Any, Final

import numpy as np
import torch
from torch.utils.data import TensorDataset

from blindsum.arrays import Floats
from blindsum.errors import InputError
from blindsum.link import unpack
from blindsum.v1.site_pb2 import ConnectRequest
from blindsum.v1.sum_pb2 import Reason
from blindsum_client.training.table_data import TableData

KINDS: Final = ("flip", "negate", "garbage", "noise", "zeros", "copy")
_NEGATION = -10


class Misbehaviour:
    def __init__(
        self, kinds: Mapping[str, str], sites: Collection[str], dropout: float = 0.0
    ) -> None:
        """`dropout` is each site's chance of vanishing from a sum, as its upload begins."""
        if not 0 <= dropout <= 0.5:
            raise InputError(f"--dropout {dropout:g} is not a share from 0 to 0.5. Try 0.1.")
        self._dropout = dropout
        self._kinds = {site: kind.strip().lower() for site, kind in kinds.items()}
        self._copied: tuple[int, Floats] | None = None
        for site, kind in self._kinds.items():
            if site not in sites:
                raise InputError(f"--misbehave names {site!r}, which is not a --site.")
            if kind not in KINDS:
                raise InputError(f"A site cannot misbehave by {kind!r}. Use {', '.join(KINDS)}.")

    def data(self, site: str, dataset: Any) -> Any:
        return _flipped(dataset) if self._kinds.get(site) == "flip" else dataset

    def update(self, site: str, round: int, honest: Floats) -> Floats:
        """What goes to the gate, which still clips it if the job does."""
        kind = self._kinds.get(site)
        if kind == "negate":
            return _NEGATION * honest
        if kind == "zeros":
            return 0 * honest
        if kind == "noise":  # As long as an honest update, so that its length gives nothing away.
            return np.random.default_rng().normal(0, np.sqrt(np.mean(honest**2)), len(honest))
        if kind == "copy":
            if self._copied is None or self._copied[0] != round:
                self._copied = round, honest.copy()
            return self._copied[1]
        return honest

    async def frames(
        self, site: str, honest: AsyncIterator[ConnectRequest]
    ) -> AsyncIterator[ConnectRequest]:
        async for frame in unpack(honest):
            if self._kinds.get(site) == "garbage" and frame.contribution.HasField("upload"):
                upload = frame.contribution.upload
                upload.data = secrets.token_bytes(len(upload.data))
            first = frame.contribution.HasField("upload") and not frame.contribution.upload.offset
            if first and secrets.SystemRandom().random() < self._dropout:
                frame.contribution.failure.CopyFrom(Reason(rule="dropout", detail="simulated"))
            yield frame


def _flipped(dataset: Any) -> Any:
    """Labels in reverse order, between the lowest and the highest that the site has."""
    if isinstance(dataset, TableData):
        target = dataset.rows.target
        target[:] = np.nanmax(target) + np.nanmin(target) - target
        return dataset
    if type(dataset) is TensorDataset:
        return TensorDataset(*dataset.tensors[:-1], _reversed(dataset.tensors[-1]))
    examples = [dataset[index] for index in range(len(dataset))]
    if not all(isinstance(example, tuple | list) for example in examples):
        raise InputError("Flipping labels needs examples that are tuples, with the label last.")
    labels = torch.stack([torch.as_tensor(example[-1]) for example in examples])
    return [(*it[:-1], label) for it, label in zip(examples, _reversed(labels), strict=True)]


def _reversed(labels: torch.Tensor) -> torch.Tensor:
    return labels.max() + labels.min() - labels
