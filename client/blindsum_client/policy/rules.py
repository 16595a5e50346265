"""What a site's administrator allows, and which of its rules a job would break."""

import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from blindsum_client.policy.ranks import Ranks
from blindsum_common.compression.methods import compressor_for
from blindsum_common.errors import BlindsumError
from blindsum_common.job.spec import Job
from blindsum_common.settings.aggregation import DEFAULT_ROSTER
from blindsum_common.settings.toml import Section, read_toml, validate
from blindsum_common.tabular.reading.cells import cell_key
from blindsum_common.tasks.vertical import VerticalTask

# Above this epsilon, randomised response changes fewer than one of two classes' labels in 150.
_NEARLY_EXACT = 5.0

DEFAULT_POLICY = """\
# What this site accepts. It is read afresh for each job. The values below are the safe ones.
version = 1

# No hidden sum may be opened with fewer sites than this in it. That goes for groups too.
# Set 2 to join a study of two sites. Each can then subtract its own part from a total, so this site
# adds the whole noise. In a job without differential privacy, the other sees its exact figures.
min_sites = 3

# A job must hold against the coordinator joined by at least this many sites.
min_colluders = 1

# Count any site that the coordinator names as confirmed, as a fleet of devices must. The guarantee
# then fails if the coordinator invents sites. Otherwise this site adds the whole noise itself, and
# joins no vertical job, until you confirm its peers with `blindsum client trust`.
trust_coordinator = false

# The most that one job may take from a dataset's lifetime budget.
max_job_epsilon = 10.0

# Serve only these analysts. By default, all that the coordinator has enrolled.
# analysts = ["study-lead"]

# Hold every job for `blindsum client approve`. Jobs that bring code are always held.
approve_every_job = false

# Accept jobs that protect whole sites rather than records or persons. They cost more budget, and
# the time that this site takes, which shows its size, is outside their guarantee.
allow_site_unit = false

# Accept jobs without differential privacy at a dataset's own unit. Totals can then reveal rows,
# and the dataset's ledger says "no guarantee" for ever.
allow_no_privacy = false

# Accept jobs in which the coordinator sees this site's own update, with its noise but no mask.
# That includes figures for each site, in a job without differential privacy.
allow_unmasked = false

# Accept homomorphic sums. A coordinator that cheats, or is joined by one site, can then see this
# site's own update, with its noise.
allow_homomorphic = false

# Accept groups, a max_roster under 100, or the compression methods topk and lowrank, in masked jobs
# without differential privacy. Groups change in each round, and those methods carry part of an
# update into later sums, so a coordinator can combine totals to estimate this site's own update.
allow_regrouping = false

# Accept vertical jobs, among confirmed partners, once you have approved each. They learn which
# IDs they share with this site, and exchange embeddings and gradients with it. No guarantee covers
# that, and the ledger says so for ever.
allow_vertical = false

# Hold the labels of a vertical job whose privacy.label_epsilon is absent, or above 5. The other
# parties can then read each shared person's label from the gradients.
allow_exact_labels = false

# A vertical job trains only if all its parties share at least this many IDs. The label holder
# learns which of its IDs this site has only if the two of them share so many.
min_overlap = 100

# Accept only vertical jobs that use this column as their target and in no other way, and that
# randomise it with at most this epsilon. Without the column, a job could list it as a feature.
# label_column = "default"
# max_label_epsilon = 3.0

# Refuse at once a Python task that fails on every example tried, however few there are. No
# guarantee covers that refusal. Otherwise a large site says so, and a small one only logs it.
allow_exact_failures = false

# What other members see in `blindsum sites`.
show_datasets = true
show_budgets = true

# Take part only in these hours, by this machine's clock, and in at most so many rounds of training
# in any 24 hours, over all jobs. Neither holds for vertical jobs.
# hours = ["22:00-06:00"]
# max_rounds_a_day = 50

# Who runs this site, and where, for the reports that data-protection officers read.
# organisation = "Example Hospital"
# country = "CH"

# This site's training speed, for private jobs in which slow sites take fewer steps. It is
# declared, because a measured speed would depend on the data.
# examples_per_second = 500.0

# Where Python and YOLO tasks train: "cpu", "cuda", or a numbered GPU such as "cuda:1". The daemon
# does not start if a GPU named here fails. "auto" takes the first GPU if it works, or else the CPU.
device = "auto"

# Train Python tasks in several processes, one for each GPU. Keep this table last in the file.
# [ranks]
# local = 2
"""


class RefusalError(BlindsumError):
    """A site will not do something, because of a rule.

    The rule and the message go to the submitter, so neither may depend on the rows. The `remedy`
    is for the site's own log.
    """

    def __init__(self, rule: str, message: str, remedy: str = "") -> None:
        super().__init__(message)
        self.rule = rule
        self.remedy = remedy


def _check_hours(text: str) -> str:
    clock = r"\s*([01]?[0-9]|2[0-3]|24(?=:00)):([0-5][0-9])\s*"
    if not (found := re.fullmatch(f"{clock}-{clock}", text)):
        raise ValueError('give a start and an end, as in "22:00-06:00"')
    return "{:0>2}:{}-{:0>2}:{}".format(*found.groups())


def _check_device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,2})?", text):
        raise ValueError('give "auto", "cpu", "cuda", or a numbered GPU such as "cuda:1"')
    return text


