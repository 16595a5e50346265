"""Give one party scikit-learn's images of handwritten digits, and another their labels."""

import argparse
import csv
from pathlib import Path

from sklearn.datasets import load_digits


def prepare(out: Path) -> dict[str, Path]:
    images, labels = load_digits(return_X_y=True)
    tables = {
        "scanner": [["id", *(f"p{n}" for n in range(64))]]
        + [[n, *image] for n, image in enumerate(images.astype(int).tolist())],
        "archive": [["id", "digit"], *enumerate(labels.tolist())],
    }
    sites = {name: out / f"sites/{name}.csv" for name in tables}
    (out / "sites").mkdir(parents=True, exist_ok=True)
    for name, rows in tables.items():
        with sites[name].open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows(rows)
    return sites


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="where to write sites/")
    print(*prepare(parser.parse_args().out).values(), sep="\n")
