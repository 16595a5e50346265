"""`job draft` and `job sample`."""

import csv
import random

import numpy as np
import pytest
from sklearn import datasets
from sklearn.linear_model import LogisticRegression

from blindsum.drafting import draft_job, sample_rows
from blindsum_common.errors import InputError
from blindsum_common.job.load import load_job
from blindsum_common.tabular.reading.form import FormOptions
from blindsum_common.tabular.reading.report import describe_fit
from blindsum_common.tabular.settling.settle import load_rows
from support.clinic import DATA, TARGETS, as_text, as_workbook, job_of, needs_data, save


def drafted(folder, path, **options):
    text = draft_job(path, **{"target": "outcome", "dataset": "study", **options})
    return text, load_job(save(folder, text, "job.toml"))


def described(task):
    return {name: column.categories or column.bounds for name, column in task.columns.items()}


def sample():
    chance = random.Random(0)
    rows = [
        {
            "patient_id": 5000 + index // 2,
            "name": f"Person {index // 2}",
            "visit": f"2024-03-{chance.randint(10, 28)}",
            "RDATE": f"{chance.choice(['Jan', 'Feb'])}-95",
            "age": chance.randint(23, 87),
            "weight": round(chance.uniform(51, 118), 1),
            "pulse": 999 if index % 20 == 0 else chance.randint(52, 138),
            "chol": 0 if index % 9 == 0 else chance.randint(120, 380),
            "sex": chance.choice(["F", "F", "F", "M", "M", "f "]),
            "stage": chance.choice(["1", "2", "3.0"]),
            "diagnosis": chance.choice(["flu", "cold"]),
            "notes": f"seen on ward {index}",
            "hospital": "A",
            "outcome": chance.choice(["good", "poor"]),
        }
        for index in range(400)
    ]
    rows[7] |= {"diagnosis": "kuru", "weight": 347.3}
    return rows


def as_rows(records):
    return [list(records[0]), *(list(record.values()) for record in records)]


def test_a_draft_rounds_ranges_and_says_what_it_left_out(tmp_path):
    text, job = drafted(tmp_path, save(tmp_path, as_rows(sample())))
    assert job.task.classes == ["good", "poor"]
    assert described(job.task) == {
        "age": (20, 90),
        "weight": (50, 120),
        "pulse": (40, 140),
        "chol": (0, 400),
        "sex": ["F", "M"],
        "stage": [1, 2, 3],
        "diagnosis": ["cold", "flu"],
    }
    assert job.task.columns["pulse"].missing == [999]
    for remark in [
        "fit to publish",
        "(ID-like): patient_id, name",
        "such as an age): visit, RDATE",
        "(free text): notes",
        "(constant): hospital",
        "max = 400 }   # if 0 means missing",
    ]:
        assert remark in text
    for secret in ["kuru", "347", "Person", "ward", "2024"]:
        assert secret not in text


def test_a_category_of_one_person_is_rare_however_many_rows_they_have(tmp_path):
    records = sample()
    path = save(tmp_path, as_rows(records + [records[7]] * 30))
    assert "kuru" in drafted(tmp_path, path)[0]
    text, job = drafted(tmp_path, path, person="Patient_ID")
    assert "kuru" not in text
    assert (job.privacy.unit, job.privacy.person) == ("person", "Patient_ID")


def test_a_draft_is_the_same_from_any_format(tmp_path):
    rows = as_rows(sample())
    european = [[str(c).replace(".", ",") if isinstance(c, float) else c for c in r] for r in rows]
    forms = [rows, as_text([["Export"], *european], delimiter=";"), as_workbook(data=rows)]
    assert len({drafted(tmp_path, save(tmp_path, form))[0] for form in forms}) == 1


def test_names_and_values_stay_text_in_the_draft(tmp_path):
    name, values = 'a.b "c"\n[privacy]\nunit = "none"', ['x"\\', "y\x7f#"]
    rows = [[name, "outcome"], *([values[i % 2], i % 3] for i in range(60))]
    _, job = drafted(tmp_path, save(tmp_path, as_text(rows)))
    assert described(job.task) == {name: values}
    assert job.privacy.unit == "record"


