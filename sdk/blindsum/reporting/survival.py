"""Kaplan-Meier curves with their bands, numbers at risk and log-rank test."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from pydantic import BaseModel, FiniteFloat

from blindsum.reporting import drawing
from blindsum.reporting.exhibits import (
    Cell,
    Exhibit,
    Picture,
    Remark,
    Row,
    Table,
    coverage_of,
    p_text,
    pieces,
    reason,
    withheld,
)
from blindsum.reporting.history import JobHistory
from blindsum_common.algorithms.studies.grouping import Grouping
from blindsum_common.algorithms.survival.curves import CURVES_FILE, time_grid
from blindsum_common.algorithms.survival.task import SurvivalTask
from blindsum_common.tabular.reading.cells import spreadsheet_safe

_DASHES = "-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1))
_PANELS_ACROSS, _MOST_PANELS = 4, 20


class _Point(BaseModel):
    group: str
    time: FiniteFloat
    survival: FiniteFloat
    low: FiniteFloat
    high: FiniteFloat
    at_risk: FiniteFloat


class _LogRank(BaseModel):
    chi2: float
    df: int
    p: float


class _Figures(BaseModel):
    """What a survival job's summary has beside its tables, once it has finished."""

    log_rank: _LogRank | None = None
    not_estimable: dict[str, str] = {}


# By group. Each has the first points of the time grid, or all of them.
_Curves: TypeAlias = Mapping[str, Sequence[_Point]]


def survival_exhibits(history: JobHistory, task: SurvivalTask) -> Iterator[Exhibit]:
    """Yield the curves, and a table of survival at some times."""
    job, figures = history.job, _Figures.model_validate(history.summary.figures)
    points = history.rows(CURVES_FILE, _Point)
    labels = Grouping.of(task.by, task.columns, job.sites).labels
    curves = {it: [own for own in points if own.group == spreadsheet_safe(it)] for it in labels}
    if sum(map(len, curves.values())) != len(points):
        raise ValueError("the groups are not the job's")
    few = "too few are at risk to tell from the noise" if job.privacy.enabled else "none is at risk"
    lacking = {
        label: figures.not_estimable.get(f"curve of {label}", few)
        for label, own in curves.items()
        if not own
    }
    grid = time_grid(task, private=job.privacy.enabled).tolist()
    shown, by = _round_places(grid), f", by {task.by}" if task.by else ""
    drawn = {(label if task.by else "All"): own for label, own in curves.items() if own}

    notes = [f"Bands are pointwise 95% intervals, and cover {coverage_of(job)}."]
    if any(len(own) < len(grid) for own in drawn.values()):
        unknown = " (NE, not estimable)" if job.privacy.enabled else ""
        notes.append(f"A curve ends early where {few}{unknown}.")
    at_risk = (
        f"Survival is estimated on a grid with steps of {grid[1]:g}. A number at risk is that in "
        "the step that ends at the time shown"
        + (", and includes privacy noise." if job.privacy.enabled else ".")
    )
    test = [_log_rank_text(figures, bool(lacking))] if task.by else []
    reasons = [f"Not estimable: the curve of {k}. {reason(why)}" for k, why in lacking.items()]
    title = f"Kaplan-Meier estimates of survival{by}"
    if not drawn:
        yield Remark("No survival curve is estimable.", [*reasons, *test])
        return
    with drawing.styled():
        if len(drawn) <= len(drawing.COLOURS):
            times, beyond = {at: grid[at] for at in shown}, "NE" if job.privacy.enabled else "0"
            figure = _overlaid(drawn, task, times, figures.log_rank, beyond)
            pictures, notes = [drawing.data_url(figure)], [*notes, at_risk]
        else:
            parts = pieces([*drawn], _MOST_PANELS)
            pictures = [drawing.data_url(_panels(drawn, it, task)) for it in parts]
            notes.append("The grey curves are the other groups.")
    for place, url in enumerate(pictures):
        last = place == len(pictures) - 1
        yield Picture(title, url, [*test, *notes, *reasons] if last else (), continued=place > 0)

    rows = []
    for label, own in curves.items():
        reached = [own[at] for at in shown if at < len(own)]
        survival, counts = [*map(_cell, reached)], [Cell(f"{it.at_risk:,.0f}") for it in reached]
        if rest := len(shown) - len(reached):
            ended = withheld(lacking.get(label, f"by that time, {few}"), rest)
            survival.append(ended)
            counts += [ended] if job.privacy.enabled else [Cell("0")] * rest
        rows.append(Row(label if task.by else "All"))
        rows += [Row("Survival, %", survival, indented=True), Row("At risk", counts, indented=True)]
    headings = [Cell(f"Time ({task.time.column})"), *(Cell(f"{grid[at]:g}") for at in shown)]
    intervals = f"The small figures are 95% intervals, and cover {coverage_of(job)}."
    yield Table(f"Survival and numbers at risk{by}", headings, rows, [intervals, at_risk])


def _log_rank_text(figures: _Figures, some_lack_curves: bool) -> str:
    if not (test := figures.log_rank):
        why = figures.not_estimable.get("log-rank test")
        if why is None:
            return "The log-rank test is reported only when the job has finished."
        return f"Not estimable: the log-rank test. {reason(why)}"
    among = f" of the {test.df + 1} groups that have a curve" if some_lack_curves else ""
    return f"Log-rank test{among}: chi-squared {test.chi2:.2f} on {test.df} df, {_p(test)}."


