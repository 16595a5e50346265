"""What a table job keeps of the earlier model that it starts from, beside the weights."""

from typing import Literal, Self

from pydantic import BaseModel, Field, model_validator

from blindsum_common.settings.job import JobSettings
from blindsum_common.settings.toml import Name, Section

# Arithmetic on numbers far outside this range is slower, and might be so for only some rows.
_LEAST, _MOST = 1e-100, 1e100


class Scaling(BaseModel):
    """One input of the network is `(raw - centre) * scale`, kept within the limit."""

    model_config = Section.model_config

    centre: float
    scale: float


class TrainingData(BaseModel):
    """The units that one job trained on: all of a dataset at some sites, but a held-out share."""

    model_config = Section.model_config

    dataset: Name
    sites: list[Name]
    validation: float = Field(ge=0, le=1)
    # Whose coins chose that share. Each job of an earlier release had coins of its own.
    split: Literal["sites", "simulation", "earlier release"]


class Start(BaseModel):
    """An earlier model's origin and scaling.

    Nobody writes this in a job file. At submission it takes the place of the reference.
    """

    model_config = Section.model_config

    job: str = Field(pattern=r"^[a-z0-9][a-z0-9-]{0,63}$")
    # These two cover that job and any that it started from: whether all had differential privacy,
    # and the least share of units that one held out.
    private: bool
    validation: float = Field(ge=0, le=1)
    trained_on: list[TrainingData] = Field(default_factory=list)  # By each of those jobs.
    inputs: list[Scaling]
    limit: float = Field(gt=0, le=1e6)
    output_centre: list[float]
    output_scale: float = Field(gt=0)

    @model_validator(mode="after")
    def _check(self) -> Self:
        numbers = [self.limit, self.output_scale, *self.output_centre]
        numbers += [number for it in self.inputs for number in (it.centre, it.scale)]
        if not all(_LEAST <= abs(number) <= _MOST for number in numbers if number):
            raise ValueError("the scaling has numbers that no job gives; fetch the model again")
        return self

    def caveats(self, job: JobSettings) -> list[str]:
        """Return what starting from this model means for a job's guarantee and its scores."""
        found = [f"Training starts from the model of {self.job}."]
        if job.privacy.enabled and self.private:
            found.append(
                "This job's epsilon does not include that model's, which was charged when it was "
                "trained. A unit that trained both bears the sum."
            )
        elif job.privacy.enabled:
            found.append(
                "This job's epsilon does not include that model, which was trained without "
                "differential privacy: the new one can reveal the rows that trained it."
            )
        if self.validation < job.training.validation:
            found.append(
                f"It held out {self.validation:.0%} of the units and this job holds out "
                f"{job.training.validation:.0%}, so at sites that trained it the validation "
                "scores can be too good."
            )
        return found
