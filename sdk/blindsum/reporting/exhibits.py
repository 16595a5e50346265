"""The tables and figures of a report as plain text, and how their numbers are written."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeAlias, TypeVar

from pydantic import BaseModel, FiniteFloat

from blindsum_common.job.spec import Job
from blindsum_common.tabular.reading.cells import spreadsheet_safe

NOT_ESTIMABLE = "Not estimable"
ItemT = TypeVar("ItemT")


@dataclass(frozen=True)
class Cell:
    """A cell's text, a smaller line beneath it, and the reason for any figure that it lacks."""

    text: str = ""
    beneath: str = ""
    why: str = ""
    span: int = 1
    size: str = ""  # Of a heading's group.


@dataclass(frozen=True)
class Row:
    """A row of a table. One that has no cells is a heading for the indented rows after it."""

    label: str
    cells: Sequence[Cell] = ()
    indented: bool = False


@dataclass(frozen=True)
class Table:
    """A table. The first heading is that of the rows' labels."""

    title: str
    headings: Sequence[Cell]
    rows: Sequence[Row]
    notes: Sequence[str] = ()
    continued: bool = False  # It has more columns of the table before it, and so the same number.
    numbered: bool = True
    kind: ClassVar[str] = "Table"

    @property
    def reasons(self) -> list[str]:
        """The footnotes, which say why figures are not estimable."""
        return [*dict.fromkeys(it.why for row in self.rows for it in row.cells if it.why)]


@dataclass(frozen=True)
class Picture:
    """A figure, as an SVG file in a data URL."""

    title: str
    url: str
    notes: Sequence[str] = ()
    continued: bool = False
    numbered: bool = True
    kind: ClassVar[str] = "Figure"


@dataclass(frozen=True)
class Remark:
    """A sentence that stands in for a table or a figure, with any lines that it introduces."""

    text: str
    lines: Sequence[str] = ()
    kind: ClassVar[str] = "Remark"


Exhibit: TypeAlias = Table | Picture | Remark


class Estimated(BaseModel):
    """A line of a results file, with a figure and its interval or else a note of why not."""

    value: FiniteFloat | None = None
    low: float = -math.inf
    high: float = math.inf
    note: str = ""

    def cell(self, decimals: int, scale: float = 1.0) -> Cell:
        """The figure, with its interval beneath it."""
        if self.value is None:
            return withheld(self.note)
        low, high = (number_text(it * scale, decimals) for it in (self.low, self.high))
        return Cell(number_text(self.value * scale, decimals), f"{low} to {high}")

    def count_cell(self) -> Cell:
        """A count, which has an interval only if it has noise."""
        cell = self.cell(0)
        return cell if self.low < self.high else Cell(cell.text)


def withheld(note: str, span: int = 1) -> Cell:
    """The cell of a figure that is not estimable."""
    return Cell(NOT_ESTIMABLE, why=reason(note), span=span)


def reason(note: str) -> str:
    """A results file's note as a sentence."""
    return sentence(note.removeprefix("not estimable: ") or "the results give no reason")


def sentence(text: str) -> str:
    """The text with a capital and a full stop."""
    return text[:1].upper() + text[1:].removesuffix(".") + "."


def number_text(value: float, decimals: int) -> str:
    """Write a number with a true minus sign, and with an exponent if it would be very long."""
    if math.isinf(value):
        text = "-\N{INFINITY}" if value < 0 else "\N{INFINITY}"
    elif abs(value) >= 1e12 or (decimals > 7 and abs(value) < 1e-4):
        text = f"{value:.3g}"
    else:
        text = f"{value:z,.{decimals}f}"
    return text.replace("-", "\N{MINUS SIGN}")


def decimals_for(size: float, least: int = 0) -> int:
    """The decimals that show two digits of a size, such as the width of an interval."""
    if not 0 < size < math.inf:
        return least
    return min(max(1 - math.floor(math.log10(size)), least), 12)


def p_text(p: float) -> str:
    return "<0.001" if p < 0.001 else f"{p:.3f}" if p < 0.1 else f"{p:.2f}"


def unguarded(text: str) -> str:
    """A name from a results file, without the apostrophe that keeps it text in a spreadsheet."""
    return text[1:] if text and spreadsheet_safe(text[1:]) == text else text


def units_of(job: Job) -> str:
    """What the job's counts are of."""
    return "people" if job.privacy.unit == "person" else "rows"


def coverage_of(job: Job) -> str:
    """What the job's intervals cover."""
    return "sampling error and privacy noise" if job.privacy.enabled else "sampling error"


def pieces(items: Sequence[ItemT], most: int) -> Iterator[Sequence[ItemT]]:
    """Cut the items into the fewest runs of about equal length that have at most so many each."""
    size = math.ceil(len(items) / math.ceil(len(items) / most)) if items else 1
    for start in range(0, len(items), size):
        yield items[start : start + size]
