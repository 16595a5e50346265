"""A fitted model as a forest plot, and as a table that also has its intercepts."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from pydantic import BaseModel, FiniteFloat

from blindsum.reporting import drawing
from blindsum.reporting.exhibits import (
    NOT_ESTIMABLE,
    Cell,
    Exhibit,
    Picture,
    Row,
    Table,
    coverage_of,
    decimals_for,
    number_text,
    p_text,
    reason,
    unguarded,
    withheld,
)
from blindsum.reporting.history import JobHistory
from blindsum_common.algorithms.regression.algorithm import ModelAlgorithm
from blindsum_common.algorithms.regression.estimates import ESTIMATES_FILE
from blindsum_common.algorithms.regression.task import RegressionTask
from blindsum_common.algorithms.regression.terms import Terms
from blindsum_common.tabular.reading.cells import spreadsheet_safe

_REFERENCE = "Reference"
# A ratio further from 1 than this factor does not widen the axis. An arrow marks what lies beyond.
_WIDEST = 100.0
_NAME_LETTERS = 40
# Sizes in points.
_LETTER, _LINE, _GAP, _PLOT, _ABOVE, _BELOW = 5.4, 11, 5, 250, 22, 38


class _Estimate(BaseModel):
    term: str
    coefficient: FiniteFloat | None = None
    std_error: float = math.nan
    low: float = math.nan
    high: float = math.nan
    p: float | None = None
    note: str = ""

    def figures(self, ratio: str) -> list[float]:
        """The estimate and the ends of its interval, as ratios if the model has such."""
        figures = [self.coefficient or 0.0, self.low, self.high]
        return [math.exp(it) if it < 700 else math.inf for it in figures] if ratio else figures

    def text(self, ratio: str) -> str:
        if self.coefficient is None:
            return NOT_ESTIMABLE
        value, low, high = self.figures(ratio)
        # A ratio's lower end keeps its digits, however wide the interval is.
        decimals = decimals_for(min(high - low, 10 * low) if ratio else high - low, least=2)
        # One more digit may show on which side of no association an interval ends.
        if any(0 < abs(it - bool(ratio)) < 0.5 / 10**decimals for it in (low, high)):
            decimals += 1
        texts = (number_text(it, 0 if abs(it) >= 1000 else decimals) for it in (value, low, high))
        return "{} ({} to {})".format(*texts)


class _Entry(NamedTuple):
    """A line of the plot: a term, a reference category, or the heading of a column's categories."""

    label: str
    estimate: _Estimate | None = None
    indented: bool = False

    def text(self, ratio: str) -> str:
        return self.estimate.text(ratio) if self.estimate else _REFERENCE if self.indented else ""


def regression_exhibits(history: JobHistory, model: ModelAlgorithm[Any]) -> Iterator[Exhibit]:
    """Yield the forest plot and the table of a regression's or a survival job's model."""
    found, ratio = history.rows(ESTIMATES_FILE, _Estimate), model.family.ratio
    intercepts, terms = found[: -len(model.terms)], found[-len(model.terms) :]
    if [it.term for it in terms] != [spreadsheet_safe(it.name) for it in model.terms.list]:
        raise ValueError("the terms are not the job's")
    entries, measure = [*_entries(model.terms, terms)], (ratio or "coefficient").capitalize()

    title = f"{measure}s"
    if isinstance(task := model.task, RegressionTask):
        event = f" = {[*task.outcome.groups][1]}" if task.classes else ""
        title += f" for {task.target}{event}"
    else:
        title += f" for {task.event.column} = {' or '.join(map(str, task.event.values))}"
    head = f"{model.family.method} on ".capitalize()
    notes = [f"{it}." for it in history.summary.headlines if it.startswith(head)][-1:]
    if len(model.terms.columns) > 1:
        notes.append("Each term is adjusted for all the others.")
    if isinstance(task, RegressionTask) and task.site_intercepts:
        notes.append("Each site has an intercept of its own.")
    notes.append(f"Intervals are 95%, and cover {coverage_of(history.job)}.")
    lacking: dict[str, list[str]] = {}
    for term, it in zip(model.terms.list, terms, strict=True):
        if it.coefficient is None:
            lacking.setdefault(reason(it.note), []).append(term.name)
    reasons = [f"Not estimable: {', '.join(names)}. {why}" for why, names in lacking.items()]
    with drawing.styled():
        url = drawing.data_url(_forest(entries, ratio, measure))
    yield Picture(title, url, [*notes, *reasons])

    rows = [_row(it, ratio) for it in entries]
    for it in intercepts:
        rows.append(_row(_Entry(unguarded(it.term), it), ratio, is_intercept=True))
    headings = ["Term", *([f"{measure} (95% CI)"] if ratio else [])]
    headings += ["Coefficient (95% CI)", "Standard error", "p"]
    if ratio:
        notes.append(f"A coefficient is the natural logarithm of the {ratio}.")
    if intercepts:
        notes.append("An intercept is for the reference categories, with every number at zero.")
    yield Table(f"{title}, in full", [*map(Cell, headings)], rows, notes)


