"""What a sample, or else a data dictionary, says about the columns of a study."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeAlias

from blindsum.drafting.columns.judge import judge_feature, judge_quantity, judge_target
from blindsum.drafting.columns.relations import Cells, read_column
from blindsum.drafting.dictionary import as_target, read_dictionary
from blindsum.drafting.entries import Code, ColumnDescription, ExcludedColumn
from blindsum.drafting.sample import read_sample
from blindsum_common.arrays import Floats
from blindsum_common.tabular.reading.form import FormOptions

# A quantity is a number however few its values are. The groups are those of --by.
Role: TypeAlias = Literal["target", "event", "quantity", "groups"]


@dataclass(frozen=True)
class Source:
    """The columns that have a role, and the others."""

    named: dict[Role, ColumnDescription | ExcludedColumn]
    others: list[ColumnDescription | ExcludedColumn]
    remarks: list[str]
    cells: Cells | None = None  # Of a sample.
    labels: dict[Code, str] = field(default_factory=dict)  # A dictionary's, of the event's codes.

    def values(self, entry: ColumnDescription) -> Floats | None:
        """Return a column as a site would read it, if there is a sample."""
        return read_column(entry, *self.cells[entry.name]) if self.cells else None


def from_sample(
    path: Path,
    roles: dict[Role, str],
    person: str | None,
    features: Sequence[str] | None,
    options: FormOptions,
) -> Source:
    """Judge a sample's columns. Bounds hold all of its values, since clipping biases estimates."""
    sample = read_sample(path, [*roles.values()], person, features, options)
    named: dict[Role, ColumnDescription | ExcludedColumn] = {}
    for role, column in zip(roles, sample.outcomes, strict=True):
        if role == "quantity":
            named[role] = judge_quantity(column, sample.units)
        elif role == "groups":
            named[role] = judge_feature(column, sample.units, chosen=True)
        else:
            named[role] = judge_target(column, sample.units, role)
    others = [
        judge_feature(column, sample.units, chosen=features is not None, keep_tails=True)
        for column in sample.features
    ]
    remarks = [*sample.remarks, *sample.notes]
    return Source(named, [*others, *sample.unusable], remarks, sample.cells)


def from_dictionary(
    path: Path,
    roles: dict[Role, str],
    person: str | None,
    features: Sequence[str] | None,
    options: FormOptions,
) -> Source:
    """Take the columns as a data dictionary describes them."""
    found = read_dictionary(path, [*roles.values()], person, features, options)
    named = dict(zip(roles, found.outcomes, strict=True))
    labels = dict(zip(roles, found.labels, strict=True))
    for role in roles.keys() & {"target", "event"}:
        named[role] = as_target(path, named[role], labels[role], role)
    return Source(named, found.features, found.remarks, labels=labels.get("event", {}))
