"""The figures of an `evaluate` job, exactly, on a local table and by any of its columns."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from blindsum_common.algorithms.studies.grouping import ALL, MOST_GROUPS
from blindsum_common.algorithms.validation import figures
from blindsum_common.algorithms.validation.counts import Counts
from blindsum_common.algorithms.validation.tables import MISSING, Group, label_of
from blindsum_common.arrays import Array, Floats
from blindsum_common.errors import InputError
from blindsum_common.results.summary import Scores
from blindsum_common.settings.columns import Column, PlainSchema
from blindsum_common.settings.data import with_data
from blindsum_common.tabular.preprocessing import Preprocessing
from blindsum_common.tabular.reading.cells import MISSING_MARKERS, cell_key
from blindsum_common.tabular.reading.expressions.program import Program, source_columns
from blindsum_common.tabular.reading.expressions.steps import ExpressionError
from blindsum_common.tabular.reading.form import FormOptions
from blindsum_common.tabular.reading.header import locate
from blindsum_common.tabular.reading.rows import Rows, read_rows
from blindsum_common.tabular.reading.table import Table
from blindsum_common.tabular.settling.settle import load_rows, settle_for
from blindsum_common.text import aligned

_MOST_NUMBERS = 10
_ANY_NUMBER = Column(min=-1e30, max=1e30)


def subgroups(
    path: Path, options: FormOptions, by: str, model: Preprocessing, rows: Rows
) -> dict[str, Array]:
    """Which of `rows`, the model's cohort in a table, are in each group of a column.

    The groups are the model's categories, or else the column's values, or else its quartiles.
    """
    described = {cell_key(name): (name, it) for name, it in model.task.described.items()}
    if cell_key(by) in described:
        name, column = described[cell_key(by)]
        values = np.column_stack([rows.values, rows.target])[:, [*described].index(cell_key(name))]
        labels, places = ([*column.groups], values) if column.groups else _by_number(by, values)
    elif cell_key(by) in map(cell_key, model.data.derive):
        labels, places = _by_number(by, _derived(path, options, by, model))
    else:
        inside = slice(None) if rows.cohort is None else rows.cohort
        labels, places = _by_cell(path, settle_for(path, _names(by, model), options), by, inside)
    members = {label_of(by, label): places == place for place, label in enumerate(labels)}
    return members | {MISSING: np.isnan(places)}


@np.errstate(all="ignore")  # A target is scored as written, so a wild one can overflow.
def exact_groups(
    model: Preprocessing,
    outputs: Floats,
    target: Floats,
    members: dict[str, Array],
    thresholds: Sequence[float] | None,
) -> list[Group]:
    """The figures of all rows, and then of each group that has any."""
    cuts = figures.thresholds_of(model, thresholds)
    return [
        Group(name, "", _figures(model, outputs[own], target[own], cuts))
        for name, own in {ALL: np.ones(len(target), bool), **members}.items()
        if own.any()
    ]


def figure_lines(rows: Sequence[dict[str, Any]]) -> list[str]:
    """The rows of `evaluation.csv` as a small table for each group."""
    groups: dict[str, list[list[str]]] = {}
    for row in rows:
        name = row["metric"] + (f" at {row['threshold']:g}" if row["threshold"] else "")
        if row["value"] is None:
            text = f"undefined: {row['note']}"
        elif name == "count":
            text = f"{row['value']:,.0f}"
        else:
            interval = {name: (row["low"], row["high"])}
            text = Scores(metrics={name: row["value"]}, metrics_interval=interval).score_text(name)
        groups.setdefault(row["group"], []).append([f"  {name}", text])
    lines = []
    for group, cells in groups.items():
        lines += ["", f"{'All rows' if group == ALL else group}, with 95% intervals:"]
        lines += aligned(cells)
    return lines


def _figures(
    model: Preprocessing, outputs: Floats, target: Floats, thresholds: Sequence[float]
) -> figures.GroupFigures:
    classes, each = len(model.task.outcome.groups), Counts(np.ones(len(target)))
    if not classes:
        predicted = model.numbers(outputs)
        return figures.numeric_figures(each, predicted, predicted - target, predicted - target)
    truth = target.astype(np.int64)
    if classes > 2:
        logs = model.log_probabilities(outputs)
        losses = -logs[np.arange(len(truth)), truth]
        return figures.multiclass_figures(
            each, model.predicted_classes(logs) == truth, losses, losses
        )
    scores, places = np.unique(model.log_odds(outputs), return_inverse=True)
    cells = np.zeros((2, len(scores)))
    np.add.at(cells, (truth, places), 1)
    chosen = figures.classes_at(model, scores)
    return figures.binary_figures(Counts(cells), scores, scores, chosen, thresholds)


def _names(by: str, model: Preprocessing) -> list[str]:
    return [by, *source_columns(model.table_schema)]


def _derived(path: Path, options: FormOptions, by: str, model: Preprocessing) -> Floats:
    """A column that the model derives, and that is neither a feature nor its target."""
    schema = with_data(PlainSchema({by: _ANY_NUMBER, **model.task.described}), model.data)
    try:
        Program.of(schema).check()
    except ExpressionError:
        raise InputError(
            f"--by {by} is derived, and is not a number or one of the model's columns. Name a "
            "column that it is made from."
        ) from None
    return load_rows(path, schema, options=options).values[:, 0]


def _by_cell(path: Path, table: Table, by: str, inside: Array | slice) -> tuple[list[str], Floats]:
    """The groups of a column that the model does not describe."""
    every = [cell for (batch,) in table.read(locate(path, table, [by])) for cell in batch]
    cells = np.array(every, object)[inside].tolist()
    keys = {cell: cell_key(cell) for cell in dict.fromkeys(cells)}
    absent = {"", *MISSING_MARKERS}
    spellings = {key: cell.strip() for cell, key in reversed(keys.items()) if key not in absent}
    if len(spellings) <= MOST_GROUPS:
        order = {key: place for place, key in enumerate(sorted(spellings, key=_natural))}
        places = np.array([order.get(keys[cell], np.nan) for cell in cells], np.float64)
        return [spellings[key] for key in order], places
    values = read_rows(path, table, PlainSchema({by: _ANY_NUMBER})).values[inside, 0]
    if len(np.unique(values[~np.isnan(values)])) <= len(spellings) / 2:
        raise InputError(
            f"--by {by} has over {MOST_GROUPS} different values, which are not numbers. Name a "
            "column with fewer."
        )
    return _by_number(by, values)


def _natural(key: str) -> tuple[float, str]:
    """Sort numbers by their size, before any text."""
    try:
        return float(key), key
    except ValueError:
        return np.inf, key


def _by_number(by: str, values: Floats) -> tuple[list[str], Floats]:
    """A group for each of a few numbers, or else for each quartile."""
    numbers = values[~np.isnan(values)]
    if len(few := np.unique(numbers)) <= _MOST_NUMBERS:
        places = np.where(np.isnan(values), np.nan, np.searchsorted(few, values))
        return [f"{it:.10g}" for it in few], places
    cuts = np.unique(np.quantile(numbers, [0.25, 0.5, 0.75], method="lower"))
    places = np.where(np.isnan(values), np.nan, np.searchsorted(cuts, values))
    lows, highs = ["", *(f"{it:.10g} < " for it in cuts)], [*(f" <= {it:.10g}" for it in cuts), ""]
    return [f"{low}{by}{high}" for low, high in zip(lows, highs, strict=True)], places
