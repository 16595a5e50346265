"""FedAvg beside FedProx on Fashion-MNIST, under label skew and with slow sites, without DP."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import fashion
import numpy as np
from harness import header, row, scratch
from perceptron import SITES, Curves, Federation

FEDAVG = {"algorithm": "fedavg", "rounds": 30, "local_epochs": 2, "batch_size": 20}
RATES = (0.01, 0.03, 0.1)
MUS = (0.01, 0.1, 1.0)
LAST = 5  # Rounds whose accuracies are averaged, since skew makes the curves jump.
SLOW = (7, 8, 9)
DELAY, ROUND_SECONDS = 0.0025, 0.3  # A slow site needs 3 s for a whole round's 1,200 examples.


def skewed(labels: np.ndarray) -> list[np.ndarray]:
    """Rows sorted by label and cut into shards, two of which go to each site at random."""
    shards = np.argsort(labels, kind="stable").reshape(2 * SITES, -1)
    return list(np.random.default_rng(0).permutation(shards).reshape(SITES, -1))


def tune(
    federation: Federation,
    sites: Mapping[str, Path],
    settings: Mapping[str, Any],
    key: str,
    values: Sequence[float],
) -> tuple[float, Curves]:
    tried = {}
    for value in values:
        curves = federation.train(sites, {**settings, key: value})
        score = fmean(curves.held_out[-LAST:])
        print(f"{len(sites)} sites, {key} {value}: held out, {score:.2%}", file=sys.stderr)
        tried[score] = value, curves
    return tried[max(tried)]


def report(sites: str, method: str, rate: float, curves: Curves) -> None:
    last = curves.test[-LAST:]
    row(sites, method, rate, f"{fmean(last):.1%}", f"{min(last):.1%} to {max(last):.1%}")


def main() -> None:
    source = fashion.parser(__doc__).parse_args().data
    with scratch() as folder:
        federation = Federation(source, folder)
        shares = skewed(federation.labels)
        sites = federation.deal(shares)
        header("Sites", "Method", "Learning rate", "Test accuracy", f"Over the last {LAST} rounds")
        rate, curves = tune(federation, sites, FEDAVG, "learning_rate", RATES)
        report("All fast", "FedAvg", rate, curves)
        fedprox = FEDAVG | {"algorithm": "fedprox", "learning_rate": rate}
        mu, curves = tune(federation, sites, fedprox, "mu", MUS)
        report("All fast", f"FedProx, mu {mu:g}", rate, curves)

        slow = f"{len(SLOW)} slow"
        fast = {name: path for n, (name, path) in enumerate(sites.items()) if n not in SLOW}
        report(slow, "FedAvg without them", *tune(federation, fast, FEDAVG, "learning_rate", RATES))
        sites = federation.deal(shares, SLOW, DELAY)
        for pull in (0, mu):
            curves = federation.train(sites, fedprox | {"mu": pull, "round_seconds": ROUND_SECONDS})
            report(slow, f"FedProx with their partial work, mu {pull:g}", rate, curves)


if __name__ == "__main__":
    main()
