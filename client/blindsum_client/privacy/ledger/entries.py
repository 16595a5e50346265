"""The rows of a ledger: datasets, an account for each accepted job, and gaps."""

import dataclasses
import datetime
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple, Self, TypeAlias

from pydantic import Field

from blindsum_client.datasets.registration import Registration
from blindsum_common.privacy.query import Part

BY_HAND = "by-hand-"  # How the id of an account starts if an administrator entered its cost.
# Datasets, each with the epsilon and delta of a job, or with None for a job without DP.
Spent: TypeAlias = Sequence[tuple[str, tuple[float, float] | None]]


@dataclass(frozen=True)
class Dataset:
    """A dataset that a site has registered, with its lifetime epsilon and delta."""

    name: str
    path: str | None  # None once it is no longer offered.
    person: str | None  # The column of people's IDs, or None if each record is a unit of privacy.
    header: list[str] | None  # The columns' names, for a table whose file has no header.
    epsilon: float
    delta: float
    registration: Registration | None = None  # None until its file has been examined.
    # The datasets that have some of its rows, and so share its budget.
    linked: list[str] = field(default_factory=list)
    # The datasets that look as if they had, but are about other people.
    apart: list[str] = field(default_factory=list)

    @property
    def unit(self) -> str:
        return "record" if self.person is None else "person"


class Cost(NamedTuple):
    """The Renyi divergence of one release."""

    job: float = 0.0  # At the job's order, for the job's unit.
    ledger: float = 0.0  # At the ledger's order, for one record or person.


@dataclass(frozen=True)
class Account:
    """What one accepted job may spend of a dataset's budget, and what it has spent.

    `rdp_budget`, `training` and `validation` are Renyi divergences at the job's `renyi_order`.
    `reserved`, `ledger_training` and `ledger_validation` are at `ledger_order`. An account without
    that order, as for a job that was entered by hand, takes its whole `epsilon` and `delta` off the
    lifetime budget.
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
    # Whether the validation split goes by each unit's position, under `split_key`. A job that began
    # that way must keep to it.
    split_by_place: bool = False
    renyi_order: float = 0.0
    rdp_budget: Annotated[float, Field(alias="cap")] = 0.0  # It is stored under the name "cap".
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
    last_number: int = 0  # The highest number that a secure aggregation of the job may have used.

    @property
    def spent(self) -> float:
        """The divergence that the job has spent, at the ledger's order.

        Each unit is used for training or for validation, never both, so the larger cost counts.
        """
        return max(self.ledger_training, self.ledger_validation)

    @property
    def committed(self) -> float:
        """The divergence that the job holds: until it is closed, all that it reserved."""
        return self.spent if self.closed else max(self.spent, self.reserved)

    @property
    def counts(self) -> bool:
        """Whether the job counts against the budget: it is open, or has released something."""
        return self.released or not self.closed

    def within_rdp_budget(self, part: Part, cost: Cost) -> bool:
        """Whether the job is open, and one more release would keep it within `rdp_budget`."""
        spent = self.training if part == "training" else self.validation
        return not self.closed and min(cost) >= 0 and spent + cost.job <= self.rdp_budget

    def charged(self, part: Part, cost: Cost) -> Self:
        """Return a copy of the account with the cost of one release added."""
        if part == "training":
            return dataclasses.replace(
                self,
                released=True,
                training=self.training + cost.job,
                ledger_training=self.ledger_training + cost.ledger,
            )
        return dataclasses.replace(
            self,
            released=True,
            validation=self.validation + cost.job,
            ledger_validation=self.ledger_validation + cost.ledger,
        )

    def spent_in_full(self) -> Self:
        """Return the account closed, as if it had spent all that it reserved.

        This is the safe assumption when some of its releases may have been forgotten.
        """
        if self.closed:
            return self
        return dataclasses.replace(
            self,
            closed=True,
            released=True,
            training=self.rdp_budget,
            ledger_training=self.committed,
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
