"""The `[task]` table of a job of kind `python`."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, JsonValue, model_validator

from blindsum_common.settings.columns import Bound
from blindsum_common.settings.job import Code, ExecutorName, TaskSection
from blindsum_common.settings.toml import AnyCase, Name, Section


class MetricBounds(Section):
    """What one example's value is clipped to under differential privacy, and which way is good."""

    min: Bound = 0.0
    max: Bound = 1.0
    better: Annotated[Literal["higher", "lower"], AnyCase] = "higher"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.max - self.min > 1e-30:
            raise ValueError(f"min ({self.min:g}) must be below max ({self.max:g})")
        return self


class PythonTask(TaskSection):
    """A PyTorch model, loss and dataset, given as a subclass of `blindsum.Task`."""

    executor: ClassVar[ExecutorName] = "pytorch"

    kind: Annotated[Literal["python"], AnyCase]
    entry: str
    files: list[str] = Field(default_factory=list)
    weights: str | None = None
    options: dict[str, JsonValue] = Field(default_factory=dict)
    metrics: dict[Name, MetricBounds] = Field(default_factory=dict, max_length=100)
    histograms: dict[Name, Annotated[int, Field(ge=2, le=1000)]] = Field(
        default_factory=dict, max_length=100
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.entry_file.endswith(".py") or not self.entry_class.isidentifier():
            raise ValueError('entry should name a file and a class, as in "task.py:MyTask"')
        return self

    @property
    def entry_file(self) -> str:
        return self.entry.rpartition(":")[0]

    @property
    def entry_class(self) -> str:
        return self.entry.rpartition(":")[2]

    @property
    def code(self) -> Code:
        return self

    @property
    def metric_names(self) -> list[str]:
        return list(dict.fromkeys(["loss", *self.metrics]))
