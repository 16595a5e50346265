"""A graph's inputs, which are a table's raw columns, and the model's columns made from them."""

import math
from typing import Any

import numpy as np

from blindsum.models.onnx_export import cells, patterns
from blindsum.models.onnx_export.dates import iso_days
from blindsum.models.onnx_export.expressions import Compiler, Value, as_code, bounded
from blindsum.models.onnx_export.graph import NUMBER, TEXT, Graph, Operand, Tensor
from blindsum.models.onnx_export.uses import Uses
from blindsum_common.errors import InputError
from blindsum_common.settings.columns import Column, Schema
from blindsum_common.tabular.reading.cells import MISSING_MARKERS, cell_key
from blindsum_common.tabular.reading.expressions.program import Program
from blindsum_common.text import listing

_ANY_NUMBER = Column(min=-1e30, max=1e30)
_SHOWN = 8


class Inputs:
    """Starts a graph, and computes in it what `read_rows` gives for a table to predict on."""

    def __init__(self, schema: Schema) -> None:
        self._program = program = Program.of(schema).only(schema.columns, where=True)
        self._uses = Uses(program)
        self.names = program.columns_read(schema.columns)
        if not self.names:
            raise InputError("Cannot export this model, since it reads no column of a table.")
        self.graph = Graph(self.names)
        self.contract: list[dict[str, Any]] = []
        self._compiler = Compiler(self.graph, self._uses.width)
        self._unreadable = self._compiler.unreadable
        for_features = program.only(schema.columns, where=False).columns_read(schema.columns)
        self._given = {cell_key(it): self._declare(it, it not in for_features) for it in self.names}
        self._rows = self._given[cell_key(self.names[0])].apply("Shape")

        self._values = {key: self._source(key) for key in program.sources}
        for key, expression in program.derived.items():
            value = self._compiler.evaluate(expression.steps, self._named)
            if (column := program.described.get(key)) and column.missing:
                is_missing = self._compiler.find(value, column.missing) >= 0
                value = self._compiler.constant(None).where(is_missing, value)
            self._values[key] = value
        # For each of the model's columns: a number or the index of a category, or else NaN.
        self.columns = [self._column(cell_key(name), it) for name, it in schema.columns.items()]
        self.in_cohort: Tensor | None = None
        if program.where:
            passes = self._compiler.evaluate(program.where.steps, self._named).is_true
            self.in_cohort = self._for_each_row(passes)
        self.readable = self._for_each_row(~self.graph.any_of(self._unreadable))

    def _is_text(self, key: str) -> bool:
        column = self._program.described.get(key)
        is_number = not column.groups if column else key in self._uses.calculated
        return key in self._uses.texts or not is_number

    def _declare(self, name: str, only_for_cohort: bool) -> Tensor:
        key = cell_key(name)
        column, is_text = self._program.described.get(key), self._is_text(key)
        if key in self._uses.dates:
            holds = "a date, as 2020-01-31"
        elif key in self._uses.dates_or_numbers:
            holds = "the cell's text, with any date as 2020-01-31"
        elif column and column.groups:
            values = [str(it) for group in column.groups.values() for it in group]
            holds = f"one of {listing(values, _SHOWN)}"
        elif column:
            holds = "a number, clipped to between {:g} and {:g}".format(*column.bounds)
        else:
            holds = "the cell's text" if is_text else "a number"
        if column and column.missing:
            holds += f"; also missing: {listing([*map(str, column.missing)], _SHOWN)}"
        if only_for_cohort:
            holds += "; only for in_cohort"
        entry = {"name": name, "type": "string" if is_text else "float64", "holds": holds}
        self.contract.append(entry | (column.model_dump(exclude_defaults=True) if column else {}))
        return self.graph.input(name, TEXT if is_text else NUMBER, holds)

    def _named(self, name: str) -> Value:
        return self._values[cell_key(name)]

    def _for_each_row(self, tensor: Tensor) -> Tensor:
        return tensor.apply("Expand", self._rows)

    def _column(self, key: str, column: Column) -> Tensor:
        if key in self._program.derived:
            value, groups = self._values[key], [*column.groups.values()]
            if not groups:
                return self._for_each_row(value.number)
            found = self._compiler.find(value, [it for group in groups for it in group])
            indices = [at for at, group in enumerate(groups) for _ in group]
            return self._for_each_row(found.entry_of(np.array([*indices, np.nan])))
        given = self._given[key]
        if column.groups:
            categories = cells.categories(given, column)
            self._unreadable.append(categories.is_unreadable)
            return categories.index
        if self._is_text(key):
            self._require_plain_numbers(given, self._values[key].known)
            given = cells.written_numbers(given)
        return cells.usable_numbers(given, column)

    def _source(self, key: str) -> Value:
        """Read a column that an expression names."""
        given, column = self._given[key], self._program.described.get(key, _ANY_NUMBER)
        if not self._is_text(key):
            return self._compiler.number_cells(cells.usable_numbers(given, column))
        found, number = cells.categories(given, column), cells.written_numbers(given)
        known = ~found.is_missing
        self._unreadable += [
            found.is_unreadable,
            known & (given.matches(patterns.unusual()) | given.matches(patterns.UNEVEN_SPACES)),
        ]
        text = cells.characters(given, self._uses.width, self._uses.alphabet)
        if key in self._uses.dates:
            number = self._with_dates(given, text, known, math.nan)
        elif key in self._uses.dates_or_numbers:
            self._require_plain_numbers(given, known)
            number = self._with_dates(given, text, known, number)
        elif key in self._uses.numbers:
            self._require_plain_numbers(given, known)
        number = bounded(known.choose(number, math.nan))
        # A NULL keeps its text only if that is a marker, such as "none".
        markers = "|".join(map(patterns.words, sorted(MISSING_MARKERS)))
        text *= (known | given.matches(patterns.padded(markers))).as_number().as_column()
        return Value(known, number, as_code(number), text, self.graph.tensor(False), given)

    def _require_plain_numbers(self, given: Tensor, known: Tensor) -> None:
        may_be_number = given.matches(patterns.FORMATTED) | given.matches(patterns.CENSORED)
        self._unreadable.append(known & may_be_number & ~given.matches(patterns.CASTABLE))

    def _with_dates(self, given: Tensor, text: Tensor, known: Tensor, others: Operand) -> Tensor:
        """Read ISO dates as days. Other ways to write a date depend on the whole table."""
        is_iso = given.matches(patterns.ISO_DATE)
        self._unreadable.append(known & given.matches(patterns.ANY_DATE) & ~is_iso)
        return is_iso.choose(iso_days(text), others)
