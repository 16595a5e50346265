"""How often a job's 95% intervals cover its model's true scores, over many simulated studies.

Each study has new rows at three sites, and runs the real protocol with the default privacy. The
truth is the model's score on 200,000 more rows. Training is short, since any model will do.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from harness import header, row, scratch
from safetensors.numpy import load_file
from sklearn.metrics import accuracy_score, roc_auc_score, root_mean_squared_error

import blindsum
from blindsum_common.arrays import Floats
from blindsum_common.results.summary import MODEL_FILE, PREPROCESSING_FILE
from blindsum_common.tabular.network import forward
from blindsum_common.tabular.preprocessing import Preprocessing

JOB = """
name = "coverage"
dataset = "clinic"
assess = "never"

[training]
rounds = 5
evaluate_every = 4
server_learning_rate = 0.2

[task]
target = "y"
columns.a = { min = -4, max = 4 }
columns.b = { min = -4, max = 4 }
"""
# The rows at each site, and the log odds of an average row, if the target is a class.
STUDIES = {"Common (30%)": (700, -1.05), "Rare (2%)": (4000, -4.5), "A number": (700, None)}


def draw(random: np.random.Generator, rows: int, odds: float | None) -> tuple[Floats, Floats]:
    features = random.normal(size=(rows, 2)).round(3)
    signal = features @ [1.0, -0.5]
    if odds is None:
        return features, (signal + random.normal(size=rows)).round(3)
    return features, 1.0 * (signal + odds > random.logistic(size=rows))


def true_scores(results: Path, features: Floats, target: Floats) -> dict[str, float]:
    scale = Preprocessing.model_validate(json.loads((results / PREPROCESSING_FILE).read_text()))
    outputs = forward(load_file(results / MODEL_FILE), scale.features(features))
    if scale.task.classes is None:
        return {"rmse": root_mean_squared_error(target, scale.numbers(outputs))}
    chance = np.exp(scale.log_probabilities(outputs)[:, 1])
    return {"auc": roc_auc_score(target, chance), "accuracy": accuracy_score(target, chance > 0.5)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=200, help="of each kind")
    count, random = parser.parse_args().studies, np.random.default_rng(0)
    header("Outcome", "Rows", "Metric", "Given", "Covered", "Median width")
    for name, (rows, odds) in STUDIES.items():
        found: dict[str, list[tuple[bool, float]]] = {}
        population = draw(random, 200_000, odds)
        for _ in range(count):
            with scratch() as folder:
                target = "min = -7\nmax = 7" if odds is None else "classes = [0, 1]"
                (job := folder / "job.toml").write_text(JOB + target)
                sites = {site: folder / f"{site}.csv" for site in "abc"}
                for path in sites.values():
                    table = np.column_stack(draw(random, rows, odds))
                    np.savetxt(path, table, "%g", ",", header="a,b,y", comments="")
                summary = blindsum.simulate(job, sites, folder / "out", quiet=True)
                for metric, truth in true_scores(folder / "out", *population).items():
                    if interval := summary.metrics_interval.get(metric):
                        low, high = interval
                        found.setdefault(metric, []).append((low <= truth <= high, high - low))
        for metric, results in found.items():
            covered, widths = np.transpose(results)
            figures = len(results), f"{covered.mean():.1%}", f"{np.median(widths):.3f}"
            row(name, f"{3 * rows:,}", metric, *figures)


if __name__ == "__main__":
    main()
