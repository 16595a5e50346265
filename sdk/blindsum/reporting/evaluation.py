"""An evaluation as calibration plots, and as tables of metrics by subgroup."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from pydantic import BaseModel, FiniteFloat

from blindsum.reporting import drawing
from blindsum.reporting.exhibits import (
    Cell,
    Estimated,
    Exhibit,
    Picture,
    Remark,
    Row,
    Table,
    coverage_of,
    decimals_for,
    pieces,
    reason,
    unguarded,
    units_of,
    withheld,
)
from blindsum.reporting.history import JobHistory
from blindsum_common.algorithms.studies.grouping import ALL
from blindsum_common.algorithms.validation.tables import (
    CALIBRATION_FILE,
    EVALUATION_FILE,
    EXTERNAL,
    HELD_OUT,
    MISSING,
)
from blindsum_common.algorithms.validation.task import EvaluateTask

# In the order of the tables' columns. Any other metric follows, under its own name.
_HEADINGS = {
    "count": "n",
    "auc": "AUC",
    "rmse": "RMSE",
    "mae": "MAE",
    "bias": "Bias",
    "calibration_slope": "Calibration slope",
    "calibration_intercept": "Calibration intercept",
    "observed_over_expected": "Observed / expected",
    "brier": "Brier score",
    "prevalence": "Prevalence",
    "accuracy": "Accuracy",
    "average_precision": "Average precision",
    "loss": "Log loss",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "precision": "Positive predictive value",
    "npv": "Negative predictive value",
}
_MOST_ACROSS, _MOST_PANELS = 6, 12


class _Metric(Estimated):
    group: str
    metric: str
    threshold: float | None = None


class _Point(BaseModel):
    group: str
    predicted: FiniteFloat
    observed: FiniteFloat
    low: float = -math.inf
    high: float = math.inf


_Metrics: TypeAlias = dict[tuple[str, float | None], _Metric]  # By name and threshold.


def evaluation_exhibits(history: JobHistory, task: EvaluateTask) -> Iterator[Exhibit]:
    """Yield the calibration plots, and then the tables of metrics."""
    groups: dict[str, _Metrics] = {}
    for line in history.rows(EVALUATION_FILE, _Metric):
        groups.setdefault(line.group, {})[line.metric, line.threshold] = line
    roles = [it for it in (EXTERNAL, HELD_OUT) if it in groups]
    names = {group: _name(group, task) for group in groups}
    if len(roles) == 1:  # Its figures are those of all units.
        del groups[roles[0]]
        names[ALL] = f"All ({roles[0]})"

    model = task.trained.preprocessing.task
    classes = [*model.outcome.groups]
    outcome = f"{model.target} = {classes[1]}" if len(classes) == 2 else model.target
    notes = [
        f"The small figures are 95% intervals, and cover {coverage_of(history.job)}.",
        f"n is the number of {units_of(history.job)} that were scored"
        + (", with privacy noise." if history.job.privacy.enabled else "."),
    ]
    if EXTERNAL in roles:
        notes.append("External: at sites where this dataset did not train the model.")
    if HELD_OUT in roles:
        notes.append("Held-out: kept out of training, at the sites that trained it.")
    if len(classes) <= 2:
        yield from _calibration(history, groups, names, outcome, is_share=bool(classes))
    yield from _tables(groups, names, f"Performance of the model for {outcome}", notes)


def _name(group: str, task: EvaluateTask) -> str:
    """What the report calls a group of the results, such as `external: F`."""
    if group in (ALL, EXTERNAL, HELD_OUT):
        return group.capitalize()
    role, _, label = group.partition(": ")
    if label and role in (EXTERNAL, HELD_OUT):
        return f"{role.capitalize()}, {_name(label, task)}"
    if task.shows_sites:
        return group
    return f"{task.by} missing" if group == MISSING else f"{task.by} = {unguarded(group)}"


def _tables(
    groups: Mapping[str, _Metrics], names: Mapping[str, str], title: str, notes: Sequence[str]
) -> Iterator[Table]:
    keys = [*dict.fromkeys(key for own in groups.values() for key in own)]
    order = [*_HEADINGS, *(metric for metric, _ in keys)]
    keys.sort(key=lambda key: order.index(key[0]))

    def table(title: str, own: Sequence[tuple[str, float | None]], continued: bool) -> Table:
        headings = ["Group", *(_HEADINGS.get(metric, metric) for metric, _ in own)]
        rows = [Row(names[k], _cells([it[key] for key in own])) for k, it in groups.items()]
        return Table(title, [*map(Cell, headings)], rows, () if continued else notes, continued)

    first, *others = pieces([key for key in keys if key[1] is None], _MOST_ACROSS)
    yield table(title, first, continued=False)
    for part in others:
        yield table(title, part, continued=True)
    for threshold in sorted({it for _, it in keys if it is not None}):
        part = [key for key in keys if key[1] == threshold]
        yield table(f"At a predicted risk of {threshold:g} or more", part, continued=True)


def _cells(metrics: Sequence[_Metric]) -> list[Cell]:
    """A row's cells. Neighbours that are not estimable for the same reason are joined."""
    cells: list[Cell] = []
    for it in metrics:
        if it.metric == "count":
            cell = it.count_cell()
        elif it.metric in ("rmse", "mae", "bias"):
            cell = it.cell(decimals_for(it.high - it.low))
        else:
            cell = it.cell(2 if it.metric.startswith(("calibration", "observed")) else 3)
        if cells and cell.why and cell.why == cells[-1].why:
            cell = withheld(cell.why, cells.pop().span + 1)
        cells.append(cell)
    return cells


