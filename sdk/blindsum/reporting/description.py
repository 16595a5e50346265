"""A description as the Table 1 of a paper: groups across, and characteristics down."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from blindsum.reporting.exhibits import (
    Cell,
    Estimated,
    Exhibit,
    Row,
    Table,
    coverage_of,
    decimals_for,
    number_text,
    pieces,
    units_of,
)
from blindsum.reporting.history import JobHistory
from blindsum_common.algorithms.description.algorithm import DESCRIPTION_FILE
from blindsum_common.algorithms.description.table import STATISTICS, group_names
from blindsum_common.algorithms.description.task import DescribeTask
from blindsum_common.tabular.reading.cells import spreadsheet_safe

_MOST_ACROSS = 5
_SHORT = "NE"  # For one of several figures in a cell.


class _Line(Estimated):
    group: str
    column: str = ""
    statistic: str


def description_exhibits(history: JobHistory, task: DescribeTask) -> Iterator[Exhibit]:
    """Yield the table in parts that each fit a page, or else the counts of a feasibility job."""
    found = _Description(history, task)
    if not found.layout.described:
        yield found.counts()
        return
    for part in pieces(range(len(found.names)), _MOST_ACROSS):
        yield replace(found.characteristics(part), continued=part[0] > 0)


class _Description:
    """The lines of `description.csv`. Groups are known by their place, and the first is `all`."""

    def __init__(self, history: JobHistory, task: DescribeTask) -> None:
        self._job = history.job
        self.layout = task.layout(self._job)
        self.names = ["All", *group_names(self.layout)[1:]]
        self._by = self.layout.by_column or ("site" if task.by else "")
        self._ungrouped = history.summary.figures.get("ungrouped")
        self._lines: dict[tuple[str, str], dict[str, _Line]] = {}
        for line in history.rows(DESCRIPTION_FILE, _Line):
            self._lines.setdefault((line.group, line.column), {})[line.statistic] = line
        self._keys = [*map(spreadsheet_safe, group_names(self.layout))]
        # With two groups the differences have a column, and with more they have rows.
        self._paired = len(self.names) == 3

    def counts(self) -> Table:
        """The size of each group."""
        exact, rows = self.layout.exact, []
        for group, name in enumerate(self.names):
            cell = self._count(group).count_cell()
            cells = [Cell(cell.text)] if exact else [Cell(cell.text), Cell(cell.beneath)]
            rows.append(Row(name, cells))
        headings = [Cell(self._by), Cell("n"), *([] if exact else [Cell("95% interval")])]
        title = f"Number of {units_of(self._job)}" + (f", by {self._by}" if self._by else "")
        return Table(title, headings, rows, [*self._notes_on_counts()], numbered=False)

    def characteristics(self, groups: Sequence[int]) -> Table:
        """Every described column, in some of the groups."""
        headings = [Cell("Characteristic")]
        for group in groups:
            count = self._count(group).count_cell()
            headings.append(Cell(self.names[group], count.beneath, size=f"(n = {count.text})"))
        if self._paired:
            headings.append(Cell("Standardised difference"))
        rows = [row for name in self.layout.described for row in self._rows(name, groups)]
        title = "Characteristics of the cohort" + (f", by {self._by}" if self._by else "")
        return Table(title, headings, rows, [*self._notes(), *self._notes_on_counts()])

    def _of(self, group: int, column: str) -> dict[str, _Line]:
        return self._lines[self._keys[group], spreadsheet_safe(column)]

    def _count(self, group: int) -> _Line:
        return self._of(group, "")["count"]

    def _rows(self, name: str, groups: Sequence[int]) -> Iterator[Row]:
        if name in self.layout.numbers:
            cells = {
                "Mean (SD)": [self._mean(name, it) for it in groups],
                "Median (Q1 to Q3)": [self._median(name, it) for it in groups],
            }
            rows = [Row(label, own, indented=True) for label, own in cells.items()]
        else:
            rows = [
                Row(label, [self._category(name, it, place) for it in groups], indented=True)
                for place, label in enumerate(self.layout.columns[name].groups)
            ]
        if not self.layout.exact or self._of(0, name)["missing"].value != 0:
            missing = [
                _share(self._of(it, name)["missing"], self._count(it).value) for it in groups
            ]
            rows.append(Row("Missing, n (%)", missing, indented=True))
        if self._paired:
            last = [self._of(2, name)["smd"].cell(2), *[Cell()] * (len(rows) - 1)]
            rows = [replace(r, cells=[*r.cells, it]) for r, it in zip(rows, last, strict=True)]
        elif len(self.names) > 3:
            first = [Cell(), Cell("Reference")]
            smd = [self._of(it, name)["smd"].cell(2) if it > 1 else first[it] for it in groups]
            rows.append(Row("Standardised difference", smd, indented=True))
        yield Row(name if name in self.layout.numbers else f"{name}, n (%)")
        yield from rows

    def _decimals(self, name: str) -> int:
        """Enough to show two digits of the column's spread, and one decimal of a small number."""
        own = self._of(0, name)
        low, high = self.layout.columns[name].bounds
        spread = own["sd"].value or abs(own["mean"].value or 0) or (high - low) / 10
        return decimals_for(spread, least=int(spread < 100))

    def _mean(self, name: str, group: int) -> Cell:
        own = self._of(group, name)
        lines = {"Mean": own["mean"], "SD": own["sd"]}
        return _joined("{} ({})", lines, self._decimals(name), own["sd"].value or 0.0)

    def _median(self, name: str, group: int) -> Cell:
        lines = {it.capitalize(): self._of(group, name)[it] for it in ("median", "q1", "q3")}
        known = [it for it in lines.values() if it.value is not None]
        figures = [it for line in known for it in (line.value or 0.0, line.low, line.high)]
        whole = all(it.is_integer() for it in figures if math.isfinite(it))
        q1, q3 = lines["Q1"].value, lines["Q3"].value
        spread = 0.0 if q1 is None or q3 is None else q3 - q1
        return _joined("{} ({} to {})", lines, 0 if whole else self._decimals(name), spread)

    def _category(self, name: str, group: int, place: int) -> Cell:
        own = self._of(group, name)
        line = [it for statistic, it in own.items() if statistic not in STATISTICS][place]
        count, missing = self._count(group).value, own["missing"].value
        return _share(line, None if count is None or missing is None else count * (1 - missing))

    def _notes(self) -> Iterator[str]:
        yield (
            "The small figures are 95% intervals for the mean, median, percentage or difference "
            f"above them, and cover {coverage_of(self._job)}."
        )
        if len(self.layout.numbers) < len(self.layout.described):
            yield f"A category's percentage is of the {units_of(self._job)} that have a value."
        if len(self.names) > 2:
            which = self.names[2] if self._paired else "each group"
            yield (
                f"A standardised difference is that of {which} from {self.names[1]}, and has no "
                "sign for categories."
            )
        if self.layout.exact:
            yield "A characteristic without a row for missing values has none."
        if self.layout.numbers:
            yield "The interval of an SD or a quartile is shown only where it is wide."
            yield f"SD, standard deviation; Q1 and Q3, quartiles; {_SHORT}, not estimable."

    def _notes_on_counts(self) -> Iterator[str]:
        if not self.layout.exact:
            yield (
                "Every n includes privacy noise, so the figures need not add up, and an n whose "
                "interval starts at zero may be noise alone."
            )
        if self._ungrouped and (count := Estimated.model_validate(self._ungrouped)).low > 0:
            about = "" if self.layout.exact else "about "
            yield (
                f"All includes {about}{count.cell(0).text} {units_of(self._job)} with no value "
                f"of {self._by}."
            )


def _joined(form: str, lines: Mapping[str, Estimated], decimals: int, spread: float) -> Cell:
    """Several figures in one cell, with the interval of the first.

    Another's interval is shown, under its name, only if it is wider than half of the `spread`.
    """
    cells = {name: it.cell(decimals) for name, it in lines.items()}
    first, *others = cells
    why = " ".join(dict.fromkeys(it.why for it in cells.values() if it.why))
    if all(it.why for it in cells.values()):
        return replace(cells[first], why=why)
    intervals = [cells[first].beneath]
    for name in others:
        if not cells[name].why and lines[name].high - lines[name].low > spread / 2:
            intervals.append(f"{name} {cells[name].beneath}")
    text = form.format(*(_SHORT if it.why else it.text for it in cells.values()))
    return Cell(text, "; ".join(filter(None, intervals)), why)


def _share(line: Estimated, total: float | None) -> Cell:
    """A share as n (%). The file has no count, so that is the share of the total."""
    cell = line.cell(1, scale=100)
    if line.value is None:
        return cell
    if total is None:
        return Cell(f"{cell.text}%", f"{cell.beneath}%")
    return Cell(f"{number_text(line.value * total, 0)} ({cell.text})", f"{cell.beneath}%")
