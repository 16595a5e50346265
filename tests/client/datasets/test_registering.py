"""`client add` and `client update`: the unit, the administrator's choices, and other data."""

import pytest

from blindsum_client.privacy.ledger import Account
from support.clinic import as_text, as_workbook, save
from support.site_commands import write_job

HEADER = ["patient_id", "name", "age", "ward", "outcome"]
STAYS = [[f"P{at // 2}", f"Name {at}", 20 + at * 7 % 50, "AB"[at % 2], at % 2] for at in range(20)]


@pytest.fixture
def stays(tmp_path):
    return save(tmp_path, [HEADER, *STAYS], "stays.csv")


@pytest.fixture
def people(tmp_path):
    return save(tmp_path, [HEADER, *STAYS[::2]], "people.csv")


def test_a_repeating_id_needs_a_word_on_the_unit(site, stays):
    error = site.add(stays, status=2)
    assert "'patient_id' looks like a person's ID, with 10 values in 20 rows" in error
    assert "--person" in error
    assert "--one-row-each" in error
    assert "not both" in site.add(stays, "--person=patient_id", "--one-row-each", status=2)
    assert site.dataset is None
    assert "20 rows of 10 persons" in site.add(stays, "--person=patient_id")
    assert "for each person" in site.update(stays)


@pytest.mark.parametrize("option", ["--person", "--offer", "--keep-back"])
def test_a_misspelt_column_is_refused(site, people, option):
    error = site.add(people, option, "patinet", status=2)
    assert f"{option} names 'patinet'" in error
    assert "Is it 'patient_id'?" in error
    assert site.dataset is None


def test_a_person_column_cannot_go_unchecked_for_want_of_a_header(site, tmp_path):
    assert "--columns" in site.add(save(tmp_path, STAYS, "bare.csv"), "--person=id", status=2)


def test_one_row_each_holds_for_the_columns_that_it_answered(site, people, stays):
    site.add(people, "--one-row-each")
    assert "looks like a person's ID" in site.update(stays, status=2)
    site.update(stays, "--one-row-each")
    assert "for each record" in site.update(stays)


def test_ids_that_are_spelt_alike_are_two_people_until_told(site, tmp_path):
    path = save(tmp_path, "id,x,y\naB3,1,0\nAb3,2,1\n007,3,0\n7,4,1\n 7 ,5,1\n", "ids.csv")
    _, task = write_job(tmp_path, "y", [0, 1], x=(0, 9))
    assert "'aB3' and 'Ab3', which differ only in case" in site.add(path, "--person=id")
    assert site.rows(task).persons.tolist() == [0, 1, 2, 3, 3]
    assert "Warning" not in site.update(path, "--ids=exact")
    assert "5 rows of 2 persons" in site.update(path, "--ids=loose")
    site.update(path)
    assert site.rows(task).persons.tolist() == [0, 0, 1, 1, 1]


def test_the_unit_can_be_corrected_until_the_first_release(site, stays):
    site.add(stays, "--one-row-each")
    site.update(stays, "--person=patient_id")
    assert site.dataset.unit == "person"
    with site.ledger() as ledger:
        account = Account("job", "study", "clinic", "2024-01-01", True, 1, 1e-6, released=True)
        ledger.reserve(account, None, "person")
    for change in (site.update, site.add):
        assert "unit is fixed: --person 'patient_id'" in change(stays, "--one-row-each", status=2)
    assert "unit is fixed" in site.update(stays, "--person=name", status=2)
    site.update(stays, "--person=Patient_ID")


def test_an_update_says_when_it_changes_which_rows_are_held_out(site, people, tmp_path):
    narrower = save(tmp_path, [row[1:] for row in [HEADER, *STAYS[::2]]], "narrower.csv")
    site.add(narrower, "--one-row-each")
    assert "held out" not in site.update(people)
    with site.ledger() as ledger:
        account = Account("job", "study", "clinic", "2024-01-01", True, 1, 1e-6, released=True)
        ledger.reserve(account, None, "record")
    assert "held out" not in site.update(people)
    workbook = save(tmp_path, as_workbook(people=[HEADER, *STAYS[::2]]), "people.xlsx")
    assert "If this format spells any otherwise" in site.update(workbook)
    assert "the columns have changed" in site.update(narrower)


