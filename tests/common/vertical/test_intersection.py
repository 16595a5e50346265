import asyncio

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from blindsum_common.errors import ProtocolError
from blindsum_common.vertical import intersection
from support.parties import CONTEXT, digests, intersect, joined


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.lists(st.integers(0, 14), unique=True), min_size=2, max_size=4))
def test_the_intersection_is_exact_and_in_one_order(tables):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(intersection, "_CHUNK", 3)
        has, rows = intersect(*tables)
    found = [[table[row] for row in own] for table, own in zip(tables, rows, strict=True)]
    assert sorted(found[0]) == sorted(set.intersection(*map(set, tables)))
    assert all(each == found[0] for each in found)
    assert has.tolist() == [[name in other for name in tables[0]] for other in tables[1:]]


def test_each_secret_is_fresh_and_the_two_commute():
    async def run():
        one, other, ids = (
            intersection.Blinder(CONTEXT),
            intersection.Blinder(CONTEXT),
            digests("xyz"),
        )
        first, second = await one.blind(ids), await other.blind(ids)
        assert not np.isin(first, [*second, *ids]).any()
        assert (await other.reblind(first)).tolist() == (await one.reblind(second)).tolist()

    asyncio.run(run())


# The identity, a point of order two, and bytes that are no point.
@pytest.mark.parametrize("point", [1, 2**255 - 20, 2])
def test_a_point_outside_the_group_is_refused(point):
    points = np.frombuffer(point.to_bytes(32, "little"), intersection.POINT)
    with pytest.raises(ProtocolError, match="not in the group"):
        asyncio.run(intersection.Blinder(CONTEXT).reblind(points))


@pytest.mark.parametrize("places", [[0, 0], [5], [0, 1, 2]])
def test_a_party_refuses_rows_that_cannot_be_shared(places):
    async def run():
        holder, party = joined()
        answering = asyncio.create_task(intersection.answer(digests("abc"), party, CONTEXT, int))
        await intersection.match(digests("ab"), [holder], CONTEXT, int)
        holder.send(np.array(places, "<u4"))
        await answering

    with pytest.raises(ProtocolError, match="cannot be shared"):
        asyncio.run(run())


@pytest.mark.parametrize("count", [0, 1, 2**17, 2**18 + 1])
def test_a_message_of_any_size_arrives_whole(count):
    one, other = joined()
    one.send(np.arange(count, dtype="<u4"))
    assert np.array_equal(asyncio.run(other.receive("<u4", count)), np.arange(count))


@pytest.mark.parametrize(
    "carry", [lambda it: [it, it], lambda it: [it[:-1]], lambda it: [it[::-1]]]
)
def test_a_fragment_that_is_repeated_or_changed_does_not_unseal(carry):
    with pytest.raises(ProtocolError, match="does not unseal"):
        joined(carry)[0].send(np.arange(3))