def _p(test: _LogRank) -> str:
    text = p_text(test.p)
    return f"p < {text[1:]}" if text.startswith("<") else f"p = {text}"


def _round_places(grid: Sequence[float]) -> list[int]:
    """The places in the grid of up to seven evenly spaced times, the last of which is its end."""
    steps = len(grid) - 1
    even = [steps // count for count in (6, 5, 4, 3) if steps % count == 0]
    stride = even[0] if even else math.ceil(steps / 6)
    return [*(at for at in range(0, steps, stride) if steps - at > stride / 2), steps]


def _cell(point: _Point) -> Cell:
    return Cell(f"{100 * point.survival:.1f}", f"{100 * point.low:.1f} to {100 * point.high:.1f}")


def _overlaid(
    curves: _Curves,
    task: SurvivalTask,
    times: Mapping[int, float],
    test: _LogRank | None,
    beyond: str,
) -> Figure:
    """Draw all the curves on one pair of axes, over their numbers at risk. Sizes are in points.

    `times` are by their place in the grid, and `beyond` stands for a number after a curve's end.
    """
    names = [drawing.wrapped(it, 24) for it in curves]
    heights = [11 * (it.count("\n") + 1) + 4 for it in names]
    widest = 5.4 * max(10, *map(drawing.letters_wide, names))
    left, plot_width, plot_height, below = widest + 34, 380, 240, sum(heights) + 58
    width, height = left + plot_width + widest + 56, plot_height + below + 10
    figure = Figure((width / 72, height / 72))
    axes = figure.add_axes((left / width, below / height, plot_width / width, plot_height / height))
    lines = [_curve(axes, own, place) for place, own in enumerate(curves.values())]
    _frame(axes, curves, task)
    axes.set_xticks([*times.values()], [f"{it:g}" for it in times.values()])
    axes.set(xlabel=_time_label(task, 60), ylabel="Survival")
    if task.by:
        drawing.add_legend(axes, lines, names, loc="upper left", bbox_to_anchor=(1.01, 1))
    if test:
        axes.text(0.02, 0.03, f"Log-rank {_p(test)}", transform=axes.transAxes)

    figure.text(4 / width, (sum(heights) + 8) / height, "Number at risk", weight="bold")
    top = sum(heights) + 3
    for name, own, size, line in zip(names, curves.values(), heights, lines, strict=True):
        y = (top - size / 2) / height
        figure.text(4 / width, y, name, va="center", color=line.get_color())
        for at, time in times.items():
            x = left + plot_width * time / task.time.max
            text = f"{own[at].at_risk:,.0f}" if at < len(own) else beyond
            figure.text(x / width, y, text, ha="center", va="center")
        top -= size
    return figure


def _panels(curves: _Curves, names: Sequence[str], task: SurvivalTask) -> Figure:
    """Draw each of the named curves by itself, since many bands would hide each other."""
    down = math.ceil(len(names) / _PANELS_ACROSS)
    figure = Figure((9.6, 2.1 * down + 0.4), layout="constrained")
    for place, name in enumerate(names):
        axes = figure.add_subplot(down, _PANELS_ACROSS, place + 1)
        for other in filter(name.__ne__, names):
            own = curves[other]
            times, values = [it.time for it in own], [it.survival for it in own]
            axes.step(times, values, where="post", color=drawing.FAINT, linewidth=0.5, zorder=0)
        _curve(axes, curves[name], 0)
        _frame(axes, curves, task)
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.set_title(drawing.wrapped(name, 26), fontsize=drawing.FONT_POINTS)
    figure.supxlabel(_time_label(task, 100), fontsize=drawing.FONT_POINTS)
    figure.supylabel("Survival", fontsize=drawing.FONT_POINTS)
    return figure


def _time_label(task: SurvivalTask, letters: int) -> str:
    return drawing.wrapped(f"Time ({task.time.column})", letters, most_lines=2)


def _curve(axes: Axes, points: Sequence[_Point], style: int) -> Line2D:
    times, colour = [it.time for it in points], drawing.COLOURS[style]
    lows, highs = [it.low for it in points], [it.high for it in points]
    axes.fill_between(times, lows, highs, step="post", color=colour, alpha=0.18, linewidth=0)
    # The last estimate has no step after it, so its interval is drawn as a bar.
    axes.vlines(times[-1], lows[-1], highs[-1], colour, alpha=0.3, linewidth=3, clip_on=False)
    values = [it.survival for it in points]
    (line,) = axes.step(times, values, where="post", color=colour, clip_on=False)
    line.set(linestyle=_DASHES[style], linewidth=1.4)
    return line


def _frame(axes: Axes, curves: _Curves, task: SurvivalTask) -> None:
    """Show the whole range of survival, unless every band stays in its upper part."""
    lowest = min(it.low for own in curves.values() for it in own)
    floor = math.floor(10 * lowest - 0.3) / 10 if lowest > 0.63 else 0.0
    axes.set(xlim=(0, task.time.max), ylim=(floor, 1))
