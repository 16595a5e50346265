"""The `[privacy]` table of a job file."""

from typing import Annotated, Literal

from pydantic import Field

from blindsum_common.settings.aggregation import MAX_SITES
from blindsum_common.settings.toml import AnyCase, Section

MIN_CLIP, MAX_CLIP = 1e-6, 1e6


class Privacy(Section):
    """Whom differential privacy protects, and how strongly."""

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
