"""A query: one question to every site's rows, whose answers are added up privately.

The coordinator and each site derive a job's queries from the job alone. One value decides which
rows are read, what each unit is clipped to, how much noise is added and which part of the ledger
is charged, so those cannot drift apart.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from blindsum_common.arrays import Array, Floats, Indices
from blindsum_common.compression.base import Compressor
from blindsum_common.settings.privacy import Privacy

# Each unit of privacy is in one part of a site's data, and a job costs the larger of the two.
Part: TypeAlias = Literal["training", "validation"]
Split: TypeAlias = Literal["training", "validation", "all"]

# The share of the training part's budget with which a site declares its size.
COUNT_SHARE = 0.01
# The last segment under adaptive clipping: a half for an update within the norm, else minus a half.
# The gate fills it in, since that is where the update is clipped.
UNCLIPPED = "unclipped"


@dataclass(frozen=True)
class Segment:
    """A stretch of a query's vector. One unit's part in it is clipped to `l2_sensitivity`."""

    name: str
    length: int
    l2_sensitivity: float = math.inf
    share: float = 1.0  # Of 1/sigma^2. A query's segments are one mechanism, so they add up to 1.


@dataclass(frozen=True)
class Parameters:
    """The public values of one run of a query."""

    round: int = 0
    clip: float = math.inf  # For a model update.
    resolution: float = math.inf  # For a query whose bins follow its noise.
    inputs: Mapping[str, Array] = field(default_factory=dict)  # As bytes, and not to be trusted.

    site: str = ""  # The one that is computing. No shape may depend on it.

    def floats(self, name: str) -> Floats:
        """An input that holds float64 values."""
        values: Floats = self.inputs[name].view("<f8")
        return values


class Batch(NamedTuple):
    """Some rows of a table as numbers, with NaN for a cell that is missing or unknown."""

    values: Floats  # [rows, the schema's columns]: a number, or the index of a category.
    target: Floats
    unknown: Array  # [rows, the columns and then the target]: which NaNs stand for some text.


class Outer(NamedTuple):
    """For each row, the flattened outer product of two vectors, which is never written out."""

    left: Floats
    right: Floats


# The next stretch of every row's vector. A segment consists of whole blocks.
Block: TypeAlias = Floats | Outer
# Each row's vector must depend on that row and the parameters alone.
RowFunction: TypeAlias = Callable[[Batch, Parameters], Sequence[Block]]
# From the sum of a site's rows, and the number of rows of each person in it, to the site's vector.
SiteFunction: TypeAlias = Callable[[Floats, Indices, Parameters], Floats]
Shape: TypeAlias = Callable[[Parameters], Sequence[Segment]]


@dataclass(frozen=True)
class ModelUpdate:
    """What sets a model update apart from a sum of statistics.

    It travels alone, and is compressed. Sites are sampled for it, and it counts against their
    limits on rounds. Without noise from the gate it is a mean, weighted by the sites' sizes.
    """

    compressor: Compressor
    clip: float | None  # The job's own. None if nothing is clipped.
    adaptive_clip: bool  # Then the coordinator chooses the clip of each round.
    local_steps: bool  # Sites take steps of their own, and send the change in their weights.
    noised_locally: bool  # Those steps are DP-SGD, so the gate has no noise to add.


@dataclass(frozen=True)
class Query:
    """A vector that each site computes from its rows, and of which only the sum is opened."""

    name: str
    segments: Shape
    # Gives each row's vector. None if only a torch task can compute the query.
    per_row: RowFunction | None
    # For all its runs, out of the budget of its split. None takes what the other queries leave.
    budget_share: float | None = None
    runs: int = 1
    # How many of those can be paid for and lost, without costing the job its result.
    spare_runs: int = 0
    split: Split = "training"
    # Sites at which a query of all units reads only the held-out ones. They pay for all the same.
    held_out_at: frozenset[str] = frozenset()
    # Of a secret Poisson sample of units. None if that follows from each site's declared size.
    sample_rate: float | None = 1.0
    # The public arrays that the coordinator supplies, with their possible sizes in bytes.
    inputs: Mapping[str, range] = field(default_factory=dict)
    # How the rows of one person are joined, before they are clipped together.
    per_person: Literal["mean", "sum"] = "mean"
    needs_target: bool = True  # Otherwise it also reads the rows that have no usable one.
    # What rows' vectors are clipped to, if they are changed on their way to `segments`.
    row_segments: Shape | None = None
    # Clipping cannot vouch for this step: it must itself keep to the sensitivity of `segments`.
    per_site: SiteFunction | None = None
    update: ModelUpdate | None = None
    binned: bool = False  # Its shape depends on `Parameters.resolution`.
    robust: bool = False  # It is repeated until enough groups have opened for the job's rule.
    reserved: bool = False  # A site keeps its cost back from every other query.

    def parts_charged(self, privacy: Privacy) -> tuple[Part, ...]:
        """The parts of the ledger that a run is charged to: those whose units it reads.

        Under site privacy the unit is the whole site, which is in both parts of its own split.
        """
        if not privacy.per_example:
            return ("training",)
        return ("training", "validation") if self.split == "all" else (self.split,)

    def split_at(self, site: str) -> Split:
        """The units that are read at a site, which are never more than those of `split`."""
        return "validation" if self.split == "all" and site in self.held_out_at else self.split

    def noised_by_gate(self, privacy: Privacy) -> bool:
        return privacy.enabled and not (self.update and self.update.noised_locally)

    def clipped_to(self, parameters: Parameters) -> Sequence[Segment]:
        """The segments of one row's vector."""
        return (self.row_segments or self.segments)(parameters)

    def computed_length(self, parameters: Parameters) -> int:
        """The length of the vector that a worker returns, which is before any compression."""
        segments = self.clipped_to(parameters) if self.update else self.segments(parameters)
        return sum(segment.length for segment in segments)


def free_share(privacy: Privacy) -> float:
    """The share of the training part's budget that is left once a site has declared its size."""
    return 1.0 if privacy.unit == "site" else 1 - COUNT_SHARE


def fixed(*segments: Segment) -> Shape:
    """A shape that is the same in every run."""
    return lambda _: segments


def floats(count: int) -> range:
    """The size of an input that holds so many float64 values."""
    return exactly(8 * count)


def exactly(size: int) -> range:
    return range(size, size + 1)
