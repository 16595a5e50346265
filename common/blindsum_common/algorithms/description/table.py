"""The lines of `description.csv`."""

import math
from collections.abc import Collection, Iterator, Sequence

from blindsum_common.algorithms.description.histogram import QUARTILES
from blindsum_common.algorithms.description.queries import Layout
from blindsum_common.algorithms.description.totals import Totals
from blindsum_common.algorithms.studies.base import Cell, csv_file
from blindsum_common.algorithms.studies.grouping import ALL, SITE
from blindsum_common.metrics.estimates import Estimate
from blindsum_common.settings.columns import match_key

HEADER = ("group", "column", "statistic", "value", "low", "high", "note")
STATISTICS = ("count", "mean", "sd", *QUARTILES, "missing", "smd")

# The interquartile range of a normal distribution, in standard deviations.
_NORMAL_IQR = 1.349

Figures = dict[str, Estimate]  # By statistic.


def description_file(totals: Totals) -> bytes:
    return csv_file(HEADER, _lines(totals))


def group_names(layout: Layout) -> list[str]:
    """What the results call `all`, and each group."""
    return [ALL, *_distinct(layout.groups[1:], layout.by_column or SITE, [ALL])]


def _lines(totals: Totals) -> Iterator[Sequence[Cell]]:
    layout = totals.layout
    columns = {
        name: _number(totals, name) if name in layout.numbers else _categories(totals, name)
        for name in layout.columns
    }
    for group, label in enumerate(group_names(layout)):
        yield _line(label, "", "count", totals.count(group))
        for name, figures in columns.items():
            for statistic, estimate in figures.get(group, {}).items():
                yield _line(label, name, statistic, estimate)


def _line(group: str, column: str, statistic: str, it: Estimate) -> Sequence[Cell]:
    if it.withheld:
        return [group, column, statistic, None, None, None, f"not estimable: {it.withheld}"]
    return [group, column, statistic, it.value, it.low, it.high, ""]


def _number(totals: Totals, name: str) -> dict[int, Figures]:
    """A number's figures in each group."""
    found, moments, whole = {}, [], totals.is_whole(name)
    for group in range(len(totals.layout.groups)):
        histogram = totals.histogram(name, group)
        quartiles = {key: histogram.quantile(level, whole) for key, level in QUARTILES.items()}
        q1, q3 = quartiles["q1"].value, quartiles["q3"].value
        spread = 0.0 if q1 is None or q3 is None else math.fabs(q3 - q1) / _NORMAL_IQR
        moments.append(own := totals.moments(name, group, spread))
        found[group] = {"mean": own.mean, "sd": own.sd, **quartiles}
        found[group]["missing"] = totals.missing(name, group)
        if group > 1:
            found[group]["smd"] = own.difference(moments[1])
    return found


def _categories(totals: Totals, name: str) -> dict[int, Figures]:
    """A categorical column's figures in each group. The groups' own column has those of `all`."""
    layout, found = totals.layout, {}
    labels = _distinct([*layout.columns[name].groups], name, STATISTICS)
    for group in range(1 if name == layout.by_column else len(layout.groups)):
        shares = totals.categories(name, group)
        found[group] = dict(zip(labels, shares.estimates(), strict=True))
        found[group]["missing"] = totals.missing(name, group)
        if group > 1:
            found[group]["smd"] = shares.difference(totals.categories(name, 1))
    return found


def _distinct(labels: Sequence[str], column: str, reserved: Collection[str]) -> list[str]:
    """Write a label as `COLUMN=label` where it would otherwise read as a reserved word."""
    taken, found = set(labels), []
    for label in labels:
        name = label
        if match_key(label) in reserved:
            while name in taken:
                name = f"{column}={name}"
            taken.add(name)
        found.append(name)
    return found
