"""Under a coordinator that misbehaves, sites refuse."""

import copy

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from blindsum_common.algorithms.training.queries import EVALUATION, STATISTICS
from blindsum_common.errors import ProtocolError
from blindsum_common.secagg import keys as sum_keys
from blindsum_common.secagg import layout
from blindsum_common.secagg.keys import JobKeys, KeyChecker
from blindsum_common.secagg.protocols.masking import MaskingClient
from blindsum_common.v1.sum_pb2 import Instruction, Shares
from support.in_memory_sum import NO_PRIVACY, Authority, Consortium, make_study, tell


@pytest.fixture
def consortium():
    """Seven sites, so a threshold of five."""
    return Consortium(make_study(), 7)


def refuses(consortium, plan, why):
    with pytest.raises(ProtocolError, match=why):
        consortium.sites["s0"].join(plan.SerializeToString())


def scale(message, name, factor):
    value = getattr(message, name)
    setattr(message, name, type(value)(value * factor))


def scale_noise(plan, factor):
    plan.noise_multipliers[0] *= factor


def ask_for(plan, query):
    plan.queries[:] = [query]


ALTERATIONS = {
    "lower threshold": (lambda p: setattr(p, "threshold", 4), "threshold"),
    "higher threshold": (lambda p: setattr(p, "threshold", 7), "threshold"),
    "no colluders": (lambda p: setattr(p, "colluders", 0), "colluders"),
    "another job": (lambda p: setattr(p, "job_digest", bytes(32)), "job_digest"),
    "narrow ring": (lambda p: setattr(p, "bits", 8), "bits"),
    "wider clip": (lambda p: scale(p, "clip", 2), "clip"),
    "less noise": (lambda p: scale(p.segments[0], "noise", 0.999), "segments"),
    "coarser step": (lambda p: scale(p.segments[0], "step", 2), "segments"),
    "more sensitive": (lambda p: scale(p.segments[0], "l2_sensitivity", 2), "segments"),
    "longer segment": (lambda p: scale(p.segments[0], "length", 2), "segments"),
    "extra segment": (lambda p: p.segments.add(name="more", length=1), "segments"),
    "no segment": (lambda p: p.segments.pop(), "segments"),
    "ranges beside noise": (lambda p: p.ranges.append(1.0), "ranges"),
    "multiplier only on paper": (lambda p: scale_noise(p, 2), "segments"),
    "no multiplier": (lambda p: scale_noise(p, 0), "multiplier"),
    "NaN multiplier": (lambda p: scale_noise(p, float("nan")), "multiplier"),
    "unnamed model": (lambda p: p.inputs.pop(), "inputs"),
    "unknown query": (lambda p: ask_for(p, "rows"), "no such sum"),
    "round past the end": (lambda p: setattr(p, "round", 301), "no such sum"),
    "all or nothing, with a threshold": (lambda p: setattr(p, "all_or_nothing", True), "threshold"),
}


@pytest.mark.parametrize("name", ALTERATIONS)
def test_altered_terms(consortium, name):
    alter, why = ALTERATIONS[name]
    plan = consortium.plan()
    alter(plan)
    refuses(consortium, plan, why)


def test_a_query_that_the_job_lacks():
    consortium = Consortium(make_study(training={"validation": 0}), 3)
    plan = consortium.plan()
    ask_for(plan, EVALUATION)
    refuses(consortium, plan, "no such sum")


def test_a_roster_below_the_jobs_minimum(consortium):
    plan = consortium.plan()
    del plan.roster[2:]
    plan.threshold = 2
    refuses(consortium, plan, "below its threshold")


def test_masking_itself_refuses_a_threshold_that_allows_two_majorities(consortium):
    plan, identity = consortium.plan(), consortium.identities["s0"]
    plan.threshold = 4
    keys = JobKeys(identity, consortium.authority.federation, consortium.study.digest, 100)
    with pytest.raises(ProtocolError, match="threshold is too low"):
        MaskingClient(plan, bytes(32), keys, identity)


def test_bytes_that_are_no_plan(consortium):
    with pytest.raises(ProtocolError, match="malformed"):
        consortium.sites["s0"].join(b"\xff\xff")


def keys_of(consortium, identity, *, federation=None, job=None):
    federation = federation or consortium.authority.federation
    return JobKeys(identity, federation, job or consortium.study.digest, 100).public


