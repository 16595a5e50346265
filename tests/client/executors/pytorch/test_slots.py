"""Each example's place in a batch."""

import pytest

from blindsum_client.executors.pytorch.training import slots


@pytest.mark.parametrize(("count", "size"), [(0, 4), (1, 1), (9, 1), (3, 64), (500, 16)])
def test_each_example_is_dealt_once_to_a_slot_of_its_own(count, size):
    batches = list(slots.assign_random_slots(count, size))
    assert sorted(place for places, _ in batches for place in places) == list(range(count))
    assert all(len(places) == len(set(taken) & set(range(size))) for places, taken in batches)
