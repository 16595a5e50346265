"""Running a job's expressions on a table's cells, batch by batch."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from blindsum_common.arrays import Array, Floats, strides
from blindsum_common.settings.columns import Column
from blindsum_common.tabular.reading.arrow import Cells, are_among, matching, select, take
from blindsum_common.tabular.reading.cells import MISSING_MARKERS, cell_key, shorten
from blindsum_common.tabular.reading.column import ColumnReader
from blindsum_common.tabular.reading.expressions.dates import written_date
from blindsum_common.tabular.reading.expressions.operations import evaluate
from blindsum_common.tabular.reading.expressions.program import Program
from blindsum_common.tabular.reading.expressions.values import (
    EXACT,
    NULL,
    TEXT,
    Lookup,
    Values,
    bounded,
    fitted,
    number_in,
    plain,
)
from blindsum_common.tabular.reading.form import Form
from blindsum_common.tabular.reading.header import quoted
from blindsum_common.tabular.reading.numerals import read_number
from blindsum_common.text import count_of

_ANY_NUMBER = Column(min=-1e30, max=1e30)
# In all columns together. A century has 36,525 days.
_MAX_CACHED_TEXTS = 200_000
# Texts have a fixed width, so few rows are worked on at once.
_ROWS_AT_ONCE = 4096
# A date in digits with a time of day, in at most `TEXT_LENGTH` characters.
_TIMESTAMP = r"[0-9]{1,4}[-/.][0-9]{1,2}[-/.][0-9]{1,4}[T ][0-9]{1,2}:[0-9]{2}[-+:.0-9Z]{0,20}"


@dataclass(frozen=True, eq=False)
class DerivedColumn:
    """A derived column in the job's terms, for one batch."""

    values: Floats  # A number, or the index of a category. NaN if there is none.
    unknown: Array  # Which NaNs are for values that are not NULL.
    examples: list[str]  # Some such values.


class ExpressionReader:
    """Derives columns and applies the filter, for a table of a known form."""

    def __init__(self, program: Program, form: Form) -> None:
        """Raises DatesError if the form does not suit the expressions."""
        self._program = program
        uses = program.check_form(form)
        self._numeric = uses.numeric
        derived = [program.described[key] for key in program.derived.keys() & program.described]
        lists: list[Sequence[object]] = [
            *uses.compared.values(),
            *(it for one in derived for it in one.groups.values()),
        ]
        named = {plain(str(constant)) for constants in lists for constant in constants}
        cached = _MAX_CACHED_TEXTS // max(len(program.sources), 1)
        self._sources = {
            key: _Source(name, program.described.get(key), form, cached, named)
            for key, name in program.sources.items()
        }
        self._described = {
            key: _Description(program.described[key])
            for key in program.derived.keys() & program.described.keys()
        }

    def read(
        self, cells: Mapping[str, Sequence[str]], rows: int
    ) -> tuple[Array, dict[str, DerivedColumn]]:
        """Return which rows pass the filter, and the derived columns that the job describes.

        Columns go by the `cell_key`s of their names.
        """
        inside = np.ones(rows, bool)
        derived = {
            key: DerivedColumn(np.empty(rows), np.empty(rows, bool), []) for key in self._described
        }
        for some in strides(rows, size=_ROWS_AT_ONCE):
            columns = {key: it.read(cells[key][some]) for key, it in self._sources.items()}
            inside[some] = self._evaluate(columns)
            for key, description in self._described.items():
                description.convert(columns[key], derived[key], some)
        return inside, derived

    def _evaluate(self, columns: dict[str, Values]) -> Array | bool:
        """Add the derived columns to the table's own, and return which rows pass the filter."""

        def column(name: str) -> Values:
            return columns[cell_key(name)]

        for key, expression in self._program.derived.items():
            columns[key] = evaluate(expression.steps, column)
            if description := self._described.get(key):
                columns[key] = description.without_missing(columns[key])
        where = self._program.where
        return evaluate(where.steps, column).is_true if where else True

    def notes(self) -> Iterator[str]:
        """Sentences for the table's owner, on cells that the expressions could not use."""
        for key, source in self._sources.items():
            if key in self._numeric and source.unreadable:
                yield (
                    f"{quoted(source.name)} is not {'a date' if source.holds_dates else 'a number'}"
                    f" in {count_of(source.unreadable, 'row')}, such as {quoted(source.example)}. "
                    "Where [data] needs one, these count as NULL."
                )


