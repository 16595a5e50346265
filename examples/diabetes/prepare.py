"""Deal the patients of Diabetes 130-US Hospitals into ten sites and a test table.

The data name no hospital, so the sites are made up. All stays of a patient go to one table: the
test table if 5 divides their number, else a site chosen by a hash of it. Diagnosis codes are cut
at the dot; other values are copied as they are.
"""

import argparse
import csv
import gzip
import hashlib
from collections import defaultdict
from pathlib import Path

FILES = ["diabetic_data.csv", "diabetic_data.csv.gz"]
SITES = 10


def table_of(patient: int) -> str:
    if patient % 5 == 0:
        return "test.csv"
    digest = hashlib.sha256(str(patient).encode()).digest()
    return f"sites/site{int.from_bytes(digest, 'big') % SITES}.csv"


def prepare(source: Path, out: Path) -> None:
    path = next((source / name for name in FILES if (source / name).exists()), source / FILES[0])
    opener = gzip.open if path.suffix == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig", errors="replace", newline="") as file:
        header, *rows = filter(None, csv.reader(file))
    patient = header.index("patient_nbr")
    diagnoses = [header.index(name) for name in ("diag_1", "diag_2", "diag_3")]
    tables = defaultdict(list)
    for row in rows:
        for column in diagnoses:
            row[column] = row[column].partition(".")[0]
        tables[table_of(int(row[patient]))].append(row)

    (out / "sites").mkdir(parents=True, exist_ok=True)
    for name, table in sorted(tables.items()):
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
