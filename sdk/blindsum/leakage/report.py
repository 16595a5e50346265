"""What the check found: leakage.json, and the table that is printed."""

from typing import Generic, Literal, TypeVar

from pydantic import BaseModel, Field, computed_field

from blindsum_common.results.summary import epsilon_text
from blindsum_common.text import aligned

REPORT_FILE = "leakage.json"
CAVEAT = (
    "Passing proves nothing: these tests can show a leak, but a stronger one may find what they "
    "miss. The guarantee is the job's epsilon."
)
_TITLES = {
    "gradient_inversion": "Gradient inversion",
    "gradient_canaries": "Canaries in updates",
    "model_inversion": "Model inversion",
    "model_membership": "Canaries in the model",
}


class NotApplicableError(Exception):
    """A test cannot be run on this job. The message says why."""


class ReconstructionScore(BaseModel):
    """The mean cosine similarity of reconstructions to the truth, and its level by chance.

    The average input is subtracted first, so that what all examples share does not count.
    """

    similarity: float
    chance: float
    count: int  # Of examples, or of classes.

    def text(self) -> str:
        return f"similarity {self.similarity:.2f} (chance {self.chance:.2f})"


class GradientInversionScore(ReconstructionScore):
    """The result of gradient inversion: similarity, and how many examples were singled out."""

    identified: int  # How many reconstructions are nearest to their own example,
    candidates: int  # among this many.

    def text(self) -> str:
        return f"{super().text()}, {self.identified} of {self.count} identified"


class EpsilonAudit(BaseModel):
    """An empirical lower bound on epsilon, from guessing which canaries were included."""

    epsilon_bound: float
    confidence: float
    ceiling: float  # The bound if every guess had been right.
    canaries: int
    guesses: int
    correct: int
    reported_epsilon: float | None  # None without differential privacy.
    delta: float

    @property
    def exceeded(self) -> bool:
        return self.reported_epsilon is not None and self.epsilon_bound > self.reported_epsilon

    def text(self) -> str:
        bound = f"epsilon >= {int(self.epsilon_bound * 100) / 100:.2f}"
        if self.reported_epsilon is None:
            return bound
        label = "OVER reported" if self.exceeded else "reported"
        return f"{bound} ({label} {epsilon_text(self.reported_epsilon)})"


Finding = TypeVar("Finding", bound=ReconstructionScore | EpsilonAudit)


class OffAndOn(BaseModel, Generic[Finding]):
    """One test's findings with the job's protections off, and with the job as written."""

    off: Finding
    on: Finding


class Report(BaseModel):
    """The findings of all leakage tests: the contents of `leakage.json`."""

    version: Literal[1] = 1
    job: str
    protected: bool  # Whether the job as written has differential privacy.
    gradient_inversion: OffAndOn[GradientInversionScore] | None = None
    gradient_canaries: OffAndOn[EpsilonAudit] | None = None
    model_inversion: OffAndOn[ReconstructionScore] | None = None
    model_membership: OffAndOn[EpsilonAudit] | None = None
    not_applicable: dict[str, str] = Field(default_factory=dict)  # Why, by test.
    pictures: list[str] = Field(default_factory=list)
    caveat: str = CAVEAT

    @computed_field  # type: ignore[prop-decorator]
    @property
    def exceeded(self) -> bool:
        """Whether a lower bound on epsilon is above the epsilon that the job reports."""
        return any(audit.exceeded for audit in self._audits().values())

    def lines(self) -> list[str]:
        found = {title: pair for key, title in _TITLES.items() if (pair := getattr(self, key))}
        rows = [[title, pair.off.text(), pair.on.text()] for title, pair in found.items()]
        heading = ["Test", "Protections off", "The job as written"]
        lines = [*aligned([heading, *rows]), ""] if rows else []
        lines += [f"{_TITLES[k]} does not apply: {why}." for k, why in self.not_applicable.items()]
        if not rows:
            return [*lines, "Nothing was tested."]
        for title, audit in self._audits().items():
            weak = audit.reported_epsilon is not None and audit.ceiling <= audit.reported_epsilon
            caveat = ", so this test could not have failed" if weak else ""
            lines.append(
                f"{title}: a lower bound at {audit.confidence:.0%} confidence. {audit.canaries:,} "
                f"canaries can show at most {audit.ceiling:.2f} for the job as written{caveat}."
            )
        if self.model_inversion:
            lines.append("Model inversion finds a class's average, which DP does not try to hide.")
        if not self.protected:
            lines.append("This job has no differential privacy, so there is no epsilon to test.")
        if self.pictures:
            lines.append(f"Pictures, made from your own data: {', '.join(self.pictures)}.")
        return [*lines, self.caveat] if self.protected else lines

    def _audits(self) -> dict[str, EpsilonAudit]:
        pairs = {key: getattr(self, key) for key in ("gradient_canaries", "model_membership")}
        return {_TITLES[key]: pair.on for key, pair in pairs.items() if pair}
