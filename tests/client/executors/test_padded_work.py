"""A table job's work follows from the declared size, so its time tells nothing of the rows."""

import numpy as np
import pytest
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from blindsum_client.executors.interface import LocalNoise, Request
from blindsum_client.executors.units import BLANK, Padding, Units
from blindsum_common.algorithms.training.queries import EVALUATION, HISTOGRAMS, STATISTICS, TRAINING
from blindsum_common.privacy import padding
from blindsum_common.tabular.histograms import Histograms
from blindsum_common.tabular.statistics import statistics_shape
from client.executors.test_table_engine import separable, table_site
from support.rig import PERSON, RECORD

UNUSABLE = "who,x,y\n" + "".join(f"p{number},1,other\n" for number in range(30))
TABLES = [UNUSABLE, UNUSABLE + "her,2,1\n", UNUSABLE + "her,1e308,0\n" * 50, separable(60)]


class Trace(TorchDispatchMode):
    """Each of torch's operations, with the shapes of its tensors."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        shapes = [tuple(it.shape) for it in tree_leaves(args) if hasattr(it, "shape")]
        self.steps.append((str(func), shapes))
        return func(*args, **(kwargs or {}))


def vector(site, kind, padded_units):
    length = {
        STATISTICS: statistics_shape(site.job.task)[0],
        HISTOGRAMS: Histograms(site.job).length,
        TRAINING: site.manifest.weight_count,
        EVALUATION: site.card.length,
    }[kind]
    noise = LocalNoise(sigma=1, rate=0.5, steps=2, expected_units=50)
    request = Request(
        kind=kind,
        round=1,
        bound=3,
        resolution=100,
        local_noise=noise if site.job.training.is_local else None,
        padded_units=padded_units,
    )
    site.engine.compute(request, out := np.full(length, np.nan))
    return out


@pytest.mark.parametrize("algorithm", ["fedsgd", "fedavg"])
@pytest.mark.parametrize("privacy", [RECORD, PERSON], ids=["record", "person"])
def test_every_table_takes_the_same_steps_from_the_first_call_on(rig, caplog, privacy, algorithm):
    if algorithm == "fedavg":
        privacy = {"unit": privacy["unit"]}

    def steps(text, padded_units):
        site = table_site(rig, text, privacy, validation=0.3, algorithm=algorithm)
        with Trace() as trace:
            for kind in STATISTICS, HISTOGRAMS, TRAINING, EVALUATION:
                vector(site, kind, padded_units)
        return trace.steps

    first, *others = (steps(text, 100) for text in TABLES)
    assert all(other == first for other in others)
    assert "left out" not in caplog.text
    assert steps(TABLES[0], 0) != steps(TABLES[-1], 0)


@pytest.mark.parametrize("kind", [STATISTICS, HISTOGRAMS, TRAINING, EVALUATION])
@pytest.mark.parametrize("privacy", [RECORD, PERSON], ids=["record", "person"])
def test_padding_changes_no_sum(rig, privacy, kind):
    site = table_site(rig, separable(200), privacy, validation=0.3)
    plain = vector(site, kind, 0)
    assert np.abs(plain).max() > 1
    for padded_units in 5, 400:  # Too few to hold the rows, and more than enough.
        np.testing.assert_allclose(vector(site, kind, padded_units), plain, atol=1e-4)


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


def test_a_units_seat_has_the_same_law_with_and_without_another():
    def seats(count):
        padded = (Units.of_records(count).sample(1.0, Padding(4)) for _ in range(4000))
        return np.bincount([np.argmax(it.examples == count - 1) for it in padded])

    for count in 3, 4:
        np.testing.assert_allclose(seats(count), [1000] * 4, atol=150)
