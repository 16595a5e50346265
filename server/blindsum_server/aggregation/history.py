"""What a job's earlier sums have taught the coordinator, which its later ones start from."""

from pydantic import BaseModel, Field


class SumHistory(BaseModel):
    """The collector's part of a checkpoint. Only the collector changes it."""

    last_number: int = 0
    # For sums without noise: the largest value that each segment holds, by query.
    ranges: dict[str, list[float]] = Field(default_factory=dict)
    expected_norm: float = 0.0  # Of the next total of model updates, for a narrow ring.
    rounds_done: dict[str, int] = Field(default_factory=dict)  # By site.
    lost_runs: int = 0  # Attempts that sites may have paid for, and that gave no total.