def _calibration(
    history: JobHistory,
    groups: Mapping[str, _Metrics],
    names: Mapping[str, str],
    outcome: str,
    *,
    is_share: bool,
) -> Iterator[Exhibit]:
    points = history.rows(CALIBRATION_FILE, _Point)
    curves = {group: [it for it in points if it.group == group] for group in groups}
    lacking: dict[str, list[str]] = {}
    for group in (it for it in groups if not curves[it]):
        slope = groups[group].get(("calibration_slope", None))
        why = (slope and slope.note) or "no range of predictions has enough units"
        lacking.setdefault(reason(why), []).append(names[group])
    reasons = [f"Not estimable: {'; '.join(these)}. {why}" for why, these in lacking.items()]
    if not (panels := [(names[group], own) for group, own in curves.items() if own]):
        yield Remark("No calibration curve is estimable.", reasons)
        return
    notes = [
        f"Each point is for {units_of(history.job)} with similar predictions. Its bar is a 95% "
        f"interval, which covers {coverage_of(history.job)}.",
        "The dashed diagonal is perfect calibration.",
        *reasons,
    ]
    ends = [it for p in points for it in (p.predicted, p.observed, p.low, p.high)]
    low, high = min(filter(math.isfinite, ends)), max(filter(math.isfinite, ends))
    margin = (high - low) / 20 or 0.5
    limits = (0.0, min(high + margin, 1.0)) if is_share else (low - margin, high + margin)
    parts = [*pieces(panels, _MOST_PANELS)]
    for place, part in enumerate(parts):
        with drawing.styled():
            url = drawing.data_url(_panels(part, limits, is_share))
        last = place == len(parts) - 1
        yield Picture(f"Calibration for {outcome}", url, notes if last else (), place > 0)


def _panels(
    panels: Sequence[tuple[str, Sequence[_Point]]], limits: tuple[float, float], is_share: bool
) -> Figure:
    across = min(len(panels), 3 if len(panels) <= 9 else 4)
    down, side = math.ceil(len(panels) / across), min(9.2 / across, 4.0)
    figure = Figure((side * across + 0.3, (side + 0.3) * down), layout="constrained")
    for place, (name, points) in enumerate(panels):
        axes = figure.add_subplot(down, across, place + 1)
        predicted, colour = [it.predicted for it in points], drawing.COLOURS[0]
        axes.plot(limits, limits, color=drawing.GREY, linewidth=0.8, linestyle="--")
        lows = [max(it.low, limits[0]) for it in points]
        highs = [min(it.high, limits[1]) for it in points]
        axes.vlines(predicted, lows, highs, colour, linewidth=1)
        observed = [it.observed for it in points]
        axes.plot(predicted, observed, "o", markersize=3.5, color=colour, clip_on=False)
        axes.set(xlim=limits, ylim=limits, aspect="equal")
        for axis in axes.xaxis, axes.yaxis:
            axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.set_title(drawing.wrapped(name, int(11 * side)), fontsize=drawing.FONT_POINTS)
    x, y = ("Predicted risk", "Observed proportion") if is_share else ("Predicted", "Observed mean")
    figure.supxlabel(x, fontsize=drawing.FONT_POINTS)
    figure.supylabel(y, fontsize=drawing.FONT_POINTS)
    return figure
