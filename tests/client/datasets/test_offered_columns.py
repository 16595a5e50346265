"""Which columns `client add` keeps back, and which it takes for a person's ID."""

import random
import runpy
import uuid
from collections import Counter

import pytest

from blindsum_client.datasets.identifiers import looks_like_repeating_persons, reason_to_keep_back
from blindsum_client.datasets.registration import require_columns
from blindsum_common.job.load import load_job
from support.clinic import DATA, ROOT, needs_data

ROWS = 300
CHANCE = random.Random(0)
WORDS = ["".join(CHANCE.choices("aeioubcdlmnrst", k=7)).title() for _ in range(ROWS)]


def drawn(values):
    return CHANCE.choices([*values], k=ROWS)


def codes(pattern, count):
    return [pattern.format(number) for number in CHANCE.sample(range(10_000, 99_999), count)]


ORDINARY = {
    "age": range(20, 60),
    "income": range(30_000, 60_000, 100),
    "visits": range(3, 23),
    "body mass index": drawn(range(15, 80)),
    "Barthel index": drawn(range(100)),
    "platelets": CHANCE.sample(range(1_000_000, 4_000_000), ROWS),
    "glucose": [round(CHANCE.uniform(3, 20), 3) for _ in range(ROWS)],
    "icd10": drawn(codes("E{}", 80)),
    "atc": drawn(codes("A{}B", 40)),
    "admitted": drawn(f"2024-{month:02}-{day}" for month in range(1, 13) for day in range(10, 28)),
    "patient": drawn(["inpatient", "outpatient", "day case"]),
    "subject": drawn(["maths", "history", "art", "music"]),
    "study_id": drawn(["S1", "S2", "S3"]),
    "hospital_name": drawn(["St Mary", "City General", "North Clinic"]),
    "telephone": drawn(["yes", "no"]),
    "admission_type_id": drawn(range(1, 9)),
    "num_visits": drawn(range(90)),
}
KEPT_BACK = {
    "Patient's name": WORDS[:8],
    "pt_name": drawn(WORDS[:12]),
    "lname": drawn(WORDS[:12]),
    "who": [f"{one} {other}" for one, other in zip(WORDS, WORDS[::-1], strict=True)],
    "contact": [f"{word}@example.org" for word in WORDS],
    "MRN": codes("{}", ROWS),
    "ref": [uuid.UUID(int=CHANCE.getrandbits(128)) for _ in range(ROWS)],
    "nhs": codes("94347{}", ROWS),
    "seq": range(ROWS),
    "DOB": drawn(f"19{year}-03-04" for year in range(30, 99)),
    "cause": ["bleeding from an ulcer", "heart failure", "lymphoma"],
    "comment": ["ok"] * 50 + ["moved to Oslo"],
    "ward_id": drawn(codes("{}", 80)),
}
REPEATING = {
    "patient_id": [*range(ROWS), 5],
    "PatID": ["a"] * 5 + ["b"] * 5,
    "subject": drawn(["s01", "s02", "s03"]),
    "USUBJID": ["ab-1", "AB-1", "ab-2"],
    "Hospital number": drawn(codes("{}", 150)),
    "Fallnummer": drawn(codes("{}", 100)),
    "account_no": drawn(codes("{}", 100)),
    "hash": drawn(codes("f3a{}", 100)),
    "login": drawn(f"{word}@example.org" for word in WORDS[:100]),
    "name": drawn(f"{word} Lee" for word in WORDS[:100]),
}


def judged(name, cells):
    values = Counter(map(str, cells))
    kept_back = reason_to_keep_back(name, values, is_first=name == "age") is not None
    return kept_back, looks_like_repeating_persons(name, values)


@pytest.mark.parametrize(
    ("columns", "verdict"),
    [(ORDINARY, (False, False)), (KEPT_BACK, (True, False)), (REPEATING, (True, True))],
    ids=["ordinary", "kept back", "repeating persons"],
)
def test_columns_are_told_apart(columns, verdict):
    assert [name for name, cells in columns.items() if judged(name, cells) != verdict] == []


@pytest.mark.slow
@needs_data
@pytest.mark.parametrize(
    ("example", "source", "tables", "kept_back"),
    [
        ("heart", "heart-disease", ["switzerland", "va"], set()),
        ("credit", "credit-default", ["retailer"], {"ID"}),
        (
            "stroke",
            "stroke-trial",
            ["norw", "swit"],
            {"DMAJNCHX", "DSIDEX", "DNOSTRKX", "DDEADX", "FDEADX"},
        ),
        ("diabetes", "diabetes-130", ["site0"], {"encounter_id", "patient_nbr"}),
    ],
    ids=["heart", "credit", "stroke", "diabetes"],
)
def test_the_examples_get_their_columns(site, tmp_path, example, source, tables, kept_back):
    folder = ROOT / "examples" / example
    runpy.run_path(str(folder / "prepare.py"))["prepare"](DATA / source, tmp_path)
    job = load_job(folder / "job.toml")
    flags = [f"--person={job.privacy.person}"] * bool(job.privacy.person)
    for name in tables:
        path = tmp_path / "sites" / f"{name}.csv"
        if flags:
            assert "'patient_nbr' looks like a person's ID" in site.add(path, status=2)
        assert "Warning" not in site.add(path, *flags)
        require_columns(job, name, site.dataset.registration)
        assert {*site.dataset.registration.kept_back} - {"HOSPNUM"} == kept_back
