"""What a job reports: `summary.json`, and the lines of `rounds.jsonl`."""

from typing import Literal, TypeAlias

from pydantic import BaseModel, Field, JsonValue

from blindsum_common.results.display import html_box, html_lines, html_table
from blindsum_common.text import listing

State: TypeAlias = Literal["waiting", "running", "finished", "failed", "cancelled"]
VERTICAL = "split"  # In place of an algorithm's name.
ENDED: tuple[State, ...] = ("finished", "failed", "cancelled")
# Beyond this, e^epsilon bounds the odds by a factor that rules out almost nothing.
MEANINGFUL_EPSILON = 10
# The kind of warning in results that lack what a missing or damaged checkpoint held.
LOST_CHECKPOINT = "checkpoint"

# Paths in a results folder.
MODEL_FILE = "model/model.safetensors"
BEST_FILE = "model/best.safetensors"
SOFT_LABELS_FILE = "model/soft-labels.safetensors"
PREPROCESSING_FILE = "model/preprocessing.json"
SUMMARY_FILE = "summary.json"
ROUNDS_FILE = "rounds.jsonl"
EVIDENCE_FILE = "evidence.json"
SCORES_FILE = "scores.csv"  # In a scoring job's folder at the label holder, and nowhere else.


class Scores(BaseModel):
    """Validation metrics. One that would mean nothing is None, and `metrics_withheld` says why."""

    metrics: dict[str, float | None] = Field(default_factory=dict)
    # 95% intervals, for sampling and privacy noise together.
    metrics_interval: dict[str, tuple[float, float]] = Field(default_factory=dict)
    # The standard deviation that privacy noise alone gave each.
    metrics_noise: dict[str, float] = Field(default_factory=dict)
    metrics_withheld: dict[str, str] = Field(default_factory=dict)

    def scores_text(self) -> str:
        """Format all the metrics on one line."""
        return ", ".join(f"{name} {self.score_text(name)}" for name in self.metrics)

    def score_text(self, name: str) -> str:
        """Format one metric, with its interval or else its noise."""
        if (value := self.metrics[name]) is None:
            return "withheld"
        if interval := self.metrics_interval.get(name):
            return "{} ({} to {})".format(*map(_figure, (value, *interval)))
        noise = self.metrics_noise.get(name)
        return _figure(value) + (f" (+/- {noise:.2g} from noise alone)" if noise else "")

    def withheld_lines(self) -> list[str]:
        """Return a sentence for each reason why metrics were withheld."""
        names: dict[str, list[str]] = {}
        for name, why in self.metrics_withheld.items():
            names.setdefault(why, []).append(name)
        return [f"Withheld {', '.join(these)}: {why}." for why, these in names.items()]


class ColumnSummary(BaseModel):
    """Noisy statistics of one column, over the whole federation.

    Intervals are 95%, and cover sampling as well as noise.
    """

    shares: dict[str, float]
    missing: float
    mean: float | None = None
    deviation: float | None = None
    shares_interval: dict[str, tuple[float, float]] = Field(default_factory=dict)
    missing_interval: tuple[float, float] | None = None
    mean_interval: tuple[float, float] | None = None

    def text(self) -> str:
        common = sorted(self.shares, key=self.shares.__getitem__, reverse=True)[:5]
        words = [
            f"{label} {_share_text(self.shares[label], self.shares_interval.get(label))}"
            for label in common
        ]
        if self.mean is not None:
            ends = " ({} to {})".format(*map(_figure, it)) if (it := self.mean_interval) else ""
            words = [f"mean {_figure(self.mean)}{ends}", f"deviation {self.deviation:.3g}"]
        return ", ".join([*words, f"missing {_share_text(self.missing, self.missing_interval)}"])


class SkewAssessment(BaseModel):
    """A measure of how much the sites' data differ, and what that means for the job.

    A skew is the total variation distance, from 0 to 1, between a typical row's site and the
    federation.
    """

    label_skew: float | None
    feature_skew: float | None  # The mean over features.
    label_noise: float  # Standard deviations.
    feature_noise: float
    recommended: Literal["fedavg", "fedprox"]  # For local training.
    mu: float | None
    # One sentence, for this job's own privacy and algorithm. Older results have none.
    advice: str = Field("", exclude_if=lambda text: not text)
    columns: dict[str, ColumnSummary] = Field(default_factory=dict)

    def lines(self) -> list[str]:
        skews = {
            "label": (self.label_skew, self.label_noise),
            "feature": (self.feature_skew, self.feature_noise),
        }
        measured = (
            f"{k} {v:.3f} +/- {noise:.3f}" for k, (v, noise) in skews.items() if v is not None
        )
        return [
            f"Skew: {', '.join(measured)}",
            *filter(None, [self.advice]),
            *(f"  {name}: {column.text()}" for name, column in self.columns.items()),
        ]


class Organisation(BaseModel):
    """A member's organisation, as the member declared it. Nobody has checked it."""

    name: str = ""
    country: str = ""


