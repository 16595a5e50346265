"""Settling a table's form from the whole file, on its owner's machine.

What cannot be told for certain is an error, which names the place and the option that settles it.
A job at a site never comes here: it reads by the form that was stored at `client add`.
"""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import islice, pairwise
from pathlib import Path

from blindsum_common.errors import InputError
from blindsum_common.settings.columns import Schema
from blindsum_common.tabular.reading import limits
from blindsum_common.tabular.reading.cells import cell_key
from blindsum_common.tabular.reading.delimited.quoting import MAX_RECORD_LINES
from blindsum_common.tabular.reading.delimited.table import DelimitedTable
from blindsum_common.tabular.reading.delimited.text import Text
from blindsum_common.tabular.reading.expressions.program import source_columns
from blindsum_common.tabular.reading.form import (
    NO_OPTIONS,
    STATISTICS_FORMATS,
    Form,
    FormOptions,
    NotATableError,
)
from blindsum_common.tabular.reading.formats import format_of, open_table, read_bytes
from blindsum_common.tabular.reading.numerals import read_number
from blindsum_common.tabular.reading.row_table import RowTable
from blindsum_common.tabular.reading.rows import Rows, read_rows
from blindsum_common.tabular.reading.table import Oddity, Table, span
from blindsum_common.tabular.reading.typed.table import TypedTable
from blindsum_common.tabular.reading.workbook import SheetTable
from blindsum_common.tabular.settling.dates import DateEvidence, last_year, settle_dates
from blindsum_common.tabular.settling.decimals import DecimalEvidence, settle_decimals
from blindsum_common.tabular.settling.header_search import HeadRow, Wanted, find_header
from blindsum_common.tabular.settling.margins import at_the_ends, within
from blindsum_common.tabular.settling.sheets import choose_sheet
from blindsum_common.tabular.settling.text_form import (
    head_rows,
    settle_encoding,
    settle_line_end,
    settle_separator,
)
from blindsum_common.tabular.settling.totals import FIRST_COLUMNS, Label, labels_in
from blindsum_common.tabular.settling.typed_form import query_table, statistics_table

# A larger table is searched for totals and notes between its rows only if it has a label for them.
_SEARCHED_CELLS = 200_000
_NAMES_ROWS = re.compile(r"(.*[ _.])?(id|no|nr|key|name)|.{1,8}id|patient|subject")


def settle(
    path: Path,
    options: FormOptions = NO_OPTIONS,
    wanted: Wanted = (),
    used: Collection[str] | None = None,
) -> Table:
    """Work out a file's form from all its contents, and return its table.

    `wanted` names help to find the header. Only the columns `used`, by default all, need a decimal
    mark that is beyond doubt, and only their dates are looked at.
    """
    if options.columns is not None and not any(map(cell_key, options.columns)):
        raise InputError("--columns names no column. List them in order, as in --columns age,sex.")
    kind = format_of(path)
    if options.query is not None and kind != "database":
        raise InputError(f"{path} is not a database, so --query cannot choose its rows.")
    if kind == "delimited":
        table: RowTable = _delimited(path, options, wanted)
    elif kind == "workbook":
        table = _workbook(path, options, wanted)
    elif kind == "database":
        table = query_table(path, options)
    elif kind in STATISTICS_FORMATS:
        table = statistics_table(path, kind, options)
    else:
        table = open_table(path, Form(format="parquet"))
    if not any(map(cell_key, table.header)):
        raise NotATableError(f"{path} has no named column.")
    keys = None if used is None else {*map(cell_key, used)}
    # The other columns of a typed table need not be read, and may be too many.
    reads_all = keys is None or not isinstance(table, TypedTable)
    positions = [
        position
        for position, name in enumerate(table.header)
        if reads_all or cell_key(name) in (keys or ()) or position < FIRST_COLUMNS
    ]
    dated = [at for at in positions if keys is None or cell_key(table.header[at]) in keys]
    table.check_size(path, 1 if keys is None else len(dated))
    reading = _leave_out_margins(path, table, positions, dated)
    marks = reading.marks
    if isinstance(table, TypedTable) and kind != "parquet":  # Parquet's cells prove it themselves.
        for column in marks:
            if column.position in table.fractional:
                column.prove_point()
    found = {"columns": table.header} | _row_shapes(path, table, options)
    needed = [it for it in marks if keys is None or cell_key(it.name) in keys]
    verdict = settle_decimals(path, table, marks, needed, options.decimal)
    found["decimal"], found["decimal_exceptions"] = verdict
    found["dates"] = settle_dates(table.header, [*reading.dates.values()], options.dates)
    found["last_year"] = last_year()
    table.form = table.form.model_copy(update=found)
    return table


