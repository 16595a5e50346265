"""Whether the time of a round tells a table with one person from the same table without her.

A real daemon runs each job many times, with and without her in a shuffled order. Its being the only
site makes the timing as easy to read as it can be. The last job is a control: under site privacy
no work is padded, so there the time should give her away.
"""

import argparse
import random
import statistics
from pathlib import Path

from harness import header, read_run, row, scratch
from scipy.stats import mannwhitneyu

import blindsum

JOB = """
name = "timing"
dataset = "clinic"

[task]
target = "state"
classes = ["rare", "absent"]
max_unknown = 1
model = "mlp"
columns.age = { min = 0, max = 100 }

[training]
rounds = 6
validation = 0

[privacy]
colluders = 0

[aggregation]
min_sites = 1
"""
# Only her rows are of a class that the job lists. Each job has its settings and her number of rows.
CASES = {
    "Record privacy, the only usable row": ({}, 1),
    "Record privacy, with local steps": ({"training.algorithm": "fedavg"}, 1),
    "Person privacy, 20,000 rows of hers": (
        {"privacy.unit": "person", "privacy.person": "id", "privacy.sample_rate": 1.0},
        20_000,
    ),
    "Control: site privacy, 20,000 rows of hers": ({"privacy.unit": "site"}, 20_000),
}


def write_table(path: Path, rows_of_hers: int) -> Path:
    others = [f"p{number},{20 + number % 70},usual\n" for number in range(2000)]
    path.write_text("".join(["id,age,state\n", *others, *["her,44,rare\n"] * rows_of_hers]))
    return path


def round_seconds(job: Path, table: Path, overrides: dict[str, object]) -> tuple[float, float]:
    """The first round, and the median of the others, from the plan to the end of the upload."""
    with scratch() as out:
        given = {"overrides": overrides, "engine": "processes", "quiet": True}
        run = read_run(blindsum.simulate(job, {"a": table}, out, **given), out)
    first, *later = (record.site_seconds["a"] for record in run.rounds)
    return first, statistics.median(later)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=15, help="of each table, for each job")
    runs = parser.parse_args().runs
    header("Job", "Round", "Median ms with her", "Without", "AUC of guessing by time", "p")
    with scratch() as folder:
        (job := folder / "job.toml").write_text(JOB)
        for name, (overrides, rows) in CASES.items():
            order = random.Random(0).sample([rows, 0] * runs, 2 * runs)
            times: dict[int, list[tuple[float, float]]] = {rows: [], 0: []}
            for count in order:
                table = write_table(folder / "table.csv", count)
                times[count].append(round_seconds(job, table, overrides))
            for at, which in enumerate(["First", "Later"]):
                present, absent = ([it[at] for it in times[count]] for count in (rows, 0))
                test = mannwhitneyu(present, absent)
                medians = (f"{1000 * statistics.median(it):.1f}" for it in (present, absent))
                row(name, which, *medians, f"{test.statistic / runs**2:.2f}", f"{test.pvalue:.2g}")


if __name__ == "__main__":
    main()
