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
from blindsum_common.settings.columns import Column, PlainSchema, match_key
from blindsum_common.tabular.preprocessing import Preprocessing
from blindsum_common.tabular.reading.cells import MISSING_MARKERS, cell_key
from blindsum_common.tabular.reading.header import locate
from blindsum_common.tabular.reading.rows import read_rows
from blindsum_common.tabular.reading.table import Table
from blindsum_common.text import aligned


def subgroups(path: Path, table: Table, by: str, model: Preprocessing) -> dict[str, Array]:
    """Which of a table's rows are in each group of a column.

    The groups are the model's categories, or else the column's values, or else its quartiles.
    """
    known = {match_key(name): column for name, column in model.task.described.items()}
    column = known.get(match_key(by))
    if column and column.groups:
        labels, places = [*column.groups], _read(path, table, by, column)
    else:
        labels, places = _by_value(path, table, by, column.missing if column else [])
    if len(labels) > MOST_GROUPS:
        labels, places = _by_quartile(path, table, by, column.missing if column else [])
    members = {label_of(by, label): places == place for place, label in enumerate(labels)}
    return members | {MISSING: np.isnan(places)}


@np.errstate(all="ignore")  # A target is scored as written, so a wild one can overflow.
def exact_groups(
    model: Preprocessing,
    outputs: Floats,
    target: Floats,
    members: dict[str, Array],
    thresholds: Sequence[float],
) -> list[Group]:
    """The figures of all rows, and then of each group that has any."""
    return [
        Group(name, "", _figures(model, outputs[own], target[own], thresholds))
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
        return figures.multiclass_figures(each, logs.argmax(axis=1) == truth, losses, losses)
    scores, places = np.unique(model.log_odds(outputs), return_inverse=True)
    cells = np.zeros((2, len(scores)))
    np.add.at(cells, (truth, places), 1)
    return figures.binary_figures(Counts(cells), scores, scores, thresholds)


def _read(path: Path, table: Table, by: str, column: Column) -> Floats:
    return read_rows(path, table, PlainSchema({by: column})).values[:, 0]


def _by_value(path: Path, table: Table, by: str, missing: list[Any]) -> tuple[list[str], Floats]:
    cells = [cell for (batch,) in table.read(locate(path, table, [by])) for cell in batch]
    keys = {cell: cell_key(cell) for cell in dict.fromkeys(cells)}
    absent = {"", *MISSING_MARKERS, *map(match_key, missing)}
    spellings = {key: cell.strip() for cell, key in reversed(keys.items()) if key not in absent}
    order = {key: place for place, key in enumerate(sorted(spellings, key=_natural))}
    places = np.array([order.get(keys[cell], np.nan) for cell in cells], np.float64)
    return [spellings[key] for key in order], places


def _natural(key: str) -> tuple[float, str]:
    """Sort numbers by their size, before any text."""
    try:
        return float(key), key
    except ValueError:
        return np.inf, key


def _by_quartile(path: Path, table: Table, by: str, missing: list[Any]) -> tuple[list[str], Floats]:
    values = _read(path, table, by, Column(min=-1e30, max=1e30, missing=missing))
    numbers = values[~np.isnan(values)]
    if len(np.unique(numbers)) <= MOST_GROUPS / 2:
        raise InputError(
            f"--by {by} has over {MOST_GROUPS} different values, which are not numbers. Name a "
            "column with fewer."
        )
    cuts = np.unique(np.quantile(numbers, [0.25, 0.5, 0.75], method="lower"))
    places = np.where(np.isnan(values), np.nan, np.searchsorted(cuts, values))
    lows, highs = ["", *(f"{it:.10g} < " for it in cuts)], [*(f" <= {it:.10g}" for it in cuts), ""]
    return [f"{low}{by}{high}" for low, high in zip(lows, highs, strict=True)], places
