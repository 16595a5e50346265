"""What a job reports: `summary.json`, and the lines of `rounds.jsonl`."""

from typing import Literal, TypeAlias

from pydantic import BaseModel, Field

State: TypeAlias = Literal["waiting", "running", "finished", "failed", "cancelled"]
VERTICAL = "split"  # In place of an algorithm's name.
ENDED: tuple[State, ...] = ("finished", "failed", "cancelled")

# All that a results folder can hold. Whoever fetches one writes no other path.
MODEL_FILE = "model/model.safetensors"
BEST_FILE = "model/best.safetensors"
SOFT_LABELS_FILE = "model/soft-labels.safetensors"
PREPROCESSING_FILE = "model/preprocessing.json"
SUMMARY_FILE = "summary.json"
ROUNDS_FILE = "rounds.jsonl"
SCORES_FILE = "scores.csv"  # In a scoring job's folder at the label holder, and nowhere else.
RESULT_FILES = (
    MODEL_FILE,
    BEST_FILE,
    SOFT_LABELS_FILE,
    PREPROCESSING_FILE,
    SUMMARY_FILE,
    ROUNDS_FILE,
)


class Scores(BaseModel):
    """Validation metrics, None where undefined, and the standard deviation that noise gave each."""

    metrics: dict[str, float | None] = Field(default_factory=dict)
    metrics_noise: dict[str, float] = Field(default_factory=dict)

    def scores_text(self) -> str:
        return ", ".join(self._score_text(name) for name in self.metrics)

    def _score_text(self, name: str) -> str:
        value, noise = self.metrics[name], self.metrics_noise.get(name)
        if value is None:
            return f"{name} undefined"
        return f"{name} {value:.4g}" + (f" +/- {noise:.2g}" if noise else "")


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

    def line(self, rounds: int) -> str:
        dropped = ", ".join(f"{site} ({why})" for site, why in self.dropped.items())
        parts = [
            f"round {self.round}/{rounds}",
            f"{self.sites} sites" + (f", dropped {dropped}" if dropped else ""),
            "{} of {} groups".format(*self.groups) + ", skipped" * self.skipped
            if self.groups
            else "",
            f"{self.seconds:.2f} s",
            f"up {traffic_text(self.bytes_up, self.ratio_up)}, "
            f"down {traffic_text(self.bytes_down, self.ratio_down)}",
            "no DP" if self.epsilon is None else f"epsilon {epsilon_text(self.epsilon)}",
            "" if self.clip is None else f"clip {self.clip:.3g}",
            self.scores_text(),
            f"lowest {_ranked(self.contributions, 3)}" if self.contributions else "",
        ]
        return " | ".join(filter(None, parts))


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
    best_round: int | None = None
    contributions: dict[str, float] = Field(default_factory=dict)  # Where there are groups.
    suspended: list[str] = Field(default_factory=list)

    @property
    def ended(self) -> bool:
        return self.state in ENDED

    def lines(self) -> list[str]:
        stale = f" after round {self.metrics_round}" * (self.metrics_round != self.rounds)
        stale += " against randomised labels" * (self.label_epsilon is not None)
        return [
            f"{self.id}: {self.state}, {self.rounds} of {self.rounds_planned} rounds",
            *([self.detail] if self.detail else []),
            *([f"Sites: {', '.join(self.sites)}"] if self.sites else []),
            *(
                f"{site} refused ({why})"
                for site, why in self.refusals.items()
                if f"{site} refused" not in self.detail
            ),
            *([f"Shared IDs: {self.shared_ids:,}"] if self.shared_ids is not None else []),
            f"Privacy: {self.privacy_text()}; protocol {self.protocol}",
            *([f"Validation{stale}: {self.scores_text()}"] if self.metrics else []),
            *([f"Contributions: {_ranked(self.contributions)}"] if self.contributions else []),
            *([f"Suspended: {', '.join(self.suspended)}"] if self.suspended else []),
        ]

    def privacy_text(self) -> str:
        if self.label_epsilon is not None:
            return f"label epsilon {epsilon_text(self.label_epsilon)}, and no other guarantee"
        if self.epsilon is None:
            return "no differential privacy"
        return f"epsilon {epsilon_text(self.epsilon)} at delta {self.delta:g} for each {self.unit}"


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
