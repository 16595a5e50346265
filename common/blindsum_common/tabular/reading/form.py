"""A table's form: all that must be known about a file in order to read any one row of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from pydantic import BaseModel, ConfigDict, Field

from blindsum_common.errors import InputError
from blindsum_common.tabular.reading.cells import cell_key

Format: TypeAlias = Literal[
    "delimited", "workbook", "parquet", "sas7bdat", "xpt", "dta", "sav", "por", "database"
]
Mark: TypeAlias = Literal[".", ","]
LineEnd: TypeAlias = Literal["\n", "\r"]
# The three orders are for dates such as 01/02/2020. Any column of dates may also have ISO dates and
# month names. "empty" is for a column with no cell to judge by, and "none" for one without dates.
DateSpelling: TypeAlias = Literal[
    "iso", "month names", "day-first", "month-first", "year-first", "unsettled", "empty", "none"
]
# The formats whose columns have names and types of their own.
FORMAT_NAMES = {
    "parquet": "Parquet",
    "sas7bdat": "SAS",
    "xpt": "SAS transport",
    "dta": "Stata",
    "sav": "SPSS",
    "por": "SPSS portable",
    "database": "database query",
}
STATISTICS_FORMATS = ("sas7bdat", "xpt", "dta", "sav", "por")
SEPARATOR_NAMES = {",": "comma", ";": "semicolon", "\t": "tab", "|": "pipe", " ": "space"}


class NotATableError(InputError):
    """The file has no rows under named columns. A Python task may still be able to read it."""


class Form(BaseModel):
    """How a table's file is laid out. It is settled once, so that each row is read by itself."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    format: Format
    columns: list[str] = Field(default_factory=list)  # In order. An unnamed one is empty.
    lines_above: int = 0  # Titles and the like, before the header or else the first row.
    header_lines: int = 1  # Zero if the columns were named by the file's owner.
    renamed: bool = False  # The header is skipped, and the file's owner named the columns.
    row_names: bool = False  # The header has no cell for the first column, as R writes it.
    sheet: str = ""
    encoding: str = "utf-8"
    line_end: LineEnd = "\n"  # With or without a carriage return before it.
    separator: str = ","
    multiline: bool = False  # Whether a quoted cell can hold line breaks.
    rows_in_cells: bool = False  # Whether it can even hold lines that look like whole rows.
    ragged: bool = True  # Whether a row can leave out its last cells.
    not_data: list[list[str]] = Field(default_factory=list)  # Rows of units, totals or notes.
    total_labels: list[tuple[int, str]] = Field(default_factory=list)  # By column and cell.
    whole_rows: bool = False  # A typed table has rows to leave out, so every column is read.
    decimal: Mark = "."
    decimal_exceptions: list[str] = Field(default_factory=list)  # Columns with the other mark.
    dates: dict[str, DateSpelling] | None = None  # By column. None if they were never looked for.
    last_year: int = 2068  # The latest that a year of two digits can stand for.
    labels: dict[str, dict[str, str]] = Field(default_factory=dict)  # By column and cell.
    database: str = ""  # A URL, which has no password.
    query: str = ""
    types: dict[str, str] = Field(default_factory=dict)  # Of the query's columns, by name.

    def labels_of(self, column: str) -> dict[str, str]:
        """The value labels of a column, by its name."""
        if column in self.labels:
            return self.labels[column]
        key = cell_key(column)
        return next((it for name, it in self.labels.items() if cell_key(name) == key), {})

    def spelling_of(self, column: str) -> DateSpelling | None:
        """How a column's dates are written, by its name. None if the form does not say."""
        if self.dates is None:
            return None
        key = cell_key(column)
        return next((it for name, it in self.dates.items() if cell_key(name) == key), "none")

    def decimal_of(self, column: str) -> Mark:
        """The decimal mark of a column, by its name."""
        if cell_key(column) in map(cell_key, self.decimal_exceptions):
            return "," if self.decimal == "." else "."
        return self.decimal


@dataclass(frozen=True)
class FormOptions:
    """What the file's owner says of its form. Whatever is left out is judged from the file."""

    columns: Sequence[str] | None = None
    encoding: str | None = None
    separator: str | None = None
    header_line: int | None = None
    sheet: str | None = None
    decimal: str | None = None
    multiline: bool | None = None
    skip_bad_rows: bool = False
    row_names: bool = False
    dates: str | None = None
    query: str | None = None


NO_OPTIONS = FormOptions()
