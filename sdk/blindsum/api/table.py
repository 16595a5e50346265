"""A sequence of typed rows, which displays as a table and converts to pandas or Arrow."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar, overload

import pyarrow as pa
from pydantic import BaseModel

from blindsum_common.results.display import html_box, html_lines, html_table
from blindsum_common.text import aligned, count_of

RowT = TypeVar("RowT", bound=BaseModel)

_MOST_SHOWN = 200
# These types are stated, so that a column keeps its type even if it has no values.
_ARROW_TYPES: dict[object, pa.DataType] = {
    str: pa.string(),
    float: pa.float64(),
    float | None: pa.float64(),
}


@dataclasses.dataclass(frozen=True, repr=False)
class Table(Sequence[RowT]):
    """Rows whose attributes are the table's columns. A figure that is not known is None."""

    row_type: type[RowT]
    rows: Sequence[RowT]
    columns: Sequence[str]
    # How some columns' values are displayed.
    formats: Mapping[str, Callable[[Any], str]] = dataclasses.field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.rows)

    @overload
    def __getitem__(self, index: int) -> RowT: ...
    @overload
    def __getitem__(self, index: slice) -> "Table[RowT]": ...
    def __getitem__(self, index: int | slice) -> "RowT | Table[RowT]":
        if isinstance(index, slice):
            return dataclasses.replace(self, rows=self.rows[index])
        return self.rows[index]

    def to_arrow(self) -> pa.Table:
        """Return the rows as an Arrow table, which Polars takes too."""
        records = [row.model_dump(include={*self.columns}) for row in self.rows]
        fields = self.row_type.model_fields
        arrays = {
            name: pa.array([it[name] for it in records], _ARROW_TYPES.get(fields[name].annotation))
            for name in self.columns
        }
        return pa.table(arrays)

    def to_pandas(self) -> Any:
        """Return the rows as a pandas DataFrame, with NaN for a figure that is not known."""
        return self.to_arrow().to_pandas()

    def __repr__(self) -> str:
        return "\n".join([*aligned([self.columns, *self._cells()]), *self._rest()])

    def _repr_html_(self) -> str:
        return html_box("", html_table(self.columns, self._cells()), html_lines(self._rest()))

    def _cells(self) -> Iterable[list[str]]:
        for row in self.rows[:_MOST_SHOWN]:
            yield [self.formats.get(name, _text)(getattr(row, name)) for name in self.columns]

    def _rest(self) -> list[str]:
        hidden = len(self) - _MOST_SHOWN
        return [f"and {count_of(hidden, 'more row')}"] if hidden > 0 else []


def _text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:.4g}"
    return "" if value is None else str(value)
