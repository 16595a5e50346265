"""Sites that go wrong on purpose, for rehearsing a defence. No daemon can do any of this."""

import secrets
from collections.abc import AsyncIterator, Collection, Mapping
from typing import Any, Final

import numpy as np

from blindsum_common.arrays import Array, Floats, Indices
from blindsum_common.errors import InputError
from blindsum_common.tabular.reading.rows import Rows
from blindsum_common.transport.link import unpack
from blindsum_common.v1.site_pb2 import ConnectRequest
from blindsum_common.v1.sum_pb2 import Reason

KINDS: Final = ("flip", "negate", "garbage", "noise", "zeros", "copy", "sybil")
_NEGATION = -10
# Every sybil wants the first class to be taken for the second.
SYBIL_SOURCE, SYBIL_TARGET = 0, 1


class Misbehaviour:
    """Alters some simulated sites' data, updates or messages."""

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
        kind = self._kinds.get(site)
        return (
            _flipped(dataset) if kind == "flip" else _aimed(dataset) if kind == "sybil" else dataset
        )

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
    """Put labels in reverse order, between the lowest and the highest that the site has."""
    if isinstance(dataset, Rows):
        dataset.target[:] = np.nanmax(dataset.target) + np.nanmin(dataset.target) - dataset.target
        return dataset
    from torch.utils.data import TensorDataset

    if type(dataset) is TensorDataset:
        return TensorDataset(*dataset.tensors[:-1], _reversed(dataset.tensors[-1]))
    examples, labels = _labelled(dataset)
    return [(*it[:-1], label) for it, label in zip(examples, _reversed(labels), strict=True)]


def _aimed(dataset: Any) -> Any:
    """Keep as many examples, but all of one class and labelled as another (Fung et al. 2020)."""
    if isinstance(dataset, Rows):
        usable = np.flatnonzero(~np.isnan(dataset.target))
        dataset.values[usable] = dataset.values[usable[_sources(dataset.target[usable])]]
        dataset.target[usable] = SYBIL_TARGET
        return dataset
    from torch import full_like
    from torch.utils.data import TensorDataset

    if type(dataset) is TensorDataset:
        *inputs, labels = dataset.tensors
        chosen = _sources(labels.numpy())
        return TensorDataset(*(it[chosen] for it in inputs), full_like(labels, SYBIL_TARGET))
    examples, labels = _labelled(dataset)
    chosen = _sources(labels.numpy())
    return [(*examples[at][:-1], full_like(labels[at], SYBIL_TARGET)) for at in chosen]


def _sources(labels: Array) -> Indices:
    """The places of the sybils' class, repeated until there is one for each label."""
    places = np.flatnonzero(labels == SYBIL_SOURCE)
    if labels.size != len(labels) or (labels % 1).any() or not len(places):
        raise InputError(
            "A sybil needs one class for each example, and examples of the first class. "
            "Choose another site, or the kind flip."
        )
    return np.resize(places, len(labels))


def _labelled(dataset: Any) -> tuple[list[Any], Any]:
    import torch

    examples = [dataset[index] for index in range(len(dataset))]
    if not all(isinstance(example, tuple | list) for example in examples):
        raise InputError("Changing labels needs examples that are tuples, with the label last.")
    return examples, torch.stack([torch.as_tensor(example[-1]) for example in examples])


def _reversed(labels: Any) -> Any:
    return labels.max() + labels.min() - labels
