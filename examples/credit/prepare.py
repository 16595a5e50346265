"""Divide the credit-card table's columns among three made-up parties.

Each has its own shuffled 90% of the customers.
"""

import argparse
import csv
import random
from pathlib import Path

FILE = "default_of_credit_card_clients.csv"
MONTHS = range(1, 7)
PARTIES = {
    "bank": ["LIMIT_BAL", "SEX", "EDUCATION", "MARRIAGE", "AGE", "default payment next month"],
    "insurer": ["PAY_0", *(f"PAY_{month}" for month in MONTHS[1:])],
    "retailer": [f"{kind}_AMT{month}" for kind in ("BILL", "PAY") for month in MONTHS],
}


def prepare(source: Path, out: Path) -> dict[str, Path]:
    with (source / FILE).open(encoding="utf-8-sig", newline="") as file:
        file.readline()  # The names are on the second line.
        rows = list(csv.DictReader(file))
    sites = {name: out / f"sites/{name}.csv" for name in PARTIES}
    (out / "sites").mkdir(parents=True, exist_ok=True)
    for name, columns in PARTIES.items():
        with sites[name].open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, ["ID", *columns], extrasaction="ignore")
            writer.writeheader()
            writer.writerows(random.Random(name).sample(rows, len(rows) * 9 // 10))
    return sites


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help=f"the folder that holds {FILE}")
    parser.add_argument("out", type=Path, help="where to write sites/")
    arguments = parser.parse_args()
    try:
        print(*prepare(arguments.source, arguments.out).values(), sep="\n")
    except OSError as error:
        parser.error(str(error))
