"""What a job reports: `summary.json`, and the lines of `rounds.jsonl`."""

from typing import Literal, TypeAlias

from pydantic import BaseModel, Field

from blindsum_common.text import listing

State: TypeAlias = Literal["waiting", "running", "finished", "failed", "cancelled"]
VERTICAL = "split"  # In place of an algorithm's name.
ENDED: tuple[State, ...] = ("finished", "failed", "cancelled")
# Beyond this, e^epsilon bounds the odds by a factor that rules out almost nothing.
MEANINGFUL_EPSILON = 10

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
        return ", ".join(f"{name} {self.score_text(name)}" for name in self.metrics)

    def score_text(self, name: str) -> str:
        if (value := self.metrics[name]) is None:
            return "withheld"
        if interval := self.metrics_interval.get(name):
            return "{} ({} to {})".format(*map(_figure, (value, *interval)))
        noise = self.metrics_noise.get(name)
        return _figure(value) + (f" (+/- {noise:.2g} from noise alone)" if noise else "")

    def withheld_lines(self) -> list[str]:
        names: dict[str, list[str]] = {}
        for name, why in self.metrics_withheld.items():
            names.setdefault(why, []).append(name)
        return [f"Withheld {', '.join(these)}: {why}." for why, these in names.items()]


class ColumnSummary(BaseModel):
    """Over the whole federation, with noise. Intervals are 95%, and cover sampling too."""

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


class Assessment(BaseModel):
    """How far a typical row's site is from the federation, in total variation, from 0 to 1."""

    label_skew: float | None
    feature_skew: float | None  # The mean over features.
    label_noise: float  # Standard deviations.
    feature_noise: float
    recommended: Literal["fedavg", "fedprox"]  # For local training.
    mu: float | None
    columns: dict[str, ColumnSummary] = Field(default_factory=dict)

    def lines(self) -> list[str]:
        skews = {
            "label": (self.label_skew, self.label_noise),
            "feature": (self.feature_skew, self.feature_noise),
        }
        measured = (
            f"{k} {v:.3f} +/- {noise:.3f}" for k, (v, noise) in skews.items() if v is not None
        )
        advice = self.recommended + (f" with mu {self.mu:g}" if self.mu else "")
        advice += ", and higher participation" * (self.mu == 0.1)
        return [
            f"Skew: {', '.join(measured)}",
            f"For local training, use {advice}. Under record or person DP, fedsgd, which does not "
            "drift, stays the better choice.",
            *(f"  {name}: {column.text()}" for name, column in self.columns.items()),
        ]


class Organisation(BaseModel):
    """As a member declared it. Nobody has checked it."""

    name: str = ""
    country: str = ""


class NoiseSharing(BaseModel):
    """Which sites could not count on their peers' noise, or did so unchecked, in any opened sum."""

    unconfirmed: list[str] = Field(default_factory=list)  # Each added the whole noise.
    trusting: list[str] = Field(default_factory=list)  # These have trust_coordinator = true.
    # The noise in the latest such total, over what it would have been with every site confirmed.
    extra_noise: float = 1.0

    def lines(self) -> list[str]:
        lines = []
        if self.unconfirmed:
            lines.append(unconfirmed_text(self.unconfirmed, self.extra_noise))
        if self.trusting:
            lines.append(
                f"Trusting the coordinator: {listing(self.trusting, 30)}. Their guarantee holds "
                "only if it invents no sites."
            )
        return lines


def unconfirmed_text(sites: list[str], extra_noise: float) -> str:
    return (
        f"Unconfirmed: {listing(sites, 30)}. A site that has not confirmed all its peers adds the "
        f"whole noise itself. The guarantee is the same, and totals have {extra_noise:.2f} times "
        "the noise. Its administrator confirms with `blindsum client trust DIR`."
    )


