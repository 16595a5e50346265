"""Masking, sharing, homomorphic sums and none, through one interface."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from blindsum_common.algorithms.training.queries import STATISTICS, TRAINING
from blindsum_common.errors import ProtocolError
from blindsum_common.secagg import fixed_point
from blindsum_common.secagg.protocols import field, homomorphic
from blindsum_common.secagg.protocols.aggregator import SumAbortedError
from blindsum_common.secagg.protocols.sharing import Scheme
from blindsum_common.v1.sum_pb2 import Agreements, Instruction, SiteList
from support.in_memory_sum import NO_PRIVACY, Consortium, make_study, unwrapping_vector

RELAYED = ["sharing", "homomorphic"]


def consortium_of(protocol, sites, weights=8, **privacy):
    study = make_study(weights, privacy=NO_PRIVACY | privacy, aggregation={"protocol": protocol})
    return Consortium(study, sites)


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(st.data())
def test_all_four_open_the_same_total_whoever_drops_out(data):
    sites, colluders = data.draw(st.integers(3, 8)), data.draw(st.integers(0, 2))
    weights, query = (
        data.draw(st.sampled_from([2, 1001])),
        data.draw(st.sampled_from([TRAINING, STATISTICS])),
    )
    names, phases = (
        [f"s{i}" for i in range(sites)],
        st.sampled_from(["upload", "agreement", "opening"]),
    )
    leaves = data.draw(st.dictionaries(st.sampled_from(names), phases, max_size=2))
    survivors = [name for name in names if leaves.get(name) != "upload"]
    for protocol in ["masking", "none", *RELAYED]:
        consortium = consortium_of(protocol, sites, weights, colluders=colluders)
        plan = consortium.plan(query)
        vectors = {name: unwrapping_vector(plan, seed) for seed, name in enumerate(names)}
        run = consortium.begin(plan, vectors=vectors, leaves=leaves, chunk=400)
        try:
            assert run.run().aggregator.total.tolist() == run.plain_sum(survivors)
            assert len(survivors) >= plan.threshold
        except SumAbortedError:
            assert sites - len(leaves) < plan.threshold
        assert all(spool.closed for spool in run.spools)


@pytest.mark.parametrize(("protocol", "weights"), [("sharing", 200_000), ("homomorphic", 9000)])
def test_many_blocks_with_sites_that_stop_partway(protocol, weights):
    run = consortium_of(protocol, 7, weights).begin(leaves={"s1": "upload", "s4": "opening"}).run()
    assert sum(site == "s0" and m.HasField("upload") for site, m in run.received) >= 3
    assert run.aggregator.total.tolist() == run.plain_sum(["s0", "s2", "s3", "s4", "s5", "s6"])


@pytest.mark.parametrize("protocol", RELAYED)
@pytest.mark.parametrize("phase", ["shares", "upload", "agreement", "opening"])
def test_a_malformed_message_costs_its_sender_and_never_gives_a_wrong_total(protocol, phase):
    def emptied(site, now, message):
        if (site, now) == ("s1", phase):
            message.ClearField(message.WhichOneof("step"))
        return [message]

    run = consortium_of(protocol, 5).begin(tamper=emptied)
    if (protocol, phase) == ("homomorphic", "shares"):
        with pytest.raises(SumAbortedError):
            run.run()
    else:
        assert run.run().aggregator.total.tolist() == run.plain_sum(run.aggregator.survivors)
    assert run.aggregator.at_fault == (
        set() if (protocol, phase) == ("sharing", "shares") else {"s1"}
    )


@pytest.mark.parametrize(
    ("protocol", "sites", "found"),
    [("sharing", 7, True), ("sharing", 4, False), ("homomorphic", 3, True)],
)
def test_a_wrong_opening_is_exposed_or_aborts(protocol, sites, found):
    def lie(site, phase, message):
        if (site, phase) == ("s1", "opening"):
            message.opening.shares[0] = bytes(4) + message.opening.shares[0][4:]
        return [message]

    run = consortium_of(protocol, sites).begin(tamper=lie)
    if found:
        assert run.run().aggregator.total.tolist() == run.plain_sum(run.consortium.names)
        assert run.aggregator.at_fault == {"s1"}
    else:
        with pytest.raises(fixed_point.ImplausibleTotalError, match="do not agree"):
            run.run()


def test_a_dealer_of_garbage_is_blamed_and_not_those_who_complain():
    def spoil(site, phase, message):
        if (site, phase) == ("s1", "upload"):
            message.upload.data = bytes(len(message.upload.data))
        return [message]

    run = consortium_of("sharing", 5).begin(tamper=spoil)
    with pytest.raises(SumAbortedError):
        run.run()
    assert run.aggregator.at_fault == {"s1"}


@pytest.mark.parametrize("protocol", RELAYED)
def test_nothing_is_opened_without_a_threshold_of_signatures_even_if_nobody_is_missing(protocol):
    run = consortium_of(protocol, 4).begin().run(until="agreement")
    number, (first, second, third) = run.plan.number, [*run.clients.values()][:3]
    for client, sites in ((first, 4), (second, 3), (third, 4)):
        survivors = SiteList(sites=run.consortium.names[:sites])
        client.signed = client.receive(Instruction(number=number, survivors=survivors)).agreement
    with pytest.raises(ProtocolError, match="out of turn"):
        first.receive(Instruction(number=number, relayed=b"x"))
    mixed = Agreements(signatures={"s0": first.signed, "s1": second.signed, "s2": third.signed})
    with pytest.raises(ProtocolError, match="bad signature"):
        third.receive(Instruction(number=number, agreements=mixed))


@pytest.mark.parametrize("trick", ["one dealer", "one dealer repeated", "a later block", "twice"])
def test_a_site_adds_exactly_the_survivors_shares_of_each_block_once(trick):
    run = (
        consortium_of("sharing", 4, 140_000 if trick == "a later block" else 8)
        .begin()
        .run(until="opening")
    )
    site, blocks = run.clients["s0"], [*run.aggregator.relay("s0")]
    site.receive(run.instructions["s0"])
    one = blocks[0].relayed[: Scheme(run.plan).sealed_bytes]
    if trick == "twice":
        assert site.receive(blocks[0]).HasField("opening")
    data = {"one dealer": one, "one dealer repeated": one * 4}.get(trick, blocks[-1].relayed)
    asked = Instruction(number=run.plan.number, relayed=data)
    if trick in ("one dealer", "twice"):
        with pytest.raises(ProtocolError):
            site.receive(asked)
    else:
        assert site.receive(asked).HasField("complaint")


@pytest.mark.parametrize("colluders", [0, 1, 2])
def test_the_shares_of_the_colluders_are_uniform_and_one_more_is_not(colluders):
    """Sharing zeros, any dependence among some holders' shares would show in their rank."""
    scheme = Scheme(consortium_of("sharing", 7, 2000, colluders=colluders).plan())
    shares = scheme.split(np.zeros(scheme.stride, np.uint32))[:, 0].astype(object)
    prime, hidden = scheme.primes[0], max(colluders, 1)

    def rank(rows):
        found = 0
        while rows := [row for row in rows if any(row)]:
            pivot, found = rows.pop(), found + 1
            at = next(place for place, value in enumerate(pivot) if value)
            rows = [(row * pivot[at] - pivot * row[at]) % prime for row in rows]
        return found

    for first in range(7 - hidden):
        assert rank([*shares[first : first + hidden]]) == hidden
    assert rank([*shares]) == hidden
    assert shares.astype(float).mean() == pytest.approx(prime / 2, rel=0.05)