def own_key(keys, name):
    keys = copy.deepcopy(keys)
    setattr(keys, name, X25519PrivateKey.generate().public_key().public_bytes_raw())
    return keys


def edited(keys, **fields):
    keys = copy.deepcopy(keys)
    for name, value in fields.items():
        setattr(keys, name, value)
    return keys


# What stands in for the keys of s1, given the consortium and the honest roster.
IMPOSTORS = {
    "another job": (
        lambda c, r: keys_of(c, c.identities["s1"], job=make_study(job_id="other").digest),
        "bad signature",
    ),
    "another federation": (
        lambda c, r: keys_of(c, c.identities["s1"], federation=Authority().federation),
        "bad signature",
    ),
    "coordinator's key": (lambda c, r: own_key(r[1], "job_key"), "bad signature"),
    "a peer's keys": (
        lambda c, r: edited(r[1], job_key=r[2].job_key, signature=r[2].signature),
        "bad signature",
    ),
    "another noise in its size": (lambda c, r: edited(r[1], units_noise=1), "bad signature"),
    "another size": (lambda c, r: edited(r[1], units=101), "bad signature"),
    "unendorsed": (lambda c, r: keys_of(c, Authority().enrol("s1")), "not endorsed"),
    "renamed": (lambda c, r: edited(r[1], site="other"), "not endorsed"),
    "a site twice": (lambda c, r: keys_of(c, c.identities["s2"]), "twice"),
    "a name twice": (lambda c, r: keys_of(c, c.authority.enrol("s2")), "twice"),
    "an identity twice": (
        lambda c, r: keys_of(c, c.authority.enrol("s1", c.identities["s2"].key)),
        "twice",
    ),
    "our own key reflected": (lambda c, r: edited(r[1], job_key=r[0].job_key), "exactly once"),
}


@pytest.mark.parametrize("name", IMPOSTORS)
def test_false_keys_on_the_roster(consortium, name):
    forge, why = IMPOSTORS[name]
    plan = consortium.plan()
    plan.roster[1].CopyFrom(forge(consortium, plan.roster))
    refuses(consortium, layout.complete(consortium.study, plan), why)


def test_false_keys_are_refused_after_the_true_ones_have_been_checked(consortium):
    consortium.begin().run()
    plan = consortium.plan()
    plan.roster[1].CopyFrom(own_key(plan.roster[1], "job_key"))
    refuses(consortium, plan, "bad signature on the keys of s1")


def test_shares_replayed_from_the_last_sum_are_not_accepted(consortium):
    earlier = consortium.begin().run(until="upload").instructions["s0"].shares
    run = consortium.begin().run(until="upload")
    assert tell(run, "s0", shares=earlier).complaint.sites == consortium.names[1:]


def test_each_sum_has_a_mask_key_of_its_own(consortium):
    runs = [consortium.begin().run() for _ in range(2)]
    keys = {it.shares.mask_key for run in runs for _, it in run.received if it.HasField("shares")}
    assert len(keys - {it.job_key for it in runs[0].plan.roster}) == 14


def test_a_roster_without_our_own_keys(consortium):
    plan = consortium.plan()
    plan.roster[0].CopyFrom(keys_of(consortium, consortium.identities["s0"]))
    refuses(consortium, plan, "exactly once")


def test_a_site_that_the_job_does_not_name():
    consortium = Consortium(make_study(sites=["s0", "s1", "s2"]), 4)
    refuses(consortium, consortium.plan(), "does not name")


SMALL_ORDER = [*sum_keys._SMALL_ORDER, 2**255 - 19, 2**255 - 18, 2**255]


@pytest.mark.parametrize("key", [b"short", *(u.to_bytes(32, "little") for u in SMALL_ORDER)])
def test_a_signed_key_that_would_fail_its_peers_is_refused_on_arrival(consortium, key):
    with pytest.raises(ProtocolError):
        sum_keys.exchange(X25519PrivateKey.generate(), key)
    identity = consortium.identities["s1"]
    context = consortium.authority.federation, consortium.study.digest
    keys = edited(keys_of(consortium, identity), job_key=key)
    keys.signature = identity.key.sign(sum_keys._statement(keys, *context))
    with pytest.raises(ProtocolError, match="key of s1 is not usable"):
        KeyChecker(*context).check(keys)


