"""Which line is the header and which rows are data, where that is hard to tell."""

import pytest

from blindsum_common.errors import InputError
from blindsum_common.tabular.reading.form import FormOptions
from blindsum_common.tabular.settling.settle import settle
from support.clinic import as_workbook, save

HEADER = "age,sex,outcome\n"
BODY = "".join(f"{20 + 7 * at % 31},{'FM'[at % 2]},{at % 3 % 2}\n" for at in range(12))


def settled(folder, content, **options):
    table = settle(save(folder, content), FormOptions(**options))
    rows = [
        row for batch in table.read(range(len(table.header))) for row in zip(*batch, strict=True)
    ]
    return table, rows


@pytest.mark.parametrize(
    ("top", "bottom"),
    [
        ("Q1,Q2,Q3\nunknown,X,refused\n", ""),
        ("Q1,Q2,Q3\nold,F,yes\n", ""),
        (HEADER + "n/k,F,\n", ""),
        ("#age,sex,outcome\n", ""),
        ("age,2019,2021\n", ""),
        (HEADER, "44,,\n"),
        (HEADER, "n.k.,,\n"),
    ],
)
def test_the_first_line_is_the_header_and_all_others_are_data(tmp_path, top, bottom):
    first, *others = (top + BODY + bottom).splitlines()
    table, rows = settled(tmp_path, top + BODY + bottom)
    assert ",".join(table.header) == first
    assert [*map(",".join, rows)] == others


def test_a_category_called_total_is_data(tmp_path):
    assert len(settled(tmp_path, "hip,age\ntotal,70\npartial,81\ntotal,66\n")[1]) == 3


@pytest.mark.parametrize(
    ("message", "content"),
    [
        ("line 1 reads like data", "".join(f"N{n}x,T{n}y,U{n}z,2024-01-1{n}\n" for n in range(9))),
        ("line 1 reads like data", "".join(f"N{n}x,T{n}y,U{n}z,{n * 7}\n" for n in range(9))),
        ("Line 1 or line 2", "Q1,Q2,Q3\nAnn,Oslo,tall\n" + "Bo,Bern,170\n" * 9),
        ("Line 1 or line 2", "Export,Ward,Spring\n" + HEADER + BODY),
        ("Line 1 or line 4", "Study,ABC\nDate,2024-01-01\n\nage,y\n" + "20,1\n31,0\n" * 9),
        ("Line 14 .* names again, in another order", HEADER + BODY + "sex,age,outcome\nF,33,1\n"),
        ("Line 2 .* one cell more", "id,weight,y\n1,80,5,1\n2,61,5,0\n3,77,0,1\n"),
        ("Line 2 .* one cell more", "town,weight,y\nBern,80,5,1\nLyon,61,5,0\nOslo,77,0,1\n"),
        ("Line 2 .* one cell more", "age,weight,y\n31,80,5,1\n44,61,5,0\n58,77,0,1\n"),
        (
            "each of the sheets 'codes', 'data'",
            as_workbook(data=[[n, 7] for n in range(9)], codes=[["code", "label"], [1, "a"]]),
        ),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "xlsx",
)
def test_a_doubt_that_would_misplace_cells_is_an_error(tmp_path, message, content):
    with pytest.raises(InputError, match=message):
        settled(tmp_path, content)


def test_a_header_of_invisible_characters_names_nothing(tmp_path):
    with pytest.raises(InputError, match="no named column"):
        settled(tmp_path, "\x1a\n2\n", header_line=1)


def test_a_short_row_is_named_and_can_be_left_out(tmp_path):
    content = HEADER + "44,1\n" + BODY
    table, rows = settled(tmp_path, content)
    assert rows[0] == ("44", "1", "")
    assert "Fewer cells than column names in 1 row, first on line 2" in table.notes[0]
    assert settled(tmp_path, content, skip_bad_rows=True)[1][0] == ("", "", "")


def test_a_separator_at_the_end_of_a_few_rows_is_named_but_not_of_all(tmp_path):
    assert "first on line 2" in settled(tmp_path, HEADER + "1,234,F,\n" + BODY)[0].notes[0]
    assert settled(tmp_path, HEADER + BODY.replace("\n", ",\n"))[0].notes == []


def test_columns_replace_the_names_on_a_given_line(tmp_path):
    table, rows = settled(tmp_path, "Title\n" + HEADER + BODY, columns=[*"abc"], header_line=2)
    assert (table.header, len(rows)) == ([*"abc"], 12)
