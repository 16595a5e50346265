"""What every query must keep to. A new kind of job needs only an example here."""

import itertools
import tomllib
from dataclasses import dataclass, replace

import numpy as np
import pytest

from blindsum_common.algorithms.training import algorithm as training
from blindsum_common.job.kinds import KINDS
from blindsum_common.job.spec import Job
from blindsum_common.privacy.query import Outer, Parameters, Query, Segment, fixed
from support.known_model import as_toml
from support.neighbouring import Neighbours
from support.studies import CLASSIFIER_TASK
from support.sweeps import slow_except

COLUMNS = """
columns.age = { min = 0, max = 100 }
columns.sex = { categories = ["F", "M"] }
"""
CLASSES = 'target = "outcome"\nclasses = ["well", "ill"]\n'
NUMBER = 'target = "marker"\nmin = -2\nmax = 2\n'
COUNT = 'target = "visits"\nmin = 0\nmax = 9\n'
SURVIVAL = """
kind = "survival"
time = { column = "days", max = 20 }
event = { column = "died", values = [1] }
by = "sex"
"""
EXAMPLES = {
    "table": CLASSES + COLUMNS,
    "table, network": 'model = "mlp"\nhidden = [4, 3]\n' + NUMBER + COLUMNS,
    "survival": SURVIVAL + COLUMNS,
    "logistic": 'kind = "regression"\n' + CLASSES + COLUMNS,
    "linear": 'kind = "regression"\nsite_intercepts = true\n' + NUMBER + COLUMNS,
    "poisson": 'kind = "regression"\nfamily = "poisson"\n' + COUNT + COLUMNS,
    "describe": 'kind = "describe"\nby = "sex"\ncolumns.died.categories = [0, 1]' + COLUMNS,
    "describe, count": 'kind = "describe"',
    "evaluate": as_toml("binary", trained_at=["s0"], by="sex"),
    "evaluate, external": as_toml("number", trained_at=["s1"]),
    "python": 'kind = "python"\nentry = "task.py:Mine"\nhistograms = { label = 3 }',
}
HISTOGRAMS = '\n    def histograms(self, batch):\n        return {"label": batch[1]}\n'


def example(name, unit, folder):
    (folder / "task.py").write_text(CLASSIFIER_TASK + HISTOGRAMS)
    privacy = {"unit": unit, "sample_rate": 1.0}
    raw = {"name": "n", "dataset": "clinic", "task": tomllib.loads(EXAMPLES[name])}
    return Neighbours(
        Job.model_validate(raw | {"privacy": privacy, "sites": ["s0", "s1", "s2"]}), folder
    )


def breaches(site):
    """Every way in which one unit moves a query by more, or elsewhere, than it is charged for."""
    found, moved, others = set(), set(), list(site.others())
    for query in site.study.queries.values():
        charged = site.parts_charged(query)
        for inputs in site.inputs(query):
            base = site.answer(site.base, query, inputs)
            for other, part in others:
                if bool(answer := site.answer(other, query, inputs)) != bool(base):
                    found.add(f"{query.name}: one unit decides whether it fails")
                for (segment, before), (_, after) in zip(base, answer, strict=False):
                    distance = np.linalg.norm(after - before) / segment.l2_sensitivity
                    if not distance <= 1 + 1e-6:
                        found.add(f"{query.name}: over its sensitivity")
                    if distance > 1e-4:
                        moved.add(query.name)
                        if part not in charged:
                            found.add(f"{query.name}: reads {part} units without charge")
    found |= {f"{name}: no unit moves it" for name in site.study.queries.keys() - moved}
    if site.job.task.executor == "tabular":
        found |= set(clipped_queries(site, [executor for executor, _ in others]))
    return found


