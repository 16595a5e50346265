"""The rows of a study's tables, and of the list of sites. Every interval is 95%."""

from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict

from blindsum.reporting.exhibits import unguarded

# A name in a results file, as the job file has it.
Label = Annotated[str, AfterValidator(unguarded)]


class Row(BaseModel):
    """A row of a `Table`."""

    model_config = ConfigDict(frozen=True)


class DescriptionRow(Row):
    """A statistic of one column in one group. A group's count has an empty column."""

    group: Label
    column: Label = ""
    statistic: Label
    value: float | None = None
    low: float | None = None
    high: float | None = None
    note: str = ""


class EstimateRow(Row):
    """A term of a regression or a Cox model, with its odds, rate or hazard ratio if it has one."""

    term: Label
    coefficient: float | None = None
    std_error: float | None = None
    low: float | None = None
    high: float | None = None
    p: float | None = None
    ratio: float | None = None
    ratio_low: float | None = None
    ratio_high: float | None = None
    note: str = ""


class CurveRow(Row):
    """A point of one group's Kaplan-Meier curve."""

    group: Label
    time: float
    survival: float | None = None
    low: float | None = None
    high: float | None = None
    at_risk: float | None = None


class EvaluationRow(Row):
    """A metric of a model in one group."""

    group: Label
    metric: Label
    threshold: float | None = None
    value: float | None = None
    low: float | None = None
    high: float | None = None
    note: str = ""


class CalibrationRow(Row):
    """A point of one group's calibration curve. The interval is that of `observed`."""

    group: Label
    rows: int
    predicted: float | None = None
    observed: float | None = None
    low: float | None = None
    high: float | None = None


class SiteDataset(Row):
    """A dataset that a site lists. Its budget is None unless the site chooses to show it."""

    name: str
    unit: str
    epsilon_left: float | None
    jobs_left: int | None


class Site(Row):
    """An enrolled site."""

    name: str
    online: bool
    fingerprint: str
    peers: str  # Whether it has confirmed them, in the words of `blindsum sites`.
    unconfirmed_peers: int | None
    trusts_coordinator: bool
    datasets: list[SiteDataset]
