"""A table job's work follows from the declared size, so its time tells nothing of the rows."""

import contextlib
import sys

import numpy as np
import pytest

from blindsum_client.executors.interface import LocalNoise
from blindsum_client.executors.units import BLANK, Padding, Units
from blindsum_common.algorithms.training.queries import (
    FINAL_EVALUATION,
    HISTOGRAMS,
    STATISTICS,
    TRAINING,
)
from blindsum_common.privacy import padding
from support.rig import PERSON, RECORD, separable

QUERIES = [STATISTICS, HISTOGRAMS, TRAINING, FINAL_EVALUATION]
# These hold the whole table or the indices of its true units, and only choose from them.
CHOOSING = "executors.units", "tabular.table", "tabular.local_training"
UNUSABLE = "who,x,y\n" + "".join(f"p{number},1,other\n" for number in range(30))
TABLES = [UNUSABLE, UNUSABLE + "her,2,1\n", UNUSABLE + "her,1e308,0\n" * 50, separable(60)]


def shapes(value):
    if isinstance(value, list | tuple):
        return [shape for part in value for shape in shapes(part)]
    return [value.shape] if isinstance(value, np.ndarray) else []


@contextlib.contextmanager
def traced():
    """Each line of the product that runs, with the shapes of the arrays in its function."""
    steps, before = [], sys.gettrace()

    def note(frame, event, argument):
        module = frame.f_globals.get("__name__", "")
        if not module.startswith("blindsum"):
            return None
        held = [] if module.endswith(CHOOSING) else [*frame.f_locals.values(), argument]
        steps.append((module, frame.f_lineno, shapes(held)))
        return note

    sys.settrace(note)
    try:
        yield steps
    finally:
        sys.settrace(before)


def vector(site, query, padded_units):
    noise = LocalNoise(sigma=1, rate=0.5, steps=2, expected_units=50)
    return site.compute(query, 1, 3, noise if site.job.training.is_local else None, padded_units)


@pytest.mark.parametrize("algorithm", ["fedsgd", "fedavg"])
@pytest.mark.parametrize("privacy", [RECORD, PERSON], ids=["record", "person"])
def test_every_table_takes_the_same_steps_from_the_first_call_on(rig, privacy, algorithm):
    if algorithm == "fedavg":
        privacy = {"unit": privacy["unit"]}

    def steps(text, padded_units):
        site = rig.table(text, privacy, validation=0.3, algorithm=algorithm)
        with traced() as found:
            for query in QUERIES:
                vector(site, query, padded_units)
        return found

    first, *others = (steps(text, 100) for text in TABLES)
    assert all(other == first for other in others)
    assert steps(TABLES[0], 0) != steps(TABLES[-1], 0)


@pytest.mark.parametrize("query", QUERIES)
@pytest.mark.parametrize("privacy", [RECORD, PERSON], ids=["record", "person"])
def test_padding_changes_no_sum(rig, privacy, query):
    site = rig.table(separable(200), privacy, validation=0.3)
    plain = vector(site, query, 0)
    assert np.abs(plain).max() > 1
    for padded_units in 5, 400:  # Too few to hold the rows, and more than enough.
        np.testing.assert_allclose(vector(site, query, padded_units), plain, atol=1e-4)


def test_the_sample_of_a_person_with_many_rows_is_unbiased():
    units = Units.of_persons(["many"] * 21 + ["few"] * 2)
    weight_of_rows = np.zeros(23)
    for _ in range(3000):
        padded = units.sample(1.0, Padding(3, 8))
        assert padded.sizes.tolist() == [8, 8, 8]
        real = padded.examples != BLANK
        assert not padded.weights[~real].any()
        np.add.at(weight_of_rows, padded.examples[real], padded.weights[real] / 3000)
    np.testing.assert_allclose(weight_of_rows, 1, atol=0.15)


@pytest.mark.parametrize("units", [0, 3, 200, 50_000])
def test_the_public_bounds_hold_the_true_counts(units):
    random, noise, share, rate, runs = np.random.default_rng(units), 20.0, 0.2, 0.05, 20_000
    held_out = random.binomial(units, share, runs)
    training = units - held_out
    declared = np.maximum(np.round(training + random.normal(0, noise, runs)), noise)
    for true, sampled, held, said in zip(
        training, random.binomial(training, rate), held_out, declared, strict=True
    ):
        most = padding.most_training_units(said, noise)
        assert padding.fewest_training_units(said, noise) <= true <= most
        assert sampled <= padding.most_sampled(most, rate)
        assert held <= padding.most_validation_units(most, share)


@pytest.mark.slow
def test_a_units_place_has_the_same_law_with_and_without_another():
    def places(count):
        padded = (Units.of_records(count).sample(1.0, Padding(4)) for _ in range(4000))
        return np.bincount([np.argmax(it.examples == count - 1) for it in padded])

    for count in 3, 4:
        np.testing.assert_allclose(places(count), [1000] * 4, atol=150)