def settle_for(path: Path, names: Collection[str], options: FormOptions = NO_OPTIONS) -> Table:
    """Settle a file's form for a caller who holds the file, and will read only these columns."""
    return settle(path, options, [{cell_key(name)} for name in names], names)


def load_rows(
    path: Path,
    schema: Schema,
    *,
    options: FormOptions = NO_OPTIONS,
    person: str | None = None,
    need_target: bool = True,
    keep_ids: bool = False,
    whole: bool = False,
) -> Rows:
    """Settle the form of a file that the caller holds, and read it in a job's terms."""
    names = [*source_columns(schema), *filter(None, [person])]
    table = settle_for(path, names, options)
    return read_rows(
        path,
        table,
        schema,
        person=person,
        need_target=need_target,
        keep_ids=keep_ids,
        whole=whole,
        max_values=limits.MAX_VALUES,
    )


@dataclass
class _Reading:
    """What one reading of some of a table's columns showed."""

    marks: list[DecimalEvidence]
    dates: dict[int, DateEvidence]  # By position.
    rows: int = 0
    labels: Counter[Label] = field(default_factory=Counter)
    has_empty_row: bool = False


def _read(path: Path, table: Table, positions: list[int], dated: list[int]) -> _Reading:
    found = _Reading(
        [DecimalEvidence(table.header[position], position) for position in positions],
        {position: DateEvidence(table.header[position]) for position in dated},
    )
    for batch in table.read(positions):
        found.rows += len(batch[0])
        limits.check_rows(path, found.rows)
        for column, cells in zip(found.marks, batch, strict=True):
            column.add(cells)
            if column.position in found.dates:
                found.dates[column.position].add(cells)
        found.labels += labels_in(positions, batch)
        if not found.has_empty_row and all("" in cells for cells in batch):
            found.has_empty_row = not all(map(any, zip(*batch, strict=True)))
    return found


def _leave_out_margins(
    path: Path, table: RowTable, positions: list[int], dated: list[int]
) -> _Reading:
    """Record the rows that are not data in the form, and gather evidence from the rest."""
    first = _read(path, table, positions, dated)
    labels = [label for label, count in first.labels.items() if count <= first.rows / 2]
    search = bool(labels) or first.rows * len(table.header) <= _SEARCHED_CELLS
    is_typed = isinstance(table, TypedTable)
    if is_typed and not (search or first.has_empty_row):
        return first
    plain = table.form
    table.form = plain.model_copy(update={"whole_rows": is_typed})
    numeric = {it.position: it.likely_mark for it in first.marks if it.numbers and it.is_numeric}
    totals, rows = within(table, numeric, labels) if search or is_typed else ([], [])
    if not plain.database:  # A query's rows have no first or last.
        rows += [cells for cells in at_the_ends(table, numeric) if cells not in rows]
    table.form = table.form.model_copy(update={"not_data": rows, "total_labels": totals})
    if totals or rows:
        return _read(path, table, positions, dated)
    if not (table.gaps or first.has_empty_row):
        table.form = plain
    return first


def _delimited(path: Path, options: FormOptions, wanted: Wanted) -> DelimitedTable:
    data = read_bytes(path)
    encoding = settle_encoding(path, data, options.encoding)
    line_end = settle_line_end(data, encoding)
    text = Text(data, encoding, line_end)
    separator, skipped = settle_separator(text, options.separator)
    rows = head_rows(text, separator, skipped)
    header = find_header(path, rows, options, wanted)
    if header and options.header_line is None and any(map(_has_stray_quote, header.cells)):
        raise NotATableError(
            f"Line {header.line} of {path} has quotes that no table's header would. If it does "
            f"name the columns, give --header-line {header.line}."
        )
    form = _with_header(Form(format="delimited", lines_above=skipped), header, options)
    found = {
        "encoding": encoding,
        "line_end": line_end,
        "separator": separator,
        "row_names": header is not None
        and _has_row_names(path, text, separator, header, rows, options),
        "multiline": options.multiline is not False,
        "rows_in_cells": options.multiline is True,
    }
    return DelimitedTable(text, form.model_copy(update=found))


def _has_stray_quote(cell: str) -> bool:
    """Whether a cell looks like part of a line of JSON, whose values must not become names."""
    return '":' in cell


