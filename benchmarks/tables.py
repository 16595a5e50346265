"""The three table examples with every setting at its default, scored on their test rows."""

import argparse
import contextlib
import io
import statistics

from harness import EXAMPLES, existing, header, module, row, scratch

import blindsum
from blindsum.models.scoring import evaluate

NAMES = ("stroke", "heart", "diabetes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in NAMES:
        parser.add_argument(f"--{name}", type=existing, help="the folder of its downloaded files")
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    header("Example", "Sites", "Test rows", "Epsilon", "Mean test AUC", "Lowest", "Highest")
    for name in NAMES:
        if source := getattr(arguments, name):
            with scratch() as folder:
                with contextlib.redirect_stdout(io.StringIO()):
                    module(EXAMPLES / name / "prepare.py").prepare(source, folder)
                sites = {path.stem: path for path in (folder / "sites").iterdir()}
                scores = []
                for _ in range(arguments.runs):
                    job, out = EXAMPLES / name / "job.toml", folder / "results"
                    summary = blindsum.simulate(job, sites, out, quiet=True)
                    result = evaluate(out, folder / "test.csv")
                    scores.append(result.metrics["auc"])
            figures = (f"{pick(scores):.3f}" for pick in (statistics.mean, min, max))
            row(name, len(sites), f"{result.rows:,}", f"{summary.epsilon:.2f}", *figures)


if __name__ == "__main__":
    main()
