"""Settling a table's form from the whole file, on its owner's machine.

What cannot be told for certain is an error, which names the place and the option that settles it.
A job at a site never comes here: it reads by the form that was stored at `client add`.
"""

from collections.abc import Collection
from itertools import islice
from pathlib import Path

from blindsum.errors import InputError
from blindsum.job.table import TableTask
from blindsum.text import listing, nearest
from blindsum_client.tables import limits
from blindsum_client.tables.cells import cell_key
from blindsum_client.tables.decimals import Marks, parse_mark, settle_decimals
from blindsum_client.tables.delimited import DelimitedTable, decode_lines
from blindsum_client.tables.form import NO_OPTIONS, Form, FormOptions, NotATableError
from blindsum_client.tables.formats import format_of, open_table, read_bytes
from blindsum_client.tables.header import quoted
from blindsum_client.tables.header_search import HEAD_ROWS, HeadRow, Wanted, find_header, matches
from blindsum_client.tables.rows import Rows, read_rows
from blindsum_client.tables.table import Oddity, Table, span
from blindsum_client.tables.text_form import head_rows, settle_encoding, settle_separator
from blindsum_client.tables.workbook import SheetTable, cells_of, read_sheets


def settle(
    path: Path,
    options: FormOptions = NO_OPTIONS,
    wanted: Wanted = (),
    used: Collection[str] | None = None,
) -> Table:
    """The table in a file, with its form.

    `wanted` names help to find the header. Only the columns `used`, by default all, need a
    decimal mark that is beyond doubt.
    """
    if options.columns is not None and not any(map(cell_key, options.columns)):
        raise InputError("--columns names no column. List them in order, as in --columns age,sex.")
    kind = format_of(path)
    if kind == "delimited":
        table: Table = _delimited(path, options, wanted)
    elif kind == "workbook":
        table = _workbook(path, options, wanted)
    else:
        table = open_table(path, Form(format="parquet"))
    if not span(table.header):
        raise NotATableError(f"{path} has no named column.")
    keys = None if used is None else {*map(cell_key, used)}
    # The other columns of a Parquet file are stored apart, and may be too many to read.
    marks = {
        position: Marks(name)
        for position, name in enumerate(table.header)
        if kind != "parquet" or keys is None or cell_key(name) in keys
    }
    rows = 0
    for batch in table.read([*marks]) if marks else ():
        limits.check_rows(path, rows := rows + len(batch[0]))
        for column, cells in zip(marks.values(), batch, strict=True):
            column.add(cells)
    found = {"columns": table.header} | _row_shapes(path, table, options)
    if options.decimal is not None:
        found["decimal"] = parse_mark(options.decimal)
    else:
        needed = [it for it in marks.values() if keys is None or cell_key(it.name) in keys]
        verdict = settle_decimals(path, table.form, [*marks.values()], needed)
        found["decimal"], found["decimal_exceptions"] = verdict
    table.form = table.form.model_copy(update=found)
    return table


def settle_for(path: Path, names: Collection[str], options: FormOptions = NO_OPTIONS) -> Table:
    """As `settle`, for somebody who holds the file and will read just these columns."""
    return settle(path, options, [{cell_key(name)} for name in names], names)


def load_rows(
    path: Path,
    task: TableTask,
    *,
    options: FormOptions = NO_OPTIONS,
    person: str | None = None,
    need_target: bool = True,
    keep_ids: bool = False,
) -> Rows:
    """Settle the form of a file that the caller holds, and read it in a job's terms."""
    names = [*task.columns, task.target, *filter(None, [person])]
    table = settle_for(path, names, options)
    return read_rows(
        path,
        table,
        task,
        person=person,
        need_target=need_target,
        keep_ids=keep_ids,
        max_values=limits.MAX_VALUES,
    )


def _delimited(path: Path, options: FormOptions, wanted: Wanted) -> DelimitedTable:
    data = read_bytes(path)
    encoding = settle_encoding(path, data, options.encoding)
    text = decode_lines(data, encoding)
    separator, skipped = settle_separator(text, options.separator)
    rows = head_rows(text, separator, skipped)
    header = find_header(path, rows, options, wanted)
    if header and options.header_line is None and any(map(_has_stray_quote, header.cells)):
        raise NotATableError(
            f"Line {header.line} of {path} has quotes that no table's header would. If it does "
            f"name the columns, give --header-line {header.line}."
        )
    form = _placed(Form(format="delimited", lines_above=skipped), header, options)
    found = {
        "encoding": encoding,
        "separator": separator,
        "row_names": header is not None and _has_row_names(header, rows),
        "multiline": options.multiline is not False,
        "rows_in_cells": options.multiline is True,
    }
    return DelimitedTable(text, form.model_copy(update=found))


