"""Packed uploads, through the real protocol."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from blindsum_common.arrays import strides
from blindsum_common.errors import ProtocolError
from blindsum_common.secagg import fixed_point, overflow, packing, quantization
from support.in_memory_sum import NO_PRIVACY, Consortium, make_study

seeded = settings(derandomize=True, deadline=None, max_examples=40)


def consortium(sites, weights=600, protocol="masking", privacy=NO_PRIVACY, **compression):
    settings = {"aggregation": {"protocol": protocol}, "compression": compression}
    return Consortium(make_study(weights, privacy=privacy, **settings), sites)


def upload_of(values, plan):
    head = values.astype(fixed_point.dtype(plan))
    pieces = [*(head[at] for at in strides(len(head))), np.zeros(1, head.dtype)]
    return np.concatenate([*overflow.with_checksums(pieces, plan)])


@seeded
@given(st.integers(3, 31), st.integers(4, 7), st.integers(0, 2**32), st.booleans())
def test_a_narrow_ring_opens_the_survivors_exact_total(bits, sites, seed, drops):
    group = consortium(sites, bits=bits)
    plan = group.plan(expected_norm=1)
    most = max((2 ** (plan.packed_bits - 1) - 1) // sites, 0)
    values = np.random.default_rng(seed).integers(-most, most + 1, (sites, 600))
    vectors = {name: upload_of(row, plan) for name, row in zip(group.names, values, strict=True)}
    run = group.begin(plan, vectors=vectors, chunk=160, leaves={"s0": "upload"} if drops else {})
    total = run.run().aggregator.total
    overflow.widen(total, plan, sites - drops)
    overflow.measure(total, plan, [keys.site for keys in plan.roster][drops:])
    assert fixed_point.signed(total[:600]).tolist() == values[int(drops) :].sum(axis=0).tolist()
    sent = sum(len(message.upload.data) for site, message in run.received if site == "s1")
    assert sent == 75 * plan.packed_bits + 33 * plan.bits // 8


def test_the_bits_on_the_wire_are_uniform_under_masks():
    group = consortium(3, 40_000, bits=5)
    plan = group.plan()
    zeros = dict.fromkeys(group.names, upload_of(np.zeros(40_000), plan))
    run = group.begin(plan, vectors=zeros, chunk=50_000).run()
    (data,) = (m.upload.data for site, m in run.received if site == "s0" and m.HasField("upload"))
    counts = np.bincount(packing.unpack(plan, 0, fixed_point.length(plan), data)[:40_000])
    assert len(counts) == 32
    assert abs(counts - 1250).max() < 6 * math.sqrt(1250)


@pytest.mark.parametrize("spread", [12, 200, 1e6])
def test_wrap_around_is_noticed_and_the_true_norm_estimated(spread):
    plan = consortium(3, 72_000, bits=4).plan()
    values = np.rint(np.random.default_rng(0).normal(0, spread, 72_000)).astype(int)
    overflow.widen(total := upload_of(values, plan), plan, 3)
    with pytest.raises(overflow.WrappedError) as caught:
        overflow.measure(total, plan, 3)
    assert 0.4 < caught.value.norm / np.linalg.norm(values * plan.segments[0].step) < 2


@seeded
@given(st.integers(3, 40), st.integers(6, 31), st.sampled_from([1e-30, 1, 1e3, 1e9, 1e30]))
def test_no_expected_norm_makes_the_grid_coarser_than_a_quarter_of_the_noise(sites, bits, norm):
    plan = consortium(sites, privacy={"unit": "record"}, bits=bits).plan(expected_norm=norm)
    (first,) = plan.segments
    assert first.noise >= 4 * first.step
    assert 2 ** ((plan.packed_bits or plan.bits) - 1) * first.step >= 3.5 * first.noise * sites**0.5


@pytest.mark.parametrize(
    "change",
    [
        {"packed_bits": 3},
        {"packing": quantization.LEVELS},
        {"expected_norm": math.nan},
        {"bits": 64},
    ],
)
def test_a_site_refuses_a_packing_that_does_not_follow_from_the_job(change):
    group = consortium(3, bits=8)
    plan = group.plan(expected_norm=1)
    for name, value in change.items():
        setattr(plan, name, value)
    with pytest.raises(ProtocolError):
        group.sites["s0"].join(plan.SerializeToString())


@pytest.mark.parametrize(
    ("protocol", "sites", "bits"), [("masking", 7, 3), ("masking", 8, 4), ("none", 8, 1)]
)
def test_votes_take_the_narrowest_ring_that_holds_them(protocol, sites, bits):
    group = consortium(sites, protocol=protocol, method="sign")
    plan = group.plan()
    votes = np.random.default_rng(0).integers(2, size=(sites, 601), dtype=np.uint32)
    votes[:, :2], votes[:, -1] = (0, 1), 0
    total = (
        group.begin(plan, vectors=dict(zip(group.names, votes, strict=True))).run().aggregator.total
    )
    overflow.widen(total, plan, sites)
    assert plan.packed_bits == bits
    assert (
        fixed_point.signed(total[:600]).tolist()
        == (2 * votes.astype(int) - 1).sum(axis=0)[:600].tolist()
    )


# The least mean squared error of a uniform quantiser on normal values (Max 1960).
@pytest.mark.parametrize(("bits", "best"), [(1, 0.363), (2, 0.119), (4, 0.0115), (8, 0.000088)])
def test_levels_come_near_the_best_uniform_quantiser_without_shrinking(bits, best):
    plan = consortium(3, 90_000, "none", bits=bits).plan()
    values = np.rint(np.random.default_rng(0).normal(0, 1e6, 90_000))
    data = packing.pack(plan, 0, values.astype("<i4").view("<u4"))
    found = fixed_point.signed(packing.unpack(plan, 0, 90_000, data))
    assert len(data) == 8 + 90_000 * bits // 8
    assert found @ values == pytest.approx(values @ values, rel=1e-6)
    assert np.mean((found - values) ** 2) / 1e12 < 1.3 * best / (1 - best)


@pytest.mark.parametrize("method", ["quantize", "topk", "sign"])
@seeded
@given(st.binary(max_size=60), st.sampled_from([0, 1, 8, 2**31]))
def test_any_bytes_in_a_packed_chunk_are_refused_or_give_its_count(method, data, count):
    plan = consortium(3, 8, "none", method=method).plan()
    try:
        integers = packing.unpack(plan, 0, count, data)
    except ProtocolError:
        return
    assert len(integers) == count
