"""The interface of an algorithm: a sequence of queries, and what it makes of their totals.

An algorithm has no sockets, clocks or storage. The coordinator's runner drives it:

    while step := algorithm.next(state):
        aggregate = run secure aggregation for step.queries
        state, findings = algorithm.update(state, step, aggregate)

Its state is never changed in place, since an earlier one may still be on its way to the disk.
Sites use `queries` alone.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Generic, TypeAlias, TypeVar

from blindsum_common.arrays import Array
from blindsum_common.errors import BlindsumError
from blindsum_common.model.manifest import FlatModel, Manifest
from blindsum_common.privacy.query import Query
from blindsum_common.results.summary import Summary
from blindsum_common.secagg.aggregate import Aggregate
from blindsum_common.settings.job import JobSettings
from blindsum_common.transport.public_input import Patch

StateT = TypeVar("StateT")
Arrays: TypeAlias = Mapping[str, Array]


class TooFewSitesError(BlindsumError):
    """No more sums can be opened, however long the job waits."""


class BudgetSpentError(TooFewSitesError):
    """Too few sites are left because the others have spent the job's epsilon."""


@dataclass(frozen=True)
class Step:
    """One sum: the queries that travel in it, and their public inputs."""

    queries: Sequence[Query]
    round: int  # Zero for what comes before the first round.
    inputs: Arrays = field(default_factory=dict)
    patches: tuple[Patch, ...] = ()  # From earlier versions of an input to this one.
    clip: float = 0.0  # For a model update whose clip adapts.
    least_ranges: Sequence[float] = ()  # What each segment should hold, in a sum without noise.
    suspended: Sequence[str] = ()  # Sites to leave out, as long as there are enough others.


@dataclass(frozen=True)
class Snapshot:
    """An algorithm's state in the form in which it is stored."""

    arrays: Arrays
    fields: str = "{}"  # As JSON.


@dataclass(frozen=True)
class Findings:
    """What one step has to report."""

    ends_round: bool = False
    summary: Mapping[str, object] = field(default_factory=dict)  # Fields of `Summary`.
    record: Mapping[str, object] = field(default_factory=dict)  # Fields of `RoundRecord`.
    warnings: Mapping[str, str] = field(default_factory=dict)  # By kind. Empty text clears one.
    notes: Sequence[str] = ()  # For the operator's log.
    alerts: Mapping[str, str] = field(default_factory=dict)  # For that log too, by site.
    best: Snapshot | None = None  # To keep beside later checkpoints, as of `summary.peak_round`.


@dataclass(frozen=True)
class Saved:
    """All that is stored of a job."""

    summary: Summary
    latest: Snapshot
    frozen: Array | None = None  # A safetensors file of the tensors that are only sent out.
    best: Snapshot | None = None  # Read only for the results.


class Algorithm(ABC, Generic[StateT]):
    """What a kind of job computes. It is made from public values alone."""

    result_files: ClassVar[tuple[str, ...]]  # All that `results` may name.

    def __init__(self, job: JobSettings, manifest: Manifest, digest: bytes) -> None:
        self.job = job
        self.manifest = manifest
        self.digest = digest

    @property
    @abstractmethod
    def name(self) -> str:
        """What the job's summary calls it."""

    @property
    def rounds(self) -> int:
        """How many rounds are planned."""
        return self.job.training.rounds

    @abstractmethod
    def queries(self) -> Sequence[Query]:
        """Every query that a step may name."""

    @abstractmethod
    def start(self, model: FlatModel) -> StateT:
        """The state before the first step. The model is empty if the job has none."""

    @abstractmethod
    def next(self, state: StateT) -> Step | None:
        """The next sum, or None at the end. Raises BlindsumError if the job cannot go on."""

    @abstractmethod
    def update(self, state: StateT, step: Step, aggregate: Aggregate) -> tuple[StateT, Findings]:
        """The state after a step's sum has been opened."""

    def without(self, state: StateT, step: Step, why: TooFewSitesError) -> tuple[StateT, Findings]:
        """The state after a step whose sum cannot be opened. By default the job fails."""
        raise why

    def conclusion(self, state: StateT) -> str:
        """What there is to say about how the job ended. Raises BlindsumError if it failed."""
        return ""

    @abstractmethod
    def save(self, state: StateT) -> Snapshot: ...

    @abstractmethod
    def restore(self, saved: Saved) -> StateT: ...

    @abstractmethod
    def results(self, saved: Saved) -> Mapping[str, bytes]:
        """The files of the results folder, by path, once at least one round has finished."""


class ArrayAlgorithm(Algorithm[Arrays]):
    """An algorithm with no model, whose state is some arrays by name. At first there are none."""

    def start(self, model: FlatModel) -> Arrays:
        return {}

    def save(self, state: Arrays) -> Snapshot:
        return Snapshot(state)

    def restore(self, saved: Saved) -> Arrays:
        return saved.latest.arrays