def test_interpolation_agrees_with_horners_rule():
    prime, random = 2**32 - 5, np.random.default_rng(0)
    polynomials = random.integers(prime, size=(3, 40)).astype(object)

    def at(points):
        return [
            [sum(c * x**k for k, c in enumerate(p)) % prime for p in polynomials] for x in points
        ]

    known, wanted = tuple(range(5, 45)), (1, 2, 999)
    assert field.evaluate(known, np.array(at(known), np.uint64), wanted, prime).tolist() == at(
        wanted
    )


def test_the_coordinator_never_holds_a_key_that_decrypts():
    run = consortium_of("homomorphic", 3).begin().run()
    assert not any(context.has_secret_key() for context in run.aggregator._scheme._contexts)
    key = run.clients["s0"]._scheme._contexts[0].serialize(save_secret_key=True)
    seen = b"".join(message.SerializeToString() for _, message in run.received)
    assert key[len(key) // 2 :][:32] not in seen
    upload = next(
        m.upload.data for site, m in run.received if site == "s0" and m.HasField("upload")
    )
    (stranger,) = homomorphic._ciphertexts(upload, [homomorphic._new_key(homomorphic._PRIMES[0])])
    assert not set(stranger.decrypt()[:8]) & set(run.vectors["s0"].view(np.int32).tolist())


@pytest.mark.parametrize(
    ("protocol", "honest"), [("masking", 4), ("sharing", 4), ("homomorphic", 1), ("none", 1)]
)
def test_noise_is_shared_only_where_no_single_update_can_be_opened(protocol, honest):
    plan = Consortium(make_study(aggregation={"protocol": protocol}), 7).plan()
    assert plan.segments[0].noise == pytest.approx(2.0 * plan.clip / honest**0.5)
