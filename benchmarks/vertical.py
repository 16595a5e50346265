"""The credit example with three real daemons, and what its gradients tell a feature party."""

import argparse
import csv
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
from harness import EXAMPLES, existing, header, module, row, scratch
from sklearn.metrics import roc_auc_score

import blindsum
from blindsum_client.executors.interface import Request, SplitStep
from blindsum_client.executors.pytorch.split.executor import SplitExecutor
from blindsum_common.arrays import Floats

sys.path.append(str(EXAMPLES.parent / "tests"))
from support.real import RealFederation

JOB, TARGET = EXAMPLES / "credit" / "job.toml", "default payment next month"


def read(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def deployed(sites: dict[str, Path], folder: Path, epsilon: float | None, seed: int) -> None:
    """The bank withholds every fifth customer from training, and then has them scored."""
    everyone = read(sites["bank"])
    with RealFederation(folder) as federation:
        write(folder / "bank.csv", [it for it in everyone if int(it["ID"]) % 5])
        policy = "allow_vertical = true\nallow_exact_labels = true\n"
        federation.populate(sites | {"bank": folder / "bank.csv"}, policy)
        federation.start_all(*sites)
        settings = {"dataset": "clinic", "seed": seed, "privacy.label_epsilon": epsilon}
        began = time.monotonic()
        trained = federation.until(federation.send(JOB, settings))
        seconds = time.monotonic() - began
        write(folder / "bank.csv", test := [it for it in everyone if not int(it["ID"]) % 5])
        scoring = federation.until(federation.send(JOB, settings | {"task.score": trained.id}))
    scores = read(folder / "bank" / "jobs" / scoring.id / "state" / "scores.csv")
    pairs = [(t[TARGET], float(s["p_1"])) for t, s in zip(test, scores, strict=True) if s["p_1"]]
    aucs = trained.metrics["auc"], roc_auc_score(*zip(*pairs, strict=True))
    row(epsilon, seed, f"{trained.shared_ids:,}", *(f"{auc:.3f}" for auc in aucs), f"{seconds:.0f}")


def write(path: Path, rows: list[dict[str, str]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def guessed(sites: dict[str, Path], folder: Path, epsilon: float | None) -> None:
    """The direction test of Li et al. (2022): a gradient points one way for each label.

    The insurer splits its last round's gradients by their main direction, and takes the smaller
    side for the defaults.
    """
    seen: list[tuple[list[str], Floats]] = []
    compute, rounds = SplitExecutor.compute, 3

    def watching(executor: SplitExecutor, request: Request, out: Floats) -> None:
        asked = executor._setup.site, request.query, request.round
        if asked == ("insurer", SplitStep.UPDATE.name, rounds):
            ids = [executor._rows.ids[at] for at in executor._inputs["rows"].view(np.int64)]
            seen.append((ids, executor._given("gradient").numpy()))
        compute(executor, request, out)

    settings = {"training.rounds": rounds, "privacy.label_epsilon": epsilon}
    with mock.patch.object(SplitExecutor, "compute", watching):
        blindsum.simulate(JOB, sites, folder, overrides=settings, quiet=True)
    labels = {it["ID"]: it[TARGET] == "1" for it in read(sites["bank"])}
    truth = np.array([labels[name] for ids, _ in seen for name in ids])
    gradients = np.concatenate([gradient for _, gradient in seen])
    side = gradients @ np.linalg.svd(gradients, full_matrices=False)[2][0] > 0
    guesses = side if side.mean() < 0.5 else ~side
    row(epsilon, *(f"{100 * np.mean(it == truth):.1f}" for it in (guesses, False)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=existing, help="the folder of the credit-card table")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    with scratch() as folder:
        sites = module(JOB.parent / "prepare.py").prepare(arguments.source, folder)
        header("Label epsilon", "Seed", "Shared IDs", "Validation AUC", "Test AUC", "Seconds")
        for epsilon in None, 3.0:
            for seed in range(arguments.seeds):
                with scratch() as run:
                    deployed(sites, run, epsilon, seed)
        header("Label epsilon", "Labels guessed right, %", "By always guessing no default")
        for epsilon in None, 3.0, 1.0:
            guessed(sites, folder / "out", epsilon)


if __name__ == "__main__":
    main()