def _has_stray_quote(cell: str) -> bool:
    """As a line of JSON has, whose values would otherwise become column names."""
    return '":' in cell


def _has_row_names(header: HeadRow, rows: list[HeadRow]) -> bool:
    """Every row has one cell more than the header, and no two start alike."""
    below = [row.cells for row in rows if row.line > header.line]
    width = len(header.cells) + 1
    longer = [cells for cells in below if len(cells) == span(cells) == width]
    return len(longer) > len(below) / 2 and len({cells[0] for cells in longer}) == len(longer)


def _workbook(path: Path, options: FormOptions, wanted: Wanted) -> SheetTable:
    tables: list[tuple[SheetTable, bool]] = []
    names, problems = [], []
    for sheet in read_sheets(path):
        names.append(sheet.name)
        if options.sheet is not None and cell_key(options.sheet) != cell_key(sheet.name):
            continue
        filled = (HeadRow(n, 1, cells) for n, cells in enumerate(cells_of(sheet), 1) if span(cells))
        if not (rows := list(islice(filled, HEAD_ROWS))):
            continue
        try:
            header = find_header(path, rows, options, wanted)
        except InputError as error:
            problems.append(error)
            continue
        table = SheetTable(
            sheet, _placed(Form(format="workbook", sheet=sheet.name), header, options)
        )
        # A cover sheet or a note has one column, or nothing under its first line.
        has_rows = sum(span(row.cells) > 1 for row in rows) > 1
        tables.append((table, has_rows))
    if options.sheet is not None and cell_key(options.sheet) not in map(cell_key, names):
        guess = nearest(options.sheet, names)
        raise InputError(
            f"{path} has no visible sheet {options.sheet!r}. "
            + (
                f"Is it {quoted(guess)}?"
                if guess
                else f"It has {listing([*map(quoted, names)], 8)}."
            )
        )
    ranks = [(matches(table.header, wanted), has_rows) for table, has_rows in tables]
    if not tables or (problems and max(ranks) == (0, False)):
        raise problems[0] if problems else NotATableError(f"{path} is empty.")
    best = [table for (table, _), rank in zip(tables, ranks, strict=True) if rank == max(ranks)]
    if len(best) > 1:
        raise InputError(
            f"{path} has a table on each of the sheets "
            f"{listing([quoted(table.form.sheet) for table in best], 8)}. Choose one with "
            "--sheet NAME, or put all the rows on one sheet."
        )
    return best[0]


def _placed(form: Form, header: HeadRow | None, options: FormOptions) -> Form:
    if header is None:
        return form.model_copy(update={"columns": [*(options.columns or ())], "header_lines": 0})
    return form.model_copy(update={"lines_above": header.line - 1, "header_lines": header.lines})


def _row_shapes(path: Path, table: Table, options: FormOptions) -> dict[str, object]:
    """What a first reading showed of the rows' shapes. Raises InputError for a damaged row."""
    seen, lines = table.oddities, table.first_lines
    if seen[Oddity.OPEN_QUOTE] and options.multiline is None and not _only_ditto_marks(table):
        raise InputError(
            f"Line {lines[Oddity.OPEN_QUOTE]:,} of {path} opens a quote that is never closed, or "
            "that takes in whole rows. Correct it. Or give --no-multiline if each line is a row, "
            "or --multiline if cells hold such line breaks."
        )
    if seen[Oddity.LONG] and not options.skip_bad_rows:
        more = f", like {seen[Oddity.LONG] - 1:,} more" * (seen[Oddity.LONG] > 1)
        raise InputError(
            f"Line {lines[Oddity.LONG]:,} of {path} has more cells than the {len(table.header)} "
            f"column names{more}. If a cell holds the separator, put it in quotes. Or give "
            "--skip-bad-rows to leave such rows out."
        )
    multiline = bool(options.multiline or seen[Oddity.MULTILINE])
    return {"multiline": multiline, "ragged": bool(seen[Oddity.RAGGED])}


def _only_ditto_marks(table: Table) -> bool:
    """Whether, with each line read as a row, every open quote is a cell by itself."""
    if table.oddities[Oddity.MULTILINE]:
        return False
    table.form = table.form.model_copy(update={"multiline": False})
    table.first_lines.clear()
    for _ in table.read([0]):
        pass
    return not table.oddities[Oddity.OPEN_QUOTE]