class _Source:
    """Converts the cells of a column that an expression names."""

    def __init__(
        self, name: str, column: Column | None, form: Form, cached: int, named: Collection[str] = ()
    ) -> None:
        """It may remember `cached` texts. `named` are the constants that the job looks for."""
        self.name = name
        self.unreadable = 0
        self.example = ""
        self._spelling = form.spelling_of(name) or "none"
        self._last_year = form.last_year
        self.holds_dates = self._spelling not in ("none", "empty", "unsettled")
        labels = form.labels_of(name)
        self._reader = ColumnReader(column or _ANY_NUMBER, form.decimal_of(name), labels)
        # A value has a number and a text, so a numeric code leaves room for its label. A code that
        # is a text itself gives way only to a label that the job names.
        self._labels = {
            code: plain(label)
            for code, label in labels.items()
            if read_number(code) or (plain(label) in named and plain(code) not in named)
        }
        self._known: dict[str, tuple[bool, float, float, str]] = {}
        self._cached = cached
        self._is_described = column is not None

    def read(self, batch: Sequence[str]) -> Values:
        cells = Cells.of(batch)
        distinct, rows = cells.distinct, cells.places
        numbers = (
            self._days(distinct) if self.holds_dates else self._reader.usable_numbers(distinct)
        )
        if self._labels:
            numbers[are_among(distinct, self._labels)] = np.nan
        known = ~np.isnan(numbers)
        codes = np.where(np.abs(numbers) < EXACT, numbers, np.nan)
        texts = np.zeros(len(distinct), TEXT)
        texts[known] = pc.ascii_lower(pc.ascii_trim(select(distinct, known), " ")).to_pylist()
        if len(others := np.flatnonzero(~known)):
            entries = zip(*self._entries(take(distinct, others)), strict=True)
            known[others], numbers[others], codes[others], texts[others] = entries
        values = Values(known[rows], bounded(numbers)[rows], bounded(codes)[rows], texts[rows])
        unreadable = values.known & np.isnan(values.number)
        if not self.unreadable:
            self.example = shorten(cells[int(unreadable.argmax())])
        self.unreadable += int(unreadable.sum())
        return values

    def _days(self, texts: pa.Array) -> Floats:
        """The day of each timestamp. NaN marks a text to be read by itself."""
        days = np.full(len(texts), np.nan)
        if not self._is_described:  # Otherwise one moment of a day could be a `missing` code.
            is_stamp = matching(texts, _TIMESTAMP)
            dates = Cells(pc.replace_substring_regex(select(texts, is_stamp), "[T ].*", ""))
            days[is_stamp] = np.array([it[1] for it in self._entries(dates.distinct)])[dates.places]
        return days

    def _entries(self, texts: pa.Array) -> list[tuple[bool, float, float, str]]:
        """Return the entries in `Values` of some distinct texts."""
        if len(known := self._known) > self._cached:
            known.clear()
        listed = texts.to_pylist()
        known.update({text: self._convert(text) for text in listed if text not in known})
        return [known[text] for text in listed]

    def _convert(self, cell: str) -> tuple[bool, float, float, str]:
        """Return one cell's entries in `Values`."""
        text = plain(cell)
        if self._reader.is_missing(cell):
            return False, math.nan, math.nan, text if text in MISSING_MARKERS else ""
        number, censored = self._reader.number_of(cell)
        if self.holds_dates or (self._spelling == "empty" and math.isnan(number)):
            written = written_date(text)
            day = written.day(self._spelling, self._last_year) if written else None
            number = math.nan if day is None else day
        code = number if abs(number) < EXACT and not censored else math.nan
        if (label := self._labels.get(cell)) and math.isnan(number_in(label)):
            text = label
        return True, number, code, fitted(text)


class _Description:
    """Puts a derived column's values in the terms of its entry in `[task]`."""

    def __init__(self, column: Column) -> None:
        groups = list(column.groups.values())
        self._missing = Lookup(column.missing)
        self._categories = Lookup([value for group in groups for value in group])
        # The last entry is for a value that is not found.
        self._indices = np.array([*(at for at, it in enumerate(groups) for _ in it), np.nan])
        self._is_numeric = not groups

    def without_missing(self, values: Values) -> Values:
        return NULL.where(self._missing.find(values) >= 0, values)

    def convert(self, values: Values, column: DerivedColumn, rows: slice) -> None:
        """Fill in some rows of the column."""
        found = values.number if self._is_numeric else self._indices[self._categories.find(values)]
        column.values[rows] = found
        column.unknown[rows] = values.known & np.isnan(found)
        unknown = column.unknown[rows]
        first = int(unknown.argmax())
        text, number = (
            np.broadcast_to(it, len(unknown))[first] for it in (values.texts, values.number)
        )
        example = str(text) or f"{number:g}"
        if unknown[first]:
            column.examples.append(example)
