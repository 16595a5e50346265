"""The settings that all jobs have, and the interface by which each kind of task adds its own."""

import math
import unicodedata
from typing import Annotated, Any, ClassVar, Literal, Protocol, TypeAlias

from pydantic import AfterValidator, Field, JsonValue

from blindsum_common.settings.aggregation import MAX_MEMBERS, Aggregation
from blindsum_common.settings.columns import Schema
from blindsum_common.settings.compression import Compression
from blindsum_common.settings.data import NO_DATA, Data, data_of, with_data
from blindsum_common.settings.privacy import Privacy
from blindsum_common.settings.toml import AnyCase, Name, Section, is_unset
from blindsum_common.settings.training import Training

LEAST_PRIVATE_TIMEOUT = 600.0
MAX_PURPOSE = 1000

# What computes at a site: NumPy on a table, torch on any dataset, or a party to split learning.
ExecutorName: TypeAlias = Literal["tabular", "pytorch", "split"]


class Code(Protocol):
    """The Python code that a job brings, which sites must approve before it runs."""

    @property
    def entry(self) -> str: ...
    @property
    def entry_file(self) -> str: ...
    @property
    def entry_class(self) -> str: ...
    @property
    def files(self) -> list[str]: ...
    @property
    def options(self) -> dict[str, JsonValue]: ...


class TaskSection(Section):
    """The `[task]` table of a job file. Each kind of task is a subclass."""

    executor: ClassVar[ExecutorName]
    has_model: ClassVar[bool] = True

    @classmethod
    def defaults(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """Fill this kind's defaults into a job file that has not been validated yet."""
        return raw

    def problem(self, job: "JobSettings") -> str | None:
        """Say why this task cannot go with the job's other settings, and what would do."""
        return None

    def schema_at(self, site: str) -> Schema | None:
        """The task's columns at a site, or None if it has its own way to read data.

        Some may be derived, so rows are read by the job's `schema_at` and not by this.
        """
        return None

    @property
    def shows_sites(self) -> bool:
        """Whether each site has places of its own in a sum, which then shows its own figures."""
        return False

    def separates_sites(self, job: "JobSettings") -> bool:
        """Whether part of a sum may be one site's alone, however many sites are in it."""
        return self.shows_sites

    @property
    def id_columns(self) -> list[str]:
        """The columns by which rows are matched across sites."""
        return []

    @property
    def code(self) -> Code | None:
        return None

    @property
    def metric_names(self) -> list[str]:
        """The validation metrics that the job reports."""
        return ["loss"]


def _one_line(text: str) -> str:
    if not text.isprintable():
        raise ValueError("use one line of plain text")
    return text


def _paragraph(text: str | None) -> str | None:
    """Join the lines of a text. One that is blank counts as absent."""
    joined = " ".join((text or "").split())
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in joined):
        raise ValueError("use plain text, without control characters")
    if len(joined) > MAX_PURPOSE:
        raise ValueError(f"is over the limit of {MAX_PURPOSE:,} characters; shorten it")
    return joined or None