def _has_row_names(
    path: Path,
    text: Text,
    separator: str,
    header: HeadRow,
    rows: list[HeadRow],
    options: FormOptions,
) -> bool:
    """Whether the rows start with a name that the header has no cell for, as R writes them.

    Most rows then have one cell more than the header, and no two start alike. A decimal comma with
    no quotes around it does the same, and must not shift the columns, so a doubtful case raises
    InputError.
    """
    below = [row for row in rows if row.line > header.line]
    width = len(header.cells) + 1
    longer = [row for row in below if len(row.cells) == width]
    firsts, seconds = ([row.cells[at].strip() for row in longer] for at in (0, 1))
    if options.columns is not None or len(longer) <= len(below) / 2:
        return False
    if options.row_names:
        return True
    if len({*firsts}) < len(firsts) or not any(span(row.cells) == width for row in longer):
        return False
    lines = (next(islice(text.lines(), row.line - 1, None)) for row in (header, longer[0]))
    in_quotes = all(line.startswith('"') for line in lines)
    rising = all(it.isdecimal() and len(it) < 10 for it in firsts) and all(
        int(one) < int(other) for one, other in pairwise(firsts)
    )
    named = not any(map(read_number, firsts))
    if _NAMES_ROWS.fullmatch(cell_key(header.cells[0])):
        likely = in_quotes and rising and len({*seconds}) > len(seconds) / 10
    elif separator == ",":
        likely = in_quotes or (rising and firsts[0] == "1")
    else:
        likely = in_quotes or rising or named
    if not likely:
        raise InputError(
            f"Line {longer[0].line} of {path}, like most, has one cell more than the header. If "
            "the first names the row, as R writes it, give --row-names. If a cell holds the "
            "separator, put it in quotes."
        )
    return True


def _workbook(path: Path, options: FormOptions, wanted: Wanted) -> SheetTable:
    sheet, header, remarks = choose_sheet(path, options, wanted)
    table = SheetTable(
        sheet, _with_header(Form(format="workbook", sheet=sheet.name), header, options)
    )
    table.remarks = remarks
    return table


def _with_header(form: Form, header: HeadRow | None, options: FormOptions) -> Form:
    if header is None:
        return form.model_copy(update={"columns": [*(options.columns or ())], "header_lines": 0})
    if options.columns is not None and options.header_line is not None:
        form = form.model_copy(update={"columns": [*options.columns], "renamed": True})
    return form.model_copy(update={"lines_above": header.line - 1, "header_lines": header.lines})


def _row_shapes(path: Path, table: Table, options: FormOptions) -> dict[str, object]:
    """Return the form's `multiline` and `ragged`, from the oddities that a reading found.

    Raises InputError for a damaged row.
    """
    seen, lines = table.oddities, table.first_lines
    if seen[Oddity.OPEN_QUOTE] and options.multiline:
        raise InputError(
            f"Line {lines[Oddity.OPEN_QUOTE]:,} of {path} opens a quote that is not closed within "
            f"{MAX_RECORD_LINES} lines and one row's cells. Correct it, or shorten the cell."
        )
    if seen[Oddity.OPEN_QUOTE] and options.multiline is None and not _only_ditto_marks(table):
        raise InputError(
            f"Line {lines[Oddity.OPEN_QUOTE]:,} of {path} opens a quote that is never closed, or "
            "that takes in whole rows. Correct it. Or give --no-multiline if each line is a row, "
            "or --multiline if cells hold such line breaks."
        )
    if seen[Oddity.LONG] and not options.skip_bad_rows:
        more = f", like {seen[Oddity.LONG] - 1:,} more" if seen[Oddity.LONG] > 1 else ""
        raise InputError(
            f"Line {lines[Oddity.LONG]:,} of {path} has more cells than the {len(table.header)} "
            f"column names{more}. If a cell holds the separator, put it in quotes. Or give "
            "--skip-bad-rows to leave such rows out."
        )
    if seen[Oddity.REORDERED]:
        raise InputError(
            f"Line {lines[Oddity.REORDERED]:,} of {path} has the column names again, in another "
            "order. Put the columns of all its parts in one order."
        )
    ragged = bool(seen[Oddity.RAGGED]) and not options.skip_bad_rows
    if ragged and seen[Oddity.MULTILINE] and options.multiline is None:
        raise InputError(
            f"Line {lines[Oddity.RAGGED]:,} of {path} has too few cells, and line "
            f"{lines[Oddity.MULTILINE]:,} has a cell with line breaks, which such rows could be "
            "part of. Correct the file. Or give --skip-bad-rows to leave short rows out, or "
            "--multiline if the quotes are right."
        )
    if seen[Oddity.RAGGED] and not ragged:
        seen[Oddity.SHORT] = seen.pop(Oddity.RAGGED)
        lines[Oddity.SHORT] = lines[Oddity.RAGGED]
    return {"multiline": bool(options.multiline or seen[Oddity.MULTILINE]), "ragged": ragged}


def _only_ditto_marks(table: Table) -> bool:
    """Whether, with each line read as a row, every open quote is a cell by itself."""
    if table.oddities[Oddity.MULTILINE]:
        return False
    table.form = table.form.model_copy(update={"multiline": False})
    for _ in table.read([0]):
        pass
    return not table.oddities[Oddity.OPEN_QUOTE]
