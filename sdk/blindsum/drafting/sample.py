"""Drafting from a sample of rows."""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from blindsum.drafting.columns.judge import judge_feature, judge_target, rare_below
from blindsum.drafting.columns.relations import Cells, RowSubset, compare_with_target
from blindsum.drafting.columns.value_counts import ColumnProfile, ValueCounts
from blindsum.drafting.entries import ColumnDescription, Draft, ExcludedColumn, ModelChoice
from blindsum.drafting.model_choice import choose_model
from blindsum_client.datasets.identifiers import looks_like_repeating_persons, names_a_person
from blindsum_common.errors import InputError
from blindsum_common.tabular.reading import limits
from blindsum_common.tabular.reading.cells import bare, cell_key
from blindsum_common.tabular.reading.form import FormOptions
from blindsum_common.tabular.reading.header import locate, quoted
from blindsum_common.tabular.reading.numerals import read_number
from blindsum_common.tabular.reading.table import Table
from blindsum_common.tabular.settling.settle import settle


@dataclass(frozen=True)
class Sample:
    """A sample as it was read, before its columns are judged."""

    outcomes: list[ColumnProfile]
    features: list[ColumnProfile]
    unusable: list[ExcludedColumn]  # Columns that no job could name.
    units: int  # Its people, or else its rows.
    remarks: list[str]
    notes: list[str]  # On the file's form.
    cells: Cells  # Of some of its rows.
    is_whole: bool  # Whether those are all of its rows.
    people: list[str] | None  # Whose each of those rows is.


@dataclass(frozen=True)
class SampleDescription:
    """A sample's columns as a job should describe them, and the cells of some of its rows."""

    targets: list[ColumnDescription]
    features: list[ColumnDescription | ExcludedColumn]
    remarks: list[str]
    cells: Cells
    people: list[str] | None  # Whose each of those rows is.


def draft_from_sample(
    path: Path,
    target: str,
    person: str | None,
    features: Sequence[str] | None,
    options: FormOptions,
) -> Draft:
    """Describe a job's target and features from the sample of rows at `path`."""
    sample = describe_sample(path, [target], person, features, options)
    (outcome,) = sample.targets
    kept = [entry for entry in sample.features if isinstance(entry, ColumnDescription)]
    model = choose_model(outcome, kept, sample.cells, sample.people) if kept else ModelChoice()
    return Draft(outcome, sample.features, sample.remarks, model)


def describe_sample(
    path: Path,
    targets: Sequence[str],
    person: str | None,
    features: Sequence[str] | None,
    options: FormOptions,
) -> SampleDescription:
    """Read a sample, and return descriptions of its targets and other columns, and remarks.

    `targets` names one column, or none for a party that holds no labels.
    """
    sample = read_sample(path, targets, person, features, options)
    outcomes = [judge_target(column, sample.units) for column in sample.outcomes]
    entries = [
        judge_feature(column, sample.units, chosen=features is not None)
        for column in sample.features
    ]
    warnings = []
    for outcome in outcomes:
        entries, more = compare_with_target(outcome, entries, sample.cells, sample.is_whole)
        warnings += more
    remarks = [*sample.remarks, *warnings, *sample.notes]
    return SampleDescription(
        outcomes, [*entries, *sample.unusable], remarks, sample.cells, sample.people
    )


