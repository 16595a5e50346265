"""The main figures of a study, and the widths of their intervals in its results."""

import csv
import io
from collections.abc import Iterator, Mapping
from typing import TypeAlias

from blindsum_common.algorithms.description.algorithm import DESCRIPTION_FILE
from blindsum_common.algorithms.description.table import STATISTICS
from blindsum_common.algorithms.regression.estimates import ESTIMATES_FILE
from blindsum_common.algorithms.studies.grouping import ALL
from blindsum_common.algorithms.survival.curves import CURVES_FILE, time_grid
from blindsum_common.algorithms.survival.task import SurvivalTask
from blindsum_common.algorithms.validation.tables import EVALUATION_FILE
from blindsum_common.job.spec import Job

Files: TypeAlias = Mapping[str, bytes]
Line: TypeAlias = dict[str, str]
# A results file, and the cells by which one of its lines is known.
Key: TypeAlias = tuple[str, ...]

_KEYS = {
    DESCRIPTION_FILE: ("group", "column", "statistic"),
    CURVES_FILE: ("group", "time"),
    ESTIMATES_FILE: ("term",),
    EVALUATION_FILE: ("group", "metric", "threshold"),
}
_OF_EACH_GROUP = "auc", "rmse", "calibration_slope"
_OF_ALL = *_OF_EACH_GROUP, "accuracy", "sensitivity", "specificity"


def widths(files: Files) -> dict[Key, float]:
    """Return the width of every interval in a job's results. A figure that is withheld has none."""
    return {
        _key(name, line): float(line["high"]) - float(line["low"])
        for name in _KEYS
        for line in _lines(files, name)
        if line["low"] and line["high"]
    }


def main_figures(job: Job, exact: Files) -> dict[Key, str]:
    """Choose and name the figures to show, from the job's results without noise."""
    figures = dict(_described(_lines(exact, DESCRIPTION_FILE)))
    if isinstance(job.task, SurvivalTask):
        figures |= _survival(job.task, _lines(exact, CURVES_FILE))
    for line in _lines(exact, ESTIMATES_FILE):
        if not line["term"].startswith("(intercept"):
            figures[_key(ESTIMATES_FILE, line)] = line["term"]
    return figures | dict(_evaluated(_lines(exact, EVALUATION_FILE)))


def _lines(files: Files, name: str) -> list[Line]:
    return [*csv.DictReader(io.StringIO(files.get(name, b"").decode()))]


def _key(name: str, line: Line) -> Key:
    return name, *(line[heading] for heading in _KEYS[name])


def _described(lines: list[Line]) -> Iterator[tuple[Key, str]]:
    """The count, each mean and each column's largest share, of all and of the smallest group."""
    counts = {line["group"]: float(line["value"]) for line in lines if not line["column"]}
    groups = sorted(counts.keys() - {ALL}, key=lambda group: (counts[group], group))
    shown = [ALL, *groups[:1]]
    columns: dict[tuple[str, str], list[Line]] = {}
    for line in lines:
        is_main = not line["column"] or line["statistic"] == "mean"
        if line["group"] in shown and (is_main or line["statistic"] not in STATISTICS):
            columns.setdefault((line["group"], line["column"]), []).append(line)
    for (group, column), own in columns.items():
        line = max(own, key=lambda it: float(it["value"] or 0))
        statistic = line["statistic"]
        name = f"{statistic} {column}" if statistic in STATISTICS else f"share {column}={statistic}"
        yield _key(DESCRIPTION_FILE, line), _in_group(name.strip(), group)


def _survival(task: SurvivalTask, lines: list[Line]) -> dict[Key, str]:
    """Each group's survival halfway, and at the last time that its curve reaches without noise."""
    grid = [f"{time:.10g}" for time in time_grid(task, private=True)]
    reached: dict[str, list[str]] = {}
    for line in lines:
        if line["time"] in grid[1:]:
            reached.setdefault(line["group"], []).append(line["time"])
    return {
        (CURVES_FILE, group, time): _in_group(f"survival at {time}", group)
        for group, times in reached.items()
        for time in (times[(len(times) - 1) // 2], times[-1])
    }


def _evaluated(lines: list[Line]) -> Iterator[tuple[Key, str]]:
    counts = {line["group"]: line for line in lines if line["metric"] == "count"}
    is_multiclass = not any(line["metric"] in _OF_EACH_GROUP for line in lines)
    for line in lines:
        group = line["group"]
        if group == counts[ALL]["note"] or counts[group]["value"] == "0":
            continue  # It is the only kind of site, and so the same as all, or it has no units.
        if line["metric"] in (_OF_ALL if group == ALL or is_multiclass else _OF_EACH_GROUP):
            name = " at ".join(filter(None, [line["metric"], line["threshold"]]))
            yield _key(EVALUATION_FILE, line), _in_group(name, group)


def _in_group(name: str, group: str) -> str:
    return name if group == ALL else f"{name} in {group}"
