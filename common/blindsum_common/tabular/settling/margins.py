"""Finding the units, rules, totals and footnotes around a table's data, as its form is settled.

The form lists them by their cells or labels. So a job leaves a row out for its own text alone, and
never for where it stands.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from blindsum_common.tabular.reading.cells import MISSING_MARKERS, bare, cell_key
from blindsum_common.tabular.reading.form import Mark
from blindsum_common.tabular.reading.numerals import is_word, read_number
from blindsum_common.tabular.reading.row_table import RowTable
from blindsum_common.tabular.reading.table import TOTAL, span, trimmed
from blindsum_common.tabular.settling.totals import Label, TotalRows

_UNIT = re.compile(
    r"\(.*\)|\[.*\]|(in )?("
    r"[%$€£¥]|°.?|\S{1,8}/\S{1,8}|[kmcdμun]?(g|m|l|mol|s|pa|hz|cal)[23]?|mm ?hg|bpm|lbs?|in|ft|i?u"
    r"|yrs?|years?|months?|weeks?|days?|h|hrs?|hours?|min|minutes|sec|seconds|jahre|ans|años"
    r"|eur|usd|gbp|chf|units?|percent|count|points?|int(eger)?|float|double|num(ber|eric)?)"
)
_RULE = re.compile(r"[-=+:| ]*[-=]{3}[-=+:| ]*")
_PROSE = re.compile(r"[(#*`].*|.*: .*|\S+( \S+){2,}", re.DOTALL)
_MOST_BELOW = 10


def is_units(cells: Sequence[str], numeric: Collection[int]) -> bool:
    """Whether a row has no number, and mostly units over the `numeric` columns."""
    keys = [cell_key(cells[position]) for position in numeric if position < len(cells)]
    units = [_UNIT.fullmatch(key) is not None for key in keys if key not in MISSING_MARKERS]
    return any(units) and sum(units) >= len(units) / 2 and not any(map(read_number, cells))


def within(
    table: RowTable, numeric: Mapping[int, Mark], labels: Iterable[Label]
) -> tuple[list[Label], list[list[str]]]:
    """Find the rows of totals and notes anywhere in a table.

    Returns the labels that mark rows of totals, and the cells of the other rows to leave out.
    """
    width = len(table.header)
    totals = TotalRows(width, numeric, labels)
    notes = []
    rows = prose_rows = 0
    for batch in table.read(range(width)):
        for cells in zip(*batch, strict=True):
            is_prose = _PROSE.fullmatch(cells[0].strip()) is not None and is_word(cells[0])
            if is_prose and span(cells) == 1 and width > 2:
                notes.append(trimmed(cells))
            else:
                rows += 1
                if is_prose:
                    prose_rows += 1
                totals.add(cells)
    found, others = totals.finish()
    # If many full rows start with prose too, a lone cell of prose is a record and not a note.
    if prose_rows < rows / 10:
        return found, others + notes
    return found, others


def at_the_ends(table: RowTable, numeric: Collection[int]) -> list[list[str]]:
    """Return the rows of units, rules, totals and footnotes at the top and bottom of a table.

    The table must already have been read.
    """
    found = []
    for cells in table.first_rows:
        units = is_units(cells, numeric) and not _shares_a_word(cells, table.last_rows)
        if not (units or _RULE.fullmatch("".join(cells))):
            break
        found.append(trimmed(cells))
    rows = [*table.last_rows]
    for _ in range(min(_MOST_BELOW, len(rows) - 1)):
        cells = rows.pop()
        if not (_is_totals(cells, rows) or _is_footnote(cells, rows)):
            break
        found.append(trimmed(cells))
    return found


def _shares_a_word(cells: list[str], rows: Iterable[list[str]]) -> bool:
    """Whether a row has a word that another row has in the same column.

    That marks it as data, even if its only number is something like n/k, which looks like a unit.
    """
    pairs = (pair for row in rows if row is not cells for pair in zip(cells, row, strict=True))
    return any(own == other and is_word(own) for own, other in pairs)


def _is_totals(cells: list[str], above: list[list[str]]) -> bool:
    """Whether a row's only word is a leading "total" that no row above has in that column.

    A category can be called total too, but then other rows have it, or this row has other words.
    """
    words = [at for at, cell in enumerate(cells) if is_word(cell)]
    if len(words) != 1 or "".join(cells[: words[0]]).strip():
        return False
    label = cell_key(cells[words[0]])
    return bool(TOTAL.fullmatch(label)) and all(cell_key(row[words[0]]) != label for row in above)


def _is_footnote(cells: list[str], above: list[list[str]]) -> bool:
    if _RULE.fullmatch("".join(cells)):
        return True
    full = [row for row in above if len(trimmed(row)) > 1]
    if len(trimmed(cells)) > 1 or not full:
        return False
    usual = sum(_PROSE.fullmatch(bare(row[0])) is not None for row in full) > len(full) / 10
    return not bare(cells[0]) or (_PROSE.fullmatch(bare(cells[0])) is not None and not usual)