class RoundRecord(Scores):
    round: int
    seconds: float  # Since the previous round closed.
    sites: int  # How many are in the total.
    participants: list[str]
    dropped: dict[str, str]  # Why, by site.
    bytes_up: int
    bytes_down: int
    # Under compression: how many times less than float32 models that is.
    ratio_up: float | None = None
    ratio_down: float | None = None
    epsilon: float | None
    clip: float | None = None  # When it adapts.
    groups: tuple[int, int] | None = None  # How many opened, of how many.
    skipped: bool = False  # Too few did, so the model stayed as it was.
    contributions: dict[str, float] = Field(default_factory=dict)  # Each site's score so far.
    site_seconds: dict[str, float] = Field(
        default_factory=dict
    )  # From the plan to its upload's end.
    step: float | None = None  # The norm of the change in the weights.

    def line(self, rounds: int) -> str:
        dropped = listing([f"{site} ({why})" for site, why in self.dropped.items()], 5)
        parts = [
            f"round {self.round}/{rounds}",
            f"{self.sites} sites" + (f", dropped {dropped}" if dropped else ""),
            "{} of {} groups".format(*self.groups) + ", skipped" * self.skipped
            if self.groups
            else "",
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
        """A site that kept the others waiting."""
        times = sorted((seconds, site) for site, seconds in self.site_seconds.items())
        late = times and times[-1][0] > 1 + 2 * times[len(times) // 2][0]
        return ", slowest {1} ({0:.1f} s)".format(*times[-1]) if late else ""


class Summary(Scores):
    version: Literal[1] = 1
    id: str
    name: str
    submitter: str
    submitted: str
    state: State = "waiting"
    detail: str = ""  # For whom the job waits, or why it ended.
    rounds: int = 0
    rounds_planned: int
    sites: list[str] = Field(default_factory=list)  # Those whose vectors were in an opened sum.
    accepted: list[str] = Field(default_factory=list)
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
    assessment: Assessment | None = None
    warnings: dict[str, str] = Field(default_factory=dict)  # Those that hold now, by kind.
    organisations: dict[str, Organisation] = Field(default_factory=dict)  # By site.
    site_protocol: int = 1  # The version under which the job was submitted.
    noise_sharing: NoiseSharing | None = None  # None until a sum with shared noise has opened.

    @property
    def ended(self) -> bool:
        return self.state in ENDED

    @property
    def kept_round(self) -> int | None:
        """The earlier round whose model is stored. Some stored summaries have no `peak_round`."""
        return self.peak_round or self.best_round

    def lines(self) -> list[str]:
        stale = f" after round {self.metrics_round}" * (self.metrics_round != self.rounds)
        stale += " against randomised labels" * (self.label_epsilon is not None)
        stale += ", with 95% intervals" * bool(self.metrics_interval)
        return [
            f"{self.id}: {self.state}, {self.rounds} of {self.rounds_planned} rounds",
            *([self.detail] if self.detail else []),
            *([f"Sites: {listing(self.sites, 30)}"] if self.sites else []),
            *(
                f"{site} refused ({why})"
                for site, why in self.refusals.items()
                if f"{site} refused" not in self.detail
            ),
            *([f"Shared IDs: {self.shared_ids:,}"] if self.shared_ids is not None else []),
            f"Privacy: {self.privacy_text()}; protocol {self.protocol}",
            *(self.noise_sharing.lines() if self.noise_sharing else []),
            *([f"Validation{stale}: {self.scores_text()}"] if self.metrics else []),
            *self.withheld_lines(),
            *([f"Contributions: {_ranked(self.contributions)}"] if self.contributions else []),
            *([f"Suspended: {', '.join(self.suspended)}"] if self.suspended else []),
            *(self.assessment.lines() if self.assessment else []),
            *(f"Warning: {warning}" for warning in self.warnings.values()),
        ]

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
    lowest = sorted(scores, key=scores.__getitem__)[:most]
    return ", ".join(f"{site} {scores[site]:.2f}" for site in lowest)


def epsilon_text(epsilon: float) -> str:
    """Rounded up, since a lower figure would claim more privacy than there is."""
    digits = 2 if epsilon < 100 else 1
    shown = round(epsilon, digits)
    return f"{shown + (shown < epsilon * (1 - 1e-9)) / 10**digits:.{digits}f}"


def bytes_text(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def traffic_text(count: float, ratio: float | None) -> str:
    if not ratio:
        return bytes_text(count)
    return f"{bytes_text(count)} ({max(ratio, 1 / ratio):.1f}x {'less' if ratio >= 1 else 'more'})"
