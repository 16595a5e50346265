"""A wrong job file names the key and the fix."""

import re

import pytest

from blindsum_common.errors import InputError
from blindsum_common.job.load import idle_settings, load_job, parse_overrides
from blindsum_common.settings.toml import Section
from support.clinic import ROOT, save

JOB = """\
name = "study"
dataset = "clinic"

[task]
target = "outcome"
classes = [0, 1]

[task.columns]
age = { min = 16, max = 100 }
"""


def load(folder, text, *settings):
    return load_job(save(folder, text, "job.toml"), parse_overrides(settings))


def under_task(line):
    return JOB.replace("[task]\n", f"[task]\n{line}\n")


def test_the_defaults_are_private(tmp_path):
    job = load(tmp_path, JOB)
    assert (job.privacy.unit, job.privacy.epsilon, job.privacy.delta) == ("record", 3, 1e-5)
    assert (job.training.algorithm, job.min_sites, job.shares_noise) == ("fedsgd", 3, True)


@pytest.mark.parametrize(
    "content",
    [
        JOB.replace("\n", "\r\n"),
        JOB.replace("\n", "\r"),
        JOB.encode("utf-8-sig"),
        JOB.encode("utf-16"),
        JOB + '[privacy]\nunit = "Record"',
    ],
    ids=["crlf", "cr", "utf-8 with a mark", "utf-16", "stray case"],
)
def test_any_editor_may_save_it(tmp_path, content):
    assert load(tmp_path, content).model_dump() == load(tmp_path, JOB).model_dump()


WRONG = [
    (JOB + "[trainig]", "trainig is not a known key. Did you mean training?"),
    (JOB + "[training]\nround = 3", "training.round is not a known key. Did you mean rounds?"),
    (JOB + "[training]\nepsilon = 3", "It belongs at privacy.epsilon."),
    (JOB + "rounds = 3", "It belongs at training.rounds."),
    (under_task("seed = 1"), "task.seed is not a known key. It belongs at the top of the file"),
    (under_task('entry = "task.py:T"'), "check task.kind"),
    (under_task('kind = "tabel"'), "kind should be one of 'table'"),
    (JOB + '[privacy]\nepsilon = "3"', "privacy.epsilon = '3': should be a number, without quotes"),
    (JOB + "[privacy]\nepsilon = 0", "privacy.epsilon = 0: should be greater than"),
    (JOB + "[privacy]\nepsilon = nan", "should be a finite number"),
    (JOB + "[privacy]\nepsilon = 3,5", "numbers like 0.5"),
    (JOB + "[privacy]\nepsilon = 1\nnoise_multiplier = 1", "not both"),
    (JOB + '[privacy]\nunit = "patient"', "privacy.unit = 'patient': should be 'record', 'person'"),
    (JOB + '[privacy]\nperson = "AGE"', "remove that column from [task]"),
    (JOB + '[training]\nselect = "f1"', "Use one of: loss, accuracy, auc"),
    (JOB + "x = { min = 1 }", "task.columns.x: give categories = [...], or both min and max"),
    (JOB + '"<5" = { min = 2, max = 1 }', "task.columns.<5: min (2) must be below max (1)"),
    (JOB + 'x = ["F", "M"]', "whose keys are categories, max, min, missing"),
    (JOB + 'x = { categories = "F,M" }', "task.columns.x.categories = 'F,M': should be a list"),
    (JOB + 'x = { categories = [1, "1.0"] }', "'1.0' is listed twice"),
    (JOB + "Outcome = { min = 0, max = 1 }", "'Outcome' is the target"),
    (JOB + "Sepal.Length = { min = 0, max = 9 }", 'in quotes, as in "Sepal.Length"'),
    (JOB + "blood pressure = { min = 0, max = 9 }", 'spaces or accents in "quotes"'),
    (JOB + "age = { min = 0, max = 9 }", "only once"),
    (JOB.replace('"study"', "“study”"), "Retype the left double quotation mark"),
    ('sites = ["a"]\n' + JOB, "Name more sites"),
    ("", "name is missing. Add it.\n  dataset is missing"),
    ("a = " + "[" * 5000, "not valid TOML"),
    ("#" * (2 << 20), "over the limit of 1 MiB"),
]


@pytest.mark.parametrize(("text", "message"), WRONG, ids=[message for _, message in WRONG])
def test_a_wrong_file_names_the_key_and_the_fix(tmp_path, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load(tmp_path, text)


@pytest.mark.parametrize("name", ["absent.toml", "."])
def test_a_wrong_path_says_so(tmp_path, name):
    with pytest.raises(InputError, match="Check the path"):
        load_job(tmp_path / name)


def test_overrides_take_toml_values_and_bare_words(tmp_path):
    job = load(tmp_path, JOB, "training.rounds=7", "task.model = mlp", "task.hidden=[8, 4]")
    assert (job.training.rounds, job.task.model, job.task.hidden) == (7, "mlp", [8, 4])


def test_an_override_replaces_its_alternative(tmp_path):
    privacy = load(tmp_path, JOB + "[privacy]\nepsilon = 1", "privacy.noise_multiplier=2").privacy
    assert (privacy.epsilon, privacy.noise_multiplier) == (None, 2)


@pytest.mark.parametrize(
    ("setting", "message"),
    [("rounds", "KEY=VALUE"), ("rounds=5", "training.rounds"), ("name.x=1", "name is a value")],
)
def test_a_wrong_override_says_why(tmp_path, setting, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, JOB, setting)


def test_a_key_without_effect_is_reported(tmp_path):
    job = load(tmp_path, JOB + "[training]\nlearning_rate = 0.5")
    assert idle_settings(job) == ["training.learning_rate has no effect with fedsgd."]


def test_the_manual_lists_every_key_and_its_example_loads(tmp_path):
    page = (ROOT / "docs/reference/job-file.md").read_text(encoding="utf-8")
    sections = [
        s
        for s in Section.__subclasses__()
        if s.__module__.startswith(
            ("blindsum_common.settings.", "blindsum_common.tasks.", "blindsum_common.job.")
        )
    ]
    keys = {key for section in sections for key in section.model_fields}
    assert {key for key in keys if not re.search(rf"`\[?(task\.)?{key}\]?`", page)} == set()
    assert load(tmp_path, re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1]).dataset == "stroke"