def test_features_choose_the_columns(tmp_path):
    _, job = drafted(tmp_path, save(tmp_path, as_rows(sample())), features=["SEX", "age"])
    assert list(job.task.columns) == ["sex", "age"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "outcom"}, "is it 'outcome'"),
        ({"target": "hospital"}, "only one value"),
        ({"target": "notes"}, "neither a number nor a few classes"),
        ({"features": ["age", "outcome"]}, "remove it from --features"),
        ({"features": ["notes"]}, "no column that can be a feature"),
        ({"person": "outcome"}, "both --target and --person"),
        ({"dataset": "../x"}, "cannot be the name of a dataset"),
        ({"dictionary": True}, "does not look like a data dictionary"),
    ],
)
def test_a_draft_that_cannot_be_made_says_why(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        drafted(tmp_path, save(tmp_path, as_rows(sample())), **options)


DICTIONARY = """\
name,type,min,max,categories,missing
patient,id,,,,
age,integer,16,100,,
pressure,number,60,300,,0
sex,category,,,"F, M",
stage,category,,,1=early; 2=late; 9=unknown,9
height,number,,,,
admitted,date,,,,
notes,text,,,,
outcome,category,,,0=good; 1=poor,
"""


@pytest.mark.parametrize("above", ["", "Details,,Values,,,\n"])
def test_a_draft_from_a_dictionary(tmp_path, above):
    text, job = drafted(tmp_path, save(tmp_path, above + DICTIONARY), dictionary=True)
    assert job.task.classes == [0, 1]
    assert described(job.task) == {
        "age": (16, 100),
        "pressure": (60, 300),
        "sex": ["F", "M"],
        "stage": [1, 2],
    }
    assert job.task.columns["pressure"].missing == [0]
    assert "needs both a min and a max): height" in text


def test_a_draft_from_a_redcap_dictionary(tmp_path):
    rows = [
        [
            "Variable / Field Name",
            "Field Type",
            "Choices, Calculations, OR Slider Labels",
            "Text Validation Type OR Show Slider Number",
            "Text Validation Min",
            "Text Validation Max",
            "Identifier?",
        ],
        ["zip", "text", "", "integer", 1000, 9999, "y"],
        ["age", "text", "", "integer", 18, 99, ""],
        ["arm", "radio", "1, Aspirin | 2, Placebo, oral", "", "", "", ""],
        ["risk", "checkbox", "1, Smoker | 2, Diabetic", "", "", "", ""],
        ["outcome", "yesno", "", "", "", "", ""],
    ]
    _, job = drafted(tmp_path, save(tmp_path, rows), dictionary=True)
    assert described(job.task) == {
        "age": (18, 99),
        "arm": [1, 2],
        "risk___1": [0, 1],
        "risk___2": [0, 1],
    }


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("16,100", "about 16,100", "'about 16' as a bound of 'age'"),
        ("height", "AGE", "lists 'AGE' twice"),
        ("0=good; 1=poor", "", "does not describe the target"),
    ],
)
def test_a_wrong_dictionary_says_why(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        drafted(tmp_path, save(tmp_path, DICTIONARY.replace(old, new)), dictionary=True)


@pytest.mark.parametrize(
    ("name", "classes"), [("breast_cancer", 2), ("iris", 3), ("wine", 3), ("diabetes", 0)]
)
def test_drafts_fit_scikit_learns_tables(tmp_path, name, classes):
    data = getattr(datasets, f"load_{name}")()
    rows = np.column_stack([data.data, data.target]).tolist()
    path = save(tmp_path, [[*data.feature_names, "outcome"], *rows])
    task = drafted(tmp_path, path)[1].task
    assert list(task.columns) == list(data.feature_names)
    assert len(task.classes or []) == classes
    assert describe_fit(load_rows(path, task), task)[1] == []


@needs_data
def test_a_draft_finds_the_second_header_row_of_the_credit_table(tmp_path):
    with (DATA / "credit-default/default_of_credit_card_clients.csv").open() as file:
        path = save(tmp_path, list(csv.reader(file))[:3000])
    text, job = drafted(tmp_path, path, target="default payment next month")
    assert len(job.task.columns) == 23
    assert "(ID-like): ID\n" in text


@needs_data
def test_a_draft_from_a_heart_file_without_a_header(tmp_path):
    names = "age,sex,cp,trestbps,chol,fbs,restecg,thalach,exang,oldpeak,slope,ca,thal,num"
    path = DATA / "heart-disease/processed.cleveland.data"
    _, job = drafted(tmp_path, path, target="num", options=FormOptions(names.split(",")))
    assert list(job.task.columns) == names.split(",")[:-1]
    assert job.task.columns["thal"].categories == [3, 6, 7]


@pytest.mark.parametrize("kind", TARGETS)
def test_made_up_rows_fit_their_job(tmp_path, kind):
    job = job_of(kind, privacy={"person": "patient"})
    rows = load_rows(save(tmp_path, sample_rows(job, 700)), job.task, person="patient")
    assert len(rows) == 700
    assert 300 < rows.persons.max() < 650
    assert describe_fit(rows, job.task)[1] == []
    assert not any(fit.unknown or fit.below or fit.above for fit in rows.fits.values())


def test_made_up_rows_repeat_and_hold_something_to_learn(tmp_path):
    job = job_of()
    made_up = list(sample_rows(job, 1000))
    assert list(sample_rows(job, 10)) == made_up[:11]
    assert list(sample_rows(job, 0)) == made_up[:1]
    assert list(sample_rows(job_of(seed=1), 10)) != made_up[:11]
    rows = load_rows(save(tmp_path, made_up), job.task)
    features = np.nan_to_num((rows.values - np.nanmean(rows.values, 0)) / np.nanstd(rows.values, 0))
    assert LogisticRegression().fit(features, rows.target).score(features, rows.target) > 0.65
