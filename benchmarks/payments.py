"""A skewed target: next month's payment in the credit data, from an unedited draft."""

import argparse
import csv
import statistics

from harness import existing, header, row, scratch, write_rows

import blindsum
from blindsum.drafting import draft_job
from blindsum.models.prediction import predict
from blindsum.models.scoring import evaluate

TARGET = "PAY_AMT1"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=existing, help="the credit data, as CSV")
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    _, names, *rows = csv.reader(arguments.table.read_text(encoding="utf-8").splitlines())
    training = [it for it in rows if int(it[0]) % 5]
    true_mean = statistics.mean(float(it[names.index(TARGET)]) for it in rows[4::5])
    header("Reported RMSE", "Test RMSE", "Mean prediction over the test rows' mean")
    with scratch() as folder:
        test = write_rows(folder / "test.csv", [names, *rows[4::5]])
        sample = write_rows(folder / "sample.csv", [names, *training])
        (job := folder / "job.toml").write_text(draft_job(sample, target=TARGET, dataset="credit"))
        sites = {
            f"s{at}": write_rows(folder / f"{at}.csv", [names, *training[at::3]]) for at in range(3)
        }
        for _ in range(arguments.runs):
            summary = blindsum.simulate(job, sites, out := folder / "out", quiet=True)
            predict(out, test, folder / "predicted.csv")
            _, *predicted = (folder / "predicted.csv").read_text(encoding="utf-8").split()
            ratio = statistics.mean(map(float, predicted)) / true_mean
            row(
                summary.score_text("rmse"),
                f"{evaluate(out, test).metrics['rmse']:,.0f}",
                f"{ratio:.3f}",
            )


if __name__ == "__main__":
    main()
