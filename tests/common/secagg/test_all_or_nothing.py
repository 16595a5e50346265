"""Sums that need every site: their totals, and what a cheating coordinator gets from them."""

import copy
import itertools

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from scipy import stats

from blindsum_common.errors import ProtocolError
from blindsum_common.secagg import fixed_point, layout
from blindsum_common.secagg.keys import exchange, plan_hash
from blindsum_common.secagg.protocols.aggregator import SumAbortedError
from blindsum_common.secagg.protocols.masks import apply_masks, pair_mask
from blindsum_common.v1.sum_pb2 import Agreements, Instruction, Shares, SiteList
from support.in_memory_sum import NO_PRIVACY, Consortium, make_study, tell

SITE = {"unit": "site"}
WIDTH = 4096


def consortium_of(sites, **settings):
    return Consortium(make_study(WIDTH, **{"privacy": SITE} | settings), sites)


def uploads(run):
    """What each site sent, as integers."""
    sent = {}
    for site, message in run.received:
        if message.HasField("upload"):
            sent[site] = sent.get(site, b"") + message.upload.data
    return {site: np.frombuffer(data, fixed_point.dtype(run.plan)) for site, data in sent.items()}


def of_zeros(consortium, plan):
    zeros = np.zeros(WIDTH, fixed_point.dtype(plan))
    return consortium.begin(plan, vectors=dict.fromkeys(consortium.names, zeros), chunk=WIDTH)


def is_uniform(integers):
    return stats.chisquare(np.bincount(integers.view(np.uint8), minlength=256)).pvalue > 1e-9


@pytest.mark.parametrize(("sigma", "bits"), [(2.0, 8), (0.01, 16), (1e-4, 32), (1e-9, 64)])
@pytest.mark.parametrize("sites", [3, 4, 6])
def test_it_opens_the_plain_sum_in_one_exchange_as_the_threshold_form_does(sites, sigma, bits):
    consortium = consortium_of(sites)
    for form, steps in (True, {"upload"}), (False, {"shares", "upload", "opening"}):
        plan = consortium.plan(noise_multiplier=sigma, all_or_nothing=form)
        run = consortium.begin(plan, chunk=1000).run()
        assert plan.bits == bits
        assert run.aggregator.total.tolist() == run.plain_sum(consortium.names)
        assert {message.WhichOneof("step") for _, message in run.received} == steps
        assert bool(run.spools) != form


@pytest.mark.parametrize(("sites", "factors"), [(4, (1.41, 1.15)), (8, (1.26, 1.07))])
def test_its_total_has_less_noise_and_the_honest_sites_still_add_all_of_it(sites, factors):
    consortium = consortium_of(sites, privacy=SITE | {"clip": 1.0})
    for form, factor in zip((False, True), factors, strict=True):
        plan = consortium.plan(noise_multiplier=1.0, all_or_nothing=form)
        share = plan.segments[0].noise
        assert share * sites**0.5 == pytest.approx(factor, abs=0.006)
        assert share**2 * (plan.threshold - plan.colluders) == pytest.approx(1)


@pytest.mark.parametrize(
    "settings",
    [
        {"privacy": NO_PRIVACY},
        {"aggregation": {"protocol": "sharing"}},
        {"aggregation": {"protocol": "none"}},
    ],
)
def test_a_site_refuses_it_without_dp_or_without_masks(settings):
    consortium = consortium_of(3, **settings)
    plan = consortium.plan()
    plan.all_or_nothing = True
    with pytest.raises(ProtocolError, match="only masking under differential privacy"):
        consortium.sites["s0"].join(plan.SerializeToString())


def test_a_site_refuses_its_smaller_share_of_noise_in_a_sum_with_a_threshold():
    consortium = consortium_of(4)
    plan = consortium.plan(all_or_nothing=True)
    plan.all_or_nothing = False
    with pytest.raises(ProtocolError, match="threshold"):
        consortium.sites["s0"].join(plan.SerializeToString())