class NoiseSharing(BaseModel):
    """The sites that did not share noise with their peers, or shared it without checking them.

    It covers every sum whose total the coordinator has learnt.
    """

    unconfirmed: list[str] = Field(default_factory=list)  # Each added the whole noise.
    trusting: list[str] = Field(default_factory=list)  # These have trust_coordinator = true.
    # The most noise in any such total, as a multiple of that with every site confirmed.
    extra_noise: float = 1.0
    paired: list[str] = Field(default_factory=list)  # Those that were in a sum of only two sites.

    def lines(self) -> list[str]:
        lines = []
        if self.paired:
            lines.append(f"In sums of two sites: {listing(self.paired, 30)}. {pair_text(True)}")
        if self.unconfirmed:
            lines.append(unconfirmed_text(self.unconfirmed, self.extra_noise))
        if self.trusting:
            lines.append(
                f"Trusting the coordinator: {listing(self.trusting, 30)}. Their guarantee holds "
                "only if it invents no sites."
            )
        return lines


def pair_text(private: bool) -> str:
    """Explain what follows from a sum having only two sites, with or without DP."""
    if private:
        return (
            "Each of two sites can subtract its own part from their total, so each adds the whole "
            "noise."
        )
    return (
        "Each of two sites can subtract its own part from their total, and see the other's exactly."
    )


def unconfirmed_text(sites: list[str], extra_noise: float) -> str:
    """Explain that these sites have not confirmed their peers, and what that costs in noise."""
    return (
        f"Unconfirmed: {listing(sites, 30)}. A site that has not confirmed all its peers adds the "
        f"whole noise itself. The guarantee is the same, and totals have {extra_noise:.2f} times "
        "the noise. Its administrator confirms with `blindsum client trust DIR`."
    )


