"""The plain twin of the table reader: one line, one row and one cell at a time, without Arrow."""

from collections import Counter
from dataclasses import dataclass, field

from blindsum_common.tabular.reading.cells import MISSING_MARKERS, bare, cell_key
from blindsum_common.tabular.reading.delimited.quoting import Quotes, cut, record
from blindsum_common.tabular.reading.table import Oddity, span, trimmed


@dataclass
class PlainTable:
    rows: list = field(default_factory=list)
    gaps: list = field(default_factory=list)
    emptied: list = field(default_factory=list)
    oddities: Counter = field(default_factory=Counter)
    first_lines: dict = field(default_factory=dict)

    def note(self, kind, line):
        self.oddities[kind] += 1
        self.first_lines.setdefault(kind, line)


def plain_table(data, form):
    """Read delimited text whose header is its first line."""
    table, header = PlainTable(), form.columns
    width, named = len(header), span(header)
    empty = 0
    for line, cells in _records(_lines(data, form), form, table):
        if not "".join(cells).strip():
            empty += 1
            continue
        table.gaps += [len(table.rows)] * empty
        empty = 0
        labels = {(at, cell.strip()) for at, cell in enumerate(cells)}
        if trimmed(cells) in form.not_data or labels & {*form.total_labels}:
            table.note(Oddity.NOT_DATA, line)
            table.gaps.append(len(table.rows))
            continue
        row = _placed(cells, line, form, table)
        row += [""] * (width - len(row))
        if _is_header(row[:named], header[:named]):
            table.gaps.append(len(table.rows))
            continue
        if row[0].strip() and {*map(str.strip, row)} - {""} == {*header} - {""}:
            table.note(Oddity.REORDERED, line)
        table.rows.append(row)
    return table


def plain_persons(cells, loose):
    """Return each row's person, or -1, and each person's ID."""
    numbers, ids = [], {}
    for cell in cells:
        if cell_key(cell) in MISSING_MARKERS:
            numbers.append(-1)
        else:
            numbers.append(ids.setdefault(cell_key(cell) if loose else bare(cell), len(ids)))
    return numbers, [*ids]


def _lines(data, form):
    text = data.decode(form.encoding, errors="replace").removeprefix("\ufeff")
    if form.line_end == "\r":
        text = text.replace("\n", " ").replace("\r", "\n")
    else:
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", " ")
    return text.removesuffix("\n").split("\n")


def _records(lines, form, table):
    def is_row(text):
        cells = cut(text, form.separator)[0]
        return len(cells) >= span(form.columns) and span(cells) <= len(form.columns)

    def is_record(joined):
        first, *middle, last = map(is_row, joined)
        looks_like_rows = (first and last) or any(middle)
        allowed = form.multiline and (form.rows_in_cells or not looks_like_rows)
        return allowed and is_row("\n".join(joined))

    at = 1
    while at < len(lines):
        line, width = lines[at], len(form.columns)
        count, cells, quotes = record(line, lines[at + 1 :], form.separator, is_record, width)
        has_lone_quote = '"' in map(str.strip, line.split(form.separator))
        if count > 1:
            table.note(Oddity.MULTILINE, at + 1)
        elif quotes is Quotes.SOUND:
            pass
        elif quotes is Quotes.DITTO or (has_lone_quote and not form.multiline):
            table.note(Oddity.DITTO, at + 1)
        else:
            table.note(Oddity.OPEN_QUOTE if quotes is Quotes.OPEN else Oddity.STRAY_QUOTE, at + 1)
        yield at + 1, cells
        at += count


def _placed(cells, line, form, table):
    width = len(form.columns)
    is_short = len(cells) < span(form.columns)
    if span(cells) > width or (is_short and not form.ragged):
        table.note(Oddity.SHORT if is_short else Oddity.LONG, line)
        table.emptied.append(len(table.rows))
        return []
    if is_short or len(cells) > width:
        table.note(Oddity.RAGGED if is_short else Oddity.PADDED, line)
    return cells


def _is_header(cells, names):
    longest = max(names, key=len)
    if longest.casefold() not in cells[names.index(longest)].casefold():
        return False
    return [*map(cell_key, cells)] == [*map(cell_key, names)]
