"""An evaluation's figures as rows of its two tables, and as lines for a terminal."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from blindsum_common.algorithms.studies.base import csv_file
from blindsum_common.algorithms.studies.grouping import ALL
from blindsum_common.algorithms.validation.figures import GroupFigures
from blindsum_common.metrics.estimates import Estimate, scores_of

EVALUATION_FILE = "evaluation.csv"
CALIBRATION_FILE = "calibration.csv"
EXTERNAL, HELD_OUT, MISSING = "external", "held-out", "missing"
_EVALUATION_COLUMNS = "group", "metric", "threshold", "value", "low", "high", "note"
_CALIBRATION_COLUMNS = "group", "rows", "predicted", "observed", "low", "high"
_HEADLINE_METRICS = "count", "auc", "rmse", "calibration_slope"
_MOST_HEADLINES = 14


@dataclass(frozen=True)
class Group:
    """Some units, and their figures."""

    name: str
    units: str  # Whether they are external, held out, or both. It is the note of their count.
    found: GroupFigures

    def withheld(self, why: str) -> Self:
        """The same group, with every figure withheld for this reason."""
        figures = [it._replace(estimate=Estimate.without_value(why)) for it in self.found.figures]
        return replace(self, found=GroupFigures(figures))


def label_of(by: str, label: str) -> str:
    """The name of a category's or a site's group, which is never that of a pooled group."""
    taken = label.partition(": ")[0] in (ALL, EXTERNAL, HELD_OUT, MISSING)
    return f"{by}={label}" if taken else label


def evaluation_rows(groups: Sequence[Group]) -> list[dict[str, Any]]:
    """The rows of `evaluation.csv`."""
    rows = []
    for group in groups:
        for metric, estimate, threshold in group.found.figures:
            note = estimate.withheld or (group.units if metric == "count" else "")
            cells = group.name, metric, threshold, *_numbers(estimate), note
            rows.append(dict(zip(_EVALUATION_COLUMNS, cells, strict=True)))
    return rows


def calibration_rows(groups: Sequence[Group]) -> list[dict[str, Any]]:
    """The rows of `calibration.csv`. A point whose outcome is withheld is left out."""
    points = (
        (group.name, round(rows), predicted, *_numbers(observed))
        for group in groups
        for rows, predicted, observed in group.found.curve
        if not observed.withheld
    )
    return [dict(zip(_CALIBRATION_COLUMNS, cells, strict=True)) for cells in points]


def files(groups: Sequence[Group]) -> dict[str, bytes]:
    """The files of the results folder."""
    contents = {
        EVALUATION_FILE: (_EVALUATION_COLUMNS, evaluation_rows(groups)),
        CALIBRATION_FILE: (_CALIBRATION_COLUMNS, calibration_rows(groups)),
    }
    return {
        name: csv_file(header, ([*row.values()] for row in rows))
        for name, (header, rows) in contents.items()
    }


def headlines(groups: Sequence[Group]) -> list[str]:
    """A line with the main figures of each of the first groups."""
    lines = []
    for group in groups[:_MOST_HEADLINES]:
        found = {it.metric: it.estimate for it in group.found.figures}
        main = {name: found[name] for name in _HEADLINE_METRICS if name in found}
        lines.append(f"  {group.name}: {scores_of(main if len(main) > 1 else found).scores_text()}")
    more = f"{len(groups) - len(lines)} more groups, and " if len(groups) > len(lines) else ""
    return [*lines, f"See {EVALUATION_FILE} for {more}all the figures."]


def _numbers(estimate: Estimate) -> tuple[float | None, ...]:
    return (None,) * 3 if estimate.withheld else (estimate.value, estimate.low, estimate.high)
