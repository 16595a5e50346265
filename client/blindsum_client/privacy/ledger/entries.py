"""The rows of a ledger: datasets, an account for each accepted job, and gaps."""

import dataclasses
import datetime
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self, TypeAlias

from blindsum_client.datasets.registration import Registration
from blindsum_common.privacy.query import Part

BY_HAND = "by-hand-"  # How the id of an account starts if an administrator entered its cost.
# Datasets, each with the epsilon and delta of a job, or with None for a job without DP.
Spent: TypeAlias = Sequence[tuple[str, tuple[float, float] | None]]


@dataclass(frozen=True)
class Dataset:
    name: str
    path: str | None  # None once it is no longer offered.
    person: str | None
    header: list[str] | None  # For a table that has none.
    epsilon: float
    delta: float
    registration: Registration | None = None  # None until its file has been examined.
    linked: list[str] = field(default_factory=list)  # Datasets with its rows, and so its budget.
    apart: list[str] = field(default_factory=list)  # Those that only look as if they had.

    @property
    def unit(self) -> str:
        return "record" if self.person is None else "person"


class Cost(NamedTuple):
    """The Renyi divergence of one release."""

    job: float = 0.0  # At the job's order, for the job's unit.
    ledger: float = 0.0  # At the ledger's order, for one record or person.


@dataclass(frozen=True)
class Account:
    """One accepted job.

    `cap`, `training` and `validation` are divergences at the job's `renyi_order`. `reserved` and
    the two that follow it are at `ledger_order`. An account without that order, as for a job that
    was entered by hand, takes its whole `epsilon` and `delta` off the lifetime budget.
    """

    job_id: str
    job_name: str
    dataset: str
    opened: str
    protects: bool  # Whether its guarantee covers the dataset's unit.
    epsilon: float
    delta: float
    digest: bytes = b""
    split_key: bytes = b""  # A secret of this job alone.
    # The job began by holding units out by their places, under that secret, and must go on so.
    split_by_place: bool = False
    renyi_order: float = 0.0
    cap: float = 0.0
    training: float = 0.0
    validation: float = 0.0
    ledger_order: float | None = None
    reserved: float = 0.0
    ledger_training: float = 0.0
    ledger_validation: float = 0.0
    released: bool = False
    closed: bool = False
    fingerprint: str | None = None
    declared: int | None = None
    last_number: int = 0

    @property
    def spent(self) -> float:
        """Each unit is in one part only, so a job costs the larger of its two."""
        return max(self.ledger_training, self.ledger_validation)

    @property
    def committed(self) -> float:
        """What it holds of the dataset's budget: until it is closed, all that it reserved."""
        return self.spent if self.closed else max(self.spent, self.reserved)

    @property
    def counts(self) -> bool:
        return self.released or not self.closed

    def within_cap(self, part: Part, cost: Cost) -> bool:
        spent = self.training if part == "training" else self.validation
        return not self.closed and min(cost) >= 0 and spent + cost.job <= self.cap

    def charged(self, part: Part, cost: Cost) -> Self:
        if part == "training":
            spent = self.training + cost.job, self.ledger_training + cost.ledger
            return dataclasses.replace(
                self, released=True, training=spent[0], ledger_training=spent[1]
            )
        spent = self.validation + cost.job, self.ledger_validation + cost.ledger
        return dataclasses.replace(
            self, released=True, validation=spent[0], ledger_validation=spent[1]
        )

    def spent_in_full(self) -> Self:
        """Closed, with all that it reserved, for when its releases may have been forgotten."""
        if self.closed:
            return self
        return dataclasses.replace(
            self, closed=True, released=True, training=self.cap, ledger_training=self.committed
        )


@dataclass(frozen=True)
class Gap:
    """Evidence that the ledger has forgotten something. Until it is closed, nothing is released."""

    found: str
    cause: str
    head: str  # The hash of the audit entry that the ledger lacked, if that is how it was found.
    recovered: list[str]  # The jobs that were counted again from that evidence.
    closed: bool = False
    covered: list[str] = field(default_factory=list)  # Jobs whose cost was entered by hand.


def now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
