"""How often the 95% intervals of an `evaluate` job cover a model's true figures.

    python benchmarks/validation.py [REPEATS] [CASE ...]

Each repeat draws new rows for three sites, and runs the job in memory with its real noise. The true
figures are those of 500,000 rows. A twentieth of the rows are in the subgroup.
"""

import csv
import io
import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from blindsum.jobs.submission import Submission
from blindsum.models.subgroups import exact_groups
from blindsum.simulation.in_memory import run_in_memory
from blindsum_common.algorithms.validation.tables import evaluation_rows
from blindsum_common.algorithms.validation.task import Trained
from blindsum_common.job.spec import Job
from blindsum_common.job.study import Study
from blindsum_common.tabular.network import forward
from blindsum_common.tabular.preprocessing import Preprocessing
from blindsum_common.tabular.reading.rows import Rows


class Case(NamedTuple):
    """Made-up rows, whose outcome follows the model's output with some error in its slope."""

    epsilon: float
    rows: int
    classes: int = 2  # Zero for a number.
    prior: float = -1.0  # The model's output for a typical row of those that trained it.
    shift: float = 0.0  # How far these rows' outputs are from that.
    spread: float = 1.3  # Their standard deviation.
    slope: float = 0.8
    each: int = 0  # Under person privacy, each person's rows.


CASES = {
    "common-3": Case(3, 3000),
    "common-1": Case(1, 3000),
    "rare-3": Case(3, 12000, prior=-4.5),
    "rare-1": Case(1, 12000, prior=-4.5),
    "shifted": Case(3, 30000, prior=-4.0, shift=3.0, spread=0.5),
    "steep": Case(3, 3000, spread=0.5, slope=2.5),
    "persons": Case(3, 3000, each=3),
    "classes": Case(3, 3000, classes=3),
    "number-3": Case(3, 3000, classes=0),
    "number-1": Case(1, 3000, classes=0),
}
COLUMNS = {"marker": {"min": -20.0, "max": 20.0}, "group": {"categories": ["rest", "subgroup"]}}


def model_of(case):
    target = {"classes": [*range(case.classes)]} if case.classes else {"min": -20.0, "max": 20.0}
    slopes = [-1.0, 0.0, 1.0] if case.classes > 2 else [1.0]
    preprocessing = Preprocessing.model_validate(
        {
            "task": {"target": "outcome", "columns": COLUMNS, **target},
            "inputs": [{"centre": 0.0, "scale": 1.0}] * 5,
            "limit": 100.0,
            "output_centre": [case.prior] * len(slopes),
            "output_scale": 1.0,
        }
    )
    weights = np.outer(slopes, [1, 0, 0, 0, 0]).astype(np.float32)
    return preprocessing, {"0.weight": weights, "0.bias": np.zeros(len(slopes), np.float32)}


def rows_of(case, count, random):
    each = case.each or 1
    marker = np.repeat(random.normal(0, case.spread, count // each), each)
    luck = random.logistic(size=count // each) if case.classes else random.standard_t(6, count)
    target = case.slope * marker + case.prior + case.shift + 0.2 + np.repeat(luck, each)
    if case.classes:
        target = 1.0 * np.digitize(target, [0] if case.classes == 2 else [-2, 0])
    group = np.repeat(random.random(count // each) < 0.05, each)
    values, unknown = np.column_stack([marker + case.shift, group]), np.zeros((len(group), 3), bool)
    return Rows(values, target, np.arange(len(group)) // each, unknown=unknown)


def measure(case, repeats, random):
    """For each group and metric, whether each interval that was given covered, and its width."""
    model, tensors = model_of(case)
    thresholds = [round(1 / (1 + np.exp(-case.prior - case.shift)), 3)] * (case.classes == 2)
    trained = {"preprocessing": model.model_dump(mode="json"), "dataset": "d", "sites": []}
    trained |= {"weights": Trained.encoded(model, tensors), "validation": 0.0}
    task = {"kind": "evaluate", "model": "m", "by": "group", "trained": trained}
    job = {"name": "n", "dataset": "d", "task": task | {"thresholds": [*map(float, thresholds)]}}
    job["privacy"] = {"epsilon": case.epsilon, "unit": "person" if case.each else "record"}
    study = Study.parse("job", Submission.build(Job.model_validate(job), Path()).package)

    many = rows_of(case._replace(each=0), 500_000, random)
    outputs = forward(tensors, model.features(many.values))
    exact = evaluation_rows(exact_groups(model, outputs, many.target, {}, thresholds))
    truth = {row["metric"]: row["value"] for row in exact if row["metric"] != "count"}
    found = {group: defaultdict(list) for group in ("all", "subgroup")}
    for _ in range(repeats):
        sites = {site: rows_of(case, case.rows // 3, random) for site in "abc"}
        text = run_in_memory(study, sites, random).files["evaluation.csv"].decode()
        for row in csv.DictReader(io.StringIO(text)):
            if row["group"] in found and row["metric"] in truth and row["value"]:
                low, high = float(row["low"]), float(row["high"])
                covered = low <= truth[row["metric"]] <= high
                found[row["group"]][row["metric"]].append((covered, high - low))
    return found


def main(repeats="200", *names):
    print(f"{'case':<10}{'group':<10}{'metric':<24}{'given':>6}{'covered':>9}{'width':>8}")
    for name in names or CASES:
        for group, metrics in measure(CASES[name], int(repeats), np.random.default_rng(0)).items():
            for metric, results in metrics.items():
                covered, widths = np.transpose(results)
                figures = f"{len(results):>6}{covered.mean():>9.1%}{np.median(widths):>8.3f}"
                print(f"{name:<10}{group:<10}{metric:<24}{figures}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