def test_padded_keys_are_refused_on_arrival(consortium):
    keys = keys_of(consortium, consortium.identities["s1"])
    keys.MergeFromString(b"\x7a\x80\x10" + bytes(2048))  # A field that SiteKeys does not have.
    with pytest.raises(ProtocolError, match="impossible"):
        KeyChecker(consortium.authority.federation, consortium.study.digest).check(keys)


def test_a_number_serves_only_the_first_plan(consortium):
    plan = consortium.plan()
    consortium.sites["s0"].join(plan.SerializeToString())
    refuses(consortium, plan, "only rise")
    del plan.roster[-1]
    refuses(consortium, layout.complete(consortium.study, plan), "only rise")


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("number", [0, 1, 2, 2**62])
def test_a_sum_number_is_never_answered_twice(consortium, number, restart):
    consortium.plan()
    consortium.begin().run()
    site = consortium.restarted("s0") if restart else consortium.sites["s0"]
    consortium.sites["s0"] = site
    plan = consortium.plan()
    plan.number = number
    refuses(consortium, plan, "only rise")


def test_keys_asked_for_again_are_the_same_keys(consortium):
    site = consortium.sites["s0"]
    assert site.offer_keys(100) == site.offer_keys(100)


@pytest.mark.parametrize(
    ("privacy", "change"),
    [
        ({}, lambda p: setattr(p.inputs[-1], "digest", b"\1" * 32)),
        ({}, lambda p: setattr(p.inputs[0], "digest", b"\1" * 32)),
        ({}, lambda p: setattr(p, "round", 2)),
        ({}, lambda p: scale_noise(p, 2)),
        ({}, lambda p: (ask_for(p, STATISTICS), p.ClearField("inputs"))),
        (NO_PRIVACY, lambda p: p.ranges.__setitem__(0, 2.0)),
        ({"unit": "site", "clip_quantile": 0.5}, lambda p: scale(p, "clip", 2)),
    ],
    ids=["model", "statistics", "round", "noise", "query", "range", "clip"],
)
def test_nobody_uploads_if_one_site_was_shown_another_valid_plan(privacy, change):
    consortium = Consortium(make_study(privacy=privacy), 4)
    run = consortium.begin(consortium.plan(clip=1.0))
    other = copy.deepcopy(run.plan)
    change(other)
    shown = layout.complete(consortium.study, other).SerializeToString()
    run.instructions["s0"] = Instruction(number=1, plan=shown)
    run.run(until="upload").deliver()
    answers = {site: list(message.complaint.sites) for site, message in run.received[4:]}
    assert answers == {"s0": ["s1", "s2", "s3"], "s1": ["s0"], "s2": ["s0"], "s3": ["s0"]}
    assert not any(site.may_upload for site in run.clients.values())


@pytest.mark.parametrize(
    "edit",
    [lambda s: s.pop("s3"), lambda s: s.update(stranger=s["s1"]), lambda s: s.update(s1=b"")],
    ids=["missing", "extra", "empty"],
)
def test_no_upload_without_shares_from_the_whole_roster(consortium, edit):
    run = consortium.begin().run(until="upload")
    sealed = dict(run.instructions["s0"].shares.sealed)
    edit(sealed)
    with pytest.raises(ProtocolError, match=r"whole roster|wrong length"):
        tell(run, "s0", shares=Shares(sealed=sealed))
    with pytest.raises(RuntimeError, match="not the time"):
        run.clients["s0"].upload(np.zeros(1, np.uint32))


def test_no_upload_before_the_shares(consortium):
    run = consortium.begin().run(until="upload")
    with pytest.raises(RuntimeError, match="not the time"):
        run.clients["s0"].upload(np.zeros(1, np.uint32))


@pytest.mark.parametrize(("sender", "recipient"), [("s0", "s1"), ("s1", "s2"), ("s2", "s0")])
def test_a_share_reflected_or_redirected_is_not_accepted(consortium, sender, recipient):
    run = consortium.begin().run(until="upload")
    sealed = dict(run.instructions["s0"].shares.sealed)
    sealed["s1"] = run.instructions[recipient].shares.sealed[sender]
    assert tell(run, "s0", shares=Shares(sealed=sealed)).complaint.sites == ["s1"]
    assert not run.clients["s0"].may_upload