def read_sample(
    path: Path,
    targets: Sequence[str],
    person: str | None,
    features: Sequence[str] | None,
    options: FormOptions,
) -> Sample:
    """Count the values of the `targets`, and of the `features` or else of all other columns."""
    roles = [*targets] if person is None else [*targets, person]
    named = [*roles, *(features or [])]
    used = None if features is None else named  # None means every column.
    table = settle(path, options, [{cell_key(name)} for name in named], used)
    positions = locate(path, table, named)
    unusable: list[ExcludedColumn] = []
    if features is None:
        others, unusable = _other_columns(table.header, positions)
        positions += others
    judged = len(positions)
    # These columns are not features. They are read to see whether people have several rows.
    positions += [
        position
        for position, name in enumerate(table.header)
        if person is None and names_a_person(name) and position not in positions
    ]

    names = [table.header[position] for position in positions]
    value_counts = [ValueCounts(bare(name), table.form.decimal_of(name)) for name in names]
    rows = 0
    people: set[str] = set()
    excerpt = RowSubset(len(positions))
    labels = _labels_to_draft(table, positions)
    for stored in table.read(positions):
        cells = [
            [it.get(cell, cell) for cell in column] if it else column
            for it, column in zip(labels, stored, strict=True)
        ]
        rows += len(cells[0])
        limits.check_shape(path, rows, len(positions), limits.MAX_VALUES)
        owners = None if person is None else [cell_key(cell) for cell in cells[len(targets)]]
        people.update(owners or [])
        excerpt.add(cells)
        for counts, texts in zip(value_counts, cells, strict=True):
            counts.add(texts, owners)
    if not rows:
        raise InputError(
            f"{path} has a header and no rows to draft from. Give a sample with rows, or describe "
            "the columns in a data dictionary and add --dictionary."
        )

    units = len(people) or rows
    columns = [counts.summary() for counts in value_counts]
    warnings = _repeating_persons(columns[len(roles) :]) if person is None else []
    kept = {
        bare(name): (texts, table.form.decimal_of(name))
        for name, texts in zip(names[:judged], excerpt.columns, strict=False)
    }
    remark = (
        "Drafted from a sample. A job file is public: the coordinator and every site see it, and "
        "no privacy guarantee covers it. Ranges are rounded, and categories of fewer than "
        f"{rare_below(units)} {'rows' if person is None else 'people'} are left out, but the "
        "sample must still be fit to publish. Check every line before you submit."
    )
    whose = None if person is None else [*map(cell_key, excerpt.columns[len(targets)])]
    return Sample(
        outcomes=columns[: len(targets)],
        features=columns[len(roles) : judged],
        unusable=unusable,
        units=units,
        remarks=[remark, *warnings],
        notes=[*table.notes],
        cells=kept,
        is_whole=excerpt.share == 1,
        people=whose,
    )


def _labels_to_draft(table: Table, positions: Sequence[int]) -> list[dict[str, str]]:
    """Return the value labels of each column in which words label every value of the sample.

    A draft names those values by label, since another site's file may give them other codes.
    """
    labels = {at: table.form.labels.get(table.header[at], {}) for at in positions}
    worded = [at for at, it in labels.items() if it and not all(map(read_number, it.values()))]
    complete = {*worded}
    for batch in table.read(worded) if worded else ():
        for at, cells in zip(worded, batch, strict=True):
            if {*cells} - {"", *labels[at]}:
                complete.discard(at)
    return [labels[at] if at in complete else {} for at in positions]


def _repeating_persons(columns: Sequence[ColumnProfile]) -> list[str]:
    """Return one warning if a column looks like the ID of people who have several rows."""
    found = [it for it in columns if looks_like_repeating_persons(it.name, it.texts)]
    return [
        f"Warning: {quoted(column.name)} looks like a person's ID, and people have several rows. "
        "This job protects each row, and so protects people less than it says. Draft it again "
        f"with --person {shlex.quote(column.name)}"
        for column in sorted(found, key=lambda it: not names_a_person(it.name))[:1]
    ]


def _other_columns(
    header: Sequence[str], taken: Sequence[int]
) -> tuple[list[int], list[ExcludedColumn]]:
    """The positions of the remaining columns that a job could name, and the rest."""
    uses = Counter(map(cell_key, header))
    last_named = max(position for position, name in enumerate(header) if cell_key(name))
    positions, unusable = [], []
    for position, name in enumerate(header[: last_named + 1]):
        if not cell_key(name):
            unusable.append(ExcludedColumn(f"column {position + 1}", "no name"))
        elif uses[cell_key(name)] > 1:
            unusable.append(ExcludedColumn(bare(name), "the name is used more than once"))
        elif position not in taken:
            positions.append(position)
    return positions, unusable
