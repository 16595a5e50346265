"""The `[task]` table of a job of kind `yolo`, its defaults, and what it cannot be paired with."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from blindsum_common.settings.job import ExecutorName, JobSettings, TaskSection
from blindsum_common.settings.toml import AnyCase, Section
from blindsum_common.tasks.python import MetricBounds

STRIDE = 32  # Of the coarsest feature map.
# In one batch. No site approves this code, so a job may not ask for any amount of memory.
_MOST_PIXELS = 64 * 640**2

ClassName = Annotated[str, Field(min_length=1, max_length=100)]


def class_key(name: str) -> str:
    """Classes match by name, whatever its case and spacing."""
    return " ".join(name.casefold().split())


class Augment(Section):
    scale: float = Field(0.25, ge=0, le=0.9)
    translate: float = Field(0.1, ge=0, le=0.5)
    colour: float = Field(0.2, ge=0, le=0.9)
    flip_horizontal: bool = True
    flip_vertical: bool = False


class YoloTask(TaskSection):
    """Object detection by Ultralytics' YOLO, on folders in its format."""

    executor: ClassVar[ExecutorName] = "pytorch"

    kind: Annotated[Literal["yolo"], AnyCase]
    classes: list[ClassName] = Field(min_length=1, max_length=1000)
    ignore: list[ClassName] = Field(default_factory=list, max_length=1000)
    model: Annotated[Literal["yolo26n", "yolo26s", "yolo26m", "yolo26l", "yolo26x"], AnyCase] = (
        "yolo26n"
    )
    weights: str | None = None  # Read where the job is submitted, and nowhere else.
    image_size: int = Field(640, ge=2 * STRIDE, le=2048, multiple_of=STRIDE)
    augment: Augment = Augment()

    @model_validator(mode="after")
    def _check(self) -> Self:
        seen: set[str] = set()
        for name in (*self.classes, *self.ignore):
            if not (name.isprintable() and class_key(name)):
                raise ValueError(f"{name!r} cannot name a class; use one line of plain text")
            if class_key(name) in seen:
                raise ValueError(f"classes and ignore name {name!r} twice; remove one")
            seen.add(class_key(name))
        return self

    @property
    def metrics(self) -> dict[str, MetricBounds]:
        return {"loss": MetricBounds(max=30.0, better="lower"), "f1": MetricBounds()}

    @property
    def metric_names(self) -> list[str]:
        return [*self.metrics]

    @classmethod
    def defaults(cls, raw: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(training := raw.get("training", {}), dict):
            return raw
        defaults = {
            "algorithm": "fedavg",
            "batch_size": 8,
            "learning_rate": 0.002,
            "keep_optimizer_state": True,
        }
        return raw | {"training": defaults | training}

    def problem(self, job: JobSettings) -> str | None:
        if job.privacy.per_example:
            return (
                "YOLO's BatchNorm mixes the images of a batch, which rules out privacy for each "
                f'{job.privacy.unit}. Set privacy.unit = "site" or "none"; sites must consent to '
                "either in their policy"
            )
        if not job.training.is_local:
            return 'YOLO trains by local steps: set training.algorithm = "fedavg" or "fedprox"'
        if (job.training.batch_size or 1) > (most := _MOST_PIXELS // self.image_size**2):
            return f"at this task.image_size, set training.batch_size to at most {most}"
        if (method := job.compression.method) in ("submodel", "distill"):
            return f'{method} does not fit a detector. Use compression.method = "quantize"'
        return None
