"""Telling a site's own administrator how a table fits a job."""

import unicodedata
from collections.abc import Iterator, Sequence
from itertools import compress

import numpy as np

from blindsum_common.settings.columns import Column, Schema
from blindsum_common.tabular.reading.cells import shorten
from blindsum_common.tabular.reading.column import ColumnFit
from blindsum_common.tabular.reading.header import quoted
from blindsum_common.tabular.reading.rows import Rows
from blindsum_common.text import count_of, listing, printable

# The share of rows from which a blemish is worth a warning.
_MANY = 0.1
_NAME_LENGTH = 80
_HEADINGS = ("column", "expected", "usable", "missing", "unknown", "notes")


def describe_fit(rows: Rows, schema: Schema) -> tuple[list[str], list[str]]:
    """The lines of an aligned table, and warnings. Both quote the data: keep them at the site."""
    table: list[Sequence[str]] = [_HEADINGS]
    warnings = list(rows.notes)
    if not len(rows):
        filtered = rows.cohort is not None and len(rows.cohort)
        warnings.append("No row passes data.where." if filtered else "The table has no rows.")
    for name, fit in rows.fits.items():
        is_target = name == schema.target
        column = schema.described[name]
        label = printable(name[:_NAME_LENGTH]) + " (target)" * is_target
        counts = (f"{count:,}" for count in (fit.usable, fit.missing, fit.unknown))
        table.append((label, _expected(column, is_target), *counts, "; ".join(_notes(fit))))
        if len(rows):
            warnings += _warnings(name, column, fit, is_target)
    warnings += _blank_in_training(rows, schema)
    if blank := int((np.isnan(rows.values).all(axis=1) & np.isnan(rows.target)).sum()):
        warnings.append(
            f"No cell is usable in {_share(blank, len(rows))}. Delete any rows of units or notes."
        )
    lines = _align(table)
    if rows.cohort is not None:
        lines.append(f"{_share(int(rows.cohort.sum()), len(rows.cohort))} pass data.where")
    if rows.persons is not None:
        people = int(np.count_nonzero(np.bincount(rows.persons + 1)[1:]))
        lines.append(f"{count_of(len(rows), 'row')} of {count_of(people, 'person')}")
        if nameless := int((rows.persons < 0).sum()):
            warnings.append(f"The person column is empty in {_share(nameless, len(rows))}.")
    return lines, warnings


def outside_cohort(rows: Rows, consequence: str) -> list[str]:
    """A warning that says how many rows a model was not trained for, if there are any."""
    if rows.cohort is None or not (outside := int((~rows.cohort).sum())):
        return []
    return [
        f"{_share(outside, len(rows.cohort))} {'is' if outside == 1 else 'are'} outside the cohort "
        f"that the model was trained on (data.where). {consequence}"
    ]


def _blank_in_training(rows: Rows, schema: Schema) -> Iterator[str]:
    """Warn of columns that are blank wherever there is a target.

    That happens in an export with a row for each visit, where the outcome stands on the last.
    """
    trains, usable = ~np.isnan(rows.target), ~np.isnan(rows.values)
    if schema.target not in rows.fits or not trains.any():
        return
    blank = [column.any() and not column[trains].any() for column in usable.T]
    names = [quoted(name[:_NAME_LENGTH]) for name in compress(schema.columns, blank)]
    if names:
        yield (
            f"{listing(names, 10)} {'are' if len(names) > 1 else 'is'} blank in all "
            f"{count_of(int(trains.sum()), 'row')} with a target, and filled only in others. If a "
            "person's visits or events have a row each, join them into one first."
        )


def _expected(column: Column, is_target: bool) -> str:
    if not (count := len(column.categories or ())):
        return "{:,.10g} to {:,.10g}".format(*column.bounds)
    return f"{count:,} " + ("classes" if is_target else "categories" if count > 1 else "category")


def _notes(fit: ColumnFit) -> Iterator[str]:
    if fit.unknown:
        yield f"unknown: {_examples(fit)}"
    if fit.below:
        yield f"{fit.below:,} below min"
    if fit.above:
        yield f"{fit.above:,} above max"
    if fit.censored:
        yield f"{fit.censored:,} censored"
    if fit.unseen:
        yield f"never seen: {_unseen(fit)}"


def _warnings(name: str, column: Column, fit: ColumnFit, is_target: bool) -> Iterator[str]:
    name, total = quoted(name[:_NAME_LENGTH]), fit.usable + fit.missing + fit.unknown
    if is_target and total - fit.usable >= _MANY * total:
        yield (
            f"The target {name} is not usable in {_share(total - fit.usable, total)}, "
            "which add nothing to training."
        )
    if fit.unknown and fit.unknown >= _MANY * (fit.usable + fit.unknown):
        kind = "classes" if is_target else "categories"
        problem = f"is none of the job's {kind}" if column.categories else "is not a number"
        yield (
            f"{name} {problem} in {_share(fit.unknown, total)}, such as {_examples(fit)}. "
            "These count as missing. Recode them, or have the job list them."
        )
    elif not fit.usable and not is_target:
        yield f"{name} is missing in every row."
    if fit.below + fit.above > _MANY * fit.usable:
        yield (
            f"{name} is outside {_expected(column, is_target)} in "
            f"{_share(fit.below + fit.above, total)}, and will be clipped. "
            "Check its unit, and whether a code stands for a missing value."
        )
    if fit.censored:
        yield (
            f"{name} is censored in {_share(fit.censored, total)}, such as "
            f"{quoted(fit.censored_example)}. Each is read as the limit that it states."
        )
    if is_target and fit.usable and fit.unseen:
        yield f"No row is of class {_unseen(fit)}."


def _examples(fit: ColumnFit) -> str:
    return ", ".join(map(quoted, fit.unknown_examples))


def _unseen(fit: ColumnFit) -> str:
    """Only those that are shown are worked on, so that the time says little of how many."""
    return listing([*(quoted(shorten(label)) for label in fit.unseen[:3]), *fit.unseen[3:]], 3)


def _share(count: int, total: int) -> str:
    return f"{count:,} of {count_of(total, 'row')}"


def _align(table: list[Sequence[str]]) -> list[str]:
    widths = [max(map(_width, cells)) for cells in zip(*table, strict=True)]
    lines = []
    for row in table:
        padded = []
        for heading, cell, width in zip(_HEADINGS, row, widths, strict=True):
            gap = " " * (width - _width(cell))
            padded.append(gap + cell if heading in _HEADINGS[2:5] else cell + gap)
        lines.append("  ".join(padded).rstrip())
    return lines


def _width(text: str) -> int:
    """How many cells of a terminal the text takes."""
    wide = sum(unicodedata.east_asian_width(character) in "WF" for character in text)
    return len(text) + wide - sum(map(bool, map(unicodedata.combining, text)))