def _entries(terms: Terms, estimates: Sequence[_Estimate]) -> Iterator[_Entry]:
    found = {(it.place, it.category): own for it, own in zip(terms.list, estimates, strict=True)}
    for place, (name, column) in enumerate(terms.columns.items()):
        if column.categories is None:
            yield _Entry(f"{name}, per unit", found[place, None])
            continue
        yield _Entry(name)
        for index, label in enumerate(column.groups):
            yield _Entry(label, found.get((place, index)), indented=True)


def _row(entry: _Entry, ratio: str, *, is_intercept: bool = False) -> Row:
    it, span, cells = entry.estimate, 4 if ratio else 3, []
    if it is None:
        cells = [Cell(_REFERENCE), Cell(span=span - 1)] if entry.indented else []
    elif it.coefficient is None:
        cells = [withheld(it.note), Cell(span=span - 1)]
    else:
        error = number_text(it.std_error, decimals_for(it.std_error, least=2))
        p = withheld("the model fits exactly") if it.p is None else Cell(p_text(it.p))
        cells = [Cell("" if is_intercept else it.text(ratio))] if ratio else []
        cells += [Cell(it.text("")), Cell(error), p]
    return Row(entry.label, cells, entry.indented)


def _forest(entries: Sequence[_Entry], ratio: str, measure: str) -> Figure:
    """Draw names, intervals and figures side by side. The y axis counts points from the top."""
    labels = [drawing.wrapped(it.label, _NAME_LETTERS) for it in entries]
    heading = f"{measure} (95% CI)"
    texts = [it.text(ratio) for it in entries]
    heights = [_LINE * (it.count("\n") + 1) + _GAP for it in labels]
    left = _LETTER * max(16, *map(drawing.letters_wide, labels)) + 24
    figures_at = left + _PLOT + 14
    p_at = figures_at + 1.1 * _LETTER * max(map(len, [heading, *texts])) + 10
    width, height = p_at + 44, sum(heights) + _ABOVE + _BELOW

    figure = Figure((width / 72, height / 72))
    page = figure.add_axes((0, _BELOW / height, 1, sum(heights) / height))
    axes = figure.add_axes((left / width, _BELOW / height, _PLOT / width, sum(heights) / height))
    page.set(xlim=(0, width), ylim=(sum(heights), 0))
    page.axis("off")
    axes.set(ylim=(sum(heights), 0), yticks=[], facecolor="none")
    axes.spines["left"].set_visible(False)
    known = [it.estimate for it in entries if it.estimate and it.estimate.coefficient is not None]
    null = _scale(axes, [end for it in known for end in it.figures(ratio)], bool(ratio))
    axes.set_xlabel(f"{measure} (log scale)" if ratio else measure)
    axes.axvline(null, color=drawing.GREY, linewidth=0.8, linestyle="--")
    for x, text in (4, "Term"), (figures_at, heading), (p_at, "p"):
        page.text(x, -7, text, weight="bold")
    page.axhline(0, color=drawing.INK, linewidth=0.8, clip_on=False)

    top, shaded = 0, True
    for entry, label, text, own in zip(entries, labels, texts, heights, strict=True):
        shaded ^= not entry.indented
        if shaded:
            page.axhspan(top, top + own, color="#f1f4f7", linewidth=0.5)
        y, it = top + own / 2, entry.estimate
        page.text(16 if entry.indented else 4, y, label, va="center")
        if it and it.coefficient is not None:
            _interval(axes, y, *it.figures(ratio))
            page.text(figures_at, y, text, va="center")
            page.text(p_at, y, "NE" if it.p is None else p_text(it.p), va="center")
        else:
            page.text(figures_at, y, text, va="center", color=drawing.GREY)
        if text == _REFERENCE:
            axes.plot(null, y, "s", markersize=4, color=drawing.GREY, markerfacecolor="white")
        top += own
    return figure


def _scale(axes: Axes, ends: Sequence[float], ratios: bool) -> float:
    """Fit the x axis to the intervals, and return the value that means no association."""
    if not ratios:
        low, high = min([0, *ends]), max([0, *ends])
        margin = (high - low) / 20 or 1.0
        axes.set_xlim(low - margin, high + margin)
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        return 0.0
    within = [1, *(it for it in ends if 1 / _WIDEST <= it <= _WIDEST)]
    low, high = min(within), max(within)
    if 1 < high / low < 3:
        ticks = [*MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(low, high)]
    else:
        steps = (1, 2, 5) if high / low < 100 else (1,)
        ticks = [step * 10.0**power for power in range(-2, 3) for step in steps]
        low = max(it for it in ticks if it <= min(low, 0.5))
        high = min(it for it in ticks if it >= max(high, 2))
        ticks = [it for it in ticks if low <= it <= high]
    margin = (ticks[-1] / ticks[0]) ** 0.03
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{it:.10g}" for it in ticks])
    axes.set_xlim(ticks[0] / margin, ticks[-1] * margin)
    axes.minorticks_off()
    return 1.0


def _interval(axes: Axes, y: float, value: float, low: float, high: float) -> None:
    least, most = axes.get_xlim()
    ends = [min(max(it, least), most) for it in (low, high)]
    axes.plot(ends, [y, y], color=drawing.INK, linewidth=1.1)
    if least <= value <= most:
        axes.plot(value, y, "s", markersize=4, color=drawing.INK)
    for beyond, x, arrow in (low < least, least, "<"), (high > most, most, ">"):
        if beyond:
            axes.plot(x, y, arrow, markersize=5, color=drawing.INK, clip_on=False)