class JobSettings(Section):
    """A job file's keys, and the numbers that follow from them. `Job` reads and checks one."""

    name: Annotated[str, Field(min_length=1, max_length=100), AfterValidator(_one_line)]
    purpose: Annotated[str | None, AfterValidator(_paragraph)] = Field(None, exclude_if=is_unset)
    dataset: Name
    sites: list[Name] | None = Field(None, max_length=MAX_MEMBERS)
    all_sites: bool = False
    fetchers: list[Name] | None = Field(None, max_length=MAX_MEMBERS)
    wait: float = Field(60.0, ge=0, le=365 * 86400)
    assess: Annotated[Literal["first", "only", "never"], AnyCase] = "first"
    seed: int = Field(0, ge=0, lt=2**63)
    data: Data = Field(NO_DATA, exclude_if=lambda data: data.is_empty)
    task: TaskSection
    training: Training
    privacy: Privacy
    aggregation: Aggregation = Aggregation()
    compression: Compression = Compression()

    def schema_at(self, site: str) -> Schema | None:
        """What to read a site's table by: the task's columns, with the job's `[data]`."""
        schema = self.task.schema_at(site)
        return None if schema is None else with_data(schema, self.data)

    @property
    def filters_rows(self) -> bool:
        """Whether the job is about a cohort, of which a site may have no rows."""
        schema = self.schema_at("")
        return schema is not None and data_of(schema).where is not None

    @property
    def trains(self) -> bool:
        return self.task.has_model and self.assess != "only"

    @property
    def code(self) -> Code | None:
        return self.task.code

    @property
    def group_size(self) -> int:
        """The fewest sites in a group, where there are groups."""
        return self.aggregation.group_size or (self.min_sites if self.masked else 1)

    def cohort_size(self, sites: int) -> int:
        """How many sites a round of training asks, out of `sites`."""
        return max(math.floor(sites * self.training.selected + 1e-9), self.quorum)

    def group_count(self, cohort: int) -> int:
        """Into how many sums a cohort is cut: for a rule, or to bound each site's cost."""
        if self.aggregation.grouped:
            return cohort // self.group_size
        return max(
            min(math.ceil(cohort / self.aggregation.max_roster), cohort // self.min_sites), 1
        )

    def roster_size(self, enrolled: int = 0) -> int:
        """The sites in one sum of training, if all that are named, or else enrolled, take part."""
        if self.aggregation.grouped:
            return self.group_size
        cohort = self.cohort_size(len(self.sites) if self.sites else enrolled)
        return cohort // self.group_count(cohort)

    @property
    def quorum(self) -> int:
        """The fewest sites with which a round can run."""
        groups = self.aggregation.least_groups if self.aggregation.grouped else 0
        return max(self.min_sites, groups * self.group_size)

    @property
    def quorum_with_spares(self) -> int:
        """The fewest sites among which `tolerate` bad ones cannot make a round be skipped."""
        if not self.aggregation.grouped:
            return self.quorum
        return self.quorum + self.aggregation.tolerate * self.group_size

    @property
    def masked(self) -> bool:
        """Whether a site's own vector is hidden from the coordinator, by any protocol."""
        return self.aggregation.protocol != "none"

    @property
    def min_sites(self) -> int:
        """The fewest sites with which a sum can be opened."""
        return max(self.aggregation.min_sites, self.privacy.colluders + 1 if self.masked else 1)

    @property
    def shares_noise(self) -> bool:
        """Whether the sites of some sum may add one noise between them, rather than one each."""
        return self.shares_noise_among(len(self.sites) if self.sites else MAX_MEMBERS)

    def shares_noise_among(self, sites: int) -> bool:
        """Whether a sum of this many sites shares its noise.

        Two sites never do, since each can subtract its own part from the total.
        """
        unopenable = self.aggregation.protocol in ("masking", "sharing")
        is_asked = self.privacy.enabled and self.privacy.noise_mode == "shared"
        return is_asked and unopenable and sites > 2

    @property
    def allows_two_sites(self) -> bool:
        """Whether a hidden sum may have only two sites in it."""
        return self.masked and self.min_sites <= 2 and self.task.executor != "split"

    def advice_for(self, sites: int) -> str:
        """Return sentences on how two sites can run this job, to follow a refusal of so few.

        The result is empty for any other number, and where no setting would help.
        """
        if sites != 2 or self.min_sites <= 2:
            return ""
        if self.aggregation.grouped or self.task.executor == "split":
            return ""
        colluders = " and privacy.colluders=1" if self.masked and self.privacy.colluders > 1 else ""
        effect = "adds the whole noise" if self.privacy.enabled else "can work out the other's part"
        return (
            f". For a study of two sites, set aggregation.min_sites=2{colluders} in the job, and "
            f"have both administrators set min_sites = 2 in policy.toml. Each site then {effect}"
        )

    @property
    def pads_work(self) -> bool:
        """Whether a site's work follows from its declared size, so that its time tells nothing."""
        return self.privacy.per_example and self.task.executor == "tabular"

    @property
    def timeout(self) -> float:
        """The seconds that a site has for one sum. No short limit may turn on a private row."""
        if self.privacy.enabled and not self.code:
            return max(self.training.timeout, LEAST_PRIVATE_TIMEOUT)
        return self.training.timeout

    @property
    def noises_locally(self) -> bool:
        """Whether training is DP-SGD in the worker, whose result needs no further noise."""
        return self.privacy.per_example and self.training.is_local

    @property
    def rounds_per_site(self) -> int:
        """The public limit on one site's rounds."""
        return max(1, math.ceil(self.training.rounds * self.training.selected - 1e-9))

    @property
    def spare_rounds(self) -> int:
        """The rounds that the budget holds on top, for sums that fail once they are paid for.

        It gives 1 for 4 rounds, 3 for 30, and 9 for 300, where they add under 2% to the noise.
        """
        return math.isqrt((self.rounds_per_site - 1) // 3) if self.privacy.enabled else 0

    def too_few_for_groups(self, sites: int) -> str | None:
        """Say why this many sites cannot form the job's groups, and what would do."""
        given = self.aggregation
        if not given.grouped or sites >= self.quorum:
            return None
        remedies = [f"Use {self.quorum} sites"]
        extra = given.least_groups - 2 * given.tolerate
        if given.rule != "mean" and (fewer := (sites // self.group_size - extra) // 2) > 0:
            remedies.append(f"set aggregation.tolerate = {fewer}")
        if self.masked:
            remedies.append(
                f'set aggregation.protocol = "none", which needs {given.least_groups} sites, and '
                "their consent to show single updates with full noise"
            )
        return (
            f"{given.rule} with tolerate = {given.tolerate} needs {given.least_groups} groups of "
            f"{self.group_size}, and there are {sites} sites. {'; or '.join(remedies)}"
        )
