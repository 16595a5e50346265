"""What `job draft` makes of codes, IDs, dates and columns that mislead."""

import random
import tomllib

import pytest

from blindsum.drafting import draft_job, draft_vertical
from blindsum_common.errors import InputError
from blindsum_common.tabular.reading.report import describe_fit
from blindsum_common.tabular.settling.settle import load_rows
from support.clinic import save
from support.site_commands import write_job

SAS_ZERO = "5.397605346934028e-79"


def repeated(counts):
    """Each value so many times, in no order."""
    cells = [value for value, count in counts.items() for _ in range(count)]
    random.Random(len(cells)).shuffle(cells)
    return cells


def spread(values, each=20):
    return dict.fromkeys(values, each)


def table(folder, **columns):
    """`y` is the target. Unless they are given, it and the feature `z` are noise."""
    size, chance = len(next(iter(columns.values()))), random.Random(1)
    columns = {name: chance.choices([0, 1], k=size) for name in "yz"} | columns
    return save(folder, [list(columns), *zip(*columns.values(), strict=True)])


def drafted(folder, options=None, **columns):
    """The draft's task, and its text with the comments unwrapped."""
    text = draft_job(table(folder, **columns), target="y", dataset="d", **(options or {}))
    return tomllib.loads(text)["task"], text.replace("\n# ", " ")


