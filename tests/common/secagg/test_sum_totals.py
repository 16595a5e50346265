"""Under an honest coordinator, the opened total is the plain sum of the survivors."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from blindsum_common.algorithms.training.queries import STATISTICS, TRAINING
from blindsum_common.secagg import fixed_point, layout
from blindsum_common.secagg.protocols.aggregator import SumAbortedError
from blindsum_common.transport.network import CHUNK_BYTES
from blindsum_common.v1.sum_pb2 import Contribution, Reason, SiteList
from support.in_memory_sum import NO_PRIVACY, Consortium, make_study

PHASES = ["shares", "upload", "agreement", "opening"]
UNMASKED = {"protocol": "none"}


@pytest.mark.parametrize("protocol", ["masking", "none"])
@pytest.mark.parametrize(("query", "bits"), [(TRAINING, 32), (STATISTICS, 64)])
@pytest.mark.parametrize("sites", range(2, 13))
def test_every_roster_size_gives_the_plain_sum(sites, query, bits, protocol):
    aggregation = {"protocol": protocol, "min_sites": 2}
    consortium = Consortium(make_study(privacy=NO_PRIVACY, aggregation=aggregation), sites)
    run = consortium.begin(consortium.plan(query)).run()
    assert run.plan.bits == bits
    assert run.aggregator.total.tolist() == run.plain_sum(consortium.names)


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(st.data())
def test_dropouts_give_the_survivors_sum_or_abort(data):
    sites = data.draw(st.integers(3, 9))
    masked = data.draw(st.sampled_from([True, True, True, False]))
    study = make_study(
        privacy=NO_PRIVACY | {"colluders": data.draw(st.integers(0, 2))},
        aggregation={} if masked else UNMASKED,
    )
    consortium = Consortium(study, sites)
    phases = st.sampled_from(["upload", "upload", *PHASES[::-1]])
    leaves = data.draw(st.dictionaries(st.sampled_from(consortium.names), phases, max_size=4))
    plan = consortium.plan(data.draw(st.sampled_from([TRAINING, STATISTICS])))
    run = consortium.begin(plan, leaves=leaves, chunk=data.draw(st.integers(1, 10)))

    gone = list(leaves.values())
    lost = gone.count("upload")
    if masked:  # There is an agreement phase to leave in only if an upload is missing.
        lost += (gone.count("agreement") if lost else 0) + gone.count("opening")
    if sites - lost < plan.threshold or (masked and "shares" in gone):
        with pytest.raises(SumAbortedError):
            run.run()
        if sites - gone.count("upload") < plan.threshold or (masked and "shares" in gone):
            assert not any(message.HasField("opening") for _, message in run.received)
    else:
        survivors = [site for site in consortium.names if leaves.get(site) != "upload"]
        assert run.run().aggregator.survivors == survivors
        assert run.aggregator.total.tolist() == run.plain_sum(survivors)
    assert all(spool.closed for spool in run.spools)


def test_two_hundred_sums_in_a_row():
    consortium = Consortium(make_study(), 3)
    for _ in range(200):
        run = consortium.begin().run()
        assert run.aggregator.total.tolist() == run.plain_sum(consortium.names)
    assert consortium.claimed["s0"] == list(range(1, 201))


@pytest.mark.parametrize("aggregation", [{}, UNMASKED])
def test_a_part_finished_upload_of_several_chunks_is_removed(aggregation):
    per_chunk = CHUNK_BYTES // 4
    consortium = Consortium(make_study(3 * per_chunk + 7, aggregation=aggregation), 4)
    run = consortium.begin(leaves={"s1": "upload"}, chunk=per_chunk + 3).run()
    assert sum(site == "s1" and m.HasField("upload") for site, m in run.received) == 1
    assert run.aggregator.total.tolist() == run.plain_sum(["s0", "s2", "s3"])


def test_a_finished_upload_is_removed_if_its_site_drops_before_the_phase_closes():
    run = Consortium(make_study(), 4).begin().run(until="upload")
    run.deliver()
    run.aggregator.drop("s2", "disconnected")
    run.instructions = run.aggregator.advance()
    assert run.run().aggregator.total.tolist() == run.plain_sum(["s0", "s1", "s3"])


def test_a_site_may_leave_once_it_has_opened():
    run = Consortium(make_study(), 3).begin().run(until="opening")
    run.deliver()
    run.aggregator.drop("s2", "disconnected")
    assert run.aggregator.advance() == {}
    assert run.aggregator.total.tolist() == run.plain_sum(["s0", "s1", "s2"])


def test_a_sum_is_not_unmasked_twice_or_closed_early():
    run = Consortium(make_study(), 3).begin()
    with pytest.raises(RuntimeError, match="not answered"):
        run.aggregator.advance()
    with pytest.raises(RuntimeError, match="already open"):
        run.run().aggregator.advance()


def test_uploads_of_zeros_are_uniform_and_never_repeat():
    consortium = Consortium(make_study(2**16), [100_000] * 3)
    zeros = dict.fromkeys(consortium.names, np.zeros(2**16, np.uint32))
    blocks = []
    for _ in range(2):
        run = consortium.begin(vectors=zeros, chunk=2**14).run()
        uploads = [m.upload.data for _, m in run.received if m.HasField("upload")]
        for data in uploads:
            counts = np.bincount(np.frombuffer(data, np.uint8), minlength=256)
            assert ((counts - 256) ** 2 / 256).sum() < 450  # Chi-squared: 255, give or take 23.
        blocks += [data[at : at + 16] for data in uploads for at in range(0, len(data), 16)]
        assert not run.aggregator.total.any()
    assert len(set(blocks)) == len(blocks) == 2 * 3 * 2**14


def test_uploads_do_not_add_up_until_the_sum_is_opened():
    run = Consortium(make_study(), 3).begin().run(until="opening")
    plain = run.plain_sum(["s0", "s1", "s2"])
    assert all(a != b for a, b in zip(run.aggregator.total.tolist(), plain, strict=True))


def changed(edit):
    def change(message):
        edit(message)
        return [message]

    return change


def instead(**step):
    return lambda message: [Contribution(number=message.number, **step)]


def with_data(data):
    return changed(lambda m: setattr(m.upload, "data", data))


MISBEHAVIOUR = {
    "no step": instead(),
    "failure": instead(failure=Reason(rule="crash")),
    "another phase": lambda m: instead(agreement=b"x")(m) if not m.agreement else instead()(m),
    "twice": lambda m: [m, m],
    "another sum": changed(lambda m: setattr(m, "number", m.number + 1)),
}
MALFORMED = {
    "upload": {
        "empty": with_data(b""),
        "ragged": with_data(bytes(7)),
        "too long": with_data(bytes(400)),
        "gap": changed(lambda m: setattr(m.upload, "offset", m.upload.offset * 2)),
        "far offset": changed(lambda m: setattr(m.upload, "offset", 2**64 - 4)),
        "complaint": instead(complaint=SiteList(sites=["s0", "stranger"])),
        "empty complaint": instead(complaint=SiteList()),
    },
    "agreement": {"forged": instead(agreement=bytes(64)), "short": instead(agreement=b"x")},
    "opening": {
        "too few": changed(lambda m: m.opening.shares.pop()),
        "short": changed(lambda m: m.opening.shares.__setitem__(0, b"x")),
    },
    "shares": {
        "missing": changed(lambda m: m.shares.sealed.pop("s0")),
        "stranger": changed(lambda m: m.shares.sealed.update(x=m.shares.sealed["s0"])),
        "short": changed(lambda m: m.shares.sealed.update(s0=b"x")),
        "no commitment": changed(lambda m: m.shares.ClearField("commitment")),
    },
}


def only(culprit, when, change):
    return lambda site, phase, m: change(m) if (site, phase) == (culprit, when) else [m]


@pytest.mark.parametrize(
    ("phase", "name"), [(p, name) for p in PHASES for name in MISBEHAVIOUR | MALFORMED[p]]
)
def test_a_bad_message_costs_only_its_sender(phase, name):
    consortium = Consortium(make_study(), 7)
    tamper = only("s1", phase, (MISBEHAVIOUR | MALFORMED[phase])[name])
    run = consortium.begin(tamper=tamper, leaves={"s6": "upload"})
    if phase == "shares":
        with pytest.raises(SumAbortedError):
            run.run()
        assert run.aggregator.at_fault == {"s1"}
    else:
        assert run.run().aggregator.at_fault == {"s1", "s6"}
        survivors = [s for s in consortium.names[:6] if (s, phase) != ("s1", "upload")]
        assert run.aggregator.total.tolist() == run.plain_sum(survivors)


def test_late_messages_and_strangers_never_enter_a_later_sum():
    consortium = Consortium(make_study(), 3)
    earlier = consortium.begin().run()
    run = consortium.begin().run(until="upload")
    for site, message in earlier.received:
        run.aggregator.receive(site, message)
        message.number = run.plan.number
        run.aggregator.receive("stranger", message)
    run.aggregator.receive("s0", Contribution(number=1, complaint=SiteList(sites=["s1"])))
    assert run.run().aggregator.total.tolist() == run.plain_sum(consortium.names)


def wrong_share(column):
    return changed(lambda m: m.opening.shares.__setitem__(column, bytes(range(33))))


@pytest.mark.parametrize(("column", "leaves"), [(0, {}), (3, {"s3": "upload"})])
def test_a_wrong_share_of_a_seed_or_key_fails_loudly(column, leaves):
    consortium = Consortium(make_study(), 3 + len(leaves))
    run = consortium.begin(tamper=only("s1", "opening", wrong_share(column)), leaves=leaves)
    with pytest.raises(SumAbortedError, match=f"shares of s{column} do not give its secret"):
        run.run()


def test_with_a_share_to_spare_a_wrong_one_is_found_and_left_out():
    consortium = Consortium(make_study(), 4)
    run = consortium.begin(tamper=only("s1", "opening", wrong_share(2))).run()
    assert run.aggregator.at_fault == {"s1"}
    assert run.aggregator.total.tolist() == run.plain_sum(consortium.names)


def test_a_dealer_whose_shares_do_not_match_its_commitment_is_blamed():
    lie = changed(lambda m: setattr(m.shares, "commitment", bytes(32)))
    run = Consortium(make_study(), 4).begin(tamper=only("s2", "shares", lie))
    with pytest.raises(SumAbortedError):
        run.run()
    assert run.aggregator.at_fault == {"s2"}


def test_a_dealer_of_garbage_is_blamed_and_not_those_who_complain():
    garbage = changed(lambda m: m.shares.sealed.update(s0=bytes(82), s1=bytes(82)))
    run = Consortium(make_study(), 4).begin(tamper=only("s2", "shares", garbage))
    with pytest.raises(SumAbortedError):
        run.run()
    assert run.aggregator.at_fault == {"s2"}


@pytest.mark.parametrize(
    "chunk", [np.zeros(2), np.zeros(2, np.uint64), np.zeros((2, 2), "u4"), np.zeros(0, "u4")]
)
def test_only_the_rings_integers_can_be_uploaded(chunk):
    consortium = Consortium(make_study(aggregation=UNMASKED), 3)
    client = consortium.sites["s0"].join(consortium.plan().SerializeToString())
    with pytest.raises(ValueError, match=r"fixed_point\.encode"):
        client.upload(chunk)


def exact_vector(plan, values, weight=1.0):
    """A site's integers for a sum without noise, from its values for each segment."""
    over = [np.abs(part).max() > most for part, most in zip(values, plan.ranges, strict=True)]
    pieces = [
        fixed_point.scrambled(len(part), plan)
        if wide
        else fixed_point.encode(weight * part, segment.step, plan)
        for part, segment, wide in zip(values, plan.segments, over, strict=False)
    ]
    return np.concatenate([*pieces, fixed_point.encode(np.array(over, float), 1.0, plan)])