class Policy(Section):
    """A site's `policy.toml`. `DEFAULT_POLICY` explains each key."""

    version: Literal[1] = 1
    min_sites: int = Field(3, ge=1)
    min_colluders: int = Field(1, ge=0)
    trust_coordinator: bool = False
    max_job_epsilon: float = Field(10.0, gt=0)
    analysts: list[str] | None = None
    approve_every_job: bool = False
    allow_site_unit: bool = False
    allow_no_privacy: bool = False
    allow_unmasked: bool = False
    allow_homomorphic: bool = False
    allow_regrouping: bool = False
    allow_vertical: bool = False
    allow_exact_labels: bool = False
    allow_exact_failures: bool = False
    min_overlap: int = Field(100, ge=2)
    label_column: str | None = None
    max_label_epsilon: float | None = Field(None, gt=0)
    show_datasets: bool = True
    show_budgets: bool = True
    hours: list[Annotated[str, AfterValidator(_check_hours)]] = Field(default_factory=list)
    max_rounds_a_day: int | None = Field(None, ge=1)
    organisation: str = Field("", max_length=200)
    country: str = Field("", max_length=60)
    examples_per_second: float | None = Field(None, gt=0, le=1e12)
    device: Annotated[str, AfterValidator(_check_device)] = "auto"
    ranks: Ranks = Ranks()

    def refusals(self, job: Job, unit: str, epsilon: float, site: str) -> list[RefusalError]:
        """The rules broken by a job that would take `epsilon` from a dataset of this unit."""
        privacy = job.privacy
        if job.vertical:
            return self._vertical_refusals(job.vertical, privacy.label_epsilon, site)
        unknown_persons = privacy.unit == "person" and unit != "person"
        regroups = job.aggregation.grouped or job.aggregation.max_roster < DEFAULT_ROSTER
        for_two = "; for a study of two sites, its administrator sets {} in policy.toml"
        if job.min_sites != 2:
            for_two = ""
        rules = [
            (
                "unit",
                unknown_persons,
                "the job protects persons, but the dataset was registered without --person",
            ),
            (
                "allow_no_privacy",
                not (protects(job, unit) or unknown_persons or self.allow_no_privacy),
                f'the dataset needs privacy.unit = "{unit}", and the job has "{privacy.unit}"'
                + ("; or else allow_no_privacy = true in policy.toml" if for_two else ""),
            ),
            (
                "allow_site_unit",
                privacy.unit == "site" and not self.allow_site_unit,
                f'the dataset needs privacy.unit = "{unit}", and the job has "site"',
            ),
            (
                "allow_unmasked",
                not job.masked and not self.allow_unmasked,
                'this site needs aggregation.protocol = "masking"',
            ),
            (
                "allow_unmasked",
                job.masked
                and job.task.separates_sites(job)
                and not (protects(job, unit) or self.allow_unmasked),
                "this site needs differential privacy in a job with figures for each site",
            ),
            (
                "allow_homomorphic",
                job.aggregation.protocol == "homomorphic" and not self.allow_homomorphic,
                'this site needs aggregation.protocol = "masking" or "sharing"',
            ),
            (
                "allow_regrouping",
                job.masked
                and (regroups or (compressor_for(job).projects and not privacy.per_example))
                and not (protects(job, unit) or self.allow_regrouping),
                "this site needs differential privacy in a job with groups or error feedback",
            ),
            (
                "min_sites",
                job.min_sites < self.min_sites,
                f"this site needs aggregation.min_sites of at least {self.min_sites}"
                + for_two.format("min_sites = 2"),
            ),
            (
                "min_colluders",
                job.masked and privacy.colluders < self.min_colluders,
                f"this site needs privacy.colluders of at least {self.min_colluders}"
                + (for_two.format("min_colluders = 1") if self.min_colluders > 1 else ""),
            ),
            (
                "max_job_epsilon",
                epsilon > self.max_job_epsilon,
                f"the job costs epsilon {epsilon:.4g}, and this site allows one job "
                f"{self.max_job_epsilon:g}",
            ),
        ]
        return [RefusalError(rule, why) for rule, broken, why in rules if broken]

    def _vertical_refusals(
        self, task: VerticalTask, label_epsilon: float | None, site: str
    ) -> list[RefusalError]:
        refusals, most = [], self.max_label_epsilon
        if not self.allow_vertical:
            refusals.append(RefusalError("allow_vertical", "this site takes no vertical jobs"))
        allowed = max(_NEARLY_EXACT, most or 0)
        exact = label_epsilon is None or label_epsilon > allowed
        if exact and site == task.label_holder and not (task.score or self.allow_exact_labels):
            why = f"this site needs privacy.label_epsilon for its labels, of at most {allowed:g}"
            refusals.append(RefusalError("allow_exact_labels", why))
        if (label := self.label_column) is not None:
            others = [task.id, *(name for it in task.parties.values() for name in it.columns)]
            if cell_key(label) != cell_key(task.target) or cell_key(label) in map(cell_key, others):
                why = f"this site needs {label!r} as the target, and as nothing else"
                refusals.append(RefusalError("label_column", why))
        if most is not None and not task.score and (label_epsilon is None or label_epsilon > most):
            why = f"this site needs privacy.label_epsilon of at most {most:g}"
            refusals.append(RefusalError("max_label_epsilon", why))
        return refusals


def protects(job: Job, unit: str) -> bool:
    """Whether the job's guarantee covers a dataset's own unit."""
    return job.privacy.unit in (unit, "site")


def load_policy(path: Path) -> Policy:
    return validate(Policy, read_toml(path), path)