class RoundRecord(Scores):
    """The record of one finished round: a line of `rounds.jsonl`."""

    round: int
    seconds: float  # Since the previous round closed.
    sites: int  # How many are in the total.
    participants: list[str]
    dropped: dict[str, str]  # Why, by site.
    bytes_up: int
    bytes_down: int
    # Under compression: the size of float32 models, divided by the bytes sent.
    ratio_up: float | None = None
    ratio_down: float | None = None
    epsilon: float | None
    clip: float | None = None  # The clipping norm, if it is adaptive.
    groups: tuple[int, int] | None = None  # How many groups gave a total, and how many there were.
    skipped: bool = False  # Too few groups gave a total, so the model stayed as it was.
    contributions: dict[str, float] = Field(default_factory=dict)  # Each site's score so far.
    # Each site's time from the round's plan to the end of its upload.
    site_seconds: dict[str, float] = Field(default_factory=dict)
    step: float | None = None  # The norm of the change in the weights.

    def line(self, rounds: int) -> str:
        """Format the round as one line of progress, out of `rounds` planned."""
        dropped = listing([f"{site} ({why})" for site, why in self.dropped.items()], 5)
        groups = ""
        if self.groups:
            groups = "{} of {} groups".format(*self.groups)
            if self.skipped:
                groups += ", skipped"
        parts = [
            f"round {self.round}/{rounds}",
            f"{self.sites} sites" + (f", dropped {dropped}" if dropped else ""),
            groups,
            f"{self.seconds:.2f} s" + self._slowest(),
            f"up {traffic_text(self.bytes_up, self.ratio_up)}, "
            f"down {traffic_text(self.bytes_down, self.ratio_down)}",
            "no DP" if self.epsilon is None else f"epsilon {epsilon_text(self.epsilon)}",
            "" if self.clip is None else f"clip {self.clip:.3g}",
            "" if self.step is None else f"step {self.step:.2g}",
            self.scores_text(),
            f"lowest {_ranked(self.contributions, 3)}" if self.contributions else "",
        ]
        return " | ".join(filter(None, parts))

    def _slowest(self) -> str:
        """Name the slowest site if it kept the others waiting, and otherwise return ""."""
        times = sorted((seconds, site) for site, seconds in self.site_seconds.items())
        if not times:
            return ""
        longest, site = times[-1]
        median, _ = times[len(times) // 2]
        return f", slowest {site} ({longest:.1f} s)" if longest > 1 + 2 * median else ""


class Summary(Scores):
    """A job's state and results so far: the contents of `summary.json`."""

    version: Literal[1] = 1
    id: str
    name: str
    submitter: str
    submitted: str
    state: State = "waiting"
    detail: str = ""  # For whom the job waits, or why it ended.
    rounds: int = 0
    rounds_planned: int
    sites: list[str] = Field(default_factory=list)  # Those whose vectors were in any total.
    accepted: list[str] = Field(default_factory=list)
    fetchers: list[str] = Field(default_factory=list)  # Those that the job names.
    refusals: dict[str, str] = Field(default_factory=dict)
    algorithm: str
    protocol: str
    unit: str
    epsilon: float | None  # The largest at any site. None without differential privacy.
    delta: float | None
    label_epsilon: float | None = None  # Of a vertical job. It covers the labels alone.
    shared_ids: int | None = None
    noise_multiplier: float | None = None  # Of training, where all sites have the same.
    metrics_round: int | None = None  # The round whose model `metrics` describes.
    best_round: int | None = None  # The last one, unless an earlier one was clearly better.
    peak_round: int | None = None  # The one with the best score, whose model is kept meanwhile.
    contributions: dict[str, float] = Field(default_factory=dict)  # Where there are groups.
    suspended: list[str] = Field(default_factory=list)
    assessment: SkewAssessment | None = None
    # Of a job that estimates something: its main results in a few lines, and those figures that
    # have no place in its tables, by name.
    headlines: list[str] = Field(default_factory=list)
    figures: dict[str, JsonValue] = Field(default_factory=dict)
    warnings: dict[str, str] = Field(default_factory=dict)  # Those that hold now, by kind.
    organisations: dict[str, Organisation] = Field(default_factory=dict)  # By site.
    site_protocol: int = 1  # The protocol version under which the job was submitted.
    # None until a total has had shared noise, or the noise of only two sites.
    noise_sharing: NoiseSharing | None = None

    @property
    def ended(self) -> bool:
        return self.state in ENDED

    @property
    def holds_out_by_coins(self) -> bool:
        """Whether other jobs hold out the same units. At first, each job had a split of its own."""
        return self.site_protocol >= 3

    @property
    def kept_round(self) -> int | None:
        """The earlier round whose model is stored. Older summaries have no `peak_round`."""
        return self.peak_round or self.best_round

    def lines(self) -> list[str]:
        """Format the summary for a terminal."""
        lines = [f"{self.id}: {self.state}, {self.rounds} of {self.rounds_planned} rounds"]
        if self.detail:
            lines.append(self.detail)
        if self.sites:
            lines.append(f"Sites: {listing(self.sites, 30)}")
        for site, why in self.refusals.items():
            if f"{site} refused" not in self.detail:
                lines.append(f"{site} refused ({why})")
        if self.shared_ids is not None:
            lines.append(f"Shared IDs: {self.shared_ids:,}")
        lines.append(f"Privacy: {self.privacy_text()}; protocol {self.protocol}")
        if self.noise_sharing:
            lines += self.noise_sharing.lines()
        if len(self.sites) == 2 and self.epsilon is None and self.algorithm != VERTICAL:
            lines.append(pair_text(False))
        if self.metrics:
            lines.append(f"{self._validation_heading()}: {self.scores_text()}")
        lines += self.withheld_lines()
        if self.contributions:
            lines.append(f"Contributions: {_ranked(self.contributions)}")
        if self.suspended:
            lines.append(f"Suspended: {', '.join(self.suspended)}")
        lines += self.headlines
        if self.assessment:
            lines += self.assessment.lines()
        lines += [f"Warning: {warning}" for warning in self.warnings.values()]
        return lines

    def _repr_html_(self) -> str:
        """Format the summary for a notebook, with the scores as a table."""
        heading, *lines = self.model_copy(update={"metrics": {}}).lines()
        scores = [(name, self.score_text(name)) for name in self.metrics]
        table = (
            html_table(("metric", "value"), scores, self._validation_heading()) if scores else ""
        )
        return html_box(heading, html_lines(lines), table)

    def _validation_heading(self) -> str:
        heading = "Validation"
        if self.metrics_round != self.rounds:
            heading += f" after round {self.metrics_round}"
        if self.label_epsilon is not None:
            heading += " against randomised labels"
        if self.metrics_interval:
            heading += ", with 95% intervals"
        return heading

    def privacy_text(self) -> str:
        if self.label_epsilon is not None:
            return f"label epsilon {epsilon_text(self.label_epsilon)}, and no other guarantee"
        if self.epsilon is None:
            return "no differential privacy"
        return f"epsilon {epsilon_text(self.epsilon)} at delta {self.delta:g} for each {self.unit}"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"


def _share_text(share: float, interval: tuple[float, float] | None) -> str:
    return f"{share:.0%}" + (" ({:.1%} to {:.1%})".format(*interval) if interval else "")


def _ranked(scores: dict[str, float], most: int | None = None) -> str:
    """Format the sites' scores, lowest first."""
    lowest = sorted(scores, key=scores.__getitem__)[:most]
    return ", ".join(f"{site} {scores[site]:.2f}" for site in lowest)


def epsilon_text(epsilon: float) -> str:
    """Format an epsilon, rounding up, since a lower figure would overstate the privacy."""
    digits = 2 if epsilon < 100 else 1
    shown = round(epsilon, digits)
    if shown < epsilon * (1 - 1e-9):
        shown += 1 / 10**digits
    return f"{shown:.{digits}f}"


def bytes_text(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def traffic_text(count: float, ratio: float | None) -> str:
    """Format a number of bytes, with the ratio of compression if there is one."""
    if not ratio:
        return bytes_text(count)
    return f"{bytes_text(count)} ({max(ratio, 1 / ratio):.1f}x {'less' if ratio >= 1 else 'more'})"
