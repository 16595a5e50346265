"""Split the International Stroke Trial into its eight largest countries and a test table.

Every fifth row, from any country, is a test row. Values are copied as they are.
"""

import argparse
import csv
import gzip
from pathlib import Path

FILES = ["IST_corrected.csv", "ist.csv.gz"]
COUNTRIES = ["UK", "ITAL", "SWIT", "POLA", "NETH", "SWED", "AUSL", "NORW"]


def read(source: Path) -> tuple[list[str], list[list[str]]]:
    path = next((source / name for name in FILES if (source / name).exists()), source / FILES[0])
    opener = gzip.open if path.suffix == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig", errors="replace", newline="") as file:
        header, *rows = filter(None, csv.reader(file))
    return header, rows


def prepare(source: Path, out: Path) -> None:
    header, rows = read(source)
    country = header.index("COUNTRY")
    training = [row for index, row in enumerate(rows) if index % 5 != 4]
    tables = {"test.csv": rows[4::5]}
    for name in COUNTRIES:
        tables[f"sites/{name.lower()}.csv"] = [row for row in training if row[country] == name]

    (out / "sites").mkdir(parents=True, exist_ok=True)
    for name, table in tables.items():
        with (out / name).open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([header, *table])
        print(f"{out / name}: {len(table):,} rows")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help=f"the folder that holds {' or '.join(FILES)}")
    parser.add_argument("out", type=Path, help="where to write sites/*.csv and test.csv")
    arguments = parser.parse_args()
    try:
        prepare(arguments.source, arguments.out)
    except OSError as error:
        parser.error(str(error))
