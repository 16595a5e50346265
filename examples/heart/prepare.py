"""Split the four UCI heart-disease files into four sites and a test table.

Every fifth row of each file is a test row. A header is added; values are copied as they are.
"""

import argparse
import csv
from pathlib import Path

HOSPITALS = ["cleveland", "hungarian", "switzerland", "va"]
HEADER = "age,sex,cp,trestbps,chol,fbs,restecg,thalach,exang,oldpeak,slope,ca,thal,num"


def prepare(source: Path, out: Path) -> None:
    tables: dict[str, list[list[str]]] = {"test.csv": []}
    for name in HOSPITALS:
        with (source / f"processed.{name}.data").open(encoding="utf-8", newline="") as file:
            rows = list(filter(None, csv.reader(file)))
        tables["test.csv"] += rows[4::5]
        tables[f"sites/{name}.csv"] = [row for index, row in enumerate(rows) if index % 5 != 4]

    (out / "sites").mkdir(parents=True, exist_ok=True)
    for name, table in tables.items():
        with (out / name).open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([HEADER.split(","), *table])
        print(f"{out / name}: {len(table):,} rows")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="the folder that holds processed.*.data")
    parser.add_argument("out", type=Path, help="where to write sites/*.csv and test.csv")
    arguments = parser.parse_args()
    try:
        prepare(arguments.source, arguments.out)
    except OSError as error:
        parser.error(str(error))
