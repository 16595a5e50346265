"""Once they have uploaded, sites refuse a coordinator that lies about who survived."""

import itertools

import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from blindsum_common.errors import ProtocolError
from blindsum_common.secagg.keys import (
    plan_hash,
    seed_commitment,
    survivors_statement,
)
from blindsum_common.secagg.protocols import shamir
from blindsum_common.v1.sum_pb2 import Agreements, Instruction, Signal, SiteList
from support.in_memory_sum import Consortium, make_study, tell


@pytest.fixture
def consortium():
    """Seven sites, so a threshold of five."""
    return Consortium(make_study(), 7)


@pytest.fixture
def uploaded(consortium):
    """A sum in which every site has uploaded, and waits to hear who survived."""
    return consortium.begin().run(until="opening")


def names(digits):
    return [f"s{digit}" for digit in digits]


def sign(run, survivors, signers):
    listed = SiteList(sites=names(survivors))
    return {site: tell(run, site, survivors=listed).agreement for site in names(signers)}


@pytest.mark.parametrize(
    ("survivors", "why"),
    [
        ("0123", "fewer than the threshold"),
        ("0123333", "in its order"),
        ("0123459", "in its order"),
        ("1023456", "in its order"),
        ("123456", "not a survivor"),
    ],
)
def test_a_false_list_of_survivors(uploaded, survivors, why):
    with pytest.raises(ProtocolError, match=why):
        sign(uploaded, survivors, "0")
    with pytest.raises(ProtocolError, match="out of turn"):
        sign(uploaded, "0123456", "0")


def test_a_site_that_has_not_uploaded_is_no_survivor(consortium):
    run = consortium.begin().run(until="upload")
    run.clients["s0"].receive(run.instructions["s0"])
    with pytest.raises(ProtocolError, match="not a survivor"):
        sign(run, "0123456", "0")


def test_different_lists_to_different_sites_open_nothing(uploaded):
    signatures = sign(uploaded, "012345", "0123") | sign(uploaded, "012456", "456")
    with pytest.raises(ProtocolError, match="too few"):
        tell(uploaded, "s0", agreements=Agreements(signatures=dict(list(signatures.items())[:4])))
    with pytest.raises(ProtocolError, match="bad signature"):
        tell(uploaded, "s1", agreements=Agreements(signatures=dict(list(signatures.items())[:5])))


@pytest.mark.parametrize(("signer", "same_plan"), [("s6", True), ("s5", False)])
def test_only_survivors_signatures_for_this_plan_count(consortium, uploaded, signer, same_plan):
    signatures = sign(uploaded, "012345", "0123")
    plan = plan_hash(uploaded.aggregator.serialised_plan if same_plan else b"another")
    statement = survivors_statement(plan, names("012345"))
    signatures[signer] = consortium.identities[signer].key.sign(statement)
    with pytest.raises(ProtocolError, match="too few" if same_plan else "bad signature"):
        tell(uploaded, "s0", agreements=Agreements(signatures=signatures))


@pytest.mark.parametrize(
    ("first", "second"), [("0123456", "012345"), ("012345", "0123456"), ("012345", "012346")]
)
def test_a_site_answers_one_list_so_never_gives_both_kinds_of_share(uploaded, first, second):
    sign(uploaded, first, "0")
    with pytest.raises(ProtocolError, match="out of turn"):
        sign(uploaded, second, "0")


def test_a_site_opens_once(uploaded):
    agreements = Agreements(signatures=sign(uploaded, "012345", "01234"))
    assert tell(uploaded, "s0", agreements=agreements).HasField("opening")
    for step in ({"agreements": agreements}, {"survivors": SiteList(sites=names("0123456"))}):
        with pytest.raises(ProtocolError, match="out of turn"):
            tell(uploaded, "s0", **step)


@pytest.mark.parametrize("told_all", range(6))
def test_no_split_of_the_sites_yields_both_secrets_of_one(consortium, uploaded, told_all):
    """Some hear that s6 survived and the rest that it dropped, while s0 colludes."""
    plan = plan_hash(uploaded.aggregator.serialised_plan)
    victim, held = uploaded.plan.roster[6], uploaded.clients["s0"]._held["s6"]
    seeds, keys = {0: held[: shamir.SHARE_BYTES]}, {0: held[shamir.SHARE_BYTES :]}
    everyone = SiteList(sites=consortium.names)
    for index in [6, *range(1, told_all + 1)]:
        seeds[index] = tell(uploaded, f"s{index}", survivors=everyone).opening.shares[6]
    rest = [0, *range(told_all + 1, 6)]
    agreements = Agreements(signatures=sign(uploaded, "012345", rest))
    for index in rest[1:]:
        try:
            keys[index] = tell(uploaded, f"s{index}", agreements=agreements).opening.shares[6]
        except ProtocolError:
            continue

    dealt = dict(itertools.islice(uploaded.received, 7))["s6"].shares
    has_seed = seed_commitment(plan, victim, shamir.combine(seeds)) == dealt.commitment
    key = X25519PrivateKey.from_private_bytes(shamir.combine(keys))
    has_key = key.public_key().public_bytes_raw() == dealt.mask_key
    assert (has_seed, has_key) == (told_all >= 3, told_all <= 1)


@pytest.mark.parametrize(
    "instruction",
    [
        Instruction(number=1, abort=Signal()),
        Instruction(number=1, agreements=Agreements()),
        Instruction(number=1),
        Instruction(number=2, survivors=SiteList(sites=names("0123456"))),
    ],
    ids=["abort", "skipped step", "no step", "another sum"],
)
def test_an_instruction_out_of_turn_ends_the_sum(uploaded, instruction):
    for each in (instruction, uploaded.instructions["s0"]):
        with pytest.raises(ProtocolError, match="out of turn"):
            uploaded.clients["s0"].receive(each)