def test_a_dropout_ends_it_but_a_site_may_leave_after_its_upload():
    consortium = consortium_of(5)
    with pytest.raises(SumAbortedError):
        consortium.begin(consortium.plan(all_or_nothing=True), leaves={"s4": "upload"}).run()
    run = consortium.begin(consortium.plan(all_or_nothing=True), chunk=WIDTH)
    run.deliver()
    run.aggregator.drop("s4", "went offline")
    run.aggregator.advance()
    assert run.aggregator.total.tolist() == run.plain_sum(consortium.names)


@pytest.mark.parametrize(
    "step",
    [
        {"survivors": SiteList(sites=["s0", "s1", "s2"])},
        {"survivors": SiteList(sites=["s0", "s1", "s2", "s3"])},
        {"agreements": Agreements()},
        {"shares": Shares()},
        {"relayed": b""},
    ],
)
def test_claiming_a_dropout_gets_no_answer(step):
    consortium = consortium_of(4)
    run = of_zeros(consortium, consortium.plan(all_or_nothing=True)).run()
    with pytest.raises(ProtocolError, match="out of turn"):
        tell(run, "s0", **step)


def test_no_sum_of_fewer_uploads_or_across_sums_shows_anything():
    consortium = consortium_of(4)
    first, second = (
        uploads(of_zeros(consortium, consortium.plan(all_or_nothing=True)).run()) for _ in "12"
    )
    assert not sum(first.values()).any()
    every = [*first.values(), *second.values()]
    for signs in itertools.product((0, 1), repeat=8):
        whole = len({*signs[:4]}) == len({*signs[4:]}) == 1
        assert is_uniform(sum(sign * it for sign, it in zip(signs, every, strict=True))) != whole
    assert all(is_uniform(first[site] - second[site]) for site in first)


@pytest.mark.parametrize(
    "change",
    [
        lambda plan: setattr(plan, "all_or_nothing", False),
        lambda plan: setattr(plan.inputs[0], "digest", b"\1" * 32),
        lambda plan: setattr(plan, "number", 9),
        lambda plan: plan.roster.pop(),
    ],
    ids=["form", "model", "number", "roster"],
)
def test_sites_that_were_shown_different_plans_give_no_total(change):
    consortium = consortium_of(4)
    run = of_zeros(consortium, consortium.plan(all_or_nothing=True))
    other = copy.deepcopy(run.plan)
    change(other)
    shown = layout.complete(consortium.study, other).SerializeToString()
    run.instructions["s0"] = Instruction(number=other.number, plan=shown)
    run.deliver()
    sent = uploads(run)
    assert ("s0" in sent) == other.all_or_nothing
    assert is_uniform(sum(sent.values()))
    assert is_uniform(sent["s1"] + sent["s2"] + sent["s3"])


def test_what_a_later_sum_with_a_threshold_reveals_does_not_open_an_earlier_upload():
    """The coordinator keeps an upload, and then has its sender's mask key recovered."""
    consortium = consortium_of(4)
    earlier = of_zeros(consortium, consortium.plan(all_or_nothing=True)).run()
    later = consortium.begin(consortium.plan(), chunk=1000, leaves={"s3": "upload"}).run()
    assert later.aggregator.survivors == ["s0", "s1", "s2"]
    recovered = later.aggregator._recover(later.plan.roster[3])
    key = X25519PrivateKey.from_private_bytes(recovered)
    victim, *peers = reversed(earlier.plan.roster)
    assert key.public_key().public_bytes_raw() != victim.job_key
    context, vector = plan_hash(earlier.aggregator.serialised_plan), uploads(earlier)["s3"].copy()
    masks = [pair_mask(context, it, victim, exchange(key, it.job_key)) for it in peers]
    apply_masks(masks, vector)
    assert is_uniform(vector)
    # The same steps do open it, given the secrets that the site keeps to itself.
    secret, vector = consortium.sites["s3"]._keys.secret_with, uploads(earlier)["s3"].copy()
    apply_masks([pair_mask(context, it, victim, secret(it)) for it in peers], vector)
    assert not vector.any()