def test_fifty_sites_of_very_different_sizes_match_the_weighted_mean():
    sizes = np.geomspace(10, 10**7, 50).astype(int).tolist()
    consortium = Consortium(make_study(200, privacy=NO_PRIVACY), sizes)
    plan = consortium.plan(ranges=[8.0])
    values = np.random.default_rng(0).uniform(-8, 8, (50, 200))
    values[:, :2] = 8, -8
    weights = layout.weights(consortium.study.job, plan)
    vectors = {
        site: exact_vector(plan, [row], weights[site])
        for site, row in zip(consortium.names, values, strict=True)
    }
    run = consortium.begin(plan, vectors=vectors, chunk=1000, leaves={"s48": "upload"}).run()

    kept = [index for index in range(50) if index != 48]
    weight = sum(weights[site] for site in run.aggregator.survivors)
    expected = np.average(values[kept], axis=0, weights=np.array(sizes)[kept])
    error = np.abs(fixed_point.decode(run.aggregator.total, plan) / weight - expected).max()
    assert error <= 49 * plan.segments[0].step / 2 / weight < 3e-7


def test_a_large_buffer_is_reported_and_then_summed_without_coarsening_the_weights():
    consortium = Consortium(make_study(2, buffers=1, privacy=NO_PRIVACY), 3)
    values = [np.array([1e-4, -0.5]), np.array([5000.0])]

    def total(ranges):
        plan = consortium.plan(ranges=ranges)
        vectors = {site: exact_vector(plan, values, 1 / 3) for site in consortium.names}
        return fixed_point.decode(
            consortium.begin(plan, vectors=vectors).run().aggregator.total, plan
        )

    with pytest.raises(fixed_point.RangeExceededError) as caught:
        total([1.0, 1.0])
    assert caught.value.segments == [1]
    assert total([1.0, 8192.0]) == pytest.approx([1e-4, -0.5, 5000], rel=1e-8, abs=2e-9)


def test_a_column_sum_of_a_trillion_comes_out_right():
    consortium = Consortium(make_study(privacy=NO_PRIVACY), 3)
    plan = consortium.plan(STATISTICS, ranges=[1e12])
    values = np.resize([1e12, -1e12, 0.125], plan.segments[0].length)
    vectors = {site: exact_vector(plan, [values]) for site in consortium.names}
    total = consortium.begin(plan, vectors=vectors).run().aggregator.total
    assert fixed_point.decode(total, plan).tolist() == (3 * values).tolist()


def test_a_range_that_only_one_site_fits_does_not_expose_that_site():
    consortium = Consortium(make_study(4096, privacy=NO_PRIVACY), 3)
    plan = consortium.plan(ranges=[1.0])
    sizes = {"s0": 0.5, "s1": 2.0, "s2": 2.0}
    vectors = {site: exact_vector(plan, [np.full(4096, size)]) for site, size in sizes.items()}
    total = consortium.begin(plan, vectors=vectors, chunk=5000).run().aggregator.total
    counts = np.bincount(total[:-1].view(np.uint8), minlength=256)
    assert ((counts - 64) ** 2 / 64).sum() < 450
