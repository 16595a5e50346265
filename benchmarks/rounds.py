"""Rounds that FedAvg and FedSGD need to reach one accuracy on Fashion-MNIST, without DP."""

import math
import sys

import fashion
import numpy as np
from harness import header, row, scratch
from perceptron import ROWS, SITES, Curves, Federation

TARGET = 0.82
FEDSGD = {"algorithm": "fedsgd", "batch_size": 256}  # Only how many rows are computed at once.
# For each method: its settings, the one that is tuned, and the values tried.
METHODS = {
    "FedAvg": (
        {"algorithm": "fedavg", "local_epochs": 5, "batch_size": 10, "rounds": 10},
        "learning_rate",
        (0.025, 0.05, 0.1, 0.2),
    ),
    "FedSGD": (
        FEDSGD | {"server_optimizer": "sgd", "rounds": 400},
        "server_learning_rate",
        (0.1, 0.2, 0.4, 0.8),
    ),
    "FedSGD, Adam on the coordinator": (
        FEDSGD | {"server_optimizer": "adam", "rounds": 60},
        "server_learning_rate",
        (0.005, 0.01, 0.02, 0.04),
    ),
}


def rounds_needed(curve: list[float]) -> float:
    return next((n for n, score in enumerate(curve, 1) if score >= TARGET), math.inf)


def main() -> None:
    source = fashion.parser(__doc__).parse_args().data
    chosen: dict[str, tuple[float, Curves]] = {}
    with scratch() as folder:
        federation = Federation(source, folder)
        sites = federation.deal(np.split(np.arange(ROWS), SITES))
        for name, (settings, key, rates) in METHODS.items():
            tried = {}
            for rate in rates:
                curves = federation.train(sites, settings | {key: rate})
                needed, best = rounds_needed(curves.held_out), max(curves.held_out)
                print(f"{name} at {rate}: held out, {needed} rounds, {best:.2%}", file=sys.stderr)
                tried[needed, -best] = rate, curves
            chosen[name] = tried[min(tried)]

    header("Method", "Learning rate", f"Rounds to {TARGET:.0%} test accuracy", "Times FedAvg's")
    fewest = rounds_needed(chosen["FedAvg"][1].test)
    for name, (rate, curves) in chosen.items():
        needed = rounds_needed(curves.test)
        if needed == math.inf:
            row(name, rate, f"over {len(curves.test)}", f"over {len(curves.test) / fewest:.1f}")
        else:
            row(name, rate, needed, f"{needed / fewest:.1f}")


if __name__ == "__main__":
    main()