def clipped_queries(site, executors):
    """Only a gradient is meant to be clipped. In a statistic, clipping would be a silent bias."""
    for query in [it for it in site.study.queries.values() if not it.update]:
        for inputs, executor in itertools.product(site.inputs(query), executors):
            if not site.answer(executor, query, inputs):
                continue
            given, table = Parameters(1, 0.7, 50, inputs), executor.table
            with np.errstate(all="ignore"):
                blocks = query.per_row(table.read(table.units(query).examples), given)
                rows = np.hstack([written_out(block) for block in blocks])
            for segment in query.clipped_to(given):
                own, rows = np.split(rows, [segment.length], axis=1)
                if (np.linalg.norm(own, axis=1) > segment.l2_sensitivity * (1 + 1e-6)).any():
                    yield f"{query.name}: clipped"


def written_out(block):
    if isinstance(block, Outer):
        return np.einsum("ni,nj->nij", *block).reshape(len(block.left), -1)
    return block


def test_every_kind_of_job_with_record_privacy_has_an_example():
    # YOLO has the queries of a Python task, and refuses record and person privacy.
    wanted = {name for name, kind in KINDS.items() if kind.algorithm} - {"yolo"}
    assert {tomllib.loads(it).get("kind", "table") for it in EXAMPLES.values()} == wanted


@pytest.mark.parametrize(
    ("name", "unit"),
    [
        *((name, "record") for name in EXAMPLES),
        *slow_except([(it, "person") for it in EXAMPLES if it != "python"], ("table", "person")),
    ],
)
def test_one_unit_moves_each_query_only_as_far_and_where_it_is_charged(name, unit, tmp_path):
    assert breaches(example(name, unit, tmp_path)) == set()


@dataclass(frozen=True)
class WronglyCharged(Query):
    def parts_charged(self, privacy):
        return ("training",)


def ages(rows, _):
    return [np.nan_to_num(rows.values[:, :1]).clip(0, 100) / 100]


def fails_on_one_row(rows, given):
    assert not (rows.values[:, 0] == 100).any()
    return ages(rows, given)


MEAN_AGE = Query("age", fixed(Segment("age", 1, 1.0)), ages, budget_share=0.01)


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        (MEAN_AGE, set()),
        (replace(MEAN_AGE, split="all"), set()),
        (replace(MEAN_AGE, per_row=fails_on_one_row), {"age: one unit decides whether it fails"}),
        (replace(MEAN_AGE, segments=fixed(Segment("age", 1, 0.5))), {"age: clipped"}),
        (replace(MEAN_AGE, per_site=lambda total, *_: 2 * total), {"age: over its sensitivity"}),
        (
            replace(MEAN_AGE, per_row=lambda *it: [0 * ages(*it)[0] + (ages(*it)[0].max() == 1)]),
            {"age: over its sensitivity"},
        ),
        (
            WronglyCharged(**vars(MEAN_AGE) | {"split": "all"}),
            {"age: reads validation units without charge"},
        ),
        (replace(MEAN_AGE, per_row=lambda *it: [0 * ages(*it)[0]]), {"age: no unit moves it"}),
    ],
)
def test_a_query_that_is_wrong_on_purpose_fails(query, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "training_queries", lambda *_: [query])
    assert breaches(example("table", "record", tmp_path)) == expected


@pytest.mark.parametrize("algorithm", ["fedsgd", "fedavg"])
def test_without_padding_no_row_decides_whether_a_query_fails(algorithm, tmp_path):
    task = tomllib.loads(COLUMNS) | {"target": "outcome", "classes": ["unheard of", "nobody's"]}
    settings = {"privacy": {"unit": "site"}, "training": {"algorithm": algorithm}}
    job = Job.model_validate({"name": "n", "dataset": "clinic", "task": task} | settings)
    site, outcomes = Neighbours(job, tmp_path), set()
    executors = [site.base, *(executor for executor, _ in site.others())]
    assert {len(it.table.usable) for it in executors} == {0, 1}
    for query in site.study.queries.values():
        for inputs in site.inputs(query):
            (answered,) = {bool(site.answer(it, query, inputs)) for it in executors}
            outcomes.add(answered)
    assert outcomes == {True, False}
