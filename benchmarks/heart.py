"""The four heart-disease hospitals, under FLamby's protocol."""

import argparse
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, TypeAlias

import numpy as np
import torch
from harness import JOBS, accuracy, existing, header, module, row, scratch, simulate
from safetensors.torch import save_file
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import blindsum
from blindsum.models import scoring

JOB, TABLE_JOB = JOBS / "heart" / "job.toml", JOBS / "heart" / "table.toml"
TASK = module(JOB.parent / "task.py").Heart()
HOSPITALS = ("cleveland", "hungarian", "switzerland", "va")
HEADER = "age,sex,cp,trestbps,chol,fbs,restecg,thalach,exang,oldpeak,num"
CP, RESTECG = 2, 6
SEEDS = range(42, 47)
FOLDS = 3
SERVER_RATES = (0.01, 0.03, 0.1, 0.3)

Tables: TypeAlias = dict[str, np.ndarray]  # Rows under HEADER, by hospital.


def split(source: Path) -> tuple[Tables, Tables]:
    train, test = {}, {}
    for name in HOSPITALS:
        table = np.genfromtxt(source / f"processed.{name}.data", delimiter=",")
        table = np.delete(table, [10, 11, 12], axis=1)  # slope, ca, thal
        table = table[~np.isnan(table).any(axis=1)]
        strata = None if name == "switzerland" else table[:, -1] > 0
        train[name], test[name] = train_test_split(
            table, train_size=0.66, test_size=1.0 - 0.66, random_state=43, stratify=strata
        )
    return train, test


def pool(tables: Tables) -> np.ndarray:
    return np.concatenate(list(tables.values()))


def encode(table: np.ndarray, by: np.ndarray) -> tuple[Tensor, Tensor]:
    """The 13 features, standardised with the statistics of the rows `by`, and the labels."""

    def features(rows: np.ndarray) -> Tensor:
        levels = rows[:, [CP]] == [2, 3, 4], rows[:, [RESTECG]] == [1, 2]
        return torch.tensor(np.hstack([np.delete(rows, [CP, RESTECG, -1], axis=1), *levels]))

    spread, centre = torch.std_mean(features(by), dim=0)
    scaled = (features(table) - centre) / (spread + 1e-9)
    return scaled.float(), torch.tensor(table[:, -1] > 0).float()


def federate(train: Tables, overrides: Mapping[str, Any]) -> nn.Module:
    with scratch() as folder:
        for name, table in train.items():
            features, labels = encode(table, table)
            save_file({"features": features.contiguous(), "labels": labels}, folder / name)
        return simulate(JOB, {name: folder / name for name in train}, overrides).model(TASK)


def fedadam(rate: float) -> dict[str, Any]:
    return {"training.server_optimizer": "adam", "training.server_learning_rate": rate}


def held_out_loss(train: Tables, rate: float) -> float:
    """By cross-validation within the training rows."""
    losses = []
    for fold in range(FOLDS):
        part = slice(fold, None, FOLDS)
        rest = {name: np.delete(table, part, axis=0) for name, table in train.items()}
        held = pool({name: table[part] for name, table in train.items()})
        model = federate(rest, fedadam(rate) | {"seed": fold})
        losses.append(TASK.loss(model, encode(held, pool(rest))).mean().item())
    print(f"FedAdam at {rate}: held-out loss {fmean(losses):.4f}", file=sys.stderr)
    return fmean(losses)


def protocol_scores(train: Tables, test: Tables, overrides: Mapping[str, Any]) -> list[float]:
    model = federate(train, overrides)
    pairs = [(pool(test), pool(train)), *((test[name], train[name]) for name in HOSPITALS)]
    return [accuracy(TASK, model, TensorDataset(*encode(*pair))) for pair in pairs]


def table_scores(train: Tables, test: Tables, overrides: Mapping[str, Any]) -> list[float]:
    with scratch() as folder:

        def write(name: str, table: np.ndarray) -> Path:
            np.savetxt(folder / f"{name}.csv", table, "%g", ",", header=HEADER, comments="")
            return folder / f"{name}.csv"

        sites = {name: write(name, table) for name, table in train.items()}
        blindsum.simulate(TABLE_JOB, sites, folder / "out", overrides=overrides, quiet=True)
        return [
            scoring.evaluate(folder / "out", write("test", table)).metrics["accuracy"]
            for table in (pool(test), *test.values())
        ]


def pooled_scores(train: Tables, test: Tables) -> list[float]:
    model = LogisticRegression(max_iter=2000).fit(*encode(pool(train), pool(train)))
    return [model.score(*encode(table, pool(train))) for table in (pool(test), *test.values())]


def report(name: str, runs: Iterable[list[float]]) -> None:
    """Each run has its accuracy on the pooled test rows, and then on each hospital's."""
    columns = zip(*((pooled, fmean(each)) for pooled, *each in runs), strict=True)
    row(name, *(f"{fmean(c):.3f}" + (f" ± {stdev(c):.3f}" if len(c) > 1 else "") for c in columns))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=existing, help="the folder that holds processed.*.data")
    try:
        train, test = split(parser.parse_args().source)
    except OSError as error:
        parser.error(str(error))
    print(f"{len(pool(train))} training rows, {len(pool(test))} test rows", file=sys.stderr)
    rate = min(SERVER_RATES, key=lambda rate: held_out_loss(train, rate))

    header("Method", "Accuracy on the pooled test rows", "Mean over hospitals")
    methods = [
        ("FedAvg", protocol_scores, {}),
        (f"FedAdam, rate {rate} on the coordinator", protocol_scores, fedadam(rate)),
        ("Table task, no DP", table_scores, {"privacy.unit": "none"}),
        ("Table task, epsilon 3", table_scores, {}),
    ]
    for name, scores, overrides in methods:
        report(name, (scores(train, test, overrides | {"seed": seed}) for seed in SEEDS))
    report("Pooled (scikit-learn)", [pooled_scores(train, test)])


if __name__ == "__main__":
    main()
