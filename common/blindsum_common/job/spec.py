"""What a job file may say, its defaults, and which settings cannot go together."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Discriminator,
    Field,
    Tag,
    model_validator,
)

from blindsum_common.job.defaults import task_kind, with_defaults
from blindsum_common.job.pairings import settings_problem
from blindsum_common.settings.aggregation import MAX_MEMBERS, MAX_SITES, Aggregation
from blindsum_common.settings.compression import FULL_WIDTH, Compression
from blindsum_common.settings.toml import AnyCase, Name, Section
from blindsum_common.tabular.histograms import histogram_sizes
from blindsum_common.tasks.python import PythonTask
from blindsum_common.tasks.table import TableTask, match_key
from blindsum_common.tasks.vertical import VerticalTask, vertical_problem
from blindsum_common.tasks.yolo import YoloTask, yolo_problem

MAX_ROUNDS = 100_000
MAX_LOCAL_STEPS = 1_000_000
MIN_CLIP, MAX_CLIP = 1e-6, 1e6
LEAST_PRIVATE_TIMEOUT = 600.0


def _one_line(text: str) -> str:
    if not text.isprintable():
        raise ValueError("use one line of plain text")
    return text


class Training(Section):
    algorithm: Annotated[Literal["fedsgd", "fedavg", "fedprox"], AnyCase]
    rounds: int = Field(ge=1, le=MAX_ROUNDS)
    participation: float = Field(1.0, gt=0, le=1)
    over_selection: float = Field(0.0, ge=0, le=1)
    validation: float = Field(0.2, ge=0, le=0.9)
    evaluate_every: int | None = Field(None, ge=1)
    select: str = "loss"
    patience: int | None = Field(None, ge=1)
    timeout: float = Field(3600.0, gt=0, le=7 * 86400)

    local_epochs: float = Field(1.0, gt=0, le=10_000)
    local_steps: int | None = Field(None, ge=1, le=MAX_LOCAL_STEPS)
    batch_size: int | None = Field(None, ge=1, le=10**9)
    learning_rate: float = Field(0.1, gt=0)
    mu: float = Field(0.01, ge=0)
    round_seconds: float | None = Field(None, gt=0, le=7 * 86400)
    keep_local: list[str] = Field(default_factory=list)
    keep_optimizer_state: bool = False
    loader_workers: int = Field(0, ge=0, le=32)

    server_optimizer: Annotated[Literal["sgd", "momentum", "adam", "yogi"], AnyCase]
    server_learning_rate: float = Field(gt=0)
    server_momentum: float = Field(0.9, ge=0, lt=1)
    average: float = Field(ge=0, le=1)

    @property
    def selected(self) -> float:
        """The share of sites that a round asks, of which the slowest may not be waited for."""
        return min(self.participation * (1 + self.over_selection), 1.0)

    @property
    def is_local(self) -> bool:
        """Whether sites take steps of their own, rather than send one gradient."""
        return self.algorithm != "fedsgd"


class Privacy(Section):
    unit: Annotated[Literal["record", "person", "site", "none"], AnyCase]
    person: str | None = Field(None, min_length=1)
    epsilon: float | None = Field(None, ge=0.05, le=10_000)
    noise_multiplier: float | None = Field(None, ge=0.01, le=10_000)
    delta: float = Field(1e-5, ge=1e-15, le=0.01)
    clip: float | None = Field(None, ge=MIN_CLIP, le=MAX_CLIP)
    clip_quantile: float | None = Field(None, gt=0, lt=1)
    sample_rate: float | None = Field(None, ge=1e-6, le=1)
    rows_per_person: int = Field(8, ge=1, le=1024)
    noise_mode: Annotated[Literal["shared", "full"], AnyCase] = "shared"
    label_epsilon: float | None = Field(None, ge=0.05, le=20)
    colluders: int = Field(1, ge=0, le=MAX_SITES - 1)

    @property
    def enabled(self) -> bool:
        return self.unit != "none"

    @property
    def per_example(self) -> bool:
        """Whether gradients are clipped for each record or person, in the worker."""
        return self.unit in ("record", "person")


class Job(Section):
    name: Annotated[str, Field(min_length=1, max_length=100), AfterValidator(_one_line)]
    dataset: Name
    sites: list[Name] | None = Field(None, max_length=MAX_MEMBERS)
    all_sites: bool = False
    fetchers: list[Name] | None = Field(None, max_length=MAX_MEMBERS)
    wait: float = Field(60.0, ge=0, le=365 * 86400)
    assess: Annotated[Literal["first", "only", "never"], AnyCase] = "first"
    seed: int = Field(0, ge=0, lt=2**63)
    task: Annotated[
        Annotated[TableTask, Tag("<table>")]
        | Annotated[PythonTask, Tag("<python>")]
        | Annotated[YoloTask, Tag("<yolo>")]
        | Annotated[VerticalTask, Tag("<vertical>")],
        Discriminator(
            task_kind,
            custom_error_type="kind",
            custom_error_message="kind should be 'table', 'python', 'yolo' or 'vertical'",
        ),
    ]
    training: Training
    privacy: Privacy
    aggregation: Aggregation = Aggregation()
    compression: Compression = Compression()

    @model_validator(mode="before")
    @classmethod
    def _fill_defaults(cls, raw: Any) -> Any:
        return with_defaults(raw)

    @model_validator(mode="after")
    def _check(self) -> Self:
        problem = self.vertical and vertical_problem(self, self.vertical)
        problem = problem or yolo_problem(self)
        problem = problem or self._privacy_problem() or self._training_problem()
        if problem := problem or self._sites_problem() or settings_problem(self):
            raise ValueError(problem)
        return self

    def _privacy_problem(self) -> str | None:
        privacy, training = self.privacy, self.training
        if privacy.label_epsilon is not None and not self.vertical:
            return 'privacy.label_epsilon is for task.kind = "vertical". Use privacy.epsilon'
        if not privacy.enabled:
            return None
        if (privacy.epsilon is None) == (privacy.noise_multiplier is None):
            return "give privacy.epsilon or privacy.noise_multiplier, not both"
        if privacy.clip is None:
            return "differential privacy needs privacy.clip"
        if privacy.clip_quantile is not None and privacy.unit != "site":
            return 'privacy.clip_quantile needs privacy.unit = "site"; or remove it'
        if privacy.per_example and privacy.sample_rate is None:
            if not training.is_local:
                return "fedsgd needs privacy.sample_rate"
            if privacy.noise_multiplier is not None:
                return (
                    "with training.batch_size, the epsilon of privacy.noise_multiplier would "
                    "depend on each site's size and could not be stated in advance. Give "
                    "privacy.sample_rate in place of batch_size, or epsilon in place of "
                    "noise_multiplier"
                )
        if (
            privacy.person is not None
            and isinstance(self.task, TableTask)
            and match_key(privacy.person) in map(match_key, [self.task.target, *self.task.columns])
        ):
            return f"privacy.person names {privacy.person!r}, so remove that column from [task]"
        return None

    def _training_problem(self) -> str | None:
        training = self.training
        if not (self.trains or self.assesses):
            return "only a table, or a Python task with [task.histograms], can be assessed"
        if not self.trains and self.privacy.enabled and self.privacy.epsilon is None:
            return "an assessment takes privacy.epsilon, in place of noise_multiplier"
        if training.select not in self.metric_names:
            return (
                f"training.select = {training.select!r} is not a metric of this job. "
                f"Use one of: {', '.join(self.metric_names)}"
            )
        if training.patience is not None and not training.validation:
            return "training.patience needs training.validation above 0"
        if training.keep_local and not training.is_local:
            return 'training.keep_local needs local steps: set training.algorithm = "fedavg"'
        if training.keep_local and isinstance(self.task, TableTask):
            return 'training.keep_local needs task.kind = "python"; or remove it'
        if training.round_seconds is not None and training.algorithm != "fedprox":
            return 'training.round_seconds allows partial work: set training.algorithm = "fedprox"'
        return None

    def _sites_problem(self) -> str | None:
        aggregation = self.aggregation
        if self.masked and (size := aggregation.group_size) and size < self.min_sites:
            return (
                f"aggregation.group_size is {size}, but a hidden sum needs {self.min_sites} sites "
                "(aggregation.min_sites, and more than privacy.colluders). Raise it, or set "
                'aggregation.protocol = "none" for rules on single updates'
            )
        if aggregation.suspend_after and not aggregation.grouped:
            return "aggregation.suspend_after needs scores: set aggregation.rule or group_size"
        if self.sites is None:
            return None
        if len(set(self.sites)) < len(self.sites):
            return "sites names a site twice; remove one"
        if len(self.sites) < self.min_sites:
            return (
                f"sites names {len(self.sites)}, but a sum needs {self.min_sites} "
                "(aggregation.min_sites, and more than privacy.colluders). Name more sites"
            )
        return self.too_few_for_groups(len(self.sites))

    def too_few_for_groups(self, sites: int) -> str | None:
        """Why this many sites cannot form the job's groups, and what would do."""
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

    @property
    def trains(self) -> bool:
        return self.assess != "only"

    @property
    def assesses(self) -> bool:
        return self.assess != "never" and bool(histogram_sizes(self))

    @property
    def vertical(self) -> VerticalTask | None:
        return self.task if isinstance(self.task, VerticalTask) else None

    @property
    def code(self) -> PythonTask | None:
        """What sites must approve before it runs."""
        if isinstance(self.task, VerticalTask):
            return self.task.code
        return self.task if isinstance(self.task, PythonTask) else None

    @property
    def group_size(self) -> int:
        """The fewest sites in a group, where there are groups."""
        return self.aggregation.group_size or (self.min_sites if self.masked else 1)

    def cohort_size(self, sites: int) -> int:
        """How many of so many sites a round of training asks."""
        return max(math.floor(sites * self.training.selected + 1e-9), self.quorum)

    def group_count(self, cohort: int) -> int:
        """Into how many sums a cohort is cut: for a rule, or to bound each site's cost."""
        if self.aggregation.grouped:
            return cohort // self.group_size
        return max(
            min(math.ceil(cohort / self.aggregation.max_roster), cohort // self.min_sites), 1
        )

    @property
    def quorum(self) -> int:
        """The fewest sites with which a round can run."""
        groups = self.aggregation.least_groups if self.aggregation.grouped else 0
        return max(self.min_sites, groups * self.group_size)

    @property
    def quorum_with_spares(self) -> int:
        """With this many, `tolerate` bad sites cannot spoil so many groups that a round is lost."""
        return self.quorum + self.aggregation.grouped * self.aggregation.tolerate * self.group_size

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
        """Whether the sites of a sum add one noise between them, rather than one each."""
        unopenable = self.aggregation.protocol in ("masking", "sharing")
        return self.privacy.enabled and unopenable and self.privacy.noise_mode == "shared"

    @property
    def pads_work(self) -> bool:
        """Whether a site's work follows from its declared size, so that its time tells nothing."""
        return self.privacy.per_example and isinstance(self.task, TableTask)

    @property
    def timeout(self) -> float:
        """The seconds that a site has for one sum. No short limit may turn on a private row."""
        protected = self.privacy.enabled and not self.code
        return max(self.training.timeout, LEAST_PRIVATE_TIMEOUT * protected)

    @property
    def noises_locally(self) -> bool:
        """Whether training is DP-SGD in the worker, whose result needs no further noise."""
        return self.privacy.per_example and self.training.is_local

    @property
    def own_topk(self) -> bool:
        """Whether each site picks its own largest values. Masks and rules need the same places."""
        return self.compression.method == "topk" and not (self.masked or self.aggregation.grouped)

    @property
    def projects(self) -> bool:
        """Whether all sites apply one projection, which the coordinator picks for each round."""
        return self.compression.method in ("topk", "lowrank") and not self.own_topk

    @property
    def rotates(self) -> bool:
        """Whether updates are rotated at random, which gives all their values one scale."""
        narrow = self.compression.width < FULL_WIDTH
        return narrow and self.compression.method != "sign" and not self.own_topk

    @property
    def rounds_per_site(self) -> int:
        """The public limit on one site's rounds, to which noise is calibrated."""
        return max(1, math.ceil(self.training.rounds * self.training.selected - 1e-9))

    @property
    def evaluation_rounds(self) -> range:
        """The rounds that an interim evaluation follows. The final one comes on top."""
        training = self.training
        if not training.validation:
            return range(0)
        # Each costs budget, or under `submodel` a download of the whole model.
        dear = self.privacy.enabled or self.compression.method == "submodel"
        every = training.evaluate_every or math.ceil(training.rounds / (5 if dear else 20))
        return range(every, training.rounds, every)

    @property
    def metric_names(self) -> list[str]:
        if isinstance(self.task, PythonTask | YoloTask):
            return list(dict.fromkeys(["loss", *self.task.metrics]))
        if self.task.classes is None:
            return ["loss", "rmse"]
        return ["loss", "accuracy", "auc"] if len(self.task.classes) == 2 else ["loss", "accuracy"]


def default_job(epsilon: float = 3.0) -> Job:
    """A table job with the default settings, for figures that should not depend on any one job."""
    task = {"target": "y", "classes": [0, 1], "columns": {"x": {"min": 0, "max": 1}}}
    settings = {"name": "default", "dataset": "any", "task": task, "privacy": {"epsilon": epsilon}}
    return Job.model_validate(settings)
