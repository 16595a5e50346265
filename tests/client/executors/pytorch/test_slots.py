"""Each example's place in a batch."""

import itertools
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from blindsum_client.executors.interface import LocalNoise
from blindsum_client.executors.pytorch.ranks.team import RankGroup
from blindsum_client.executors.pytorch.training import per_example, slots
from blindsum_client.executors.units import Units
from blindsum_common.algorithms.training.queries import FINAL_EVALUATION
from blindsum_common.privacy.padding import most_sampled
from support.rig import PERSON, RECORD, line


@pytest.fixture
def seeded_draws(monkeypatch):
    generator = np.random.default_rng(0)
    monkeypatch.setattr(slots, "secret_generator", lambda: generator)


@pytest.mark.parametrize("seats", [slots.UNBOUNDED, 8, 600])
@pytest.mark.parametrize(("count", "size"), [(0, 4), (1, 1), (9, 1), (3, 64), (500, 16)])
def test_each_example_is_dealt_once_to_a_slot_of_its_own(count, size, seats):
    batches = list(slots.fill_batches(slots.draw_seats(count, seats), size))
    assert sorted(place for places, _ in batches for place in places) == list(range(count))
    assert all(len(places) == len(set(taken) & set(range(size))) for places, taken in batches)
    assert all(len(places) for places, _ in batches)
    if count <= seats:
        assert len(batches) <= -(-seats // size)


@pytest.mark.parametrize(("count", "absent"), [(2, None), (3, 0), (3, 1), (3, 2)])
def test_two_seats_have_one_law_with_and_without_a_third_example(seeded_draws, count, absent):
    others = [place for place in range(count) if place != absent]
    seen = Counter(tuple(slots.draw_seats(count, 4)[others]) for _ in range(3600))
    assert set(seen) == set(itertools.permutations(range(4), 2))
    assert all(240 < times < 360 for times in seen.values())  # 300, with a deviation of 17.


def test_examples_that_outnumber_the_seats_draw_independently(seeded_draws):
    seen = Counter(tuple(slots.draw_seats(3, 2) % 2) for _ in range(2400))
    assert len(seen) == 8
    assert all(240 < times < 360 for times in seen.values())


def test_no_rank_gets_more_examples_than_it_has_seats():
    team = SimpleNamespace(_size=3, _total=lambda parts, bound, seats: (parts, seats))
    parts, seats = RankGroup.clipped_sum(team, Units.of_records(299), 1.0, 299)
    assert max(map(len, parts)) == seats == 100
    assert sorted(np.concatenate([part.examples for part in parts])) == list(range(299))


@pytest.fixture
def seating(monkeypatch):
    """Records the number of seats of every draw, and the size of every batch."""
    found = SimpleNamespace(seats=set(), sizes=set())

    def draw(count, seats):
        found.seats.add(seats)
        return slots.draw_seats(count, seats)

    def fill(drawn, size):
        found.sizes.add(size)
        return slots.fill_batches(drawn, size)

    def start():
        monkeypatch.setattr(per_example, "draw_seats", draw)
        monkeypatch.setattr(per_example, "fill_batches", fill)
        return found

    return start


@pytest.mark.parametrize("algorithm", ["fedsgd", "fedavg"])
def test_seats_and_batches_follow_the_public_bound_alone(rig, seating, algorithm):
    privacy = RECORD | {"sample_rate": 0.5}
    sites = [rig.site(line(count), "", privacy, algorithm=algorithm) for count in (30, 900)]
    noise, found = LocalNoise(sigma=1, rate=0.5, steps=2, expected_units=100), seating()
    for site in sites:  # The second has more examples than seats.
        site.train(noise=noise, padded_units=400)
    assert found.seats == {most_sampled(400, 0.5)}
    assert len(found.sizes) == 1


@pytest.mark.parametrize(("privacy", "seats"), [(RECORD, 70), (PERSON, slots.UNBOUNDED)])
def test_only_records_have_seats_in_training_and_in_evaluation(rig, seating, privacy, seats):
    body = "def persons(self, dataset, column): return list(range(len(dataset)))"
    site = rig.site(line(60), body, privacy, validation=0.5)
    expected, found = (site.train(), site.evaluate()), seating()
    np.testing.assert_allclose(site.train(padded_units=70), expected[0], atol=1e-5)
    scores = site.compute(FINAL_EVALUATION, padded_units=70)
    np.testing.assert_allclose(scores, expected[1], atol=1e-5)
    assert found.seats == {seats}


@pytest.mark.parametrize("draw", ["random.random()", "np.random.rand()", "self.own.random()"])
def test_no_two_examples_share_a_random_draw(rig, draw):
    body = f"""
    import random
    import numpy as np

    class T(Base):
        def __init__(self): self.own = random.Random(0)
        def model(self): return nn.Linear(8, 1, bias=False).double()
        def loss(self, model, batch): return {draw} * model(batch)[:, 0]
    """
    site = rig.site(list(torch.eye(8).double()), body, RECORD)
    assert len(set(site.train(padded_units=8))) == 8