def test_a_job_gets_only_offered_columns_and_the_choices_last(site, people, tmp_path):
    job, _ = write_job(tmp_path, "outcome", [0, 1], name=["Name 0", "Name 2"], age=(0, 99))
    site.add(people)
    assert "the site keeps back 'name'" in site.check(job, status=1)
    site.update(people, "--offer=NAME", "--keep-back=age")
    site.update(save(tmp_path, "ward,outcome\nA,1\nB,0\n", "narrow.csv"))
    site.update(people)
    assert "the site keeps back 'age'" in site.check(job, status=1)
    site.update(people, "--offer=age")
    site.check(job)
    site.update(people, "--keep-back=name")
    assert site.dataset.registration.offered == ["age", "ward", "outcome"]
    assert "--offer names" in site.update(people, "--offer=name", "--person=name", status=2)


def test_a_name_that_was_used_twice_is_offered_once_it_is_not(site, tmp_path):
    site.add(path := save(tmp_path, "x,x,y\n1,2,0\n", "twice.csv"))
    assert site.dataset.registration.offered == ["y"]
    path.write_text("x,z,y\n1,2,0\n")
    site.update(path)
    assert site.dataset.registration.offered == ["x", "z", "y"]


POLISH = "x,town,y\n1,Łódź,0\n"
THOUSANDS = "x;y\n1.234;0\n"


@pytest.mark.parametrize(
    ("first", "flag", "second", "field", "value"),
    [
        (POLISH.encode("cp1250"), "--encoding=cp1250", None, "encoding", "cp1250"),
        (POLISH.encode("cp1250"), "--encoding=cp1250", POLISH, "encoding", "utf-8"),
        (POLISH.encode("utf-16-le"), "--encoding=utf-16-le", "x,y\n1,0\n", "encoding", "utf-8"),
        (THOUSANDS, "--decimal=comma", None, "decimal", ","),
        (THOUSANDS, "--decimal=comma", "x,y\n1.234,0\n", "decimal", "."),
        ("a,b\nx,y\n1,0\n", "--header-line=2", None, "columns", ["x", "y"]),
        ("a,b\nx,y\n1,0\n", "--header-line=2", "x,y\nAnn,ill\nBo,well\n", "columns", ["x", "y"]),
        ("1,0\n5,1\n", "--columns=x,y", None, "columns", ["x", "y"]),
        ("x,y\n1,0\n2,1,9\n3,0\n4,1\n", "--skip-bad-rows", None, "columns", ["x", "y"]),
        (as_workbook(a=[["x"], [1]], b=[["x"], [2]]), "--sheet=b", None, "sheet", "b"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.startswith("--") else "",
)
def test_update_keeps_a_flag_while_it_fits(site, tmp_path, first, flag, second, field, value):
    site.add(save(tmp_path, first, "first.csv"), flag)
    site.update(save(tmp_path, second or first, "second.csv"))
    assert getattr(site.dataset.registration.form, field) == value


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("arrays.npy", b"\x93NUMPY\x01\x00" + bytes(64)),
        ("lines.jsonl", '{"who": "Ann", "text": "hello"}\n' * 3),
        ("play.txt", "Who goes there now\nStand and speak\nLong live the king\nIt is I\n"),
        ("numbers.csv", "1.5,2.5\n3.5,0.25\n"),
        ("images", None),
    ],
)
def test_what_is_no_table_is_offered_to_code_alone(site, tmp_path, name, content):
    if content is None:
        (tmp_path / name).mkdir()
        save(tmp_path / name, b"pixels")
    else:
        save(tmp_path, content, name)
    assert "No table job can" in site.add(tmp_path / name)
    job, _ = write_job(tmp_path, "y", [0, 1], x=(0, 9))
    assert "not registered as a table" in site.check(job, status=1)


def test_a_table_becomes_something_else_only_on_request(site, people, tmp_path):
    site.add(people)
    assert "--not-a-table" in site.update(save(tmp_path, "", "failed-export.csv"), status=2)
    assert site.dataset.path == str(people)
    site.update(people, "--not-a-table")
    site.update(people)
    assert site.dataset.registration.form is None
    site.update(people, "--table")
    assert site.dataset.registration.form is not None


def test_a_file_that_changed_its_form_is_not_read(site, people, tmp_path):
    site.add(people)
    people.write_text(as_text([HEADER, *STAYS], delimiter=";"))
    job, _ = write_job(tmp_path, "outcome", [0, 1], age=(0, 99))
    assert "form has changed since it was registered" in site.check(job, status=1)
