"""The `[training]` table of a job file."""

from typing import Annotated, Literal

from pydantic import Field

from blindsum_common.settings.toml import AnyCase, Section

MAX_ROUNDS = 100_000
MAX_LOCAL_STEPS = 1_000_000
DEFAULT_BATCH_SIZE = 32


class Training(Section):
    """How a model is trained: the rounds, the local steps, and the coordinator's optimiser."""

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