CODES = {
    "refused twice": (spread(range(1, 7), 200) | {77: 2}, [77]),
    "7 and 9": (spread([1, 2], 200) | {7: 3, 9: 8}, [7, 9]),
    "8 and 9 above a scale": (spread(range(1, 6), 60) | {8: 9, 9: 4}, [8, 9]),
    "9 above seven answers": (spread(range(1, 8), 60) | {9: 9}, [9]),
    "9 for most": (spread([1, 2], 50) | {9: 300}, [9]),
    "97 to 99": (spread([0, 1], 100) | {97: 1, 98: 2, 99: 6}, [97, 98, 99]),
    "days of a month": (spread(range(1, 31), 9) | {77: 4, 99: 2}, [77, 99]),
    "a heap above ages": (spread(range(18, 91), 3) | {99: 25}, [99]),
    "777 and 999": (spread(range(50, 250), 2) | {777: 3, 999: 1}, [777, 999]),
    "with decimals": (spread([n / 10 for n in range(170, 420)], 1) | {99.9: 4}, [99.9]),
    "-1 beside yes and no": (spread([0, 1], 150) | {-1: 12}, [-1]),
    "-1 below ages": (spread(range(18, 91), 3) | {-1: 1}, [-1]),
    "-1 below a count": ({n: 100 // (n + 1) for n in range(25)} | {-1: 15}, [-1]),
    "several negatives": (spread(range(1, 6), 60) | {-1: 30, -8: 2, -9: 5}, [-9, -8, -1]),
    "-99 below signed values": (spread(range(-15, 16), 5) | {-99: 3}, [-99]),
    "a scale to 10": (spread(range(11)), []),
    "a scale to 9": (spread(range(1, 10)), []),
    "odd steps": (spread([1, 3, 5, 7, 9]), []),
    "doubling doses": (spread([1, 2, 4, 8]), []),
    "a thin tail": ({0: 90, 1: 70, 2: 40, 3: 15, 4: 6, 5: 3, 7: 1, 9: 1}, []),
    "worse, same, better": (spread([-1, 0, 1], 50), []),
    "two signs": (spread([-1, 1], 50), []),
    "a signed scale": (spread(range(-3, 4)), []),
    "ages up to 99": (spread([*range(18, 95), 97, 99], 2), []),
    "saturation": (spread(range(92, 100), 5) | {97: 60, 98: 90, 99: 70}, []),
    "temperatures": (spread([-7, -4, -3, -1, *range(30)], 1) | spread(range(5, 25), 6), []),
}


@pytest.mark.parametrize("name", CODES)
def test_codes_for_no_answer_are_missing_and_real_values_are_not(tmp_path, name):
    counts, codes = CODES[name]
    feature = drafted(tmp_path, x=repeated(counts))[0]["columns"]["x"]
    target = drafted(tmp_path, y=repeated(counts))[0]
    assert feature.get("missing", []) == target.get("missing", []) == codes
    assert not {*codes} & {*feature.get("categories", []), *target.get("classes", [])}


def test_a_few_refusals_leave_a_coded_column_coded(tmp_path):
    marital = repeated(spread(range(1, 7), 100) | {77: 2})
    task, _ = drafted(tmp_path, marital=marital, y=repeated({1: 290, 2: 304, 9: 8}))
    assert task["columns"]["marital"] == {"categories": [1, 2, 3, 4, 5, 6], "missing": [77]}
    assert (task["classes"], task["missing"], task["rarest_share"]) == ([1, 2], [9], 0.5)
    assert "max_unknown" not in task


def test_words_for_no_answer_are_no_class(tmp_path):
    task, _ = drafted(tmp_path, y=repeated({"yes": 23, "no": 277, "Don't know": 40, "refused": 1}))
    assert (task["classes"], task["missing"]) == (["no", "yes"], ["Don't know", "refused"])
    assert task["rarest_share"] == 0.08


@pytest.mark.parametrize(
    ("no", "yes", "none"),
    [("N", "Y", "U"), (0, 1, "None"), ("no", "yes", 99), ("2. No", "1. Yes", "9. Refused")],
)
def test_a_third_value_beside_yes_and_no_can_mean_no_answer(tmp_path, no, yes, none):
    task, _ = drafted(tmp_path, y=repeated({no: 50, yes: 50, none: 9}))
    assert (task["classes"], task["missing"]) == ([no, yes], [none])


@pytest.mark.parametrize(
    ("top", "limit"),
    [("> 89", 89), ("90+", 90), ("≥90", 90), ("90 or older", 90), ("Over 89 years", 89)],
)
def test_top_and_bottom_codes_are_the_ends_of_the_range(tmp_path, top, limit):
    ages = [top, "<1", *repeated(spread(range(1, 90), 2) | {top: 20, "<1": 9})]
    task, text = drafted(tmp_path, age=ages)
    assert task["columns"]["age"] == {"min": 0, "max": 100}
    assert f"'{top}' is read as {limit}" in text
    _, job = write_job(tmp_path, "y", [0, 1], age=(0, 100))
    assert load_rows(table(tmp_path, age=ages), job).values[:2, 0].tolist() == [limit, 1]


def test_a_top_code_of_nines_is_not_missing_and_one_of_300_is_clipped(tmp_path):
    task, _ = drafted(tmp_path, stay=repeated(spread(range(1, 30), 5) | {"99+": 9}))
    assert task["columns"]["stay"] == {"min": 0, "max": 100}
    task, _ = drafted(tmp_path, age=repeated(spread(range(20, 90), 3) | {300: 20}))
    assert task["columns"]["age"] == {"min": 20, "max": 90}


@pytest.mark.parametrize("zero", [SAS_ZERO, "5.397605e-79", "5.40E-79"])
def test_the_zero_of_a_sas_file_is_zero(site, tmp_path, zero):
    cells = repeated({zero: 60, 0: 5, 1: 35})
    task, _ = drafted(tmp_path, x=cells, y=cells[::-1])
    assert task["classes"] == task["columns"]["x"]["categories"] == [0, 1]
    site.add(save(tmp_path, f"n,c,t,y\n{zero},{zero},{zero},{zero}\n2,1,1,1\n", "sas.csv"))
    _, job = write_job(tmp_path, "y", [0, 1], n=(-1, 5), c=[1, 0], t=["true", "false"])
    rows = site.rows(job)
    assert (rows.values[0].tolist(), rows.target[0]) == ([0, 1, 1], 0)


@pytest.mark.parametrize(
    ("name", "spelling"), [("person_id", "{}"), ("SEQN", "{}"), ("Patient No", "P-{:03}")]
)
def test_a_persons_id_is_no_feature_and_is_suggested_as_the_unit(tmp_path, name, spelling):
    ids = {name: repeated(spread(map(spelling.format, range(1, 21)), 15))}
    task, text = drafted(tmp_path, ward_id=repeated(spread([1, 2, 3], 100)), **ids)
    assert [*task["columns"]] == ["z", "ward_id"]
    suggestion = "--person 'Patient No'" if " " in name else f"--person {name}"
    assert suggestion in text
    assert suggestion in drafted(tmp_path, {"features": ["z"]}, **ids)[1]
    assert "--person" not in drafted(tmp_path, {"person": name}, **ids)[1]


def test_features_that_are_blank_wherever_there_is_a_target_are_named(tmp_path):
    ages, outcomes = repeated(spread(range(30, 90, 2), 2)), repeated(spread([0, 1], 30))
    events = {
        "event": ["baseline", "day 90"] * 60,
        "age": [cell for age in ages for cell in (age, "")],
        "sex": ["F", "", "M", ""] * 30,
        "y": [cell for outcome in outcomes for cell in ("", outcome)],
    }
    said = "'age', 'sex' are blank in all 60 rows with a target"
    task, text = drafted(tmp_path, **events)
    assert [*task["columns"]] == ["z"]
    assert said in text
    with pytest.raises(InputError, match="join each person's rows"):
        drafted(tmp_path, {"features": ["age"]}, **events)
    _, job = write_job(tmp_path, "y", [0, 1], age=(0, 100), sex=["F", "M"], z=[0, 1])
    assert said in "".join(describe_fit(load_rows(table(tmp_path, **events), job), job)[1])


def test_a_column_that_all_but_gives_the_target_away_is_flagged(tmp_path):
    chance, died = random.Random(0), repeated({0: 570, 1: 30})
    _, text = drafted(
        tmp_path,
        y=died,
        left_for=["morgue" if it else chance.choice(["home", "care"]) for it in [1, *died[1:]]],
        followed=[chance.randint(1, 89) if it else chance.randint(90, 400) for it in died],
        cause=[chance.choice(["heart", "lung"]) if it else "" for it in died],
        risk=[round(chance.gauss(2 * it, 1), 2) for it in died],
    )
    assert "each of 'left_for', 'followed', 'cause' all but gives the target away" in text
    stays = [chance.randint(1, 60) for _ in range(300)]
    related = [stay + chance.randint(0, 40) for stay in stays]
    _, text = drafted(tmp_path, y=stays, bill=[stay**2 + 3 for stay in stays], related=related)
    assert "Warning: 'bill' all but gives" in text


@pytest.mark.parametrize(
    ("other", "event", "events"),
    [
        ("nein", "ja", 60),
        ("survived", "died", 60),
        ("control", "case", 50),
        ("Not readmitted", "Back", 50),
        ("nonsmoker", "smoker", 50),
        ("N", "J", 50),
        ("stable", "progressed", 10),
        (2, 1, 10),
        (0, 1, 90),
    ],
)
def test_the_event_is_the_positive_class(tmp_path, other, event, events):
    task, text = drafted(tmp_path, y=repeated({other: 100 - events, event: events}))
    assert task["classes"] == [other, event]
    assert f"The positive class is {event!r}" in text


def test_a_dictionarys_labels_tell_the_event_and_the_codes_for_no_answer(tmp_path):
    path = save(tmp_path, "name,type,codes\nx,category,a; b\ny,category,1=Yes; 2=No; 7=Refused\n")
    task = tomllib.loads(draft_job(path, target="y", dataset="d", dictionary=True))["task"]
    assert (task["classes"], task["missing"]) == ([2, 1], [7])


@pytest.mark.parametrize(
    ("name", "low", "high", "is_date"),
    [
        ("admitted", 36_600, 45_600, True),
        ("DOB", 9_000, 36_000, True),
        ("t0", 44_900, 45_600, True),
        ("salary", 41_000, 46_000, False),
        ("x", 20_000, 50_000, False),
        ("admission_cost", 30_000, 50_000, False),
    ],
)
def test_excels_numbers_for_dates_are_left_out(tmp_path, name, low, high, is_date):
    cells = random.Random(0).choices(range(low, high), k=80)
    task, text = drafted(tmp_path, **{name: cells})
    assert (name not in task["columns"]) == (f"an age): {name}" in text) == is_date


def test_a_target_keeps_the_tail_that_a_feature_loses(tmp_path):
    amounts = repeated(spread(range(100, 2090, 10), 2) | {31_000: 1, 87_355: 1})
    task, text = drafted(tmp_path, y=amounts, x=amounts[::-1])
    assert (task["min"], task["max"], task["columns"]["x"]["max"]) == (0, 100_000, 2200)
    assert "a long tail is clipped: 0.5% of the values" in text
    assert "rarest_share" not in task


def test_rare_classes_that_are_left_out_are_allowed_for(tmp_path):
    classes = repeated(spread("abc", 60) | spread("defghijklm", 2))
    task, _ = drafted(tmp_path, y=classes)
    assert (task["classes"], task["max_unknown"], task["rarest_share"]) == ([*"abc"], 0.2, 0.3)
    samples = {
        "one": table(tmp_path, id=range(200), y=classes),
        "two": save(tmp_path, [["id", "w"], *enumerate("uv" * 100)], "two"),
    }
    assert "max_unknown" not in draft_vertical(samples, "id", "y", "d", None)
