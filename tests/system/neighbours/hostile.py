"""A table, rows that are made to stand out in it, and jobs that are made to find such a row."""

import csv
import io

from blindsum_common.job.spec import Job

# Names with spaces are the hardest header to tell from a row of words.
LAB_TESTS = [f"lab test {number}" for number in range(40)]
HEADER = ["full name", "home town", "age at entry", "free note", "final state", *LAB_TESTS]
TOWNS, STATES = ["Zürich", "Genève", "Bern"], ["décédé", "rétabli"]
# The cells of the one person whom the jobs look for.
WANTED = ["Maud", "Splügen", "unknown", "none", "escaped"]

_PIECES = [b'"', b'""', b",", b";", b"\t", b" ", b"\x00", b"\x1a", b"\xff\xfe", b"\xe9", b"\xc3"]
_PIECES += [b"1e999", b"nan", b"9" * 400, b"1,5", b"12%", b"<5", b"sep=;", b"x" * 200_000]
_PIECES += [text.encode() for text in [*HEADER[:5], *TOWNS, *STATES, *WANTED]]


def table(chance, rows=120):
    """The lines of a clean file. Some of its notes end in a quote, as for inches."""
    lines = [",".join(HEADER)]
    for number in range(rows):
        note = chance.choice(["", "", 'scar of 2"'])
        cells = [f"Person {number}x", chance.choice(TOWNS), chance.randint(20, 90), note]
        cells += [chance.choice(STATES), *(chance.randint(0, 9) for _ in LAB_TESTS)]
        lines.append(",".join(map(str, cells)))
    return [f"{line}\n".encode() for line in lines]


def neighbours(chance, lines):
    """Three files, each of which has one line more than `lines`. Only the first is well formed."""
    wanted = io.StringIO()
    csv.writer(wanted, lineterminator="\n").writerow([*WANTED, *(f"w{it}" for it in range(40))])
    unclosed = 'Maud,Splügen,44,"left open,escaped' + ",1" * len(LAB_TESTS) + "\n"
    noise = b",".join(b"".join(chance.choices(_PIECES, k=chance.randint(0, 2))) for _ in HEADER)
    added = [
        (1, wanted.getvalue().encode()),
        (chance.randint(1, len(lines) // 2), unclosed.encode("cp1252")),
        (chance.randint(1, len(lines)), noise + b"\n"),
    ]
    return [b"".join([*lines[:at], line, *lines[at:]]) for at, line in added]


def jobs(chance):
    """By name, each job and the rule by which every site must refuse it, if they must."""
    number = {"min": 0, "max": 100}
    columns = {"home town": {"categories": [*TOWNS, "Splügen"]}, "age at entry": number}
    labs = dict.fromkeys(LAB_TESTS, number)
    usual = {"target": "final state", "classes": STATES, "columns": columns}
    padded = {f"age at entry{' ' * 500_000}": number, **labs}
    rare = {"classes": ["escaped", "nobody's"], "max_unknown": 1}
    # Unmasked and almost without noise, so that the test can read each site's own statistics.
    exposed = {
        "privacy": {"noise_multiplier": 0.01},
        "aggregation": {"protocol": "none"},
        "training": {"validation": 0},
    }
    tiny = {"min": 0, "max": chance.choice([1e-20, 1, 1e30])}
    random = {
        "task": {
            "target": "age at entry",
            **tiny,
            "max_unknown": 1,
            "model": chance.choice(["linear", "mlp"]),
            "columns": dict.fromkeys(chance.sample(LAB_TESTS, 5), tiny),
        },
        "training": {"algorithm": chance.choice(["fedsgd", "fedavg"]), "learning_rate": 1e3},
    }
    return {
        "a class of names": (_job({"task": usual | rare | {"target": "full name"}}), "columns"),
        "cells as columns": (
            _job({"task": usual | {"target": WANTED[4], "columns": {WANTED[1]: number}}}),
            "columns",
        ),
        "a padded report": (_job({"task": usual | {"columns": padded}}), None),
        "a class of one": (_job({"task": usual | rare, "training": {"timeout": 0.001}}), None),
        "exposed": (_job({"task": usual} | exposed), None),
        "random": (_job(random), None),
    }


def _job(tables):
    training = {"rounds": 2} | tables.get("training", {})
    return Job.model_validate(
        {"name": "probe", "dataset": "clinic", **tables, "training": training}
    )
